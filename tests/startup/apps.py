"""Runs small apps that call precadvisor, each in a process of its own."""

import os
import subprocess
import sys
import textwrap
import time
from contextlib import suppress

import psutil

import precadvisor
from tests.fakes.packages import write_scipy

_PRELUDE = """
import atexit, os, sys, precadvisor

@atexit.register
def no_process_is_left():
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return
    os.write(2, b"a process was left behind")

def ask(libraries="numpy", **keywords):
    keywords = {"shape": 64, "precisions": "fp32", "timeout": 120} | keywords
    return precadvisor.recommend("fft1d", libraries=libraries, **keywords)
"""
# A test machine is often busy, and tests of the store need their measurements kept all the same.
KEEP_WHEN_BUSY = """
from precadvisor.trials import log, peaks
peaks.DISTURBED, log.worth_keeping = "", lambda trial: not trial.provisional
"""


def recommend(**keywords):
    """The public function, checked for what holds under every fault: an answer, and no process left."""
    before = psutil.Process().children()
    advice = precadvisor.recommend("fft1d", **{"shape": 256, "precisions": "fp32", "timeout": 120} | keywords)
    assert psutil.Process().children() == before
    assert advice.best, advice.headline
    return advice


def naming(cause, advice):
    """The rules of the findings that name the cause."""
    return {finding.rule for finding in advice.findings if cause in finding.message}


class App:
    """A script with no __main__ guard, in a folder of its own, with `ask` defined.

    It fails if it prints to stderr, or leaves a process behind.
    """

    def __init__(self, folder):
        self.folder, self.site = folder / "app", folder / "site"
        self.folder.mkdir()
        self.site.mkdir()
        path = os.pathsep.join(filter(None, [str(self.site), os.environ.get("PYTHONPATH")]))
        self.environment = os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}

    def in_every_process(self, code):
        with (self.site / "sitecustomize.py").open("a") as file:
            file.write(textwrap.dedent(code))

    def with_scipy(self, code):
        write_scipy(self.site, code)

    def write(self, *parts):
        (self.folder / "app.py").write_text("\n".join(map(textwrap.dedent, (_PRELUDE, *parts))))

    def start(self):
        pipe = subprocess.PIPE
        command = [sys.executable, "app.py"]
        return subprocess.Popen(
            command, cwd=self.folder, env=self.environment, stdout=pipe, stderr=pipe, text=True
        )

    def run(self, *parts):
        self.write(*parts)
        return output_of(self.start())


def output_of(process):
    try:
        out, err = process.communicate(timeout=200)
    finally:
        process.kill()
    assert (process.returncode, err) == (0, ""), err
    return out.strip()


def eventually(condition):
    """The limit only keeps a failure from hanging."""
    for _ in range(600):
        if condition():
            return True
        time.sleep(0.05)
    return False


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True
