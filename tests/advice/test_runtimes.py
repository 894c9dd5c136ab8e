"""Which of a model's builds are worth their time, and what is said of the rest."""

import pytest

from precadvisor.advice.plan import plan_trials
from precadvisor.advice.wording import describe
from precadvisor.core.trial import Trial
from tests.advice.cases import advise, candidate, make_case, rules_of
from tests.optional import require_module
from tests.workloads.networks import save_cnn

THOROUGH = {"effort": "thorough", "timeout": 300}


@pytest.fixture
def file(tmp_path):
    save_cnn(tmp_path / "net.onnx")
    return {"model": tmp_path / "net.onnx", "on": "Zen 4"}


def planned(*arguments, **keywords):
    return {str(plan.setting) for plan in plan_trials(make_case(*arguments, **keywords))}


def test_slow_builds_wait_for_a_thorough_effort_or_for_their_name(file):
    assert {"onnxruntime fp32", "openvino bf16"} <= planned("cnn", **file)
    assert "tvm fp32" not in planned("cnn", **file, timeout=300)
    assert "tvm fp32" in planned("cnn", **file, **THOROUGH)
    assert planned("cnn", **file, libraries="tvm") == {"tvm fp32", "tvm fp16"}
    assert not planned("cnn", **file, libraries="tvm", timeout=2)


def test_only_the_leading_precision_is_compiled():
    require_module("transformers")
    eager = {"torch fp32": 9.0, "torch tf32": 4.0, "torch bf16": 1.0}
    for half, leader in [(Trial(1.05), "fp16"), (Trial(1.05, error=0.5), "bf16"), (Trial(2.0), "bf16")]:
        compiled = {
            s for s in planned("transformer", eager | {"torch fp16": half}, **THOROUGH) if "compiled" in s
        }
        assert compiled == {f"torch {leader} (compiled)", f"torch {leader} (cuda_graph+compiled)"}


def test_what_time_left_out_is_named_and_is_tried_with_more(file):
    late = Trial(untried="no time was left", part_reason="time", timeout=30)
    trials = {"onnxruntime fp32": 1e-3, "openvino fp32": late, "openvino bf16": late}
    finding = rules_of(advise("cnn", trials, **file))["more-to-try"]
    assert [name in finding.message for name in ("OpenVINO", "TVM", "ONNX")] == [True, True, False]
    assert "--effort thorough --timeout 300" in finding.fix
    assert "openvino fp32" not in planned("cnn", trials, **file)
    assert "openvino fp32" in planned("cnn", trials, **file, **THOROUGH)


def test_a_build_that_should_lose_is_named_with_the_way_to_try_it():
    require_module("transformers")
    asked = {"trials": {"torch fp32": 1.0}, "model": "bert-base", "on": "Zen 4"}
    finding = rules_of(advise(None, **asked))["runtime-left-out"]
    assert finding.message.endswith("over 2×: TVM.")
    assert "--library tvm --timeout 300" in finding.fix
    assert "tvm fp32" in planned(None, **asked, libraries="tvm", timeout=300)
    assert "runtime-left-out" not in rules_of(advise(None, **asked, installed=["torch"]))


def test_openvino_is_not_credited_with_a_type_that_it_would_not_run():
    advice = advise("cnn", on="Zen 4", libraries="openvino")
    assert [candidate(advice, f"openvino {half}").status for half in ("bf16", "fp16")] == [
        "ok",
        "unsupported",
    ]


def test_a_setting_that_met_the_tolerance_by_luck_is_ruled_out(file):
    trials = {
        "onnxruntime fp32": Trial(3, error=0.0),
        "openvino bf16": Trial(1, error=0.03, likely_error=0.11),
    }
    advice = advise("cnn", trials, libraries="onnxruntime,openvino", tolerance=0.05, **file)
    lucky = candidate(advice, "openvino bf16")
    assert (lucky.status, lucky.error) == ("inaccurate", 0.03)
    assert "about 11.0% of fresh ones" in rules_of(lucky)["too-few-rows"].message
    assert advise("cnn", trials, tolerance=0.12, **file).precision == "bf16"


def test_the_short_answer_names_the_layer_that_overflows_even_if_fp16_is_slower(file):
    trials = {"onnxruntime fp32": 1e-3, "onnxruntime fp16": Trial(2e-3, finite=False, overflow_layer="pow")}
    assert "first layer to overflow is pow" in str(describe(advise("cnn", trials, **file)).reasons[0])
