"""Runs the source of our FFT's kernels on this processor, which proves their indexing without a GPU."""

import ctypes
import re
import shutil
import subprocess
from hashlib import sha256

import numpy as np

from tests.optional import require

# One thread does all of a block's tasks, so barriers have nothing to do.
_PRELUDE = """
#include <cmath>
#include <cstring>
struct float2 { float x, y; };
struct { unsigned x; } threadIdx, blockIdx, gridDim;
extern "C" { float2 tile[1 << 15]; }
#define __device__
#define __global__
#define __shared__
#define __forceinline__
#define __launch_bounds__(...)
#define __syncthreads()
#define __sincosf sincosf
float __uint_as_float(unsigned bits) { float value; memcpy(&value, &bits, 4); return value; }
unsigned __float_as_uint(float value) { unsigned bits; memcpy(&bits, &value, 4); return bits; }
void sincospif(float a, float* s, float* c) { *s = sin(a * M_PI), *c = cos(a * M_PI); }
typedef void Kernel(size_t, size_t, size_t, size_t, size_t, size_t);
extern "C" void launch(Kernel* kernel, int blocks, const size_t* a) {
  for (gridDim.x = blocks, blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
    kernel(a[0], a[1], a[2], a[3], a[4], a[5]);
}
"""


def compile_for_host(source, folder):
    """Returns `launch(name, blocks, *arguments)`, whose arguments are arrays and integers."""
    require(shutil.which("g++"), "g++")
    code = (_PRELUDE + re.sub(r"start \+= \d+", "start++", source)).encode()
    path = folder / f"{sha256(code).hexdigest()}.so"
    if not path.exists():
        subprocess.run(["g++", "-w", "-shared", "-fPIC", "-xc++", "-", "-o", path], input=code, check=True)
    library = ctypes.CDLL(path)

    def launch(name, blocks, *arguments):
        values = [each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments]
        library.launch(library[name], blocks, (ctypes.c_size_t * 6)(*values))

    return launch
