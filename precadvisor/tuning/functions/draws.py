"""Recognises a function whose random numbers depend on its precision.

From the same state, a generator gives other numbers in FP64 than in FP32. Such a function's FP64 result is
then no reference for it.
"""

import re
import sys
from types import FrameType

from precadvisor.tuning.functions.traced import Traced, eagerly

_DRAWS = re.compile(r"(randn?(_like)?|random|standard_\w+|normal|uniform|exponential|bernoulli|dropout)_?")


def draws_depend_on_type(traced: Traced) -> bool:
    """Return whether the function draws random numbers in a type that an FP64 run would change."""
    operations = traced.source.operations
    if any(
        _DRAWS.fullmatch(operations[index].verb) and own != "fp64" for index, own in traced.flow.own.items()
    ):
        return True
    # Enabling FP64 changes JAX's default type everywhere, also in code that is not traced.
    return traced.adapter.fp64_decorator() is not None and _calls_jax_random(traced)


def _calls_jax_random(traced: Traced) -> bool:
    """Run the original once more, and return whether it reaches `jax.random`."""
    modules, earlier = set[str](), sys.getprofile()

    def note(frame: FrameType, event: str, argument: object) -> None:
        modules.add(frame.f_globals.get("__name__", ""))

    with eagerly():
        sys.setprofile(note)
        try:
            traced.runs.run(lambda call: call.pass_to(traced.program.whole), 0)
        finally:
            sys.setprofile(earlier)
    return any(name.startswith("jax._src.random") for name in modules)
