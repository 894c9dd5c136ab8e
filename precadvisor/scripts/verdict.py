"""What came of replaying one region."""

from typing import NamedTuple

from precadvisor.advice.answer import Advice
from precadvisor.scripts.patch import Edit

OUT_OF_TIME = "the time ran out; --timeout allows more"


class CannotReplay(Exception):
    """Raised with the reason that a region gets no advice, so that those inside it are tried."""


class Verdict(NamedTuple):
    """The advice on a region, with the change that follows from it, if any."""

    advice: Advice
    reason: str  # A sentence or two.
    change: str | None = None  # Such as "fp32" or "bf16 autocast".
    speedup: float | None = None
    error: float | None = None
    edits: tuple[Edit, ...] = ()
