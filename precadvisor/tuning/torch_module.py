"""A torch module, or one of its methods, as the search sees it. Its steps are its modules."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property, lru_cache
from typing import Any

import torch

from precadvisor.backends import HOST, backend_of
from precadvisor.core.errors import BadInput
from precadvisor.core.precisions import HALVES, unit_roundoff
from precadvisor.core.setting import Setting
from precadvisor.core.units import printable
from precadvisor.libraries.torch import LIBRARY
from precadvisor.libraries.torch.advised import AdvisedModule
from precadvisor.libraries.torch.mixed import ROOT
from precadvisor.tuning import arrays
from precadvisor.tuning.diagnosis import SMALLEST_NORMAL, Symptoms
from precadvisor.tuning.job import Job, ModelNeeds, ValueRange
from precadvisor.tuning.models import ModelSubject, question_of
from precadvisor.tuning.original import check_repeatable, checked_result, outputs_of
from precadvisor.tuning.samples import Call
from precadvisor.tuning.subject import WATCHED_CALLS, Built, Plan
from precadvisor.tuning.torch_watch import QuickHalves, floats_in, watching
from precadvisor.workloads.pickling import pickled

_HALF_TYPES = {torch.float16: "fp16", torch.bfloat16: "bf16"}


class ModuleSubject(ModelSubject):
    kind, library = "module", LIBRARY.name

    def __init__(
        self, job: Job, module: Any, method: str, calls: Sequence[Call], synchronize: Callable[[], None]
    ) -> None:
        super().__init__(job)
        self._module, self._method, self.calls, self._synchronize = module.eval(), method, calls, synchronize
        self._place = backend_of(job.device).place(job.device) if job.at_hand else HOST.kind
        self.name = printable(type(module).__name__)[:60] + f".{method}" * (method != "forward")
        stored = next((weight.dtype for weight in module.parameters() if weight.is_floating_point()), None)
        own = _HALF_TYPES.get(stored, "fp64" if stored == torch.float64 else "fp32")
        top = "fp64" if own == "fp64" else "fp32"
        self._advised = lru_cache(1)(lambda setting: AdvisedModule(module, setting, self._place, False))
        self._top, self._references = Setting(self.library, top), dict[int, Sequence[Any]]()
        check_repeatable(self.name, list(self.reference(0)), self._reference(0), job.tolerance)
        self._ranges: dict[str, dict[str, ValueRange]] = defaultdict(lambda: defaultdict(ValueRange))
        self._sketches: dict[tuple[str, str], Any] = {}
        self._order: dict[str, None] = {}
        for call in calls[:WATCHED_CALLS]:
            self._watch(self._top, call, self._note_range)
        self.names = [*self._order, *[ROOT] * (ROOT not in self._order)]
        self._modules = {name or ROOT: part for name, part in module.named_modules()}
        self._parents = {name: self._parent(name) for name in self._modules if name != ROOT}
        self.own, self.widest = (own,) * len(self.names), (top,) * len(self.names)
        self._in_half = set[tuple[str, str]]()
        self._describe()

    def _parent(self, name: str) -> str:
        """The nearest that runs."""
        while (name := name.rpartition(".")[0]) and name not in self._order:
            pass
        return name or ROOT

    def _entry(self, setting: Setting) -> Callable[..., Any]:
        advised = self._advised(setting)
        return advised if self._method == "forward" else getattr(advised, self._method)

    def _arithmetic(self, setting: Setting) -> Any:
        slow = setting.precision in HALVES and self._place == HOST.kind
        return (
            QuickHalves()
            if slow and not (self.job.at_hand and self.gains_from(setting.precision))
            else nullcontext()
        )

    def _watch(self, setting: Setting, call: Call, listener: Callable[[str, str, Any], None]) -> None:
        entry = self._entry(setting)
        with self._arithmetic(setting), watching(self._advised(setting).module, listener):
            call.to(entry)

    def _note_range(self, name: str, place: str, tensor: Any) -> None:
        known = self._ranges[name][place]
        spread = (
            ValueRange(arrays.largest_of(tensor, arrays.MASKS_FROM))
            if known.largest
            else arrays.spread_of(tensor, masks=True)
        )
        self._ranges[name][place] = arrays.joined(known, spread)
        if place in ("in", "out") and (name, place) not in self._sketches:
            self._sketches[name, place] = arrays.sketch(tensor)
        if place == "out":
            self._order.setdefault(name)

    def _describe(self) -> None:
        """A module's range is that of its result, or of an operation inside it that reaches further."""
        spreads, texts = [], []
        for name in self.names:
            own = {p: s for p, s in self._ranges[name].items() if p == "out" or (name, p) in self._in_half}
            own.pop("in", None)
            place = max(own, key=lambda p: (own[p].largest, p == "out"), default="out")
            spreads.append(own.get(place, ValueRange()))
            texts.append(type(self._modules[name]).__name__ + f": {place}" * (place != "out"))
        self.spreads, self.texts = spreads, texts

    def synchronize(self) -> None:
        self._synchronize()

    def _reference(self, call: int) -> list[Any]:
        return outputs_of(checked_result(self.name, self._entry(self._top), self.calls[call], call))

    def reference(self, call: int) -> Sequence[Any]:
        if call not in self._references:
            self._references[call] = self._reference(call)
        return self._references[call]

    def outputs(self, plan: Plan, call: int) -> Sequence[Any]:
        entry = self._entry(setting := self.setting(plan))
        with self._arithmetic(setting):
            return outputs_of(self.calls[call].to(entry))

    def lowerable(self, precision: str) -> list[int]:
        return list(range(len(self.names))) if precision in ("fp32", *HALVES) else []

    def symptoms(self, plan: Plan | None, call: int = 0) -> Mapping[int, Symptoms]:
        errors: dict[tuple[str, str], float] = {}

        def listen(name: str, place: str, tensor: Any) -> None:
            if tensor.dtype in _HALF_TYPES:  # Some operations widen their operands themselves.
                self._in_half.add((name, place))
            if (name, place) in self._sketches and (name, place) not in errors:
                errors[name, place] = arrays.distance(self._sketches[name, place], arrays.sketch(tensor))

        if plan:
            with suppress(Exception):  # What ran before it is still known.
                self._watch(self.setting(plan), self.calls[0], listen)
            self._describe()
        given = {name: [self._ranges[name]["in"], *self._weights(name)] for name in self.names}
        for name in self.names[:-1]:  # What a module gives passes through the one around it.
            given[self._parents.get(name, ROOT)].append(self._ranges[name]["out"])
        found, floor = {}, max(map(unit_roundoff, plan or self.own))
        for part, name in enumerate(self.names):
            error, before = errors.get((name, "out"), 0), errors.get((name, "in"), 0)
            vanishing = [s for s in self._weights(name) if 0 < s.largest < SMALLEST_NORMAL["fp16"] / 16]
            growth = error / max(before, floor) if before < math.inf else 1
            largest = max(given[name])
            operand = vanishing[0] if vanishing and largest.largest < 6e4 else largest
            found[part] = Symptoms(self.spreads[part], operand, error, growth)
        return found

    def _weights(self, name: str) -> list[ValueRange]:
        own = [*self._modules[name].parameters(recurse=False), *self._modules[name].buffers(recurse=False)]
        if "weights" not in self._ranges[name]:
            spreads = [arrays.spread_of(tensor.detach(), masks=True) for tensor in floats_in(own)]
            self._ranges[name]["weights"] = max(spreads, default=ValueRange())
        return [self._ranges[name]["weights"]]

    def with_more_range(self, plan: Plan, kept: frozenset[int]) -> list[Plan]:
        if "bf16" in self.job.banned or not self.gains_from("bf16") or 2 * len(kept) >= len(plan):
            return []
        return [tuple("bf16" if part in kept else own for part, own in enumerate(plan))]

    def build(self, plan: Plan) -> Built:
        advised = AdvisedModule(self._module, self.setting(plan), self._place, False)
        entry = advised if self._method == "forward" else getattr(advised, self._method)
        return Built(lambda call: call.to(entry))

    def setting(self, plan: Plan) -> Setting:
        """A module that is never called, as when another reads its weights, goes with the one around it."""
        setting = super().setting(plan)
        wide = dict(setting.overrides)
        idle = [name for name in self._parents if name not in self._order and self._parents[name] in wide]
        weighty = [name for name in idle if any(True for _ in self._modules[name].parameters(recurse=False))]
        return setting._replace(
            overrides=(*setting.overrides, *((n, wide[self._parents[n]]) for n in weighty))
        )

    @cached_property
    def _needs(self) -> ModelNeeds:
        module = self._module
        if self._method == "forward":
            convolutional = any(isinstance(part, torch.nn.Conv2d) for part in module.modules())
            with suppress(BadInput):
                return ModelNeeds(question_of(self.job, module, self.calls, convolutional=convolutional))
        homes = {kind.__module__ for part in module.modules() for kind in type(part).__mro__}
        stock = type(module).__module__.startswith("transformers.") and hasattr(module, "save_pretrained")
        return ModelNeeds(
            None, pickled(module, homes), self._method, type(module).__name__ if stock else None
        )

    def needs(self) -> ModelNeeds:
        return self._needs
