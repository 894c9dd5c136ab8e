"""The commands that we give for llama.cpp. Scripts stand in for its programs, and note their arguments."""

import os
import re
import subprocess

import pytest

import precadvisor
from precadvisor.advice.conclude import conclude
from precadvisor.core.trial import Installation
from tests.advice.cases import advise, make_case, rules_of
from tests.language_models import TINY, save_config, save_gguf

_SCRIPTS = {
    "llama-quantize": 'for last; do target=$previous; previous=$last; done; echo quantised > "$target"',
    "python": 'for last; do :; done; echo converted > "$last"',
    "llama-server": 'printf "%s\\n" "$@"',
    "llama-perplexity": 'echo "version: 6191 (f44f793)" >&2',
    "llama-bench": 'echo "error: invalid parameter for argument: $1" >&2; exit 1',
}


@pytest.fixture
def programs(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("programs")
    for name, script in _SCRIPTS.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(folder))
    return folder


def served(code, folder):
    """Run the commands, and return the server's arguments by flag."""
    words = subprocess.check_output(["sh", "-c", code], cwd=folder, text=True).splitlines()
    return dict(zip(words[::2], words[1::2], strict=True))


@pytest.mark.usefixtures("programs")
@pytest.mark.parametrize("given", ["model-Q4_K_M.gguf", "config.json"])
def test_the_commands_overwrite_nothing_and_serve_what_they_made(given, tmp_path):
    save_gguf(tmp_path / "model-Q4_K_M.gguf")
    save_config(tmp_path, TINY)
    for name in ("model.gguf", "new-model-Q4_K_M.gguf"):
        (tmp_path / name).write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    question = {"model": tmp_path / given, "libraries": "llama.cpp", "precisions": "int4"}
    advice = advise("llm-decode", {"llama.cpp int4 Q4_K_M": 1e-3}, **question)
    for code in (advice.snippet, advice.usage) if given.endswith("gguf") else [advice.snippet]:
        assert (tmp_path / served(code, tmp_path)["-m"]).read_text() == "quantised\n"
        assert {path: path.read_bytes() for path in before} == before


def test_the_server_gets_a_private_key_that_lasts(programs, tmp_path):
    advice = advise("llm-decode", model="llama-3.2-1b", libraries="llama.cpp")
    keys, file = set(), programs / ".llama-key"
    for code in (advice.snippet, advice.usage):
        assert served(code, tmp_path)["--api-key-file"] == str(file)
        keys.add(file.read_text().strip())
    assert ([len(key) for key in keys], file.stat().st_mode & 0o777) == ([32], 0o600)


def test_a_large_batch_is_served_in_turns():
    advice = advise("llm-decode", model="llama-3.2-1b", libraries="llama.cpp", batch=300)
    assert " -np 256 " in advice.usage
    assert "256 of the 300" in rules_of(advice)["llama-cpp-slots"].message


def test_the_server_gets_the_gpu_that_is_timed_and_no_other():
    case = make_case("llm-decode", model="llama-3.2-1b", on="RTX 4090")
    runner = case.runners["llama.cpp"]
    assert " -sm none -ngl 999 " in runner.usage(runner.default(), "python")[-1]
    listed = [("gpu", "Vulkan0", "NVIDIA GeForce GTX 1080"), ("gpu", "Vulkan1", "NVIDIA GeForce RTX 4090")]
    runner.installation = runner.installation._replace(accelerators=listed)
    assert " -dev Vulkan1 -ngl 999 " in runner.usage(runner.default(), "python")[-1]


def test_an_old_build_is_called_old_and_a_broken_one_broken(programs, tmp_path):
    question = {"model": save_gguf(tmp_path / "tiny.gguf"), "device": "cpu"}
    for _ in range(2):  # The second answer comes from the store.
        advice = precadvisor.recommend("llm-decode", **question)
        assert rules_of(advice).keys() & {"llama-cpp-too-old", "library-broken"} == {"llama-cpp-too-old"}
        assert (advice.best.installed, advice.best.evidence) == (True, "estimated")
    (programs / "llama-bench").write_text("#!/bin/sh\necho error while loading libggml.so >&2; exit 127")
    assert "libggml" in rules_of(precadvisor.recommend("llm-decode", **question))["library-broken"].message


@pytest.mark.parametrize(("device", "batch"), [("RTX 4060", 1), ("RTX 4060", 4), ("H200", 1)])
def test_the_server_gets_the_context_that_the_answer_states(device, batch):
    advice = precadvisor.recommend(
        "llm-decode", model="llama-3.1-8b", device=device, batch=batch, libraries="llama.cpp"
    )
    room = int(re.search(r"context of (?:up to )?([\d,]+) tokens", advice.headline)[1].replace(",", ""))
    assert [f" -c {room * batch} -np {batch} " in code for code in (advice.usage, advice.snippet)] == [
        True,
        True,
    ]


def test_the_snippet_names_the_installed_builds_gpu():
    case = make_case("llm-decode", model="llama-3.2-1b", on="RTX 4090", libraries="llama.cpp")
    case.installations["llama.cpp"] = Installation(
        "1", accelerators=[("gpu", "Vulkan1", "NVIDIA GeForce RTX 4090")]
    )
    assert " -dev Vulkan1 " in conclude(case).snippet
