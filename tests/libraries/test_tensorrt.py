"""TensorRT's build steps and saved folder, with a stand-in that has each release's own names."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import pytest

from precadvisor.advice.conclude import conclude
from precadvisor.core.setting import Setting
from precadvisor.core.trial import Installation
from precadvisor.libraries import tensorrt as library
from precadvisor.runners.saved import folder_code
from tests.advice.cases import candidate, make_case, rules_of
from tests.fakes.tensorrt import cuda_driver, tensorrt_module
from tests.optional import require, require_module
from tests.workloads.networks import save_cnn, save_two_inputs

CALLS = [[(None, np.ones((1, 3, 8, 8), np.float32))]] * 2


def save_text(path, graph, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    onnx.save(model, path)
    return path


def save_narrow(path, precision):
    if precision == "fp16":
        graph = "g (float16[n,3,8,8] x) => (float16[n,4,6,6] y) { y = Conv(x, w) }"
        return save_text(path, graph, w=np.ones((4, 3, 3, 3), np.float16))
    graph = """g (float[n,3,8,8] x) => (float[n,4,6,6] y) {
        q = QuantizeLinear(x, scale, zero)
        a = DequantizeLinear(q, scale, zero)
        b = DequantizeLinear(w, scale, zero)
        y = Conv(a, b)
    }"""
    return save_text(path, graph, w=np.ones((4, 3, 3, 3), np.int8), scale=np.float32(0.1), zero=np.int8(0))


def case_with(version, **question):
    case = make_case("cnn", on="RTX 4090", libraries="tensorrt", **question)
    case.installations["tensorrt"] = Installation(version)
    return case


def _convert(path):
    """Treat the file as ModelOpt 0.49 does."""
    model = onnx.load(path)
    onnx.save(model, path.replace(".onnx", "_static.onnx"))
    Path(path).write_bytes(b"rewritten")
    model.doc_string = f"converted, with telemetry off: {os.environ.get('ORT_DISABLE_TELEMETRY')}"
    return model


@pytest.fixture
def install(monkeypatch, tmp_path, tmp_path_factory):
    """Return a function that installs the stand-ins for a major release, and returns TensorRT's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")

    def quantize(path, *, quantize_mode, calibration_data, output_path):
        onnx.save(_convert(path), output_path)

    def convert_to_mixed_precision(path, *, low_precision_type, keep_io_types):
        return _convert(path)

    def install(major):
        modules = {
            "tensorrt": tensorrt_module(major),
            "cupy": SimpleNamespace(asarray=lambda x: SimpleNamespace(data=SimpleNamespace(ptr=1))),
            "cuda.bindings": SimpleNamespace(driver=cuda_driver()),
            "modelopt.onnx.autocast": SimpleNamespace(convert_to_mixed_precision=convert_to_mixed_precision),
            "modelopt.onnx.quantization": SimpleNamespace(quantize=quantize),
        }
        for name, module in modules.items():
            monkeypatch.setitem(sys.modules, name, module)
        return modules["tensorrt"]

    return install


def test_the_stand_in_has_the_names_of_the_real_bindings():
    """TensorRT for RTX has the interface of TensorRT 11."""
    require_module("tensorrt_rtx")
    code = "import tensorrt_rtx as t, tests.fakes.tensorrt as f; print(*f.unknown_names(11, t))"
    done = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True)
    assert done.split() == []


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16", "int8", "fp8"])
@pytest.mark.parametrize("major", [7, 8, 10, 11])
def test_the_steps_build_what_is_asked_or_refuse_and_overwrite_nothing(major, precision, install, tmp_path):
    trt = install(major)
    save_two_inputs(tmp_path / "net.onnx")
    path = (tmp_path / "net.onnx").rename(tmp_path / "Net.ONNX")
    np.savez("calibration.npz", x=np.ones((3, 3, 8, 8)), gain=np.ones((3, 64, 1, 1)))
    for name in ("model.engine", f"model.{precision}.onnx"):
        (tmp_path / name).write_text("mine")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    code = str(
        case_with(f"{major}.2", model=path)
        .runners["tensorrt"]
        .snippet(Setting("tensorrt", precision), "python")
    )
    if major < 9 and precision in ("bf16", "fp8"):
        with pytest.raises(SystemExit, match=f"{precision.upper()} needs TensorRT"):
            exec(code, {})
        return
    exec(code, scope := {})
    scope.clear()
    flagged = major < 11 and precision in ("fp16", "bf16", "int8")
    assert trt._built.flags == (
        set() if precision == "fp32" else {"TF32", precision.upper()} if flagged else {"TF32"}
    )
    assert trt._built.batches == (3 if flagged and precision == "int8" else 0)
    converted = not flagged and precision not in ("fp32", "tf32")
    assert trt._built.model.doc_string == ("converted, with telemetry off: 1" if converted else "")
    (tmp_path / "new-model.engine").unlink()
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    assert os.listdir(tempfile.gettempdir()) == []


