"""Points from a step that stays wide to the question that may speed it up with no loss of accuracy."""

from collections.abc import Sequence

from precadvisor.core.devices import Device
from precadvisor.core.results import Finding
from precadvisor.runners.solving import MOST_COLUMNS_SHARE
from precadvisor.tuning.diagnosis import describe_step
from precadvisor.tuning.report import MatrixCall, StepDetail

_LEAST_SIZE = 1500  # Smaller matrices gain little or nothing.
_PRODUCTS = ("matmul", "dot", "mm")


def full_accuracy_hint(steps: Sequence[StepDetail], device: Device) -> list[Finding]:
    """Return a note for the first step that is a large FP64 solve, or a large FP32 product on a GPU."""
    for detail in steps:
        for call in detail.matrix_calls:
            if call.precision == detail.step.precision and (found := _method_and_question(call, device)):
                message = (
                    f"{found[0]} may speed up {describe_step(detail.step)} at full accuracy. "
                    "That is a routine of its own and not an edit to your line, so it was not tried."
                )
                where = device.id if device.id.startswith(("cpu", "cuda:")) else device.name
                fix = f"Call the function() of precadvisor.recommend({found[1]}, device={where!r}) there."
                return [Finding("full-accuracy", "info", message, fix)]
    return []


def _method_and_question(call: MatrixCall, device: Device) -> tuple[str, str] | None:
    """Return the method that suits a call, and the arguments of `recommend` for it."""
    verb, precision, m, n, k = call
    if (verb, precision) == ("solve", "fp64") and m >= max(_LEAST_SIZE, n / MOST_COLUMNS_SHARE):
        return "Refining FP32 factors", f"'solve', shape={m}, rhs={n}, dtype='fp64'"
    is_large_product = verb in _PRODUCTS and min(m, n, k) >= _LEAST_SIZE
    if is_large_product and precision == "fp32" and "tf32" in device.tensor_precisions:
        return "A split into FP16 pieces", f"'gemm', shape=({m}, {n}, {k}), dtype='fp32', tolerance=1e-5"
    return None
