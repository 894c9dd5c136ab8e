"""NVRTC, which compiles our kernels.

It is called through cuda-bindings. ctypes serves an NVRTC of another CUDA release than theirs, such as that
of JetPack 4 or 5, and reads the version that decides between the two.
"""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from precadvisor.runners.locate import load_nvidia
from precadvisor.runners.nvidia import check

if TYPE_CHECKING:
    from ctypes import CDLL

_FILE_NAME = b"kernel.cu"


def read_version(nvrtc: CDLL) -> list[int]:
    """Return the library's major and minor version."""
    from ctypes import byref, c_int

    major, minor = c_int(), c_int()
    nvrtc.nvrtcVersion(byref(major), byref(minor))
    return [major.value, minor.value]


def compile_source(source: str, capability: tuple[int, ...], *, specific: bool = False) -> bytes:
    """Compile CUDA C++ to machine code if NVRTC knows the GPU, and otherwise to PTX.

    Machine code comes first because an older driver refuses newer PTX. With `specific`, the source may use
    instructions that only this architecture has.
    """
    option = b"--gpu-architecture=sm_%d%d" % capability + (b"a" if specific else b"")
    library = load_nvidia("nvrtc")
    if _bindings_can_serve(library):
        return _compile_with_bindings(source.encode(), option)
    return _compile_with_ctypes(library, source.encode(), option)


def _bindings_can_serve(library: CDLL) -> bool:
    """Return whether cuda-bindings is installed, and built for this NVRTC's CUDA release."""
    from precadvisor.backends.cuda.bindings_route import bindings_release

    with suppress(ImportError):
        return bindings_release() == read_version(library)[0]
    return False


def _compile_with_bindings(source: bytes, option: bytes) -> bytes:
    """Compile CUDA source to a cubin with cuda-bindings' NVRTC, or to PTX if that fails."""
    from cuda.bindings import nvrtc

    status, program = nvrtc.nvrtcCreateProgram(source, _FILE_NAME, 0, [], [])
    check(int(status), "nvrtcCreateProgram", {})
    try:
        native = nvrtc.nvrtcCompileProgram(program, 1, [option])[0] == nvrtc.nvrtcResult.NVRTC_SUCCESS
        if not native:
            check(int(nvrtc.nvrtcCompileProgram(program, 0, [])[0]), "nvrtcCompileProgram", {})
        getter = "nvrtcGetCUBIN" if native else "nvrtcGetPTX"
        status, size = getattr(nvrtc, f"{getter}Size")(program)
        check(int(status), f"{getter}Size", {})
        code = bytearray(size)
        check(int(getattr(nvrtc, getter)(program, code)[0]), getter, {})
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _compile_with_ctypes(nvrtc: CDLL, source: bytes, option: bytes) -> bytes:
    """Compile CUDA source to a cubin with NVRTC through ctypes, or to PTX if that fails."""
    from ctypes import byref, c_char_p, c_size_t, c_void_p, create_string_buffer

    program = c_void_p()
    check(
        nvrtc.nvrtcCreateProgram(byref(program), source, _FILE_NAME, 0, None, None), "nvrtcCreateProgram", {}
    )
    try:
        options = (c_char_p * 1)(option)
        # Before CUDA 11.1, NVRTC gives only PTX.
        native = hasattr(nvrtc, "nvrtcGetCUBIN") and nvrtc.nvrtcCompileProgram(program, 1, options) == 0
        if not native:
            check(nvrtc.nvrtcCompileProgram(program, 0, None), "nvrtcCompileProgram", {})
        getter, size = "nvrtcGetCUBIN" if native else "nvrtcGetPTX", c_size_t()
        check(getattr(nvrtc, f"{getter}Size")(program, byref(size)), f"{getter}Size", {})
        code = create_string_buffer(size.value)
        check(getattr(nvrtc, getter)(program, code), getter, {})
        return code.raw
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))
