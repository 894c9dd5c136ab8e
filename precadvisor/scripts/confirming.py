"""In a worker: runs a loop that was tuned on its first rounds at full length, as it is and as it would be."""

import functools
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, NamedTuple

from precadvisor.core.effects import refusing_effects
from precadvisor.trials.metrics import call_error
from precadvisor.tuning.functions.compiled import CompiledSource
from precadvisor.tuning.functions.program import program_of
from precadvisor.tuning.functions.runs import Runs, wait_for
from precadvisor.tuning.request import TuningRequest
from precadvisor.tuning.targets import import_target, on_the_device
from precadvisor.workloads.pickling import unpickled

_REPEATING_SECONDS, _MOST_REPEATS = 2, 5


class Confirmation(NamedTuple):
    """How the tuned source compares with the original over a whole loop."""

    speedup: float
    error: float


def confirm(request: TuningRequest, source: str, aliases: dict[str, str]) -> Iterator[Confirmation]:
    """Run the original function and its tuned `source` at full length, and yield the speed-up and error.

    The request's first sample is a short warm-up, and its second is measured. `aliases` maps each module that
    `source` uses to the name that it has there.
    """
    warnings.simplefilter("ignore")
    target = import_target(str(request.target))
    (short, whole), synchronize = on_the_device(request, unpickled(request.samples))
    program = program_of(target, short)
    times: tuple[list[float], list[float]] = [], []
    values = {alias: import_module(name) for name, alias in aliases.items()} | program.values

    def timed(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
        @functools.wraps(target)
        def call(*args: Any) -> Any:
            synchronize()
            start = time.perf_counter()
            result = wait_for(function(*args))
            synchronize()
            seconds.append(time.perf_counter() - start)
            return result

        return call

    compiled = CompiledSource(source, program)
    tuned = timed(lambda *args: compiled.given(values)(*args), times[1])
    runs = Runs(program._replace(whole=timed(target, times[0])), [short, whole])
    with refusing_effects(tempfile.gettempdir()):
        runs.run(lambda call: call.pass_to(tuned), 0)
        while len(times[0]) <= _MOST_REPEATS and (len(times[0]) < 2 or sum(times[0]) < _REPEATING_SECONDS):
            expected = runs.original(1, again=True).outputs
            found = runs.run(lambda call: call.pass_to(tuned), 1).outputs
    yield Confirmation(min(times[0][1:]) / min(times[1][1:]), call_error(request.metric, found, expected))
