"""The casts that `tune` writes for a region become a patch that leaves the rest of the program as it was.

The search is left out, so that nothing here rests on a time: every operation is lowered to FP32.
"""

import shutil
from contextlib import ExitStack

import numpy as np
import pytest

from precadvisor.core.devices import Cpu
from precadvisor.scripts.function_patch import FunctionPatch
from precadvisor.scripts.functions import FunctionReplay
from precadvisor.scripts.patch import Edit, as_patch
from precadvisor.scripts.record import FUNCTION
from precadvisor.scripts.replay import Replay
from precadvisor.scripts.source import SourceFile
from precadvisor.tuning.functions.handover import TunedFunction
from precadvisor.tuning.packing import pickle_for_worker
from precadvisor.tuning.request import TuningRequest
from precadvisor.tuning.samples import parse_call
from precadvisor.tuning.targets import load_tunable
from precadvisor.workloads.metric import Metric
from tests.optional import require
from tests.scripts.running import apply_patch, line_of, profile_of, python, write

SCRIPT = """
    import time
    import numpy as np
    import scipy.optimize
    import helpers

    KERNEL = np.linspace(1, 2, 300)
    nap = time.sleep
    slow = lambda: nap(0.06)
    seen = {}

    def shared(x):
        return x * np.linspace(0, 1, len(x)) * KERNEL

    def private(x):
        '''Its docstring stays.'''
        return np.sqrt(x + np.ones(len(x)))  # And its comment.

    class Solver:
        def __init__(self):
            self.u = np.linspace(0, 1, 300)

        def rate(self, u):
            return np.cos(u) * np.ones(300)

        def advance(self, steps):
            for _ in range(steps):  # method
                self.u += 0.1 * self.rate(self.u)
                slow()

    def swapping(a, b):
        for _ in range(2):  # swap
            b[1:] = a[:-1] * 0.7 + 0.1
            a, b = b, a
            slow()
        return a

    def branching(x, flag):
        if flag:  # returns
            x *= 1.1
            slow()
            return x.sum()
        return 0.0

    def local(x):
        time.time()
        y = np.exp(x) * KERNEL + (slow() or 0)  # local
        time.time()
        return y, x, KERNEL

    a, a32, b = np.linspace(0, 1, 300), "mine", np.linspace(1, 3, 300)
    print()
    c = shared(a) + private(a) + helpers.far(a) + (slow() or 0)  # helpers
    print()
    matrix = np.eye(300) * 300 + np.outer(a, b)
    print()
    solved = np.linalg.solve(matrix, b) + (slow() or 0)  # linear
    print()
    position, total = a.copy(), 0.0
    print()
    for step in range(3):  # loop
        position += 0.1 * np.sin(position * b)
        total += position.mean()
        if step == 2:
            energy = (position**2).sum()
            print(f"{energy:.2f}")
        slow()
    print()
    solver = Solver()
    print()
    solver.advance(2)
    print()
    seen["changed"] = c, solved, position, total, solver.u, swapping(a.copy(), b.copy()), local(a)[0]
    seen["changed"] += (branching(a.copy(), True),)
    print()
    seen["same"] = a, b, matrix, KERNEL, shared(b), local(a)[1], np.array(a32 == "mine")
    np.savez("results", **{f"{kind}{i}": x for kind in seen for i, x in enumerate(seen[kind])})

    def cost(x):
        return ((x - 1) ** 2).sum() + (slow() or 0)  # solver

    def relax(x):
        slow()  # converging
        return x * 1e-5

    def views(whole, part):
        part += 1 + (slow() or 0)  # views
        return whole.sum()

    def either(x):
        return np.exp(x) + (slow() or 0)  # types

    scipy.optimize.minimize(cost, [1.0])
    x = a
    while x.max() > 1e-9:
        x = relax(x)
    views(x, x[1:])
    either(a)
    either(2.0)
"""


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("script")
    write(folder, "import numpy\n\ndef far(x):\n    return x + numpy.ones(len(x))\n", "helpers.py")
    script = write(folder, SCRIPT)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return script, profile_of(script)


