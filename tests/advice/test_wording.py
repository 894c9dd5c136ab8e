"""The short answer: it fits one screen, keeps the rows that matter, and its few lines of code run."""

import importlib
import json
from dataclasses import replace

import numpy as np
import pytest

import precadvisor
from precadvisor.advice.conclude import conclude
from precadvisor.advice.reasons import main_reasons
from precadvisor.advice.usage import usage
from precadvisor.advice.wording import describe
from precadvisor.api.recording import save_records
from precadvisor.api.requirements import parse_requirements
from precadvisor.backends.cpu.state import cpu_disturbance
from precadvisor.backends.cuda.faults import NO_DRIVER, no_driver
from precadvisor.catalog.targets import resolve_target
from precadvisor.cli.recommend import render_advice
from precadvisor.core.results import DISTURBED, Finding
from precadvisor.core.trial import Trial
from precadvisor.libraries import libraries_for
from precadvisor.workloads import WORKLOADS
from tests.advice.cases import advise, make_case
from tests.cli.running import run
from tests.formats.test_formats import __file__ as formats
from tests.optional import require_module
from tests.references import reference, relative_error

DEVICES = [
    *("H100", "RTX 4090", "RTX 2080 Ti", "GTX 1650", "GTX 1050", "Tesla K80", "Jetson AGX Xavier"),
    *("Raspberry Pi 5", "Apple M2", "Sapphire Rapids"),
]
MEASURED = {"cufft fp32": Trial(seconds=1e-3, error=2e-7), "cufft fp16": Trial(seconds=5e-4, error=2e-3)}


