"""The data of a model's trials: one reference for all the libraries, and the error of each one's outputs."""

import pickle
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from precadvisor.core.errors import Error
from precadvisor.core.setting import Setting
from precadvisor.core.trial import PlannedTrial, Trial
from precadvisor.runners.gradients import MOST_BATCHES, GradientReference, judge_gradients
from precadvisor.runners.network import NetworkRunner
from precadvisor.trials.data import TrialData
from precadvisor.trials.generated import judge_generated
from precadvisor.trials.masks import token_masks
from precadvisor.trials.metrics import Compared, judge
from precadvisor.trials.request import TrialRequest
from precadvisor.trials.starter import Started, Starter
from precadvisor.workloads.arguments import (
    at_own_size,
    calibrating_samples,
    make_arguments,
    uncalibrated_items,
)
from precadvisor.workloads.base import Workload
from precadvisor.workloads.metric import GRADIENTS
from precadvisor.workloads.network import Network

_FP64_SHARE = 0.1  # Of the timeout. A reference in FP64 that should take longer gives way to FP32.
_REFERENCE_FILE, _GRADIENTS_FILE = "reference.npz", "gradients.pickle"
_LEAST_TRAINING_BATCH = 4  # The noise is found between its halves, and batch norm refuses a single example.


class _Truth(NamedTuple):
    """The reference's outputs and gradients."""

    outputs: list[list[Any]]  # For each call.
    gradients: Sequence[GradientReference]  # Likewise, for a training step.


class ModelData(TrialData):
    """Makes a model's arguments, and judges each setting on all the user's samples."""

    one_size = True

    def __init__(self, request: TrialRequest, starter: Starter) -> None:
        """Pick the largest batch size that fits memory and time, and make each sample's model inputs."""
        super().__init__(request, starter)
        assert isinstance(self.workload, Network)
        question, by_memory = request.question, self.memory.free_bytes() / (3 * self.workload.memory("fp32"))
        least = _LEAST_TRAINING_BATCH / self.workload.batch if self.workload.training else 0
        self._part = self.workload.part(max(min(by_memory, request.fraction), least))
        self._limit = "memory" if by_memory < request.fraction else "time"
        self._calls = [
            make_arguments(self._part, question.sample),
            *(at_own_size(self.workload, sample) for sample in question.more_samples),
        ]
        if self.workload.training:
            del self._calls[MOST_BATCHES:]
        self._most_bytes = 0  # That a training step has taken so far.
        # By their places among the calls: those that judge, and those that judge a calibrated setting.
        self._judging = range(len(self._calls))
        self._uncalibrated = self._judging[calibrating_samples(question) or bool(question.sample) :]
        if self.workload.training:
            self._uncalibrated = self._judging
        elif rest := uncalibrated_items(self._part, question):
            self._calls.append(rest)
            self._uncalibrated = range(1, 2)

    def footprint(self, setting: Setting) -> int:
        """Return the bytes to have free: twice the model's memory at the trial's batch size and precision."""
        return 2 * max(self._part.memory(setting.precision), self._most_bytes)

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
        if self._part.training:  # Which outputs it keeps depends on the metric.
            key = f"training by {self.request.question.judged_by.name}", *key[1:]
        with suppress(Exception):
            kept = self.starter.kept(plans[0].setting, key, lambda folder: self._compute(plans, folder))
            with np.load(kept.folder / _REFERENCE_FILE) as file:
                counts = enumerate(file["counts"])
                outputs = [[file[f"{call}.{index}"] for index in range(count)] for call, count in counts]
                setting = plans[int(file["plan"])].setting
            gradients = (
                pickle.loads((kept.folder / _GRADIENTS_FILE).read_bytes()) if self._part.training else ()
            )
            return setting, _Truth(outputs, gradients)
        return None

    def reference_part(self, plan: PlannedTrial) -> Workload | None:
        """Return the workload at the benchmark's batch size, or None if this reference setting is too slow.

        The last reference setting is never skipped.
        """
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
                if started.run.reference_gradients:
                    gradients = started.run.reference_gradients(self._calls)
                    (folder / _GRADIENTS_FILE).write_bytes(pickle.dumps(gradients))
                np.savez(folder / _REFERENCE_FILE, plan=number, counts=list(map(len, outputs)), **arrays)
                return
        raise Error("no reference ran")

    def _outputs(self, started: Started, call: int) -> list[Any] | None:
        """Return a setting's outputs for the sample at index `call`, or None if it cannot take that size."""
        if call == 0:
            return list(started.output)
        result = started.run.evaluate(self._calls[call]) if started.run.evaluate else None
        return None if result is None else list(started.run.output(result))

    def judge(self, trial: Trial, setting: Setting, part: Workload, started: Started) -> Trial:
        """Return the trial with the setting's error on all the samples, and any layer that overflows."""
        trial = trial._replace(remark=started.run.remark)
        if self._part.training:
            self._most_bytes = max(self._most_bytes, started.memory_bytes or 0)
        if self.reference is None:
            return trial
        reference, truth = self.reference
        if self._part.training:
            trial = self._with_gradient_error(trial, truth, started, is_reference=reference == setting)
        if self.request.question.judged_by == GRADIENTS:
            trial = trial._replace(error=trial.gradient_error)
        elif reference == setting:
            return trial._replace(error=0.0)
        else:
            trial = self._with_output_error(trial, setting, part, truth, started)
        # An activation such as tanh can turn infinity into a finite, wrong number.
        if setting.precision == "fp16" and not trial._replace(likely_error=None).meets(
            self.request.question.tolerance
        ):
            with suppress(Exception):  # The verdict stands without the name.
                return trial._replace(overflow_layer=started.run.first_overflow())
        return trial

    def _with_gradient_error(
        self, trial: Trial, truth: _Truth, started: Started, *, is_reference: bool
    ) -> Trial:
        """Return the trial with the error of its worst parameter's gradient, against `truth`, filled in.

        With `is_reference` the gradients are compared with themselves, which only detects infinity or NaN.
        """
        assert started.run.gradients
        verdicts = [
            judge_gradients(own, own.gradients if is_reference else started.run.gradients(call))
            for own, call in zip(truth.gradients, self._calls, strict=True)
        ]
        worst = max(verdicts, key=lambda verdict: verdict.error)
        return trial._replace(gradient_error=worst.error, gradient_note=worst.describe())

    def _with_output_error(
        self, trial: Trial, setting: Setting, part: Workload, truth: _Truth, started: Started
    ) -> Trial:
        """Return the trial with the error of its outputs, by the question's metric."""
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
        return trial._replace(finite=verdict.finite, error=verdict.error, likely_error=verdict.likely_error)
