"""Finds the GPU kernels that an ELF file carries beside its CPU code."""

from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from precadvisor.artifacts.files import read_at, size_of
from precadvisor.core.resources import DATABASE, read_toml

_MOST_DATA_BYTES = 500_000_000
_CHUNK_BYTES = 1 << 24
_OVERLAP_BYTES = 100  # Longer than any sign.


def gpu_code(stream: BinaryIO, sections: Sequence[dict[str, Any]]) -> tuple[str, ...]:
    """Return the kinds of GPU kernel in the file, such as "CUDA".

    nvcc gives them a section, and TVM keeps them among the data.
    """
    signs, names = read_toml(DATABASE / "gpu_code.toml")["sign"], {section["name"] for section in sections}
    found = {sign["kernels"] for sign in signs if sign.get("section") in names}
    texts = {sign["text"].encode("latin-1"): sign["kernels"] for sign in signs if "text" in sign}
    for chunk in () if found else _data_chunks(stream, sections):
        found |= {kernels for text, kernels in texts.items() if text in chunk}
    return tuple(sorted(found))


def _data_chunks(stream: BinaryIO, sections: Sequence[dict[str, Any]]) -> Iterator[bytes]:
    """Yield the contents of the data sections, in overlapping chunks."""
    left = _MOST_DATA_BYTES
    for section in sections:
        if section["name"].startswith((".rodata", ".lrodata", ".data", "__nv_relfatbin")):
            size = max(min(section["sh_size"], left, size_of(stream) - section["sh_offset"]), 0)
            left -= size
            for start in range(0, size, _CHUNK_BYTES):
                yield read_at(
                    stream, section["sh_offset"] + start, min(_CHUNK_BYTES + _OVERLAP_BYTES, size - start)
                )
