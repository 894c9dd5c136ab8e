"""Reading a language model as it is shipped."""

import pytest

from precadvisor import BadInput
from precadvisor.api.question import parse_question
from tests.language_models import TINY, save_config, save_gguf, save_safetensors
from tests.optional import require_module

ATTENTION, MLP, TABLE = 2 * 256 * 256 + 2 * 256 * 128, 3 * 256 * 512, 260 * 256
BLOCKS = 2 * (ATTENTION + MLP)
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
NVFP4 = {"weights": {"num_bits": 4, "type": "float", "group_size": 16}, "targets": ["Linear"]}


@pytest.fixture
def read(tmp_path):
    def read(**changes):
        return parse_question("llm-decode", model=save_config(tmp_path, TINY | changes)).workload.structure

    return read


def stored_bits(structure):
    return 8 * structure.stored_bytes(lambda matrix: matrix.bits)


@pytest.mark.parametrize(
    ("given", "scheme", "bits"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, ("fp8", "W8A8"), 8 * BLOCKS),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, ("int4", "AWQ"), (4 + 20 / 128) * BLOCKS),
        ({"quant_method": "gptq", "bits": "8", "group_size": 32}, ("int8", "W8A16"), 8.75 * BLOCKS),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, ("int4", "NF4"), 4.5 * BLOCKS),
        (
            {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "mlp.router"]},
            ("fp4", "MXFP4"),
            2 * (16 * ATTENTION + 4.25 * MLP),
        ),
        (
            {"config_groups": {"0": NVFP4}, "ignore": ["lm_head", r"re:.*layers\.1\..*", "re:(a+)+$"]},
            ("fp4", "NVFP4"),
            (16 + 4.5) * BLOCKS / 2,
        ),
        (
            {"quant_algo": "FP8", "exclude_modules": ["model.layers.0.mlp.down_proj"]},
            ("fp8", "W8A8"),
            8 * BLOCKS + 8 * MLP / 3,
        ),
        (
            GPTQ
            | {"dynamic": {"-:.*attn.*": {}, r"+:.*layers\.1\.mlp.*": {"bits": 3}, ".*attn.*": {"bits": 2}}},
            ("int4", "GPTQ"),
            2 * 16 * ATTENTION + (4 + 20 / 128) * MLP + (3 + 19 / 128) * MLP,
        ),
        (
            {"quant_method": "auto-round", "bits": 4, "extra_config": {"model.layers.0.mlp": {"bits": 16}}},
            ("int4", "GPTQ"),
            (4 + 20 / 128) * (BLOCKS - MLP) + 16 * MLP,
        ),
        (GPTQ | {"lm_head": True}, ("int4", "GPTQ"), (4 + 20 / 128) * (BLOCKS + TABLE) - 16 * TABLE),
        (
            {"quant_method": "fp8", "ignore": ["model.layers.0.laurel.linear_left", "mlp1.3"]},
            ("fp8", "W8A8"),
            8 * BLOCKS,
        ),
    ],
)
def test_a_quantised_config_gives_its_scheme_and_its_true_size(read, given, scheme, bits):
    structure = read(quantization_config=given)
    assert (structure.scheme.precision, structure.scheme.name, structure.uncertainty) == (*scheme, None)
    assert stored_bits(structure) == pytest.approx(bits + 16 * TABLE)


@pytest.mark.parametrize("text_part", [{}, {"text_config": TINY}])
@pytest.mark.parametrize(
    ("given", "bits"),
    [
        ({}, 4.5 * (BLOCKS + TABLE)),
        ({"mode": "mxfp4"}, 4.25 * (BLOCKS + TABLE)),
        ({"lm_head": False}, 4.5 * BLOCKS + 16 * TABLE),
        ({"model.layers.1.mlp.down_proj": {"bits": 8, "group_size": 32}}, 4.5 * (BLOCKS + TABLE + MLP / 3)),
    ],
)
def test_mlx_narrows_the_tables_too(read, given, bits, text_part):
    structure = read(quantization={"bits": 4, "group_size": 64} | given, **text_part)
    assert (stored_bits(structure), structure.scheme.form, structure.uncertainty) == (
        pytest.approx(bits),
        "mlx",
        None,
    )


