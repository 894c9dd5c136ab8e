"""Lists the library calls that a transformer makes, given its structure and a number of tokens."""

from collections.abc import Iterator

from precadvisor.workloads.models.base import LayerWork, pointwise
from precadvisor.workloads.models.structure import Matrix, Structure

# Eager calls in a block besides the products and attention: norms, sums, the activation and reshaping.
# A gated block comes with rotary positions and RMS norms, which are written as many small operations.
_POINTWISE_CALLS = {False: 8, True: 28}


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
