"""Which device a name, or "auto", means on machines with GPUs of several makers."""

from contextlib import closing

import pytest

from precadvisor.backends import webgpu
from precadvisor.backends.cuda.faults import NO_DRIVER
from precadvisor.core.devices import Cpu, Gpu
from precadvisor.core.errors import BadInput
from precadvisor.core.trial import Installation
from precadvisor.trials import detection
from precadvisor.trials.machine import Machine

GEFORCE = Gpu(id="cuda:0", name="GeForce", compute_capability="8.9")
RADEON = Gpu(id="gpu:0", kind="amd-gpu", name="Radeon", torch_device="cuda:0")
ARC = Gpu(id="gpu:0", kind="intel-gpu", name="Arc", torch_device="xpu:0")
IRIS = Gpu(id="gpu:0", kind="intel-gpu", name="Iris")
MAC = Gpu(id="gpu:0", kind="apple-gpu", name="M2")


@pytest.fixture
def select(monkeypatch):
    """No worker may start: what is not given here must not be looked for."""

    def select(name, *gpus, torch_for=(), libraries=("numpy", "cublas", "torch")):
        others = [gpu for gpu in gpus if gpu != GEFORCE]
        machine.detected = {"cpu": [Cpu(name="CPU")], "gpu": [gpu for gpu in gpus if gpu == GEFORCE]}
        machine.detected |= {"other-gpu": others} if others else {}
        if GEFORCE not in gpus:
            machine.note(NO_DRIVER)
        monkeypatch.setattr(webgpu, "may_have_other_gpus", lambda: bool(others))
        if others:
            installed = {"torch": Installation("2.9", None, ("cpu", *torch_for))}
            monkeypatch.setattr(
                detection, "find_libraries", lambda _, names, kind: {n: installed.get(n) for n in names}
            )
        device = detection.select_device(machine, name, libraries)
        return device.id, device.name, *(finding.rule for finding in machine.findings)

    with closing(Machine(60)) as machine:
        monkeypatch.setattr(machine.workers, "start", lambda *arguments: pytest.fail(f"started {arguments}"))
        yield select


@pytest.mark.parametrize(
    ("gpus", "torch_for", "chosen"),
    [
        ([], [], ("cpu", "CPU", "no-gpu-driver")),
        ([GEFORCE], [], ("cuda:0", "GeForce")),
        ([RADEON], ["amd-gpu"], ("gpu:0", "Radeon")),
        ([IRIS], [], ("cpu", "CPU", "gpu-passed-over")),
        ([IRIS], ["intel-gpu"], ("cpu", "CPU", "gpu-passed-over")),
        ([IRIS, ARC], ["intel-gpu"], ("gpu:1", "Arc")),
        ([GEFORCE, IRIS], [], ("cuda:0", "GeForce")),
        ([GEFORCE, IRIS], ["gpu"], ("cuda:0", "GeForce")),
        ([GEFORCE, RADEON], ["amd-gpu"], ("gpu:1", "Radeon")),
    ],
)
def test_auto_prefers_a_gpu_that_an_installed_library_can_use(select, gpus, torch_for, chosen):
    assert select("auto", *gpus, torch_for=torch_for) == chosen


def test_auto_heeds_the_libraries_that_may_do_the_work(select):
    assert select("auto", RADEON, torch_for=["amd-gpu"], libraries=["numpy"])[0] == "cpu"


@pytest.mark.parametrize(
    ("name", "gpus", "chosen"),
    [
        ("gpu", [GEFORCE, ARC], ("cuda:0", "GeForce")),
        ("gpu:0", [GEFORCE, ARC], ("cuda:0", "GeForce")),
        ("GPU:1", [GEFORCE, ARC], ("gpu:1", "Arc")),
        ("xpu", [GEFORCE, IRIS, ARC], ("gpu:2", "Arc")),
        ("gpu", [RADEON], ("gpu:0", "Radeon")),
        ("cuda:0", [RADEON], ("gpu:0", "Radeon")),
        ("cuda:0", [GEFORCE, RADEON], ("cuda:0", "GeForce")),
        ("mps", [MAC], ("gpu:0", "M2")),
        ("xpu:0", [IRIS], ("gpu:0", "Iris")),
    ],
)
def test_a_gpu_answers_to_its_number_and_to_torchs_name(select, name, gpus, chosen):
    assert select(name, *gpus) == chosen


@pytest.mark.parametrize("name", ["mps", "xpu:1", "gpu:2", "cuda:1", "gpu:x"])
def test_a_device_that_is_not_here_is_refused_with_those_that_are(select, name):
    with pytest.raises(BadInput, match=r"choose from auto, cpu, cuda:0 \(GeForce\), gpu:1 \(Arc\)\.$"):
        select(name, GEFORCE, ARC)
