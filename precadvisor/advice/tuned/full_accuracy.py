"""Points from a step that stays wide to the question that may speed it up with no loss of accuracy."""

from collections.abc import Sequence

from precadvisor.core.devices import Device, has_cuda
from precadvisor.core.results import Finding
from precadvisor.runners.solving import MOST_COLUMNS_SHARE
from precadvisor.tuning.diagnosis import describe_step
from precadvisor.tuning.functions.full_accuracy import LEAST_SIZE
from precadvisor.tuning.report import MatrixCall, StepDetail

_PRODUCTS = ("matmul", "dot", "mm")


def full_accuracy_hint(steps: Sequence[StepDetail], device: Device) -> list[Finding]:
    """Return a note that precadvisor's own kernels may speed up an operation with no loss of accuracy.

    It is for the first of `steps` that is a large FP64 linear solve or FP32 matrix product on an NVIDIA GPU.
    The list is empty if there is none.
    """
    for detail in steps if has_cuda(device) else ():
        for call in detail.matrix_calls:
            if call.precision == detail.step.precision and (found := _method_and_question(call, device)):
                message = (
                    f"{found[0]} by our own kernels may speed up {describe_step(detail.step)} at full "
                    "accuracy. They need precadvisor at run time, so they were not tried."
                )
                where = device.id if device.id.startswith("cuda:") else device.name
                fix = f"Call the function() of precadvisor.recommend({found[1]}, device={where!r}) there."
                return [Finding("full-accuracy", "info", message, fix)]
    return []


def _method_and_question(call: MatrixCall, device: Device) -> tuple[str, str] | None:
    """Return the name of a faster, equally accurate method for a matrix call, or None if there is none.

    The name comes with the arguments, as source text, of the `recommend` call that provides the method.
    """
    verb, precision, m, n, k = call
    if (verb, precision) == ("solve", "fp64") and m >= max(LEAST_SIZE, n / MOST_COLUMNS_SHARE):
        return "A refined solve", f"'solve', shape={m}, rhs={n}, dtype='fp64'"
    is_large_product = verb in _PRODUCTS and min(m, n, k) >= LEAST_SIZE
    if is_large_product and precision == "fp32" and "tf32" in device.tensor_precisions:
        return "A split product", f"'gemm', shape=({m}, {n}, {k}), dtype='fp32', tolerance=1e-5"
    return None
