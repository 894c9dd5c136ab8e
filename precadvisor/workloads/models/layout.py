"""Lists the library calls that a model makes, given a transformer's structure or only the weights' shapes."""

import math
from collections.abc import Iterable, Iterator

from precadvisor.workloads.models.base import LayerWork, pointwise
from precadvisor.workloads.models.structure import Matrix, Structure

# Eager calls in a block besides the products and attention: norms, sums, the activation and reshaping.
# A gated block comes with rotary positions and RMS norms, which are written as many small operations.
_POINTWISE_CALLS = {False: 8, True: 28}
# An average convolution of an image network works at a sixteenth of the height and width.
_TYPICAL_SHRINKAGE = 256


def _product(rows: int, matrix: Matrix, copies: float) -> LayerWork:
    """Describe multiplying `rows` tokens by `copies` matrices of this shape."""
    repeats = max(1, round(copies))
    weights = matrix.inputs * matrix.outputs * copies / repeats
    return LayerWork(
        "product", rows * matrix.inputs, rows * matrix.outputs, 2 * rows * weights, weights, repeats
    )


def block_layers(structure: Structure, rows: int, context: int, reach: float) -> Iterator[LayerWork]:
    """Yield the work of every block, for `rows` new tokens in this context.

    `reach` is how many tokens a query attends to, unless a sliding window is shorter.
    """
    for block, count in structure.blocks:
        for matrix in block.matrices:
            layer = _product(rows, matrix, matrix.copies * count * structure.share_read(matrix))
            yield layer
            if matrix.part not in ("attention", "recurrent") and not matrix.last:
                yield pointwise(rows * matrix.outputs, repeats=layer.repeats)
        if attention := block.attention:
            queries, span = rows * attention.queries, attention.span(context)
            operations = 4 * queries * min(span, reach)
            yield LayerWork("attention", queries + span * attention.cached, queries, operations, 0, count)
        yield pointwise(rows * structure.width, repeats=_POINTWISE_CALLS[structure.gated] * count)


def generating_layers(structure: Structure, context: int, *, decoding: bool) -> tuple[LayerWork, ...]:
    """Return the work of decoding one token, or of reading a prompt of `context` tokens.

    A prompt's tokens each see half of it, on average, and only the last one needs logits.
    """
    rows, reach = (1, context) if decoding else (context, context / 2)
    heads = [_product(1, matrix, matrix.copies) for matrix in structure.outer if matrix.part == "head"]
    return (*block_layers(structure, rows, context, reach), *heads)


def training_layers(structure: Structure, tokens: int) -> tuple[LayerWork, ...]:
    """Return the forward work of a language model in training, where every token needs logits and a loss."""
    heads = [_product(tokens, matrix, matrix.copies) for matrix in structure.outer if matrix.part == "head"]
    losses = [pointwise(head.outputs, repeats=2) for head in heads]  # A cast to FP32, and a log-softmax.
    return (*block_layers(structure, tokens, tokens, tokens / 2), *heads, *losses)


def layers_from_shapes(
    shapes: Iterable[tuple[int, ...]], positions: int, *, convolutional: bool
) -> Iterator[LayerWork]:
    """Guess a model's layers from the shapes of its weights, for that many pixels or tokens."""
    for shape in shapes:
        if len(shape) >= 2:
            is_filter = len(shape) > 2
            rows = positions
            if convolutional:
                rows = max(1, positions // _TYPICAL_SHRINKAGE) if is_filter else 1
            inputs, outputs, count = rows * shape[1], rows * shape[0], math.prod(shape)
            yield LayerWork(
                "convolution" if is_filter else "product", inputs, outputs, 2 * count * rows, count
            )
            yield pointwise(outputs, repeats=2)
