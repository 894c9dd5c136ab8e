"""Cuts our FFT into passes over memory, by a model of each pass's time. fft_passes.py lays them out.

A real signal is transformed in one of two ways. Packed, its even and odd samples are the real and imaginary
parts of a signal of half the length. Otherwise its imaginary parts are zeros, and the passes after the first
leave out the half of the columns that symmetry gives.
"""

import math
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, count, pairwise
from operator import itemgetter, mul
from typing import Literal, NamedTuple

from precadvisor.workloads.base import Shape

SECTOR_BYTES, LINE_BYTES = 32, 128  # The least that memory moves, and one row of shared memory's banks.
# These and the costs below are rounded from timings on an H100 and an H200: see docs/figures.md.
_LARGEST_RADIX, LIGHT_RADIX = 32, 16  # The first takes 80 registers, and the second 48.
_SMALL_TILE, _USUAL_TILE, _MOST_LANES = 2048, 4096, 512
_ROUND = 8704  # The most points that a block holds in registers at once, so that several blocks share an SM.
USUAL_TILE_BYTES = 2 * _ROUND * 4  # A larger tile is used only where it saves a pass over the last axis.
_LONG_AXIS = 8192  # A last axis with more points may be split between passes.
_LEAST_PART = 16  # Of such an axis, in each pass.


