"""Reads a quantization_config: how many bits each matrix has, and which scheme that amounts to."""

from collections import Counter
from collections.abc import Iterator, Mapping

from precadvisor.catalog.facts.checkpoints import (
    Place,
    Scheme,
    find_scheme,
    gguf_facts,
    picks_layers,
    places_under,
)
from precadvisor.core.units import quote
from precadvisor.workloads.models.config_formats import (
    MXFP4,
    Format,
    by_algorithm,
    by_group,
    by_method,
    guess_format,
)
from precadvisor.workloads.models.config_values import Config, key_for, value_of
from precadvisor.workloads.models.structure import Block, Matrix, Structure

_LEFT_OUT = ("modules_to_not_convert", "ignore", "exclude_modules", "llm_int8_skip_modules", "ignored_layers")


def _as_list(value: object) -> list[object]:
    """Return `value` if it is a list, or else an empty one."""
    return value if isinstance(value, list) else []


def _nested_configs(value: object) -> list[tuple[str, Config]]:
    """Return the items of a mapping whose values are mappings too."""
    pairs = value.items() if isinstance(value, Mapping) else ()
    return [(str(key), entry) for key, entry in pairs if isinstance(entry, Mapping)]


def _quantization_config(config: Config) -> Config:
    """Return the quantisation settings, adding the method where MLX or early bitsandbytes omit it."""
    own = config.get("quantization")
    if isinstance(own, Mapping) and {"bits", "group_size"} <= own.keys():
        return {"quant_method": "mlx", **own}
    given = value_of(config, "quantisation") or {}
    if not isinstance(given, Mapping):  # ChatGLM gives only the bits.
        return {"quant_method": key_for(config, "quantisation"), "bits": given}
    loaded_narrow = given.get("load_in_4bit") or given.get("load_in_8bit")
    return {**given, "quant_method": "bitsandbytes"} if loaded_narrow else given


def _named_formats(given: Config, usual: Format | None) -> Iterator[tuple[str, Format | None]]:
    """Yield each module that the config names, with its own format, or None if it is not quantised.

    Where two names cover one matrix, the later counts.
    """
    for _, group in _nested_configs(given.get("config_groups")):
        yield from ((str(target), by_group(group)) for target in _as_list(group.get("targets")))
    yield from ((name, by_algorithm(entry)) for name, entry in _nested_configs(given.get("quantized_layers")))
    if given.get("lm_head") is True:
        yield "lm_head", usual
    if (
        given.get("quant_method") == "mlx"
    ):  # It quantises embeddings too, and lists modules among its settings.
        yield from (("lm_head", usual), ("embed_tokens", usual))
        yield from ((name, None) for name, entry in given.items() if entry is False)
        yield from (
            (name, by_method({"quant_method": "mlx", **entry})) for name, entry in _nested_configs(given)
        )
    # AutoRound's, and GPTQModel's, where the first match decides and a minus leaves a module out.
    for name, entry in (
        _nested_configs(given.get("extra_config")) + _nested_configs(given.get("dynamic"))[::-1]
    ):
        if name.startswith("-:"):
            yield name, None
        elif entry:
            yield name, by_method({**given, **entry})
    # With mixed formats, these lists name modules that are in the usual format, not unquantised ones.
    if not (given.get("quantized_layers") and usual):
        yield from ((str(name), None) for key in _LEFT_OUT for name in _as_list(given.get(key)))


class CheckpointQuantisation:
    """The quantisation of a checkpoint, which gives each matrix its stored width."""

    def __init__(self, config: Config) -> None:
        """Work out the usual format and each layer's own from the config, noting what is uncertain."""
        given = _quantization_config(config)
        self.uncertainty: str | None = None
        self._method = str(given.get("quant_method") or "").lower()
        self._usual = by_method(given) or by_algorithm(given)
        self._own: dict[Place, Format | None] = {}
        self._formats: dict[float, Format] = {}
        self._beside_experts = bool(config.get("enable_moe_block"))
        for _, group in _nested_configs(given.get("config_groups")):
            if "Linear" in (_as_list(group.get("targets")) or ["Linear"]) and not given.get(
                "quantized_layers"
            ):
                self._usual = by_group(group)
        if config.get("expert_dtype") == "fp4":
            self._own[Place("experts", None, None)] = MXFP4
        for name, found in _named_formats(given, self._usual):
            if picks_layers(name):
                self.uncertainty = f"we cannot tell which layers {quote(name)} means"
            else:
                self._own |= dict.fromkeys(places_under(name), found)
        if given and not (self._usual or any(self._own.values())):
            named = quote(self._method) if self._method else f"in {quote(key_for(config, 'quantisation'))}"
            self.uncertainty = self.uncertainty or f"we do not know the method of quantisation {named}"
            self._usual = guess_format(given)

    def matrix(self, matrix: Matrix, layer: int | None) -> Matrix:
        """Return the matrix with its stored bits per weight. `layer` is None outside the blocks."""
        found = self._format_of(matrix, layer) if self._usual or self._own else None
        if found is None:
            return matrix
        self._formats[found.bits] = found
        return matrix._replace(bits=found.bits)

    def draft_bytes(self, block: Block, layer: int) -> int:
        """Return the bytes of a layer used only for speculative decoding, which is often left unquantised."""
        wide = any(place.part == "draft" and not found for place, found in self._own.items())
        matrices = (matrix if wide else self.matrix(matrix, layer) for matrix in block.matrices)
        return round(sum(matrix.weights * matrix.bits for matrix in matrices) / 8)

    def _format_of(self, matrix: Matrix, layer: int | None) -> Format | None:
        """Return a matrix's format, taken from the most specific entry that covers it."""
        part = "mlp" if matrix.part == "shared" and self._beside_experts else matrix.part
        places = [Place(part, where, last) for where in (layer, None) for last in (matrix.last, None)]
        if layer is None:  # The tables and the towers stay as they are, unless they are named.
            return next((self._own[place] for place in places if place in self._own), None)
        places.append(Place(None, layer, None))
        return next((self._own[place] for place in places if place in self._own), self._usual)

    def scheme(self, structure: Structure) -> Scheme | None:
        """Return the quantisation scheme, such as AWQ, in which most of the quantised weights are stored."""
        weights: Counter[Format] = Counter()
        for matrix in structure.matrices():
            if matrix.bits in self._formats:
                weights[self._formats[matrix.bits]] += round(matrix.weights)
        scheme = next((find_scheme(found.precision, found.name) for found, _ in weights.most_common()), None)
        return scheme and scheme._replace(
            form="mlx" if self._method == "mlx" else scheme.form,
            converts=self._method in ("", *gguf_facts()["converted_methods"]),
        )
