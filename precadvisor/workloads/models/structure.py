"""A transformer as matrices and caches, from which its size, its work and its memory all follow."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from precadvisor.catalog.facts.checkpoints import Scheme

_UNREAD = ("embedding", "tower")  # A token reads one row of the first, and none of the second.
_GGUF_BLOCK = 256


class Matrix(NamedTuple):
    """A weight matrix, or `copies` of one shape."""

    part: str  # As database/checkpoints.toml names them. Tied tables are one "head".
    inputs: int
    outputs: int
    copies: float = 1
    last: bool = False  # Whether it is the output matrix of its part.
    bits: float = 16  # For each weight, as the checkpoint holds it.

    @property
    def weights(self) -> float:
        """The number of weights in all the copies."""
        return self.inputs * self.outputs * self.copies

    def bits_in(self, scheme: Scheme) -> float:
        """Return the bits per weight that the matrix would have after conversion to `scheme`."""
        if self.part == "tower":  # llama.cpp keeps it in a file of its own, which text does not need.
            return 0 if scheme.form == "gguf" else 16
        table = {"head": scheme.head_bits, "embedding": scheme.embedding_bits}.get(self.part)
        if scheme.uneven_bits and self.inputs % _GGUF_BLOCK:
            return scheme.uneven_bits[self.part == "head"]
        return table or scheme.bits


class AttentionSizes(NamedTuple):
    """The sizes of one layer's attention."""

    queries: int  # Values for each token, over all the heads.
    cached: int  # Keys and values kept for each token.
    window: int | None = None

    def span(self, context: int) -> int:
        """Return how many tokens of the context the layer attends to."""
        return min(context, self.window or context)


class Block(NamedTuple):
    """One layer of a transformer."""

    matrices: tuple[Matrix, ...]
    attention: AttentionSizes | None = None
    state: int = 0  # Values that a recurrent layer keeps, in FP32, however long the context.


Bits = Callable[[Matrix], float]


class Structure(NamedTuple):
    """A transformer's layers, embedding tables and output head."""

    width: int
    blocks: tuple[tuple[Block, int], ...]  # Each distinct one, and how often it occurs.
    outer: tuple[Matrix, ...] = ()
    gated: bool = True
    active_share: float = 1  # The fraction of the experts that one token uses.
    longest: int | None = None  # The longest context, in tokens.
    scheme: Scheme | None = None  # Set for a GGUF file or a quantised checkpoint.
    draft_bytes: int = 0  # Layers that are loaded only for speculative decoding. They count nowhere else.
    uncertainty: str | None = None  # Why the size is uncertain.
    path: str | None = None  # The GGUF file, or the folder with the weights.

    @property
    def in_gguf(self) -> bool:
        """Whether the weights are in a GGUF file."""
        return bool(self.scheme and self.scheme.form == "gguf")

    @property
    def depth(self) -> int:
        """The number of layers."""
        return sum(count for _, count in self.blocks)

    def matrices(self) -> Iterator[Matrix]:
        """Yield every matrix, with its `copies` counted over all the layers that have it."""
        for block, count in self.blocks:
            yield from (matrix._replace(copies=matrix.copies * count) for matrix in block.matrices)
        yield from self.outer

    def attentions(self) -> list[tuple[AttentionSizes, int]]:
        """Return each distinct attention, with the number of layers that have it."""
        return [(block.attention, count) for block, count in self.blocks if block.attention]

    @property
    def parameters(self) -> float:
        """The total number of weights."""
        return sum(matrix.weights for matrix in self.matrices())

    def share_read(self, matrix: Matrix, tokens: float = 1) -> float:
        """Return the fraction of a matrix that a call on `tokens` tokens reads.

        Each token picks its own experts, so more tokens read more of them.
        """
        if matrix.part == "experts":
            return float(1 - (1 - self.active_share) ** tokens)
        return 0 if matrix.part in _UNREAD else 1

    @property
    def active_parameters(self) -> float:
        """The number of weights that one token uses."""
        return sum(matrix.weights * self.share_read(matrix) for matrix in self.matrices())

    def stored_bytes(self, bits: Bits) -> int:
        """Return the size of all the weights, given each matrix's bits per weight."""
        return round(sum(matrix.weights * bits(matrix) for matrix in self.matrices()) / 8)

    def bytes_read(self, bits: Bits, tokens: float) -> float:
        """Return the bytes of weights that a call on `tokens` tokens reads."""
        return sum(m.weights * bits(m) * self.share_read(m, tokens) for m in self.matrices()) / 8

    def cache_bytes(self, context: int, value_bytes: float = 2) -> int:
        """Return the size of one sequence's KV cache and recurrent state."""
        values = sum(each.cached * each.span(context) * count for each, count in self.attentions())
        return round(values * value_bytes) + 4 * sum(block.state * count for block, count in self.blocks)

    def changed(self, change: Callable[[Matrix], Matrix]) -> "Structure":
        """Return a copy of this transformer's structure, with `change` applied to every weight matrix."""
        return self._replace(
            blocks=tuple((b._replace(matrices=tuple(map(change, b.matrices))), n) for b, n in self.blocks),
            outer=tuple(map(change, self.outer)),
        )


def count_blocks(blocks: Iterable[Block]) -> tuple[tuple[Block, int], ...]:
    """Return each distinct block with the number of times that it occurs."""
    return tuple(Counter(blocks).items())
