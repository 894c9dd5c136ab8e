"""Judges the tokens that a model generates."""

import math
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precadvisor.core.trial import Trial
from precadvisor.trials.metrics import Compared

_ENOUGH_SEQUENCES = 500  # With more, the count of edits is not a matter of luck.


def judge_generated(samples: Sequence[Compared]) -> Trial:
    """Return a result whose error is the edit distance from the reference's generated tokens, per token.

    Each sample has the tokens, with -1 for padding, and the gap between the top two logits at each step.
    Short texts can match by luck, so those gaps also give an estimate for other inputs.
    """
    edits, count, sequences, leads, shifts = 0, 0, 0, [], []
    for (wanted, wanted_leads), (found, found_leads), _ in samples:
        if not np.isfinite(found_leads).all():
            return Trial(finite=False)
        for rows in zip(wanted, found, strict=True):
            reference, output = (row[row >= 0].tolist() for row in rows)
            blocks = SequenceMatcher(None, reference, output, autojunk=False).get_opcodes()
            edits += sum(max(b - a, d - c) for kind, a, b, c, d in blocks if kind != "equal")
            count += max(len(reference), len(output))
        sequences += len(wanted)
        leads.append(wanted_leads)
        if np.array_equal(wanted, found) and wanted_leads.shape == found_leads.shape:
            shifts.append(np.abs(found_leads - wanted_leads))
    trial = Trial(error=edits / max(count, 1))
    if not shifts or sequences > _ENOUGH_SEQUENCES:
        return trial
    # A changed token can change all that follow it, which is half of a sequence on average.
    likely = _chance_of_a_change(np.concatenate(leads), np.concatenate(shifts)) * (count / sequences + 1) / 2
    return trial._replace(likely_error=min(likely, 1))


def _chance_of_a_change(leads: NDArray[Any], shifts: NDArray[Any]) -> float:
    """Estimate the chance that reduced precision changes the token chosen at one decoding step.

    `leads` are the reference's gaps between the top two logits, and `shifts` are how much those gaps changed.
    A short run seldom has a near tie, so the smallest gaps are taken to be spread evenly from zero.
    """
    rank = math.isqrt(len(leads))
    small = max(float(np.sort(leads)[rank - 1]), 1e-9)
    # Half of the shifts go against the leader.
    return float(shifts.mean()) / 2 * rank / len(leads) / small
