"""Lays out our FFT: its passes over memory, each pass's stages, and where every thread reads and writes.

A block brings a tile into shared memory and transforms it there, a stage at a time. In a stage, a thread
transforms up to 32 points in its registers. An index is a list of digits, one for each small transform.

The first pass takes the whole last axis, and as much of the others as suits a tile. It also sorts the rest,
so that each later pass works in place, on neighbouring columns of what is already done. Where the last axis
is too long for that, the first pass reads neighbouring columns too, and writes them as rows.
"""

import cmath
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from precadvisor.libraries.cuda.fft_cuts import (
    LIGHT_RADIX,
    LINE_BYTES,
    SECTOR_BYTES,
    Cut,
    Problem,
    best_cuts,
    columns_after,
    cut_for,
    divisors,
)
from precadvisor.workloads.base import Shape

_SPLIT_ROWS = 16  # The most rows in which one thread turns a packed spectrum into the real signal's.


class Digit(NamedTuple):
    """One digit of a point's index, with its strides in the input, the output and shared memory."""

    size: int
    source: int
    target: int
    shared: int = 0
    stage: int | None = None  # The one that transforms it.
    inner: int = 1  # The stride of its axis.
    lane: int = 0  # Its stride among the lanes: the columns or items that are transformed side by side.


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
        """The number of in-register transforms that a thread block's threads share out in this stage."""
        return _size(self.spread)

    def within(self, stride: str) -> str:
        """Return a C expression for how far a thread's point number `r` lies from its first point.

        `stride` says where: "source" (the input), "target" (the output) or "shared" (shared memory).
        """
        return _offset("r", self.held, stride)

    def start(self, stride: str) -> str:
        """Return a C expression for the offset of the first point of in-register transform number `n`.

        `stride` says in what: "source" (input), "target" (output), "shared" (memory) or "lane" (columns).
        """
        return _offset("n", self.spread, stride)


