"""Asks `recommend` about a torch module's call, or about a training step."""

import inspect
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from precadvisor.advice.answer import Advice
from precadvisor.advice.choose import choose_tuned
from precadvisor.api.advising import advise
from precadvisor.api.question import parse_question
from precadvisor.api.tuning import run_tuning
from precadvisor.arrays.adapter import adapter_named
from precadvisor.arrays.values import spec_of
from precadvisor.core.effects import GUARD_VARIABLE, WRITES, refusing_effects
from precadvisor.core.errors import Error
from precadvisor.core.results import setting_of
from precadvisor.core.setting import Setting
from precadvisor.core.units import describe_exception, format_seconds
from precadvisor.libraries.torch import LIBRARY
from precadvisor.scripts import names
from precadvisor.scripts.module_patch import STEP_SETTINGS, ModuleCall, call_edits, step_edits
from precadvisor.scripts.patch import Edit, Unpatchable, check_syntax
from precadvisor.scripts.profile import Profile
from precadvisor.scripts.record import OPTIMIZER, TRAINING
from precadvisor.scripts.replay import captured_values
from precadvisor.scripts.source import Region
from precadvisor.scripts.verdict import OUT_OF_TIME, CannotReplay, Verdict
from precadvisor.trials.worker.pool import Progress
from precadvisor.workloads.question import FP64_TOLERANCE

_CALLS_IN_A_RACE = 15
_LOSS_FUNCTION = re.compile("loss|criterion|entropy")


