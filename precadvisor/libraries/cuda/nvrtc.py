"""NVRTC, which compiles our kernels."""

from typing import Any

from precadvisor.runners.locate import load_nvidia
from precadvisor.runners.nvidia import check


def read_version(nvrtc: Any) -> list[int]:
    from ctypes import byref, c_int

    major, minor = c_int(), c_int()
    nvrtc.nvrtcVersion(byref(major), byref(minor))
    return [major.value, minor.value]


def compile_source(source: str, capability: tuple[int, ...]) -> bytes:
    """Machine code if NVRTC knows the GPU, since an older driver refuses newer PTX. Otherwise PTX."""
    from ctypes import byref, c_char_p, c_size_t, c_void_p, create_string_buffer

    nvrtc, program = load_nvidia("nvrtc"), c_void_p()
    check(
        nvrtc.nvrtcCreateProgram(byref(program), source.encode(), b"kernel.cu", 0, None, None),
        "nvrtcCreateProgram",
        {},
    )
    option = (c_char_p * 1)(b"--gpu-architecture=sm_%d%d" % capability)
    native = hasattr(nvrtc, "nvrtcGetCUBIN") and nvrtc.nvrtcCompileProgram(program, 1, option) == 0
    if not native:
        check(nvrtc.nvrtcCompileProgram(program, 0, None), "nvrtcCompileProgram", {})
    form, size = "CUBIN" if native else "PTX", c_size_t()
    getattr(nvrtc, f"nvrtcGet{form}Size")(program, byref(size))
    code = create_string_buffer(size.value)
    check(getattr(nvrtc, f"nvrtcGet{form}")(program, code), f"nvrtcGet{form}", {})
    nvrtc.nvrtcDestroyProgram(byref(program))
    return code.raw
