"""Reads the types and shapes of the arrays that a caller gives to an operation's function."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from precadvisor.arrays.adapter import ArrayAdapter, ArrayType, adapter_of
from precadvisor.backends.arrays import Shape
from precadvisor.core.errors import BadInput
from precadvisor.core.precisions import PRECISIONS, QUANTISED, widest
from precadvisor.core.units import join_words
from precadvisor.libraries import LIBRARIES
from precadvisor.workloads.base import Workload

# The floating-point type that holds each kind of integer, such as an image's pixels.
_INTEGER_TYPES = {
    **dict.fromkeys(("bool", "int8", "uint8", "int16", "uint16"), "fp32"),
    **dict.fromkeys(("int32", "uint32", "int64", "uint64"), "fp64"),
}


class OperandShape(NamedTuple):
    """An operand or a result, as the workload defines it."""

    shape: Shape  # With a last axis of two if it is complex.
    complex: bool

    def shape_in(self, form: ArrayType) -> Shape:
        """Return this operand's shape in dtype `form`: a complex dtype drops the (real, imaginary) axis."""
        return self.shape[:-1] if form.complex else self.shape


class Operands(NamedTuple):
    """The array library, device, types and shapes of one call, and of its result."""

    adapter: ArrayAdapter
    place: str
    form: ArrayType  # The type of every operand, after promotion.
    shapes: Sequence[Shape]
    workload: Workload  # With the call's batch.
    values: Sequence[OperandShape]
    result: OperandShape
    result_form: ArrayType
    result_shape: Shape
    channels_last: bool
    needs_gradient: bool
    real_signal: bool  # Whether a complex FFT is given real values.
    promote: Callable[[Any], Any] | None  # Brings an operand to `form`, if their types differ from it.
    operator: Callable[..., Any] | None = None  # Set where the shapes are not the workload's, but suit this.


def read_operands(work: Workload, arrays: Sequence[Any], own_type: str, *, inverse: bool) -> Operands:
    """Check a call's arrays against the workload, and describe their library, device, dtype and shapes.

    `own_type` is the recommended setting's dtype, and the only quantised one accepted. With `inverse`, the
    input is a spectrum. Raises `BadInput` for arrays that do not suit the work.
    """
    if len(arrays) != (count := len(work.operand_shapes)):
        raise BadInput(f"{work.name} takes {count} {'array' if count == 1 else 'arrays'}, not {len(arrays)}")
    adapter, own_shapes = _common_adapter(arrays), [tuple(x.shape) for x in arrays]
    shapes = work.read_shapes(own_shapes)
    values, _ = _inputs_and_result(work, inverse)
    forms = [_array_type(work, adapter, x, each, own_type) for x, each in zip(arrays, values, strict=True)]
    form = _promoted_type(forms)
    real_signal = work.is_transform and work.complex_input
    real_signal = real_signal and not (inverse or form.complex or _are_pairs(shapes[0], values[0]))
    # An operator promotes a mixture of real and complex arrays in its own way.
    mixed = work.complex_input and not work.is_transform and {form._replace(complex=True)} != set(forms)
    if real_signal:
        form, values = (
            ArrayType(widest(["fp32", form.precision])),
            [OperandShape(values[0].shape[:-1], False)],
        )
    wanted = values[0].shape_in(form)
    resized = _resized(work, shapes[0], wanted)
    values, result = _inputs_and_result(resized, inverse)
    if real_signal:
        values = [OperandShape(values[0].shape[:-1], False)]
    operator = work.operator_for(shapes) if mixed else None
    operator = operator or _check_shapes(resized, shapes, [each.shape_in(form) for each in values], form)
    in_pairs = values[0].complex and not form.complex
    result_form = ArrayType(
        form.precision, result.complex and not in_pairs and form.precision in adapter.complex_precisions
    )
    result_shape = _result_shape(shapes[0], values[0].shape_in(form), result.shape_in(result_form))
    if work.result_shaped_like is not None:
        result_shape = own_shapes[work.result_shaped_like]
    uniform = mixed or all(adapter.type_name(x) == form.type_name for x in arrays)
    return Operands(
        adapter=adapter,
        place=_common_place(adapter, arrays),
        form=form,
        shapes=own_shapes,
        workload=resized,
        values=values,
        result=result,
        result_form=result_form,
        result_shape=result_shape,
        channels_last=adapter.is_dense(arrays[0], channels_last=True),
        needs_gradient=any(map(adapter.needs_gradient, arrays)),
        real_signal=real_signal,
        promote=None if uniform else lambda x: adapter.cast(x, form.precision),
        operator=operator,
    )


def _inputs_and_result(work: Workload, inverse: bool) -> tuple[list[OperandShape], OperandShape]:
    """Return the workload's operands and its result, swapped for an inverse transform."""
    operands = [OperandShape(shape, work.complex_input) for shape in work.operand_shapes]
    result = OperandShape(work.output_shape, work.complex_output)
    return ([result], operands[0]) if inverse else (operands, result)


