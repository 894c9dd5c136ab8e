"""What is handed over for a model computes what the user's own model does, and touches nothing of theirs."""

import gc
import os
import subprocess
import sys
import tempfile
import weakref
from dataclasses import replace

import numpy as np
import pytest

import precadvisor
from precadvisor import NoAnswer
from precadvisor.runners.builds import kept_builds
from precadvisor.runners.saved import folder_code
from tests.advice.cases import advise
from tests.optional import require_module
from tests.workloads.networks import save_cnn, save_two_inputs

pytestmark = pytest.mark.timeout(600)
PROGRAM = """
import torch
activation = torch.relu

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm, self.mean = torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.zeros(8)

    def forward(self, x):
        x = x[:, -16:] if x.shape[1] > 16 else x
        return self.norm(activation(self.layer(x - self.mean)).mean(1))

torch.manual_seed(0)
net, x = Net(), torch.randn(4, 6, 8)
"""


@pytest.fixture
def torch():
    require_module("torch")
    import torch

    return torch


@pytest.fixture
def program(torch):
    names = {"__name__": "__main__"}
    exec(PROGRAM, names)
    return names


def ask(model, library, precision="fp32", workload="transformer", **more):
    """Return advice that picks this setting on this machine, without trials."""
    require_module(library)
    question = {"libraries": library, "precisions": precision, "effort": "estimate", "device": "cpu"}
    return precadvisor.recommend(workload, model=model, **question | more)


def truth(program, x):
    net = program["net"]
    training, result = net.training, net.eval()(x).detach()
    net.train(training)
    return result


def test_an_edited_module_is_never_served_by_its_old_export(program, torch, tmp_path):
    net, x = program["net"], program["x"]
    old = ask(net, "onnxruntime", sample=x)
    function = old.function()
    for _ in range(5):  # The next call is not due for a regular check.
        torch.testing.assert_close(function(x), truth(program, x))
    with pytest.warns(RuntimeWarning, match="another branch"):
        torch.testing.assert_close(function(long := torch.randn(4, 40, 8)), truth(program, long))
    assert net.training
    assert not net.norm.num_batches_tracked

    built = {folder: (folder / ".seconds").stat().st_mtime_ns for folder in kept_builds()}
    ask(net, "onnxruntime", sample=x).function(check=False)
    assert {folder: (folder / ".seconds").stat().st_mtime_ns for folder in kept_builds()} == built

    program["activation"] = torch.tanh
    torch.testing.assert_close(function(x), truth(program, x))
    with pytest.raises(NoAnswer, match="as it is now"):
        old.save(tmp_path / "stale")
    assert not os.listdir(tmp_path)
    folder = ask(net, "onnxruntime", sample=x).save(tmp_path / "new")
    torch.testing.assert_close(precadvisor.load(folder)(x), truth(program, x))
    assert sorted(os.listdir(folder)) == ["advice.json", "model.onnx", "run.py"]


@pytest.mark.parametrize(
    "edit", ["net.norm.eps = 5.0", "net.layer.register_forward_hook(lambda layer, inputs, y: y * y)"]
)
def test_a_function_sees_an_edit_to_one_of_torchs_own_layers_at_once(program, torch, edit):
    x = program["x"]
    function = ask(program["net"], "torch", sample=x).function()
    for _ in range(5):  # The next call is not due for a regular check.
        function(x)
    exec(edit, program)
    with pytest.warns(RuntimeWarning):
        torch.testing.assert_close(function(x), truth(program, x))


def test_tvm_keeps_a_branch_on_values_and_function_serves_other_sizes(torch):
    class Net(torch.nn.Linear):
        def forward(self, x):
            assert x.shape[2] == 8
            return super().forward(x / 255 if x.max() > 2 else x)

    net, x = Net(8, 8), torch.rand(2, 3, 8)
    advice = ask(net, "tvm", sample=x)
    stock = next(each for each in advice.candidates if each.variant is None)
    function = replace(advice, best=stock).function()
    torch.testing.assert_close(function._fast(x), net(x))
    with pytest.raises(ValueError, match="another branch"):
        function._fast(x * 255)
    with pytest.warns(RuntimeWarning):
        torch.testing.assert_close([function(x * 255), function(x[:1])], [net(x * 255), net(x[:1])])


