"""The answer that callers get. `to_dict` gives the JSON that the command line prints."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol, cast, runtime_checkable

from precadvisor.backends import backend_of
from precadvisor.core.devices import Device
from precadvisor.core.errors import BadInput, NoAnswer
from precadvisor.core.plain import Headlined
from precadvisor.core.results import Candidate, Finding, OnArrays, Step, setting_of
from precadvisor.core.setting import Setting
from precadvisor.core.units import join_words, quote
from precadvisor.libraries import LIBRARIES

if TYPE_CHECKING:
    from pathlib import Path


class Handover(Protocol):
    """Provides the callable and the saved folder for an answer about one of this machine's devices."""

    def function(self, advice: "Advice", setting: Setting, *, check: bool) -> Any:
        """Return a callable that runs the setting in this process."""

    def write(self, advice: "Advice", setting: Setting, folder: "Path") -> None:
        """Write the files that `Advice.save` puts in the folder for this setting, except for advice.json."""


@runtime_checkable
class _ModelHandover(Protocol):
    """A `Handover` that can also put the pick into a pipeline or another holder of the model."""

    def apply(self, advice: "Advice", setting: Setting, owner: object) -> Any:
        """Return a copy of `owner`, such as a transformers pipeline, whose model runs in the setting.

        Return None if the advice is about a plain torch module.
        """


class _LazySnippet:
    """A field that holds a `Snippet` or text, and renders it as text only when it is read."""

    def __get__(self, advice: object, owner: type) -> str | None:
        """Render the stored snippet as text. Return None if there is none, or if read from the class."""
        snippet = advice and vars(advice)["snippet"]
        return None if snippet is None else str(snippet)

    def __set__(self, advice: object, snippet: object) -> None:
        """Store the snippet on the answer without rendering it."""
        vars(advice)["snippet"] = snippet


@dataclass(frozen=True, kw_only=True, repr=False)
class Advice(Headlined):
    """The answer to one question on one device."""

    headline: str
    workload: Mapping[str, Any]
    device: Device
    tolerance: float
    complete: bool
    best: Candidate | None
    baseline: Candidate | None
    best_by_library: Mapping[str, Candidate | None]
    candidates: tuple[Candidate, ...]
    findings: tuple[Finding, ...]
    snippet: str | None = cast(str, _LazySnippet())
    # For `dtype`, by array library: the name of the best type that a plain cast delivers.
    casts: Mapping[str, str] = field(default_factory=dict)
    metric: str = "l2"  # What the errors and the tolerance are in.
    usage: str | None = None  # The few lines of code that matter. `snippet` is a whole program.
    steps: tuple[Step, ...] = ()  # Set by `tune`, in running order.
    # For a single operation, by the type of the caller's arrays: the question's, or else "fp32" and "fp64".
    on_arrays: Mapping[str, OnArrays] = field(default_factory=dict)
    _handover: Handover | None = field(default=None, compare=False)
    # Lays the answer out as text. That code builds on this class, so whoever makes an answer supplies it.
    _layout: "Callable[[Advice], str] | None" = field(default=None, compare=False)

    def _repr_html_(self) -> str:
        """Return what a notebook shows: the headline with the table, the reasons and the warnings."""
        import html

        return f"<pre>{html.escape(self._layout(self) if self._layout else self.headline)}</pre>"

    @property
    def precision(self) -> str:
        """The best setting's precision. It is the best only with `library` and `variant`."""
        return self._require_best().precision

    @property
    def library(self) -> str:
        """The best setting's library."""
        return self._require_best().library

    @property
    def variant(self) -> str | None:
        """The best setting's options, such as "nhwc", or None."""
        return self._require_best().variant

    def dtype(self, library: str) -> Any:
        """Return the best type to cast to in "torch", "numpy" or "cupy", if you change nothing else."""
        name = str(getattr(library, "__name__", library)).strip().lower()
        known = {known: each.array_types for known, each in LIBRARIES.items() if each.array_types}
        if name not in known:
            raise BadInput(f"dtype knows {join_words(known)}, not {quote(library)}")
        self._require_best()
        if name not in self.casts:
            raise NoAnswer(f"No plain cast in {name} meets the request. {self.headline}")
        try:
            return getattr(import_module(known[name].module), self.casts[name])
        except ImportError:
            raise NoAnswer(f"The type is {self.casts[name]}, but {name} is not installed.") from None

    def apply(self, module: Any) -> Any:
        """Return `module` converted to the best PyTorch setting, with the same input and output types.

        For inference the result is a copy. For training it shares the module's parameters. Where the advice
        is about a pipeline, a SentenceTransformer or a folder, it returns an object of the same class that
        runs the best setting of any runtime.
        """
        if "model" not in self.workload:
            raise BadInput(f"apply is for whole models; for {self.workload['name']} use dtype")
        pick = setting_of(self._require_best())
        applied = (
            self._handover.apply(self, pick, module) if isinstance(self._handover, _ModelHandover) else None
        )
        if applied is not None:
            return applied
        library, applier = next((each, each.applier) for each in LIBRARIES.values() if each.applier)
        own = [c for c in self.candidates if c.library == library.name and c.status == "ok"]
        own = [c for c in own if c.seconds or c == self.best]  # `tune` has no times for a named device.
        training = self.workload["training"]
        usable = [c for c in own if applier.can_apply(setting_of(c), c.build_seconds is not None, training)]
        if training and pick.precision != "fp16":  # The caller's loop then has no loss scaling.
            usable = [candidate for candidate in usable if candidate.precision != "fp16"]
        best = self.best_by_library.get(library.name)
        if best not in usable:
            best = min(usable, key=lambda c: (c.evidence == "estimated", c.seconds or 0), default=None)
        if best is None:
            raise NoAnswer(
                f"No {library.title} setting that can be applied meets the request. {self.headline}"
            )
        # A device that was only named is not here to move to.
        here = best.installed and best.evidence != "recorded"
        device = backend_of(self.device).place(self.device) if here else None
        return applier.apply(module, setting_of(best), device, training)

    def function(self, *, check: bool = True) -> Any:
        """Return a callable that runs the best setting for your own arrays, in this process.

        With `check`, it occasionally compares its result with a higher-precision one, and falls back to that
        if the error is over the tolerance. For training, the callable is one training step: it takes a batch,
        updates your model and returns the loss.
        """
        return self._local_handover().function(self, setting_of(self._require_best()), check=check)

    def save(self, folder: "str | os.PathLike[str]") -> "Path":
        """Write the best setting to a new folder that runs without precadvisor, and return its path."""
        from precadvisor.runners.saved import write_folder

        fill = partial(self._local_handover().write, self, setting_of(self._require_best()))
        return write_folder(folder, self.to_dict(), fill)

    def _local_handover(self) -> Handover:
        """Return the object that implements `function` and `save` for the best setting.

        Raise `NoAnswer` if there is no best setting, or if the device is not on this machine.
        """
        self._require_best()
        if self._handover is None:
            raise NoAnswer(
                f"The advice is for {self.device.name}, which is not a device of this machine. "
                "Ask where the work runs, with device='auto', and not with a name, a profile or a URL."
            )
        return self._handover

    def _require_best(self) -> Candidate:
        """Return the best candidate, or raise `NoAnswer` if there is none."""
        if self.best is None:
            raise NoAnswer(self.headline)
        return self.best


def findings_of(advice: Advice) -> list[Finding]:
    """Return the findings about the whole answer, followed by those about its best candidate."""
    return [*advice.findings, *(advice.best.findings if advice.best else ())]
