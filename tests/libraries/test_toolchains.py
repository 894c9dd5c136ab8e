import ast
import json
import platform
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

import precadvisor
from precadvisor.artifacts import inspect
from precadvisor.catalog.facts.cpus import known_cores
from precadvisor.catalog.facts.toolchains import cpu_target
from precadvisor.runners.saved import folder_code
from tests.artifacts.tvm_kernel import compile_fp16_kernel
from tests.optional import require, require_module
from tests.workloads.networks import finding, save_cnn, save_two_inputs

CPUINFO = "processor : 0\nFeatures : {}\nCPU implementer : {}\nCPU architecture: 8\nCPU part : {}\n"
XAVIER = CPUINFO.format("fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp", "0x4e", "0x004")
RASPBERRY_PI_4 = CPUINFO.format("fp asimd evtstrm crc32 cpuid", "0x41", "0xd08")


def tensorrt(device, **question):
    return precadvisor.recommend("cnn", device=device, libraries="tensorrt", **question)


def tvm_target(advice):
    [line] = [line for line in advice.snippet.splitlines() if line.startswith("TARGET = ")]
    return ast.literal_eval(line.removeprefix("TARGET = "))


def test_the_fp16_flag_pays_on_turing_and_silently_gives_fp32_on_pascal():
    devices = ["--device", "RTX 2080 Ti", "--device", "GTX 1050"]
    command = [
        sys.executable,
        "-m",
        "precadvisor",
        "compare",
        "--workload",
        "cnn",
        "--library",
        "tensorrt",
        *devices,
    ]
    turing, pascal = json.loads(subprocess.check_output([*command, "--json"]))["advice"]
    assert (turing["best"]["precision"], pascal["best"]["precision"]) == ("fp16", "fp32")
    assert all(candidate["evidence"] != "measured" for candidate in turing["candidates"])
    text = " ".join(subprocess.check_output(command, encoding="utf-8").split())
    assert "silently gives an FP32 engine" in text
    assert "INT8 is the fast type" in text
    assert tensorrt("GTX 1050", tolerance=0.1).precision == "int8"


@pytest.mark.parametrize(
    ("device", "last"), [("GTX 970", "8.5.3"), ("GTX 1050", "8.6"), ("Tesla V100", "10.4")]
)
def test_an_old_gpu_gets_its_last_release_and_no_steps_for_11(device, last):
    advice = tensorrt(device)
    assert f"TensorRT {last} is the last" in finding(advice, "tensorrt-release")
    assert "does not move" in finding(advice, "tensorrt-portability")
    assert "modelopt" not in advice.snippet


BUILD_WITH_RTX = """
import pathlib, sys, tensorrt_rtx as rtx
rtx.__version__, sys.modules["tensorrt"] = "11", rtx
from precadvisor.core.setting import Setting
from tests.advice.cases import make_case
runner, folder = make_case("cnn", model=sys.argv[1], batch=2).runners["tensorrt"], pathlib.Path(sys.argv[2])
runner.build(Setting("tensorrt", "tf32"), [], folder)
runner.write_runner(Setting("tensorrt", "tf32"), folder)
"""


def test_a_trial_builds_an_engine_from_two_inputs_and_external_weights(tmp_path):
    """TensorRT for RTX has the interface of TensorRT 11, and builds without a GPU."""
    require(find_spec("tensorrt_rtx"), "tensorrt-rtx")
    (folder := tmp_path / "build").mkdir()
    save_two_inputs(path := tmp_path / "net.onnx")
    done = subprocess.run(
        [sys.executable, "-c", BUILD_WITH_RTX, path, folder], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert (folder / "model.engine").stat().st_size > 1000
    assert folder_code(folder).INPUTS == {"x": ("float32", (2, 3, 8, 8)), "gain": ("float32", (2, 64, 1, 1))}


@pytest.mark.parametrize(("major", "flag"), [(7, True), (8, True), (10, True), (11, False)])
def test_the_cpp_steps_set_the_flag_only_where_it_exists(major, flag):
    require(shutil.which("g++"), "g++")
    source = tensorrt("RTX 4090", precisions="fp16", language="cpp").snippet
    lines = "\n".join(line for line in source.splitlines() if not line.startswith("#include"))
    command = ["g++", "-E", "-x", "c++", f"-DNV_TENSORRT_MAJOR={major}", "-DNV_TENSORRT_MINOR=2", "-"]
    code = subprocess.check_output(command, input=lines, text=True)
    assert ("BuilderFlag::kFP16" in code) == flag
    assert ("buildEngineWithConfig" in code) == (major == 7)


def test_our_target_makes_tvm_emit_native_fp16_and_the_bare_one_does_not(tmp_path):
    advice = precadvisor.recommend("cnn", device=XAVIER, libraries="tvm")
    target = tvm_target(advice)
    assert advice.precision == "fp16"
    assert "+fullfp16" in target["mattr"]
    assert "+dotprod" not in target["mattr"]
    assert "-march=armv8.2-a+fp16." in finding(advice, "tvm-target")

    compile_fp16_kernel(target, tmp_path / "ours.o")
    compile_fp16_kernel({"kind": "llvm", "mtriple": target["mtriple"]}, tmp_path / "bare.o")
    assert inspect(tmp_path / "ours.o").dominant_precision == "fp16"
    assert inspect(tmp_path / "bare.o").dominant_precision == "fp32"


def test_tvm_advises_against_fp16_on_a_raspberry_pi_4():
    advice = precadvisor.recommend("cnn", device=RASPBERRY_PI_4, libraries="tvm")
    assert advice.precision == "fp32"
    assert "Do not use FP16" in finding(advice, "tvm-fp16")
    assert "+fullfp16" not in tvm_target(advice)["mattr"]


def test_tvm_on_a_tx2_gets_its_architecture_and_the_tuning_warning():
    advice = precadvisor.recommend("cnn", device="Jetson TX2", libraries="tvm")
    target = tvm_target(advice)
    assert (target["arch"], target["host"]["mtriple"]) == ("sm_62", "aarch64-linux-gnu")
    assert "tuned schedules" in finding(advice, "tvm-fp16")
    [stock] = [c for c in advice.candidates if (c.precision, c.variant) == ("fp16", None)]
    assert stock.speedup < 1


def test_tvm_and_gcc_accept_the_target_of_every_known_core(tmp_path):
    require_module("tvm")
    require(shutil.which("gcc"), "gcc")
    cores = known_cores().values()
    targets = {repr(t): (c.architecture, t) for c in cores if (t := cpu_target(c.architecture, c.flags))}
    assert len(targets) > 10
    for architecture, target in targets.values():
        compile_fp16_kernel(target.tvm, tmp_path / "kernel.o")
        if architecture == platform.machine():
            subprocess.run(["gcc", *target.flags.split(), "-E", "-x", "c", "-"], input=b"", check=True)


@pytest.mark.parametrize(("precision", "save"), [("fp32", save_two_inputs), ("fp16", save_cnn)])
def test_the_tvm_snippet_builds_a_model(precision, save, tmp_path):
    require_module("tvm")
    save(tmp_path / "net.onnx")
    advice = precadvisor.recommend(
        "cnn", model=tmp_path / "net.onnx", device=XAVIER, libraries="tvm", precisions=precision
    )
    names = {}
    exec(advice.snippet, names)
    [library] = names["build"]().mod.imports
    library.write_to_file(str(tmp_path / "net.o"))
    assert inspect(tmp_path / "net.o").dominant_precision == precision
