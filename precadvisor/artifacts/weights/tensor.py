"""One tensor, as a header describes it."""

import math
from typing import NamedTuple

from precadvisor.core.errors import BadInput
from precadvisor.core.units import format_bytes

MOST_TENSORS = 500_000
LARGEST_HEADER = 100_000_000


class Tensor(NamedTuple):
    name: str
    type: str  # As its format names it.
    shape: tuple[int, ...]  # Row-major.
    bytes: int

    @property
    def values(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)


def check_not_truncated(size: int, needed: int) -> None:
    """Raise `BadInput` if a file's `size` in bytes is less than the `needed` that its header implies."""
    if size < needed:
        sizes = f"it has {format_bytes(size)} of the {format_bytes(needed)} that its header describes"
        raise BadInput(f"it is cut short: {sizes}; download it again")
