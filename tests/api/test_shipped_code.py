"""What is timed is what is shipped: trials, functions, snippets and saved folders run the same code."""

import ast
import builtins
import pickle
import shutil
import symtable
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import precadvisor
from precadvisor.core.setting import Setting
from precadvisor.runners.base import TrialInputs
from precadvisor.runners.inlining import inline_imports
from precadvisor.runners.saved import folder_code
from precadvisor.runners.threads import usable_threads
from tests.advice.cases import make_case
from tests.optional import require_module
from tests.workloads.networks import save_cnn

pytestmark = pytest.mark.timeout(600)
IMAGES = np.ones((1, 3, 8, 8), "float32")


def definitions(code):
    """Return the source of each top-level function and class, by name."""
    found = (node for node in ast.parse(code).body if isinstance(node, ast.FunctionDef | ast.ClassDef))
    return {node.name: ast.unparse(node) for node in found}


def undefined_names(code):
    """Return the global names that the code reads and never defines."""

    def read_in(table):
        own = {each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced()}
        return own.union(*map(read_in, table.get_children()))

    top = symtable.symtable(code, "code", "exec")
    defined = {each.get_name() for each in top.get_symbols() if each.is_assigned() or each.is_imported()}
    return read_in(top) - defined - {*vars(builtins), "__file__"}


def test_an_import_is_replaced_by_its_source_and_only_what_that_uses():
    code = inline_imports("from precadvisor.runners.threads import usable_threads\n\nn = usable_threads()\n")
    exec(code, names := {})
    assert "precadvisor" not in code
    assert names["n"] == usable_threads()
    session = inline_imports("from precadvisor.libraries.onnxruntime.sessions import open_session\n")
    assert list(definitions(session)) == ["import_quietly", "usable_threads", "open_session"]
    assert "def open_session(model, providers, options=None):" in session


@pytest.mark.parametrize("device", ["A100", "Zen 4", "Arc A770", "MI300X"])
@pytest.mark.parametrize("workload", ["cnn", "transformer"])
def test_every_snippet_is_complete_without_precadvisor(workload, device):
    case = make_case(workload, on=device)
    for library in ("torch", "onnxruntime", "openvino"):
        for setting in case.runners[library].settings():
            code = str(case.runners[library].snippet(setting, "python"))
            assert ("precadvisor" in code, undefined_names(code)) == (False, set()), setting
            ast.parse(code, feature_version=(3, 8))


@pytest.mark.parametrize(
    ("library", "precision", "opener", "function"),
    [
        ("onnxruntime", "fp32", "InferenceSession", "SessionFunction"),
        ("openvino", "fp32", "Core.compile_model", "ModelFunction"),
    ],
)
def test_a_runtime_is_opened_alike_by_the_trial_the_folder_and_the_snippet(
    library, precision, opener, function, tmp_path, monkeypatch
):
    require_module(library)
    save_cnn(path := tmp_path / "net.onnx")
    runner, opened = make_case("cnn", model=path, on="Zen 3").runners[library], []
    runner.load()
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: [0], raising=False)
    real = eval(f"runtime.{opener}", {"runtime": __import__(library)})

    def spy(*args, **kwargs):
        if library == "openvino":
            opened.append((str(args[1].input().partial_shape), args[2], dict(args[3])))
        else:
            spinning = args[1].get_session_config_entry("session.force_spinning_stop")
            opened.append((args[1].intra_op_num_threads, spinning, kwargs))
        return real(*args, **kwargs)

    monkeypatch.setattr(f"{library}.{opener}", spy)
    setting, given = runner.setting(precision), TrialInputs([("x", IMAGES)], None)
    runner.prepare(setting, given).call()
    runner.write_files(setting, given, tmp_path)
    folder_code(tmp_path).load()(IMAGES)
    exec(snippet := str(runner.snippet(setting, "python")), {})
    assert opened == [opened[0]] * 3
    assert definitions(snippet)[function] == definitions((tmp_path / "run.py").read_text())[function]


