"""A quantization_config: how many bits each matrix has, and the scheme that they make."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from precadvisor.catalog.facts.checkpoints import Place, Scheme, find_scheme, place_of
from precadvisor.core.units import quote
from precadvisor.workloads.models.config_values import Config, key_for, value_of
from precadvisor.workloads.models.structure import Matrix, Structure

_LEFT_OUT = ("modules_to_not_convert", "ignore", "exclude_modules", "llm_int8_skip_modules", "ignored_layers")


class _Format(NamedTuple):
    precision: str
    name: str
    bits: float


_FP8, _MXFP4, _NVFP4 = _Format("fp8", "W8A8", 8), _Format("fp4", "MXFP4", 4.25), _Format("fp4", "NVFP4", 4.5)


def _number(value: object, default: float, most: float) -> float:
    try:
        return number if 1 <= (number := float(str(value))) <= most else default
    except ValueError:
        return default


def _integers(bits: object, group: object, name: str, zeros: bool) -> _Format:
    """Each group has a 16-bit scale, and perhaps a zero point as wide as a weight."""
    width = _number(bits, 4, 8)
    size = width + (16 + zeros * width) / _number(group, 4096, 4096)
    return _Format("int8", "W8A16", size) if width >= 6 else _Format("int4", name, size)


def _by_algorithm(given: Config) -> _Format | None:
    """NVIDIA's ModelOpt."""
    name = str(given.get("quant_algo")).upper()
    if "FP4" in name:
        return _MXFP4 if "MXFP4" in name else _NVFP4
    if "AWQ" in name:
        return _integers(4, given.get("group_size", 128), "AWQ", zeros=False)
    if "FP8" in name:
        return _FP8._replace(bits=8.25) if "MXFP8" in name else _FP8
    return _Format("int8", "W8A8", 8) if "INT8" in name or "W8A8" in name else None


def _by_group(group: Config) -> _Format | None:
    """compressed-tensors."""
    if not isinstance(weights := group.get("weights"), Mapping):
        return None
    bits, size = _number(weights.get("num_bits"), 8, 8), weights.get("group_size")
    name = "W8A8" if group.get("input_activations") else "W8A16"
    if weights.get("type") == "float":
        return _Format("fp8", name, 8) if bits > 4 else _MXFP4 if size == 32 else _NVFP4
    found = _integers(bits, size, "W4A16", zeros=weights.get("symmetric") is False)
    return found._replace(name=name) if found.precision == "int8" else found


def _by_method(given: Config) -> _Format | None:
    method = str(given.get("quant_method")).lower()
    if given.get("load_in_4bit"):
        size = 4.13 if given.get("bnb_4bit_use_double_quant") else 4.5
        normal = given.get("bnb_4bit_quant_type") == "nf4"
        return _Format("int4", "NF4", size) if normal else _Format("fp4", "FP4", size)
    if given.get("load_in_8bit"):
        return _Format("int8", "LLM.int8", 8)
    if method in ("awq", "gptq", "auto-round"):
        bits = given.get("bits") or given.get("w_bit")
        group = given.get("group_size") or given.get("q_group_size") or 128
        return _integers(bits, group, "AWQ" if method == "awq" else "GPTQ", zeros=True)
    return {"fp8": _FP8, "fbgemm_fp8": _FP8, "mxfp8": _FP8._replace(bits=8.25), "mxfp4": _MXFP4}.get(method)


def _items(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _entries(value: object) -> list[tuple[str, Config]]:
    pairs = value.items() if isinstance(value, Mapping) else ()
    return [(str(key), entry) for key, entry in pairs if isinstance(entry, Mapping)]


class Quantised:
    def __init__(self, config: Config) -> None:
        given = value_of(config, "quantisation") or {}
        given = given if isinstance(given, Mapping) else {"bits": given}  # ChatGLM gives no more.
        self.doubt: str | None = None
        self._usual = _by_method(given) or _by_algorithm(given)
        self._own: dict[Place, _Format | None] = {}
        self._beside_experts = bool(config.get("enable_moe_block"))
        for _, group in _entries(given.get("config_groups")):
            targets = [str(target) for target in _items(group.get("targets")) or ["Linear"]]
            self._own |= {place_of(target): _by_group(group) for target in targets if target != "Linear"}
            if "Linear" in targets and not given.get("quantized_layers"):
                self._usual = _by_group(group)
        self._own |= {place_of(name): _by_algorithm(e) for name, e in _entries(given.get("quantized_layers"))}
        if config.get("expert_dtype") == "fp4":
            self._own[Place("experts", None, None)] = _MXFP4
        if given and not (self._usual or any(self._own.values())):
            method = given.get("quant_method")
            named = quote(method) if method else f"in {quote(key_for(config, 'quantisation'))}"
            self.doubt = f"we do not know the method of quantisation {named}"
            self._usual = _integers(given.get("bits"), given.get("group_size", 128), "W4A16", zeros=True)
        # Beside a mixture of formats, the list is of what the narrowest leaves to the usual one.
        if not (given.get("quantized_layers") and self._usual):
            self._own |= {place_of(str(name)): None for key in _LEFT_OUT for name in _items(given.get(key))}
        self._own.pop(Place(None, None, None), None)
        self._formats: dict[float, _Format] = {}

    def matrix(self, matrix: Matrix, layer: int | None) -> Matrix:
        found = self._format(matrix, layer) if self._usual or self._own else None
        if found is None:
            return matrix
        self._formats[found.bits] = found
        return matrix._replace(bits=found.bits)

    def _format(self, matrix: Matrix, layer: int | None) -> _Format | None:
        """The narrowest place that is named decides."""
        part = "mlp" if matrix.part == "shared" and self._beside_experts else matrix.part
        places = [Place(part, where, last) for where in (layer, None) for last in (matrix.last, None)]
        if layer is None:  # The tables and the towers stay as they are, unless they are named.
            return next((self._own[place] for place in places if place in self._own), None)
        places.append(Place(None, layer, None))
        return next((self._own[place] for place in places if place in self._own), self._usual)

    def scheme(self, structure: Structure) -> Scheme | None:
        """That of the format with the most weights."""
        weights: Counter[_Format] = Counter()
        for matrix in structure.matrices():
            if matrix.bits in self._formats:
                weights[self._formats[matrix.bits]] += round(matrix.weights)
        return next((find_scheme(found.precision, found.name) for found, _ in weights.most_common()), None)
