import json
import os

import pytest
import typer
from typer.testing import CliRunner

from precadvisor.cli import sweep as command
from precadvisor.core.errors import BadInput
from tests.advice.sweeps.made_up import HALF_WINS, fft_sweep


def run(*arguments):
    app = typer.Typer()
    app.command()(command.sweep)
    return CliRunner().invoke(app, ["--workload", "fft2d", *map(str, arguments)])


@pytest.fixture
def sweeps_run(monkeypatch):
    questions = []

    def run_sweep(question, progress):
        questions.append(question)
        return fft_sweep({128: HALF_WINS}, precisions=question.precisions)

    monkeypatch.setattr(command, "run_sweep", run_sweep)
    return questions


def test_a_real_sweep_of_the_cpu_gives_json_and_a_page(tmp_path):
    page = tmp_path / "sweep.html"
    limits = ("--device", "cpu", "--library", "numpy", "--precision", "fp32", "--timeout", 10)
    outcome = run("--shape", "4x4", *limits, "--json", "--html", page)
    assert outcome.exit_code == 0, outcome.exception
    rungs = json.loads(outcome.stdout)["rungs"]
    assert [rung["size"] for rung in rungs] == [4, 8, 16, 32, 64, 128, 256, 512]
    assert [rung["advice"]["workload"]["shape"][0] for rung in rungs] == [rung["size"] for rung in rungs]
    assert "512×512" in page.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["missing/sweep.html", ".", "new/", "x" * 300])
def test_an_unwritable_page_is_refused_before_measuring(sweeps_run, tmp_path, name):
    outcome = run("--html", f"{tmp_path}/{name}")
    assert isinstance(outcome.exception, BadInput)
    assert "cannot write the page" in str(outcome.exception)
    assert (sweeps_run, list(tmp_path.iterdir())) == ([], [])


def test_a_sweep_that_fails_leaves_the_folder_as_it_was(monkeypatch, tmp_path):
    def fail(question, progress):
        raise BadInput("no such device")

    monkeypatch.setattr(command, "run_sweep", fail)
    (tmp_path / "old.html").write_text("old")
    assert [str(run("--html", tmp_path / name).exception) for name in ("old.html", "new.html")] == [
        "no such device"
    ] * 2
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.html": "old"}


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_does_not_cost_the_results(sweeps_run):
    outcome = run("--html", "/dev/full")
    assert "cuFFT in fp16" in outcome.stdout
    assert isinstance(outcome.exception, BadInput)


def test_a_sample_is_refused_before_it_is_read(sweeps_run):
    assert "fixes it" in str(run("--input", "absent.npy").exception)


def test_no_answer_at_any_size_exits_with_1(sweeps_run):
    outcome = run("--precision", "fp8")
    assert outcome.exit_code == 1
    assert outcome.stdout.startswith("No allowed setting")
