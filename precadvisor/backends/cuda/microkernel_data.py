"""The bytes that GPU microkernels read and write, made without NumPy, which is slow to import."""

import random

from precadvisor.core.precisions import PRECISIONS

_ONE = {
    "fp64": 0x3FF0_0000_0000_0000,
    "fp32": 0x3F80_0000,
    "tf32": 0x3F80_0000,
    "fp16": 0x3C00,
    "bf16": 0x3F80,
    "fp8": 0x38,
    "int8": 1,
}


def ones(precision: str, size: int) -> bytes:
    """Return `size` bytes of ones in the precision."""
    return _repeat(_ONE[precision], precision, size)


def random_values(precision: str, size: int, *, below_one: bool = False) -> bytes:
    """Return `size` bytes of random values in the precision.

    Integers take any value. Floats have either sign, and magnitudes from 1/8 to 2, or to 1/2 with
    `below_one`.
    """
    noise = random.Random(0).getrandbits(8 * size)
    if precision == "int8":
        return noise.to_bytes(size, "little")
    one = _ONE[precision]
    sign = 1 << (8 * PRECISIONS[precision].bytes_for(1) - 1)
    lowest_exponent_bit = one & -one
    eighth = one - 3 * lowest_exponent_bit
    free = sign | ((2 if below_one else 4) * lowest_exponent_bit - 1)
    free_bits = int.from_bytes(_repeat(free, precision, size), "little")
    fixed_bits = int.from_bytes(_repeat(eighth, precision, size), "little")
    return (noise & free_bits | fixed_bits).to_bytes(size, "little")


def _repeat(bits: int, precision: str, size: int) -> bytes:
    """Fill `size` bytes with one value's bit pattern."""
    width = PRECISIONS[precision].bytes_for(1)
    return bits.to_bytes(width, "little") * (size // width)
