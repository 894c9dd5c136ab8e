"""What a worker can be asked to do. Each task imports only what it needs, as start-up time counts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from precadvisor.backends import BACKENDS, backend_of
from precadvisor.core.results import DISTURBED, Finding
from precadvisor.core.trial import failed_trial

if TYPE_CHECKING:
    from precadvisor.backends.base import Probe
    from precadvisor.core.devices import Device
    from precadvisor.core.setting import Setting
    from precadvisor.core.trial import Installation, Trial
    from precadvisor.trials.request import TrialRequest
    from precadvisor.tuning.request import TuningRequest

_probes: dict[str, Probe] = {}


def detect(kind: str) -> Iterator[Device | Finding]:
    """Yield the devices of one kind, and any findings about them."""
    yield from BACKENDS[kind].detect()


def locate(name: str) -> Iterator[Installation | None]:
    """Yield a library's installation, or None."""
    from precadvisor.libraries import LIBRARIES

    yield LIBRARIES[name].locate()


def import_package(module: str) -> Iterator[None]:
    """Import a package, to show whether it loads."""
    import_module(module)
    yield None


def is_busy(device: Device) -> Iterator[bool]:
    """Yield whether other programs are using the device."""
    yield not backend_of(device).is_idle(device)


def prepare_probe(device: Device) -> Iterator[None]:
    """Compile the microbenchmarks that measure the device's peak rates, for `probe` to run later."""
    _probes[device.id] = backend_of(device).open_probe(device)
    yield None


def probe(device: Device) -> Iterator[Device | Finding]:
    """Measure the device's peak rates, and yield an updated `Device` after each stage.

    A warning follows if the device was busy or throttled meanwhile.
    """
    backend = backend_of(device)
    compiled = _probes.get(device.id) or backend.open_probe(device)
    watch = backend.open_watch(device)
    yield from compiled.measure()
    if disturbance := watch.disturbance():
        message = f"While {device.id} was probed, {disturbance}. Its peaks may be low."
        yield Finding(DISTURBED, "warning", message, "Probe again when the device is idle.")


def run_trials(request: TrialRequest) -> Iterator[tuple[Setting, Trial | None]]:
    """Make the requested trials, and yield each setting with its result."""
    from precadvisor.trials.bench import Bench
    from precadvisor.trials.self_timed import self_timed_bench

    yield from (self_timed_bench(request) or Bench(request)).run()


def export_model(request: TrialRequest) -> Iterator[str | None]:
    """Cache the model's reference outputs and its ONNX export. If that fails, yield the error message."""
    from precadvisor.trials.model_data import ModelData
    from precadvisor.trials.starter import Starter

    starter = Starter(request)
    try:
        _ = ModelData(request, starter).reference, starter.export
    except Exception as error:
        yield failed_trial(error).failure


def build_models(request: TrialRequest) -> Iterator[tuple[Setting, float]]:
    """Compile or convert the model for each planned setting, and yield the setting and the seconds taken.

    Failures are ignored here, as the later benchmark of that setting reports them.
    """
    from precadvisor.runners.network import NetworkRunner
    from precadvisor.trials.model_data import ModelData
    from precadvisor.trials.starter import Starter

    starter = Starter(request)
    for setting, _ in request.plans:
        with suppress(Exception):
            runner = starter.load(setting.library, request.question.workload)
            assert isinstance(runner, NetworkRunner)
            if runner.compiles_when_called(setting):
                part, _ = (data := ModelData(request, starter)).largest_part(setting)
                yield setting, starter.start(setting, part, data.operands(setting, part)).build_seconds or 0
            else:
                yield setting, starter.build(runner, setting, ()).seconds


def tune(request: TuningRequest) -> Iterator[object]:
    """Search for the best precisions for the user's function or model, and yield progress and reports."""
    from precadvisor.trials.tuning import tune

    yield from tune(request)


def call(task: Callable[..., Iterator[object]], *arguments: object) -> Iterator[object]:
    """Yield the results of `task(*arguments)`, for generator functions that this module may not import."""
    yield from task(*arguments)


def write_model(request: TrialRequest, folder: Path) -> Iterator[None]:
    """Save the model in the request's one setting into the folder, in its runtime's own format."""
    from precadvisor.runners.network import NetworkRunner
    from precadvisor.trials.starter import Starter
    from precadvisor.workloads.arguments import make_arguments

    starter, [(setting, _)] = Starter(request), request.plans
    with closing(starter.builds):
        runner = starter.load(setting.library, request.question.workload)
        assert isinstance(runner, NetworkRunner)
        arguments = make_arguments(runner.workload, request.question.sample)
        runner.write(setting, starter.supplies(arguments, starter.build(runner, setting, ())), folder)
    yield None
