"""What the answer says about the way that a function was traced."""

from collections.abc import Iterator

from precadvisor.arrays.values import adapter_for, size_of, spec_of
from precadvisor.core.results import Finding
from precadvisor.core.units import join_words
from precadvisor.tuning.functions.traced import Traced

_LARGE_GLOBAL = 100_000  # Values.
_NUMBA_FIX = (
    "To make it FP32, pass float32 arrays, allow them in any signature, give the arrays that it makes "
    "dtype=x.dtype, and write its constants as np.float32(0.5): numba widens to FP64 at a plain 0.5."
)


def notes_on(traced: Traced, has_tf32: bool) -> Iterator[Finding]:
    """Yield notes for the user on the limits of tuning their function, and on its hidden behaviour.

    They cover calls that could not be traced into, TF32 that is already on (if the device `has_tf32`), and
    large global arrays that must be cast on every call.
    """
    program, survey = traced.program, traced.survey
    if program.opaque:
        message = f"{program.name} is tuned as one step, as {program.opaque}."
        yield Finding("one-step", "info", message, _NUMBA_FIX if "numba" in program.opaque else None)
    else:
        if names := _listed(survey.not_entered):
            message = f"The search did not enter {names}, so each call is one step."
            fix = (
                "Tune it by itself, or call it as a plain function, a module's function or a method of self."
            )
            yield Finding("not-entered", "info", message, fix)
        if names := _listed(survey.compiled):
            yield Finding("one-step", "info", f"numba compiles {names}, so it stays one step.", _NUMBA_FIX)
    if not traced.seen:
        message = f"{program.name} computes only on Python's own numbers, which are always FP64."
        yield Finding("no-arrays", "info", message, "Only work on arrays can be lowered.")
    operations = [(traced.source.operations[index], seen) for index, seen in traced.seen.items()]
    unasked = {
        each.step_name
        for each, seen in operations
        if seen.own == "fp32" and traced.adapter.uses_tf32(each.verb)
    }
    if has_tf32 and unasked:
        message = f"The original already runs {_listed(unasked)} in TF32, with three digits, on FP32 arrays."
        yield Finding("tf32-in-use", "warning", message, traced.adapter.tf32_switch)
    large = [
        name
        for name, x in program.values.items()
        if (spec := spec_of(x)) and spec.precision == "fp64" and size_of(x) > _LARGE_GLOBAL
        if hasattr(x, "setflags")
        and not (adapter_for(x).is_read_only(x) or traced.is_changed(f"global {name}"))
    ]
    if large:
        message = f"{join_words(large)} could be written to between calls, so each call pays for any cast."
        fix = (
            f"If it is constant, call {large[0]}.setflags(write=False) and tune again: it is then cast once."
        )
        yield Finding("global-is-writable", "info", message, fix)


def _listed(names: set[str]) -> str:
    """Return up to five names in backticks, as a phrase."""
    return join_words([f"`{name}`" for name in sorted(names)[:5]]) if names else ""