class Pass(NamedTuple):
    """One kernel launch, which reads and writes all the data once."""

    stages: Sequence[Stage]
    tiles: Sequence[Digit]  # How one transform is divided among the blocks.
    items: int  # The transforms that share a block.
    threads: int
    shared_bytes: int
    columns: int | None = None  # How many there are, if the last tile of them is not full.
    reads_columns: bool = False

    def blocks(self, batch: int) -> int:
        """Return the number of thread blocks to launch for this batch."""
        return math.ceil(batch / self.items) * _size(self.tiles)

    @property
    def least_blocks(self) -> int | None:
        """The minimum blocks per SM for `__launch_bounds__`, or None to leave it to the compiler.

        Without it, the compiler may save registers by loading few points at a time.
        """
        light = all(stage.radix <= LIGHT_RADIX for stage in self.stages)
        return min(max(1024 // self.threads, 2), 8) if light and self.threads <= 512 else None

    def corner(self, stride: str) -> str:
        """Return a C expression for the offset at which tile `t`, one thread block's data, starts.

        `stride` says in what: "source" (the input), "target" (the output) or "lane" (the columns).
        """
        return _offset("t", self.tiles, stride)

    @property
    def digits(self) -> list[Digit]:
        """The mixed-radix digits that index one thread block's points, by rising stride in the output."""
        return sorted([*self.stages[0].held, *self.stages[0].spread], key=attrgetter("target"))

    @property
    def points(self) -> int:
        """The number of points that one thread block transforms."""
        return _size(self.digits)

    def place(self, index: str, start: int, stop: int) -> str:
        """Return a C expression that maps `index`, which counts in output order, to a shared-memory offset.

        Only the index's mixed-radix digits whose stride in the output is in [start, stop) take part.
        """
        return _offset(index, [digit for digit in self.digits if start <= digit.target < stop], "shared")

    def rows_per_task(self, width: int) -> int:
        """Return how many rows one thread handles when a half-size complex FFT is unpacked into a real FFT.

        It is the largest divisor, up to 16, of the number of rows of `width` points in a thread block.
        """
        return max(rows for rows in divisors(self.points // width) if rows <= _SPLIT_ROWS)

    def extent(self, inner: int) -> int:
        """Return the size of the FFT that this kernel does along the axis whose stride is `inner`."""
        return _size([digit for stage in self.stages for digit in stage.held if digit.inner == inner])

    @property
    def roots(self) -> dict[int, tuple[int, list[complex]]]:
        """By the size of each FFT that a thread does in registers: its smallest factor, and its twiddles."""
        found = {}
        for size in (digit.size for stage in self.stages for digit in stage.held):
            while size > 1:
                factor = divisors(size)[1]
                needed = (factor - 1) * (size // factor - 1) + 1
                found[size] = factor, [cmath.rect(1, -math.tau * n / size) for n in range(needed)]
                size //= factor
        return found


def _size(digits: Sequence[Digit]) -> int:
    """Return how many values a mixed-radix index with these digits has: the product of their sizes."""
    return math.prod(digit.size for digit in digits)


def _offset(index: str, digits: Sequence[Digit], stride: str) -> str:
    """Return a C expression that turns a mixed-radix `index` into an offset, such as "n % 4 + n / 4 * 64".

    `stride` names the field of each digit that holds its stride. Contiguous digits share one term.
    """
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
        if step:
            terms.append(f"{term} * {step}" if step > 1 else term)
    return " + ".join(terms) or "0"


def _parts(shape: Shape, cuts: Sequence[int]) -> list[list[Digit]]:
    """Factor the FFT's axes among its kernels, and return each kernel's factors, the last axis first.

    `cuts` has the transform size of each kernel.
    """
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
    """Factor the axis lengths that a kernel transforms by its radices, and give each factor its stage.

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
    """Decide for each radix stage in `order` which index digits are in registers, and which across threads.

    Adjacent threads take adjacent points: of the input in the first stage, and of the output after it.
    """
    stages = []
    for stage in order:
        others = [digit for digit in digits if digit.stage != stage]
        spread = sorted(others, key=attrgetter("source" if stage == order[0] else "target"))
        stages.append(Stage([digit for digit in digits if digit.stage == stage], spread))
    return stages


def _bank_conflicts(stages: Sequence[Stage], banks: int) -> int:
    """Count the extra shared-memory accesses that bank conflicts cause in an FFT kernel's radix stages.

    Only the first `banks` threads are counted, where `banks` is the points in one row of memory banks.
    """
    turns = 0
    for stage in stages:
        places = [0]
        for digit in stage.spread:
            places = [p + n * digit.shared for n in range(min(digit.size, banks)) for p in places][:banks]
        accesses = 1 if stage in (stages[0], stages[-1]) else 2
        turns += accesses * (max(Counter(place % banks for place in places).values()) - 1)
    return turns


def _placed(digits: Sequence[Digit], padding: Sequence[int]) -> list[Digit]:
    """Return the digits of a mixed-radix index with their strides in shared memory set.

    The first digit varies fastest, and `padding` has the points to add to each digit's stride.
    """
    placed, stride = [], 1
    for digit, pad in zip(digits, padding, strict=True):
        placed.append(digit._replace(shared=stride + pad))
        stride = (stride + pad) * digit.size
    return placed


def _padded(digits: Sequence[Digit], order: Sequence[int], banks: int, room: float) -> list[Digit]:
    """Return the index digits with strides in shared memory that are padded to avoid bank conflicts.

    They keep the input's order. `order` lists the radix stages, and `room` is the most points to take up.
    """
    digits = sorted(digits, key=attrgetter("source"))

    def padding_cost(padding: Sequence[int]) -> tuple[bool, int, int]:
        """Return a sort key for a shared-memory padding: (too large, bank conflicts, points taken up)."""
        placed = _placed(digits, padding)
        taken = placed[-1].shared * placed[-1].size
        return taken > room, _bank_conflicts(_stages(placed, order), banks), taken

    def search(indices: Iterable[int]) -> list[int]:
        """Greedily choose the shared-memory padding of each index digit, in the order of `indices`."""
        padding, pads = [0] * len(digits), range(banks // 2 + 1)
        for index in indices:
            padding = min(([*padding[:index], pad, *padding[index + 1 :]] for pad in pads), key=padding_cost)
        return padding

    upward = range(1, len(digits))
    return _placed(digits, min(search(upward), search(reversed(upward)), key=padding_cost))


def _contiguous_run(digits: Sequence[Digit], stride: str) -> int:
    """Return how many adjacent threads access adjacent points of an FFT kernel's input or output.

    `digits` are those of the mixed-radix thread index, fastest first. `stride` is "source" for the input, or
    "target" for the output.
    """
    run = 1
    for digit in digits:
        if getattr(digit, stride) != run:
            break
        run *= digit.size
    return run


def _side_by_side(columns: Digit, lanes: int) -> tuple[Digit, Digit]:
    """Split the index of an array's columns among thread blocks that each take `lanes` columns.

    Return two mixed-radix digits: the column within a block, and the block's number.
    """
    tiles = Digit(math.ceil(columns.size / lanes), columns.source * lanes, columns.target * lanes, lane=lanes)
    return Digit(lanes, columns.source, columns.target, lane=1), tiles


def _plan_pass(problem: Problem, cuts: Sequence[Cut], index: int) -> Pass:
    """Work out the radix stages, grid, threads and shared memory of the FFT's kernel number `index`."""
    shape, cut, sizes = problem.complex_shape, cuts[index], [cut.points for cut in cuts]
    if index > 0 and problem.splits:  # The rows have gained a point.
        parts = _parts(problem.stored_shape, [sizes[0] // shape[-1] * (shape[-1] + 1), *sizes[1:]])
    else:
        parts = _parts(shape, sizes)
    if index > 0:
        parts = [[part._replace(source=part.target) for part in each] for each in parts]
    tiles, columns = [part for each in parts[index + 1 :] for part in each], None
    if index > 0:
        count, pitch = columns_after(problem, math.prod(sizes[:index]), sizes[0])
        columns, run = Digit(count, 1, 1), min(sizes[0], shape[-1]) if problem.halves else pitch
        tiles = [Digit(pitch // run, run, run), *tiles] if run < pitch else tiles
    elif cut.points < shape[-1]:
        # Neighbours in the input go to neighbouring blocks, which then share cache lines.
        columns, *tiles = sorted(tiles, key=attrgetter("source"))
    if columns:
        lanes, across = _side_by_side(columns, cut.lanes)
        tiles.insert(0, across)
    else:
        lanes = Digit(cut.lanes, math.prod(shape), math.prod(shape), lane=1)
    digits, order = _digits(parts[index], cut.radices), list(range(len(cut.radices)))
    if cut.lanes > 1:
        digits.append(lanes)
    # Where threads would scatter over memory, a stage that only copies goes before or after.
    stages, point_bytes = _stages(digits, order), problem.point_bytes
    if not columns and _contiguous_run(stages[0].spread, "source") * point_bytes < SECTOR_BYTES / 2:
        order.insert(0, -1)
    splits = index == 0 and problem.splits
    if splits or (index == 0 and _contiguous_run(stages[-1].spread, "target") * point_bytes < SECTOR_BYTES):
        order.append(len(cut.radices))
    room = _size(digits) * (1 + problem.padding)
    digits = _padded(digits, order, LINE_BYTES // point_bytes, room)
    return Pass(
        stages=_stages(digits, order),
        tiles=tiles,
        items=1 if columns else cut.lanes,
        threads=cut.threads,
        shared_bytes=digits[-1].shared * digits[-1].size * point_bytes if len(order) > 1 else 0,
        columns=columns.size if columns and columns.size % cut.lanes else None,
        reads_columns=columns is not None,
    )


@lru_cache(maxsize=16)
def plan_passes(problem: Problem) -> tuple[Pass, ...]:
    """Split an FFT into kernel launches, and lay out the threads and shared memory of each."""
    cuts = best_cuts(problem)
    return tuple(_plan_pass(problem, cuts, index) for index in range(len(cuts)))


def plan_block(problem: Problem) -> Pass:
    """Lay out a kernel in which each thread block does one whole 1D FFT, as overlap-save needs."""
    return _plan_pass(problem, [cut_for(problem.shape[0], 1, problem.point_bytes, columns=False)], 0)