@pytest.fixture(autouse=True)
def _screen(monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")


@pytest.mark.parametrize("workload", WORKLOADS)
def test_the_default_answer_fits_one_screen_and_shows_the_pick_and_the_baseline(workload):
    for device in DEVICES:
        for limits in ({}, {"tolerance": 0.1, "language": "cpp", "batch": 64}, {"precisions": "fp16"}):
            advice = precadvisor.recommend(workload, device=device, **limits)
            lines, short = render_advice(advice).splitlines(), describe(advice)
            assert len(lines) <= 24
            assert max(map(len, lines)) <= 100
            assert len(short.reasons) <= 3
            assert sum(row.picked for row in short.rows) == bool(advice.best)
            assert not (advice.baseline and advice.baseline.seconds) or 1 in [
                row.speedup for row in short.rows
            ]
            if advice.usage and "language" not in limits and advice.library != "llama.cpp":
                compile(advice.usage, device, "exec")


def test_the_headline_gives_the_gain_and_the_safe_range():
    short = describe(advise("fft2d", MEASURED, shape="64x64"))
    assert short.headline == "Use cuFFT in fp16 for fft2d 64×64 on NVIDIA H200."
    assert short.summary.startswith("It is 2.0× as fast as cuFFT in fp32 if you store your data in fp16")
    assert "safe for input magnitudes under 16" in short.summary
    assert short.summary.endswith("On fp32 arrays there is no gain, so keep to the plain call.")


def test_a_faster_row_says_why_it_lost():
    def remark(trial):
        rows = describe(advise("fft2d", MEASURED | {"cufft fp16": trial}, libraries="cufft")).rows
        return next(row.cells[-1] for row in rows if "fp16" in row.cells)

    assert remark(Trial(seconds=5e-4, finite=False)) == "overflows"
    assert remark(Trial(seconds=5e-4, error=0.5)) == "inaccurate"
    assert remark(Trial(seconds=9.5e-4, error=1e-3)) == "near tie"


def test_explain_gives_every_timed_row():
    advice = advise("gemm")
    assert len(describe(advice, explain=True).rows) == sum(bool(c.seconds) for c in advice.candidates) > 10


def test_the_code_is_in_a_framework_that_the_user_has():
    def code(*installed):
        return advise("fft2d", {"cufft fp32": 1e-3}, installed=["cufft", *installed]).usage

    assert "torch.fft.fftn" in code("torch", "cupy")
    assert "cupy.fft.fftn" in code("cupy")
    assert code() == 'fft = precadvisor.recommend("fft2d", shape=(1024, 1024)).function()'


@pytest.mark.parametrize(
    ("workload", "shape", "names"),
    [
        ("fft2d", "8x8", ["x", "spectrum"]),
        ("gemm", "8x8x8", "abc"),
        ("elementwise", 64, "abc"),
        ("conv2d", "8x8", "xwy"),
        ("attention", "8x8", "qkvy"),
    ],
)
def test_the_few_lines_compute_the_workload(workload, shape, names):
    case, random = make_case(workload, shape=shape, on="Zen 4"), np.random.default_rng(0)
    operands = [random.standard_normal(shape) for shape in case.workload.operand_shapes]
    wanted = reference(case.workload, *operands)
    if workload == "fft2d":
        operands, wanted = (np.ascontiguousarray(x).view(complex)[..., 0] for x in (operands[0], wanted))
        operands = [operands]
    for library in libraries_for(case.workload, "cpu"):
        if not case.runners[library.name].usage(setting := case.runners[library.name].default(), "python"):
            continue
        module = {"opencv": "cv2", "mkl": "mkl_fft"}.get(library.name, library.name)
        require_module(module)
        scope = {module: importlib.import_module(module)}
        convert = scope["torch"].from_numpy if module == "torch" else np.squeeze
        scope |= dict(zip(names, map(convert, operands), strict=False))
        exec(usage(case, setting), scope)
        assert relative_error(np.asarray(scope[names[-1]]).reshape(wanted.shape), wanted) < 1e-5


def test_a_missing_driver_is_told_only_where_a_gpu_is_wanted_or_present(tmp_path):
    def told(finding, **limits):
        return "NVIDIA" in render_advice(conclude(make_case("gemm", on="Zen 4", **limits), [finding]))

    assert no_driver(tmp_path) == NO_DRIVER
    assert (told(NO_DRIVER), told(NO_DRIVER, libraries="numpy,cublas")) == (False, True)
    (tmp_path / "card").mkdir()
    (tmp_path / "card" / "vendor").write_text("0x10de\n")
    (tmp_path / "card" / "class").write_text("0x030200\n")
    assert told(no_driver(tmp_path))


def test_a_disturbed_trial_is_in_the_headline():
    assert cpu_disturbance(foreign_load=0.6, processors=2, threads=2)
    advice = advise("fft2d", {"cufft fp32": Trial(seconds=1, disturbance="it was busy")})
    assert advice.headline.endswith("Timings may be unreliable: the device was busy.")


def test_a_misread_sample_is_the_first_reason():
    trials = {"cufft fp32": Trial(seconds=1, disturbance="it was busy")}
    advice = advise("fft2d", trials, sample=np.ones((108, 192, 3)))
    first, *others = main_reasons(advice, advice.candidates)
    assert "108×192×3 sample" in first.text
    assert any("it was busy" in reason.text for reason in others)


def test_a_profiles_disturbance_is_not_lost(tmp_path):
    path = tmp_path / "profile.json"
    profile = resolve_target(formats.replace("test_formats.py", "profile-1.json")).profile
    doubts = tuple(
        Finding(DISTURBED, "warning", f"While {d.id} was probed, it was busy.") for d in profile.devices
    )
    path.write_text(json.dumps(replace(profile, findings=doubts).to_dict()))
    assert "the device was busy" in precadvisor.recommend("gemm", device=path).headline
    with pytest.raises(precadvisor.BadInput, match=r"nothing was added\. While"):
        save_records(resolve_target(str(path)).profile, tmp_path, "a test")


def test_require_and_expect():
    parse_requirements("measured", "half").check(advise("fft2d", MEASURED))
    with pytest.raises(precadvisor.NoAnswer, match="the pick's error is estimated"):
        parse_requirements("measured", None).check(advise("fft2d", {"cufft fp32": 1}))
    with pytest.raises(precadvisor.NoAnswer, match="the pick's time is estimated"):
        precadvisor.recommend("gemm", device="GTX 1080", require="measured")
    with pytest.raises(precadvisor.NoAnswer, match="bf16 was expected, but the pick is fp32"):
        precadvisor.recommend("gemm", device="GTX 1080", expect="bf16")
    with pytest.raises(precadvisor.BadInput, match="unknown requirement 'fast'"):
        precadvisor.recommend("gemm", require="fast")


def test_code_prints_only_a_program_and_a_missed_expectation_exits_with_1():
    question = (
        "recommend",
        "--workload",
        "gemm",
        "--shape",
        "8x8x8",
        "--device",
        "Zen 4",
        "--library",
        "numpy",
    )
    status, out, err = run(*question, "--code", "--expect", "fp16")
    assert out == precadvisor.recommend("gemm", shape="8x8x8", device="Zen 4", libraries="numpy").snippet
    assert (status, "fp16 was expected" in err) == (1, True)
