"""Reads a language model from a GGUF file. Its tensors give its size, whatever its architecture."""

import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from precadvisor.artifacts.weights.gguf import Gguf, read_all_parts
from precadvisor.artifacts.weights.tensor import Tensor
from precadvisor.catalog.facts.checkpoints import gguf_facts, gguf_scheme, place_of
from precadvisor.core.digest import digest
from precadvisor.core.errors import BadInput
from precadvisor.core.units import printable, quote
from precadvisor.workloads.models.base import Model, ModelUse
from precadvisor.workloads.models.config_structure import MOST_BLOCKS
from precadvisor.workloads.models.structure import AttentionSizes, Block, Matrix, Structure, count_blocks
from precadvisor.workloads.models.transformer import generating_model


def gguf_model(path: Path, use: ModelUse) -> Model:
    """Read the model in a GGUF file, or in all the parts of a split one."""
    gguf, files = read_all_parts(path)
    try:
        if not use.generating:
            raise BadInput("a GGUF file is for --workload llm-decode or llm-prefill")
        structure = _Reader(gguf).structure()._replace(path=str(files[0]))
        model = generating_model(printable(files[0].stem)[:60], "gguf", structure, use)
    except BadInput as error:
        raise BadInput(f"{quote(path.name)}: {error}") from None
    # Reading gigabytes would be slow, so sizes and times stand for the weights. A copy may keep
    # the time of modification, but not that of the last change.
    marks = [(str(file), (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in files]
    return model._replace(digest=digest(marks))


def _as_matrix(tensor: Tensor, part: str) -> Matrix:
    """Describe a stored tensor as a matrix of this part of the model."""
    *copies, outputs, inputs = tensor.shape
    last = "down" in tensor.name or "out" in tensor.name
    return Matrix(part, inputs, outputs, math.prod(copies), last, 8 * tensor.bytes / tensor.values)


class _Reader:
    """Builds a `Structure` from a GGUF file's tensors and metadata."""

    def __init__(self, gguf: Gguf) -> None:
        """Keep a GGUF file's parsed header, and read its architecture's name."""
        self._gguf, self._architecture = gguf, str(gguf.metadata.get("general.architecture"))

    def _number(self, key: str, layer: int = 0) -> int:
        """Return an integer from the metadata, or 0. If it lists one per layer, return `layer`'s."""
        value = self._gguf.metadata.get(f"{self._architecture}.{key}")
        value = value[layer % len(value)] if value and isinstance(value, list) else value
        return min(max(int(value), 0), 2**31) if isinstance(value, int) else 0

    def structure(self) -> Structure:
        """Group the tensors into layers, and return the model's structure."""
        layers: dict[int | None, list[Tensor]] = defaultdict(list)
        for tensor in self._gguf.tensors:
            if len(tensor.shape) > 1 and tensor.values:
                layers[place_of(tensor.name).layer].append(tensor)
        outer = layers.pop(None, [])
        names, width = {tensor.name for tensor in outer}, self._number("embedding_length")
        encoder = self._gguf.metadata.get(f"{self._architecture}.attention.causal") is False
        if encoder or not (width and "token_embd.weight" in names and 0 < len(layers) <= MOST_BLOCKS):
            raise BadInput(
                f"it holds no model that generates text; its architecture is {quote(self._architecture)}"
            )
        head = "output.weight" if "output.weight" in names else "token_embd.weight"
        depth = len(layers) - self._number("nextn_predict_layers")
        structure = Structure(
            width=width,
            blocks=count_blocks(
                self._block(at or 0, tensors) for at, tensors in layers.items() if (at or 0) < depth
            ),
            outer=tuple(_as_matrix(t, "head" if t.name == head else "embedding") for t in outer),
            active_share=min(
                (self._number("expert_used_count") or 1) / (self._number("expert_count") or 1), 1
            ),
            longest=self._number("context_length") or None,
        )
        bits = 8 * structure.stored_bytes(lambda matrix: matrix.bits) / structure.parameters
        return structure._replace(scheme=gguf_scheme(self._gguf.scheme, bits))

    def _block(self, layer: int, tensors: Iterable[Tensor]) -> Block:
        """Build one layer from its tensors."""
        parts = {tensor: place_of(tensor.name).part for tensor in tensors}
        matrices = tuple(
            _as_matrix(tensor, part if part in ("attention", "recurrent", "experts") else "mlp")
            for tensor, part in parts.items()
        )
        state = self._number("ssm.inner_size") * self._number("ssm.state_size")
        attends = any("attn_output" in tensor.name for tensor in parts)
        return Block(
            matrices,
            self._attention(layer) if attends else None,
            state if "recurrent" in parts.values() else 0,
        )

    def _attention(self, layer: int) -> AttentionSizes:
        """Return a layer's query size, KV cache size and window."""
        heads, window = self._number("attention.head_count", layer) or 1, self._window(layer)
        ending = "_swa" if window and self._number("attention.key_length_swa") else ""
        key_size = self._number(f"attention.key_length{ending}") or self._number("embedding_length") // heads
        value_size = self._number(f"attention.value_length{ending}") or key_size
        cached = (self._number("attention.head_count_kv", layer) or heads) * (key_size + value_size)
        if self._number("attention.key_length_mla"):
            cached = key_size
        reuses_cache = layer >= self._number("block_count") - self._number("attention.shared_kv_layers") > 0
        return AttentionSizes(heads * key_size, 0 if reuses_cache else cached, window)

    def _window(self, layer: int) -> int | None:
        """Return the length of a layer's sliding window, or None if it attends to the whole context."""
        key = "attention.sliding_window_pattern"
        if isinstance(self._gguf.metadata.get(f"{self._architecture}.{key}"), list):
            slides = bool(self._number(key, layer))
        else:
            period = self._number(key) or gguf_facts()["window_patterns"].get(self._architecture, 1)
            slides = layer % period < period - 1
        return (self._number("attention.sliding_window") or None) if slides else None
