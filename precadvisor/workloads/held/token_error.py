"""The metric for `generate`."""

from difflib import SequenceMatcher
from typing import Any


def tokens(references: list[Any], outputs: list[Any]) -> float:
    """Return the share of the generated tokens that must be edited to match. Padding is -1."""
    edits = count = 0
    for rows in zip(references[0], outputs[0], strict=True):
        reference, output = (row[row >= 0].tolist() for row in rows)
        blocks = SequenceMatcher(None, reference, output, autojunk=False).get_opcodes()
        edits += sum(max(b - a, d - c) for kind, a, b, c, d in blocks if kind != "equal")
        count += max(len(reference), len(output))
    return edits / max(count, 1)
