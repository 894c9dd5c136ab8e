"""Trials of a runtime whose programs time and judge a language model themselves."""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from precadvisor.backends import backend_of
from precadvisor.backends.sampler import summarise
from precadvisor.catalog.facts.language_runtimes import speed
from precadvisor.core.errors import Error
from precadvisor.core.precisions import QUANTISED
from precadvisor.core.resources import DATABASE
from precadvisor.core.setting import Setting
from precadvisor.core.trial import PlannedTrial, Trial, failed_trial
from precadvisor.core.units import format_seconds, tidy_message
from precadvisor.estimates.language import conditions_of, modelled_seconds
from precadvisor.libraries import Runners
from precadvisor.runners.builds import Build, Builds, NoRoom, build_name, is_kept
from precadvisor.runners.self_timed import DECODED_TOKENS, SelfTimedRunner
from precadvisor.trials.request import TrialRequest
from precadvisor.trials.timing import noise
from precadvisor.workloads.network import Network

_REPEATS = {"quick": 3, "thorough": 7}
_JUDGED_TOKENS = {"quick": 512, "thorough": 4096}
_JUDGING_PASSES = 3  # The reference, the setting, and the logits of every token.
_FEWEST_TOKENS = 32
_HANDICAPPED_SLOWNESS = 6


