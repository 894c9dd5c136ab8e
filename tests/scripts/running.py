"""Writes scripts, and runs them with and without `precadvisor run`."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from precadvisor.scripts.launch import watch
from precadvisor.scripts.profile import Profile

ROOT = Path(__file__).parents[2]


def write(folder, text, name="script.py"):
    path = folder / name
    path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return path


def line_of(path, text):
    [number] = [n for n, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1) if text in line]
    return number


def start(folder, *arguments):
    pipe, path = subprocess.PIPE, os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path, "COLUMNS": "110"},
        text=True,
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        start_new_session=True,
    )


def python(folder, *arguments, given=""):
    """The exit status, stdout and stderr."""
    process = start(folder, *arguments)
    out, err = process.communicate(given, timeout=200)
    return process.returncode, out, err


def advised(folder, *arguments):
    """The script's stdout, the report, and the JSON. The patch is in fix.diff."""
    _, out, err = python(folder, "-m", "precadvisor", "run", "--json=run.json", "--diff=fix.diff", *arguments)
    assert (folder / "run.json").exists(), err
    return out, err, json.loads((folder / "run.json").read_text(encoding="utf-8"))


def profile_of(script):
    """Watch a script from this process. Its captures stay beside it."""
    (folder := script.with_name("captures")).mkdir()
    status, record = watch([str(script)], folder)
    assert status == 0
    return Profile(record)


def apply_patch(folder, patch):
    subprocess.run(["patch", "-p1", "--binary", "--quiet"], cwd=folder, input=patch, check=True)
