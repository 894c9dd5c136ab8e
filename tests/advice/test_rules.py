import pytest

from precadvisor.advice.rules import all_rules
from precadvisor.core.trial import Trial
from tests.advice.cases import advise, candidate, rules_of

DEEP = {"shape": "56x56", "batch": 32, "in_channels": 64, "out_channels": 64}


@pytest.mark.parametrize(
    ("rule", "key", "status", "workload", "keywords"),
    [
        ("fft-power-of-two", "cufft fp16", "unsupported", "fft2d", {"shape": "1024x1000"}),
        ("fft-power-of-two", "torch fp16", "unsupported", "fft1d", {"shape": 44100}),
        ("fft-compute-capability", "cufft bf16", "unsupported", "fft2d", {"on": "Tesla T4"}),
        ("fft-compute-capability", "cufft fp16", "unsupported", "fft2d", {"on": "GTX 980"}),
        ("fft-half-size-limit", "cufft bf16", "ok", "fft2d", {"batch": 5000}),
        ("fft-no-complex32", "numpy fp16", "unsupported", "fft2d", {"on": "Zen 4"}),
        ("fft-no-complex32", "cupy bf16", "unsupported", "fft2d", {}),
        ("fft-no-complex-integers", "cufft int8", "unsupported", "fft2d", {}),
        ("fft-cupy-interleaved", "cupy fp16 interleaved", "ok", "fft2d", {}),
        ("four-bit-weights-only", "cublas int4", "unsupported", "gemm", {"precisions": "int4"}),
        ("not-offered", "cufft tf32", "unsupported", "fft2d", {}),
        ("overflow", "cufft fp16", "inaccurate", "fft2d", {"shape": "256x256", "max_abs": 1}),
        ("overflow", "cublas fp16", "inaccurate", "gemm", {"max_abs": 100}),
        ("underflow", "cublas fp16", "inaccurate", "gemm", {"max_abs": 1e-7}),
        ("beyond-fp32", "cublas bf16", "inaccurate", "gemm", {"max_abs": 1e20}),
        ("beyond-fp32", "cublas fp32", "inaccurate", "gemm", {"max_abs": 1e-25}),
        ("tolerance", "cublas tf32", "inaccurate", "gemm", {"tolerance": 1e-5}),
        ("needs-tensor-cores", "cublas tf32", "unsupported", "gemm", {"on": "Tesla T4"}),
        ("needs-tensor-cores", "cublas fp8", "unsupported", "gemm", {"on": "A100"}),
        ("8-bit-requirements", "cublas fp8", "unsupported", "gemm", {"shape": "1024x1000x1024"}),
        ("8-bit-requirements", "cublas int8", "unsupported", "gemm", {"on": "Tesla P100"}),
        ("8-bit-requirements", "torch int8", "unsupported", "gemm", {"shape": "8x1024x1024"}),
        ("tf32", "cudnn tf32 nhwc", "ok", "conv2d", DEEP),
        ("conv-bf16", "cudnn bf16 nhwc", "unsupported", "conv2d", {**DEEP, "on": "Tesla V100"}),
        ("mkl-x86", "mkl fp32", "unsupported", "fft2d", {"on": "Graviton3"}),
        ("emulated-half", "torch bf16", "ok", "gemm", {"on": "Zen 3"}),
        ("emulated-half", "cublas fp16", "ok", "gemm", {"on": "GTX 1080"}),
        ("numpy-float16", "numpy fp16", "ok", "gemm", {"on": "Sapphire Rapids"}),
        ("attention-back-end", "torch fp16 flash", "unsupported", "attention", {"on": "Tesla T4"}),
        ("attention-back-end", "torch fp16 cudnn", "unsupported", "attention", {"shape": "1024x60"}),
        ("memory", "cublas fp32", "ok", "gemm", {"shape": "8192x8192x8192", "batch": 1000}),
        ("memory", "cufft fp32", "unsupported", "fft3d", {"shape": "4096x4096x4096"}),
    ],
)
def test_candidate_rules(rule, key, status, workload, keywords):
    judged = candidate(advise(workload, **keywords), key)
    assert (judged.status, rule in rules_of(judged)) == (status, True)


@pytest.mark.parametrize(
    ("rule", "workload", "fires", "silent"),
    [
        ("fft-no-tensor-cores", "fft2d", {}, {"on": "GTX 1660"}),
        ("fft-float16-promoted", "fft2d", {"libraries": "cupy"}, {}),
        ("fft-large-prime-factor", "fft1d", {"shape": 1009}, {"shape": 44100}),
        ("launch-bound", "fft2d", {"shape": "64x64"}, {"batch": 64}),
        ("memory-bound", "gemm", {"shape": "1x16384x16384"}, {"shape": "8192x8192x8192"}),
        ("alignment", "gemm", {"shape": "4095x4095x4095"}, {"shape": "4095x4096x4096"}),
        ("layout", "conv2d", DEEP, {"kernel": 7}),
        ("few-channels", "conv2d", {"kernel": 7}, DEEP),
        ("few-channels", "conv2d", {**DEEP, "in_channels": 3}, {"on": "GTX 1080"}),
        ("filter-shortcuts", "conv2d", {"kernel": 7}, DEEP),
        ("cold-call", "conv2d", {"kernel": 7}, {"kernel": 7, "on": "Zen 4"}),
        ("host-copies", "gemm", {"data_on": "host"}, {}),
        ("wrong-device", "gemm", {"libraries": ["numpy", "torch"]}, {"libraries": "torch"}),
        ("snippet-language", "attention", {"language": "cpp"}, {}),
    ],
)
def test_answer_rules_speak_only_where_they_apply(rule, workload, fires, silent):
    assert rule in rules_of(advise(workload, **fires))
    assert rule not in rules_of(advise(workload, **silent))


def test_a_rule_does_not_refuse_what_was_seen_to_run():
    advice = advise("fft2d", {"cufft fp32": 2, "cufft fp16": 1}, shape="1000x1000")
    assert (advice.precision, advice.best.seconds) == ("fp16", 1)


def test_an_fp16_pick_without_data_states_its_safe_range_in_the_headline():
    trials = {"cufft fp32": 2, "cufft fp16": 1}
    assert "magnitudes under 0.0156" in advise("fft2d", trials, shape="2048x2048").headline
    assert "magnitudes" not in advise("fft2d", trials, shape="2048x2048", max_abs=0.01).headline


def test_the_scale_for_max_abs_keeps_a_round_trip_in_range():
    half = candidate(advise("fft2d", shape="512x512", max_abs=255), "cufft fp16")
    assert 65504 / 8 < 255 * half.scale * 512**2 < 65504


def test_slow_half_precision_is_explained():
    message = rules_of(advise("fft2d", {"cufft fp32": 838e-6, "cufft fp16": 1816e-6}))[
        "fft-half-speed"
    ].message
    assert "2.2× as long" in message
    assert "fp16 peak is 2×" in message


def test_a_disturbed_trial_is_reported():
    advice = advise("fft2d", {"cufft fp32": Trial(seconds=1, disturbance="the GPU was throttled by heat")})
    assert "throttled by heat" in rules_of(advice)["device-disturbed"].message


def test_every_rule_has_its_own_id_an_explanation_and_a_source():
    rules = all_rules()
    assert len({rule.id for rule in rules}) == len(rules)
    assert all(len(rule.explanation) > 40 and rule.source for rule in rules)
