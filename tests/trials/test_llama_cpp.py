"""A tiny model through llama.cpp's own programs."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

import precadvisor
from precadvisor.runners.builds import kept_builds
from precadvisor.trials.worker import tasks
from precadvisor.trials.worker.pool import Workers
from tests.advice.cases import candidate, rules_of
from tests.language_models import TINY, save_gguf
from tests.optional import require

PROGRAMS = Path(__file__).parents[2] / ".emulators" / "llama" / "bin"
QUESTION = {"device": "cpu", "shape": 32, "timeout": 200}


@pytest.fixture(autouse=True)
def _programs(monkeypatch, keep_when_busy):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{PROGRAMS}")
    monkeypatch.setenv("OMP_THREAD_LIMIT", "1")  # Its threads spin, and crawl on a busy machine.
    require(shutil.which("llama-bench"), "llama.cpp")


def test_a_gguf_file_is_quantised_timed_and_judged_in_both_phases(tmp_path):
    path = save_gguf(tmp_path / "my $model.gguf")
    before = path.read_bytes()
    advice = precadvisor.recommend("llm-decode", model=path, tolerance=0.5, **QUESTION)
    rows = [candidate(advice, f"llama.cpp {key}") for key in ("fp16 F16", "int8 Q8_0", "int4 Q4_K_M")]
    assert {(row.evidence, row.error_evidence) for row in rows} == {("measured", "measured")}
    assert rows[0].error == 0 < rows[1].error < rows[2].error / 10
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])

    builds = set(kept_builds())
    prompt = precadvisor.recommend("llm-prefill", model=path, precisions="int4", metric="top1", **QUESTION)
    own = candidate(prompt, "llama.cpp int4 Q4_K_M")
    assert (own.evidence, 0 < own.error < 1, own.error != rows[2].error) == ("measured", True, True)
    assert len(set(kept_builds()) - builds) == 2  # Only Q4_0 and its errors are new.

    # The snippet makes the file that it serves, which then runs as it comes.
    making = prompt.snippet.rpartition("llama-server")[0]
    subprocess.run(["sh", "-c", making], cwd=tmp_path, env=os.environ | {"HOME": str(tmp_path)}, check=True)
    made = tmp_path / f"model-{prompt.variant}.gguf"
    assert precadvisor.inspect(made).dominant_precision == "int4"
    again = precadvisor.recommend("llm-decode", model=made, batch=2, **QUESTION)
    assert (again.variant, again.best.evidence) == (prompt.variant, "measured")
    assert (again.best.error_evidence, "format that the model comes in" in again.headline) == (
        "estimated",
        True,
    )

    (text := tmp_path / "mine.txt").write_text("Zażółć gęślą jaźń. " * 300, encoding="utf-16")
    mine = precadvisor.recommend("llm-decode", model=path, precisions="int8", sample=text, **QUESTION)
    assert (mine.best.error_data, mine.best.error != rows[1].error) == ("sample", True)


def test_a_file_that_llama_cpp_refuses_gets_its_reason(tmp_path):
    path = save_gguf(tmp_path / "wrong.gguf", TINY | {"intermediate_size": 768})
    advice = precadvisor.recommend("llm-decode", model=path, precisions="fp16", **QUESTION)
    assert (advice.best, "wrong shape" in rules_of(advice)["model-not-tried"].message) == (None, True)


def copies():
    return [folder for folder in kept_builds() if (folder / "model.gguf").exists()]


def test_the_other_16_bit_type_is_written_only_when_asked_for(tmp_path):
    path = save_gguf(tmp_path / "tiny.gguf")
    advice = precadvisor.recommend("llm-decode", model=path, **QUESTION)
    assert (advice.variant, advice.best.evidence, copies()) == ("F16", "measured", [])
    asked = precadvisor.recommend("llm-decode", model=path, precisions="bf16", **QUESTION)
    assert (asked.variant, asked.best.evidence, len(copies())) == ("BF16", "measured", 1)


def test_a_copy_is_not_begun_on_a_full_disk_and_is_made_once_there_is_room(tmp_path, monkeypatch):
    def in_process(workers, kind, task, *arguments, device=None):
        return getattr(tasks, task)(*arguments)

    monkeypatch.setattr(Workers, "start", in_process)
    question = QUESTION | {"model": save_gguf(tmp_path / "tiny.gguf"), "precisions": "int8"}
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**6))
        advice = precadvisor.recommend("llm-decode", **question)
    assert (advice.variant, advice.best.evidence, copies()) == ("Q8_0", "estimated", [])
    assert "has only 1.00 MB free" in rules_of(advice.best)["setting-not-tried"].message
    assert precadvisor.recommend("llm-decode", **question).best.evidence == "measured"


def test_the_server_gets_the_flags_of_the_trial_and_a_large_batch_runs_in_turns(tmp_path, monkeypatch):
    (spy := tmp_path / "llama-batched-bench").write_text(
        f'#!/bin/sh\necho "$@" > {tmp_path}/arguments\nexec {shutil.which("llama-batched-bench")} "$@"'
    )
    spy.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    question = QUESTION | {"model": save_gguf(tmp_path / "tiny.gguf"), "shape": 1, "batch": 300}
    advice = precadvisor.recommend("llm-prefill", **question)
    flags, turns = re.search(r"(-dev .* -t \d+) .*-npl (\S+)", (tmp_path / "arguments").read_text()).groups()
    assert (advice.best.status, turns, f" {flags} -c " in advice.snippet) == ("ok", "256,256,256", True)
