"""The workload follows from the model, and Ollama's tags resolve."""

import pytest

import precadvisor
from precadvisor import BadInput
from precadvisor.api.question import parse_question
from precadvisor.api.remote.wire import question_to_dict
from precadvisor.core.resources import DATABASE, read_toml
from precadvisor.workloads.models.named import find_known
from tests.optional import require_module
from tests.workloads.networks import save_cnn


@pytest.mark.parametrize(
    ("given", "workload"),
    [
        ({"model": "resnet50"}, "cnn"),
        ({"model": "yolo"}, "cnn"),
        ({"model": "bert-base"}, "transformer"),
        ({"model": "vit"}, "transformer"),
        ({"model": "whisper"}, "transformer"),
        ({"model": "meta-llama/Llama-2-7b-hf"}, "llm-decode"),
        ({"model": "gpt2", "training": True}, "transformer"),
    ],
)
def test_the_workload_is_inferred_from_a_name(given, workload):
    assert parse_question(**given, device="T4").workload.name == workload


def test_the_workload_is_inferred_from_a_module_or_a_file(tmp_path):
    require_module("torch")
    import torch

    for module, shape, workload in (
        (torch.nn.Conv2d(3, 4, 3), (1, 3, 8, 8), "cnn"),
        (torch.nn.Linear(4, 4), (1, 5, 4), "transformer"),
    ):
        assert parse_question(model=module, sample=torch.ones(shape)).workload.name == workload
    save_cnn(tmp_path / "net.onnx")
    assert parse_question(model=tmp_path / "net.onnx").workload.name == "cnn"


@pytest.mark.parametrize(("typed", "model"), [("whisper", "whisper-small"), ("yolo", "yolov8s")])
def test_a_model_given_as_the_workload_says_what_to_type(typed, model):
    with pytest.raises(BadInput, match=f"give --model {model}"):
        parse_question(typed)


@pytest.mark.parametrize(
    ("tag", "scheme", "gigabytes"),
    [
        ("deepseek-r1:8b", "Q4_K_M", 5.2),
        ("qwen2.5-coder:7b-q4_K_M", "Q4_K_M", 4.7),
        ("llama3.1:8b-instruct-q8_0", "Q8_0", 8.5),
        ("llama3:latest", "Q4_0", 4.7),
        ("llama3.2:1b", "Q8_0", 1.3),
        ("qwen2.5:14b-instruct-q3_K_L", "Q3_K_L", 7.5),
        ("mistral:7b-instruct-fp16", "F16", 14.5),
    ],
)
def test_an_ollama_tag_has_its_quantisation_and_ollamas_command(tag, scheme, gigabytes):
    advice = precadvisor.recommend(model=tag, device="RTX 4090")
    assert (advice.variant, advice.usage) == (scheme, f"ollama run {tag}")
    assert advice.snippet.endswith(f"ollama run {tag}\n")
    question = parse_question(model=tag)
    assert question.workload.structure.stored_bytes(lambda m: m.bits) == pytest.approx(
        gigabytes * 1e9, rel=0.1
    )
    assert question_to_dict(question)["model"] == tag


def test_every_ollama_size_is_a_known_model():
    names = [name for row in read_toml(DATABASE / "ollama.toml")["family"] for name in row["sizes"].values()]
    assert [name for name in names if not find_known(name)] == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gemma2:27b", "only the sizes 2b and 9b"),
        ("banana:3b", "'banana:3b'; an ONNX"),
        ("qwen3-8c", "qwen3-8b"),
    ],
)
def test_a_suggestion_is_made_only_if_it_is_close(name, message):
    with pytest.raises(BadInput, match=message):
        parse_question(model=name)
