"""A GGUF file's header. The gguf package would load NumPy, and take seconds over a vocabulary."""

import math
import mmap
import re
import struct
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from precadvisor.artifacts.files import open_file, size_of
from precadvisor.artifacts.weights import GGUF_MAGIC
from precadvisor.artifacts.weights.tensor import LARGEST_HEADER, MOST_TENSORS, Tensor, check_whole
from precadvisor.catalog.facts.checkpoints import gguf_facts
from precadvisor.core.errors import BadInput
from precadvisor.core.reading import MOST_VALUES, check_size
from precadvisor.core.units import quote

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LONGEST_KEPT = 4096  # Of a list or a string. The longer ones are vocabularies and templates.
_SPLIT = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf", re.DOTALL)
_DAMAGED = "its GGUF header is damaged or cut short; download it again"


class Gguf(NamedTuple):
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
        """The name of its mixture of types, or else of the type that holds the most weights."""
        if mixture := gguf_facts()["mixtures"].get(str(self.metadata.get("general.file_type"))):
            return str(mixture)
        types = {tensor.type for tensor in self.tensors}
        return max(sorted(types), key=lambda name: sum(t.values for t in self.tensors if t.type == name))


def read_all_parts(path: Path) -> tuple[Gguf, list[Path]]:
    """Read a model that may be split over files, given any of them. Return it with those files, in order.

    As in llama.cpp, the header says whether there are other parts, and the file's name says where they are.
    """
    given = _read_file(path)
    number, count = given.part
    if count == 1:
        return given, [path]
    split, ending = _SPLIT.fullmatch(path.name), _ending(number, count)
    if not (split and path.name.endswith(ending)):
        raise BadInput(
            f"{quote(path.name)} is only part {number} of {count} of a model. llama.cpp finds the others by "
            f"name, so put them all in one folder under their first names; this one's ended in {ending}"
        )
    files, parts = [], []
    for place in range(1, count + 1):
        files.append(file := path.with_name(split[1] + _ending(place, count)))
        parts.append(given if file == path else _read_file(file))
        if parts[-1].part != (place, count):
            raise BadInput(f"{quote(file.name)} is not part {place} of {count}, as its header says otherwise")
    tensors = [tensor for part in parts for tensor in part.tensors]
    if len(tensors) != parts[0].metadata.get("split.tensors.count", len(tensors)):
        raise BadInput(
            f"the {count} parts of {quote(path.name)} are not all of one model; download them again"
        )
    return Gguf(parts[0].metadata, tensors), files  # Only the first has the model's metadata.


def _ending(number: int, count: int) -> str:
    return f"-{number:05}-of-{count:05}.gguf"


def _read_file(path: Path) -> Gguf:
    with open_file(path) as stream:
        return read_gguf(stream)


def read_gguf(stream: BinaryIO) -> Gguf:
    size = size_of(stream)
    with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[:4] != GGUF_MAGIC:
            raise BadInput("it is not a GGUF file: it does not start with GGUF")
        try:
            return _Header(data).read(size)
        except (struct.error, OverflowError, KeyError):
            raise BadInput(_DAMAGED) from None


class _Header:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._at, self._strings = data, len(GGUF_MAGIC), 0

    def read(self, size: int) -> Gguf:
        version, tensor_count, key_count = self._take("IQQ")
        if version not in (2, 3):
            raise BadInput(f"it is GGUF version {version}; only 2 and 3 are read, in little-endian order")
        if max(tensor_count, key_count) > MOST_TENSORS:
            raise BadInput(f"it is over the limit of {MOST_TENSORS:,} tensors or keys, or is damaged")
        metadata = {self._string(): self._value(*self._take("I")) for _ in range(key_count)}
        placed = [self._tensor() for _ in range(tensor_count)]
        for (offset, tensor), (following, _) in pairwise(placed):
            if tensor.type == "Q2_0" and offset < following < offset + tensor.bytes:
                raise BadInput("its Q2_0 tensors have a fork's block size, which llama.cpp does not read")
        check_whole(size, self._at + max((offset + tensor.bytes for offset, tensor in placed), default=0))
        return Gguf(metadata, [tensor for _, tensor in placed])

    def _take(self, layout: str) -> tuple[Any, ...]:
        check_size(self._at, LARGEST_HEADER, "a header")
        values = struct.unpack_from(f"<{layout}", self._data, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return values

    def _string(self) -> str:
        [length] = self._take("Q")
        start, self._at = self._at, self._at + length
        if self._at > len(self._data):
            raise BadInput(_DAMAGED)
        return self._data[start : start + min(length, _LONGEST_KEPT)].decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._string() if kind == _STRING else self._take(_NUMBERS[kind])[0]
        kind, count = self._take("IQ")
        if kind == _STRING:
            self._skip_strings(count)
        elif count <= _LONGEST_KEPT:
            return list(self._take(f"{count}{_NUMBERS[kind]}"))
        else:
            self._take(f"{count * struct.calcsize(_NUMBERS[kind])}x")
        return None

    def _skip_strings(self, count: int) -> None:
        self._strings += count
        if self._strings > MOST_VALUES:
            raise BadInput(f"it is over the limit of {MOST_VALUES:,} strings, or is damaged")
        length_at, data, at = struct.Struct("<Q").unpack_from, self._data, self._at
        for _ in range(count):
            at += 8 + length_at(data, at)[0]
        self._at = at

    def _tensor(self) -> tuple[int, Tensor]:
        name, [rank] = self._string(), self._take("I")
        if not 1 <= rank <= 4:
            raise BadInput(_DAMAGED)
        *sizes, kind, offset = self._take(f"{rank}QIQ")
        if str(kind) not in gguf_facts()["types"]:
            raise BadInput(f"it has tensors of type {kind}, which is of a fork or a newer llama.cpp")
        type_name, values, block_bytes = gguf_facts()["types"][str(kind)]
        return offset, Tensor(
            name, type_name, tuple(sizes[::-1]), -(-math.prod(sizes) // values) * block_bytes
        )
