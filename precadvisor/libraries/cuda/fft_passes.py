"""Lays out our FFT: its passes over memory, each pass's stages, and where every thread reads and writes.

A block brings a tile into shared memory and transforms it there, a stage at a time. In a stage, a thread
transforms up to 32 points in its registers. An index is a list of digits, one for each small transform.

The first pass takes the whole last axis, and as much of the others as suits a tile. It also sorts the rest,
so that each later pass works in place, on neighbouring columns of what is already done.
"""

import cmath
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache, partial
from itertools import accumulate, count, pairwise
from operator import attrgetter, mul
from typing import NamedTuple

from precadvisor.workloads.base import Shape

_SECTOR_BYTES, _LINE_BYTES = 32, 128  # The least that memory moves, and one row of shared memory's banks.
# These and the costs below are rounded from timings on an H100: see docs/figures.md.
_LARGEST_RADIX, _LIGHT_RADIX = 32, 16  # The first takes 80 registers, and the second 48.
_SMALL_TILE, _USUAL_TILE, _MOST_LANES = 2048, 4096, 512
_ROUND = 8704  # The most points that a block holds in registers at once, so that several blocks share an SM.
_LARGEST_TILE_BYTES = 2 * _ROUND * 4


class Digit(NamedTuple):
    """One digit of a point's index, with its strides in the input, the output and shared memory."""

    size: int
    source: int
    target: int
    shared: int = 0
    stage: int | None = None  # The one that transforms it.
    inner: int = 1  # The stride of its axis.


class _Cut(NamedTuple):
    """The share of the transform that one pass does, and the size of its tile."""

    points: int  # The size of the pass's transform.
    lanes: int  # How many of those a tile holds: columns, or in the first pass items of the batch.


class Stage(NamedTuple):
    """One step of a pass, in which each thread transforms a few points in its registers."""

    held: Sequence[Digit]  # In one thread's registers.
    spread: Sequence[Digit]  # Over the threads, the fastest first.

    @property
    def radix(self) -> int:
        """The number of points that one thread transforms."""
        return _size(self.held)

    @property
    def tasks(self) -> int:
        """The number of small transforms in a tile."""
        return _size(self.spread)

    def within(self, stride: str) -> str:
        """Return C code for the offset of register r. `stride` names a field of `Digit`."""
        return _offset("r", self.held, stride)

    def start(self, stride: str) -> str:
        """Return C code for the offset of task n. `stride` names a field of `Digit`."""
        return _offset("n", self.spread, stride)


