"""Runs the search of `tune` in a worker, with the common judge of error and the common timing policy."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from math import inf

import numpy as np

from precadvisor.backends import backend_of
from precadvisor.backends.sampler import wall_clock_burst
from precadvisor.core.errors import BadInput
from precadvisor.core.trial import Trial, failed_trial
from precadvisor.trials.masks import token_masks
from precadvisor.trials.metrics import Compared, Score, judge_scores, score
from precadvisor.trials.timing import PROGRAM_SAMPLING, SLOW_CALL_SECONDS, Burst, Rival, Timer
from precadvisor.tuning.flow import Tuning
from precadvisor.tuning.original import user_error
from precadvisor.tuning.report import Proposal, TuningReport
from precadvisor.tuning.request import TuningRequest
from precadvisor.tuning.samples import SampleCall
from precadvisor.tuning.targets import load_tunable
from precadvisor.tuning.tunable import Outputs, Runnable, StepOutputs, Tunable
from precadvisor.workloads.metric import GRADIENTS

_LARGE_BLOCK = 31 * 2**20  # Bytes. Its threshold rises no further than 32 MiB.


def tune(request: TuningRequest) -> Iterator[TuningReport | BadInput | str]:
    """Search for the fastest accurate precisions for the user's function or model.

    Yield progress lines and reports, or a `BadInput` that says why it cannot be tuned.
    """
    start = time.monotonic()
    warnings.simplefilter("ignore")  # Overflow is expected.
    # Once glibc has freed a large block, it reuses memory, as in a program that has run for a while.
    # Until then, page faults would make a narrow type look several times as fast as it will be.
    np.empty(_LARGE_BLOCK, np.uint8)
    try:
        yield "running the original"
        with ExitStack() as guarding:
            tunable = load_tunable(request, guarding)
            examiner = _TrainingExaminer(tunable) if tunable.trains else _Examiner(tunable)
            yield from Tuning(tunable, examiner, start).run()
    except BadInput as error:
        yield error


def _burst_of(runnable: Runnable, sample: SampleCall, synchronize: Callable[[], None]) -> Burst:
    """Return a function that times n calls of the runnable. If a call changes its inputs, they are reset."""
    timed_call = runnable.timed_call or (lambda: sample)
    if (reset := runnable.reset) is None:
        return wall_clock_burst(partial(runnable.run, timed_call()), synchronize)

    def burst(repeats: int) -> float:
        seconds = 0.0
        for _ in range(repeats):
            call = timed_call()
            synchronize()
            try:
                seconds += wall_clock_burst(partial(runnable.run, call), synchronize)(1)
            finally:
                reset()
        return seconds

    return burst


class _Examiner:
    """Judges and times what the search proposes for one target."""

    def __init__(self, tunable: Tunable) -> None:
        self._tunable, self._request = tunable, tunable.request

    def score(self, references: Outputs, outputs: Outputs, call: SampleCall) -> Score:
        """Compare one sample's outputs with the reference's. Only a model's padding is left out."""
        if len(references) != len(outputs):
            return Score()
        masks = [] if self._tunable.kind == "function" else token_masks(call.kwargs.items())
        try:
            return score(self._request.metric, Compared(references, outputs, masks))
        except Exception as error:
            if not self._request.metric.pickled:
                raise
            if [each.shape for each in references] != [each.shape for each in outputs]:
                return Score()
            raise user_error("the metric", error) from None

    def judge(self, scores: Sequence[Score]) -> Trial:
        """Combine scores into a trial. Outputs that cannot be compared count as not finite."""
        trial = judge_scores(self._request.metric, scores)
        return Trial(finite=False) if any(each.outputs is None for each in scores) else trial

    def time(
        self, entries: Sequence[tuple[Proposal, Runnable]], effort: str, deadline: float
    ) -> Iterator[tuple[int, Trial]]:
        """Time candidate versions of the user's code in turns, and yield each one's index and result.

        The first entry is the original code.
        """
        device, synchronize = self._request.device, self._tunable.synchronize
        watch = backend_of(device).open_watch(device)
        rivals: dict[int, Rival] = {}
        fastest = inf
        for index, (proposal, runnable) in enumerate(entries):
            burst = _burst_of(runnable, self._tunable.calls[0], synchronize)
            try:
                seconds = proposal.trial.seconds or burst(1)
            except Exception as error:
                yield index, failed_trial(error)
                synchronize()  # This raises if the failure broke the device for the others too.
                continue
            trial = proposal.trial._replace(seconds=seconds)
            # A rough time will do for one that cannot be picked, but not for the original, which is first.
            if index and not proposal.accurate and seconds > SLOW_CALL_SECONDS:
                yield index, trial
                continue
            rivals[index] = Rival(proposal.setting, trial, burst)
            if proposal.accurate:
                fastest = min(fastest, seconds)
        timer = Timer(PROGRAM_SAMPLING, effort, fastest, deadline, synchronize, watch.disturbance)
        indices = list(rivals)
        for position, trial in timer.time_rivals(list(rivals.values())):
            yield indices[position], trial


class _TrainingExaminer(_Examiner):
    """Judges a training step by its gradients, and by its outputs too if the user has set a limit on them."""

    def score(self, references: Outputs, outputs: Outputs, call: SampleCall) -> Score:
        """Compare one sample's outputs with the reference's, and add the verdict on its gradients."""
        assert isinstance(outputs, StepOutputs)
        found = super().score(references, outputs, call) if references else Score(outputs=[])
        return found._replace(gradients=outputs.verdict)

    def judge(self, scores: Sequence[Score]) -> Trial:
        """Combine scores into a trial, which has the worst gradient of any sample."""
        worst = max((each.gradients for each in scores if each.gradients), key=lambda verdict: verdict.error)
        trial = super().judge(scores)._replace(gradient_error=worst.error, gradient_note=worst.describe())
        if worst.problem == "overflow":
            return trial._replace(finite=False, error=None)
        return trial._replace(error=worst.error) if self._request.metric == GRADIENTS else trial
