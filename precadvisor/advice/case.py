"""Everything that is known when a question is put to one device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from precadvisor.backends import backend_of
from precadvisor.catalog.facts.other_gpus import usable_memory
from precadvisor.catalog.facts.records import Record
from precadvisor.core.devices import Device
from precadvisor.core.precisions import FOUR_BIT, HALVES, PRECISIONS, QUANTISED, stored_as
from precadvisor.core.results import Candidate, setting_of
from precadvisor.core.setting import Setting
from precadvisor.core.trial import OUT_OF_MEMORY, Installation, Trial
from precadvisor.estimates.estimator import Estimate, Estimator
from precadvisor.estimates.roofline import is_training
from precadvisor.libraries import LIBRARIES, USUAL_LIBRARIES, Runners, libraries_for
from precadvisor.runners.base import Library
from precadvisor.workloads.base import W, Workload
from precadvisor.workloads.network import Network
from precadvisor.workloads.question import Question

if TYPE_CHECKING:
    from precadvisor.advice.fitting import Fit


@dataclass(frozen=True, repr=False, eq=False)
class Case:
    """A question, a device and the trials so far. The rules, the plan and the choice all work from this."""

    question: Question
    device: Device
    installations: Mapping[str, Installation | None]  # A library that could not be looked for is left out.
    trials: Mapping[Setting, Trial]  # By `timed_as`, so those with casts are here too.
    records: Sequence[Record]  # Of this family of workloads, on this kind of device.
    elsewhere: bool = False  # The device is not this machine's, so its trials are records.

    @property
    def workload(self) -> Workload:
        return self.question.workload

    def workload_as(self, kind: type[W]) -> W:
        """Return the workload as its own class, for a rule that applies to one family only."""
        assert isinstance(self.question.workload, kind)
        return self.question.workload

    @property
    def trains(self) -> bool:
        """Whether the workload is a training step."""
        return is_training(self.workload)

    @property
    def on_accelerator(self) -> bool:
        """Whether the device is an accelerator such as a GPU, and not the host's CPU."""
        return backend_of(self.device).accelerator

    @cached_property
    def runners(self) -> Runners:
        """The objects that build and run this workload on this device, one per library, indexed by name."""
        return Runners(self.workload, self.device, self.installations)

    @cached_property
    def estimator(self) -> Estimator:
        """The source of estimated times. A language model gets a `LanguageEstimator`."""
        if self._language_model:
            from precadvisor.estimates.language import LanguageEstimator

            return LanguageEstimator(self.runners, self.records, self.question.data_on)
        return Estimator(self.runners, self.records, self.question.data_on)

    @cached_property
    def libraries(self) -> list[Library]:
        """The libraries that the user allows and that run on this kind of device."""
        suitable = libraries_for(self.workload, self.device.kind)
        allowed = set(self.question.libraries or LIBRARIES) - set(self.question.banned)
        return [library for library in suitable if library.name in allowed]

    @property
    def _language_model(self) -> Network | None:
        """The workload, if it is a language model that generates text."""
        return self.workload if isinstance(self.workload, Network) and self.workload.structure else None

    @cached_property
    def fit(self) -> "Fit | None":
        """A calculator of which settings of a text-generating model fit in memory. None for other work."""
        if not (network := self._language_model):
            return None
        from precadvisor.advice.fitting import Fit

        offered = [setting for library in self.libraries for setting in self._settings_of(library)]
        return Fit(network, self.device, [s for s in offered if s.precision not in self.question.banned])

    @cached_property
    def nothing_wider_fits(self) -> bool:
        """Whether the model is too large for the device in 16 bits, even at batch 1."""
        capacity = usable_memory(self.device)
        return bool(self.workload.is_model and capacity and self.workload.part(0).memory("fp16") > capacity)

    def needs_narrow(self, precision: str) -> bool:
        """Return whether `precision` is quantised and required: nothing wider fits, or the model is in it."""
        if self.fit:
            return any(s.precision == precision and self.fit.is_needed(s) for s in self.fit.offered)
        given_in = isinstance(self.workload, Network) and self.workload.model.stored_in == precision
        return precision in QUANTISED and (given_in or self.nothing_wider_fits)

    def for_arrays(self, dtype: str) -> "Case":
        """Return a copy of this case in which the caller's input arrays have type `dtype`."""
        return self._sharing_caches(replace(self, question=self.question._replace(dtype=dtype)))

    def with_trials(self, trials: Mapping[Setting, Trial]) -> "Case":
        """Return a copy of this case with its benchmark results replaced by `trials`."""
        return self._sharing_caches(replace(self, trials=trials))

    def _sharing_caches(self, other: "Case") -> "Case":
        """Make `other`, a copy of this case, reuse this one's cached runners and estimator, and return it."""
        vars(other).update(runners=self.runners, estimator=self.estimator)
        return other

    def timed_as(self, setting: Setting) -> Setting:
        """Return the setting with `cast_from` set to the caller's dtype, if its arrays have another type."""
        dtype = self.question.dtype
        return (
            setting._replace(cast_from=dtype)
            if dtype not in (None, stored_as(setting.precision))
            else setting
        )

    def holds_arrays(self, setting: Setting) -> bool:
        """Return whether the setting's library can hold arrays of the caller's type."""
        if not (dtype := self.question.dtype):
            return True
        adapter = self.runners.operation(setting.library).adapter
        return not adapter or dtype in adapter.precisions

    def suits_arrays(self, setting: Setting) -> bool:
        """Return whether the setting is allowed for arrays of the caller's dtype.

        Its library must support that dtype. On a GPU, the setting must also carry no risk of overflow for
        such arrays, unless the user named its precision.
        """
        dtype, named = self.question.dtype, setting.precision in self.question.precisions
        # A solve has a rule of its own, and its trial in FP32 shows how hard the matrix is.
        if not (dtype and self.on_accelerator) or named or self.workload.error_is_inherent:
            return self.holds_arrays(setting)
        return self.holds_arrays(setting) and self.runners.operation(setting.library).is_range_safe(
            setting, dtype
        )

    def estimate(self, setting: Setting) -> Estimate:
        """Estimate a setting's time, with the casts that the caller's arrays need."""
        return self.estimator.estimate(self.timed_as(setting))

    def trials_in(self, precision: str) -> list[Trial]:
        """Return the benchmark results in `precision` that have a time, or failed other than for memory."""
        kind = precision, self.timed_as(Setting("", precision)).cast_from
        own = [trial for each, trial in self.trials.items() if (each.precision, each.cast_from) == kind]
        return [trial for trial in own if trial.seconds or trial.failure not in (None, OUT_OF_MEMORY)]

    def installed(self, library: str) -> bool | None:
        """Return whether the library is installed for this device, or None if that is not known."""
        if library not in self.installations:
            return None
        installation = self.installations[library]
        return installation is not None and self.device.kind in installation.kinds

    def can_measure(self, library: str) -> bool:
        """Return whether the library is installed on this machine, and the user wants more than estimates."""
        return not self.elsewhere and self.question.effort != "estimate" and bool(self.installed(library))

    def can_try(self, setting: Setting) -> bool:
        """Return whether the setting can be benchmarked on this machine."""
        return self.can_measure(setting.library) and self.runners[setting.library].can_try(setting)

    def trial(self, candidate: Candidate) -> Trial | None:
        """Return the candidate's benchmark result, or None if it has none."""
        return self.trial_of(setting_of(candidate))

    def trial_of(self, setting: Setting) -> Trial | None:
        """Return the setting's benchmark result, including casts from the caller's dtype, or None."""
        return self.trials.get(self.timed_as(setting))

    def evidence_for(self, setting: Setting) -> Trial | None:
        """Return the setting's benchmark result, or None if there is none to go by.

        Without one of its own, a successful result of the library that it wraps, such as cuFFT, stands in.
        """
        if own := self.trial_of(setting):
            return own
        inner = self.runners.wrapped(setting)
        trial = self.trial_of(inner) if inner else None
        return trial if trial and not trial.failure else None

    def _settings_of(self, library: Library) -> list[Setting]:
        """Return a library's settings that are worth listing as candidates.

        Left out are those that need a benchmark that cannot be run, those that a faster variant replaces, and
        language-model formats that are offered only on request.
        """
        runner = self.runners[library.name]
        own = [
            s for s in runner.settings() if not runner.needs_trial(s) or self.trial_of(s) or self.can_try(s)
        ]
        own = [setting for setting in own if not self._is_superseded(setting)]
        if network := self._language_model:
            own = [s for s in own if s.precision in self.question.precisions or not network.is_on_request(s)]
        return own

    def _is_superseded(self, setting: Setting) -> bool:
        """Return whether to skip `setting`, as a variant that is never slower is benchmarked instead."""
        runner = self.runners[setting.library]
        better = runner.improved(setting)
        if not better or setting == runner.default() or self.trial_of(setting):
            return False
        return not trial.failure if (trial := self.trial_of(better)) else self.can_try(better)

    def settings(self) -> list[Setting]:
        """Return the settings to list as candidates, including unsupported ones that users would look for."""
        usual = [p for p in PRECISIONS if p not in FOUR_BIT or self._language_model]
        wanted = [p for p in self.question.precisions or usual if p not in self.question.banned]
        if only := self.question.only:
            listed_by_libraries = [s for each in self.libraries for s in self.runners[each.name].settings()]
            return [s for s in listed_by_libraries if s in only and s.precision in wanted]
        settings = []
        for library in self.libraries:
            runner, own = self.runners[library.name], self._settings_of(library)
            own += [setting for setting in self.question.proposed if setting.library == library.name]
            offered = {setting.precision for setting in own}
            own += [runner.setting(p) for p in self.question.precisions or HALVES if p not in offered]
            settings += [setting for setting in own if setting.precision in wanted]
        listed = {setting.precision for setting in settings}
        if baseline := self.baseline():
            settings += [
                Setting(baseline.library, precision) for precision in wanted if precision not in listed
            ]
        return settings

    def settings_with_baseline(self) -> list[Setting]:
        """Return `settings()` plus the baseline, which needs a time even where it may not be picked."""
        return list(dict.fromkeys([*self.settings(), *filter(None, [self.baseline()])]))

    def baseline(self) -> Setting | None:
        """Return the default library and precision that speed-ups are measured against, or None.

        For `tune`, this is the setting of the user's original code.
        """
        if self.question.original:
            return self.question.original
        suitable = [library.name for library in self.libraries]
        usual = USUAL_LIBRARIES.get(self.workload.family, ())
        dtype = self.question.dtype
        suitable = [name for name in suitable if self.holds_arrays(Setting(name, "fp32"))]
        preferred = [name for name in (*self.question.libraries, *usual) if name in suitable]
        present = [name for name in (*preferred, *suitable) if self.installed(name) is not False]
        if not (names := present or preferred or suitable):
            return None
        runner = self.runners[names[0]]
        in_dtype = (
            s for s in runner.settings() if stored_as(s.precision) == dtype and runner.is_plain_cast(s)
        )
        return next(in_dtype, None) or runner.default()
