import pytest

from precadvisor.backends.cuda import bindings_route
from precadvisor.libraries.cuda import LIBRARY, nvrtc
from precadvisor.runners.nvidia import LibraryError
from tests.optional import require

SOURCE = 'extern "C" __global__ void twice(float *x) { x[threadIdx.x] *= 2; }'


@pytest.fixture(params=["bindings", "ctypes"])
def route(request, monkeypatch):
    """Leave only one route to NVRTC usable."""
    found = LIBRARY.locate()
    require(found, "NVRTC")
    if request.param == "ctypes":
        monkeypatch.setattr(bindings_route, "bindings_release", lambda: 99)
        monkeypatch.delattr(nvrtc, "_compile_with_bindings")
    elif found.version.startswith(f"{bindings_route.bindings_release()}."):
        monkeypatch.delattr(nvrtc, "_compile_with_ctypes")
    else:
        pytest.skip("NVRTC and cuda-bindings are of different CUDA releases")


def test_a_known_gpu_gets_machine_code_and_an_unknown_one_ptx(route):
    assert nvrtc.compile_source(SOURCE, (8, 6)).startswith(b"\x7fELF")
    ptx = nvrtc.compile_source(SOURCE, (99, 0))
    assert b".entry twice" in ptx
    assert ptx.endswith(b"\0")


def test_faulty_source_raises(route):
    with pytest.raises(LibraryError, match="nvrtcCompileProgram returned status 6"):
        nvrtc.compile_source("not C++", (8, 6))
