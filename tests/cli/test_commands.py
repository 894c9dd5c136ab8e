import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest

from precadvisor.api.recording import save_records
from precadvisor.cli.question import question_from
from tests.cli.running import run
from tests.generated_docs import commands

SMALL = ("recommend", "--workload", "fft2d", "--shape", "32×32", "--batch", "4", "--library", "numpy")


def test_an_answer_has_a_headline_a_table_reasons_and_code():
    status, out, err = run(*SMALL, "--precision", "fp32,fp16", "--explain")
    assert (status, err) == (0, "")
    assert out.startswith("Use NumPy in fp32 for fft2d 32×32, batch 4, on ")
    assert all(part in out for part in ("per item", "▸ numpy", "measured", "no complex32", "numpy.fft.fftn("))
    assert "np.fft.fftn(" in run(*SMALL, "--code")[1]


def test_nothing_that_meets_the_request_is_status_1():
    status, out, _ = run(*SMALL, "--precision", "half", "--json")
    assert (status, json.loads(out)["best"]) == (1, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["recommend"], "--workload is required; choose from fft1d"),
        (["recommend", "--workload", "fft2d", "--shape", "0x0"], "whole number"),
        (
            ["recommend", "--workload", "fft2d", "--device", "cuda:99"],
            "no device 'cuda:99' on this machine; choose from auto, cpu",
        ),
        (["recommend", "--workload", "fft2d", "--device", "rtx 9999999"], "unknown device"),
        (["recommend", "--workload", "\x1b[2Jfft\n"], "unknown workload"),
        (["recommend", "--wrokload", "fft2d"], "No such option"),
        (["compare", "--workload", "gemm"], "name the devices"),
        (["rules", "overfow"], "the nearest are overflow"),
        (["cache", "purge"], "choose from show, clear"),
        (["service"], "choose from systemd, kubernetes"),
        (["records", "list", "mine.json"], "list takes no profile"),
        (["records", "add", "Tesla T4"], "holds no trials"),
    ],
)
def test_bad_input_is_one_line_and_status_2(arguments, message):
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n"), "\x1b" in err) == (2, "", 1, False)
    assert message in err


@pytest.mark.usefixtures("keep_when_busy")
def test_the_cache_is_shown_recorded_and_cleared(monkeypatch):
    def save_as_if_idle(profile, *arguments):
        trials = tuple(trial | {"disturbance": None} for trial in profile.trials)
        return save_records(replace(profile, trials=trials, findings=()), *arguments)

    monkeypatch.setattr("precadvisor.api.recording.save_records", save_as_if_idle)
    run(*SMALL)
    assert "fft2d 32×32, batch 4" in run("cache")[1]
    assert json.loads(run("records", "add", "--json")[1])["files"][0]["workloads"] == 1
    assert json.loads(run("cache", "clear", "--json")[1])["trials"] == 0
    assert sum(file["added"] for file in json.loads(run("records", "--json")[1])["files"]) == 1


def test_rules_are_listed_and_explained():
    assert "fft-power-of-two" in [rule["id"] for rule in json.loads(run("rules", "--json")[1])["rules"]]
    assert "Source: cuFFT guide" in run("rules", "FFT_power_of_two")[1]


def test_probe_and_compare_print_tables():
    assert "fp32" in run("probe", "--device", "cpu")[1]
    assert "estimated" in run("probe", "--device", "Tesla T4")[1]
    assert (
        "common to all is cublas fp16"
        in run("compare", "--workload", "gemm", "--device", "T4", "--device", "V100")[1]
    )


def test_compare_invents_no_speed_and_says_a_shared_finding_once():
    """The baseline, FP32, fits neither GPU."""
    question = ("--workload", "llm-decode", "--model", "llama-2-7b", "--device", "T4", "--device", "RTX 4090")
    assert "×" not in run("compare", *question)[1].partition("Use ")[0]
    assert run("compare", "--workload", "cnn", *question[4:])[1].count("No model was given") == 1


def test_a_models_errors_are_not_said_to_be_against_fp64():
    out = run("recommend", "--workload", "cnn", "--device", "T4")[1]
    assert ("model's output" in out, "against fp64" in out) == (True, False)


def test_the_help_cuts_no_summary_short():
    assert "..." not in run("--help")[1].partition("Commands:")[2]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_progress_shows_on_a_terminal_and_stays_out_of_the_result():
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "precadvisor", *SMALL, "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    assert json.loads(done.stdout)["best"]
    assert re.search(rb"looking|compiling|probing|trying", os.read(ours, 65536))
    for end in (ours, theirs):
        os.close(end)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_one_line_and_status_1():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "precadvisor", "--version"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("\n"), "cannot write the result" in done.stderr) == (
        1,
        1,
        True,
    )


def test_a_legacy_code_page_does_not_crash_the_output():
    command = [sys.executable, "-m", "precadvisor", "recommend", "--workload", "gemm", "--device", "T4"]
    assert b"cublas" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_a_command_loads_no_other():
    code = (
        "import atexit, sys; from precadvisor.cli import main;"
        "atexit.register(lambda: print(*(name for name in sys.modules if '.cli.' in name), file=sys.stderr));"
        "main()"
    )
    loaded = subprocess.run([sys.executable, "-c", code, *SMALL], capture_output=True, text=True, check=True)
    names = {name.rpartition(".")[2] for name in loaded.stderr.split()}
    assert names == {"recommend", "question", "output", "streams"}


def test_the_bare_command_shows_three_examples_that_parse():
    status, output = run()[:2]
    examples = [shlex.split(line)[1:] for line in output.splitlines() if line.startswith("  precadvisor ")]
    assert (status, len(examples)) == (0, 3)
    for name, *arguments in examples:
        flags = commands()[name].make_context(name, arguments).params
        if name == "recommend":
            question_from({flag: value for flag, value in flags.items() if value})
