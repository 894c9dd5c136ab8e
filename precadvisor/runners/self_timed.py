"""The base class for a runtime whose own programs time a language model and measure its error."""

from pathlib import Path

from precadvisor.core.setting import Setting
from precadvisor.core.trial import Installation
from precadvisor.runners.network import NetworkRunner
from precadvisor.workloads.network import Network

DECODED_TOKENS = 16  # In each timed call of decoding.


class SelfTimedRunner(NetworkRunner):
    """A runner that calls external programs. Errors are measured against its default setting."""

    most_sequences = 2**31  # The most that it runs at once. The rest of a batch waits its turn.
    installation: Installation | None = None
    longest_context: int | None = None  # The tokens that fit in memory for each sequence, with the pick.

    def build_guess(self, setting: Setting) -> float:
        """Return a guess at the seconds that building the setting takes."""
        raise NotImplementedError

    def time_calls(self, setting: Setting, build: Path, part: Network, repeats: int) -> list[float]:
        """Time `repeats` calls of `part`, the whole or a reduced workload, and return the seconds of each.

        A warm-up comes first. `build` is the folder of the converted model.
        """
        raise NotImplementedError

    def handicap(self) -> str | None:
        """Return a warning if the runtime is installed in a slow build, such as one without AVX2, or None."""
        return None

    def save_reference(self, text: Path, tokens: int, folder: Path) -> None:
        """Save the default setting's output for up to `tokens` tokens of the text to the folder."""
        raise NotImplementedError

    def errors(self, setting: Setting, build: Path, reference: Path) -> dict[str, float]:
        """Return the setting's errors against the saved reference, by metric name."""
        raise NotImplementedError
