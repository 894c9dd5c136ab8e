"""Converts between numbers and their bytes in a precision, without NumPy, which is slow to import."""

import struct
from collections.abc import Sequence

_CODES = {"fp64": "d", "fp32": "f", "fp16": "e", "int8": "b", "int32": "i"}


def pack(values: Sequence[float], precision: str) -> bytes:
    """Encode numbers as little-endian bytes of the precision."""
    if precision == "bf16":  # The upper half of an FP32.
        wide, narrow = pack(values, "fp32"), bytearray(2 * len(values))
        narrow[0::2], narrow[1::2] = wide[2::4], wide[3::4]
        return bytes(narrow)
    return struct.pack(f"<{len(values)}{_CODES[precision]}", *values)


def unpack(raw: bytes, precision: str) -> Sequence[float]:
    """Decode little-endian bytes of the precision as numbers."""
    if precision == "bf16":
        wide = bytearray(2 * len(raw))
        wide[2::4], wide[3::4] = raw[0::2], raw[1::2]
        return unpack(bytes(wide), "fp32")
    code = _CODES[precision]
    return struct.unpack(f"<{len(raw) // struct.calcsize(code)}{code}", raw)