def region_at(watched, marker):
    script, profile = watched
    return profile.statement((str(script), line_of(script, f"# {marker}"))).regions[0]


def edits_in_fp32(profile, region, folder):
    capture = profile.record.regions[region.span, FUNCTION].captures[0]
    replay = Replay(region, capture, list(capture.round_seconds), set())
    calls = [parse_call(replay.sample(capture, dict.fromkeys(capture.round_seconds, 9)))]
    samples = pickle_for_worker(calls, (), "")
    request = TuningRequest(
        "name", replay.write(folder), samples, (), 1e-4, Metric(), Cpu(kind="cpu", name="a CPU"), True
    )
    with ExitStack() as guarding:
        tunable = load_tunable(request, guarding)
        source = tunable.build(("fp32",) * len(tunable.original)).source
    return FunctionPatch(
        profile, replay, TunedFunction(source, tunable.context(), None, max, False, None), "fp32"
    ).edits()


def test_a_patch_lowers_its_regions_and_nothing_else(watched, monkeypatch):
    require(shutil.which("patch"), "patch")
    script, profile = watched
    folder, edits = script.parent, []
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    monkeypatch.setattr("sys.argv", [])
    for marker in ("helpers", "linear", "loop", "method", "swap", "local", "returns"):
        (own := folder / f"{marker}-replay").mkdir()
        edits += edits_in_fp32(profile, region_at(watched, marker), own)
    before = dict(np.load(folder / "results.npz"))
    (copy := folder / "patched").mkdir()
    for name in ("script.py", "helpers.py"):
        shutil.copy(folder / name, copy)
    apply_patch(copy, as_patch(edits, str(folder)))
    text = (copy / "script.py").read_text(encoding="utf-8")
    print(as_patch(edits, str(folder)).decode())
    status, _, err = python(copy, "script.py")
    assert status == 0, err
    after = np.load(copy / "results.npz")
    for name, own in before.items():
        error = np.abs(after[name] * 1.0 - own).max() / np.abs(own * 1.0).max()
        assert after[name].dtype == own.dtype, name
        assert error == 0 if name.startswith("same") else 0 < error < 1e-5, name
    assert "precadvisor" not in text
    assert "(replay)" not in text
    assert [text.count(f"def {name}") for name in ("shared", "private")] == [2, 1]
    assert "Its docstring stays" in text
    assert "# And its comment." in text
    assert "self.rate(self.u)" in text


@pytest.mark.parametrize(
    ("marker", "reason"),
    [
        ("solver", "`minimize` calls it"),
        ("converging", "runs until 1e-09"),
        ("views", "share memory"),
        ("types", "several types"),
    ],
)
def test_a_region_is_not_replayed_where_one_calls_check_would_mislead(watched, marker, reason):
    assert reason in FunctionReplay(watched[1], region_at(watched, marker)).obstacle(60)


@pytest.mark.parametrize(
    ("data", "wanted"),
    [
        (b"import os\r\nx = 1\r\ny = 2", b"import os\r\nimport re\r\nx = '\xc3\xa9'\r\ny = 2"),
        (
            b"# coding: latin-1\nx = 1\ny = '\xe9'\n",
            b"# coding: latin-1\nimport re\nx = '\xe9'\ny = '\xe9'\n",
        ),
    ],
)
def test_a_patch_keeps_a_files_encoding_and_line_ends(tmp_path, data, wanted):
    require(shutil.which("patch"), "patch")
    (path := tmp_path / "my script.py").write_bytes(data)
    edit = Edit(SourceFile(str(path), data, is_main=True), 2, 2, "x = 'é'\n", ("import re",))
    apply_patch(tmp_path, as_patch([edit], str(tmp_path)))
    assert path.read_bytes() == wanted
