"""A process that is killed leaves no copy of the user's weights behind, and a full disk costs no old file."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from precadvisor.libraries import builds
from tests.fakes.packages import WORKING, write_scipy
from tests.startup.apps import recommend

# A library that copies the weights to a temporary folder, and is half-way through a build.
_COPYING = """
import os, pathlib, tempfile, time
from precadvisor.libraries.builds import Builds
pathlib.Path(tempfile.mkdtemp(), "weights").write_bytes(bytes(1000))
Builds().get("whole", lambda folder: (folder / "weights").write_bytes(bytes(1000)))
def make(folder):
    (folder / "weights").write_bytes(bytes(1000))
    {}
Builds().get("half", make)
"""
_OWNER = """
import pathlib, sys
from precadvisor.libraries.scratch import draft_folder, temporary_folder
with temporary_folder() as temporary, draft_folder(pathlib.Path(sys.argv[1])) as draft:
    (temporary / "weights").touch()
    (draft / "weights").touch()
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def temporary(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("temporary")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


def comes_true(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def test_a_killed_worker_leaves_nothing_and_the_cap_still_holds(
    temporary, tmp_path, store_folder, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(builds, "LARGEST_BYTES", 500)
    write_scipy(tmp_path, _COPYING.format("os.kill(os.getpid(), 9)"))
    assert recommend(libraries=("scipy", "numpy")).library == "numpy"
    assert (os.listdir(temporary), os.listdir(store_folder / "builds")) == ([], [])


def test_a_killed_caller_leaves_nothing_but_finished_builds(temporary, tmp_path, store_folder):
    write_scipy(tmp_path, _COPYING.format("time.sleep(600)"))
    path = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2])])
    code = "from tests.startup.apps import recommend; recommend(libraries='scipy', timeout=100)"
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": path}) as caller:
        began = comes_true((store_folder / "builds/half/weights").exists)
        caller.kill()
    assert began
    assert comes_true(lambda: (os.listdir(temporary), os.listdir(store_folder / "builds")) == ([], ["whole"]))


def test_the_next_question_sweeps_the_folders_of_the_dead_and_no_others(temporary, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "packages")
    (tmp_path / "packages").mkdir()
    write_scipy(tmp_path / "packages", WORKING)
    (saved := tmp_path / "saved").mkdir()
    (temporary / "precadvisor-notes").mkdir()
    (temporary / "precadvisor-notes/lock").touch()
    command = [sys.executable, "-c", _OWNER, saved]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        recommend(libraries="scipy")
        copies = [len(list(folder.rglob("weights"))) for folder in (temporary, saved)]
        owner.kill()
    assert copies == [1, 1]
    recommend(libraries="scipy", refresh=True)
    assert (os.listdir(temporary), os.listdir(saved)) == (["precadvisor-notes"], [])


def write_page(path, size, limit):
    code = f"""
import resource, signal
from precadvisor.cli.html_file import write_page
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
write_page({str(path)!r}, "x" * {size})
"""
    return subprocess.run([sys.executable, "-B", "-c", code], capture_output=True, text=True)


def test_a_page_that_does_not_fit_leaves_the_old_one(tmp_path):
    (page := tmp_path / "page.html").write_text("old")
    assert "cannot write the page" in write_page(page, 20_000, limit=10_000).stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"page.html": "old"}


def test_a_new_page_keeps_the_old_ones_link_and_permissions_and_may_go_to_a_pipe(tmp_path):
    (page := tmp_path / "page.html").touch(0o600)
    (link := tmp_path / "link.html").symlink_to(page)
    write_page(link, 3, limit=10_000)
    assert (link.is_symlink(), page.read_text(), page.stat().st_mode & 0o777) == (True, "xxx", 0o600)
    assert write_page("/dev/stdout", 3, limit=10_000).stdout == "xxx"