def test_a_module_that_branches_on_values_is_not_calibrated(torch):
    class Net(torch.nn.Conv2d):
        def forward(self, x):
            return super().forward(x / 255 if x.max() > 2 else x)

    advice = ask(Net(3, 4, 3), "onnxruntime", "int8", "cnn", sample=torch.rand(2, 3, 8, 8), tolerance=0.1)
    with pytest.raises(NoAnswer, match="branches on values"):
        advice.function()


def in_fp16(net, x):
    trials = {"torch fp16": 1e-4}
    advice = advise("transformer", trials, model=net, sample=x, on="Graviton3", libraries="torch")
    assert advice.precision == "fp16"
    return advice


def test_an_fp16_pick_falls_back_where_it_overflows(torch):
    class Length(torch.nn.Linear):
        def forward(self, x):
            x -= 1
            return super().forward((x * x).sqrt())

    torch.manual_seed(0)
    net, x = Length(8, 8), torch.randn(4, 3, 8)
    advice = in_fp16(net, x)
    function = advice.function()
    assert 0 < (function(x) - net(x.clone())).abs().max() < 1e-2
    assert isinstance(function(x.numpy()), np.ndarray)
    with pytest.warns(RuntimeWarning, match="infinity or NaN"):
        torch.testing.assert_close(function(x * 1000), net(x * 1000))
    assert not advice.function(check=False)(x * 1000).isfinite().all()


def test_a_bf16_pick_falls_back_where_rounding_gives_infinity_between_checks(torch):
    class Net(torch.nn.Linear):
        def forward(self, p):
            return super().forward(torch.log(1 - p))

    torch.manual_seed(0)
    net, p = Net(512, 8), torch.rand(4, 512) / 2
    function = ask(net, "torch", "bf16", sample=p, tolerance=0.05).function()
    for _ in range(5):  # The next call is not due for a regular check.
        function(p)
    p[0, 1] = 0.9995  # It rounds to 1, and is not among the values whose magnitudes are read.
    with pytest.warns(RuntimeWarning, match="infinity or NaN"):
        torch.testing.assert_close(function(p), net(p).detach())


def test_a_16_bit_module_whose_layers_check_their_types_can_be_the_reference(torch):
    net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LSTM(8, 8)).half()
    x = torch.randn(4, 6, 8).half()
    torch.testing.assert_close(ask(net, "torch", sample=x).function()(x), net(x), atol=2e-3, rtol=0)


def test_a_function_does_not_keep_the_users_weights_alive(torch):
    net, x = torch.nn.Linear(8, 8), torch.randn(4, 3, 8)
    function, wanted, weight = in_fp16(net, x).function(), net(x * 1e6).detach(), weakref.ref(net.weight)
    function(x)
    del net
    gc.collect()
    assert weight() is None
    with pytest.warns(RuntimeWarning):
        torch.testing.assert_close(function(x * 1e6), wanted)


