"""The snippets for language models, run against stand-ins for vLLM and torchao, and their install hints."""

import os
import runpy
import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest import mock

import pytest

import precadvisor
from precadvisor.advice.conclude import conclude
from precadvisor.api.handover import handover
from precadvisor.core.trial import Installation
from tests.advice.cases import make_case, rules_of
from tests.language_models import TINY, save_config
from tests.workloads.networks import save_cnn

FP8 = {"quant_method": "fp8"}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def checkpoint_advice(folder, scheme, device="L40S"):
    config = save_config(folder, TINY | {"quantization_config": scheme})
    return precadvisor.recommend("llm-decode", model=config, device=device, libraries="torch")


@pytest.mark.parametrize("part", ["snippet", "usage"])
def test_vllm_starts_only_in_the_main_process_and_with_its_usage_reports_off(part, tmp_path, monkeypatch):
    started = []

    def start(*arguments, **keywords):
        started.append(os.environ.get("VLLM_NO_USAGE_STATS"))
        return mock.MagicMock()

    vllm = SimpleNamespace(LLM=start)
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    (script := tmp_path / "serve.py").write_text(getattr(checkpoint_advice(tmp_path, FP8), part))
    with mock.patch.dict(os.environ, VLLM_NO_USAGE_STATS="0"):
        for name in ("__mp_main__", "__main__"):
            runpy.run_path(str(script), {"os": os, "vllm": vllm}, name)
    assert started == ["1"]


@pytest.mark.parametrize(
    ("scheme", "device", "hint"),
    [
        (FP8, "L40S", "pip install vllm"),
        (NF4, "L40S", 'pip install "vllm>=0.28" vllm-bnb-plugin bitsandbytes'),
        (FP8, "MI300X", "Install the build of vllm for this GPU: see docs.vllm.ai."),
    ],
)
def test_the_answer_says_how_to_install_vllm(scheme, device, hint, tmp_path):
    advice = checkpoint_advice(tmp_path, scheme, device)
    assert rules_of(advice)["needs-vllm"].fix == hint
    assert hint in advice.usage
    assert hint in advice.snippet


@dataclass
class OldInt4Config:
    group_size: int = 128


@dataclass
class NewInt4Config:
    int4_packing_format: str = "plain"


@pytest.mark.parametrize("expected", [OldInt4Config(), NewInt4Config("tile_packed_to_4d")])
def test_the_int4_snippet_runs_before_and_after_torchao_0_14(expected, monkeypatch):
    advice = precadvisor.recommend(
        "llm-decode", model="llama-3.1-8b", device="RTX 4090", libraries="torch", precisions="int4"
    )
    quantization = mock.Mock(Int4WeightOnlyConfig=type(expected))
    for name in ("torch", "transformers", "torchao"):
        monkeypatch.setitem(sys.modules, name, mock.Mock())
    monkeypatch.setitem(sys.modules, "torchao.quantization", quantization)
    exec(advice.snippet, scope := {})
    scope["load"]("folder")
    assert quantization.quantize_.call_args.args[1] == expected
    assert rules_of(advice.best)["torchao-release"].fix == 'pip install "torchao>=0.14"'


@pytest.mark.parametrize(
    ("library", "start"),
    [
        ("torch", "pip install --force-reinstall torch --index-url"),
        ("onnxruntime", 'pip uninstall -y onnxruntime && pip install --force-reinstall "onnxruntime-gpu'),
    ],
)
def test_the_hint_replaces_a_build_for_the_cpu(library, start):
    case = make_case("cnn", libraries=library, installed=())
    assert "reinstall" not in rules_of(conclude(case))["not-installed"].fix
    with_cpu_build = replace(case, installations={library: Installation("1", kinds=("cpu",))})
    assert rules_of(conclude(with_cpu_build))["not-installed"].fix.startswith(start)


def test_so_does_the_hint_of_a_model_that_cannot_be_handed_over(tmp_path):
    save_cnn(path := tmp_path / "net.onnx")
    case = make_case("cnn", model=path, libraries="onnxruntime", installed=())
    case.installations["onnxruntime"] = Installation("1", kinds=("cpu",))
    with pytest.raises(precadvisor.NoAnswer, match="pip uninstall -y onnxruntime && pip install --force"):
        conclude(case, handover=handover(case.question, case.installations)).function()
