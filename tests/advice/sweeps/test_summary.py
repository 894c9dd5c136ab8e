import json
import re
from collections import Counter
from dataclasses import replace

import pytest

import precadvisor
from precadvisor.advice.sweeps.wording import speed_legend
from precadvisor.cli.sweep import render_sweep
from tests.advice.sweeps.made_up import GPU, HALF_LOSES, HALF_WINS, fft_sweep


def answers(sweep):
    return [(stretch.first, stretch.last, stretch.library, stretch.precision) for stretch in sweep.stretches]


def point(sweep, precision):
    return next(point for point in sweep.rungs[0].points if point.precision == precision)


def test_a_flip_is_found_and_named():
    sweep = fft_sweep({128: HALF_WINS, 256: HALF_WINS, 512: HALF_LOSES}, batch=16)
    assert answers(sweep) == [(0, 1, "cufft", "fp16"), (2, 2, "cufft", "fp32")]
    assert sweep.headline == "For fft2d, batch 16, on Made-up GPU, the answer flips at 512×512."
    assert sweep.stretches[0].safe_max_abs == 65504 / 256**2
    assert sweep.complete


@pytest.mark.parametrize(
    ("rival", "near_tie", "words"),
    [(97, "cuFFT in fp32", "cuFFT in fp32 stays within 10% of it."), (50, None, "flips at 256×256.")],
)
def test_a_change_of_library_is_a_flip_only_if_it_gains(rival, near_tie, words):
    times = {128: {"cufft fp32": 100, "torch fp32": 103}, 256: {"cufft fp32": 100, "torch fp32": rival}}
    sweep = fft_sweep(times)
    assert sweep.rungs[1].advice.library == "torch"
    assert [(s.library, s.flip, s.near_tie) for s in sweep.stretches] == [
        ("cufft", False, None),
        ("torch", not near_tie, near_tie),
    ]
    assert sweep.headline.endswith(words)
    assert ("(the answer flips)" in render_sweep(sweep)) == (not near_tie)


def test_small_gains_that_add_up_are_a_flip():
    rivals = {128: 103, 256: 97, 512: 60}
    sweep = fft_sweep({size: {"cufft fp32": 100, "torch fp32": time} for size, time in rivals.items()})
    assert answers(sweep) == [(0, 0, "cufft", "fp32"), (1, 2, "torch", "fp32")]
    assert sweep.headline.endswith("flips at 256×256.")


def test_trials_on_both_sides_of_an_estimated_flip_are_not_denied():
    sweep = fft_sweep({128: HALF_WINS, 256: {}, 512: HALF_LOSES})
    assert "estimates suggest that the answer flips at" in sweep.headline


@pytest.mark.parametrize(
    ("workload", "device"),
    [
        *(("fft2d", device) for device in ("H100", "T4", "Jetson AGX Xavier")),
        *((workload, "H100") for workload in ("fft1d", "fft3d", "gemm", "conv2d", "attention")),
        ("elementwise", "RTX 4090"),
        ("cnn", "GTX 1050"),
    ],
)
def test_the_summary_follows_from_the_rows(workload, device):
    sweep = precadvisor.sweep(workload, device=device)
    spans = [sweep.rungs[stretch.first : stretch.last + 1] for stretch in sweep.stretches]
    assert [rung.label for span in spans for rung in span] == [rung.label for rung in sweep.rungs]
    for stretch, span in zip(sweep.stretches, spans, strict=True):
        picks = [point for rung in span for point in rung.points if point.picked]
        named = stretch.library, stretch.precision, stretch.variant
        assert [(pick.library, pick.precision, pick.variant) for pick in picks] == [named] * len(span)
        assert stretch.evidence == Counter(pick.evidence for pick in picks)
        if "flips" in sweep.headline:
            assert (
                bool(re.search(rf" {span[0].label}\b", sweep.headline.partition("flips")[2])) == stretch.flip
            )


def test_a_size_without_trials_is_an_estimate_and_says_so():
    sweep = fft_sweep({128: HALF_WINS, 256: {}})
    assert [rung.out_of_time for rung in sweep.rungs] == [False, True]
    assert {point.evidence for point in sweep.rungs[1].points} == {"estimated"}
    assert sweep.stretches[-1].evidence["estimated"] == 1
    assert "estimate" in sweep.headline.lower()
    assert "256×256" in sweep.findings[0].message
    assert not sweep.complete


def test_a_flip_that_rests_on_an_estimate_is_told_apart():
    sweep = fft_sweep({128: {}, 256: {"cufft fp32": 9, "cufft bf16": 1}, 512: HALF_LOSES}, batch=256)
    assert sweep.headline.endswith("flips at 512×512. Estimates suggest that it also flips at 256×256.")


def test_a_speed_against_an_estimated_baseline_is_an_estimate():
    sweep = fft_sweep({128: {"cufft fp16": 1}})
    assert (point(sweep, "fp16").evidence, point(sweep, "fp16").speedup_evidence) == ("measured", "estimated")
    [row] = [line for line in render_sweep(sweep).splitlines() if "▸ fp16" in line]
    assert re.search(r"~\d", row)


def test_an_inaccurate_precision_is_shown_but_not_picked():
    sweep = fft_sweep({128: HALF_WINS}, tolerance=1e-5)
    assert (point(sweep, "fp16").status, point(sweep, "fp16").picked) == ("inaccurate", False)
    assert "measured, inaccurate" in render_sweep(sweep)


def test_the_roofline_has_only_the_units_that_the_workload_uses():
    sweep = fft_sweep({128: HALF_WINS})
    ceilings = {ceiling.precision: ceiling.ops_per_second for ceiling in sweep.roofline.ceilings}
    assert ceilings == {"fp32": 6e13, "fp16": 12e13}
    operations = 5 * 128**2 * 14
    assert point(sweep, "fp32").ops_per_second == pytest.approx(operations / 52e-6)
    assert point(sweep, "fp16").ops_per_byte == pytest.approx(2 * point(sweep, "fp32").ops_per_byte)
    assert fft_sweep({128: HALF_WINS}, replace(GPU, peaks=())).roofline is None


def test_the_dictionary_is_plain_json():
    plain = fft_sweep({128: HALF_WINS, 256: {}}).to_dict()
    assert json.loads(json.dumps(plain, allow_nan=False)) == plain
    assert plain["schema_version"] == 1


def test_bars_are_in_proportion_and_fit_the_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = render_sweep(
        fft_sweep({128: {"cufft fp32": 60, "cufft fp16": 20}}, precisions="fp32,fp16")
    ).splitlines()
    single, half = (line.count("█") for line in lines if " µs " in line and "measured" in line)
    assert half == pytest.approx(3 * single, abs=2)
    assert single > 5
    assert max(map(len, lines)) <= 80


def test_a_pick_over_the_default_tolerance_is_not_said_to_meet_it():
    sweep = precadvisor.sweep("llm-decode", model="llama-3.1-8b", device="RTX 4060")
    assert sweep.rungs[0].advice.best.error > sweep.tolerance
    assert speed_legend(sweep).endswith("The default tolerance of 0.01 is waived for int4.")
    assert speed_legend(fft_sweep({128: HALF_WINS})).endswith("The tolerance is 0.01.")
