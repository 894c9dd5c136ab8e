"""Random input for an arithmetic kernel, and the result that it must give."""

import random
from collections.abc import Sequence

from precadvisor.backends.cpu.kernels import Kernel, operands_of
from precadvisor.core.packing import pack, unpack

CHECKED_PASSES = 3
_SLOT_BYTES = 1024
_CHECKED_SUMS_PER_CHAIN = 32
# Several roundings of sums of a few units, and still well under the least that a missed pass changes.
_TOLERANCES = {"fp64": 1e-13, "fp32": 1e-4, "fp16": 0.01, "bf16": 0.04, "int32": 0}


def _steps(loops: Sequence[Sequence[int]]) -> list[tuple[int, int, int]]:
    """List the (accumulator, a, b) indices of every multiply-add in a nest of loops.

    Each loop is its count, followed by its stride for each of the three.
    """
    steps = [(0, 0, 0)]
    for count, ds, dx, dy in loops:
        steps = [(s + n * ds, x + n * dx, y + n * dy) for s, x, y in steps for n in range(count)]
    return steps


class KernelCheck:
    """Random input for one kernel, and a check of its output."""

    def __init__(self, kernel: Kernel) -> None:
        """Draw seeded random operands and starting sums, and pack them into `input`."""
        self._kernel, self._random = kernel, random.Random(0)
        self._width, a_count, b_count = (
            1 + sum((loop[0] - 1) * loop[column] for loop in kernel.loops) for column in (1, 2, 3)
        )
        # x86 takes its a bytes as unsigned and ARM as signed, so they stay where the two agree.
        self._a = [self._draw(kernel.operands, a_count, least_integer=0) for _ in range(2)]
        self._b = [self._draw(kernel.operands, b_count) for _ in range(2)]
        self._starts = self._draw(kernel.sums, self._width * kernel.chains)
        slots = [pack(values, kernel.operands).ljust(_SLOT_BYTES, b"\0") for values in (*self._a, *self._b)]
        self.input = b"".join([*slots, pack(self._starts, kernel.sums)])

    def _draw(self, kind: str, count: int, least_integer: int = -127) -> Sequence[float]:
        """Return `count` random values that the number type `kind`, such as "fp16", represents exactly.

        Integers range from `least_integer` to 127.
        """
        shares = [self._random.random() for _ in range(count)]
        if kind.startswith("int"):
            return [least_integer + int(share * (128 - least_integer)) for share in shares]
        # Between 0.3 and 0.9 in size, so that no number of passes overflows or leaves slow subnormals.
        values = [1.2 * share - (0.9 if share < 0.5 else 0.3) for share in shares]
        return unpack(pack(values, kind), kind)

    def is_correct(self, output: bytes) -> bool:
        """Return whether the kernel's output, after `CHECKED_PASSES` loop iterations, matches a reference.

        The reference is computed in Python. Of a large matrix tile, only a random sample of sums is checked.
        """
        kernel = self._kernel
        results = unpack(output, kernel.sums)
        places = _steps([loop for loop in kernel.loops if loop[1]])
        terms = _steps([loop for loop in kernel.loops if not loop[1]])
        tolerance = _TOLERANCES[kernel.sums if kernel.native else kernel.precision]
        for chain in range(kernel.chains):
            which_a, which_b = operands_of(chain)
            a, b = self._a[which_a], self._b[which_b]
            for s, x, y in self._random.sample(places, min(len(places), _CHECKED_SUMS_PER_CHAIN)):
                expected = self._starts[chain * self._width + s]
                dot = sum(a[x + dx] * b[y + dy] for _, dx, dy in terms)
                for _ in range(CHECKED_PASSES):
                    expected = expected * a[x] + b[y] if kernel.horner else expected + dot
                if not abs(results[chain * self._width + s] - expected) <= tolerance:
                    return False
        return True
