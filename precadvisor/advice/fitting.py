"""Whether a language model fits a device, in which settings, and with how long a context."""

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

_MOST_OVERCOUNT = 3  # A size that is unsure may be this many times too large.
_LONGEST_CONTEXT = 2**24  # For a model that states none.


class Fit:
    def __init__(self, network: Network, device: Device, offered: Sequence[Setting]) -> None:
        assert network.structure
        self.network, self.structure = network, network.structure
        self._device, self.offered = device, offered
        self._needed: dict[tuple[Setting, int], int] = {}

    def _use(self, setting: Setting) -> MemoryUse:
        return memory_use(conditions_of(setting, self._device))

    @cached_property
    def free(self) -> int | None:
        """The bytes that the driver or the system leaves for the model and its runtime."""
        total, use = self._device.memory_bytes, self._use(Setting("", "fp16"))
        if not total or total == self._device.usable_memory_bytes:
            return total  # A driver's limit for an integrated GPU already leaves the system its share.
        left = round(max(total * (1 - use.reserved_share) - use.reserved_bytes, total / 4))
        return min(left, usable_memory(self._device) or left)

    def weight_bytes(self, setting: Setting) -> int:
        return self.structure.stored_bytes(self.network.bits(setting))

    def _other_bytes(self, setting: Setting) -> int:
        """The runtime's buffers and the activations, less any weights that stay on the host."""
        use, bits = self._use(setting), self.network.bits(setting)
        tables = [m for m in self.structure.outer if m.part == "embedding" and use.table_on_host]
        return round(use.runtime_bytes - sum(matrix.weights * bits(matrix) / 8 for matrix in tables))

    def needed(self, setting: Setting, *, one_sequence: bool = False) -> int:
        """Every rule asks, so each is worked out once."""
        network = self.network.part(0) if one_sequence and self.network.batch > 1 else self.network
        if (key := (setting, network.batch)) not in self._needed:
            growing = network.cache_bytes(setting.precision) + network.activation_bytes(setting.precision)
            self._needed[key] = self.weight_bytes(setting) + self._other_bytes(setting) + growing
        return self._needed[key]

    @cached_property
    def _room(self) -> float:
        """Where the size is unsure, the smallest setting gets the benefit of the doubt."""
        if not (self.free and self.structure.doubt):
            return self.free or float("inf")
        least = min((self.needed(setting, one_sequence=True) for setting in self.offered), default=0)
        return max(self.free, least) if least <= _MOST_OVERCOUNT * self.free else self.free

    def fits(self, setting: Setting) -> bool:
        """With one sequence, as a batch can run in parts."""
        return self.needed(setting, one_sequence=True) <= self._room

    @cached_property
    def _fitting(self) -> list[Setting]:
        return list(filter(self.fits, self.offered))

    def widest_bits(self, precisions: Sequence[str]) -> float:
        """Return the width of the widest setting that fits, or 0. The model as it comes counts as 16 bits."""
        allowed = [setting for setting in self._fitting if setting.precision in (precisions or PRECISIONS)]
        widths = (16 if self.network.comes_in(s) else min(PRECISIONS[s.precision].bits, 16) for s in allowed)
        return max(widths, default=0)

    def room_for_layers(self, library: str) -> int:
        """Return the bytes that this device adds to another's, when a model is split between them."""
        return max(0, round((self.free or 0) - self._use(Setting(library, "fp16")).runtime_bytes))

    def is_needed(self, setting: Setting) -> bool:
        """Whether the model comes in that narrow setting, or fits in no wider one."""
        if setting.precision not in QUANTISED or self.network.comes_in(setting):
            return setting.precision in QUANTISED
        bits = PRECISIONS[setting.precision].bits
        return not any(self.network.comes_in(s) or PRECISIONS[s.precision].bits > bits for s in self._fitting)

    def longest_context(self, setting: Setting) -> int | None:
        """For each sequence of the batch, up to the model's own limit. A long prompt is read in pieces."""
        if not (free := self.free):
            return None
        spare = free - self.needed(setting) + self.network.cache_bytes(setting.precision)

        def overflows(tokens: int) -> bool:
            return replace(self.network, shape=(tokens,)).cache_bytes(setting.precision) > spare

        return bisect_left(range(1, (self.structure.longest or _LONGEST_CONTEXT) + 1), True, key=overflows)

    def stated_context(self, setting: Setting) -> int | None:
        """Return the longest context, rounded down to two digits unless it is the model's own limit."""
        tokens = self.longest_context(setting)
        if not tokens or tokens == self.structure.longest:
            return tokens
        step: int = 10 ** max(len(str(tokens)) - 2, 0)
        return tokens // step * step
