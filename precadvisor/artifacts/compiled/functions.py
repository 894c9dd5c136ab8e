"""Divides machine code into functions, and counts what each one does."""

from array import array
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import BinaryIO

from precadvisor.artifacts.compiled import arm, x86
from precadvisor.artifacts.compiled.elf import Binary, Section
from precadvisor.artifacts.compiled.marks import BY_HAND, CALL, JUMP, PRECISION_MARKS, Mark
from precadvisor.artifacts.files import read_at

HELPER_CALL = "helper call"
LOOKALIKE_CALL = "lookalike call"  # To code that converts FP16 in software, under no name that we know.
_STUB_LEAD = 4  # A PLT stub may have an endbr64 before its jump.


@dataclass
class CompiledFunction:
    """A compiled function, and how many instructions of each kind it has."""

    name: str
    counts: Counter[str] = field(default_factory=Counter)

    @property
    def arithmetic(self) -> dict[str, int]:
        """The number of arithmetic instructions in each precision."""
        return {precision: self.counts[precision] for precision in PRECISION_MARKS if self.counts[precision]}


def read_functions(stream: BinaryIO, binary: Binary) -> list[CompiledFunction]:
    """Disassemble a binary, and return its functions with their counts of arithmetic and FP16 conversions.

    They are in address order. Those with neither, and software FP16 conversion functions, are left out.
    """
    # Arrays, because a large library has millions of calls.
    places: defaultdict[str, array[int]] = defaultdict(lambda: array("Q"))
    targets = {CALL: array("Q"), JUMP: array("Q")}
    helpers = set(binary.helper_addresses)
    for section in binary.sections:
        places[HELPER_CALL].extend(section.helper_calls)
        for address, kind, target in _section_marks(stream, section, binary.machine):
            if kind == JUMP and section.name.startswith(".plt"):
                if target in binary.helper_addresses:
                    helpers.update((address, address - _STUB_LEAD))
                continue
            places[kind].append(address)
            if kind in targets:
                targets[kind].append(target)

    names = _function_starts(binary, targets[CALL])
    starts = sorted(names)
    functions: dict[int, CompiledFunction] = {}

    def count_mark(address: int, kind: str) -> None:
        """Add one to the count of `kind` instructions in the function that contains `address`."""
        start = starts[bisect_right(starts, address) - 1]
        if start not in functions:
            functions[start] = CompiledFunction(names[start] or f"code at {start:#x}")
        functions[start].counts[kind] += 1

    for kind in places.keys() - targets.keys():
        for address in places[kind]:
            count_mark(address, kind)
    lookalikes = {start for start, f in functions.items() if f.counts[BY_HAND] and not f.arithmetic}
    for kind, reached in targets.items():
        for address, target in zip(places[kind], reached, strict=True):
            if target in helpers or target in lookalikes:
                count_mark(address, HELPER_CALL if target in helpers else LOOKALIKE_CALL)
    return [functions[start] for start in sorted(functions.keys() - helpers - lookalikes)]


def _section_marks(stream: BinaryIO, section: Section, machine: str) -> Iterator[Mark]:
    """Disassemble a section, and yield its floating-point arithmetic, conversions and calls.

    Decoding restarts at each symbol, so that data within the code causes only local errors.
    """
    decode = x86.marks if machine == "x86-64" else arm.marks
    cuts = {section.address, section.address + section.size, *section.holds_data}
    cuts.update(function.address for function in section.functions)
    is_data = False
    for start, end in pairwise(sorted(cuts)):
        is_data = section.holds_data.get(start, is_data)
        if not is_data:
            yield from decode(read_at(stream, section.offset + start - section.address, end - start), start)


def _function_starts(binary: Binary, called: "array[int]") -> dict[int, str | None]:
    """Map the start address of each function to its name, or to None if it has none.

    In stripped code, a function starts wherever a call lands outside any symbol.
    """
    symbols = sorted(function for section in binary.sections for function in section.functions)
    addresses = [symbol.address for symbol in symbols]
    names: dict[int, str | None] = {section.address: None for section in binary.sections}
    for address in {*called, *(symbol.address + symbol.size for symbol in symbols)}:
        index = bisect_right(addresses, address) - 1
        if index < 0 or address >= symbols[index].address + symbols[index].size:
            names[address] = None
    return names | {symbol.address: symbol.name for symbol in symbols}
