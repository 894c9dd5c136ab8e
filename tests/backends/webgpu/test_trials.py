"""torch on other makers' GPUs. Its CPU device stands in for theirs, or its meta one to show places."""

import re
from dataclasses import replace

import numpy as np
import pytest

from precadvisor.advice.case import Case
from precadvisor.advice.conclude import conclude
from precadvisor.advice.plan import plan_references, plan_trials
from precadvisor.api.question import parse_question
from precadvisor.backends.arrays import from_numpy
from precadvisor.backends.webgpu.probe import WebGpuProbe
from precadvisor.catalog.described_gpus import with_estimated_peaks
from precadvisor.core.devices import Gpu
from precadvisor.core.trial import Installation
from precadvisor.libraries import LIBRARIES
from precadvisor.trials.bench import Bench
from precadvisor.trials.request import TrialRequest
from tests.advice.cases import rules_of
from tests.libraries.cases import allowed_error
from tests.optional import require_module

NAMES = {"amd-gpu": "AMD Radeon RX 7900 XTX", "intel-gpu": "Intel Arc A770", "apple-gpu": "Apple M2"}
PLACES = {"amd-gpu": "cuda:0", "intel-gpu": "xpu:0", "apple-gpu": "mps"}
QUESTIONS = {
    "gemm": {"shape": "40x48x64"},
    "fft2d": {"shape": "12x20", "batch": 2},
    "conv2d": {"shape": "9x10", "in_channels": 8, "out_channels": 8},
    "attention": {"shape": "16x8", "heads": 2},
    "elementwise": {"shape": 1001},
}


def case_on(kind, workload, torch_device, name=None, **keywords):
    gpu = Gpu(id="gpu:0", kind=kind, name=name or NAMES[kind], torch_device=torch_device, integrated=True)
    question = parse_question(workload, libraries="torch", **QUESTIONS[workload] | keywords)
    return Case(question, with_estimated_peaks(gpu)[0], {"torch": Installation("2.9", None, (kind,))}, {}, ())


def tried(case):
    require_module("torch")
    plans, references = plan_trials(case), plan_references(case)
    request = TrialRequest(case.question, case.device, case.installations, plans, references, 0.3, 1)
    return dict(Bench(request._replace(seconds=20)).run())


@pytest.mark.parametrize("workload", QUESTIONS)
@pytest.mark.parametrize("kind", ["amd-gpu", "apple-gpu"])
def test_each_operation_is_timed_and_checked_against_fp64(kind, workload):
    case = case_on(
        kind, workload, "cpu", precisions=["fp64", "fp32", "fp16"] if workload == "gemm" else ["fp64", "fp32"]
    )
    trials = tried(case)
    assert ("fp64" in {setting.precision for setting in trials}) == (kind == "amd-gpu")
    checked = [(setting, trial) for setting, trial in trials.items() if setting.precision != "fp64"]
    assert checked
    for setting, trial in checked:
        assert trial.seconds, trial
        assert 0 < trial.error < allowed_error(case.workload, setting.precision)


def test_without_webgpu_the_probe_times_torch_and_says_what_is_only_estimated(monkeypatch):
    require_module("torch")
    monkeypatch.setattr("precadvisor.backends.webgpu.products._SIDES", (32, 64))
    gpu = replace(case_on("amd-gpu", "gemm", "cpu", name="AMD Instinct MI210").device, memory_bytes=2**20)
    *_, probed = WebGpuProbe(gpu).measure()
    timed = {(peak.precision, peak.unit): peak for peak in probed.peaks if peak.evidence == "measured"}
    assert {("fp16", "matrix"), ("bf16", "matrix")} <= timed.keys()
    assert all(peak.lower_bound and peak.instruction == "torch.matmul" for peak in timed.values())
    assert probed.peak("fp64") == gpu.peak("fp64")
    assert probed.bandwidth_bytes_per_second != gpu.bandwidth_bytes_per_second


def test_data_on_the_host_is_copied_within_the_time():
    [trial] = tried(case_on("amd-gpu", "gemm", "cpu", precisions="fp32", data_on="host")).values()
    assert 0 < trial.copy_seconds < trial.seconds


@pytest.mark.parametrize(
    ("kind", "fp64_on"), [("amd-gpu", "meta"), ("intel-gpu", "cpu"), ("apple-gpu", "cpu")]
)
def test_only_a_reference_that_the_gpu_cannot_hold_stays_on_the_host(kind, fp64_on):
    require_module("torch")
    case = case_on(kind, "gemm", "meta", sample=np.ones((40, 64)))
    runner = case.runners["torch"]
    places = [runner.view(from_numpy(np.ones(4, type_name))).device.type for type_name in ("f8", "f4", "f2")]
    assert places == [fp64_on, "meta", "meta"]
    # A sample of doubles must not drag a timed call to the host.
    given = runner.given_as(case.timed_as(runner.setting("fp16")))
    assert given == ("fp64" if fp64_on == "meta" else "fp32")


@pytest.mark.parametrize("workload", QUESTIONS)
@pytest.mark.parametrize("kind", NAMES)
def test_snippets_name_the_makers_device_and_nothing_of_nvidias(kind, workload):
    runner = case_on(kind, workload, None).runners["torch"]
    for setting in runner.settings():
        code = "\n".join([str(runner.snippet(setting, "python")), *runner.usage(setting, "python")])
        assert set(re.findall(r'device="(.*?)"', code)) == {PLACES[kind]}
        assert not re.search("tf32|SDPBackend" if kind == "amd-gpu" else "tf32|SDPBackend|cuda|cudnn", code)


def test_the_mi300s_own_fp8_is_advised_in_its_own_type():
    case = case_on("amd-gpu", "gemm", "cuda:0", name="AMD Instinct MI300X")
    runner = LIBRARIES["torch"].runner(case.workload, case.device)
    code = str(runner.snippet(runner.setting("fp8"), "python"))
    assert "float8_e4m3fnuz" in code
    assert "/ 240" in code
    assert not runner.can_try(runner.setting("fp8"))


def test_a_gpu_for_which_torch_has_no_build_is_not_promised_one():
    case = case_on("other-gpu", "gemm", None, name="Mali-G610")
    advice = conclude(replace(case, installations={"torch": None}))
    assert advice.best is None
    assert all("torch-build" in rules_of(candidate) for candidate in advice.candidates)
