"""Which training steps are tried and chosen, from made-up trials."""

from precadvisor.advice.plan import plan_trials
from precadvisor.advice.wording import describe
from precadvisor.core.trial import Trial
from tests.advice.cases import advise, candidate, make_case, rules_of
from tests.optional import require_module

ASKED = {"training": True, "on": "H100", "model": "gpt2"}
THOROUGH = {"effort": "thorough", "timeout": 300}
EAGER = {"torch fp32": 0.031, "torch tf32 fused": 0.027, "torch bf16 autocast+fused": 0.031}
GRAPHS = {"torch bf16 autocast+fused+cuda_graph": 0.0125, "torch fp16 autocast+fused+cuda_graph": 0.012}


def planned(trials=None, **more):
    require_module("transformers")
    return [str(plan.setting) for plan in plan_trials(make_case("transformer", trials, **ASKED | more))]


def test_the_likeliest_winner_and_the_baseline_are_tried_first():
    plans = planned()
    assert plans[:3] == [
        "torch bf16 (autocast+fused+cuda_graph)",
        "torch bf16 (autocast+fused)",
        "torch fp32",
    ]
    assert len(plans) == 9
    assert "torch bf16 (autocast)" in planned({"torch bf16 autocast+fused": Trial(failure="no kernel")})


def test_a_step_that_the_host_holds_back_is_compiled_in_bf16_too():
    def compiled(trials):
        return {plan.split()[1] for plan in planned(trials, **THOROUGH) if "compiled" in plan}

    assert compiled(EAGER) == {"tf32", "bf16"}
    assert compiled(EAGER | GRAPHS) == {"bf16"}


def test_the_answer_says_that_the_host_binds_and_what_is_left_to_try():
    require_module("transformers")
    advice = advise("transformer", EAGER | GRAPHS, **ASKED)
    assert (advice.precision, advice.variant) == ("bf16", "autocast+fused+cuda_graph")
    reasons = " ".join(map(str, describe(advice).reasons))
    assert "bound by the host: in bf16 it takes 31.0 ms, and 12.5 ms as a CUDA graph" in reasons
    assert "Not tried, to save time: compiled PyTorch" in reasons
    busy = advise("transformer", GRAPHS | {"torch bf16 autocast+fused": 0.013}, **ASKED)
    assert "step-bound-by-host" not in rules_of(busy)


def test_fp8_is_tried_with_the_compiled_steps_and_is_not_picked_unasked():
    require_module("torchao")
    narrow = "autocast+fused+cuda_graph+torchao"
    assert f"torch fp8 ({narrow})" in planned(EAGER | GRAPHS, **THOROUGH)
    advice = advise("transformer", EAGER | GRAPHS | {f"torch fp8 {narrow}": 0.005}, **ASKED)
    assert advice.precision == "bf16"


def test_rows_with_long_variants_can_be_told_apart():
    eager = "torch bf16 autocast+channels_last+fused"
    trials = {eager: 0.03, f"{eager}+cuda_graph": 0.018, "torch tf32": 0.04}
    rows = describe(advise("cnn", trials, training=True, batch=64, installed=["torch"])).rows
    assert {"...+cuda_graph", "...+compiled"} <= {cell for row in rows for cell in row.cells}


def test_apply_gives_a_measured_setting_that_a_plain_loop_can_run():
    require_module("transformers")
    from torch.nn import Linear

    advice = advise("transformer", EAGER | GRAPHS | {"torch fp16 autocast+fused": 0.02}, **ASKED)
    assert str(advice.apply(Linear(2, 2))._setting) == "torch tf32 (fused)"


def test_lost_gradients_rule_out_a_step():
    trials = {
        "torch fp16 autocast": Trial(1, error=1e-3, gradient_error=1.0),
        "torch bf16 autocast": Trial(2, error=5e-3, gradient_error=0.04),
    }
    advice = advise("transformer", trials, training=True)
    assert candidate(advice, "torch fp16 autocast").status == "inaccurate"
    assert advice.precision == "bf16"
