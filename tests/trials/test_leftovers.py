"""The user's files stay as they were, and no copy of their weights is left, even after a kill."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

from precadvisor.runners import builds
from tests.fakes.packages import WORKING, write_scipy
from tests.optional import require_module
from tests.startup.apps import recommend
from tests.workloads.networks import save_cnn

# A library that copies the weights to a temporary folder, and is half-way through a build.
_COPYING = """
import os, pathlib, tempfile, time
from precadvisor.runners.builds import Builds
pathlib.Path(tempfile.mkdtemp(), "weights").write_bytes(bytes(1000))
Builds().get("whole", lambda folder: (folder / "weights").write_bytes(bytes(1000)))
def make(folder):
    (folder / "weights").write_bytes(bytes(1000))
    {}
Builds().get("half", make)
"""
_OWNER = """
import pathlib, sys
from precadvisor.runners.saved import write_folder
from precadvisor.runners.scratch import temporary_folder
def fill(draft):
    (draft / "weights").touch()
    print(flush=True)
    sys.stdin.read()
with temporary_folder() as temporary:
    (temporary / "weights").touch()
    write_folder(pathlib.Path(sys.argv[1], "fast"), {}, fill)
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


_USERS_SCRIPT = """
import numpy as np

weights = np.load("weights.npy")
np.save("last_run.npy", weights)


def project(x):
    return np.tanh(x @ weights)
"""
_USERS_LAYERS = """
import torch


class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
"""
_USERS_PROGRAM = """
import os, sys
sys.dont_write_bytecode = True  # Workers do not inherit this, so any bytecode is theirs.
import numpy as np, precadvisor, torch
from layers import Net
from script import project

out, x, image = sys.argv[1], np.load("x.npy"), np.load("image.npy")
imported = os.stat("last_run.npy").st_mtime_ns
net = Net()
net.load_state_dict(torch.load("net.pt"))
here = {"device": "cpu", "timeout": 200}
in_onnx = here | {"libraries": "onnxruntime", "tolerance": 0.1}
answers = [
    precadvisor.tune(project, [x], precisions="fp32", **here),
    precadvisor.tune("model.fp16.ONNX", [image], precisions="fp16", **in_onnx),
    precadvisor.recommend("cnn", model="model.fp16.ONNX", sample=image, precisions="int8", **in_onnx),
    precadvisor.recommend("transformer", model=net, sample=torch.ones(2, 3, 8), precisions="fp32", **in_onnx),
]
for number, advice in enumerate(answers):
    advice.function()
    precadvisor.load(advice.save(f"{out}/{number}"))
assert os.stat("last_run.npy").st_mtime_ns == imported
"""


def test_recommend_tune_and_save_leave_the_users_folder_as_it_was(temporary, tmp_path, store_folder):
    for name in ("torch", "onnxruntime"):
        require_module(name)
    import onnx
    import torch

    (mine := tmp_path / "mine").mkdir()
    (home := tmp_path / "home").mkdir()
    save_cnn(model := mine / "model.fp16.ONNX")
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="model.data", size_threshold=0)
    torch.save(torch.nn.Linear(8, 8).state_dict(), mine / "net.pt")
    for name, shape in {"weights": (8, 8), "x": (64, 8), "image": (4, 3, 8, 8)}.items():
        values = np.random.default_rng(0).random(shape, "float32" if name == "image" else "float64")
        np.save(mine / name, values)
    (mine / "script.py").write_text(_USERS_SCRIPT)
    (mine / "layers.py").write_text(_USERS_LAYERS)
    for name in ("model.onnx", "model.onnx.data", "model.int8.onnx", "model-inferred.onnx", "run.py"):
        (mine / name).write_text("mine")

    def files():
        paths = (path for path in mine.rglob("*") if path.name != "last_run.npy")
        return {path: (path.is_dir() or path.read_bytes(), path.stat().st_mtime_ns) for path in paths}

    before = files()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
    environment |= {"HOME": str(home), "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", _USERS_PROGRAM, tmp_path / "saved"]
    subprocess.run(command, cwd=mine, env=environment, check=True)
    assert files() == before
    assert sorted(os.listdir(tmp_path / "saved")) == ["0", "1", "2", "3"]
    assert [path for path in (*temporary.rglob("*"), *home.rglob("*")) if not path.is_dir()] == []
    assert set((store_folder / "builds").iterdir()) == set(builds.kept_builds())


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
