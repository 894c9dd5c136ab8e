"""Under `run`, a script does what it does under Python, once."""

import os
import signal

import pytest

from tests.cli.running import run
from tests.scripts.running import advised, python, start, write

SURROUNDINGS = """
    import atexit, os, sys, threading, traceback, warnings
    import numpy as np
    import queue

    def resized():
        a = np.ones(1000)
        b = a * 2
        a.resize(5)  # It fails if anybody else holds the array.
        return a, b

    def fails():
        raise ValueError(sys.stdin.read())

    print(sys.argv, __name__, __file__, __spec__ and __spec__.name, sys.path, sorted(globals()), queue.MINE)
    print(os.environ["PYTHONPATH"], threading.active_count(), len(traceback.extract_stack()), resized()[0])
    print(np.log(np.zeros(2)))
    warnings.warn("mine")
    atexit.register(print, "last")
    fails()
"""


@pytest.mark.parametrize("command", [["script.py"], ["-m", "script"]])
def test_the_script_sees_and_does_the_same(tmp_path, command):
    write(tmp_path, SURROUNDINGS)
    write(tmp_path, "print('imported'); MINE = 1", "queue.py")
    arguments = [*command, "--json", "-h", "--", "a b"]
    status, out, err = python(tmp_path, *arguments, given="typed")
    launcher = "import sys; del sys.path[0]; from precadvisor.cli import main; main()"
    found = python(tmp_path, "-c", launcher, "run", *arguments, given="typed")
    assert (status, "ValueError: typed" in err) == (1, True)
    assert found[:2] == (status, out)
    assert found[2].startswith(err + "\nprecadvisor: ")


def test_a_hot_function_that_writes_runs_once_and_the_rest_is_still_found(tmp_path):
    write(
        tmp_path,
        """
        import os, sys, tempfile
        import numpy as np

        def note(x):
            os.mkdir(f"call{len(os.listdir())}")  # Nothing in its name says that it writes.

        def hot(x):
            for _ in range(20):
                y = np.sin(x); note(y) if _ == 0 else None
            return y

        for _ in range(3):
            hot(np.arange(200_000.0))
        sys.exit(7)
        """,
    )
    _, report, answer = advised(tmp_path, "script.py")
    assert len(list(tmp_path.glob("call*"))) == 3
    assert (answer["exit_status"], answer["speedup"]) == (7, 1)
    site = answer["sites"][0]
    assert (site["name"], site["advice"]) == ("hot", None)
    assert "it writes a file at script.py:5" in report
    assert (tmp_path / "fix.diff").read_bytes() == b""


@pytest.mark.skipif(os.name != "posix", reason="it sends signals")
@pytest.mark.parametrize(
    ("send", "number"), [(os.kill, signal.SIGINT), (getattr(os, "killpg", None), signal.SIGTERM)]
)
def test_a_script_that_is_cut_short_still_gets_its_report(tmp_path, monkeypatch, send, number):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    write(tmp_path, "import time\ntime.sleep(0.6)\nprint('ready', flush=True)\ntime.sleep(60)")
    process = start(tmp_path, "-m", "precadvisor", "run", "script.py")
    assert process.stdout.readline() == "ready\n"
    [private] = scratch.iterdir()
    assert private.stat().st_mode & 0o077 == 0
    send(process.pid, number)
    _, err = process.communicate(timeout=30)
    assert process.returncode == 128 + number
    assert err.count("KeyboardInterrupt") == (number == signal.SIGINT)
    assert "of the time is waiting" in err
    assert list(scratch.iterdir()) == []


def test_child_processes_are_not_followed_and_the_report_says_so(tmp_path):
    child = "import sys, time; time.sleep(1); print(sys.gettrace())"
    write(tmp_path, f"import subprocess, sys\nsubprocess.run([sys.executable, '-c', {child!r}])")
    out, report, answer = advised(tmp_path, "script.py")
    assert out == "None\n"
    assert "in child processes, which are not followed" in report
    assert [each["rule"] for each in answer["findings"]] == ["child-processes"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["missing.py"], "there is no file 'missing.py'"),
        (["--diff", "script.py", "script.py"], "the patch would replace 'script.py'"),
        (["--json", "a", "--html", "a", "script.py"], "the page would replace 'a'"),
        (["--json", "nowhere/a", "script.py"], "cannot write the JSON"),
        (["--tolerance", "-1", "script.py"], "tolerance"),
    ],
)
def test_bad_input_is_refused_before_the_script_runs(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, "open('ran', 'w')")
    status, _, err = run("run", *flags)
    assert (status, message in err, os.listdir()) == (2, True, ["script.py"])
