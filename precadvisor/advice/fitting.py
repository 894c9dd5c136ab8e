"""Works out whether a language model fits in a device's memory, in which settings, and with what context."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from precadvisor.catalog.facts.language_runtimes import MemoryUse, memory_use
from precadvisor.catalog.facts.other_gpus import usable_memory
from precadvisor.core.devices import Device
from precadvisor.core.precisions import PRECISIONS, QUANTISED
from precadvisor.core.setting import Setting
from precadvisor.estimates.language import conditions_of
from precadvisor.workloads.network import Network

_MOST_OVERCOUNT = 3  # A size that is uncertain may be this many times too large.
_LONGEST_CONTEXT = 2**24  # For a model that states none.


class Fit:
    """A language model's memory needs on one device, in each of the `offered` settings."""

    def __init__(self, network: Network, device: Device, offered: Sequence[Setting]) -> None:
        """Prepare to work out which of the `offered` settings of a language model fit in memory."""
        assert network.structure
        self.network, self.structure = network, network.structure
        self._device, self.offered = device, offered
        self._needed: dict[tuple[Setting, int], int] = {}

    def _memory_use(self, setting: Setting) -> MemoryUse:
        """Return the memory that the system reserves, and that the setting's runtime needs."""
        return memory_use(conditions_of(setting, self._device))

    @cached_property
    def free(self) -> int | None:
        """The bytes that the driver or the system leaves for the model and its runtime."""
        total, use = self._device.memory_bytes, self._memory_use(Setting("", "fp16"))
        if not total or total == self._device.usable_memory_bytes:
            return total  # A driver's limit for an integrated GPU already leaves the system its share.
        left = round(max(total * (1 - use.reserved_share) - use.reserved_bytes, total / 4))
        return min(left, usable_memory(self._device) or left)

    def weight_bytes(self, setting: Setting) -> int:
        """Return the size of the weights in this setting."""
        return self.structure.stored_bytes(self.network.bits(setting))

    def _runtime_bytes(self, setting: Setting) -> int:
        """Return the size of the runtime's buffers, less any weights that stay on the host."""
        use, bits = self._memory_use(setting), self.network.bits(setting)
        tables = [m for m in self.structure.outer if m.part == "embedding" and use.table_on_host]
        return round(use.runtime_bytes - sum(matrix.weights * bits(matrix) / 8 for matrix in tables))

    def needed(self, setting: Setting, *, one_sequence: bool = False) -> int:
        """Return the total bytes that a setting needs, for the batch or for one sequence."""
        network = self.network.part(0) if one_sequence and self.network.batch > 1 else self.network
        if (key := (setting, network.batch)) not in self._needed:
            growing = network.cache_bytes(setting.precision) + network.activation_bytes(setting.precision)
            self._needed[key] = self.weight_bytes(setting) + self._runtime_bytes(setting) + growing
        return self._needed[key]

    @cached_property
    def _size_limit(self) -> float:
        """The most bytes that a setting may need and still count as fitting.

        If the model's size is uncertain, the smallest setting may exceed the free memory.
        """
        if not (self.free and self.structure.uncertainty):
            return self.free or float("inf")
        least = min((self.needed(setting, one_sequence=True) for setting in self.offered), default=0)
        return max(self.free, least) if least <= _MOST_OVERCOUNT * self.free else self.free

    def fits(self, setting: Setting) -> bool:
        """Return whether the setting fits with one sequence, since a batch can run in parts."""
        return self.needed(setting, one_sequence=True) <= self._size_limit

    @cached_property
    def _fitting(self) -> list[Setting]:
        """The offered settings that fit."""
        return list(filter(self.fits, self.offered))

    def widest_bits(self, precisions: Sequence[str]) -> float:
        """Return the bit width of the highest of these precisions that fits in memory, or 0 if none does.

        An empty list means all. The most is 16, which the checkpoint's own format also counts as.
        """
        allowed = [setting for setting in self._fitting if setting.precision in (precisions or PRECISIONS)]
        widths = (16 if self.network.comes_in(s) else min(PRECISIONS[s.precision].bits, 16) for s in allowed)
        return max(widths, default=0)

    def room_for_layers(self, library: str) -> int:
        """Return the bytes left on this GPU for the layers of a model that `library` splits across GPUs."""
        return max(0, round((self.free or 0) - self._memory_use(Setting(library, "fp16")).runtime_bytes))

    def is_needed(self, setting: Setting) -> bool:
        """Return whether a quantised setting is required: the model comes in it, or nothing wider fits."""
        if setting.precision not in QUANTISED or self.network.comes_in(setting):
            return setting.precision in QUANTISED
        bits = PRECISIONS[setting.precision].bits
        return not any(self.network.comes_in(s) or PRECISIONS[s.precision].bits > bits for s in self._fitting)

    def longest_context(self, setting: Setting) -> int | None:
        """Return the longest context that fits for each sequence of the batch, up to the model's limit."""
        if not (free := self.free):
            return None
        spare = free - self.needed(setting) + self.network.cache_bytes(setting.precision)

        def overflows(tokens: int) -> bool:
            """Return whether the KV cache for this many tokens would not fit."""
            return replace(self.network, shape=(tokens,)).cache_bytes(setting.precision) > spare

        return bisect_left(range(1, (self.structure.longest or _LONGEST_CONTEXT) + 1), True, key=overflows)

    def stated_context(self, setting: Setting) -> int | None:
        """Return the longest context in tokens that fits in memory, rounded down to two significant digits.

        The model's own limit is not rounded. Return None if the free memory is unknown.
        """
        tokens = self.longest_context(setting)
        if not tokens or tokens == self.structure.longest:
            return tokens
        step: int = 10 ** max(len(str(tokens)) - 2, 0)
        return tokens // step * step