@pytest.mark.parametrize(
    ("precision", "options"),
    [
        ("tf32", ("cuda_graph",)),
        ("fp32", ("cuda_graph", "compiled")),
        ("bf16", ("autocast", "channels_last", "cuda_graph")),
        ("bf16", ("compiled",)),
    ],
)
def test_a_torch_setting_runs_alike_in_the_trial_the_folder_and_the_snippet(
    precision, options, tmp_path, monkeypatch
):
    require_module("torch")
    import torch

    net, setting = torch.nn.Conv2d(3, 4, 3), Setting("torch", precision, options)
    runner = make_case("cnn", model=net, sample=IMAGES, on="A100").runners["torch"]
    on_cpu = make_case("cnn", model=net, sample=IMAGES, on="Zen 3").runners["torch"]
    on_cpu.load()
    runner._module, compiled = on_cpu._module, []
    monkeypatch.setattr("precadvisor.libraries.torch.networks.device_name", lambda _: "cpu")
    runner.write_files(setting, TrialInputs([(None, IMAGES)], None), tmp_path)
    monkeypatch.setattr(torch, "compile", lambda module, **how: compiled.append(how) or module)

    def observe(start):
        """Return how a pass was compiled, which steps ran around it, and its result."""
        compiled.clear()
        run, steps = start(), set()

        def note(frame, event, _):
            if event == "call":
                steps.add(frame.f_code.co_name)
                steps.add(type(frame.f_locals.get("self")).__name__)

        sys.setprofile(note)
        try:
            result = run()
        finally:
            sys.setprofile(None)
        return list(compiled), steps & {"ForwardPass", "CudaGraphs", "using_tf32", "autocast"}, result

    x, snippet = torch.from_numpy(IMAGES), str(runner.snippet(setting, "python"))
    exec(snippet, names := {})
    trial = observe(lambda: runner.prepare(setting, TrialInputs([(None, IMAGES)], None)).call)
    assert (len(trial[0]), "CudaGraphs" in trial[1]) == ("compiled" in options, "cuda_graph" in options)
    folder = observe(lambda: partial(folder_code(tmp_path).load(), x))
    for shipped in folder, observe(lambda: partial(names["prepare"](net, x), x)):
        assert shipped[:2] == trial[:2]
        torch.testing.assert_close(shipped[2], trial[2], rtol=0, atol=0)
    saved = definitions((tmp_path / "run.py").read_text())
    assert definitions(snippet)["make_forward_pass"] == saved["make_forward_pass"]


def test_a_compiled_torch_folder_takes_other_sizes(tmp_path, monkeypatch):
    require_module("torch")
    import torch

    net, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Softmax(1)), np.ones((2, 5, 8), "float32")
    runner = make_case("transformer", model=net, sample=x, on="Zen 3").runners["torch"]
    runner.load()
    runner.write_files(Setting("torch", "fp32", ("compiled",)), TrialInputs([(None, x)], None), tmp_path)
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda module: real(module, backend="aot_eager"))  # It is quick.
    model = folder_code(tmp_path).load()
    for shape in (2, 5, 8), (3, 7, 8), (4, 9, 8), (1, 3, 8):
        torch.testing.assert_close(model(other := torch.randn(shape)), net(other))


def test_a_torch_snippet_keeps_the_modules_of_a_mixed_setting_wide():
    require_module("torch")
    import torch

    net, x = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)), torch.ones(1, 2)
    setting = Setting("torch", "bf16", overrides=(("1", "fp32"),))
    exec(str(make_case("transformer", on="Zen 4").runners["torch"].snippet(setting, "python")), names := {})
    run = names["prepare"](net, x)
    assert [layer.weight.dtype for layer in run.function] == [torch.bfloat16, torch.float32]
    torch.testing.assert_close(run(x), net(x), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    "setting", [Setting("torch", "bf16", ("autocast",)), Setting("torch", "fp32")], ids=str
)
def test_an_applied_module_can_be_pickled_and_compiled_by_its_user(setting):
    require_module("torch")
    import torch

    from precadvisor.libraries.torch.apply import convert

    applied, x = convert(torch.nn.Linear(4, 4), setting, "cpu", False), torch.ones(2, 4)
    for other in pickle.loads(pickle.dumps(applied)), torch.compile(applied, backend="eager"):
        torch.testing.assert_close(other(x), applied(x))


def test_a_folder_of_the_last_release_still_loads(tmp_path):
    require_module("onnxruntime")
    for file in (Path(__file__).parent / "released_folder").iterdir():
        shutil.copy(file, tmp_path / file.name.removesuffix(".txt"))
    save_cnn(tmp_path / "model.onnx")
    np.testing.assert_allclose(precadvisor.load(tmp_path)(IMAGES), 1080)
