"""Advice on language models, for devices that are only named."""

import re
from pathlib import Path

import pytest

import precadvisor
from precadvisor.api.question import parse_question
from precadvisor.api.remote import can_travel
from precadvisor.core.trial import Trial
from tests.advice.cases import advise, candidate, rules_of
from tests.benchmarks.language_speed import median_error, reports
from tests.language_models import TINY, save_config, save_gguf

INPUTS = Path(__file__).parents[3] / "shared" / "inputs"
EIGHT_BILLION = TINY | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def decode(model, device, **question):
    return precadvisor.recommend("llm-decode", model=model, device=device, **question)


@pytest.mark.parametrize(
    ("device", "precision"),
    [
        ("RTX 4060", "int4"),
        ("Jetson Orin Nano 8GB", "int4"),
        ("Apple M2 8GB", "int4"),
        ("RTX 3060", "int8"),
        ("Arc B580", "int8"),
        ("RTX 4090", "bf16"),
        ("RX 7900 XTX", "bf16"),
        ("Tesla P40", "fp16"),
    ],
)
def test_the_pick_is_as_wide_as_fits(device, precision):
    advice = decode("llama-3.1-8b", device)
    assert (advice.library, advice.precision, advice.metric) == ("llama.cpp", precision, "kl")
    assert ("the highest precision that fits" in advice.headline) == precision.startswith("int")


def test_the_longest_context_is_the_last_that_fits():
    advice = decode("llama-3.1-8b", "RTX 4060")
    rate, tokens = re.search(r"about (\d+) tokens a second.* up to ([\d,]+) tokens", advice.headline).groups()
    assert int(rate) == pytest.approx(1 / advice.best.seconds, rel=0.03)
    tokens = int(tokens.replace(",", ""))
    assert decode("llama-3.1-8b", "RTX 4060", shape=tokens).variant == "Q4_K_M"
    longer = decode("llama-3.1-8b", "RTX 4060", shape=tokens + 1000)
    assert (longer.best, f"up to {tokens:,} tokens" in rules_of(longer)["model-memory"].fix) == (None, True)


def test_narrow_types_compete_when_asked_for_or_given_a_tolerance():
    def pick(**question):
        return decode("llama-3.1-8b", "RTX 4090", libraries="llama.cpp", **question).variant

    assert (pick(), pick(tolerance=0.01), pick(tolerance=0.05)) == ("BF16", "Q8_0", "Q4_K_M")
    assert pick(metric="top1", tolerance=0.05) == "Q8_0"
    assert pick(precisions="int4") == "Q4_K_M"  # Q4_0 is a little faster, and far less accurate.
    assert "narrower-weights" in rules_of(decode("llama-3.1-8b", "RTX 4090"))


@pytest.mark.parametrize(
    ("device", "setting", "unpacked"),
    [("L40S", "torch fp8 W8A8+compiled", False), ("A100", "torch fp8 W8A8+weight_only+compiled", True)],
)
def test_a_quantised_checkpoint_runs_as_it_comes(device, setting, unpacked, tmp_path):
    path = save_config(tmp_path, EIGHT_BILLION | {"quantization_config": {"quant_method": "fp8"}})
    advice = decode(path, device)
    assert advice.best == candidate(advice, setting)
    assert ("unpacked as they are read" in rules_of(advice.best)["only-unpacked"].message) == unpacked
    assert "comes-quantised" in rules_of(candidate(advice, "torch bf16"))
    assert candidate(advice, "llama.cpp int8 Q8_0").error > advice.best.error  # It would be made from fp8.
    assert decode(path, "GTX 1080 Ti").variant == "Q8_0"
    compile(advice.snippet, device, "exec")


@pytest.mark.parametrize(
    ("changes", "converts"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, True),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, False),
        ({"quantization_config": {"load_in_4bit": True}}, False),
        ({"quantization": {"bits": 4, "group_size": 32, "mode": "mxfp4"}}, False),
    ],
)
def test_what_llama_cpp_cannot_convert_is_made_from_the_original(changes, converts, tmp_path):
    advice = decode(save_config(tmp_path, EIGHT_BILLION | changes), "Apple M2 8GB")
    assert advice.variant == "Q4_K_M"
    assert ("ORIGINAL_16_BIT_FOLDER" not in advice.snippet) == converts
    assert ("errors add up" in rules_of(advice.best)["requantised"].message) == converts
    assert (advice.best.error > decode("llama-3.1-8b", "Apple M2 8GB").best.error) == converts


