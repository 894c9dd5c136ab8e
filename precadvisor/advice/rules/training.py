"""Rules for training steps."""

from precadvisor.advice.case import Case
from precadvisor.advice.rules.registry import answer_rule, candidate_rule
from precadvisor.core.results import Candidate, find_candidate, setting_of
from precadvisor.core.trial import GRADIENT_TOLERANCE, Trial
from precadvisor.core.units import format_seconds
from precadvisor.libraries.torch.variants import TorchOption
from precadvisor.runners.rule import OUR_METHOD, Outcome, Verdict, inaccurate
from precadvisor.workloads.network import Network

_HOST_BOUND_RATIO = 1.2


@candidate_rule("gradients", "network", source=OUR_METHOD)
def gradients(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """Each parameter's gradient is compared with FP32's, with the same random draws. A setting is ruled out
    if one is not finite, is lost, or is off by over half of the noise between batches."""
    if not (trial and trial.gradient_error):
        return None
    note = trial.gradient_note or f"A gradient is off by {trial.gradient_error:.2g} times its noise."
    if trial.gradient_error <= GRADIENT_TOLERANCE:
        return Verdict(note)
    is_widest = candidate.precision == "fp32"
    return inaccurate(note, "Check the model and the loss." if is_widest else "Train in a wider type.")


@candidate_rule("gradients-unchecked", "network", source=OUR_METHOD, fix="Ask with a smaller batch.")
def gradients_unchecked(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """A narrow type is not advised for your own model if the FP32 step that judges it could not run."""
    network = case.workload_as(Network)
    timed = trial and trial.seconds and network.training and network.model.has_weights
    if not (timed and trial and trial.gradient_error is None) or candidate.precision in ("fp32", "tf32"):
        return None
    return inaccurate("Its gradients could not be checked, as the fp32 reference did not run.")


@candidate_rule("loss-scaling", "network", source="PyTorch's notes on automatic mixed precision")
def loss_scaling(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """FP16 training needs loss scaling, or gradients under 6e-8 round to zero.
    BF16 has FP32's range, and needs no scaling. Either way the weights stay in FP32."""
    if candidate.precision != "fp16" or not case.trains:
        return None
    fix = "The step from `function()` does that. In your own loop, use torch.amp.GradScaler."
    return Verdict("fp16 training needs loss scaling.", "warning", fix=fix)


def graph_pair(case: Case, outcome: Outcome) -> tuple[Candidate, Candidate] | None:
    """Return two measured training candidates that differ only in using a CUDA graph, as (eager, graphed).

    The fastest graphed one that needs no slow compilation is used. Return None if there is no such pair.
    """
    measured = [c for c in outcome.candidates if c.evidence == "measured" and c.seconds and c.status == "ok"]
    for graphed in measured if case.trains else ():
        setting = setting_of(graphed)
        options = tuple(option for option in setting.options if option != TorchOption.CUDA_GRAPH)
        eager = find_candidate(measured, setting._replace(options=options))
        if eager and eager is not graphed and not case.runners.slow_build_seconds(setting):
            return eager, graphed
    return None


@answer_rule("step-bound-by-host", "network", source=OUR_METHOD)
def bound_by_host(case: Case, outcome: Outcome) -> Verdict | None:
    """A CUDA graph runs the same kernels as the eager step, with one launch. If it is much faster, the GPU
    was waiting for Python, and a narrower type alone cannot help."""
    if not (pair := graph_pair(case, outcome)):
        return None
    eager, graphed = (candidate.seconds or 0 for candidate in pair)
    if eager < _HOST_BOUND_RATIO * graphed:
        return None
    return Verdict(
        f"The eager step is bound by the host: in {pair[0].precision} it takes {format_seconds(eager)}, and "
        f"{format_seconds(graphed)} as a CUDA graph."
    )