@pytest.mark.parametrize(
    ("pattern", "narrow"),
    [
        ("re:.*attn.*", {"experts"}),
        ("re:.*self_attn.*", {"recurrent", "experts"}),
        (r"re:.*layers\.[0-9]+\.mlp\.experts.*", {"recurrent", "attention"}),
        (r"re:.*layers\.\d+\.mlp.*", {"recurrent", "attention", "experts"}),
    ],
)
def test_a_pattern_leaves_out_all_that_it_covers(read, pattern, narrow):
    design = EXPERTS | {"layer_types": ["mamba", "attention"], "mamba_d_state": 16}
    structure = read(**design, quantization_config={"quant_method": "fp8", "ignore": [pattern]})
    assert ({m.part for m in structure.matrices() if m.bits == 8}, structure.uncertainty) == (narrow, None)


@pytest.mark.parametrize("layers", ["[0-2]", "(0|1)", "(?:0|31)", "1[0-5]"])
def test_a_pattern_for_some_layers_is_not_taken_for_all(read, layers):
    structure = read(
        quantization_config={"quant_method": "fp8", "ignore": [rf"re:.*layers\.{layers}\.mlp.*"]}
    )
    assert "which layers" in structure.uncertainty
    assert stored_bits(structure) == 8 * BLOCKS + 16 * TABLE


@pytest.mark.parametrize(("ignore", "bits"), [([], 8), (["mtp.layers.0*"], 16), (["model.layers.2.*"], 16)])
def test_draft_layers_are_counted_apart(read, ignore, bits):
    structure = read(
        num_nextn_predict_layers=1, quantization_config={"quant_method": "fp8", "ignore": ignore}
    )
    assert 8 * structure.draft_bytes == bits * (ATTENTION + MLP)
    assert stored_bits(structure) == 8 * BLOCKS + 16 * TABLE


def test_modelopt_keeps_its_scheme_in_a_file_of_its_own(read, tmp_path):
    save_config(tmp_path, {"quantization": {"quant_algo": "NVFP4"}}, "hf_quant_config.json")
    assert read().scheme.name == "NVFP4"


def test_experts_are_all_stored_and_few_are_read(read):
    structure = read(**EXPERTS)
    assert structure.parameters == 2 * (ATTENTION + 8 * MLP) + TABLE
    assert structure.active_parameters == 2 * (ATTENTION + 2 * MLP) + TABLE
    assert structure.bytes_read(lambda matrix: 8, 512) == pytest.approx(structure.parameters)


@pytest.mark.parametrize(
    ("changes", "values"),
    [
        ({}, 2 * 256 * 1000),
        ({"sliding_window": 100}, 2 * 256 * 100),
        ({"sliding_window": 100, "use_sliding_window": False}, 2 * 256 * 1000),
        ({"sliding_window": 100, "layer_types": ["sliding_attention", "full_attention"]}, 256 * 1100),
        ({"cla_share_factor": 2, "use_cla": True}, 256 * 1000),
        ({"cla_share_factor": 2, "use_cla": False}, 2 * 256 * 1000),
        ({"kv_lora_rank": 32, "qk_rope_head_dim": 8}, 2 * 40 * 1000),
        ({"layer_types": ["mamba", "attention"], "mamba_d_state": 16}, 256 * 1000 + 2 * 512 * 16),
    ],
)
def test_the_cache_follows_the_design(read, changes, values):
    assert read(**changes).cache_bytes(1000) == 2 * values


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"lru_width": 64}, "lru_width"),
        ({"hidden_act": "wobble"}, "wobble"),
        ({"layer_types": ["full_attention", "telepathy"]}, "kinds of its layers"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "aqlm"),
        ({"quantize_weights": True}, "quantize_weights"),
        ({"vision_encoder": "vit_so400m"}, "vision_encoder"),
        ({"mm_vision_tower": "clip-vit-large"}, "mm_vision_tower"),
        ({"visual": {"layers": 48, "width": 1664}}, "visual"),
    ],
)
def test_what_we_do_not_know_makes_the_size_unsure(read, changes, named):
    assert named in read(**changes).uncertainty