class Problem(NamedTuple):
    """All that a plan depends on."""

    shape: Shape
    point_bytes: int  # In shared memory.
    stored_bytes: int  # Between passes.
    largest_tile: int  # In points.
    padding: float  # The fraction that padding may add to a tile.
    real: Literal["input", "output", None] = None

    @property
    def packed(self) -> bool:
        """Whether a real FFT of N points runs as a complex one of N/2, with samples paired as (re, im)."""
        half, odd = divmod(self.shape[-1], 2)
        # The packed spectrum is split inside one tile. The inverse merges it as it reads.
        return (
            bool(self.real) and not odd and half > 1 and (self.real == "output" or half <= self.largest_tile)
        )

    @property
    def splits(self) -> bool:
        """Whether a real FFT runs as a complex one of N/2, whose first kernel unpacks N/2 + 1 outputs."""
        return self.packed and self.real == "input"

    @property
    def halves(self) -> bool:
        """Whether a real FFT runs as a full-size complex one, and later kernels skip the symmetric half."""
        return not self.packed and self.real == "input"

    @property
    def complex_shape(self) -> Shape:
        """The shape of the complex FFT that really runs: a real one may have its last axis halved."""
        return (*self.shape[:-1], self.shape[-1] // 2) if self.packed else self.shape

    @property
    def stored_shape(self) -> Shape:
        """The shape of one batch item's intermediate data, as one kernel leaves it for the next."""
        return (*self.shape[:-1], self.shape[-1] // 2 + 1) if self.splits else self.complex_shape


class Cut(NamedTuple):
    """The share of the transform that one pass does, and the size of its tile."""

    points: int  # The size of the pass's transform.
    lanes: int  # How many of those a tile holds: columns, or items of the batch.
    radices: tuple[int, ...]
    threads: int


@cache
def divisors(number: int) -> list[int]:
    """Return all divisors of a number, in ascending order."""
    if number == 1:
        return [1]
    factor = next(n for n in count(2) if number % n == 0)
    return sorted({n * times for n in divisors(number // factor) for times in (1, factor)})


@cache
def _radices(points: int, largest: int) -> tuple[int, ...]:
    """Factor an FFT size, `points`, into the fewest radices up to `largest`, as evenly as possible."""
    if points <= largest:
        return (points,)
    options = [(n, *_radices(points // n, largest)) for n in range(largest, 1, -1) if points % n == 0]
    return min(options, key=lambda radices: (len(radices), sum(radices)))


def cut_for(points: int, lanes: int, point_bytes: int, *, columns: bool) -> Cut:
    """Choose the radices and thread count of a kernel whose blocks each do `lanes` FFTs of size `points`.

    With `columns`, those FFTs run down strided columns. A large tile then gets small radices, to hide
    latency.
    """
    tile = points * lanes
    radices = _radices(points, LIGHT_RADIX if columns and tile > _ROUND else _LARGEST_RADIX)
    alone = tile * point_bytes > USUAL_TILE_BYTES  # Then few blocks share an SM, or none.
    held = tile / math.ceil(tile / (2 * _ROUND if alone else _ROUND))
    return Cut(points, lanes, radices, min(32 * math.ceil(held / max(*radices, LIGHT_RADIX) / 32), 1024))


def _cost(cut: Cut, problem: Problem, columns: int | None, pitch: int) -> float:
    """Estimate the time of one FFT kernel, as a multiple of the time to copy its data.

    `columns` is the number of adjacent columns that it transforms, or None if it transforms rows. Their rows
    are `pitch` points apart.
    """
    tile, stages = cut.points * cut.lanes, len(cut.radices)
    cost = 1 + 0.01 * stages + 0.25 * max(stages - 3, 0) + (0.1 if cut.points < LIGHT_RADIX else 0)
    cost += 0.15 * max(_SMALL_TILE / tile - 1, 0) + 0.005 * abs(math.log2(tile / _USUAL_TILE))
    cost += (0.1 if tile > _ROUND else 0) + (0.01 if max(cut.radices) > LIGHT_RADIX else 0)
    cost += 0.5 if tile * problem.point_bytes > USUAL_TILE_BYTES else 0
    if columns:
        run = cut.lanes * problem.stored_bytes
        width = min(run, LINE_BYTES)
        aligned = math.gcd(run, pitch * problem.stored_bytes) % SECTOR_BYTES == 0
        cost += (16 / width) ** 2 + (0 if aligned else 16 / width)
        if unused := -columns % cut.lanes:
            cost += 0.02 + 0.5 * unused / columns
    return cost


def columns_after(problem: Problem, done: int, first: int) -> tuple[int, int]:
    """Return how many adjacent columns a later FFT kernel transforms, and the stride between their rows.

    The earlier kernels have done transforms of size `done`, and the first alone of size `first`.
    """
    width = problem.complex_shape[-1]
    pitch = done // width * (width + 1) if problem.splits else done
    return (min(first, width) // 2 + 1 if problem.halves else pitch), pitch


def _best_columns(problem: Problem, size: int, columns: int, pitch: int) -> tuple[float, Cut]:
    """Choose how many columns a thread block should transform at once, and return the cost with that plan.

    Each of the `columns` needs an FFT of `size` points, which lie `pitch` points apart.
    """
    most = min(_MOST_LANES, _usual_limit(problem) // size)
    options = [lanes for lanes in range(1, most + 1) if columns % lanes == 0 or lanes.bit_count() == 1]
    cuts = [cut_for(size, lanes, problem.point_bytes, columns=True) for lanes in options]
    return min((_cost(cut, problem, columns, pitch), cut) for cut in cuts)


def _usual_limit(problem: Problem) -> int:
    """Return the most FFT points that a thread block should hold in shared memory.

    Only a kernel that transforms the whole last axis may exceed it.
    """
    return min(problem.largest_tile, USUAL_TILE_BYTES // problem.point_bytes)


def best_cuts(problem: Problem) -> tuple[Cut, ...]:
    """Split the FFT into the sequence of kernel launches with the least estimated time, last axis first."""
    shape, limit = problem.complex_shape, _usual_limit(problem)
    points, width, inner = math.prod(shape), shape[-1], list(accumulate(reversed(shape), mul))
    stops = {below * n for below, above in pairwise(inner) for n in divisors(above // below)} | {width}
    if width > min(_LONG_AXIS, problem.largest_tile) and not problem.splits:
        stops |= {n for n in divisors(width) if min(n, width // n) >= _LEAST_PART}

    def best(cuts: Sequence[Cut], done: int, size: int) -> tuple[float, Cut]:
        """Return the estimated cost and the plan of the best next kernel, which does FFTs of `size`.

        `cuts` are the plans of the earlier kernels, and `done` is the product of their FFT sizes.
        """
        if done > 1:
            return _best_columns(problem, size, *columns_after(problem, done, cuts[0].points))
        if size < width:
            return _best_columns(problem, size, width // size, width // size)
        lanes = math.ceil(_SMALL_TILE / size) if size == points else 1
        cut = cut_for(size, lanes, problem.point_bytes, columns=False)
        return _cost(cut, problem, None, 0), cut

    plans: dict[int, tuple[float, tuple[Cut, ...]]] = {1: (0, ())}
    for stop in sorted(stops):
        for done, (cost, cuts) in sorted(plans.items(), key=itemgetter(1)):
            most = problem.largest_tile if (done, stop) == (1, width) else limit
            if stop in plans and plans[stop][0] < cost + 1:  # No pass costs less than a copy.
                break
            if stop % done == 0 and stop // done <= most:
                more, cut = best(cuts, done, stop // done)
                plan = cost + more, (*cuts, cut)
                plans[stop] = min(plan, plans.get(stop, plan))
    return plans[points][1]
