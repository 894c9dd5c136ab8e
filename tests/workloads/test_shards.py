"""A checkpoint's size comes from the shards that its index names."""

import pytest

import precadvisor
from tests.advice.cases import make_case
from tests.language_models import TINY, save_config, save_safetensors


def save_shards(folder, names, rows):
    for layer, name in enumerate(names):
        save_safetensors(
            folder / name, {f"model.layers.{layer}.mlp.up_proj.weight": ("BF16", [rows, 256], 2)}
        )


def save_index(folder, names):
    places = {f"model.layers.{layer}.mlp.up_proj.weight": name for layer, name in enumerate(names)}
    save_config(folder, {"weight_map": places}, "model.safetensors.index.json")


def weights_in(folder):
    save_config(folder, TINY)
    return make_case("llm-decode", model=folder).workload.structure.parameters


@pytest.mark.parametrize(
    "names",
    [
        ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"],
        ["model-00000-of-00001.safetensors", "model-00001-of-00001.safetensors"],
        ["first.safetensors", "second.safetensors"],
    ],
)
def test_files_that_the_index_does_not_name_are_not_counted(names, tmp_path):
    save_shards(tmp_path, ["model-00001-of-00003.safetensors", "consolidated.safetensors"], rows=7)
    save_shards(tmp_path, names, rows=1000)
    save_index(tmp_path, names)
    assert weights_in(tmp_path) == pytest.approx(2 * 1000 * 256)


@pytest.mark.parametrize("indexed", [True, False])
def test_a_stale_shard_does_not_stand_in_for_a_missing_one(indexed, tmp_path):
    by_design = weights_in(tmp_path)
    save_shards(tmp_path, ["model-00001-of-00002.safetensors", "model-00003-of-00005.safetensors"], rows=7)
    if indexed:
        save_index(tmp_path, ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"])
    assert weights_in(tmp_path) == by_design


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ([], "no weight_map"),
        ({"weight_map": {"a": 1}}, "no weight_map"),
        ({"weight_map": {"a": "../b"}}, "outside"),
    ],
)
def test_a_damaged_index_is_named(index, message, tmp_path):
    save_shards(tmp_path, ["model.safetensors"], rows=7)
    save_config(tmp_path, index, "model.safetensors.index.json")
    with pytest.raises(precadvisor.BadInput, match=f"index.json.*{message}"):
        weights_in(tmp_path)


def test_a_diffusers_config_is_recognised(tmp_path):
    config = save_config(tmp_path, {"_class_name": "UNet2DConditionModel", "_diffusers_version": "0.30.0"})
    with pytest.raises(precadvisor.BadInput, match=r"diffusers config.*module itself.*weights"):
        precadvisor.recommend("transformer", model=config, device="RTX 3060")