@pytest.mark.parametrize("text_part", [{}, {"text_config": TINY}])
@pytest.mark.parametrize(("key", "given"), [("quantization", {"bits": 4}), ("quantization_bit", 4)])
def test_a_scheme_under_another_key_is_not_taken_for_16_bits(read, key, given, text_part):
    structure = read(**{key: given}, **text_part)
    assert f"'{key}'" in structure.uncertainty
    assert stored_bits(structure) == pytest.approx(4.25 * BLOCKS + 16 * TABLE, rel=0.03)


@pytest.mark.parametrize("text_part", [{}, {"text_config": {"hidden_size": 256, "n_layer": 2, "n_head": 4}}])
def test_a_model_with_its_own_code_generates_if_that_is_causal(read, text_part):
    own = {"model_type": "own", "architectures": ["Own"], **text_part}
    assert read(**own, auto_map={"AutoModelForCausalLM": "modeling.Own"}).depth == 2
    with pytest.raises(BadInput, match="does not generate text"):
        read(**own, auto_map={"AutoModel": "modeling.Own"})


def test_notes_for_other_tools_raise_no_doubt(read):
    assert read(block_use_swiglu=True, quantization_bit=0, vision_feature_layer=-2).uncertainty is None
    assert read(for_llm_compressor=True).uncertainty is None
    assert read(**{"transformers.js_config": {"dtype": "q4"}, "_from_model_config": True}).uncertainty is None


def test_safetensors_headers_settle_the_size(read, tmp_path):
    first = {"model.embed_tokens.weight": ("BF16", [260, 256], 2), "lm_head.weight": ("BF16", [260, 256], 2)}
    second = {"model.layers.1.lru.weight": ("F32", [1000, 256], 4), "mtp.fc.weight": ("BF16", [256, 256], 2)}
    save_safetensors(tmp_path / "model-00001-of-00002.safetensors", first)
    assert read(lru_width=64).uncertainty  # A shard is missing.
    save_safetensors(tmp_path / "model-00002-of-00002.safetensors", second)
    structure = read(lru_width=64)
    assert (structure.parameters, structure.uncertainty) == (pytest.approx(TABLE + 256_000), None)
    assert structure.draft_bytes == 2 * 256 * 256


def test_a_gguf_file_whole_or_split_is_the_model_of_its_config(read, tmp_path):
    save_gguf(tmp_path / "split.gguf", split_max_tensors=12)
    for path in (save_gguf(tmp_path / "whole.gguf"), tmp_path / "split-00002-of-00002.gguf"):
        structure = parse_question("llm-decode", model=path).workload.structure
        assert (structure.parameters, structure.cache_bytes(100)) == (BLOCKS + TABLE, read().cache_bytes(100))
        assert (structure.scheme.name, structure.longest) == ("F16", 2048)


def test_bad_questions_about_a_gguf_file_name_their_cause(tmp_path):
    path, short, long = save_gguf(tmp_path / "tiny.gguf"), tmp_path / "short.txt", tmp_path / "long.txt"
    short.write_text("Too short.")
    long.write_text("Long enough. " * 300)
    for workload, question, cause in [
        ("transformer", {}, "llm-decode or llm-prefill"),
        ("llm-decode", {"metric": "l2"}, "kl or top1"),
        ("llm-decode", {"sample": short}, "too short"),
        ("llm-decode", {"sample": long, "model": "gpt2"}, "input of a GGUF file"),
        ("llm-prefill", {"shape": 5000}, "room for 2048"),
        ("llm-decode", {"libraries": "torch"}, "choose from llama.cpp"),
    ]:
        with pytest.raises(BadInput, match=cause):
            parse_question(workload, **{"model": path} | question)


@pytest.mark.parametrize(
    "kind",
    ["deepseek_v3", "gpt_oss", "jamba", "llama4_text", "modernbert-decoder", "nemotron_h", "qwen3_next"],
)
def test_our_count_is_that_of_transformers(kind, tmp_path):
    require_module("transformers")
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(kind, architectures=["AnyForCausalLM"])
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    config.to_json_file(tmp_path / "config.json")
    structure = parse_question("llm-decode", model=tmp_path).workload.structure
    assert (structure.parameters, structure.uncertainty) == (pytest.approx(count, rel=0.01), None)
