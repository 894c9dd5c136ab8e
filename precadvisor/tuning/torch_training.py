"""A torch module's training step as the search sees it. Its steps are its modules, and then the loss."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from precadvisor.backends import HOST, backend_of
from precadvisor.core.errors import BadInput
from precadvisor.core.precisions import HALVES
from precadvisor.core.results import Step
from precadvisor.core.setting import Setting
from precadvisor.core.units import printable
from precadvisor.libraries.torch.batches import Batch
from precadvisor.libraries.torch.draws import seed_all
from precadvisor.libraries.torch.gradients import gradients_of, reference_gradients, scaled_gradients
from precadvisor.libraries.torch.mixed import ROOT
from precadvisor.libraries.torch.step import TrainingStep
from precadvisor.libraries.torch.step_trials import zero_learning_rate
from precadvisor.libraries.torch.variants import TorchOption
from precadvisor.runners.gradients import MOST_BATCHES, GradientVerdict, judge_gradients
from precadvisor.tuning.diagnosis import PHASES, Symptoms, describe_step
from precadvisor.tuning.original import copy_outputs, user_error
from precadvisor.tuning.ranges import ValueRange
from precadvisor.tuning.report import ModelSource, StepDetail
from precadvisor.tuning.request import TuningRequest
from precadvisor.tuning.samples import SampleCall
from precadvisor.tuning.step_handover import LOSS, TunedStep
from precadvisor.tuning.torch_emulation import GpuAutocast
from precadvisor.tuning.torch_module import TunableTorch
from precadvisor.tuning.torch_watch import floats_in, watching
from precadvisor.tuning.training_faults import Operation, Values, first_not_finite, summarise, worst_by_module
from precadvisor.tuning.training_watch import Site, TrainingOperations
from precadvisor.tuning.tunable import PrecisionMix, Runnable, StepOutputs
from precadvisor.workloads.metric import GRADIENTS
from precadvisor.workloads.models.base import Objective
from precadvisor.workloads.models.objective import load_objective
from precadvisor.workloads.models.torch_copies import copy_module

_MOST_WATCHED_RUNS = 4  # One NaN hides the faults behind it, until its module is made wide.
_NOTHING = Symptoms(ValueRange(), ValueRange())


class TunableTraining(TunableTorch):
    """A module with its loss. The weights stay in FP32, and a module's precision is that of its autocast."""

    trains = True

    def __init__(
        self,
        request: TuningRequest,
        module: Any,
        objective: Objective,
        calls: Sequence[SampleCall],
        synchronize: Callable[[], None],
    ) -> None:
        """Run the FP32 step, to find its modules, their ranges, and the gradients to judge by."""
        # A model that was just loaded is in eval mode. In any other, frozen layers stay so.
        super().__init__(request, module if module.training else module.train(), synchronize)
        self._objective, self.calls = objective, calls[:MOST_BATCHES]
        self._loss = load_objective(objective, module)[0]
        if isinstance(self._loss, torch.nn.Module):
            self._loss.to(self._place)
        self._step = lru_cache(1)(partial(self._make_step, module))
        self._watched_fp32 = lru_cache(1)(self._watch_fp32)
        self._verdicts: dict[tuple[Setting, int], tuple[GradientVerdict, float]] = {}  # With the loss scale.
        self._causes: dict[tuple[int, str], Symptoms] = {}  # By part and problem.
        self._top = Setting(self.library, "fp32")
        step, batches = self._step(self._top), []
        for number, call in enumerate(self.calls):
            try:
                batches.append(step.batch_of(call.args, call.kwargs))
                gradients_of(module, partial(step.loss_of, _copied(batches[-1])))
            except (Exception, SystemExit) as error:
                raise user_error(f"on sample {number + 1}, the step of {self.name}", error) from None
        self._batches = batches
        self._references = reference_gradients(module, lambda batch: step.loss_of(_copied(batch)), batches)
        self._outputs = [self._run(step, sample, loss_is_wide=True) for sample in range(len(batches))]
        for sample, outputs in enumerate(self._outputs):
            if not outputs.finite:
                raise self._broken_in_fp32(sample)
        self._list_steps()

    def _list_steps(self) -> None:
        """Record the name, type and largest value range of each submodule that runs, and then of the loss."""
        operations, called = self._watched_fp32(0)
        self.names = list(dict.fromkeys([*called, ROOT, *([LOSS] if self._loss else [])]))
        kinds = {name or ROOT: type(part).__name__ for name, part in self._module.named_modules()}
        kinds[LOSS] = getattr(self._loss, "__name__", type(self._loss).__name__)
        ranges = {name: output.range if (output := called.get(name)) else ValueRange() for name in self.names}
        for site, operation in operations.items():
            if site.phase != "backward" and site.module in ranges:
                ranges[site.module] = max(ranges[site.module], operation.result.range)
        self.texts, self.ranges = [kinds[name] for name in self.names], list(ranges.values())
        self.original = self.widest = ("fp32",) * len(self.names)

    def _broken_in_fp32(self, sample: int) -> BadInput:
        """Return the error for a step that is not finite even in FP32, with the operation that starts it."""
        message = f"on sample {sample + 1}, the step of {self.name} is not finite even in fp32"
        is_loss_finite = self._outputs[sample].verdict.parameter is not None
        if found := first_not_finite(self._watched_fp32(sample)[0], is_loss_finite=is_loss_finite):
            site, is_made_there = found
            step = Step(name=site.module, file=site.file, line=site.line, precision="fp32", max_abs=0)
            how = "is the first to give" if is_made_there else "is given"
            message += (
                f": in {PHASES[site.phase]}, `{site.operation}` in {describe_step(step)} {how} inf or NaN"
            )
        return BadInput(printable(f"{message}. Precision is not the cause"))

    def _make_step(self, module: Any, setting: Setting) -> TrainingStep:
        """Return a callable that trains `module` for one step in the setting's precisions.

        It is built from the same code that the user is given.
        """
        loss, optimizer = load_objective(self._objective, module)
        step: TrainingStep = TunedStep(module, self._objective, self._place).make(setting, loss, optimizer)
        return step

    def _running(self, step: TrainingStep, setting: Setting) -> ExitStack:
        """Enter the training step's contexts, such as `enable_grad`, and any emulation of a GPU on the CPU.

        Closing the returned stack leaves them.
        """
        with ExitStack() as stack:
            stack.enter_context(step.switches())
            stack.enter_context(self._emulation(setting))
            if self._place == HOST.kind and backend_of(self.request.device).accelerator:
                stack.enter_context(GpuAutocast())
            return stack.pop_all()

    def _loss_under_autocast(self, step: TrainingStep, sample: int, loss: Any) -> torch.Tensor:
        """Return a sample's loss as most loops compute it: inside autocast, from the output as it is."""
        batch = _copied(self._batches[sample])
        if self._loss is None:
            return step.loss_of(batch)
        with step.autocast():
            return loss(step.module(*batch.args, **batch.kwargs), batch.target).reshape(()).float()

    def _run(
        self, step: TrainingStep, sample: int, setting: Setting | None = None, *, loss_is_wide: bool
    ) -> StepOutputs:
        """Run a sample forward and backward with loss scaling, and compare its gradients with the FP32 ones.

        No weight changes. With `loss_is_wide` the loss is computed in FP32, and otherwise under autocast.
        """
        outputs, losses, setting = StepOutputs(), [], setting or self._top

        def keep_outputs(module: Any, args: Any, result: Any) -> None:
            if self.request.metric != GRADIENTS:
                outputs[:] = copy_outputs([x.detach().float() for x in floats_in(result)])

        def loss() -> torch.Tensor:
            if loss_is_wide:
                value = step.loss_of(_copied(self._batches[sample]))
            else:
                value = self._loss_under_autocast(step, sample, self._loss)
            losses.append(value.detach())
            return value

        with self._running(step, setting), step.module.register_forward_hook(keep_outputs):
            gradients, scale = scaled_gradients(step.module, loss, step.scaler)
        outputs.verdict = judge_gradients(self._references[sample], gradients)
        if not losses[-1].isfinite():  # A sum can overflow, and still have the right gradients.
            outputs.verdict = GradientVerdict(math.inf, None, "overflow")
        self._verdicts[setting, sample] = outputs.verdict, scale
        return outputs

    def reference(self, sample: int) -> StepOutputs:
        """Return the model's FP32 outputs on a sample. They are empty if only the gradients are compared."""
        return self._outputs[sample]

    def outputs(self, mix: PrecisionMix, sample: int) -> StepOutputs:
        """Run a sample with each module, and the loss, in its precision in the mix."""
        setting = self.setting(mix)
        return self._run(self._step(setting), sample, setting, loss_is_wide=LOSS in dict(setting.overrides))

    def _watch(
        self, setting: Setting, sample: int, scale: float
    ) -> tuple[dict[Site, Operation], TrainingOperations]:
        """Run a sample forward and backward, with the loss multiplied by `scale`, and record each operation.

        Return summaries of their operands and results in running order, and the torch mode that recorded
        them.
        """
        step, operations = self._step(setting), dict[Site, Operation]()
        summary = partial(summarise, is_reference=setting == self._top)
        modes: list[TrainingOperations] = []

        def record(site: Site, operands: Sequence[Values], result: torch.Tensor, is_narrow: bool) -> None:
            operations.setdefault(site, Operation(tuple(operands), summary(result), is_narrow))

        def own_loss(output: Any, target: Any) -> Any:
            assert self._loss
            with ExitStack() as stack:
                if LOSS in dict(setting.overrides):
                    stack.enter_context(torch.autocast(torch.device(self._place).type, enabled=False))
                    output = tree_map_only(
                        torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, output
                    )
                modes[-1].inside.append(LOSS)
                value = self._loss(output, target)
                modes[-1].tell(modes[-1].inside.pop(), "out", value)
                return value

        def loss() -> torch.Tensor:  # It runs again if the model draws random numbers.
            operations.clear()
            modes.append(TrainingOperations(summary, record))
            with watching(step.module, modes[-1]):
                return self._loss_under_autocast(step, sample, own_loss)

        with self._running(step, setting), suppress(*(() if setting == self._top else (Exception,))):
            gradients_of(step.module, loss, scale)  # What ran before a failure is still known.
        return operations, modes[-1]

    def _watch_fp32(self, sample: int) -> tuple[dict[Site, Operation], dict[str, Values | None]]:
        """Return the operations of a sample's FP32 step, and the output of each module that it calls."""
        operations, mode = self._watch(self._top, sample, 1)
        return operations, mode.called

    def _observe(self, mix: PrecisionMix, sample: int) -> dict[str, Symptoms]:
        """Run a sample in the per-module precisions of `mix`, and compare each operation with the FP32 run.

        Return the ranges and error of each submodule's worst operation by name, the likeliest culprit first.
        """
        setting, reference = self.setting(mix), self._watched_fp32(sample)[0]
        if (setting, sample) not in self._verdicts:
            with suppress(Exception):
                self.outputs(mix, sample)
        verdict, scale = self._verdicts.get((setting, sample), (GradientVerdict(0), 1))
        scale = max(scale, 1)  # A gradient that needs less is itself too large for the type.
        operations, mode = self._watch(setting, sample, scale)
        found = worst_by_module(reference, operations, setting.precision, scale)
        if verdict.problem == "overflow":  # No scale was the best, so small gradients say nothing yet.
            found = {name: _without_underflow(each) for name, each in found.items()}
        for name, each in found.items():
            if each.seen and verdict.problem == "underflow" and verdict.parameter:
                found[name] = each._replace(seen=each.seen._replace(parameter=printable(verdict.parameter)))
        if mode.failure:
            site, message = mode.failure
            failed = _NOTHING._replace(error=math.inf, growth=math.inf, failure=message, seen=site.observed())
            found = {site.module: failed} | {
                name: each for name, each in found.items() if name != site.module
            }
        return found

    def symptoms(self, mix: PrecisionMix | None, sample: int = 0) -> Mapping[int, Symptoms]:
        """Return the value ranges and error of each submodule's worst operation in the precisions of `mix`.

        The keys are submodule indices, the likeliest culprit first. Without a `mix`, all the entries are
        blank.
        """
        parts = {name: part for part, name in enumerate(self.names)}
        if mix is None:
            return dict.fromkeys(parts.values(), _NOTHING)
        precision, found = self.setting(mix).precision, dict[int, Symptoms]()
        for _ in range(_MOST_WATCHED_RUNS):
            latest = {parts[name]: each for name, each in self._observe(mix, sample).items() if name in parts}
            broken = {
                part: each
                for part, each in latest.items()
                if each.error == math.inf and (each.growth == math.inf or each.out_of_range(precision))
                if part not in found
            }
            found |= broken
            mix = tuple("fp32" if part in broken else own for part, own in enumerate(mix))
            if not (broken and precision in mix):
                break
        found |= {part: each for part, each in latest.items() if part not in found}
        found |= {part: _NOTHING for part in parts.values() if part not in found}
        self._causes |= {(part, each.problem(precision)): each for part, each in found.items()}
        return found

    def suspicion(self, symptoms: Mapping[int, Symptoms], precision: str) -> Mapping[int, float]:
        """Score how likely each submodule is to need FP32: the earlier it comes in `symptoms`, the higher."""
        return {part: -rank for rank, part in enumerate(symptoms)}

    def with_more_range(self, mix: PrecisionMix, kept: frozenset[int]) -> list[PrecisionMix]:
        """Return `mix` with the submodules in `kept`, which fail in FP16, in BF16 instead of FP32.

        The loss stays in FP32. The list is empty unless they are few and the device is fast in BF16.
        """
        return super().with_more_range(mix, frozenset(part for part in kept if self.names[part] != LOSS))

    def setting(self, mix: PrecisionMix) -> Setting:
        """Summarise per-submodule precisions as a `Setting`: the lowest, with the wider ones as overrides.

        A 16-bit setting uses autocast, and a fused optimiser if the user's optimiser has such a version.
        """
        setting = super().setting(mix)
        if setting.precision not in HALVES:
            return setting
        fuses = self._objective.fuses and self.request.is_local
        return setting._replace(options=(TorchOption.AUTOCAST, *([TorchOption.FUSED] if fuses else [])))

    def build(self, mix: PrecisionMix) -> Runnable | None:
        """Return a training step to time, on a copy of the module in the per-submodule precisions of `mix`.

        Return None if its gradients are known to overflow, as the optimiser's update would then be skipped.
        """
        setting = self.setting(mix)
        if (setting, 0) in self._verdicts and self._verdicts[setting, 0][0].problem == "overflow":
            return None
        step = self._make_step(copy_module(self._module, torch.clone), setting)
        zero_learning_rate(step)
        seed_all()
        outputs = partial(self._run, step, setting=setting, loss_is_wide=True)
        return Runnable(lambda call: call.pass_to(step), outputs=outputs)

    def steps(self, mix: PrecisionMix, problems: Mapping[int, str]) -> tuple[StepDetail, ...]:
        """Return a report row for each submodule and the loss, with its precision in `mix` and its problem.

        `problems` has diagnoses such as "overflow" by submodule index. Such a row shows the faulty operation
        and its source line, and is listed last if that is in the backward pass.
        """
        details, order = list(super().steps(mix, problems)), {}
        for part, detail in enumerate(details):
            step, text, value_range = detail.step, detail.text, detail.value_range
            if step.name == LOSS:  # It costs nothing, so the step that is handed over never lowers it.
                step = replace(step, phase="loss", precision="fp32")
            cause = self._causes.get((part, step.problem or ""), _NOTHING)
            if seen := cause.seen:
                value_range, text = cause.result, printable(f"{text}: {seen.operation}")
                step = replace(
                    step, file=seen.file, line=seen.line, phase=seen.phase, max_abs=value_range.largest
                )
            details[part] = StepDetail(step, text, value_range)
            order[part] = (1, cause.seen.position) if cause.seen and step.phase == "backward" else (0, part)
        return tuple(details[part] for part in sorted(order, key=order.__getitem__))

    def context(self) -> ModelSource:
        """Return an empty `ModelSource`: the calling process already has the module to be trained."""
        return ModelSource(None)


def _copied(batch: Batch) -> Batch:
    """Return a copy of a batch, as a model may change its inputs in place."""
    copy: Batch = tree_map_only(torch.Tensor, torch.clone, batch)
    return copy


def _without_underflow(symptoms: Symptoms) -> Symptoms:
    """Return an operation's symptoms with any diagnosis of underflow in the backward pass removed."""
    seen = symptoms.seen
    if seen and (seen.phase, seen.fault) == ("backward", "underflow"):
        return symptoms._replace(seen=seen._replace(fault=None))
    return symptoms
