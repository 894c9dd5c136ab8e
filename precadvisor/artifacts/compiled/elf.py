"""The code of an ELF file, with the names that it gives to functions and to the targets of calls."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from precadvisor.artifacts.compiled.gpu_code import gpu_code
from precadvisor.artifacts.files import read_at, size_of
from precadvisor.core.errors import BadInput
from precadvisor.core.reading import check_size
from precadvisor.core.units import describe_exception, printable

MOST_CODE_BYTES = 500_000_000
MOST_TABLE_BYTES = 500_000_000
MOST_SECTIONS = 60_000
_MACHINES = {"EM_X86_64": "x86-64", "EM_AARCH64": "aarch64"}
_TABLES = ("SHT_SYMTAB", "SHT_DYNSYM", "SHT_STRTAB", "SHT_RELA")
# pyelftools takes a hundred times longer per entry, and large libraries have millions.
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")
_FUNCTION_TYPES = (2, 10)  # STT_FUNC and STT_GNU_IFUNC

# The compiler runtimes' conversions and comparisons of FP16 values.
HELPERS = frozenset(
    (
        *("__extendhfsf2", "__extendhfdf2", "__truncsfhf2", "__truncdfhf2", "__trunctfhf2", "__truncxfhf2"),
        *("__gnu_h2f_ieee", "__gnu_f2h_ieee", "__eqhf2", "__nehf2"),
    )
)


class Symbol(NamedTuple):
    address: int
    size: int
    name: str


@dataclass
class Section:
    """A section of machine code, and the functions in it."""

    name: str
    address: int
    offset: int
    size: int
    functions: list[Symbol] = field(default_factory=list)
    holds_data: dict[int, bool] = field(default_factory=dict)  # From each address on: ARM's literal pools.
    helper_calls: list[int] = field(default_factory=list)  # Those that an object leaves to the linker.


@dataclass
class Binary:
    """The parts of an ELF file that the analysis needs."""

    machine: str
    sections: list[Section]
    helper_addresses: set[int]  # The helpers' code, or the slots where the loader puts their addresses.
    gpu_code: tuple[str, ...]


def read_elf(stream: BinaryIO) -> Binary:
    """Read an ELF file's code sections and function symbols.

    Also locate the compiler runtime's software FP16 functions, such as `__extendhfsf2`.
    """
    machine, is_object, headers = _read_headers(stream)
    code = {index: header for index, header in enumerate(headers) if _is_code(header)}
    tables = {index: header for index, header in enumerate(headers) if header["sh_type"] in _TABLES}
    check_size(sum(header["sh_size"] for header in code.values()), MOST_CODE_BYTES, "machine code")
    check_size(sum(header["sh_size"] for header in tables.values()), MOST_TABLE_BYTES, "symbol tables")
    size = size_of(stream)
    if any(header["sh_offset"] + header["sh_size"] > size for header in (code | tables).values()):
        raise BadInput("this ELF file is cut short or damaged: a section runs past its end")
    if not code:
        raise BadInput(
            "this ELF file has no section of machine code; if it was compiled with -flto or holds only "
            "debug information, inspect the linked library"
        )

    sections, end = {}, 0
    for index, header in code.items():
        address = end if is_object else header["sh_addr"]  # An object's sections all start at zero.
        sections[index] = Section(header["name"], address, header["sh_offset"], header["sh_size"])
        end = address + header["sh_size"]
        if end >= 2**64:
            raise BadInput("this ELF file is damaged: a section ends beyond the last address")
    binary = Binary(machine, list(sections.values()), set(), gpu_code(stream, headers))
    contents = {index: read_at(stream, h["sh_offset"], h["sh_size"]) for index, h in tables.items()}

    helpers = set()
    for index, header in tables.items():
        if header["sh_type"] in ("SHT_SYMTAB", "SHT_DYNSYM"):
            names = contents.get(header["sh_link"], b"")
            numbers = _place_symbols(contents[index], names, sections, is_object, binary.helper_addresses)
            helpers |= {(index, number) for number in numbers}
    for index, header in tables.items():
        if header["sh_type"] == "SHT_RELA" and helpers:
            target = sections.get(header["sh_info"])
            for offset, _, symbol, _ in _entries(_RELOCATION, contents[index]):
                if (header["sh_link"], symbol) not in helpers:
                    continue
                if not is_object:
                    binary.helper_addresses.add(offset)
                elif target and offset < target.size:
                    target.helper_calls.append(target.address + offset)
    return binary


def _read_headers(stream: BinaryIO) -> tuple[str, bool, list[dict[str, Any]]]:
    """Return the architecture, whether the file is an unlinked object, and its section headers."""
    try:
        elf = ELFFile(stream)
        machine = _MACHINES.get(elf["e_machine"]) if elf.elfclass == 64 and elf.little_endian else None
        if machine is None:
            name = printable(str(elf["e_machine"])).removeprefix("EM_")
            raise BadInput(f"it is {elf.elfclass}-bit ELF for {name}; only x86-64 and aarch64 code is read")
        if elf.num_sections() > MOST_SECTIONS:
            raise BadInput(f"it has more sections than the limit of {MOST_SECTIONS:,}")
        return machine, elf["e_type"] == "ET_REL", _section_headers(elf, stream)
    except BadInput:
        raise
    except Exception as error:  # On a damaged file pyelftools raises many types beside its own.
        raise BadInput(f"this ELF file is cut short or damaged ({describe_exception(error)})") from None


def _section_headers(elf: ELFFile, stream: BinaryIO) -> list[dict[str, Any]]:
    """Read each section's header and name.

    pyelftools' own sections would parse whole hash tables, and follow each name however long it is.
    """
    layout = elf.structs.Elf_Shdr
    places = (elf["e_shoff"] + index * elf["e_shentsize"] for index in range(elf.num_sections()))
    headers = [dict(layout.parse(read_at(stream, place, layout.sizeof()))) for place in places]
    for header in headers:
        name = read_at(stream, headers[elf.get_shstrndx()]["sh_offset"] + header["sh_name"], 100)
        header["name"] = name.partition(b"\0")[0].decode(errors="replace")
    return headers


def _is_code(header: dict[str, Any]) -> bool:
    """Return whether a section header describes machine code."""
    executable = header["sh_flags"] & SH_FLAGS.SHF_EXECINSTR
    return bool(executable and header["sh_type"] == "SHT_PROGBITS" and header["sh_size"])


def _entries(layout: struct.Struct, table: bytes) -> Iterator[tuple[int, ...]]:
    """Unpack the fixed-size entries of a table, ignoring an incomplete last one."""
    return layout.iter_unpack(memoryview(table)[: len(table) - len(table) % layout.size])


def _place_symbols(
    table: bytes, names: bytes, sections: dict[int, Section], is_object: bool, helper_addresses: set[int]
) -> list[int]:
    """Parse an ELF symbol table, and add its functions and ARM literal pools to `sections`.

    Return the symbol indices of software FP16 functions such as `__extendhfsf2`, and add their addresses to
    `helper_addresses`. `names` is the string table, and `is_object` means an unlinked object file.
    """
    helpers = []
    for number, (name_at, info, _, index, value, size) in enumerate(_entries(_SYMBOL, table)):
        name = names[name_at : name_at + 1000].partition(b"\0")[0].decode(errors="replace").partition("@")[0]
        if name in HELPERS:
            helpers.append(number)
        if (section := sections.get(index)) is None:
            continue
        address = value + section.address if is_object else value
        if not section.address <= address < section.address + section.size:
            continue
        if name in HELPERS:
            helper_addresses.add(address)
        if info & 0xF in _FUNCTION_TYPES:
            section.functions.append(Symbol(address, size, name))
        elif name.partition(".")[0] in ("$d", "$x"):
            section.holds_data[address] = name.startswith("$d")
    return helpers
