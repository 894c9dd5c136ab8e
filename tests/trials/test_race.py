"""One small model through every CPU runtime, for real."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import precadvisor
from precadvisor.core.results import setting_of
from precadvisor.runners.builds import kept_builds
from precadvisor.trials.log import TrialLog
from precadvisor.trials.worker.process import Worker
from tests.optional import require_module
from tests.workloads.networks import finding

pytestmark = pytest.mark.timeout(900)
RUNTIMES = ["torch", "onnxruntime", "openvino", "tvm"]
ALONE = """
import sys, numpy as np
sys.modules["precadvisor"] = None
from run import load
np.save(sys.argv[2], load()(**np.load(sys.argv[1]))["scores"])
"""


def make_model():
    import torch

    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = torch.nn.Linear(32, 64), torch.nn.Linear(64, 8)

        def forward(self, x, mask):
            hidden = self.first(x).relu() * mask[..., None]
            return {"scores": self.last(hidden), "more": (hidden.sum(1), None)}

    torch.manual_seed(0)
    return Tagger()


def call(batch=4, length=6, seed=0):
    x = np.random.default_rng(seed).standard_normal((batch, length, 32), np.float32)
    return {"mask": np.ones((batch, length), np.float32), "x": x}


def expected(model, arguments):
    import torch

    return model(**{name: torch.from_numpy(x) for name, x in arguments.items()})["scores"].detach().numpy()


@pytest.fixture(scope="module")
def race(tmp_path_factory):
    for name in (*RUNTIMES, "nncf", "torchao"):
        require_module(name)
    folder, model, keep = tmp_path_factory.mktemp("race"), make_model(), TrialLog.add
    question = {"model": model, "samples": [call(), call(seed=1), call(3, 5, 2)], "device": "cpu"}
    question |= {"precisions": "fp32,fp16,int8", "tolerance": 0.2, "effort": "thorough", "timeout": 800}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRECADVISOR_CACHE_DIR", str(folder))
        patch.setenv("PRECADVISOR_CONFIG", "")
        patch.setattr("precadvisor.trials.race._CORES_PER_BUILD", 1)  # So that two cores build side by side.
        # torch.compile would otherwise spend a minute on probing the compiler and on its headers.
        patch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")
        patch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
        patch.setenv("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")
        patch.setattr(TrialLog, "add", lambda t, s, x: keep(t, s, x._replace(disturbance=None)))
        return folder, model, question, precadvisor.recommend("transformer", **question)


@pytest.fixture
def advice(race, monkeypatch):
    monkeypatch.setenv("PRECADVISOR_CACHE_DIR", str(race[0]))
    return race[3]


def picking(advice, library, precision):
    alike = (c for c in advice.candidates if (c.library, c.precision) == (library, precision))
    return replace(
        advice, best=next(c for c in alike if c.evidence == "measured" and c.variant != "compiled")
    )


def test_every_runtime_is_timed_and_judged_against_one_reference(advice):
    measured = {str(setting_of(c)): c for c in advice.candidates if c.evidence == "measured"}
    wanted = [f"{library} fp32" for library in RUNTIMES] + ["tvm fp16", "torch int8 (torchao)"]
    wanted += ["onnxruntime int8 (dynamic)", "openvino int8 (static)"]
    assert {name: measured[name].status for name in wanted} == dict.fromkeys(wanted, "ok")
    assert any(c.variant == "compiled" and c.status == "ok" for c in measured.values())
    for name in wanted:
        low, high = {"fp32": (1e-8, 1e-5), "fp16": (1e-5, 1e-2), "int8": (1e-3, 0.2)}[
            measured[name].precision
        ]
        assert low < measured[name].error < high, name
        assert measured[name].memory_bytes is not None
        assert (measured[name].build_seconds is None) == (name == "torch fp32")
    assert sum((build / "signature.json").exists() for build in kept_builds()) == 1
    assert sum((build / "reference.npz").exists() for build in kept_builds()) == 1
    assert advice.complete
    assert not finding(advice, "more-to-try")


def test_a_second_ask_builds_and_tries_nothing(race, advice, monkeypatch):
    tasks, start = [], Worker.start
    monkeypatch.setattr(
        Worker, "start", lambda w, task, *a, **k: tasks.append(task) or start(w, task, *a, **k)
    )
    assert precadvisor.recommend("transformer", **race[2]).best.seconds == advice.best.seconds
    assert not {"run_trials", "export_model", "build_models"} & set(tasks)


@pytest.mark.parametrize(
    ("library", "precision"),
    [("torch", "fp16"), ("onnxruntime", "int8"), ("openvino", "int8"), ("tvm", "fp32")],
)
def test_a_saved_folder_runs_without_precadvisor(race, advice, library, precision, tmp_path):
    advice, arguments = picking(advice, library, precision), call(seed=5)
    folder = advice.save(tmp_path / "it's $fast")
    assert json.loads((folder / "advice.json").read_bytes())["best"]["library"] == library
    np.savez(tmp_path / "in.npz", **arguments)
    files = [tmp_path / "in.npz", tmp_path / "out.npy"]
    subprocess.run([sys.executable, "-c", ALONE, *files], cwd=folder, check=True)
    alone, truth = np.load(files[1]), expected(race[1], arguments)
    error = np.linalg.norm(alone - truth) / np.linalg.norm(truth)
    assert error == pytest.approx(advice.best.error, rel=0.7, abs=1e-6)

    loaded, other = precadvisor.load(folder), call(1, 9)
    assert np.array_equal(loaded(arguments["x"], arguments["mask"])["scores"], alone)
    if library == "tvm":
        with pytest.raises(ValueError, match=r"built for x of shape \(4, 6, 32\)"):
            loaded(**other)
    else:
        assert np.allclose(loaded(**other)["scores"], expected(race[1], other), atol=0.1)
    with pytest.raises(TypeError, match="takes x, mask"):
        loaded(arguments["x"])


@pytest.mark.parametrize("library", ["torch", "onnxruntime"])
def test_a_function_takes_and_returns_what_the_module_does(race, advice, library):
    import torch

    arguments = {name: torch.from_numpy(x) for name, x in call(2, 3).items()}
    function = picking(advice, library, "fp32").function()
    torch.testing.assert_close(function(**arguments), race[1](**arguments))


def test_a_trace_that_fixes_a_size_is_not_offered_for_others(tmp_path):
    require_module("torch")
    import torch

    from precadvisor.libraries.torch.export import Export
    from precadvisor.runners.signature import Signature

    class Averager(torch.nn.Module):
        def forward(self, x):
            return x.sum(1) / int(x.shape[1])

    Export(Averager(), Averager(), [(None, np.ones((4, 6, 3), np.float32))], "cpu").as_onnx(tmp_path)
    assert Signature.read(tmp_path).parameters == [("x", "float32", [None, 6, 3])]
    assert sorted(os.listdir(tmp_path)) == ["model.onnx", "signature.json"]
    with pytest.raises(precadvisor.Error, match="only one size"):
        Export(Averager(), Averager(), [(None, np.ones((4, 6, 3)))], "cpu").as_onnx(tmp_path, any_length=True)


@pytest.mark.parametrize(("divisor", "batch"), [(lambda x: 2, None), (lambda x: int(x.shape[0]), 1)])
def test_a_sample_of_one_item_leaves_the_batch_open_only_if_the_trace_does(tmp_path, divisor, batch):
    require_module("torch")
    import torch

    from precadvisor.libraries.torch.export import Export
    from precadvisor.runners.signature import Signature

    class Net(torch.nn.Module):
        def forward(self, x):
            return x / divisor(x)

    Export(Net(), Net(), [(None, np.ones((1, 3, 4, 4), np.float32))], "cpu").as_onnx(tmp_path)
    assert Signature.read(tmp_path).parameters == [("x", "float32", [batch, 3, 4, 4])]


def test_runtimes_whose_export_fails_lose_and_the_race_goes_on():
    require_module("onnxruntime")
    import torch

    class Spectral(torch.nn.Module):
        def forward(self, x):
            return torch.linalg.svdvals(x)

    advice = precadvisor.recommend(
        "transformer",
        model=Spectral(),
        sample=torch.randn(2, 4, 4),
        precisions="fp32",
        device="cpu",
        timeout=200,
    )
    assert (advice.library, advice.best.evidence) == ("torch", "measured")
    assert "could not be exported to ONNX" in finding(advice, "export-to-onnx")
    assert "svd" in finding(advice, "export-to-onnx")
    assert advice.best_by_library["onnxruntime"] is None
    assert "compiled PyTorch" in finding(advice, "more-to-try")