class SelfTimedBench:
    """Makes the trials of one request by running a runtime's own benchmark programs."""

    def __init__(self, request: TrialRequest, runner: SelfTimedRunner) -> None:
        """Start the request's deadline, and open the cache of builds."""
        self._request, self._question, self._runner = request, request.question, runner
        self._end = time.monotonic() + request.seconds
        self._blank = Trial(thorough=self._question.effort == "thorough", timeout=self._question.timeout)
        self._slowness = 0.0  # Of the last trial, against its estimate.
        self._builds = Builds(made_after=request.builds_after)

    def run(self) -> Iterator[tuple[Setting, Trial | None]]:
        """Benchmark each setting and yield it with its results: the unconverted model, then fastest first.

        It yields (setting, None) before starting a setting, so that a crash can be blamed on it.
        """
        default = self._runner.default()
        with closing(self._builds):
            for plan in sorted(self._request.plans, key=lambda p: (p.setting != default, p.expected_seconds)):
                yield plan.setting, None
                try:
                    yield from ((plan.setting, trial) for trial in self._trials(plan))
                except NoRoom as error:  # With no timeout on record, the next question looks again.
                    yield plan.setting, Trial(untried=str(error), part_reason="time")
                except Error as error:
                    yield plan.setting, Trial(failure=tidy_message(str(error)))
                except Exception as error:
                    yield plan.setting, failed_trial(error)

    def _trials(self, plan: PlannedTrial) -> Iterator[Trial]:
        """Build and time a setting, and yield its provisional trial and then its final one."""
        setting, runner, whole = plan.setting, self._runner, self._runner.workload
        key, repeats = runner.build_key(setting, None), _REPEATS[self._question.effort]
        building = 0 if key is None or is_kept(self._name(setting, key)) else runner.build_guess(setting)
        self._slowness = self._slowness or (_HANDICAPPED_SLOWNESS if self._handicap else 1)
        part = self._part(setting, repeats, self._seconds_left - building)
        if part is None:
            why = (
                f"it should take over {format_seconds(building or self._seconds_left)}, too long to wait for"
            )
            yield self._blank._replace(untried=why, part_reason="time")
            return
        build = (
            Build(Path(), 0) if key is None else self._kept(setting, key, partial(runner.build, setting, ()))
        )
        watch = backend_of(runner.device).open_watch(runner.device)
        samples = runner.time_calls(setting, build.folder, part, repeats)
        if not samples:
            raise Error("its benchmark printed no time")
        seconds, spread = summarise(samples)
        self._slowness = max(seconds / self._modelled(part, setting), 1)
        turns = whole.batch / self._at_once.batch
        trial = self._blank._replace(
            seconds=seconds * turns * self._modelled(self._at_once, setting) / self._modelled(part, setting),
            spread=spread,
            disturbance=watch.disturbance() or noise(setting, spread),
            build_seconds=build.seconds or None,
            remark=self._handicap,
        )
        if part != whole:
            trial = trial._replace(
                part=part.describe(), part_reason="memory" if part == self._at_once else "time"
            )
        if setting == runner.default():  # A file that comes quantised has an error, but nothing to show it.
            yield trial._replace(error=None if setting.precision in QUANTISED else 0.0)
            return
        yield trial._replace(provisional=True)
        yield self._judged(trial, setting, build)

    def _judged(self, trial: Trial, setting: Setting, build: Build) -> Trial:
        """Return the trial with its error. Its time stands even if the error cannot be measured."""
        try:
            errors = self._errors(setting, build)
        except Error as error:
            return trial._replace(remark=f"Its error was not measured: {tidy_message(str(error))}.")
        if errors is None:
            return trial._replace(part_reason="time")
        if not math.isfinite(errors["kl"]):
            return trial._replace(finite=False)
        return trial._replace(error=errors[self._question.judged_by.name])

    @cached_property
    def _handicap(self) -> str | None:
        """Why this build of the runtime is slower than it should be on the device, if it is."""
        return self._runner.handicap()

    @cached_property
    def _at_once(self) -> Network:
        """The workload at the largest batch that the runtime takes at a time."""
        whole = self._runner.workload
        return replace(whole, batch=min(whole.batch, self._runner.most_sequences))

    @property
    def _seconds_left(self) -> float:
        """The time until the request's deadline, or 0 once it has passed."""
        return max(self._end - time.monotonic(), 0)

    def _modelled(self, network: Network, setting: Setting) -> float:
        """Return the estimated seconds of one call."""
        figures = speed(conditions_of(setting, self._runner.device))
        assert figures
        return modelled_seconds(network, setting, self._runner.device, figures)

    def _part(self, setting: Setting, repeats: int, seconds: float) -> Network | None:
        """Return the workload with its tokens cut until `repeats` calls should take half of `seconds`.

        Return None if even the fewest tokens would take longer than `seconds`.
        """
        whole = self._at_once
        tokens = whole.shape[0]
        while True:
            part = whole.phase(tokens, decoding=whole.decoding)
            prompt = self._modelled(whole.phase(tokens, decoding=False), setting)
            decoded = DECODED_TOKENS * self._modelled(part, setting)
            cost = prompt + repeats * decoded if whole.decoding else (repeats + 1) * prompt
            if tokens <= _FEWEST_TOKENS or cost * self._slowness <= seconds / 2:
                return part if cost * self._slowness <= seconds else None
            tokens //= 2

    def _errors(self, setting: Setting, build: Build) -> dict[str, float] | None:
        """Measure a setting's errors by each metric, or return None if time is short.

        They are cached, as they hold for both prompt and decoding, at any context length.
        """
        runner, sample, tokens = self._runner, self._question.sample, _JUDGED_TOKENS[self._question.effort]
        key = [runner.workload.model.digest, [text.digest for text in sample], tokens, runner.device.name]
        reading = self._slowness * self._modelled(
            runner.workload.part(0).phase(tokens, decoding=False), setting
        )
        if _JUDGING_PASSES * reading > self._seconds_left and not is_kept(
            self._name(setting, ["errors", key])
        ):
            return None

        def make_reference(folder: Path) -> None:
            text = folder / "text.txt"
            text.write_bytes(
                sample[0].values().tobytes() if sample else (DATABASE / "prose.txt").read_bytes()
            )
            runner.save_reference(text, tokens, folder)

        def make_errors(folder: Path) -> None:
            reference = self._kept(runner.default(), ["reference", key], make_reference)
            errors = runner.errors(setting, build.folder, reference.folder)
            (folder / "errors.json").write_text(json.dumps(errors), encoding="utf-8")

        folder = self._kept(setting, ["errors", key], make_errors).folder
        errors: dict[str, float] = json.loads((folder / "errors.json").read_text(encoding="utf-8"))
        return errors

    def _kept(self, setting: Setting, key: object, make: Callable[[Path], None]) -> Build:
        """Return the cached folder of files for this setting and key, calling `make` to fill it if needed."""
        return self._builds.get(self._name(setting, key), make)

    def _name(self, setting: Setting, key: object) -> str:
        """Return the name of the folder of the build with this key."""
        installation = self._request.installations.get(setting.library)
        return build_name(installation and installation.version, setting, key)


def self_timed_bench(request: TrialRequest) -> SelfTimedBench | None:
    """Return the object that runs a request by the runtime's own benchmark, as for llama.cpp, or None.

    Such a runtime has a model format to itself, so its plans never come with another library's.
    """
    runners = Runners(request.question.workload, request.device, request.installations)
    runner = runners[request.plans[0].setting.library]
    return SelfTimedBench(request, runner) if isinstance(runner, SelfTimedRunner) else None
