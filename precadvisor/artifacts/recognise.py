"""Tells the kinds of file apart by content, and hands each to its reader."""

import re
from typing import BinaryIO

from precadvisor.artifacts.files import FilePath, decode_start, open_file, read_at
from precadvisor.artifacts.inspection import Inspection
from precadvisor.artifacts.weights import GGUF_MAGIC, SAFETENSORS_START
from precadvisor.core.errors import BadInput

_ACCEPTED = (
    "inspect reads TensorRT layer information, verbose TensorRT build logs, ONNX models, "
    "GGUF and safetensors files, and ELF objects and libraries"
)
_ELF_ONLY = "only ELF is read, so build the same code for Linux with the same CPU flags"
_UNREADABLE = (
    (rb"MZ|\x64[\x86\xaa]", f"it is a Windows (PE or COFF) binary; {_ELF_ONLY}"),
    (rb"[\xce\xcf]\xfa\xed\xfe|\xca\xfe\xba\xbe", f"it is a macOS (Mach-O) binary; {_ELF_ONLY}"),
    (rb"!<arch>\n|!<thin>\n", "it is a static library; unpack it with `ar x` and inspect its objects"),
    (rb"BC\xc0\xde", "it is LLVM bitcode, with no machine code yet; inspect the linked library"),
    (rb"PK\x03\x04", f"it is a zip archive or a PyTorch checkpoint; {_ACCEPTED}"),
    (rb"\x1f\x8b|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar", "it is an archive or compressed; unpack it first"),
    (rb"version https://git-lfs", "it is a Git LFS pointer; fetch the real file with `git lfs pull`"),
)
_ENGINE_MAGIC = (b"ftrt", b"ptrt")
# Writers order fields by number, so a model begins with its IR version and one of the next fields' tags.
ONNX_START = re.compile(rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]")
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*([{\["\]]|$))')  # A log may begin with a bracket too.


def inspect(file: FilePath, *, times: FilePath | None = None) -> Inspection:
    """Report the precision that a model, TensorRT engine description or compiled library runs in.

    The file is only parsed, and nothing in it is run. `times` is the engine's profile from
    `trtexec --exportProfile`, and weights each precision's share by time.
    """
    # Readers load on first use: the command line imports this module on every start.
    from precadvisor.artifacts.tensorrt import engine, layer_info, log, profile

    with open_file(file) as stream:
        kind = _detect_kind(stream)
        if kind not in ("json", "log") and times is not None:
            raise BadInput("--times goes only with TensorRT layer information or a build log")
        if kind == "elf":
            from precadvisor.artifacts.compiled.verdict import inspect_elf

            return inspect_elf(stream)
        if kind == "onnx":
            from precadvisor.artifacts.onnx_model import inspect_onnx

            return inspect_onnx(stream)
        if kind in ("gguf", "safetensors"):
            from precadvisor.artifacts.weights.verdict import inspect_gguf, inspect_safetensors

            return inspect_gguf(stream) if kind == "gguf" else inspect_safetensors(stream)
        built = layer_info.read_layer_info(stream) if kind == "json" else log.read_log(stream)
    return engine.inspect_engine(built, None if times is None else profile.read_profile(times))


def _detect_kind(stream: BinaryIO) -> str:
    """Identify a file from its first bytes, or raise `BadInput` if `inspect` cannot read that kind."""
    head = read_at(stream, 0, 4096)
    if head.startswith(b"\x7fELF"):
        return "elf"
    if head.startswith(GGUF_MAGIC):
        return "gguf"
    if SAFETENSORS_START.match(head):
        return "safetensors"
    if ONNX_START.match(head):
        return "onnx"
    if _is_engine(stream, head):
        from precadvisor.artifacts.tensorrt.commands import FOR_BINARY_ENGINE

        raise BadInput(f"it is a serialised TensorRT engine, which only TensorRT reads. {FOR_BINARY_ENGINE}")
    for magic, reason in _UNREADABLE:
        if re.match(magic, head, re.DOTALL):
            raise BadInput(reason)
    try:
        return "json" if _JSON_START.match(decode_start(stream).text) else "log"
    except BadInput:
        raise BadInput(f"it is an unknown kind of binary file, or damaged text; {_ACCEPTED}") from None


def _is_engine(stream: BinaryIO, head: bytes) -> bool:
    """Return whether the file is a serialised TensorRT engine."""
    if head.startswith(_ENGINE_MAGIC):
        return True
    # Ultralytics puts its own metadata in front: a length, then JSON.
    return head[4:5] == b"{" and read_at(stream, 4 + int.from_bytes(head[:4], "little"), 4) in _ENGINE_MAGIC
