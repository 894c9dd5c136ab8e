"""Rules for what limits the work: launches and memory."""

from precadvisor.advice.case import Case
from precadvisor.advice.rules.registry import answer_rule, candidate_rule
from precadvisor.catalog.facts.other_gpus import usable_memory
from precadvisor.core.results import Candidate, setting_of
from precadvisor.core.trial import OUT_OF_MEMORY, Trial
from precadvisor.core.units import format_bytes, format_seconds
from precadvisor.estimates.factors import modelled_timing
from precadvisor.runners.rule import OUR_MEASUREMENTS, OUR_METHOD, Outcome, Verdict, unsupported
from precadvisor.workloads.base import Workload


def part_that_fits(case: Case, precision: str) -> Workload:
    """Return the workload, or if it exceeds device memory, a smaller piece such as a reduced batch.

    The piece aims at a quarter of the memory, which leaves room for the library's workspace.
    """
    needed, capacity = case.workload.memory(precision), None if case.fit else usable_memory(case.device)
    return case.workload.part(capacity / (4 * needed)) if capacity and needed > capacity else case.workload


@candidate_rule("memory", source=OUR_METHOD, fix="Run the batch in parts.")
def memory(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """Operands and output must fit in the device's memory. If they do not, the batch can run in parts,
    as the snippet then does; if one item does not, the candidate cannot run."""
    capacity, precision = usable_memory(case.device), candidate.precision
    if candidate.status == "unsupported":
        return None
    if (fit := case.fit) and fit.free and (needed := fit.needed(setting_of(candidate))) > fit.free:
        message = f"It takes {format_bytes(needed)}, and the device leaves {format_bytes(fit.free)} free."
        if not fit.fits(setting_of(candidate)):
            return unsupported(message, "Use narrower weights, a shorter context or a larger device.")
        return Verdict(message, "warning") if case.workload.batch > 1 else None
    if capacity and not fit and (needed := case.workload.memory(precision)) > capacity:
        message = f"In {precision} it takes {format_bytes(needed)}; the device has {format_bytes(capacity)}."
        part = part_that_fits(case, precision)
        if part.memory(precision) > capacity:
            return unsupported(message, "Use a smaller shape or a larger device.")
        return Verdict(message, "warning", fix=f"Run it in parts such as {part.describe()}.")
    if trial and trial.failure == OUT_OF_MEMORY:
        return Verdict("Too little memory was free for a trial.", "warning", fix="Free some, and ask again.")
    return None


@answer_rule(
    "launch-bound",
    *("fft", "gemm", "conv1d", "conv2d", "elementwise", "attention"),
    source=OUR_MEASUREMENTS,
    fix="Put more work in each call with a larger batch, or replay the calls as a graph.",
)
def launch_bound(case: Case, outcome: Outcome) -> Verdict | None:
    """Starting a GPU kernel takes microseconds whatever its precision. When the work is shorter than
    that, a narrower type gains nothing."""
    best, moving = outcome.best, _memory_seconds(case, "fp32")
    if not case.on_accelerator or not (best and best.seconds and moving):
        return None
    peak = case.device.peak("fp32")
    working = max(moving, case.workload.operations / peak.ops_per_second if peak else 0)
    if (
        best.seconds > 4 * modelled_timing(case.workload, setting_of(best), case.device).calling
        or working > best.seconds / 2
    ):
        return None
    return Verdict(f"Launch-bound: most of the {format_seconds(best.seconds)} is overhead, in any precision.")


@answer_rule("memory-bound", "gemm", "conv2d", "elementwise", source=OUR_MEASUREMENTS)
def memory_bound(case: Case, outcome: Outcome) -> Verdict | None:
    """Work that does little with each value waits for memory. Halving the bytes can halve its time, and
    faster arithmetic, tensor cores included, changes nothing."""
    best = outcome.best
    moving = best and _memory_seconds(case, best.precision)
    if not (best and best.seconds and moving) or moving < 0.6 * best.seconds:
        return None
    return Verdict(
        "Memory-bound: the size of the values decides the time, and arithmetic rates do not.",
        fix="Beyond that, only fusing it with its neighbours helps.",
    )


@answer_rule(
    "host-copies", source=OUR_METHOD, fix="Keep the data on the GPU between steps, or use pinned memory."
)
def host_copies(case: Case, outcome: Outcome) -> Verdict | None:
    """With --data-on host, a GPU's time includes copying the operands from ordinary host memory and the
    output back, and --device auto weighs the CPU against the GPU."""
    best = outcome.best
    if case.question.data_on != "host" or not case.on_accelerator or not (best and best.seconds):
        return None
    trial = case.trial(best)
    if not (trial and trial.copy_seconds):
        return Verdict("The times include the copies to and from the GPU.")
    return Verdict(
        f"Copies to and from the GPU take {trial.copy_seconds / best.seconds:.0%} of the pick's time."
    )


def _memory_seconds(case: Case, precision: str) -> float | None:
    """Return the time that the workload's memory traffic takes at full bandwidth, if that is known."""
    bandwidth = case.device.bandwidth_bytes_per_second
    return case.workload.traffic(precision) / bandwidth if bandwidth else None
