"""A transformer as matrices and caches, from which its size, its work and its memory all follow."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from precadvisor.catalog.facts.checkpoints import Scheme

_UNREAD = ("embedding", "tower")  # A token reads one row of the first, and none of the second.
_GGUF_BLOCK = 256


class Matrix(NamedTuple):
    part: str  # As database/checkpoints.toml names them. Tied tables are one "head".
    inputs: int
    outputs: int
    copies: float = 1
    last: bool = False  # It ends its part.
    bits: float = 16  # For each weight, as the checkpoint holds it.

    @property
    def weights(self) -> float:
        return self.inputs * self.outputs * self.copies

    def bits_in(self, scheme: Scheme) -> float:
        """Once converted to the scheme."""
        if self.part == "tower":  # llama.cpp keeps it in a file of its own, which text does not need.
            return 0 if scheme.form == "gguf" else 16
        table = {"head": scheme.head_bits, "embedding": scheme.embedding_bits}.get(self.part)
        if scheme.uneven_bits and self.inputs % _GGUF_BLOCK:
            return scheme.uneven_bits[self.part == "head"]
        return table or scheme.bits


class Attention(NamedTuple):
    queries: int  # Values for each token, over all the heads.
    cached: int  # Keys and values kept for each token.
    window: int | None = None

    def span(self, context: int) -> int:
        return min(context, self.window or context)


class Block(NamedTuple):
    matrices: tuple[Matrix, ...]
    attention: Attention | None = None
    state: int = 0  # Values that a recurrent layer keeps, in FP32, however long the context.


Bits = Callable[[Matrix], float]


class Structure(NamedTuple):
    width: int
    blocks: tuple[tuple[Block, int], ...]  # Each distinct one, and how often it occurs.
    outer: tuple[Matrix, ...] = ()
    gated: bool = True
    active_share: float = 1  # Of the experts, for one token.
    longest: int | None = None  # Tokens of context.
    scheme: Scheme | None = None  # Of a GGUF file, or of a quantised checkpoint.
    draft_bytes: int = 0  # Of layers that are loaded only for speculative decoding, and count nowhere else.
    doubt: str | None = None  # Why the size is unsure.
    path: str | None = None  # Of the GGUF file, or of the folder with the weights.

    @property
    def in_gguf(self) -> bool:
        return bool(self.scheme and self.scheme.form == "gguf")

    @property
    def depth(self) -> int:
        return sum(count for _, count in self.blocks)

    def matrices(self) -> Iterator[Matrix]:
        for block, count in self.blocks:
            yield from (matrix._replace(copies=matrix.copies * count) for matrix in block.matrices)
        yield from self.outer

    def attentions(self) -> list[tuple[Attention, int]]:
        return [(block.attention, count) for block, count in self.blocks if block.attention]

    @property
    def parameters(self) -> float:
        return sum(matrix.weights for matrix in self.matrices())

    def share_read(self, matrix: Matrix, tokens: float = 1) -> float:
        """Each token picks its experts, so together they come to read them all."""
        if matrix.part == "experts":
            return float(1 - (1 - self.active_share) ** tokens)
        return matrix.part not in _UNREAD

    @property
    def active_parameters(self) -> float:
        return sum(matrix.weights * self.share_read(matrix) for matrix in self.matrices())

    def stored_bytes(self, bits: Bits) -> int:
        return round(sum(matrix.weights * bits(matrix) for matrix in self.matrices()) / 8)

    def bytes_read(self, bits: Bits, tokens: float) -> float:
        return sum(m.weights * bits(m) * self.share_read(m, tokens) for m in self.matrices()) / 8

    def cache_bytes(self, context: int, value_bytes: float = 2) -> int:
        """For one sequence."""
        values = sum(each.cached * each.span(context) * count for each, count in self.attentions())
        return round(values * value_bytes) + 4 * sum(block.state * count for block, count in self.blocks)

    def changed(self, change: Callable[[Matrix], Matrix]) -> "Structure":
        return self._replace(
            blocks=tuple((b._replace(matrices=tuple(map(change, b.matrices))), n) for b, n in self.blocks),
            outer=tuple(map(change, self.outer)),
        )


def grouped(blocks: Iterable[Block]) -> tuple[tuple[Block, int], ...]:
    return tuple(Counter(blocks).items())
