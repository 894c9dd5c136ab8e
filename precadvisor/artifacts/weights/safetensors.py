"""A safetensors file's header: its length, and then JSON."""

import math
from typing import BinaryIO

from precadvisor.artifacts.files import read_at, size_of
from precadvisor.artifacts.weights import SAFETENSORS_START
from precadvisor.artifacts.weights.tensor import LARGEST_HEADER, Tensor, check_not_truncated
from precadvisor.core.errors import BadInput
from precadvisor.core.reading import check_size, parse_json
from precadvisor.core.units import quote


def read_safetensors(stream: BinaryIO) -> list[Tensor]:
    """List a safetensors file's tensors from its header, and check that the file is complete."""
    if not SAFETENSORS_START.match(start := read_at(stream, 0, 64)):
        lfs = start.startswith(b"version https://git-lfs")
        raise BadInput(
            "it is a Git LFS pointer; fetch the file with `git lfs pull`"
            if lfs
            else "it is not a safetensors file, or is damaged"
        )
    length = int.from_bytes(start[:8], "little")
    check_size(length, LARGEST_HEADER, "a header")
    check_not_truncated(size_of(stream), 8 + length)
    tensors = tensors_of_header(read_at(stream, 8, length))
    check_not_truncated(size_of(stream), 8 + length + sum(tensor.bytes for tensor in tensors))
    return tensors


def tensors_of_header(text: bytes) -> list[Tensor]:
    """List the tensors in a header's JSON."""
    header = parse_json(text)
    if not isinstance(header, dict):
        raise BadInput("its header is damaged")
    return [_parse_entry(name, entry) for name, entry in header.items() if name != "__metadata__"]


def _parse_entry(name: str, entry: object) -> Tensor:
    """Validate one entry of the header, and return its tensor."""
    match entry:
        case {"dtype": str(kind), "shape": [*shape], "data_offsets": [int(start), int(end)]} if (
            len(shape) <= 64
            and all(isinstance(size, int) and 0 <= size < 2**64 for size in (*shape, start, end))
            and math.prod(shape) <= 8 * (end - start)
        ):
            return Tensor(name, kind, tuple(shape), end - start)
    raise BadInput(f"its header is damaged at the tensor {quote(name)}")
