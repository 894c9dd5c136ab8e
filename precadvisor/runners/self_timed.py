"""A runtime that is a set of programs, which time and judge a language model themselves."""

from pathlib import Path

from precadvisor.core.setting import Setting
from precadvisor.core.trial import Installation
from precadvisor.runners.network import NetworkRunner
from precadvisor.workloads.network import Network

DECODED_TOKENS = 16  # In each timed call of decoding.


class SelfTimedRunner(NetworkRunner):
    """Its default setting is the model as it comes, which the others are judged against."""

    most_sequences = 2**31  # That it runs at once. The rest of a batch waits its turn.
    installation: Installation | None = None
    longest_context: int | None = None  # The room that the answer states for the pick, for each sequence.

    def build_guess(self, setting: Setting) -> float:
        """Seconds."""
        raise NotImplementedError

    def time_calls(self, setting: Setting, build: Path, part: Network, repeats: int) -> list[float]:
        """Return the seconds of each of so many warm calls of that part of the workload."""
        raise NotImplementedError

    def handicap(self) -> str | None:
        """What makes this build of the programs slower than others, if that is known."""
        return None

    def save_reference(self, text: Path, tokens: int, folder: Path) -> None:
        """Keeps the default setting's output over up to so many tokens of the text."""
        raise NotImplementedError

    def errors(self, setting: Setting, build: Path, reference: Path) -> dict[str, float]:
        """By metric."""
        raise NotImplementedError
