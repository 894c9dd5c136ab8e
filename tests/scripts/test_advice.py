"""From a script to its advice and its patch, through the real search."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

import precadvisor
from precadvisor.scripts import advising, functions
from precadvisor.scripts.advising import Adviser
from precadvisor.scripts.answer import conclude
from precadvisor.scripts.launch import watch
from precadvisor.scripts.profile import Profile
from tests.optional import require
from tests.scripts.running import advised, apply_patch, line_of, profile_of, python, write

WAVES = """
    import numpy as np

    def rate(u):
        return np.sin(u) * np.cos(u)

    def simulate(u, steps):
        for _ in range(steps):
            u += {}
        return u

    print(simulate(np.linspace(0.1, 1.4, 100_000), 300).std())
"""


def test_a_long_loop_is_tuned_on_its_first_rounds_and_patched(tmp_path):
    require(shutil.which("patch"), "patch")
    script = write(tmp_path, WAVES.format("0.001 * rate(u)"))
    source = script.read_text(encoding="utf-8")
    out, report, answer = advised(tmp_path, "script.py")
    site = answer["sites"][0]
    assert [site[key] for key in ("name", "line", "precision", "change")] == ["rate", 4, "fp64", "fp32"]
    assert {(step["file"], step["line"]) for step in site["advice"]["steps"]} == {
        (str(script), line_of(script, text)) for text in ("np.sin", "u +=")
    }
    assert 1 < answer["speedup"] < site["speedup"]  # FP32's sine is vectorised, and several times as fast.
    assert "over all its rounds" in site["reason"]
    assert "not of the program's final result" in report
    assert "python script.py > before.txt; patch -p1 < fix.diff; python script.py | diff" in report
    assert script.read_text(encoding="utf-8") == source
    apply_patch(tmp_path, (tmp_path / "fix.diff").read_bytes())
    patched = python(tmp_path, "script.py")[1]
    assert patched != out
    assert float(patched) == pytest.approx(float(out), rel=1e-4)


def test_a_loop_that_is_slow_to_search_is_not_passed_over_for_its_body(tmp_path, monkeypatch):
    monkeypatch.setattr(advising, "_CALLS_IN_A_WHOLE_SEARCH", 10**9)
    script = write(tmp_path, WAVES.format("0.001 * rate(u) if _ < 299 else (u + 1e5) - 1e5"))
    (folder := tmp_path / "watched").mkdir()
    adviser = Adviser(Profile(watch([str(script)], folder)[1]), folder, None, None)
    adviser.advise(120)
    assert "its error grows to" in adviser.advised[0].verdict.reason


def test_a_loop_whose_error_grows_after_its_first_rounds_is_kept(tmp_path):
    write(tmp_path, WAVES.format("0.001 * rate(u) if _ < 299 else (u + 1e5) - 1e5"))
    _, _, answer = advised(tmp_path, "script.py")
    assert "its error grows to" in answer["sites"][0]["reason"]
    assert (answer["speedup"], (tmp_path / "fix.diff").read_bytes()) == (1, b"")


def test_a_search_that_ran_out_of_time_does_not_show_that_nothing_can_be_gained(tmp_path, monkeypatch):
    unfinished = replace(precadvisor.recommend("gemm", device="A100"), complete=False)
    monkeypatch.setattr(functions, "run_tuning", lambda *given, **more: SimpleNamespace(advice=unfinished))
    profile = profile_of(write(tmp_path, WAVES.format("0.001 * rate(u)")))
    adviser = Adviser(profile, tmp_path / "captures", None, None)
    adviser.advise(60)
    answer = conclude(profile, adviser, (), 0)
    assert (answer.complete, answer.headline.partition(":")[0]) == (False, "No gain was found")
    assert "the time ran out" in answer.sites[0].reason
    monkeypatch.setattr(Profile, "share_of", lambda self, activity: 1)  # Its imports outweigh all else.
    assert conclude(profile, adviser, (), 0).headline.startswith("No gain was found: 100%")


@pytest.mark.parametrize(
    "shown",
    [
        "print(level(x + k))",
        'print(f"{k}: {level(x + k):.9f}")',
        "report(x + k)",
        "logging.warning(level(x + k))",
        "log(x + k)",
    ],
)
def test_a_result_that_is_only_printed_is_judged(shown, tmp_path):
    text = f"""
        import logging, sys
        import numpy as np

        logging.basicConfig(stream=sys.stdout, format="%(message)s")

        def level(x):
            return (np.sin(x) * np.cos(x)).std()

        def log(x):
            found = np.sin(x).max() * level(x)
            logging.warning(found)

        def report(x):
            print(np.sin(x).max() * level(x))

        x = 1e8 + np.linspace(0, 1, 200_000)
        for k in range(150):
            {shown}
    """
    write(tmp_path, text)
    out, _, answer = advised(tmp_path, "script.py")
    assert answer["sites"][0]["advice"]
    if patch := (tmp_path / "fix.diff").read_bytes():
        apply_patch(tmp_path, patch)
    before, after = (
        [float(x.split()[-1]) for x in each.splitlines()] for each in (out, python(tmp_path, "script.py")[1])
    )
    assert after == pytest.approx(before, rel=1e-3)


def test_the_whole_programs_time_includes_pythons_shutdown(tmp_path):
    write(
        tmp_path, "import time\nlast = type('Slow', (), {'__del__': lambda _, wait=time.sleep: wait(0.5)})()"
    )
    _, _, answer = advised(tmp_path, "script.py")
    assert answer["seconds"] > 0.5
