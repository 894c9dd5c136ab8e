"""Advice for devices that are not at hand: from names, records and saved profiles."""

import json
from dataclasses import replace

import pytest

import precadvisor
from precadvisor.api.question import parse_question
from precadvisor.api.recording import describe_device, save_records
from precadvisor.catalog.facts.records import user_folder
from precadvisor.catalog.targets import resolve_name
from tests.advice.cases import candidate, rules_of

SITUATION_A = {"shape": (2048, 2048), "batch": 16}


def test_a_xavier_keeps_its_recorded_rows_and_our_half_fft_is_an_estimate():
    advice = precadvisor.recommend("fft2d", device="Jetson AGX Xavier", **SITUATION_A)
    half = candidate(advice, "cufft fp16")
    assert (advice.library, advice.precision, advice.best.evidence) == ("cuda", "fp16", "estimated")
    assert (advice.baseline.seconds, advice.baseline.evidence) == (0.0283, "recorded")
    assert (half.seconds, half.evidence, half.error_evidence) == (0.0536, "recorded", "estimated")
    assert "11.3 TFLOPS" in rules_of(advice)["fft-no-tensor-cores"].message


def test_a_gpu_with_no_record_is_promised_no_gain_that_others_did_not_see():
    advice = precadvisor.recommend("fft2d", device="RTX 4090", **SITUATION_A)
    half = candidate(advice, "cufft fp16")
    assert (advice.best_by_library["cufft"].precision, half.evidence) == ("fp32", "estimated")
    assert max(half.speedup_range) < 1


def test_cufft_on_a_gtx_1080_stays_with_fp32_and_is_told_why():
    advice = precadvisor.recommend("fft1d", device="GTX 1080", libraries="cufft")
    assert advice.precision == "fp32"
    assert "1/64" in rules_of(advice)["fft-half-speed"].message


def test_on_a_p100_only_cublas_gains_from_fp16():
    advice = precadvisor.recommend("gemm", shape="4096x4096x4096", device="Tesla P100")
    assert (advice.library, advice.variant, round(advice.best.speedup)) == ("cublas", "half-sums", 2)
    assert advice.best_by_library["torch"].precision == "fp32"


def test_a_named_device_starts_no_worker_and_opens_no_store(monkeypatch, store_folder):
    monkeypatch.setattr("subprocess.Popen", None)
    assert precadvisor.recommend("gemm", device="rtx 3060").best.evidence == "estimated"
    assert not list(store_folder.iterdir())


def add_record(name, device, times, **workload):
    user_folder().mkdir(parents=True, exist_ok=True)
    work = parse_question(**workload).workload
    header = {"schema_version": 1, "source": name, **describe_device(resolve_name(device).profile.devices[0])}
    row = {
        "family": work.family,
        "workload": work.to_dict(),
        "times": [["cufft", p, None, t] for p, t in times.items()],
    }
    (user_folder() / f"{name}.jsonl").write_text(f"{json.dumps(header)}\n{json.dumps(row)}\n")


def test_records_of_similar_devices_correct_the_model_and_widen_the_range_where_they_disagree():
    question = {"workload": "fft3d", "shape": (16, 1024, 32), "batch": 64}
    add_record("slow", "RTX 3080", {"fp32": 1e-3, "fp16": 4e-3}, **question)
    one = candidate(precadvisor.recommend(device="RTX 3070", **question), "cufft fp16")
    assert one.speedup == pytest.approx(0.25, rel=0.1)
    assert one.speedup_range[0] < 0.25 < one.speedup_range[1] < 0.5
    add_record("fast", "RTX 3090", {"fp32": 1e-3, "fp16": 0.5e-3}, **question)
    both = candidate(precadvisor.recommend(device="RTX 3070", **question), "cufft fp16")
    assert both.speedup_range == pytest.approx((0.25, 2), rel=0.1)
    assert (both.evidence, "RTX 3090" in both.source) == ("estimated", True)


@pytest.mark.parametrize("content", ["", "{}", '{"schema_version": 99}\n{"family": "fft"}', "\udcff"])
def test_a_damaged_record_file_costs_only_its_own_records(content):
    user_folder().mkdir(parents=True)
    (user_folder() / "bad.jsonl").write_text(content, errors="surrogateescape")
    assert (
        precadvisor.recommend("fft2d", device="Jetson AGX Xavier", **SITUATION_A).baseline.evidence
        == "recorded"
    )


@pytest.mark.usefixtures("keep_when_busy")
def test_a_profile_carries_its_trials_to_another_machine_and_into_the_records(tmp_path, monkeypatch):
    question = {"workload": "fft1d", "shape": 512, "batch": 3, "libraries": "numpy", "precisions": "fp32"}
    measured = precadvisor.recommend(**question)
    profile = precadvisor.probe("cpu")
    (tmp_path / "there.json").write_text(json.dumps(profile.to_dict()))
    monkeypatch.setenv("PRECADVISOR_CACHE_DIR", str(tmp_path / "empty"))

    best = precadvisor.recommend(device=tmp_path / "there.json", **question).best
    assert (best.seconds, best.error) == (measured.best.seconds, measured.best.error)
    assert (best.evidence, best.error_evidence) == ("recorded", "recorded")
    assert (
        precadvisor.recommend(device=tmp_path / "there.json", **question | {"batch": 4}).best.evidence
        == "estimated"
    )

    for _ in range(2):  # Adding them twice keeps one copy.
        assert list(save_records(replace(profile, findings=()), user_folder(), "mine").values()) == [1]
    best = precadvisor.recommend(effort="estimate", **question).best
    assert (best.evidence, best.source, best.seconds) == (
        "recorded",
        "mine",
        pytest.approx(measured.best.seconds, rel=0.01),
    )


def test_compare_warns_where_one_devices_winner_loses_on_another():
    comparison = precadvisor.compare("gemm", shape="4096x4096x4096", devices=["RTX 2080 Ti", "GTX 1660"])
    assert [advice.precision for advice in comparison.advice] == ["fp16", "fp32"]
    assert comparison.to_dict()["common"] == {"library": "cublas", "precision": "fp16", "variant": None}
    assert "on NVIDIA GeForce GTX 1660 it takes" in rules_of(comparison)["wins-here-loses-there"].message


def test_compare_has_no_common_setting_where_the_library_runs_on_only_one():
    comparison = precadvisor.compare("gemm", libraries="cublas", devices=["Tesla T4", "Zen 4"])
    assert (comparison.common, "no-common-setting" in rules_of(comparison)) == (None, True)


@pytest.mark.parametrize(
    ("workload", "shape", "kind"), [("elementwise", 1000, "cpu"), ("gemm", "2048x2048x2048", "gpu")]
)
def test_with_data_on_the_host_the_cpu_competes(workload, shape, kind):
    advice = precadvisor.recommend(workload, shape=shape, device="Jetson AGX Orin", data_on="host")
    assert (advice.device.kind, advice.findings[0].rule) == (kind, "host-copies")
