"""Marks the aarch64 instructions that bear on precision."""

import re
from collections.abc import Iterator
from functools import cache

import capstone

from precadvisor.artifacts.compiled.marks import CALL, NARROW, WIDEN, Mark

_WINDOW = 4096  # Capstone decodes all that it is given before it returns.
_BY_REGISTER, _CONVERSION = "by register", "conversion"
_KINDS = (
    (r"f(n?m(la|ls|ad|sb|add|sub|ul)|mulx|add[pva]?|subr?|divr?|abd|sqrt|cmla|cadd)", _BY_REGISTER),
    (r"f((max|min)(nm)?[pv]?|recp[es]|rsqrt[es]|mmla|mop[as])", _BY_REGISTER),
    (r"fml[as]l[2bt]?", "fp16"),  # FP16 products, summed in FP32.
    (r"bf(dot|mmla|mlal[bt]|mop[as])", "bf16"),
    (r"(s|u|us|su)(dot|mmla|mop[as])", "int8"),
    (r"fcvt([ln][2t]?)?", _CONVERSION),
    (r"bl", CALL),
)
# The element size of h0, v0.8h or z0.h.
_ELEMENT = re.compile(r"\b([hsd])\d+\b|\.\d*([hsd])\b")
_PRECISIONS = {"h": "fp16", "s": "fp32", "d": "fp64"}


def marks(code: bytes, address: int) -> Iterator[Mark]:
    """Disassemble code that starts at `address`, and yield its arithmetic, conversions and calls."""
    decoder, position = _decoder(), 0
    while position < len(code):
        start = position
        window = code[position : position + _WINDOW]
        for at, size, mnemonic, operands in decoder.disasm_lite(window, address + position):
            position += size
            if (kind := _classify_mnemonic(mnemonic)) and (mark := _make_mark(kind, operands, at)):
                yield mark
        if position == start:  # Data, or an instruction newer than the decoder.
            position += 4


@cache
def _decoder() -> capstone.Cs:
    """Return the shared Capstone disassembler for aarch64."""
    return capstone.Cs(capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM)


@cache
def _classify_mnemonic(mnemonic: str) -> str | None:
    """Classify a mnemonic as floating-point arithmetic, a conversion or a call. Others give None."""
    return next((kind for pattern, kind in _KINDS if re.fullmatch(pattern, mnemonic)), None)


def _make_mark(kind: str, operands: str, address: int) -> Mark | None:
    """Record an instruction's address and kind, with the precision or call target in its operands.

    Return None if the operands show that it is irrelevant, as for a conversion that has no FP16.
    """
    if kind == CALL:
        return Mark(address, CALL, int(operands.lstrip("#"), 0) % 2**64)
    if kind not in (_BY_REGISTER, _CONVERSION):
        return Mark(address, kind)
    elements = [scalar or vector for scalar, vector in _ELEMENT.findall(operands)]
    if kind == _BY_REGISTER:
        return Mark(address, _PRECISIONS[elements[-1]]) if elements else None
    return Mark(address, NARROW if elements[0] == "h" else WIDEN) if "h" in elements else None
