"""The data of an operation's trials: made on the device, and compared there with an FP64 run."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from precadvisor.backends.arrays import Array
from precadvisor.core.setting import Setting
from precadvisor.core.trial import PlannedTrial, Trial
from precadvisor.libraries import Runners
from precadvisor.runners.matrix_options import Emulation
from precadvisor.runners.operation import OperationRunner
from precadvisor.trials.data import TrialData
from precadvisor.trials.starter import Started
from precadvisor.workloads.base import Workload
from precadvisor.workloads.operands import TrialOperands

# Random data shows its error in far fewer values than a large batch holds. A user's is checked whole.
_SYNTHETIC_VALUES = 1 << 22
_SYNTHETIC_SECONDS = 0.05


class OperationData(TrialData):
    one_size = False  # A part's output is a prefix of the whole's.

    @cached_property
    def _operands(self) -> TrialOperands:
        """The source of test operands, from the user's sample if there is one."""
        return TrialOperands(self.memory, self.request.question.sample)

    def footprint(self, setting: Setting, part: Workload | None = None) -> int:
        """Estimate the bytes that a trial of the setting needs, for the whole workload or a reduced `part`.

        That is twice its arrays, plus its workspace, any casts and the test data's exact copy.
        """
        part = part or self.workload
        casts = part.memory(setting.cast_from) if setting.cast_from else 0
        extra = self._runner(setting, part).workspace(setting) + casts
        return 2 * part.memory(setting.precision) + extra + part.memory("fp32") // 2

    def largest_part(self, setting: Setting) -> tuple[Workload, str]:
        """Return the workload, reduced if needed to fit free memory, and "memory" as the limiting factor."""
        return self._fitting(setting, self.memory.free_bytes() / self.footprint(setting)), "memory"

    def reference_part(self, plan: PlannedTrial) -> Workload:
        """Return the workload, reduced so that the reference setting fits its share of memory and time."""
        fractions = [self.memory.free_bytes() / (2 * self.footprint(plan.setting))]
        if self.request.question.sample:
            fractions.append(self.request.seconds / 4 / plan.expected_seconds)
        else:
            fractions.append(_SYNTHETIC_SECONDS / plan.expected_seconds)
            fractions.append(_SYNTHETIC_VALUES / math.prod(self.workload.output_shape))
        return self._fitting(plan.setting, min(fractions))

    def operands(self, setting: Setting, part: Workload) -> Sequence[Array]:
        """Return test inputs for `part`, the whole or a reduced workload, scaled and cast for the setting."""
        given = self._runner(setting, part).given_as(setting)
        return self._operands.rounded(part, given, self._operands.usual_scales(part, given))

    def judge(self, trial: Trial, setting: Setting, part: Workload, started: Started) -> Trial:
        """Return the trial with whether the output is finite, and its error against the reference.

        For a user's sample in FP16, it also gets a scale factor that suits FP16's range, and the error with
        that.
        """
        runner = self._runner(setting, part)
        trial = trial._replace(finite=self._finite(started.output))
        if self.reference is None:
            return trial
        given = runner.given_as(setting)
        undo = 1 / math.prod(self._operands.usual_scales(part, given))
        differences = self.memory.compare(started.output, self.reference[1], undo, part.zero_frequency_period)
        if trial.finite and (
            setting.precision != "fp64" or setting.cast_from or Emulation.CUBLAS in setting.options
        ):
            trial = trial._replace(error=differences.error)
        if given == "fp16" and self.request.question.sample:
            scale = part.fp16_scale(self._operands.max_abs(part), differences.reference_max_abs)
            if scale and scale != 1:
                trial = trial._replace(
                    scale=scale, scaled_error=self._error_when_scaled(setting, part, scale)
                )
        return trial

    def copier(self, started: Started) -> Callable[[], None] | None:
        """Return a call that copies the operands in and the output back, if the data lives on the host."""
        on_host = self.request.question.data_on == "host"
        return self.memory.copier(started.operands, started.output) if on_host else None

    def _runner(self, setting: Setting, part: Workload) -> OperationRunner[Any]:
        """Return the runner of the setting's library for `part`, the whole or a reduced workload."""
        return Runners(part, self.request.device, {}).operation(setting.library)

    def _fitting(self, setting: Setting, fraction: float) -> Workload:
        """Return the workload reduced to that fraction, or raise `MemoryError` if even that cannot fit."""
        part = self.workload.part(fraction)
        if self.footprint(setting, part) > 1.5 * self.memory.free_bytes():
            raise MemoryError
        return part

    def _finite(self, output: Array) -> bool:
        """Return whether the output has no infinity or NaN."""
        return self.memory.compare(output, output, 1, 0).finite

    def _error_when_scaled(self, setting: Setting, part: Workload, scale: float) -> float | None:
        """Run a setting again with its first operand scaled, and return the error."""
        operands = self._operands.rounded(part, "fp16", part.operand_scales(scale))
        started = self.starter.start(setting, part, operands)
        if self.reference is None or not self._finite(started.output):
            return None
        return self.memory.compare(
            started.output, self.reference[1], 1 / scale, part.zero_frequency_period
        ).error