def test_an_onnx_files_function_is_checked_and_leaves_no_copy(tmp_path, monkeypatch):
    save_cnn(path := tmp_path / "net.onnx")
    (scratch := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    advice = ask(path, "openvino", workload="cnn")
    function = advice.function()
    assert not list(scratch.rglob("model.*"))
    np.testing.assert_allclose(function(np.ones((3, 3, 8, 8), "float32")), 1080)

    x = np.random.default_rng(0).standard_normal((1, 3, 8, 8), np.float32)
    quantised = ask(path, "onnxruntime", "int8", "cnn", tolerance=0.1).function()
    with pytest.warns(RuntimeWarning, match="over the tolerance"):
        np.testing.assert_allclose(quantised(x * 1000), function(x * 1000), rtol=1e-3, atol=1)

    save_cnn(path, loudness=2)
    with pytest.raises(NoAnswer, match="have changed since"):
        advice.function()


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def hub_file(tmp_path):
    """As in Hugging Face's cache, the model and its weights are both links to files with other names."""
    require_module("onnx")
    (snapshot := tmp_path / "snapshots" / "main").mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    save_two_inputs(snapshot / "model.onnx")
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(tmp_path / "blobs" / str(number))
        file.symlink_to(f"../../blobs/{number}")
    return snapshot / "model.onnx"


def test_weights_behind_a_link_are_tried_saved_and_tuned(hub_file, tmp_path, tmp_path_factory):
    require_module("openvino")
    before, x = contents(tmp_path), (np.ones((2, 3, 8, 8), "float32"), np.ones((2, 64, 1, 1), "float32"))
    advice = ask(hub_file, "onnxruntime", "fp32,fp16", "cnn", libraries=None, effort="quick", timeout=200)
    for library in ("onnxruntime", "openvino"):
        own = replace(advice, best=advice.best_by_library[library])
        assert own.best.evidence == "measured"
        np.testing.assert_allclose(precadvisor.load(own.save(tmp_path_factory.mktemp("saved")))(*x), 27)
    assert not [c for c in advice.candidates if c.status == "failed"]
    assert precadvisor.tune(hub_file, [x], device="Tesla T4").best
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("library", "precision"), [("onnxruntime", "int8"), ("openvino", "fp32")])
def test_a_snippet_reads_weights_behind_a_link(hub_file, library, precision):
    names = {}
    exec(ask(hub_file, library, precision, "cnn", tolerance=0.1).snippet, names)
    np.testing.assert_allclose(names["outputs"][0], 27, rtol=0.05)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_an_onnx_runtime_snippet_overwrites_nothing(tmp_path, monkeypatch, precision):
    monkeypatch.chdir(tmp_path)
    save_cnn(path := tmp_path / f"model.{precision}.onnx")
    before, advice = contents(tmp_path), ask(path, "onnxruntime", precision, "cnn", tolerance=0.1)
    exec(advice.snippet, {})
    assert contents(tmp_path) == before
    assert "int8.onnx" not in advice.usage


# Each library's import is stopped before it runs, so nothing can be sent.
STOPPED_AT_IMPORT = """
import os, sys
class Stop:
    def find_spec(self, name, *_):
        if name in ("onnxruntime", "openvino", "nncf"):
            if name == "onnxruntime":
                print("quiet" if os.getenv("ORT_DISABLE_TELEMETRY") == "1" else "loud")
            else:
                print("quiet" if sys.modules.get("openvino_telemetry", 1) is None else "loud")
            sys.stdout.flush()
            os._exit(0)
sys.meta_path.insert(0, Stop())
"""


@pytest.mark.parametrize(("library", "precision"), [("onnxruntime", "fp16"), ("openvino", "int8")])
def test_telemetry_is_off_before_a_runtime_is_imported(tmp_path, monkeypatch, library, precision):
    require_module("nncf")
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    save_cnn(path := tmp_path / "net.onnx")
    snippet = ask(path, library, precision, "cnn", tolerance=0.1).snippet
    folder = ask(path, library, workload="cnn").save(tmp_path / "saved")
    in_process = f"from tests.advice.cases import *\nmake_case('cnn', on='Zen 3').runners[{library!r}].load()"
    for name in ("CI", "ORT_DISABLE_TELEMETRY"):
        monkeypatch.delenv(name, raising=False)
    for code in (snippet, f"import runpy; runpy.run_path({str(folder / 'run.py')!r})['load']()", in_process):
        command = [sys.executable, "-c", STOPPED_AT_IMPORT + code]
        assert subprocess.check_output(command, text=True).strip() == "quiet", code


def test_a_gpu_folder_does_not_fall_back_to_the_cpu(tmp_path):
    require_module("onnxruntime")
    from precadvisor.runners.signature import Parameter, Signature

    save_cnn(tmp_path / "model.onnx")
    values = {"providers": [("CUDAExecutionProvider", {"device_id": 99})]}
    signature = Signature([Parameter("x", "float32", [None, 3, 8, 8])], 1, 0)
    signature.write_runner(tmp_path, "onnxruntime", ["gpu"], **values)
    with pytest.warns(), pytest.raises(RuntimeError, match="CUDA provider did not load"):
        folder_code(tmp_path).load()


