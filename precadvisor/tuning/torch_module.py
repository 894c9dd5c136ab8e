"""A torch module, or one of its methods, as the search sees it. Its steps are its modules."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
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
from precadvisor.tuning.diagnosis import SMALLEST_NORMAL, Symptoms
from precadvisor.tuning.models import TunableModel, race_question
from precadvisor.tuning.original import check_repeatable, copy_outputs, run_original
from precadvisor.tuning.ranges import (
    MASKS_FROM,
    Sketch,
    ValueRange,
    largest_magnitude,
    merge_ranges,
    range_of,
    sketch,
    sketch_error,
)
from precadvisor.tuning.report import ModelSource
from precadvisor.tuning.request import TuningRequest
from precadvisor.tuning.samples import SampleCall
from precadvisor.tuning.torch_emulation import HALF_TYPES, QuickHalves
from precadvisor.tuning.torch_watch import Operations, floats_in, watching
from precadvisor.tuning.tunable import WATCHED_SAMPLES, Outputs, PrecisionMix, Runnable
from precadvisor.workloads.pickling import pickled


class TunableTorch(TunableModel):
    """What a torch module's inference and its training step share."""

    kind, library = "module", LIBRARY.name

    def __init__(self, request: TuningRequest, module: Any, synchronize: Callable[[], None]) -> None:
        super().__init__(request)
        self._module, self._synchronize = module, synchronize
        self._place = backend_of(request.device).place(request.device) if request.is_local else HOST.kind
        self.name = printable(type(module).__name__)[:60]

    def _emulation(self, setting: Setting) -> AbstractContextManager[object]:
        """Return a context that emulates the setting's FP16 or BF16 matrix products on a CPU, in FP32.

        It does nothing on a GPU, or if this CPU is the target device and is fast in that precision.
        """
        slow = setting.precision in HALVES and self._place == HOST.kind
        return (
            QuickHalves()
            if slow and not (self.request.is_local and self.gains_from(setting.precision))
            else nullcontext()
        )

    def synchronize(self) -> None:
        """Wait for the work that the module launched on its device."""
        self._synchronize()

    def lowerable(self, precision: str) -> list[int]:
        """Return the indices of the submodules that can take the precision: all if it is a float type."""
        return list(range(len(self.names))) if precision in ("fp32", *HALVES) else []

    def with_more_range(self, mix: PrecisionMix, kept: frozenset[int]) -> list[PrecisionMix]:
        """Return `mix` with the submodules in `kept`, which overflow FP16, in BF16 instead of FP32.

        The list is empty unless they are few and the device is fast in BF16.
        """
        if "bf16" in self.request.banned or not self.gains_from("bf16") or 2 * len(kept) >= len(mix):
            return []
        return [tuple("bf16" if part in kept else own for part, own in enumerate(mix))]


