"""Answers a question at a range of sizes, within one deadline."""

import time
from collections.abc import Callable
from typing import Any

from precadvisor.advice.answer import Advice
from precadvisor.advice.sweeps.ladder import ladder
from precadvisor.advice.sweeps.result import Rung, Sweep
from precadvisor.advice.sweeps.rungs import label_of, make_rung
from precadvisor.advice.sweeps.summary import summarise
from precadvisor.api.advising import adviser
from precadvisor.api.question import parse_question
from precadvisor.core.errors import BadInput
from precadvisor.trials.worker.pool import Progress
from precadvisor.workloads.network import Network
from precadvisor.workloads.question import Question

DEFAULT_TIMEOUT = 60.0
# Starting a worker and loading a library take seconds, so a few finished sizes beat many cut short.
_USEFUL_SECONDS = 10.0
_LEAST_SECONDS = 2.0


def sweep(workload: str | None = None, **question: Any) -> Sweep:
    """Answer the question at a range of sizes around its own, and say where the answer changes.

    The keywords are those of `recommend`, except `sample`. `timeout` is for the whole sweep.
    Raises `BadInput` for a question that cannot be answered as asked.
    """
    return run_sweep(parse_sweep(workload, **question))


def parse_sweep(workload: object = None, **question: Any) -> Question:
    """Parse a sweep's question, refusing a sample or a model that fixes the size."""
    if question.get("sample") is not None or question.get("samples") is not None:
        raise BadInput(
            "a sweep varies the shape, but a sample (--input) fixes it; "
            "give --shape and --max-abs instead, or ask `recommend` about the sample"
        )
    parsed = parse_question(workload, loads_weights=False, **({"timeout": DEFAULT_TIMEOUT} | question))
    if isinstance(parsed.workload, Network) and (model := parsed.workload.model).fixed_batch:
        raise BadInput(
            f"a sweep varies the batch, but {model.name} is fixed at {model.fixed_batch}; "
            "export it with a dynamic batch"
        )
    return parsed


def run_sweep(question: Question, progress: Progress | None = None) -> Sweep:
    """Answer the question at each size, starting with its own, and summarise the answers."""
    deadline = time.monotonic() + question.timeout
    prefix = ""

    def report(step: str) -> None:
        if progress:
            progress(prefix + step)

    with adviser(question, report) as ask:
        # The ladder depends on the device, which an estimate finds and probes.
        estimate = ask(question._replace(effort="estimate"))
        workloads = ladder(question.workload, estimate.device)
        given = workloads.index(question.workload)
        # The user's own size is the last to be left without time, and the costly ones are the first.
        order = [*range(given, -1, -1), *range(given + 1, len(workloads))]
        rungs: dict[int, Rung] = {}
        for done, index in enumerate(order):
            asked = question._replace(workload=workloads[index])
            prefix = f"size {done + 1} of {len(order)}, {label_of(asked.workload, question.workload)}: "
            advice, out_of_time = _ask_in_time(ask, asked, deadline - time.monotonic(), len(order) - done)
            rungs[index] = make_rung(asked, advice, question.workload, out_of_time=out_of_time)
    return summarise(question, [rungs[index] for index in sorted(rungs)], estimate)


def _ask_in_time(
    ask: Callable[[Question], Advice], question: Question, seconds_left: float, rungs_left: int
) -> tuple[Advice, bool]:
    """Call `ask` for one size of a sweep, giving it a share of `seconds_left` among `rungs_left` sizes.

    Return the advice, and whether lack of time forced an estimate in place of benchmarks.
    """
    if seconds_left < _LEAST_SECONDS:
        estimate = question._replace(effort="estimate", timeout=_LEAST_SECONDS)
        return ask(estimate), question.effort != "estimate"
    share = min(seconds_left, max(seconds_left / rungs_left, _USEFUL_SECONDS))
    return ask(question._replace(timeout=share)), False
