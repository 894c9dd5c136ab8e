"""Marks the x86-64 instructions that bear on precision."""

import re
from collections.abc import Iterator
from functools import cache

import capstone

from precadvisor.artifacts.compiled.marks import BY_HAND, CALL, JUMP, NARROW, WIDEN, Mark

_WINDOW = 4096  # Capstone decodes all that it is given before it returns.
_ARITHMETIC = re.compile(
    r"v?(?:h?add|h?sub|addsub|mul|div|sqrt|min|max|dp|(?:rcp|rsqrt)\d*|fn?m(?:add|sub){1,2}\d*|fc?m(?:ul|add)c)"
    r"[ps]([dsh])"
)
_SUFFIXES = {"d": "fp64", "s": "fp32", "h": "fp16"}
_MNEMONICS = {
    **dict.fromkeys(("vcvtph2ps", "vcvtph2psx", "vcvtsh2ss"), WIDEN),
    **dict.fromkeys(("vcvtps2ph", "vcvtps2phx", "vcvtss2sh"), NARROW),
    **dict.fromkeys(("vdpbf16ps", "tdpbf16ps"), "bf16"),
    **dict.fromkeys(("pmaddubsw", "vpmaddubsw", "vpdpbusd", "vpdpbusds"), "int8"),
    **dict.fromkeys(("tdpbssd", "tdpbsud", "tdpbusd", "tdpbuud"), "int8"),
    "tdpfp16ps": "fp16",
    "call": CALL,
    "jmp": JUMP,
}
# Software conversion takes three steps close together: the shift between the formats' fractions (23 - 10
# bits), a mask for one of FP16's fields, and adding the difference of the exponents' biases (127 - 15).
_BIASES = (112, 112 << 10, 112 << 23)
_CONVERSION_STEPS = {
    **{(name, "0xd"): "shift" for name in ("shl", "shr")},
    **{(name, mask): "mask" for name in ("and", "cmp") for mask in ("0x3ff", "0x7c00", "0x7fff")},
    **{(name, hex(bias)): "bias" for name in ("add", "sub", "lea") for bias in _BIASES},
}
_STEP_MNEMONICS = {name for name, _ in _CONVERSION_STEPS}
_CONVERSION_BYTES = 128
_SLOT = re.compile(r"qword ptr \[rip ([-+]) (\w+)\]")

# Capstone 5 decodes none of AVX512-FP16, AVX512-BF16, AVX-VNNI and AMX. These are their encodings, by
# (opcode map, implied prefix, opcode).
_NONE, _66, _F3, _F2 = range(4)
_FMA_OPCODES = [row + column for row in (0x90, 0xA0, 0xB0) for column in range(6, 16)]
_ENCODINGS = {
    **{(5, p, opcode): "fp16" for p in (_NONE, _F3) for opcode in (0x51, 0x58, 0x59, *range(0x5C, 0x60))},
    **{(6, _66, opcode): "fp16" for opcode in (*_FMA_OPCODES, *range(0x4C, 0x50))},
    **{(6, p, opcode): "fp16" for p in (_F3, _F2) for opcode in (0x56, 0x57, 0xD6, 0xD7)},
    **{(6, p, 0x13): WIDEN for p in (_NONE, _66)},
    **{(5, p, 0x1D): NARROW for p in (_NONE, _66)},
    **{(2, p, opcode): "int8" for p in range(4) for opcode in (0x50, 0x51, 0x5E)},
    (2, _F3, 0x52): "bf16",
    (2, _F3, 0x5C): "bf16",
    (2, _F2, 0x5C): "fp16",
}
_MAP_1_WITH_IMMEDIATE = (0x70, 0x71, 0x72, 0x73, 0xC2, 0xC4, 0xC5, 0xC6)


def marks(code: bytes, address: int) -> Iterator[Mark]:
    """Disassemble code that starts at `address`, and yield its arithmetic, conversions, calls and jumps."""
    decoder, position = _decoder(), 0
    last_steps: dict[str, int] = {}
    while position < len(code):
        start = position
        window = code[position : position + _WINDOW]
        for at, size, mnemonic, operands in decoder.disasm_lite(window, address + position):
            position += size
            if (kind := _classify_mnemonic(mnemonic)) and (mark := _make_mark(kind, operands, at, size)):
                yield mark
            elif mnemonic in _STEP_MNEMONICS and (step := _conversion_step(mnemonic, operands)):
                last_steps[step] = at
                if len(last_steps) == 3 and at - min(last_steps.values()) < _CONVERSION_BYTES:
                    yield Mark(at, BY_HAND)
        if position == start:
            size, kind = _decode_vector(window[:15].ljust(15, b"\0"))
            if kind:
                yield Mark(address + position, kind)
            position += size


@cache
def _decoder() -> capstone.Cs:
    """Return the shared Capstone disassembler for x86-64."""
    return capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)


@cache
def _classify_mnemonic(mnemonic: str) -> str | None:
    """Classify a mnemonic as arithmetic in a precision, a conversion, a call or a jump, or return None."""
    name = mnemonic.rpartition(" ")[2]  # Without a prefix such as bnd.
    arithmetic = _ARITHMETIC.fullmatch(name)
    return _SUFFIXES[arithmetic[1]] if arithmetic else _MNEMONICS.get(name)


def _make_mark(kind: str, operands: str, address: int, size: int) -> Mark | None:
    """Record an instruction's address and kind, with the target address of a call or a jump.

    Return None if that target cannot be read from the operands.
    """
    if kind not in (CALL, JUMP):
        return Mark(address, kind)
    if operands[:1].isdigit() and ":" not in operands:
        return Mark(address, kind, int(operands, 0))
    slot = _SLOT.fullmatch(operands)
    return Mark(address, kind, (address + size + int(slot[1] + slot[2], 0)) % 2**64) if slot else None


def _conversion_step(mnemonic: str, operands: str) -> str | None:
    """Return "shift", "mask" or "bias" if an instruction looks like that part of a software FP16 conversion.

    Any other instruction gives None.
    """
    step = _CONVERSION_STEPS.get((mnemonic, operands.rpartition(" ")[2].rstrip("]")))
    return None if "sp" in operands else step  # 112 is also a common stack offset.


def _decode_vector(code: bytes) -> tuple[int, str | None]:
    """Return the length and kind of a VEX or EVEX instruction that Capstone cannot decode."""
    if code[0] == 0x62 and not code[1] & 0x08 and code[2] & 0x04:
        prefix_size, opcode_map, implied = 4, code[1] & 7, code[2] & 3
    elif code[0] == 0xC4:
        prefix_size, opcode_map, implied = 3, code[1] & 31, code[2] & 3
    elif code[0] == 0xC5:
        prefix_size, opcode_map, implied = 2, 1, code[1] & 3
    else:
        return 1, None
    opcode, modrm, sib = code[prefix_size : prefix_size + 3]
    mode, register = modrm >> 6, modrm & 7
    has_sib = mode != 3 and register == 4
    lacks_base = mode == 0 and (sib & 7 if has_sib else register) == 5
    displacement = 4 if mode == 2 or lacks_base else 1 if mode == 1 else 0
    has_immediate = opcode_map == 3 or (opcode_map == 1 and opcode in _MAP_1_WITH_IMMEDIATE)
    size = prefix_size + 2 + has_sib + displacement + has_immediate
    return size, _ENCODINGS.get((opcode_map, implied, opcode))
