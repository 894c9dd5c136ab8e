"""Judges the tokens that a model generates."""

from collections.abc import Sequence
from difflib import SequenceMatcher

import numpy as np

from precadvisor.core.trial import Trial
from precadvisor.trials.metrics import Compared, judge
from precadvisor.workloads.metric import Metric


def judge_generated(samples: Sequence[Compared]) -> Trial:
    """Return an untimed trial whose error is the edit distance of the generated tokens, over their count.

    Each sample has the tokens, with -1 for padding, and the top logit's lead over the next at each step.
    Short texts can match by luck, so those leads also give an estimate for other inputs.
    """
    edits, count, leads = 0, 0, []
    for (wanted, wanted_leads), (found, found_leads), _ in samples:
        if not np.isfinite(found_leads).all():
            return Trial(finite=False)
        for rows in zip(wanted, found, strict=True):
            reference, output = (row[row >= 0].tolist() for row in rows)
            blocks = SequenceMatcher(None, reference, output, autojunk=False).get_opcodes()
            edits += sum(max(b - a, d - c) for kind, a, b, c, d in blocks if kind != "equal")
            count += max(len(reference), len(output))
        if np.array_equal(wanted, found) and wanted_leads.shape == found_leads.shape:
            as_logits = (np.stack([x, np.zeros_like(x)], axis=1) for x in (wanted_leads, found_leads))
            leads.append(Compared(*([logits] for logits in as_logits)))
    return Trial(error=edits / max(count, 1), likely_error=judge(Metric("top1"), leads).likely_error)
