"""The data of a model's trials: one reference for all the libraries, and the error of each one's outputs."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from precadvisor.core.errors import Error
from precadvisor.core.setting import Setting
from precadvisor.core.trial import PlannedTrial, Trial
from precadvisor.runners.network import NetworkRunner
from precadvisor.trials.data import TrialData
from precadvisor.trials.generated import judge_generated
from precadvisor.trials.masks import token_masks
from precadvisor.trials.metrics import Compared, error_of, judge
from precadvisor.trials.request import TrialRequest
from precadvisor.trials.starter import Started, Starter
from precadvisor.workloads.arguments import (
    at_own_size,
    calibrating_samples,
    make_arguments,
    uncalibrated_items,
)
from precadvisor.workloads.base import Workload
from precadvisor.workloads.metric import Metric
from precadvisor.workloads.network import Network

_FP64_SHARE = 0.1  # Of the timeout. A reference in FP64 that should take longer gives way to FP32.
_REFERENCE_FILE = "reference.npz"


class _Truth(NamedTuple):
    """The reference's outputs and gradients."""

    outputs: list[list[Any]]  # For each call.
    gradients: Any


class ModelData(TrialData):
    """Makes a model's arguments, and judges each setting on all the user's samples."""

    one_size = True

    def __init__(self, request: TrialRequest, starter: Starter) -> None:
        """Pick the part of the batch that fits memory and time, and make each sample's arguments."""
        super().__init__(request, starter)
        assert isinstance(self.workload, Network)
        question, by_memory = request.question, self.memory.free_bytes() / (3 * self.workload.memory("fp32"))
        self._part = self.workload.part(min(by_memory, request.fraction))
        self._limit = "memory" if by_memory < request.fraction else "time"
        self._calls = [
            make_arguments(self._part, question.sample),
            *(at_own_size(self.workload, sample) for sample in question.more_samples),
        ]
        # By their places among the calls: those that judge, and those that judge a calibrated setting.
        self._judging = range(len(self._calls))
        self._uncalibrated = self._judging[calibrating_samples(question) or bool(question.sample) :]
        if rest := uncalibrated_items(self._part, question):
            self._calls.append(rest)
            self._uncalibrated = range(1, 2)

    def footprint(self, setting: Setting) -> int:
        """Return the bytes to have free: twice the model's memory at the trial's batch size and precision."""
        return 2 * self._part.memory(setting.precision)

    def largest_part(self, setting: Setting) -> tuple[Workload, str]:
        """Return the workload at the batch size that all settings run, and its limit: "memory" or "time"."""
        return self._part, self._limit

    def operands(self, setting: Setting, part: Workload) -> Sequence[Any]:
        """Return the first call's arguments, which are the same for every setting."""
        return self._calls[0]

    @cached_property
    def reference(self) -> tuple[Setting, _Truth] | None:
        """The reference setting and its outputs, or None if the weights are random or no reference ran.

        It is kept on disk, so that the libraries share it without sharing a process.
        """
        plans = [plan for plan in self.request.references if self.reference_part(plan)]
        if not (plans and self._part.model.has_weights):
            return None
        key = "reference", self._part.to_dict(), self.starter.samples_key, [plan.setting for plan in plans]
        with suppress(Exception):
            kept = self.starter.kept(plans[0].setting, key, lambda folder: self._compute(plans, folder))
            with np.load(kept.folder / _REFERENCE_FILE) as file:
                counts = enumerate(file["counts"])
                outputs = [[file[f"{call}.{index}"] for index in range(count)] for call, count in counts]
                return plans[int(file["plan"])].setting, _Truth(outputs, file.get("gradients"))
        return None

    def reference_part(self, plan: PlannedTrial) -> Workload | None:
        """Return the workload at the trial's batch size, or None to skip a slow reference for the next."""
        seconds = plan.expected_seconds * len(self._calls) * self._part.operations / self.workload.operations
        slow = seconds > _FP64_SHARE * self.request.question.timeout
        return None if slow and plan != self.request.references[-1] else self._part

    def _compute(self, plans: Sequence[PlannedTrial], folder: Path) -> None:
        """Run the first of the references that works, and save its outputs in the folder."""
        for number, plan in enumerate(plans):
            with suppress(Exception):
                started = self.starter.start(plan.setting, self._part, self._calls[0])
                outputs = [self._outputs(started, call) or [] for call in range(len(self._calls))]
                arrays = {f"{call}.{i}": x for call, each in enumerate(outputs) for i, x in enumerate(each)}
                if (gradients := started.run.gradients()) is not None:
                    arrays["gradients"] = gradients
                np.savez(folder / _REFERENCE_FILE, plan=number, counts=list(map(len, outputs)), **arrays)
                return
        raise Error("no reference ran")

    def _outputs(self, started: Started, call: int) -> list[Any] | None:
        """Return a setting's outputs for one of the calls, or None if its build cannot take that size."""
        if call == 0:
            return list(started.output)
        result = started.run.evaluate(self._calls[call]) if started.run.evaluate else None
        return None if result is None else list(started.run.output(result))

    def judge(self, trial: Trial, setting: Setting, part: Workload, started: Started) -> Trial:
        """Return the trial with the setting's error on all the samples, and any layer that overflows."""
        trial = trial._replace(remark=started.run.remark)
        if self.reference is None:
            return trial
        reference, truth = self.reference
        if reference == setting:
            return trial._replace(error=0.0)
        runner = self.starter.load(setting.library, part)
        calibrated = isinstance(runner, NetworkRunner) and runner.calibrates(setting)
        judged = self._part.model.judged_outputs
        samples = [
            Compared(truth.outputs[call][:judged], outputs[:judged], token_masks(self._calls[call]))
            for call in (self._uncalibrated if calibrated else self._judging)
            if (outputs := self._outputs(started, call)) is not None
        ]
        metric = self.request.question.judged_by
        verdict = judge_generated(samples) if self._part.model.generates else judge(metric, samples)
        trial = trial._replace(finite=verdict.finite, error=verdict.error, likely_error=verdict.likely_error)
        # An activation such as tanh can turn infinity into a finite, wrong number.
        wrong = not trial.finite or (trial.error or 0) > self.request.question.tolerance
        layer = None
        with suppress(Exception):  # The verdict stands without the name.
            layer = started.run.first_overflow() if wrong and setting.precision == "fp16" else None
        gradient_error = _gradient_error(truth.gradients, started) if trial.finite else None
        return trial._replace(overflow_layer=layer, gradient_error=gradient_error)


def _gradient_error(truth: Any, started: Started) -> float | None:
    """Return the gradients' relative L2 error. It is 1 if they are not finite, as the step is lost."""
    if truth is None:
        return None
    gradients = started.run.gradients()
    return error_of(Metric(), [Compared([truth], [gradients])]) if np.isfinite(gradients).all() else 1.0