@pytest.mark.parametrize("major", [8, 10, 11])
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_narrow_file_is_advised_and_built_as_it_is(precision, major, install, tmp_path):
    trt, case = install(major), case_with(f"{major}.6", model=save_narrow(tmp_path / "net.onnx", precision))
    advice, runner = conclude(case), case.runners["tensorrt"]
    assert [c.precision for c in advice.candidates if c.status != "unsupported"] == [precision]
    assert (advice.precision, runner.can_try(runner.default())) == (precision, True)
    (folder := tmp_path / "build").mkdir()
    runner.build(runner.default(), CALLS, folder)
    assert (precision.upper() in trt._built.flags) == (major < 11)
    assert (trt._built.batches, trt._built.model.doc_string) == (0, "")


def test_bf16_is_refused_before_tensorrt_9():
    rows = [candidate(conclude(case_with(version)), "tensorrt bf16") for version in ("8.6.1", "10.4")]
    assert [row.status for row in rows] == ["unsupported", "ok"]
    assert "needs TensorRT 9" in rules_of(rows[0])["tensorrt-new-type"].message


def test_tensorrt_11_without_modelopt_gets_a_command_that_keeps_our_onnx(monkeypatch):
    monkeypatch.setattr(library, "find_spec", lambda name: None)
    advice = conclude(case_with("11.4"))
    fix = rules_of(advice)["tensorrt-modelopt"].fix
    assert (fix.split()[:3], "[" in fix) == (["pip", "install", "nvidia-modelopt"], False)
    assert rules_of(candidate(advice, "tensorrt fp16"))["tensorrt-converter"].fix == fix
    assert "tensorrt-modelopt" not in rules_of(conclude(case_with("10.4")))
    monkeypatch.setattr(library, "find_spec", lambda name: True)
    assert "tensorrt-modelopt" not in rules_of(conclude(case_with("11.4")))


def test_a_saved_folder_gives_the_outputs_in_the_files_order(install, tmp_path):
    install(10)
    graph = "g (float[n,3,8,8] x) => (float[n,3,8,8] z, float[n,3,8,8] a) { a = Neg(x) z = Add(x, x) }"
    runner = case_with("10.4", model=save_text(tmp_path / "net.onnx", graph)).runners["tensorrt"]
    (folder := tmp_path / "build").mkdir()
    runner.build(runner.default(), CALLS, folder)
    runner.write_runner(runner.default(), folder)
    outputs = folder_code(folder).load()(np.ones((1, 3, 8, 8), np.float32))
    assert [float(output.mean()) for output in outputs] == [2, -1]


@pytest.mark.parametrize("major", [8, 10, 11])
def test_the_cpp_steps_calibrate_only_a_file_without_scales(major, tmp_path):
    require(shutil.which("g++"), "g++")
    save_cnn(tmp_path / "wide.onnx")
    for path in (tmp_path / "wide.onnx", save_narrow(tmp_path / "narrow.onnx", "int8")):
        source = case_with("1", model=path).runners["tensorrt"].snippet(Setting("tensorrt", "int8"), "cpp")
        lines = "\n".join(line for line in str(source).splitlines() if not line.startswith("#include"))
        command = ["g++", "-E", "-x", "c++", f"-DNV_TENSORRT_MAJOR={major}", "-DNV_TENSORRT_MINOR=2", "-"]
        code, wide = subprocess.check_output(command, input=lines, text=True), path.stem == "wide"
        found = ("BuilderFlag::kINT8" in code, "Calibrator" in code, str(path.name) in code)
        assert found == (major < 11, wide and major < 11, major < 11 or not wide)


@pytest.mark.parametrize(("precision", "kind"), [("int8", np.int8), ("fp8", ml_dtypes.float8_e4m3fn)])
def test_a_file_that_quantises_its_wide_weights_is_narrow(precision, kind, tmp_path):
    """ModelOpt writes such files."""
    graph = """g (float[n,3,8,8] x) => (float[n,4,6,6] y) {
        q = QuantizeLinear(x, scale, zero)
        a = DequantizeLinear(q, scale, zero)
        r = QuantizeLinear(w, scale, zero)
        b = DequantizeLinear(r, scale, zero)
        y = Conv(a, b)
    }"""
    weights = {"w": np.ones((4, 3, 3, 3), np.float32), "scale": np.float32(0.1), "zero": np.zeros((), kind)}
    advice = conclude(case_with("10.4", model=save_text(tmp_path / "net.onnx", graph, **weights)))
    assert (advice.precision, "calibrat" in advice.snippet, "modelopt" in advice.snippet) == (
        precision,
        False,
        False,
    )
