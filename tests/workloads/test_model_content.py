"""A model's digest follows everything that its results depend on, and nothing else."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import precadvisor
from precadvisor.api.question import parse_question
from tests.advice.cases import advise
from tests.optional import require_module
from tests.workloads.networks import save_two_inputs

HELPERS = """
import functools
GAIN = 2.0
@functools.cache
def offset():
    return 1
def amplify(x):
    return x * GAIN
"""
PROGRAM = """
import types, numpy as np, torch, helpers_of_the_net as helpers
activation, SETTINGS, TABLE = torch.relu, {"shift": 1, "names": {"a", "b", "c"}}, np.zeros(3)

def shifted(x, by=1):
    return x + SETTINGS["shift"] * by + TABLE.sum()

def scaler(factor):
    return lambda x: x * factor

class Net(torch.nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        self.layer, self.mean, self.scales = torch.nn.Linear(4, 4), torch.zeros(4), [torch.ones(4)]
        self.options, self.last = types.SimpleNamespace(bias=0), scaler(2)
        self.layer.register_forward_hook(lambda *_: None)

    def inner(self, x):
        return self.layer(x - self.mean) * self.scales[0] + self.options.bias

    @torch.no_grad()
    def forward(self, x):
        return self.last(helpers.amplify(activation(shifted(self.inner(x))))) ** self.power + helpers.offset()

torch.manual_seed(0)
net = Net()

def digest():
    from precadvisor.api.question import parse_question
    return parse_question("transformer", model=net, sample=torch.ones(2, 4)).workload.model.digest
"""


@pytest.fixture
def program(tmp_path, monkeypatch):
    require_module("torch")
    (tmp_path / "helpers_of_the_net.py").write_text(HELPERS)
    monkeypatch.syspath_prepend(tmp_path)
    names = {"__name__": "__main__"}
    exec(PROGRAM, names)
    yield names
    del sys.modules["helpers_of_the_net"]


@pytest.mark.parametrize(
    "edit",
    [
        "activation = torch.tanh",
        "SETTINGS['shift'] = 2",
        "TABLE[1] = 1",
        "def shifted(x): return x - 1",
        "shifted.__defaults__ = (2,)",
        "helpers.offset.__wrapped__.__code__ = (lambda: 2).__code__",
        "helpers.GAIN = 3.0",
        "helpers.amplify = lambda x: x",
        "net.mean += 1",
        "net.scales[0][0] = 2",
        "net.options.bias = 1",
        "net.last = scaler(3)",
        "Net.power = 2",
        "Net.inner = lambda self, x: self.layer(x)",
        "net.layer.register_forward_hook(lambda layer, x, y: -y)",
    ],
)
def test_an_edit_changes_a_modules_digest(program, edit):
    before = program["digest"]()
    exec(edit, program)
    assert None not in (before, program["digest"]())
    assert program["digest"]() != before


def test_a_modules_digest_is_the_same_after_use_and_in_another_process(program, tmp_path):
    before = program["digest"]()
    exec("net.eval()(torch.ones(1, 4)); net = Net(); torch.manual_seed(0); net = Net()", program)
    assert program["digest"]() == before
    code = f"import sys; sys.path.append({str(tmp_path)!r})\n{PROGRAM}\nprint(digest())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == before


def test_function_leaves_the_users_class_as_it_was(program):
    sample, forward = program["torch"].ones(2, 4), program["Net"].forward
    advice = advise("transformer", {"torch fp32": 1}, model=program["Net"](), sample=sample, on="Zen 3")
    advice.function()(sample)  # Its module is gone, so it is loaded from the advice's copy.
    assert program["Net"].forward is forward


def test_an_onnx_files_digest_follows_its_weights_and_not_their_times(tmp_path, monkeypatch):
    require_module("onnx")
    monkeypatch.setattr("precadvisor.workloads.models.onnx_file._COARSEST_CLOCK_SECONDS", 0, raising=False)
    save_two_inputs(path := tmp_path / "two.onnx")
    (weights,) = set(tmp_path.iterdir()) - {path}

    def digest():
        return parse_question("cnn", model=path).workload.model.digest

    before, status = digest(), weights.stat()
    os.utime(path, (1, 1))
    assert digest() == before
    np.full(status.st_size // 4, 2, "float32").tofile(tmp_path / "new")
    shutil.copystat(weights, tmp_path / "new")
    os.replace(tmp_path / "new", weights)
    assert digest() != before


@pytest.mark.parametrize("location", ["../secret", "linked"])
def test_weights_are_not_taken_from_an_unrelated_file(tmp_path, location):
    require_module("onnx")
    import onnx

    from precadvisor.artifacts.onnx_weights import load_with_weights

    (tmp_path / "secret").write_bytes(bytes(10_000))
    (folder := tmp_path / "download").mkdir()
    (folder / "linked").symlink_to(tmp_path / "secret")
    save_two_inputs(path := folder / "two.onnx")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    with pytest.raises(precadvisor.BadInput, match=r"outside its folder|does not match"):
        load_with_weights(path)


@pytest.mark.parametrize(
    ("workload", "model", "part"),
    [
        ("transformer", "whisper-small", "the encoder only"),
        ("llm-decode", "whisper-small", "one step of the decoder only"),
        ("cnn", "stable-diffusion", "one denoising step of the UNet only"),
    ],
)
def test_the_headline_says_which_part_is_timed(workload, model, part):
    assert part in precadvisor.recommend(workload, model=model, device="RTX 4090").headline.split(". ")[0]
