"""Reads a GGUF file's header.

The gguf package would load NumPy, and take seconds over a vocabulary.
"""

import math
import mmap
import re
import struct
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from precadvisor.artifacts.files import open_file, size_of
from precadvisor.artifacts.weights import GGUF_MAGIC
from precadvisor.artifacts.weights.tensor import LARGEST_HEADER, MOST_TENSORS, Tensor, check_not_truncated
from precadvisor.catalog.facts.checkpoints import gguf_facts
from precadvisor.core.errors import BadInput
from precadvisor.core.reading import MOST_VALUES, check_size
from precadvisor.core.units import quote

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LONGEST_KEPT = 4096  # Longer lists and strings are vocabularies and templates.
_SPLIT = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf", re.DOTALL)
_DAMAGED = "its GGUF header is damaged or cut short; download it again"


class Gguf(NamedTuple):
    """The metadata and the tensor list of a GGUF file."""

    metadata: dict[str, Any]
    tensors: list[Tensor]

    @property
    def part(self) -> tuple[int, int]:
        """This file's number, from 1, and how many files the model is split over."""
        index, count = self.metadata.get("split.no"), self.metadata.get("split.count")
        if not isinstance(count, int) or count <= 1:
            return 1, 1
        return index + 1 if isinstance(index, int) else 1, count

    @property
    def scheme(self) -> str:
        """The name of the quantisation scheme, such as Q4_K_M, or else of the type with the most weights."""
        if mixture := gguf_facts()["mixtures"].get(str(self.metadata.get("general.file_type"))):
            return str(mixture)
        types = {tensor.type for tensor in self.tensors}
        return max(sorted(types), key=lambda name: sum(t.values for t in self.tensors if t.type == name))


def read_all_parts(path: Path) -> tuple[Gguf, list[Path]]:
    """Read the headers of a GGUF model that may be split over several files, given the path of any of them.

    Return the merged header and the files' paths, in order. As in llama.cpp, the header says whether there
    are other files, and the file's name says where they are.
    """
    given = _read_file(path)
    number, count = given.part
    if count == 1:
        return given, [path]
    split, ending = _SPLIT.fullmatch(path.name), _part_suffix(number, count)
    if not (split and path.name.endswith(ending)):
        raise BadInput(
            f"{quote(path.name)} is only part {number} of {count} of a model. llama.cpp finds the others by "
            f"name, so put them all in one folder under their original names; this one's ended in {ending}"
        )
    files, parts = [], []
    for place in range(1, count + 1):
        files.append(file := path.with_name(split[1] + _part_suffix(place, count)))
        parts.append(given if file == path else _read_file(file))
        if parts[-1].part != (place, count):
            raise BadInput(f"{quote(file.name)} is not part {place} of {count}, as its header says otherwise")
    tensors = [tensor for part in parts for tensor in part.tensors]
    if len(tensors) != parts[0].metadata.get("split.tensors.count", len(tensors)):
        raise BadInput(
            f"the {count} parts of {quote(path.name)} are not all of one model; download them again"
        )
    return Gguf(parts[0].metadata, tensors), files  # Only the first has the model's metadata.


def _part_suffix(number: int, count: int) -> str:
    """Return the end of a part's file name, such as "-00001-of-00003.gguf"."""
    return f"-{number:05}-of-{count:05}.gguf"


def _read_file(path: Path) -> Gguf:
    """Open a GGUF file and parse its header."""
    with open_file(path) as stream:
        return read_gguf(stream)


def read_gguf(stream: BinaryIO) -> Gguf:
    """Read the header of one GGUF file."""
    size = size_of(stream)
    with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[:4] != GGUF_MAGIC:
            raise BadInput("it is not a GGUF file: it does not start with GGUF")
        try:
            return _Header(data).read(size)
        except (struct.error, OverflowError, KeyError):
            raise BadInput(_DAMAGED) from None


class _Header:
    """A parser that moves forward through the bytes of a GGUF header."""

    def __init__(self, data: mmap.mmap) -> None:
        """Start just after the magic bytes."""
        self._data, self._position, self._string_count = data, len(GGUF_MAGIC), 0

    def read(self, size: int) -> Gguf:
        """Parse the whole header, and check that a file of `size` bytes holds all of its tensors."""
        version, tensor_count, key_count = self._unpack("IQQ")
        if version not in (2, 3):
            raise BadInput(f"it is GGUF version {version}; only 2 and 3 are read, in little-endian order")
        if max(tensor_count, key_count) > MOST_TENSORS:
            raise BadInput(f"it is over the limit of {MOST_TENSORS:,} tensors or keys, or is damaged")
        metadata = {self._read_string(): self._read_value(*self._unpack("I")) for _ in range(key_count)}
        placed = [self._read_tensor() for _ in range(tensor_count)]
        for (offset, tensor), (following, _) in pairwise(placed):
            if tensor.type == "Q2_0" and offset < following < offset + tensor.bytes:
                raise BadInput("its Q2_0 tensors have a fork's block size, which llama.cpp does not read")
        check_not_truncated(
            size, self._position + max((offset + tensor.bytes for offset, tensor in placed), default=0)
        )
        return Gguf(metadata, [tensor for _, tensor in placed])

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        """Read the next values in this `struct` format."""
        check_size(self._position, LARGEST_HEADER, "a header")
        values = struct.unpack_from(f"<{layout}", self._data, self._position)
        self._position += struct.calcsize(f"<{layout}")
        return values

    def _read_string(self) -> str:
        """Read the next string, truncating a long one."""
        [length] = self._unpack("Q")
        start, self._position = self._position, self._position + length
        if self._position > len(self._data):
            raise BadInput(_DAMAGED)
        return self._data[start : start + min(length, _LONGEST_KEPT)].decode(errors="replace")

    def _read_value(self, kind: int) -> Any:
        """Read the next metadata value. Lists of strings and long lists are skipped, and give None."""
        if kind != _ARRAY:
            return self._read_string() if kind == _STRING else self._unpack(_NUMBERS[kind])[0]
        kind, count = self._unpack("IQ")
        if kind == _STRING:
            self._skip_strings(count)
        elif count <= _LONGEST_KEPT:
            return list(self._unpack(f"{count}{_NUMBERS[kind]}"))
        else:
            self._unpack(f"{count * struct.calcsize(_NUMBERS[kind])}x")
        return None

    def _skip_strings(self, count: int) -> None:
        """Move past `count` length-prefixed strings. Raise `BadInput` if the file has too many."""
        self._string_count += count
        if self._string_count > MOST_VALUES:
            raise BadInput(f"it is over the limit of {MOST_VALUES:,} strings, or is damaged")
        length_at, data, at = struct.Struct("<Q").unpack_from, self._data, self._position
        for _ in range(count):
            at += 8 + length_at(data, at)[0]
        self._position = at

    def _read_tensor(self) -> tuple[int, Tensor]:
        """Read the next tensor's description, and return its data offset with it."""
        name, [rank] = self._read_string(), self._unpack("I")
        if not 1 <= rank <= 4:
            raise BadInput(_DAMAGED)
        *sizes, kind, offset = self._unpack(f"{rank}QIQ")
        if str(kind) not in gguf_facts()["types"]:
            raise BadInput(f"it has tensors of type {kind}, which comes from a fork or a newer llama.cpp")
        type_name, values, block_bytes = gguf_facts()["types"][str(kind)]
        return offset, Tensor(
            name, type_name, tuple(sizes[::-1]), -(-math.prod(sizes) // values) * block_bytes
        )
