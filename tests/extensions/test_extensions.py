"""A library and a kind of device are each one new file, and its name in a registry."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import precadvisor
from precadvisor.core.resources import DATABASE, PROBES
from tests.optional import require_module

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    root = tmp_path_factory.mktemp("extended")
    package = shutil.copytree(Path(precadvisor.__file__).parent, root / "precadvisor")
    for folder in (DATABASE, PROBES):
        shutil.copytree(folder, root / folder.name)

    def add(source, folder, imported, old, new):
        shutil.copy(HERE / source, package / folder / "toy.py")
        registry = package / folder / "__init__.py"
        text = registry.read_text(encoding="utf-8")
        assert text.count(old) == 1
        registry.write_text(f"{imported}\n{text.replace(old, new)}", encoding="utf-8")

    backend = "from precadvisor.backends.toy import ToyBackend"
    add("toy_backend.py", "backends", backend, "(HOST, ", "(HOST, ToyBackend(), ")
    add(
        "toy_library.py",
        "libraries",
        "from precadvisor.libraries import toy",
        "_MODULES = (",
        "_MODULES = (toy, ",
    )
    with (package / "trials" / "timing.py").open("a") as file:  # A busy test machine must keep its trials.
        file.write("_UNRELIABLE_SPREAD = float('inf')\n")
    return root


@pytest.fixture
def run(extended, tmp_path):
    def command(*words):
        environment = os.environ | {"PYTHONPATH": str(extended), "TOY_BUILD_LOG": str(tmp_path / "log")}
        line = [sys.executable, "-m", "precadvisor", *map(str, words), "--json"]
        return json.loads(subprocess.check_output(line, cwd=extended, env=environment))

    return command


@pytest.fixture
def model(tmp_path):
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", 8, 64]) for name in "xy")
    weights = numpy_helper.from_array(np.random.default_rng(0).standard_normal((64, 64), np.float32), "w")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "one", [x], [y], [weights])
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]),
        tmp_path / "m.onnx",
    )
    return ["--workload", "transformer", "--model", tmp_path / "m.onnx", "--timeout", "200"]


def measured(advice):
    return {(c["library"], c["precision"]): c for c in advice["candidates"] if c["evidence"] == "measured"}


def test_the_new_device_is_found_probed_and_advised_on_for_an_operation(run, tmp_path):
    question = ("recommend", "--workload", "gemm", "--shape", "48x48x48", "--library", "toy")
    advice = run(*question)
    assert advice["device"] == {"id": "toy:0", "kind": "toy", "name": "Toy One"}
    assert (advice["best"]["evidence"], advice["best"]["error_evidence"]) == ("measured", "measured")
    assert 1e-8 < advice["best"]["error"] < 1e-6
    assert advice["snippet"] == "print('toy fp32')"
    assert run(*question)["best"] == advice["best"]

    (tmp_path / "profile.json").write_text(json.dumps(run("probe", "--device", "toy")))
    elsewhere = run(*question, "--device", tmp_path / "profile.json")["best"]
    assert (elsewhere["evidence"], elsewhere["seconds"]) == ("recorded", advice["best"]["seconds"])


def test_a_model_is_measured_on_the_new_device(run, model):
    advice = run("recommend", *model, "--device", "toy:0")
    assert (advice["device"]["id"], advice["best"]["evidence"]) == ("toy:0", "measured")
    assert measured(advice).keys() == {("toy", "fp32"), ("toy", "fp16")}


def test_two_libraries_meet_on_one_model_and_share_its_reference(run, model):
    require_module("onnxruntime")
    limits = ("--precision", "fp32,fp16", "--library", "toy,onnxruntime")
    found = measured(run("recommend", *model, "--device", "cpu", *limits))
    assert {library for library, _ in found} == {"toy", "onnxruntime"}
    assert found["toy", "fp32"]["error_evidence"] == found["toy", "fp16"]["error_evidence"] == "measured"
    assert found["toy", "fp32"]["error"] < 1e-6 < 1e-4 < found["toy", "fp16"]["error"] < 1e-3


def test_a_build_is_made_once_until_it_is_refreshed_or_cleared(run, tmp_path):
    def builds_after(shape, *flags):
        run("recommend", "--workload", "gemm", "--library", "toy", "--shape", shape, *flags)
        return len((tmp_path / "log").read_text().splitlines())

    assert [builds_after("8x8x8"), builds_after("9x9x9"), builds_after("9x9x9", "--refresh")] == [2, 2, 4]
    shown = run("cache")
    assert (shown["builds"], shown["build_bytes"] > 0) == (2, True)
    assert run("cache", "clear")["builds"] == 0
    assert builds_after("8x8x8") == 6