def _common_adapter(arrays: Sequence[Any]) -> ArrayAdapter:
    """Return the adapter for the arrays' library, or raise `BadInput` if they do not share a known one."""
    adapters = []
    for x in arrays:
        if (adapter := adapter_of(x)) is None:
            known = join_words(library.title for library in LIBRARIES.values() if library.adapter)
            raise BadInput(
                f"the function takes arrays of {known}, not a {type(x).__name__}; "
                "convert it with asarray or from_dlpack"
            )
        adapters.append(adapter)
    if len(modules := dict.fromkeys(adapter.module for adapter in adapters)) > 1:
        raise BadInput(f"the arrays are of {join_words(modules)}; give them all from one library")
    return adapters[0]


def _common_place(adapter: ArrayAdapter, arrays: Sequence[Any]) -> str:
    """Return the device that the arrays are on, or raise `BadInput` if they are on several."""
    if len(places := list(dict.fromkeys(map(adapter.place, arrays)))) > 1:
        raise BadInput(f"the arrays are on {join_words(places)}; move them to one device")
    return places[0]


def _array_type(
    work: Workload, adapter: ArrayAdapter, x: Any, values: OperandShape, own_type: str
) -> ArrayType:
    """Return the dtype that the array `x` is computed in, or raise `BadInput` if `work` cannot take it.

    `values` says whether the operand is complex. `own_type` is the only quantised precision accepted.
    """
    usable = [each for each in adapter.precisions if each == own_type or each not in QUANTISED]
    forms = [
        ArrayType(each, True) for each in usable if values.complex and each in adapter.complex_precisions
    ]
    forms += map(ArrayType, usable)
    name = adapter.type_name(x)
    if form := next((form for form in forms if form.type_name == name), None):
        return form
    # `@` and `+` keep integers, where transforms and filters make floating-point values of them.
    if name in _INTEGER_TYPES and not work.operator_for(work.operand_shapes):
        return ArrayType(_INTEGER_TYPES[name])
    accepted = join_words((form.type_name for form in forms), "or")
    raise BadInput(f"an array is {name}, and {work.name} takes {accepted}")


def _promoted_type(forms: Sequence[ArrayType]) -> ArrayType:
    """Return the type to compute in: the operands' own if they agree, or else the widest, at least FP32."""
    precisions = {form.precision for form in forms}
    if len(precisions) == 1:
        return forms[0]
    return ArrayType(max(("fp32", *precisions), key=lambda precision: PRECISIONS[precision].bits))


def _are_pairs(shape: Shape, values: OperandShape) -> bool:
    """Return whether an array of real numbers holds (real, imaginary) pairs in its last axis."""
    item = values.shape[1:]
    return shape[-len(item) :] == item


def _resized(work: Workload, given: Shape, wanted: Shape) -> Workload:
    """Return the workload with its batch size taken from `given`, the shape of the first input array.

    `wanted` is the shape that the workload expects for that array.
    """
    if work.takes_any_shape:
        return work
    padded = (1,) * (len(wanted) - len(given)) + given
    batch = math.prod(padded[: len(padded) - len(wanted) + 1])
    return replace(work, batch=batch) if batch else work


def _fits(given: Shape, wanted: Shape) -> bool:
    """Return whether a shape matches, allowing missing leading 1s and a batch split over several axes."""
    padded, item = (1,) * (len(wanted) - len(given)) + given, len(wanted) - 1
    return padded[-item:] == wanted[1:] and math.prod(padded[:-item]) == wanted[0]


def _check_shapes(
    work: Workload, shapes: Sequence[Shape], wanted: Sequence[Shape], form: ArrayType
) -> Callable[..., Any] | None:
    """Check the arrays' shapes against `wanted`: return None if they match, or raise `BadInput`.

    If they differ but `@` or `+` can take them, return that operator to run instead.
    """
    operator = work.operator_for(shapes)
    if work.takes_any_shape:
        fitting = [shape == shapes[0] and math.prod(shape) == math.prod(wanted[0]) for shape in shapes]
    else:
        fitting = list(map(_fits, shapes, wanted))
    # An operator reads vectors and unequal stacks in its own way, which the caller expects.
    if all(fitting) and not (operator and len({(len(shape), shape[:-2]) for shape in shapes}) > 1):
        return None
    if operator and form.precision not in QUANTISED:  # On 8-bit arrays it would overflow.
        return operator
    if all(fitting):
        return None
    wrong = fitting.index(False)
    name = "the array" if len(shapes) == 1 else f"array {wrong + 1}"
    raise BadInput(
        f"{name} has shape {shapes[wrong]}, and {work.describe()} takes {wanted[wrong]}; "
        "ask again for another shape"
    )


def _result_shape(first: Shape, wanted_first: Shape, result: Shape) -> Shape:
    """Return the shape `result` with its batch axis replaced by the first input's leading axes.

    `first` is that input's actual shape, and `wanted_first` the shape that the workload expects for it.
    """
    left_out = len(wanted_first) - len(first)
    if left_out <= 0:
        return (*first[: 1 - left_out], *result[1:])
    while left_out and result[0] == 1:
        result, left_out = result[1:], left_out - 1
    return result
