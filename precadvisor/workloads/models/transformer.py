"""Builds a transformer's `Model` from a Hugging Face configuration."""

import json

from precadvisor.catalog.facts.models import config_terms
from precadvisor.core.errors import BadInput, WrongWorkload
from precadvisor.workloads.models.base import (
    DEFAULT_CONTEXT,
    DEFAULT_TOKENS,
    Input,
    Model,
    ModelUse,
    Recipe,
    with_recipe,
)
from precadvisor.workloads.models.config_structure import structure_of
from precadvisor.workloads.models.config_values import LARGEST_SIZE, Config, size, text_part, whole_number
from precadvisor.workloads.models.layout import block_layers, generating_layers, training_layers
from precadvisor.workloads.models.structure import Structure


def generates_text(config: Config) -> bool:
    """Return whether the config is of a model that generates text."""
    heads = str(config.get("architectures"))
    named = any(word in heads for word in ("CausalLM", "LMHead", "ConditionalGeneration", "ChatModel"))
    own_code = "AutoModelForCausalLM" in str(config.get("auto_map"))
    return named or own_code or config.get("model_type") in config_terms().decoders


def _image_size_and_tokens(config: Config) -> tuple[int, int] | None:
    """Return a vision transformer's image size and number of tokens, or None for other models."""
    if not (config.get("image_size") and config.get("patch_size")):
        return None
    side, patch = (whole_number(config[key], key) for key in ("image_size", "patch_size"))
    return side, (side // patch) ** 2 + 1


def _token_count(longest: int | None, use: ModelUse) -> int:
    """Return the sequence length to use, and check it against the model's `longest` context."""
    room = (longest or LARGEST_SIZE) - (1 if use.decoding else 0)  # Decoding adds a token to the context.
    shape = use.shape_or((max(1, min(room, DEFAULT_CONTEXT if use.generating else DEFAULT_TOKENS)),))
    if len(shape) != 1:
        raise BadInput("the sample holds images, but the model takes batch × tokens")
    if shape[0] > room:
        raise BadInput(f"the model has room for {room} tokens, not {shape[0]}")
    return shape[0]


def generating_model(name: str, origin: str, structure: Structure, use: ModelUse) -> Model:
    """Build a decoder-only model that decodes one token or reads a prompt."""
    tokens = _token_count(structure.longest, use)
    return Model(
        name=name,
        origin=origin,
        shape=(tokens,),
        layers=generating_layers(structure, tokens, decoding=use.decoding),
        parameters=structure.parameters,
        vocabulary=next(matrix.outputs for matrix in structure.outer if matrix.part == "head"),
        inputs=(Input("input_ids", (tokens,), "int64"),),
        stored_in=structure.scheme.precision if structure.scheme else "fp32",
        structure=structure,
    )


def transformer_model(
    name: str,
    origin: str,
    whole: Config,
    use: ModelUse,
    *,
    buildable: bool = True,
    known: Structure | None = None,
) -> Model:
    """Build a transformer from its config. `known` is its structure, if that has already been read."""
    config, structure = text_part(whole), known or structure_of(whole)
    if use.generating and not generates_text(config):
        raise WrongWorkload("it does not generate text; ask with --workload transformer")
    if use.generating and not config.get("is_encoder_decoder"):
        model = generating_model(name, origin, structure, use)
        buildable = buildable and not structure.scheme
    else:
        model = _general_model(name, origin, config, structure, use)
    if config.get("is_encoder_decoder") or not (_image_size_and_tokens(config) or model.vocabulary):
        buildable = False
    model = model._replace(trained_in=trained_in(config))
    return with_recipe(model, transformers_recipe(config) if buildable else [])


def _general_model(name: str, origin: str, config: Config, structure: Structure, use: ModelUse) -> Model:
    """Build a forward pass of any transformer, or one decoding step of an encoder-decoder model."""
    if use.generating and not use.decoding:
        raise WrongWorkload("its encoder reads the prompt; ask with --workload transformer")
    image, depth = _image_size_and_tokens(config), structure.depth
    fixed = 0 if use.decoding else image[1] if image else size(config, "fixed_tokens", 0)
    tokens = use.agreed_shape((fixed,), "the model")[0] if fixed else _token_count(structure.longest, use)
    decoder_depth = size(config, "decoder_depth", depth) if config.get("is_encoder_decoder") else 0
    # Beside an encoder of fixed length, such as Whisper's, the decoder's few tokens cost little.
    passed = decoder_depth if use.decoding else depth + (0 if fixed else decoder_depth)
    block = structure.blocks[0][0]
    run = structure._replace(blocks=((block, passed),)) if decoder_depth else structure
    if use.decoding:
        layers = generating_layers(run, tokens, decoding=True)
    elif use.training and generates_text(config) and not decoder_depth:
        layers = training_layers(run, tokens)
    else:
        layers = tuple(block_layers(run, tokens, tokens, size(config, "span", tokens)))
    # A decoder's block attends twice: to its own tokens, and to the encoder's.
    decoder_block = sum(
        matrix.weights * (2 if matrix.part == "attention" else 1) for matrix in block.matrices
    )
    pixels = image and Input("pixel_values", (size(config, "channels", 3), image[0], image[0]))
    return Model(
        name=name,
        origin=origin,
        shape=(tokens,),
        layers=layers,
        parameters=structure.parameters + decoder_block * decoder_depth,
        cache_values=sum(attention.cached * count for attention, count in run.attentions()),
        vocabulary=size(config, "vocabulary", 0),
        inputs=(pixels or Input("input_ids", (tokens,), "int64"),),
        part_timed=_part_timed(origin, use, bool(fixed)) if decoder_depth else None,
    )


def _part_timed(origin: str, use: ModelUse, has_fixed_encoder: bool) -> str | None:
    """Say which half of an encoder-decoder model is timed, such as "the encoder only", or None for both."""
    if use.decoding:
        return "one step of the decoder only"
    return "the encoder only" if has_fixed_encoder and origin != "module" else None


def trained_in(config: Config) -> str | None:
    """Return the precision that the config says the weights were saved in, if any."""
    saved = str(config.get("dtype") or config.get("torch_dtype")).strip().lower().removeprefix("torch.")
    return {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}.get(saved)


def transformers_recipe(config: Config) -> list[Recipe]:
    """Return a list with the recipe for building this config with transformers, or [] if it cannot."""
    if not isinstance(config.get("model_type"), str):
        return []
    # These can make transformers fetch and run code, or look for weights.
    unsafe = ("_", "auto_map", "attn_implementation", "experts_implementation", "quantization_config")
    plain = {key: value for key, value in config.items() if not key.startswith(unsafe)}
    return [Recipe("transformers", json.dumps(plain, default=str))]