def test_an_mlx_checkpoint_is_not_sent_to_vllm(tmp_path):
    path = save_config(tmp_path, EIGHT_BILLION | {"quantization": {"bits": 4, "group_size": 64}})
    advice = decode(path, "RTX 4090")
    assert {c.library for c in advice.candidates if c.status == "ok"} == {"llama.cpp"}
    assert "3.93 GB" in rules_of(advice)["mlx-checkpoint"].message


def test_draft_layers_are_mentioned_and_take_no_memory(tmp_path):
    plain = decode(save_config(tmp_path, EIGHT_BILLION), "RTX 4090")
    drafting = decode(save_config(tmp_path, EIGHT_BILLION | {"mtp_num_hidden_layers": 1}), "RTX 4090")
    assert "436 MB" in rules_of(drafting)["draft-layers"].message
    assert ("draft-layers" in rules_of(plain), drafting.best.memory_bytes) == (False, plain.best.memory_bytes)


def test_a_question_with_its_own_metric_is_not_left_to_a_daemon():
    asked = [parse_question("llm-decode", model="gpt2", metric=metric) for metric in (None, "kl", "top1")]
    assert list(map(can_travel, asked)) == [True, True, False]


def test_bitsandbytes_is_said_to_be_slow(tmp_path):
    given = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    advice = decode(save_config(tmp_path, EIGHT_BILLION | {"quantization_config": given}), "RTX 4060")
    assert rules_of(advice.best)["slow-scheme"].severity == "warning"


def test_an_unsure_size_is_never_a_confident_refusal(tmp_path):
    large = EIGHT_BILLION | {"num_hidden_layers": 80}
    assert "does not fit" in decode(save_config(tmp_path, large), "RTX 4060").headline
    advice = decode(save_config(tmp_path, large | {"lru_width": 64}), "RTX 4060")
    assert (advice.precision, "size is uncertain" in advice.headline) == ("int4", True)
    assert "may not fit" in rules_of(advice)["model-memory"].message
    huge = decode(save_config(tmp_path, large | {"lru_width": 64, "num_hidden_layers": 800}), "RTX 4060")
    assert (huge.best, "size is uncertain" in huge.headline) == (None, True)


def test_a_pick_that_is_poor_for_the_other_phase_is_warned_of():
    def warning(**times):
        trials = {f"torch {name}": Trial(seconds=seconds) for name, seconds in times.items()}
        advice = advise("llm-decode", trials, model="smollm2-135m", on="Zen 4", shape=256, trained_in="fp32")
        return rules_of(advice).get("other-phase")

    assert "prompt of 256 tokens" in warning(fp16=1, bf16=1.6).message
    assert warning(fp16=1.6, bf16=1) is None


def test_a_trial_of_a_gguf_file_corrects_the_estimates_of_its_other_schemes(tmp_path):
    question = {"model": save_gguf(tmp_path / "tiny.gguf"), "on": "Zen 4"}
    advice = advise("llm-decode", {"llama.cpp fp16 F16": 1.0}, **question)
    assert 1 < candidate(advice, "llama.cpp int8 Q8_0").speedup < 2


def test_a_library_that_is_not_installed_wins_where_no_other_can_run_the_model():
    advice = advise("llm-decode", model="llama-3.1-8b", on="GTX 1070", installed=["torch"])
    assert (advice.library, advice.best.installed) == ("llama.cpp", False)


def test_estimates_of_decoding_come_near_reports_that_the_fit_did_not_use():
    left_out = reports("thread", ["decoding"])
    assert len(left_out) >= 20
    assert median_error(left_out) <= 0.15


@pytest.mark.skipif(not INPUTS.is_dir(), reason="needs the shared inputs")
@pytest.mark.parametrize(
    ("name", "device", "precision", "size"),
    [
        ("moe-mxfp4", "RTX 5090", "fp4", "13.7 GB"),
        ("dense-fp8", "L40S", "fp8", "34.3 GB"),
        ("hybrid-mamba-moe", "H100", "bf16", "63.1 GB"),
    ],
)
def test_configs_shaped_like_users_own(name, device, precision, size):
    advice = decode(INPUTS / f"config-{name}.json", device)
    assert (advice.precision, size in rules_of(advice)["model-memory"].message) == (precision, True)
