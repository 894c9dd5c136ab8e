import numpy as np
import pytest

import precadvisor
from precadvisor.core.setting import Setting
from precadvisor.trials.masks import token_masks
from precadvisor.trials.metrics import Compared, error_of, judge
from precadvisor.workloads.metric import parse_metric
from tests.optional import require_module
from tests.workloads.networks import finding, run_snippet, save_cnn

REFERENCE, OUTPUT = np.array([[3.0, 4.0], [1.0, 0.0]]), np.array([[3.0, 4.0], [0.0, 1.0]])


def likely_error(metric, samples):
    return judge(metric, samples).likely_error


def error(metric, *samples):
    return error_of(parse_metric(metric), samples)


@pytest.mark.parametrize(
    ("metric", "value"),
    [
        ("l2", (2 / 26) ** 0.5),
        ("MAX_ABS", 1),
        ("cosine", 1),
        ("top-1", 0.5),
        ("kl", (np.e - 1) / (np.e + 1) / 2),
        (lambda reference, output: abs(reference - output).sum(), 2),
    ],
)
def test_each_metric(metric, value):
    assert error(metric, Compared([REFERENCE], [OUTPUT])) == pytest.approx(value)
    assert error(metric, Compared([REFERENCE], [REFERENCE])) == pytest.approx(0, abs=1e-12)


def test_a_share_is_of_all_the_samples_rows_and_a_distance_is_the_worst_samples():
    samples = Compared([REFERENCE], [OUTPUT]), Compared([np.ones((6, 2))], [np.ones((6, 2))])
    assert (error("top1", *samples), error("cosine", *samples)) == (1 / 8, 1)


def test_few_rows_seldom_meet_top1_by_luck():
    random, top1 = np.random.default_rng(0), parse_metric("top1")

    def noisy(rows, noise):
        logits = random.normal(size=(rows, 100))
        return Compared([logits], [logits + random.normal(0, noise, logits.shape)])

    truth, few = error("top1", noisy(20_000, 0.08)), [noisy(32, 0.08) for _ in range(300)]
    counted, likely = (np.array([f(top1, [each]) for each in few]) for f in (error_of, likely_error))
    assert truth > 0.1
    assert likely.mean() == pytest.approx(truth, rel=0.1)
    assert (likely <= 0.05).sum() < (counted <= 0.05).sum() / 3
    assert likely_error(top1, [noisy(32, 1e-6)]) == 0
    assert likely_error(top1, [noisy(501, 0.08)]) is None
    assert likely_error(parse_metric("l2"), few) is None


@pytest.mark.parametrize("logits", [[[1.0, -np.inf, 2.0]], [[1.0], [2.0]], [[1.0, 1.0]], 3.0])
def test_the_same_logits_are_not_likely_to_change(logits):
    assert likely_error(parse_metric("top1"), [Compared([np.array(logits)], [np.array(logits)])]) == 0


def test_padding_does_not_count():
    reference, mask = np.ones((1, 3, 2)), np.array([[True, True, False]])
    output = np.where(mask[..., None], reference, np.nan)
    assert not Compared([reference], [output]).finite
    padded = Compared([reference], [output], [mask])
    assert (padded.finite, error("l2", padded)) == (True, 0)


@pytest.mark.parametrize(
    ("arguments", "real"),
    [
        ({"attention_mask": [[1, 1, 0]]}, [[True, True, False]]),
        ({"attention_mask": [[0, 0, -1e9]]}, [[True, True, False]]),
        ({"src_key_padding_mask": [[False, False, True]]}, [[True, True, False]]),
        ({"key_padding_mask": [[0, 0, -np.inf]]}, [[True, True, False]]),
        ({"attention_mask": [[1, 1, 0]], "decoder_attention_mask": [[1, 0, 0]]}, [[True, False, False]]),
        ({"attention_mask": [[1, 1, 0]], "decoder_input_ids": [[5, 6, 7]]}, None),
        ({"attention_mask": [[0, 0, 0]]}, None),
        ({"mask": [[1, 1, 0]], "src_mask": [[1, 1, 0]]}, None),
    ],
)
def test_padding_is_known_by_name_and_polarity(arguments, real):
    masks = token_masks((name, np.array(values)) for name, values in arguments.items())
    assert [mask.tolist() for mask in masks] == ([real] if real else [])