class Pass(NamedTuple):
    """One kernel launch, which reads and writes all the data once."""

    stages: Sequence[Stage]
    tiles: Sequence[Digit]  # How one transform is divided among the blocks.
    items: int  # The transforms that share a block.
    threads: int
    shared_bytes: int

    def blocks(self, batch: int) -> int:
        """Return the number of thread blocks to launch for this batch."""
        return math.ceil(batch / self.items) * _size(self.tiles)

    @property
    def least_blocks(self) -> int | None:
        """The minimum blocks per SM for `__launch_bounds__`, or None to leave it to the compiler.

        Without it, the compiler may save registers by loading few points at a time.
        """
        light = all(stage.radix <= _LIGHT_RADIX for stage in self.stages)
        return min(max(1024 // self.threads, 2), 8) if light and self.threads <= 512 else None

    def corner(self, stride: str) -> str:
        """Return C code for the offset of tile t. `stride` names a field of `Digit`."""
        return _offset("t", self.tiles, stride)

    @property
    def roots(self) -> dict[int, tuple[int, list[complex]]]:
        """The smallest factor and the roots of unity of each transform size that is done in registers."""
        found = {}
        for size in (digit.size for stage in self.stages for digit in stage.held):
            while size > 1:
                factor = _divisors(size)[1]
                needed = (factor - 1) * (size // factor - 1) + 1
                found[size] = factor, [cmath.rect(1, -math.tau * n / size) for n in range(needed)]
                size //= factor
        return found


def _size(digits: Sequence[Digit]) -> int:
    """Return the number of points that these digits index."""
    return math.prod(digit.size for digit in digits)


def _offset(index: str, digits: Sequence[Digit], stride: str) -> str:
    """Return C code that turns `index` into an offset, merging contiguous digits into one term."""
    runs: list[list[int]] = []
    for digit in digits:
        if runs and math.prod(runs[-1]) == getattr(digit, stride):
            runs[-1][0] *= digit.size
        else:
            runs.append([digit.size, getattr(digit, stride)])
    terms, below = [], 1
    for size, step in runs:
        term = f"{index} / {below}" if below > 1 else index
        below *= size
        if below < _size(digits):
            term += f" % {size}"
        terms.append(f"{term} * {step}" if step > 1 else term)
    return " + ".join(terms) or "0"


@cache
def _divisors(number: int) -> list[int]:
    """Return all divisors of a number, in ascending order."""
    if number == 1:
        return [1]
    factor = next(n for n in count(2) if number % n == 0)
    return sorted({n * times for n in _divisors(number // factor) for times in (1, factor)})


@cache
def _radices(points: int, largest: int) -> tuple[int, ...]:
    """Factor `points` into the fewest radices up to `largest`, as evenly as possible."""
    if points <= largest:
        return (points,)
    options = [(n, *_radices(points // n, largest)) for n in range(largest, 1, -1) if points % n == 0]
    return min(options, key=lambda radices: (len(radices), sum(radices)))


def _parts(shape: Shape, cuts: Sequence[int]) -> list[list[Digit]]:
    """Return each pass's part of each axis, the last axis first. `cuts` are the passes' sizes."""
    passes: list[list[Digit]] = [[] for _ in cuts]
    left, done = list(cuts), 1
    for size in reversed(shape):
        inner = done
        for index, parts in enumerate(passes):
            if (part := math.gcd(left[index], size)) > 1:
                left[index], size = left[index] // part, size // part
                parts.append(Digit(part, inner * size, done, inner=inner))
                done *= part
    return passes


def _digits(parts: Sequence[Digit], radices: Sequence[int]) -> list[Digit]:
    """Split a pass's parts of the axes into digits, and assign each to a stage.

    The first stage starts with the outer axes and the others with the inner, for long runs in memory.
    """
    digits, left = [], list(parts)
    for stage, radix in enumerate(radices):
        for index in sorted(range(len(left)), reverse=stage == 0):
            part = left[index]
            if (size := math.gcd(radix, part.size)) > 1:
                radix, rest = radix // size, part.size // size
                digits.append(part._replace(size=size, source=part.source * rest, stage=stage))
                left[index] = part._replace(size=rest, target=part.target * size)
    return digits


def _stages(digits: Sequence[Digit], order: Sequence[int]) -> list[Stage]:
    """Build the stages so that adjacent threads take adjacent points: first of the input, then the output."""
    stages = []
    for stage in order:
        others = [digit for digit in digits if digit.stage != stage]
        spread = sorted(others, key=attrgetter("source" if stage == order[0] else "target"))
        stages.append(Stage([digit for digit in digits if digit.stage == stage], spread))
    return stages


def _bank_conflicts(stages: Sequence[Stage], banks: int) -> int:
    """Count the extra shared-memory accesses that bank conflicts cost the first threads."""
    turns = 0
    for stage in stages:
        places = [0]
        for digit in stage.spread:
            places = [p + n * digit.shared for n in range(min(digit.size, banks)) for p in places][:banks]
        accesses = 1 if stage in (stages[0], stages[-1]) else 2
        turns += accesses * (max(Counter(place % banks for place in places).values()) - 1)
    return turns


def _placed(digits: Sequence[Digit], padding: Sequence[int]) -> list[Digit]:
    """Give each digit its stride in shared memory, with this much padding before it."""
    placed, stride = [], 1
    for digit, pad in zip(digits, padding, strict=True):
        placed.append(digit._replace(shared=stride + pad))
        stride = (stride + pad) * digit.size
    return placed


def _padded(digits: Sequence[Digit], order: Sequence[int], banks: int, room: float) -> list[Digit]:
    """Lay the digits out in shared memory in the input's order, padded to avoid bank conflicts."""
    digits = sorted(digits, key=attrgetter("source"))

    def padding_cost(padding: Sequence[int]) -> tuple[bool, int, int]:
        """Rank a padding by whether it overflows the room, then by its conflicts, then by its size."""
        placed = _placed(digits, padding)
        taken = placed[-1].shared * placed[-1].size
        return taken > room, _bank_conflicts(_stages(placed, order), banks), taken

    def search(indices: Iterable[int]) -> list[int]:
        """Choose the best padding for each digit in turn, greedily, in this order."""
        padding, pads = [0] * len(digits), range(banks // 2 + 1)
        for index in indices:
            padding = min(([*padding[:index], pad, *padding[index + 1 :]] for pad in pads), key=padding_cost)
        return padding

    upward = range(1, len(digits))
    return _placed(digits, min(search(upward), search(reversed(upward)), key=padding_cost))


def _contiguous_run(digits: Sequence[Digit], stride: str) -> int:
    """Return how many adjacent threads access adjacent points."""
    run = 1
    for digit in digits:
        if getattr(digit, stride) != run:
            break
        run *= digit.size
    return run


def _radices_of(cut: _Cut, *, first: bool) -> tuple[int, ...]:
    """Choose a pass's radices. A large tile of columns gets small ones, so more threads hide latency."""
    light = not first and cut.points * cut.lanes > _ROUND
    return _radices(cut.points, _LIGHT_RADIX if light else _LARGEST_RADIX)


def _cost(cut: _Cut, point_bytes: int, *, first: bool) -> float:
    """Estimate a pass's time, relative to copying its data."""
    radices, tile = _radices_of(cut, first=first), cut.points * cut.lanes
    stages, width = len(radices), min(cut.lanes * point_bytes, _LINE_BYTES)
    cost = 1 + 0.01 * stages + 0.25 * max(stages - 3, 0) + (0.1 if cut.points < _LIGHT_RADIX else 0)
    cost += 0.15 * max(_SMALL_TILE / tile - 1, 0) + 0.005 * abs(math.log2(tile / _USUAL_TILE))
    cost += (0.1 if tile > _ROUND else 0) + (0.01 if max(radices) > _LIGHT_RADIX else 0)
    if not first:
        cost += (16 / width) ** 2 + (16 / width if cut.lanes * point_bytes % _SECTOR_BYTES else 0)
    return cost


def _cuts(shape: Shape, point_bytes: int, largest_tile: int) -> tuple[_Cut, ...]:
    """Split the transform into the cheapest sequence of passes, from the last axis to the first."""
    points, inner = math.prod(shape), list(accumulate(reversed(shape), mul))
    stops = {below * n for below, above in pairwise(inner) for n in _divisors(above // below)} | {shape[-1]}

    def best(done: int, size: int) -> tuple[float, _Cut]:
        """Return the cost and tile of the best pass over `size` points, after `done` are transformed."""
        if done > 1:
            options = [lanes for lanes in _divisors(done) if lanes <= min(_MOST_LANES, largest_tile / size)]
        else:
            options = [math.ceil(_SMALL_TILE / size) if size == points else 1]
        return min(
            (_cost(cut, point_bytes, first=done == 1), cut) for cut in map(partial(_Cut, size), options)
        )

    plans: dict[int, tuple[float, tuple[_Cut, ...]]] = {1: (0, ())}
    for stop in sorted(stops):
        steps = [
            (plan, best(done, stop // done))
            for done, plan in plans.items()
            if stop % done == 0 and stop // done <= largest_tile
        ]
        plans[stop] = min((cost + more, (*cuts, cut)) for (cost, cuts), (more, cut) in steps)
    return plans[points][1]


def _plan_pass(shape: Shape, cuts: Sequence[_Cut], index: int, point_bytes: int, padding: float) -> Pass:
    """Work out the stages, tiles, threads and shared memory of the pass at `index`."""
    cut, parts = cuts[index], _parts(shape, [cut.points for cut in cuts])
    if index > 0:
        parts = [[part._replace(source=part.target) for part in each] for each in parts]
    tiles = [part for each in parts[index + 1 :] for part in each]
    if index == 0:
        lanes = Digit(cut.lanes, math.prod(shape), math.prod(shape))
    else:
        lanes, done = Digit(cut.lanes, 1, 1), math.prod(cut.points for cut in cuts[:index])
        tiles.insert(0, Digit(done // cut.lanes, cut.lanes, cut.lanes))
    radices = _radices_of(cut, first=index == 0)
    digits, order = _digits(parts[index], radices), list(range(len(radices)))
    if cut.lanes > 1:
        digits.append(lanes)
    # Where threads would scatter over memory, a stage that only copies goes before or after.
    stages = _stages(digits, order)
    if index == 0 and _contiguous_run(stages[0].spread, "source") * point_bytes < _SECTOR_BYTES / 2:
        order.insert(0, -1)
    if index == 0 and _contiguous_run(stages[-1].spread, "target") * point_bytes < _SECTOR_BYTES:
        order.append(len(radices))
    tile = _size(digits)
    digits = _padded(digits, order, _LINE_BYTES // point_bytes, tile * (1 + padding))
    return Pass(
        stages=_stages(digits, order),
        tiles=tiles,
        items=cut.lanes if index == 0 else 1,
        threads=32 * math.ceil(tile / math.ceil(tile / _ROUND) / max(*radices, _LIGHT_RADIX) / 32),
        shared_bytes=digits[-1].shared * digits[-1].size * point_bytes if len(order) > 1 else 0,
    )


@lru_cache(maxsize=8)
def plan_passes(shape: Shape, point_bytes: int, largest_tile: int, padding: float) -> tuple[Pass, ...]:
    """Plan an FFT's passes.

    A tile holds at most `largest_tile` points, and its padding adds at most the fraction `padding` to them.
    """
    cuts = _cuts(shape, point_bytes, min(largest_tile, _LARGEST_TILE_BYTES // point_bytes))
    return tuple(_plan_pass(shape, cuts, index, point_bytes, padding) for index in range(len(cuts)))
