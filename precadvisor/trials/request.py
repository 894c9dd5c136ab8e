"""What a worker needs to know to run trials."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from precadvisor.core.devices import Device
from precadvisor.core.trial import Installation, PlannedTrial
from precadvisor.workloads.question import Question


class TrialRequest(NamedTuple):
    question: Question
    device: Device
    installations: Mapping[str, Installation | None]
    plans: Sequence[PlannedTrial]
    references: Sequence[PlannedTrial]  # Errors are measured against the first of these that runs.
    seconds: float  # The time that these plans may take together.
    rival_seconds: float  # The fastest time known so far. Clear losers get less attention.
    fraction: float = 1  # Of a model's batch, that there is time for. It is the same for every library.
    builds_after: float = 0  # Builds from before this time are made again.
