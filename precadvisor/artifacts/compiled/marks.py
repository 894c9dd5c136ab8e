"""What we note about an instruction. Arithmetic is marked with its precision."""

from typing import NamedTuple

PRECISION_MARKS = ("fp64", "fp32", "fp16", "bf16", "int8")
WIDEN = "widen"  # Hardware conversion from FP16.
NARROW = "narrow"  # Hardware conversion to FP16.
BY_HAND = "by hand"  # Integer instructions that convert FP16.
CALL = "call"
JUMP = "jump"  # May leave the function, as a tail call.


class Mark(NamedTuple):
    """An instruction that matters to the analysis: arithmetic, a conversion, a call or a jump."""

    address: int
    kind: str
    target: int = 0  # Where a call or jump goes; for an indirect one, the slot that holds the target.