class TunableModule(TunableTorch):
    """A torch module or one of its methods. A `place` in a module is "in", "out" or an operation's name."""

    def __init__(
        self,
        request: TuningRequest,
        module: Any,
        method: str,
        calls: Sequence[SampleCall],
        synchronize: Callable[[], None],
    ) -> None:
        """Check that the module is repeatable, and run the samples to find its layers and their ranges."""
        super().__init__(request, module.eval(), synchronize)
        self._method, self.calls = method, calls
        self.name += "" if method == "forward" else f".{method}"
        stored = next((weight.dtype for weight in module.parameters() if weight.is_floating_point()), None)
        own = HALF_TYPES.get(stored, "fp64" if stored == torch.float64 else "fp32")
        top = "fp64" if own == "fp64" else "fp32"
        self._advised = lru_cache(1)(lambda setting: AdvisedModule(module, setting, self._place, False))
        self._top, self._references = Setting(self.library, top), dict[int, Outputs]()
        check_repeatable(self.name, self.reference(0), self._run_reference(0), request.tolerance)
        self._ranges: dict[str, dict[str, ValueRange]] = defaultdict(lambda: defaultdict(ValueRange))
        self._sketches: dict[tuple[str, str], Sketch] = {}
        self._order: dict[str, None] = {}
        for call in calls[:WATCHED_SAMPLES]:
            self._watch(self._top, call, self._note_range)
        self.names = list(dict.fromkeys([*self._order, ROOT]))
        self._modules = {name or ROOT: part for name, part in module.named_modules()}
        self._parents = {name: self._parent(name) for name in self._modules if name != ROOT}
        self.original, self.widest = (own,) * len(self.names), (top,) * len(self.names)
        self._in_half = set[tuple[str, str]]()
        self._update_ranges()

    def _parent(self, name: str) -> str:
        """Return the name of the nearest ancestor of submodule `name` that was called, or else the root's."""
        while (name := name.rpartition(".")[0]) and name not in self._order:
            pass
        return name or ROOT

    def _callable(self, setting: Setting) -> Callable[..., Any]:
        """Return the torch module, or its method that is tuned, converted to the setting's precisions."""
        advised = self._advised(setting)
        return advised if self._method == "forward" else getattr(advised, self._method)

    def _watch(self, setting: Setting, call: SampleCall, listener: Callable[[str, str, Any], None]) -> None:
        """Run one call in the setting, passing `listener` each tensor with its submodule's name and role."""
        entry = self._callable(setting)
        with self._emulation(setting), watching(self._advised(setting).module, Operations(listener)):
            call.pass_to(entry)

    def _note_range(self, name: str, place: str, tensor: Any) -> None:
        """Widen the recorded value range of submodule `name` at `place`: "in", "out" or an operation."""
        known = self._ranges[name][place]
        value_range = (
            ValueRange(largest_magnitude(tensor, MASKS_FROM))
            if known.largest
            else range_of(tensor, masks=True)
        )
        self._ranges[name][place] = merge_ranges(known, value_range)
        if place in ("in", "out") and (name, place) not in self._sketches:
            self._sketches[name, place] = sketch(tensor)
        if place == "out":
            self._order.setdefault(name)

    def _update_ranges(self) -> None:
        """Set `ranges` and `texts`, the value range and the label that the report shows for each submodule.

        The range is that of its output, or of a 16-bit operation inside it if that has larger values.
        """
        ranges, texts = [], []
        for name in self.names:
            own = {p: s for p, s in self._ranges[name].items() if p == "out" or (name, p) in self._in_half}
            own.pop("in", None)
            place = max(own, key=lambda p: (own[p].largest, p == "out"), default="out")
            ranges.append(own.get(place, ValueRange()))
            kind = type(self._modules[name]).__name__
            texts.append(kind if place == "out" else f"{kind}: {place}")
        self.ranges, self.texts = ranges, texts

    def _run_reference(self, sample: int) -> Outputs:
        """Run a sample through the module in its widest precision, and return the outputs."""
        return copy_outputs(run_original(self.name, self._callable(self._top), self.calls[sample], sample))

    def reference(self, sample: int) -> Outputs:
        """Return a sample's outputs in the module's widest precision. It runs once for each sample."""
        if sample not in self._references:
            self._references[sample] = self._run_reference(sample)
        return self._references[sample]

    def outputs(self, mix: PrecisionMix, sample: int) -> Outputs:
        """Return a sample's outputs with each module in its precision in the mix."""
        entry = self._callable(setting := self.setting(mix))
        with self._emulation(setting):
            return copy_outputs(self.calls[sample].pass_to(entry))

    def symptoms(self, mix: PrecisionMix | None, sample: int = 0) -> Mapping[int, Symptoms]:
        """Return each submodule's value range, and its error on the first sample in the precisions of `mix`.

        The keys are the submodules' indices. No error is measured if `mix` is None.
        """
        errors: dict[tuple[str, str], float] = {}

        def listen(name: str, place: str, tensor: Any) -> None:
            if tensor.dtype in HALF_TYPES:  # Some operations widen their operands themselves.
                self._in_half.add((name, place))
            if (name, place) in self._sketches and (name, place) not in errors:
                errors[name, place] = sketch_error(self._sketches[name, place], sketch(tensor))

        if mix:
            with suppress(Exception):  # What ran before it is still known.
                self._watch(self.setting(mix), self.calls[0], listen)
            self._update_ranges()
        given = {name: [self._ranges[name]["in"], *self._weight_ranges(name)] for name in self.names}
        for name in self.names[:-1]:  # What a module gives passes through the one around it.
            given[self._parents.get(name, ROOT)].append(self._ranges[name]["out"])
        found, floor = {}, max(map(unit_roundoff, mix or self.original))
        for part, name in enumerate(self.names):
            error, before = errors.get((name, "out"), 0), errors.get((name, "in"), 0)
            vanishing = [s for s in self._weight_ranges(name) if 0 < s.largest < SMALLEST_NORMAL["fp16"] / 16]
            growth = error / max(before, floor) if before < math.inf else 1
            largest = max(given[name])
            operand = vanishing[0] if vanishing and largest.largest < 6e4 else largest
            found[part] = Symptoms(self.ranges[part], operand, error, growth)
        return found

    def _weight_ranges(self, name: str) -> list[ValueRange]:
        """Return a list with the range of the module's own largest parameter or buffer."""
        own = [*self._modules[name].parameters(recurse=False), *self._modules[name].buffers(recurse=False)]
        if "weights" not in self._ranges[name]:
            ranges = [range_of(tensor.detach(), masks=True) for tensor in floats_in(own)]
            self._ranges[name]["weights"] = max(ranges, default=ValueRange())
        return [self._ranges[name]["weights"]]

    def build(self, mix: PrecisionMix) -> Runnable | None:
        """Convert a copy of the module to these per-layer precisions, for timing in this process.

        Return None if it will instead be built and timed later, against other runtimes.
        """
        if self._source.question:
            return None
        advised = AdvisedModule(self._module, self.setting(mix), self._place, False)
        entry = advised if self._method == "forward" else getattr(advised, self._method)
        return Runnable(lambda call: call.pass_to(entry))

    def setting(self, mix: PrecisionMix) -> Setting:
        """Summarise per-submodule precisions as a `Setting`. One that is never called takes its parent's.

        That happens when another module reads its weights directly.
        """
        setting = super().setting(mix)
        wide = dict(setting.overrides)
        idle = [name for name in self._parents if name not in self._order and self._parents[name] in wide]
        weighty = [name for name in idle if any(True for _ in self._modules[name].parameters(recurse=False))]
        return setting._replace(
            overrides=(*setting.overrides, *((n, wide[self._parents[n]]) for n in weighty))
        )

    @cached_property
    def _source(self) -> ModelSource:
        """The `Question` that times the module in each runtime, or its pickle if only torch can run it."""
        module = self._module
        if self._method == "forward":
            convolutional = any(isinstance(part, torch.nn.Conv2d) for part in module.modules())
            with suppress(BadInput):
                return ModelSource(
                    race_question(self.request, module, self.calls, convolutional=convolutional)
                )
        homes = {kind.__module__ for part in module.modules() for kind in type(part).__mro__}
        stock = type(module).__module__.startswith("transformers.") and hasattr(module, "save_pretrained")
        return ModelSource(
            None, pickled(module, homes), self._method, type(module).__name__ if stock else None
        )

    def context(self) -> ModelSource:
        """Return the `Question` that times the module in each runtime, or its pickle if only torch can."""
        return self._source