@pytest.mark.parametrize(
    ("reference", "output", "value"),
    [
        ([3 + 4j], [3 + 3j], 0.2),
        ([1, 2, 3, 4], [1, 2, 3, 5], 0.25),
        ([2e200], [1e200], 0.5),
        ([0.0], [0.0], 0),
        ([0.0], [1e-9], 1),
    ],
)
def test_complex_whole_huge_and_zero_references(reference, output, value):
    assert error("l2", Compared([np.array(reference)], [np.array(output)])) == pytest.approx(value)


def test_logits_that_are_masked_on_purpose_are_compared():
    logits = np.array([[1.0, -np.inf, 2.0]])
    same = Compared([logits], [logits])
    assert same.finite
    assert [error(name, same) for name in ("l2", "kl", "top1", "max-abs")] == [0] * 4


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"metric": "bleu"}, "unknown metric 'bleu'"),
        ({"metric": "top1"}, "needs a model with its weights"),
        ({"samples": np.ones((2, 3, 8, 8))}, "samples must be a list"),
        ({"samples": [np.ones((1, 3, 8, 8))], "sample": np.ones((1, 3, 8, 8))}, "not both"),
    ],
)
def test_refusals(keywords, cause):
    with pytest.raises(precadvisor.BadInput, match=cause):
        precadvisor.recommend("cnn", device="Zen 4", **keywords)


def test_int8_competes_under_a_metric_and_is_judged_on_samples_that_did_not_calibrate_it(tmp_path):
    require_module("onnxruntime")
    save_cnn(tmp_path / "m.onnx")
    quiet = np.random.default_rng(0).random((2, 3, 8, 8), np.float32)

    def int8(*samples):
        limits = {"libraries": "onnxruntime", "precisions": "int8", "device": "cpu", "timeout": 120}
        advice = precadvisor.recommend(
            "cnn", model=tmp_path / "m.onnx", samples=list(samples), metric="max-abs", tolerance=20, **limits
        )
        assert advice.metric == "max-abs"
        return advice.candidates[0]

    alone, with_louder = int8(quiet), int8(quiet, 10 * quiet[:1])
    assert (alone.status, with_louder.status, with_louder.error_evidence) == ("ok", "inaccurate", "measured")
    assert with_louder.error > 1000
    single = int8(quiet[:1])
    assert (single.error, single.status) == (None, "inaccurate")
    assert "not measured" in finding(single, "int8-calibration")
    assert "not measured" not in finding(alone, "int8-calibration")


@pytest.mark.parametrize("options", [(), ("autocast",)])
def test_a_method_such_as_generate_runs_in_the_setting(options):
    require_module("torch")
    import torch

    from precadvisor.libraries.torch.apply import convert

    class Generator(torch.nn.Linear):
        def generate(self, features):
            hidden = self(features)
            return hidden, str(hidden.dtype)

    applied = convert(Generator(4, 4), Setting("torch", "bf16", options), None, False)
    values, ran_in = applied.generate(features=torch.ones(1, 4))
    assert (values.dtype, ran_in) == (torch.float32, "torch.bfloat16")


def test_the_torch_snippet_takes_keyword_arguments():
    require_module("torch")
    import torch

    prepare = run_snippet(precadvisor.recommend("transformer", device="Zen 4", libraries="torch"))["prepare"]
    assert prepare(torch.nn.Linear(4, 2), input=torch.ones(1, 4))(input=torch.ones(3, 4)).shape == (3, 2)