def test_a_folder_counts_its_threads_where_it_is_loaded(tmp_path, monkeypatch):
    save_cnn(path := tmp_path / "net.onnx")
    folder = ask(path, "onnxruntime", workload="cnn").save(tmp_path / "saved")
    folder_code(folder).load()
    runtime, counts = sys.modules["onnxruntime"], []
    session = runtime.InferenceSession

    def counting(path, options, **more):
        counts.append(options.intra_op_num_threads)
        return session(path, options, **more)

    monkeypatch.setattr(runtime, "InferenceSession", counting)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    for allowed, quota in (8, "max 100000"), (3, "max 100000"), (8, "500000 100000"):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, n=allowed: range(n), raising=False)
        monkeypatch.setattr("pathlib.Path.read_text", lambda _, text=quota: text)
        folder_code(folder).load()
    assert counts == [0, 3, 5]


def test_a_torch_folder_warns_where_bf16_is_emulated(torch, tmp_path, monkeypatch, recwarn):
    net, x = torch.nn.Linear(8, 8), torch.ones(2, 3, 8)
    folder = ask(net, "torch", "bf16", sample=x, tolerance=0.05).save(tmp_path / "saved")
    for native in (True, False):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda n=native: {"amx_bf16": n}, raising=False)
        torch.testing.assert_close(precadvisor.load(folder)(x), net(x), atol=0.05, rtol=0)
        assert any("only emulates BF16" in str(each.message) for each in recwarn) != native


def test_an_openvino_folder_runs_fp32_where_bf16_is_emulated(tmp_path, monkeypatch):
    save_cnn(path := tmp_path / "net.onnx", loudness=1.001)
    advice = ask(path, "openvino", "bf16", "cnn")
    if advice.best is None:
        pytest.skip("needs a CPU with BF16")
    folder, x = advice.save(tmp_path / "saved"), np.ones((1, 3, 8, 8), "float32")
    precadvisor.load(folder)
    monkeypatch.setattr(sys.modules["openvino"].Core, "get_property", lambda *_: ["FP32", "INT8"])
    with pytest.warns(UserWarning, match="no BF16 arithmetic"):
        np.testing.assert_allclose(precadvisor.load(folder)(x), 1081.08, rtol=1e-6)


def test_a_torch_folder_sets_tf32_only_during_a_call(torch, tmp_path):
    from precadvisor.libraries.torch.export import Export
    from tests.advice.cases import make_case

    net, x = torch.nn.Linear(8, 8), np.ones((2, 3, 8), "float32")
    runner = make_case("transformer", model=net, sample=x, on="A100").runners["torch"]
    export = Export(net, net, [(None, x)], "cpu")
    runner._module = type("Loaded", (), {"save": lambda *given: export.as_program(given[-1])})()
    runner.write_files(runner.setting("tf32"), type("TrialInputs", (), {"operands": ()}), tmp_path)
    (code := folder_code(tmp_path)).DEVICE, seen = "cpu", []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if "linear" in str(function):
                seen.append(torch.backends.cuda.matmul.allow_tf32)
            return function(*args, **(kwargs or {}))

    model = code.load()
    with Spy():
        model(x)
    assert (seen, torch.backends.cuda.matmul.allow_tf32) == ([True], False)


def test_the_cpu_trial_of_a_model_over_2_gb_shows_overflow(tmp_path):
    require_module("onnxruntime")
    import onnx.parser

    from precadvisor.runners.base import TrialInputs
    from tests.advice.cases import make_case

    text = """<ir_version: 8, opset_import: ["": 17]> g (float[n, 64] x) => (float[n, 64] y) {
        a = MatMul(x, w)  b = Mul(a, a)  y = Sqrt(b) }"""
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(64, dtype="float32"), "w"))
    onnx.save(model, path := tmp_path / "net.onnx")
    runner = make_case("transformer", model=path, on="Zen 3").runners["onnxruntime"]
    runner.workload = replace(runner.workload, model=runner.workload.model._replace(parameters=6e8))
    runner.load()
    runner.build(setting := runner.setting("fp16"), [], tmp_path)
    run = runner.prepare(setting, TrialInputs([("x", np.full((1, 64), 1000, "float32"))], None, tmp_path))
    assert np.isinf(run.output((run.checked_call or run.call)())[0]).all()
