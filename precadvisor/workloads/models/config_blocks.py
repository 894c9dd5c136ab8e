"""Works out the matrices of one transformer layer from a config.json."""

import math
import re
from collections.abc import Mapping

from precadvisor.catalog.facts.models import config_terms
from precadvisor.core.errors import BadInput
from precadvisor.workloads.models.config_values import Config, key_for, size, value_of, whole_number
from precadvisor.workloads.models.structure import AttentionSizes, Block, Matrix


def is_gated(config: Config) -> bool:
    """Return whether the feed-forward layers are gated, as with SwiGLU, and so have a third matrix."""
    if isinstance(config.get("gated"), bool):
        return bool(config["gated"])
    activation = f"{value_of(config, 'activation')} {config.get('feed_forward_proj')}".lower()
    if re.search("relu2|xielu", activation):
        return False
    recent = "num_key_value_heads" in config and not value_of(config, "activation")
    return bool(re.search("silu|swish|gated|glu", activation)) or "rms_norm_eps" in config or recent


class LayerConfig:
    """The view of a config.json for the layer at `index`. Each `term` below stands for several keys."""

    def __init__(self, config: Config, index: int) -> None:
        """Prepare to read the sizes of layer number `index` from a transformer's config.json."""
        self._config, self._index = config, index
        self._width, self._gated = size(config, "width"), is_gated(config)

    def _size(self, term: str, default: int | None = None) -> int:
        """Return this layer's value of a size in the config, such as "width", or else `default`."""
        return size(self._config, term, default, self._index)

    def _own_entry(self, term: str) -> str | None:
        """Return this layer's entry in the config's per-layer list or pattern string for `term`, or None."""
        entries = value_of(self._config, term)
        return (
            str(entries[self._index % len(entries)]) if entries and isinstance(entries, list | str) else None
        )

    def _is_listed_in(self, term: str) -> bool | None:
        """Return whether the config's list of layer indices for `term` has this layer, or None if absent."""
        indices = value_of(self._config, term)
        return self._index in indices if isinstance(indices, list) else None

    def _is_every_nth(self, term: str) -> bool | None:
        """Return whether an "every n layers" setting selects this layer, or None if there is none.

        It selects the last layer of each n, unless the config gives an offset.
        """
        pattern = value_of(self._config, f"{term}_period")
        if isinstance(pattern, str) and pattern.isalpha():  # Such as LLLG, for local and global.
            return pattern[self._index % len(pattern)] == "G"
        if not (period := self._size(f"{term}_period", 0)):
            return None
        offset = self._config.get(config_terms().keys[f"{term}_offset"][0], period - 1)
        return bool(self._index % period == offset)

    @property
    def kind(self) -> str | None:
        """The kind of layer, such as "full", "sliding" or "recurrent", or None for an unknown one."""
        if (listed := self._own_entry("layer_kinds")) is not None:
            return next((kind for kind, names in config_terms().layer_kinds.items() if listed in names), None)
        if False in (self._is_listed_in("attention_layers"), self._is_every_nth("attention")):
            return "recurrent"
        if not key_for(self._config, "heads") and key_for(self._config, "state"):
            return "recurrent"
        windowed = self._config.get("use_sliding_window", True) and not self._is_every_nth("unwindowed")
        return "sliding" if windowed and key_for(self._config, "window") else "full"

    def block(self) -> Block:
        """Return this layer's matrices, attention and recurrent state."""
        if isinstance(own := value_of(self._config, "blocks"), list) and own:
            return self._block_from_own_config(own[self._index % len(own)])
        kind = self.kind
        if kind in ("mlp", "moe"):
            return Block(self._expert_matrices() if kind == "moe" else self._mlp("mlp", self._size("inner")))
        mixer = self._recurrent_block() if kind == "recurrent" else self._attention_block(kind == "sliding")
        if self._config.get("mixers_in_parallel"):
            other = self._recurrent_block()
            mixer = Block(mixer.matrices + other.matrices, mixer.attention, other.state)
        if self._config.get("mixers_alone"):
            return mixer
        return mixer._replace(matrices=mixer.matrices + self._feed_forward())

    def _block_from_own_config(self, own: object) -> Block:
        """Build a layer that has its own entry in `block_configs`, as in Nemotron Super."""
        match own:
            case {"attention": Mapping() as attention, "ffn": Mapping() as ffn}:
                block, heads = Block(()), self._size("heads")
                if group := attention.get("n_heads_in_group"):
                    key_heads = max(1, heads // whole_number(group, "n_heads_in_group"))
                    layer = LayerConfig({**self._config, "num_key_value_heads": key_heads}, self._index)
                    block = layer._attention_block(sliding=False)
                factor = ffn.get("ffn_mult")
                if not (isinstance(factor, int | float) and 0 < factor < 1000):
                    return block
                inner = 256 * math.ceil(2 * factor * self._width / 3 / 256)
                return block._replace(matrices=block.matrices + self._mlp("mlp", inner))
        raise BadInput("each of block_configs must give attention and ffn")

    def _attention_block(self, sliding: bool) -> Block:
        """Build the attention part: the query, key, value and output matrices, and the KV cache."""
        config, width, heads = self._config, self._width, self._size("layer_heads", self._size("heads"))
        if key_for(config, "latent"):
            return self._latent_attention(heads)
        one_head = config.get("multi_query") and not config.get("new_decoder_architecture")
        key_heads = 1 if one_head else self._size("key_heads", heads)
        head_size, which = self._size("head_size", max(1, width // heads)), "sliding" if sliding else "full"
        key_heads = self._size(f"{which}_key_heads", key_heads)
        head_size = self._size(f"{which}_head_size", head_size)
        value_size = self._size("value_size", head_size)
        gate = 2 if value_of(config, "attention_gate") else 1
        keys, values = key_heads * head_size, key_heads * value_size
        matrices = (
            *(Matrix("attention", width, outputs) for outputs in (gate * heads * head_size, keys, values)),
            Matrix("attention", heads * value_size, width, last=True),
        )
        shares_by_depth = self._index >= self._size("depth") - self._size("layers_sharing_keys", 0)
        shares_by_run = config.get("use_cla") and self._index % self._size("run_sharing_keys", 1)
        cached = 0 if shares_by_depth or shares_by_run else keys + values  # It may reuse an earlier cache.
        window = self._size("window", 0) if sliding else 0
        return Block(matrices, AttentionSizes(heads * head_size, cached, window or None))

    def _latent_attention(self, heads: int) -> Block:
        """Build DeepSeek's attention, which caches one short vector for both keys and values."""
        width, latent, rotary = self._width, self._size("latent"), self._size("rotary_size", 64)
        plain, rank = self._size("plain_size", 128), self._size("query_rank", 0)
        queries, value_size = heads * (plain + rotary), self._size("value_size", plain)
        shapes = [(width, rank), (rank, queries)] if rank else [(width, queries)]
        shapes += [(width, latent + rotary), (latent, heads * (plain + value_size))]
        matrices = [Matrix("attention", *shape) for shape in shapes]
        matrices.append(Matrix("attention", heads * value_size, width, last=True))
        return Block(tuple(matrices), AttentionSizes(queries, latent + rotary))

    def _recurrent_block(self) -> Block:
        """Build the part that replaces attention: a gated delta net, Mamba or a short convolution."""
        width = self._width
        if key_for(self._config, "linear_value_heads"):  # A gated delta net.
            key_size = self._size("linear_key_size")
            inner = self._size("linear_value_heads") * self._size("linear_value_size")
            first, state = 2 * self._size("linear_key_heads") * key_size + 2 * inner, inner * key_size
        elif state_size := self._size("state", 0):  # Mamba.
            inner = self._size("mamba_heads", 0) * self._size("mamba_head_size", 0)
            inner = self._size("mamba_inner", inner or self._size("mamba_expansion", 2) * width)
            first, state = 2 * inner + 2 * self._size("mamba_groups", 1) * state_size, inner * state_size
            if not key_for(self._config, "mamba_groups"):  # The first Mamba projects its step size too.
                first += 2 * self._size("mamba_step_rank", 0) * inner // width
        else:  # A short convolution.
            first, inner, state = 3 * width, width, 3 * width
        matrices = Matrix("recurrent", width, first), Matrix("recurrent", inner, width, last=True)
        return Block(matrices, state=state)

    def _mlp(self, part: str, inner: int, copies: int = 1, width: int = 0) -> tuple[Matrix, ...]:
        """Return the up and down matrices of `copies` MLPs with hidden size `inner`.

        `part` labels them, such as "experts". `width` is the input size, by default the model's.
        """
        width = width or self._width
        first = Matrix(part, width, inner, 2 * copies if self._gated else copies)
        return (first, Matrix(part, inner, width, copies, last=True)) if inner else ()

    def _feed_forward(self) -> tuple[Matrix, ...]:
        """Return the matrices of the feed-forward part, which is an MLP or a mixture of experts."""
        config = self._config
        inner = self._size("dense_inner", self._size("inner", 4 * self._width))
        if config.get("halved"):  # The size is that of both of the first matrices.
            inner //= 2
        if config.get("block_auto_adjust_ff_dim"):
            inner = 256 * math.ceil(2 * inner / 3 / 256)
        if self._size("experts", 1) == 1 or not self._has_experts():
            alone = self._size("experts", 1) == 1 and self._size("shared_inner", 0)
            return self._mlp("mlp", alone or inner)
        return self._expert_matrices() + self._mlp("shared", inner if config.get("enable_moe_block") else 0)

    def _has_experts(self) -> bool:
        """Return whether this layer has experts. Some layers of a mixture-of-experts model are dense."""
        if (listed := self._own_entry("expert_layer_kinds")) not in (None, *"0123456789"[2:]):
            return listed in ("1", "sparse", "moe", "True")
        dense = self._index < self._size("dense_layers", 0) or self._is_listed_in("dense_layer_list")
        if dense or self._config.get("is_moe") is False:
            return False
        return False not in (self._is_listed_in("expert_layers"), self._is_every_nth("expert"))

    def _expert_matrices(self) -> tuple[Matrix, ...]:
        """Return the matrices of the routed experts and of the shared ones."""
        inner, latent = self._size("expert_inner", self._size("inner", 0)), self._size("expert_width", 0)
        shared = self._size("shared_inner", self._size("shared_experts", 0) * inner)
        matrices = self._mlp("experts", inner, self._size("experts"), latent) + self._mlp("shared", shared)
        return (*matrices, Matrix("shared", self._width, latent, 2)) if latent else matrices
