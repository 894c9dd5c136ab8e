"""Reads the weight format from one entry of a quantization_config, as each tool writes it."""

from collections.abc import Mapping
from typing import NamedTuple

from precadvisor.workloads.models.config_values import Config


class Format(NamedTuple):
    """A quantised weight format. `bits` is per weight, and includes scales and zero points."""

    precision: str
    name: str
    bits: float


MXFP4, _NVFP4 = Format("fp4", "MXFP4", 4.25), Format("fp4", "NVFP4", 4.5)
_FP8, _MXFP8 = Format("fp8", "W8A8", 8), Format("fp8", "W8A8", 8.25)


def _number_or_default(value: object, default: float, most: float) -> float:
    """Parse a number from 1 to `most`, or return `default`."""
    try:
        return number if 1 <= (number := float(str(value))) <= most else default
    except ValueError:
        return default


def _integer_format(bits: object, group: object, name: str, zero_bits: float | None = None) -> Format:
    """Describe integer weights that are quantised in groups.

    Each group has a 16-bit scale, and a zero point of `zero_bits`, which defaults to a weight's width.
    """
    width = _number_or_default(bits, 4, 8)
    size = width + (16 + (width if zero_bits is None else zero_bits)) / _number_or_default(group, 4096, 4096)
    return Format("int8", "W8A16", size) if width >= 6 else Format("int4", name, size)


def by_algorithm(given: Config) -> Format | None:
    """Return the format that `quant_algo` names, as NVIDIA's ModelOpt writes it."""
    name = str(given.get("quant_algo")).upper()
    if "FP4" in name:
        return MXFP4 if "MXFP4" in name else _NVFP4
    if "AWQ" in name:
        return _integer_format(4, given.get("group_size", 128), "AWQ", zero_bits=0)
    if "FP8" in name:
        return _MXFP8 if "MXFP8" in name else _FP8
    return Format("int8", "W8A8", 8) if "INT8" in name or "W8A8" in name else None


def by_group(group: Config) -> Format | None:
    """Return the format of one of the `config_groups` that compressed-tensors writes."""
    if not isinstance(weights := group.get("weights"), Mapping):
        return None
    bits, size = _number_or_default(weights.get("num_bits"), 8, 8), weights.get("group_size")
    name = "W8A8" if group.get("input_activations") else "W8A16"
    if weights.get("type") == "float":
        return Format("fp8", name, 8) if bits > 4 else MXFP4 if size == 32 else _NVFP4
    found = _integer_format(bits, size, "W4A16", zero_bits=None if weights.get("symmetric") is False else 0)
    return found._replace(name=name) if found.precision == "int8" else found


def by_method(given: Config) -> Format | None:
    """Return the format that `quant_method` names, such as AWQ, GPTQ or bitsandbytes."""
    method = str(given.get("quant_method")).lower()
    if given.get("load_in_4bit"):
        size = 4.13 if given.get("bnb_4bit_use_double_quant") else 4.5
        normal = given.get("bnb_4bit_quant_type") == "nf4"
        return Format("int4", "NF4", size) if normal else Format("fp4", "FP4", size)
    if given.get("load_in_8bit"):
        return Format("int8", "LLM.int8", 8)
    bits = given.get("bits") or given.get("w_bit")
    group = given.get("group_size") or given.get("q_group_size") or 128
    if _number_or_default(bits, 4, 32) > 8:  # AutoRound's mark for a module that it does not quantise.
        return None
    if method in ("awq", "gptq", "auto-round"):
        return _integer_format(bits, group, "AWQ" if method == "awq" else "GPTQ")
    if method == "mlx" and (method := str(given.get("mode", "affine"))) == "affine":
        return _integer_format(bits, group, "W4A16", zero_bits=16)
    return {"fp8": _FP8, "fbgemm_fp8": _FP8, "mxfp8": _MXFP8, "mxfp4": MXFP4, "nvfp4": _NVFP4}.get(method)


def guess_format(given: Config) -> Format:
    """Guess the format of an unknown method from its bits and group size."""
    return _integer_format(given.get("bits"), given.get("group_size", 128), "W4A16")
