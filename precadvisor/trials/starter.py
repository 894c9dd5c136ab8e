"""Takes a setting as far as its first call: loads its library, builds it, and prepares it."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from precadvisor.backends import backend_of
from precadvisor.backends.memory import Memory
from precadvisor.core.setting import Setting
from precadvisor.libraries import EXPORTER, LIBRARIES, Runners
from precadvisor.runners.base import Run, Runner, TrialInputs
from precadvisor.runners.builds import Build, Builds, build_name
from precadvisor.runners.network import NetworkRunner
from precadvisor.runners.operation import OperationRunner
from precadvisor.trials.request import TrialRequest
from precadvisor.workloads.base import Workload
from precadvisor.workloads.network import Network


class Started(NamedTuple):
    """A setting after its first call, with that call's output and costs."""

    run: Run
    operands: Sequence[Any]  # The run may know them only by address.
    output: Any
    first_call_seconds: float
    build_seconds: float | None
    memory_bytes: int | None


class Starter:
    """Loads libraries, makes and keeps builds, and runs the first call of each setting."""

    def __init__(self, request: TrialRequest) -> None:
        """Start loading C libraries, such as cuFFT, and compiling their kernels, in background threads."""
        self._request = request
        self.builds = Builds(made_after=request.builds_after)
        self._runners: dict[tuple[str, Workload], Runner[Any] | Exception] = {}
        self._threads: list[threading.Thread] = []
        self._preload_seconds: dict[Setting, float] = {}
        runners = Runners(request.question.workload, request.device, {})
        direct = [(s, runners.operation(s.library)) for s, _ in request.plans if LIBRARIES[s.library].direct]
        self._direct = {runner.built_as(setting, setting.cast_from): runner for setting, runner in direct}
        for name in {setting.library for setting in self._direct}:
            self._in_thread(LIBRARIES[name].locate)  # Which loads it.
        for setting, runner in self._direct.items():
            if not runner.searches(setting):
                self._in_thread(partial(self.build, runner, setting, ()))

    @cached_property
    def memory(self) -> Memory:
        """The device's allocator, opened on first use."""
        return backend_of(self._request.device).open_memory(self._request.device)

    def preload(self) -> None:
        """Load the GPU kernels of the C libraries, such as cuFFT, in parallel, and wait until done.

        Call this before any timing.
        """
        for setting, runner in self._direct.items():
            self._in_thread(partial(self._preload, runner, setting, self.memory))
        for thread in self._threads:
            thread.join()

    def load(self, library: str, part: Workload) -> Runner[Any]:
        """Return a library's runner with its model loaded. A failure is raised again on every call."""
        if (library, part) not in self._runners:
            runner = self._runners[library, part] = LIBRARIES[library].runner(part, self._request.device)
            try:
                if isinstance(runner, NetworkRunner):
                    self._load_model(runner)
            except Exception as error:
                self._runners[library, part] = error
        if isinstance(loaded := self._runners[library, part], Exception):
            raise loaded
        return loaded

    def _load_model(self, runner: NetworkRunner) -> None:
        """Have the runner load its model, first exporting it to ONNX or rewriting its file if needed."""
        if runner.needs_export:
            runner.exported = self.export.folder
        if runner.needs_copy:
            key = "copy", runner.exported.name if runner.exported else runner.workload.model.digest
            runner.exported = self.kept(Setting("onnx", "fp32"), key, runner.copy_file).folder
        runner.load()

    @cached_property
    def export(self) -> Build:
        """The model exported as ONNX. Only the process that makes it loads the model's own library."""
        from precadvisor.workloads.arguments import make_arguments

        whole, sample = self._request.question.workload, self._request.question.sample
        assert isinstance(whole, Network)

        def make(folder: Path) -> None:
            loaded = (runner for (name, _), runner in self._runners.items() if name == EXPORTER)
            runner = next((each for each in loaded if isinstance(each, Runner)), None)
            runner = runner or self.load(EXPORTER, whole)
            assert isinstance(runner, NetworkRunner)
            runner.export(make_arguments(whole, sample), folder)

        # The sample decides which of the module's branches are exported.
        key = "export", whole.to_dict(), whole.model.inputs, [operand.digest for operand in sample]
        return self.kept(Setting(EXPORTER, "fp32"), key, make)

    @cached_property
    def samples_key(self) -> list[object]:
        """The digests of the user's samples, for the keys of builds that depend on them."""
        question = self._request.question
        first: list[object] = [operand.digest for operand in question.sample]
        return first + [[operand.digest for operand in sample] for sample in question.more_samples]

    def kept(self, setting: Setting, key: object, make: Callable[[Path], None]) -> Build:
        """Return the cached folder of files for this setting and key, calling `make` to fill it if needed."""
        installation = self._request.installations.get(setting.library)
        return self.builds.get(build_name(installation and installation.version, setting, key), make)

    def start(self, setting: Setting, part: Workload, operands: Sequence[Any]) -> Started:
        """Load, build and prepare a setting, and make its first call."""
        runner = self.load(setting.library, part)
        if isinstance(runner, OperationRunner):
            setting = runner.built_as(setting, setting.cast_from)
        build = self.build(runner, setting, operands)
        with self._peak_memory(setting) if part.is_model else nullcontext() as peak:
            start = time.perf_counter()
            run = self._prepare(runner, setting, self.supplies(operands, build))
            run.activate()
            result = (run.checked_call or run.call)()
            self.memory.synchronize()
            seconds = time.perf_counter() - start
        building = build.seconds
        if isinstance(runner, NetworkRunner):
            building += self.export.seconds if runner.needs_export else 0
            building += seconds if runner.compiles_when_called(setting) else 0
        seconds += build.seconds + self._preload_seconds.get(setting, 0)
        memory_bytes = run.peak_bytes() if run.peak_bytes else peak and peak.bytes
        output = run.output(result)
        self.memory.synchronize()
        return Started(run, operands, output, seconds, building or None, memory_bytes or None)

    def _prepare(self, runner: Runner[Any], setting: Setting, given: TrialInputs) -> Run:
        """Return the call to benchmark for a setting.

        For a generative model whose encoder runs in another library, that is PyTorch's `generate` using it.
        """
        if not (
            isinstance(runner, NetworkRunner) and runner.needs_export and runner.workload.model.generates
        ):
            return runner.prepare(setting, given)
        from precadvisor.runners.saved import folder_code
        from precadvisor.runners.scratch import temporary_folder

        assert isinstance(runner, NetworkRunner)
        with temporary_folder() as folder:
            runner.write_files(setting, given, folder)
            encoder = folder_code(folder).load()
        framework = self.load(EXPORTER, runner.workload)
        assert isinstance(framework, NetworkRunner)
        return framework.prepare_around(encoder, setting, given)

    def supplies(self, operands: Sequence[Any], build: Build) -> TrialInputs:
        """Bundle the operands, allocator, build folder, data location and metric for `Runner.prepare`."""
        question, work = self._request.question, self._request.question.workload
        metric = question.judged_by.name if isinstance(work, Network) and work.model.has_weights else None
        return TrialInputs(operands, self.memory, build.folder, question.data_on, metric)

    def build(self, runner: Runner[Any], setting: Setting, operands: Sequence[Any]) -> Build:
        """Compile or convert what a setting needs, or take it from the cache, and return its folder and time.

        A model is built with the calibration data, and not with `operands`.
        """
        question = self._request.question
        work = question.workload if runner.workload.is_model else runner.workload
        if (key := runner.build_key(setting, (work.to_dict(), self.samples_key))) is None:
            return Build(Path(), 0)

        def make(folder: Path) -> None:
            from precadvisor.workloads.arguments import calibration

            given = calibration(work, question) if isinstance(work, Network) else operands
            runner.build(setting, given, folder)

        built = runner.build_of(setting) if isinstance(runner, NetworkRunner) else setting
        return self.kept(built, key, make)

    def _peak_memory(self, setting: Setting) -> Any:
        """Return a context manager that measures the memory that a setting takes on its device."""
        from precadvisor.trials.peak_memory import PeakMemory, resident_bytes

        if not backend_of(self._request.device).accelerator:
            return PeakMemory(resident_bytes)
        LIBRARIES[setting.library].release()  # What it has pooled would hide the growth.

        def used() -> int:
            self.memory.attach()
            return self.memory.used_bytes()

        return PeakMemory(used)

    def _preload(self, runner: OperationRunner[Any], setting: Setting, memory: Memory) -> None:
        """Load one setting's kernels, and record how long that took."""
        start = time.perf_counter()
        memory.attach()
        runner.preload(setting, memory)
        self._preload_seconds[setting] = time.perf_counter() - start

    def _in_thread(self, work: Callable[[], object]) -> None:
        """Start the work in a background thread, ignoring any error."""

        def quietly() -> None:
            with suppress(Exception):  # The trial meets the same fault, and reports it.
                work()

        self._threads.append(threading.Thread(target=quietly, daemon=True))
        self._threads[-1].start()
