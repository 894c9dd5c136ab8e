"""The number formats, and the names that people give them."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from precadvisor.core.errors import BadInput


class Precision(NamedTuple):
    """A number format's size, accuracy, range and names."""

    bits: float  # For each stored value, any scales included.
    significand_bits: int
    largest: float
    arithmetic: str  # The precision that it is computed in.
    type_name: str  # Of the arrays that hold it, in torch and, where it has the type, NumPy.
    other_names: str

    def bytes_for(self, values: float) -> int:
        """Return the bytes that this many values take, rounded up."""
        return math.ceil(values * self.bits / 8)

    @property
    def bytes(self) -> float:
        """The bytes for each stored value."""
        return self.bits / 8


_FP32_MAX = 3.4028234663852886e38
PRECISIONS = {
    "fp64": Precision(64, 53, 1.7976931348623157e308, "fp64", "float64", "f64 64f double complex128 cdouble"),
    "fp32": Precision(32, 24, _FP32_MAX, "fp32", "float32", "f32 32f float single complex64 cfloat"),
    "tf32": Precision(32, 11, _FP32_MAX, "tf32", "float32", "tensorfloat32"),
    "fp16": Precision(16, 11, 65504.0, "fp16", "float16", "f16 16f half complex32 chalf"),
    "bf16": Precision(16, 8, 3.3895313892515355e38, "bf16", "bfloat16", "bfloat 16bf"),
    "int8": Precision(8, 7, 127.0, "int8", "int8", "i8 s8 8i 8s qint8"),
    "fp8": Precision(8, 4, 448.0, "fp8", "float8_e4m3fn", "float8 f8 e4m3 fp8e4m3 float8e4m3 8fe4m3"),
    # A language model's weights, with a scale for each group. A scheme has its own bits.
    "int4": Precision(4.25, 3, 7.0, "fp16", "int4", "i4 s4 4bit q4 qint4 uint4 w4a16"),
    "fp4": Precision(
        4.25, 2, 6.0, "fp16", "float4_e2m1fn_x2", "float4 f4 e2m1 fp4e2m1 float4e2m1fn nvfp4 mxfp4"
    ),
}
COMPLEX_TYPES = {"fp64": "complex128", "fp32": "complex64"}
HALVES = tuple(name for name, precision in PRECISIONS.items() if precision.bits == 16)
QUANTISED = tuple(name for name, precision in PRECISIONS.items() if precision.bits < 16)
EIGHT_BIT = tuple(name for name, precision in PRECISIONS.items() if precision.bits == 8)
FOUR_BIT = tuple(name for name, precision in PRECISIONS.items() if precision.bits < 8)
WIDE = ("fp32", "fp64")  # The types of ordinary arrays.

TIE = 1.10  # A lower precision must be at least this many times faster to be chosen.

FP16_MAX = PRECISIONS["fp16"].largest
FP16_SMALLEST_NORMAL = 2.0**-14
_SMALLEST_NORMAL = {"fp64": 2.0**-1022, "fp32": 2.0**-126, "bf16": 2.0**-126, "fp16": FP16_SMALLEST_NORMAL}

# What frameworks write around a type's name: tf.float16, <dtype: 'float16'>, tensor(float16), at::kHalf,
# trt.DataType.HALF, CUDA_R_16F, CUDNN_DATA_HALF, CV_16F, __nv_bfloat16, mixed_float16 and int8_t.
_AROUND_A_NAME = (
    r"(?:<dtype: '|dtype\('|tensor\(|(?:[a-z_]+\d?(?:\.|::))+)?"
    r"(?:k|cuda_[rc]_|cudnn_data_|cv_|(?:__)?nv_|__|mixed_)?(\w+?)(?:_t|'>|'?\))?"
)


def parse_precision(value: object) -> str:
    """Return our name for a precision, given in any case, as a synonym or as another framework's type."""
    text = str(getattr(value, "__name__", value)).strip().lower()
    if text in PRECISIONS:
        return text
    found = re.fullmatch(_AROUND_A_NAME, text[:100])
    name = found and found[1].replace("_", "")
    for known, precision in PRECISIONS.items():
        if name in (known, precision.type_name.replace("_", ""), *precision.other_names.split()):
            return known
    raise BadInput(f"unknown precision {text[:40]!r}; choose from {', '.join(PRECISIONS)}")


def stored_as(precision: str) -> str:
    """Return the dtype of the arrays that a precision takes: "tf32" gives "fp32", and "int4" "bf16".

    TF32 is a way to multiply FP32 arrays, and an INT4 product packs its weights itself.
    """
    return {"tf32": "fp32", "int4": "bf16"}.get(precision, precision)


def widest(precisions: Iterable[str]) -> str:
    """Return the precision with the most bits."""
    return max(precisions, key=lambda precision: PRECISIONS[precision].bits)


def range_of(precision: str) -> tuple[float, float]:
    """Return the smallest normal and the largest finite magnitude of a floating-point type."""
    return _SMALLEST_NORMAL[precision], PRECISIONS[precision].largest


def loses_range(precision: str, arrays: str) -> bool:
    """Return whether arrays of type `arrays` can hold values far beyond the precision's range."""
    return PRECISIONS[stored_as(precision)].largest < PRECISIONS[arrays].largest / 2


def loses_accuracy(precision: str, arrays: str) -> bool:
    """Return whether the precision has fewer digits, or less range, than the type `arrays`."""
    fewer_digits = PRECISIONS[precision].significand_bits < PRECISIONS[arrays].significand_bits
    return fewer_digits or loses_range(precision, arrays)


def accuracy_rank(precision: str) -> tuple[int, float]:
    """Return a sort key that puts the most accurate precision first: by digits, then by range."""
    return -PRECISIONS[precision].significand_bits, -PRECISIONS[precision].largest


def unit_roundoff(precision: str) -> float:
    """Return the largest relative error of rounding one value to the precision."""
    return 2.0 ** -PRECISIONS[precision].significand_bits