class NetworkReplay:
    """A statement that calls a torch module, or the statements from that call to a loss."""

    def __init__(self, profile: Profile, region: Region, kind: str) -> None:
        self._profile, self._region, self._is_training = profile, region, kind == TRAINING
        self._known = profile.record.regions[region.span, kind]
        self._captures = self._known.largest_first

    def obstacle(self, seconds: float) -> str | None:
        """Return why this torch call or training step cannot be tuned within `seconds`, or None if it can."""
        if self._known.obstacle:
            return self._known.obstacle
        profile = self._profile
        if "autocast" in map(names.called_name, names.calls_in(self._region.nodes)):
            return "it runs under autocast already"
        inside = {profile.statement(stack[-1]).function for stack in profile.stacks_in(self._region)}
        functions = [each.node for each in inside - {self._region.function} if each]
        if names.effect_by_name(functions) == WRITES:
            return f"it {WRITES}"
        if (once := min(each.seconds for each in self._captures)) * _CALLS_IN_A_RACE > seconds:
            return f"one call takes {format_seconds(once)}, which needs a longer --timeout"
        return None

    def advise(self, folder: Path, tolerance: object, seconds: float, progress: Progress | None) -> Verdict:
        """Time the torch call or training step in each precision within `seconds`, and return the verdict.

        Raise `CannotReplay` if that fails.
        """
        given = {"device": self._captures[0].place, "libraries": [LIBRARY.name], "timeout": seconds}
        given["tolerance"] = tolerance
        try:
            with _guarded_workers():
                if self._is_training:
                    return self._advise_on_step(given, progress)
                return self._advise_on_call(given, progress)
        except (Error, Unpatchable) as error:
            raise CannotReplay(str(error)) from None
        finally:
            captured_values.cache_clear()

    def _values(self, convert: Callable[[dict[str, Any]], Any]) -> list[Any]:
        """Load each saved snapshot of the code's input variables, and return `convert` of each.

        Side effects are blocked meanwhile, as the user's code may run. Raise `CannotReplay` on a failure.
        """
        try:
            with refusing_effects():
                return [convert(captured_values(each.path)) for each in self._captures]
        except Exception as error:
            raise CannotReplay(f"its values cannot be loaded ({describe_exception(error)})") from None

    def _advise_on_call(self, given: dict[str, Any], progress: Progress | None) -> Verdict:
        """Time a torch module's recorded inference call in each precision, and return the verdict.

        `given` holds the keyword arguments for `recommend` or `tune`, such as the device and the timeout.
        """
        loaded, main = self._values(lambda values: values), self._captures[0]
        module, args, kwargs = (loaded[0][name] for name in ("self", "args", "kwargs"))
        samples = [_as_sample(module, values["args"], values["kwargs"]) for values in loaded]
        precision = next(
            filter(None, (getattr(spec_of(x), "precision", None) for x in module.parameters())), ""
        )
        first = spec_of(args[0]) if len(args) == 1 and not kwargs else None
        is_plain = bool(first) and all(each.gives_tensor for each in self._captures)
        call = ModuleCall(
            main.callee, precision, is_plain, bool(first and first.precision), self._is_constant()
        )
        if precision == "fp32":
            advice = self._race(call.settings, progress, model=module, samples=samples, **given)
        elif precision == "fp64":  # Only `tune` times a module in FP64.
            given["tolerance"] = given["tolerance"] or FP64_TOLERANCE
            advice = run_tuning(module, samples, progress, **given).advice
        else:
            raise CannotReplay("its weights are narrow already")
        return self._verdict(advice, call.settings, partial(call_edits, self._region, call))

    def _is_constant(self) -> bool:
        """Return whether the module is called again and again with weights that nothing may change."""
        files = self._profile.files.values()
        calls = [
            (x, names.called_name(call)) for file in files for x in file.by_node.values() for call in x.calls
        ]
        loading = [statement for statement, name in calls if name == "load_state_dict"]
        is_trained = any(name in ("backward", "step", "train") for _, name in calls)
        is_reloaded = len(loading) > 1 or any(
            each.outer and each.outer is not each.function for each in loading
        )
        is_same = len(self._captures) > 1 and len({each.weights for each in self._captures}) == 1
        return is_same and not (is_trained or is_reloaded)

    def _advise_on_step(self, given: dict[str, Any], progress: Progress | None) -> Verdict:
        """Time a recorded training step in BF16 autocast and in TF32, and return the verdict.

        `given` holds the keyword arguments for `recommend`, such as the device and the timeout.
        """
        from precadvisor.scripts.step_module import step_of

        steps = self._values(partial(step_of, self._region))
        if any(getattr(spec_of(x), "precision", None) != "fp32" for x in steps[0][0].parameters()):
            raise CannotReplay("only a step with FP32 weights can be advised on")
        kind, settings = captured_values(self._captures[0].path)[OPTIMIZER]
        taken = inspect.signature(kind).parameters
        given["optimizer"] = partial(kind, **{key: x for key, x in settings.items() if key in taken})
        given |= {"model": steps[0][0], "samples": [batch for _, batch in steps], "training": True}
        edits = partial(step_edits, self._region, floats=self.float_outputs())
        return self._verdict(self._race(STEP_SETTINGS, progress, **given), STEP_SETTINGS, edits)

    def float_outputs(self) -> list[str]:
        """Return the names of the tensors that autocast may make 16-bit and that later code reads.

        They are those that the training step's forward pass assigns, apart from a loss function's result.
        """
        region = self._region
        found = {name for line, name in self._profile.record.float_arrays if region.holds(*line)}
        last = region.statements[-1]
        if last.calls and _LOSS_FUNCTION.search(names.called_name(last.calls[0])):  # It gives FP32.
            found -= set(last.writes)
        return sorted(found & region.outputs)

    def _race(self, settings: tuple[Setting, ...], progress: Progress | None, **given: Any) -> Advice:
        """Time the model in FP32, TF32 and each of `settings`, and return the advice of `recommend`.

        The baseline uses TF32 where the script did. `given` holds the keyword arguments for `recommend`.
        """
        fp32, tf32 = Setting(LIBRARY.name, "fp32"), Setting(LIBRARY.name, "tf32")
        switches, types = adapter_named(LIBRARY.name).settings(), self._profile.record.types
        own = fp32 if "cudnn" in switches else None  # None is torch's default.
        if "matmul" in switches and any(each.precision == "tf32" for each in types.values()):
            own = tf32
        question = parse_question(None, **{name: value for name, value in given.items() if value is not None})
        return advise(question._replace(original=own, only=(fp32, tf32, *settings)), progress)

    def _verdict(
        self, advice: Advice, settings: tuple[Setting, ...], write: Callable[[Setting, str], list[Edit]]
    ) -> Verdict:
        """Choose the best of the timed `settings`, or else the unchanged script, and return the verdict.

        `write` returns the source edits for a setting and a device type such as "cuda".
        """
        advice, own = replace(advice, snippet=None), advice.baseline
        if not (own and own.seconds and own.evidence == "measured"):
            raise CannotReplay(f"it could not be timed as it is. {advice.headline}")
        timed = [c for c in advice.candidates if c.status == "ok" and c.evidence == "measured" and c.seconds]
        pick = choose_tuned([own, *(c for c in timed if setting_of(c) in settings and c != own)], own)
        what = "the training step" if self._is_training else f"`{self._captures[0].callee}`"
        if pick is own or not pick.seconds:
            if not advice.complete:
                raise CannotReplay(OUT_OF_TIME)
            return Verdict(advice, f"Keep {what} as it is: no simple change is both faster and accurate.")
        edits = write(setting_of(pick), self._captures[0].place.partition(":")[0])
        check_syntax(edits)
        change = f"{pick.precision} {pick.variant or ''}".strip()
        reason = f"Run {what} in {change}."
        if advice.metric == "gradients":
            reason += " Its error is that of the gradients, as a share of their noise."
        return Verdict(advice, reason, change, own.seconds / pick.seconds, pick.error, tuple(edits))


def _as_sample(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return a call's arguments as a sample: all by position, or all by name."""
    return (
        dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
        if kwargs
        else args
    )


@contextmanager
def _guarded_workers() -> Iterator[None]:
    """Make worker processes started in the block refuse side effects of user code, such as writing files."""
    os.environ[GUARD_VARIABLE] = "1"
    try:
        yield
    finally:
        del os.environ[GUARD_VARIABLE]
