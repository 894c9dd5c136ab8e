"""A refined solve whose FP32 factors come from our own LU, on tensor cores. Snippets hold a copy.

Where FP64 has tensor cores, cuSOLVER's LU is no faster in FP32, and half of its time goes on pivoting.
This one pivots by tournament, with the kernels of snippets/lu_kernels.cu.tmpl, and its large updates are
split products.
"""

from ctypes import c_void_p

from precadvisor.libraries.cusolver.dense import AS_IT_IS, REAL_16F, REAL_32F, UPPER, Calls, Matrix
from precadvisor.libraries.cusolver.refined import STRIP, THREADS, RefinedSolver

PANEL = 512  # The columns that are factored before the rest of the matrix is updated.
_CONTEST, _SWAP_THREADS = 1024, 128  # As in the kernels.
_RIGHT, _UNIT, _COMPUTE_32F, _DEFAULT_ALGORITHM = 1, 1, 68, -1  # Values of cuBLAS's enumerations.
_L_SCALE = 1024  # Pivoting keeps L to about 1, and its low pieces would underflow.


class SplitSolver(RefinedSolver):
    """Refines a general system's solution from LU factors that are built from FP16 products."""

    def __init__(self, calls: Calls, n: int, rhs: int) -> None:
        """Work out the GPU scratch memory for solving an `n` × `n` system with `rhs` right-hand sides.

        It also holds FP16 operands, candidates for pivots, and the inverses of the factors' diagonal blocks.
        """
        super().__init__(calls, n, rhs)
        self._pieces = [self.reserve(6 * self.pitch * PANEL) for _ in range(2)]
        self._rounds = [self.reserve(4 * self.size) for _ in range(2)]
        self._corner_factors = self.reserve(4 * STRIP * STRIP)
        self._inverses = self.reserve(8 * n * PANEL)

    def factor_narrow(self, matrix: Matrix) -> bool:
        """Overwrite the FP32 matrix with its LU factors, 512 columns at a time, and return True.

        A zero pivot is not detected here: it shows later as NaN, in the iterative refinement.
        """
        for start in range(0, self.size, PANEL):
            end = min(start + PANEL, self.size)
            for first in range(start, end, STRIP):
                self._factor_strip(matrix.at(first, first).address, first, end - first)
            if end < self.size:
                self._update(matrix.at(start, start), self.size - end)
        blocks, inverses = 2 * self.size // (THREADS // 32), self.workspace + self._inverses
        self.launch("invert_blocks", blocks, THREADS, inverses, matrix.address, self.n, self.pitch)
        return True

    def _factor_strip(self, corner: int, start: int, panel_columns: int) -> None:
        """Do the LU of 32 columns: choose their pivots, swap those rows to the top, and eliminate below.

        `corner` is the address of diagonal element number `start`. The elimination covers the `panel_columns`
        columns from there.
        """
        factors, pitch = self.workspace + self._corner_factors, self.pitch
        winners, spare = (self.workspace + offset for offset in self._rounds)
        count, entrants = self.size - start, 0
        while count > STRIP or not entrants:
            blocks = (count + _CONTEST - 1) // _CONTEST
            arguments = winners, factors, entrants, count, corner, pitch
            self.launch("choose_pivots", blocks, min(count, _CONTEST), *arguments)
            count, entrants, winners, spare = blocks * STRIP, winners, spare, winners
        blocks = (pitch + _SWAP_THREADS - 1) // _SWAP_THREADS
        self.launch(
            "swap_rows", blocks, _SWAP_THREADS, corner, entrants, factors, pitch, start, panel_columns
        )
        if blocks := (self.size - start) // STRIP - 1:
            self.launch("eliminate_strip", blocks, THREADS, corner, pitch, panel_columns)

    def _update(self, corner: Matrix, size: int) -> None:
        """Do blocked LU's trailing update, after the 512 columns that start at `corner` are factored.

        Solve for the matching rows of U, and subtract L U from the `size` rows and columns that remain.
        """
        left, top, rest = corner.at(PANEL, 0), corner.at(0, PANEL), corner.at(PANEL, PANEL)
        operands = corner.scalar(1), *corner.for_blas, *top.for_blas
        self.calls.blas("Strsm_v2", _RIGHT, UPPER, AS_IT_IS, _UNIT, size, PANEL, *operands)
        # One product of (low, high, high) and (high, low, high).
        # Tensor cores cut their sums off, so the small terms go first.
        pitch, terms = self.pitch, 3 * PANEL
        wide, deep = (self.workspace + offset for offset in self._pieces)
        self.launch("split_rows", size, THREADS, wide, left.address, PANEL, pitch, terms, PANEL, 0, _L_SCALE)
        self.launch("split_rows", PANEL, THREADS, deep, top.address, size, pitch, pitch, PANEL * pitch, 1, 1)
        pieces = c_void_p(deep), REAL_16F, pitch, c_void_p(wide), REAL_16F, terms
        product = size, size, terms, rest.scalar(-1 / _L_SCALE), *pieces
        result = rest.scalar(1), rest.for_blas[0], REAL_32F, pitch
        self.calls.blas("GemmEx", AS_IT_IS, AS_IT_IS, *product, *result, _COMPUTE_32F, _DEFAULT_ALGORITHM)

    def substitute_narrow(self, factors: Matrix, columns: Matrix, count: int) -> None:
        """Overwrite `columns`, `count` right-hand sides, with the solution from the FP32 LU factors.

        This is forward and then back substitution, 512 rows at a time.
        """
        n, pitch, starts = self.n, self.pitch, range(0, self.n, PANEL)
        given, found = columns.address, self.workspace + self.vectors[1]
        for upper in (False, True):
            for start in reversed(starts) if upper else starts:
                rows = min(PANEL, n - start)
                known, terms = (start + rows, n - start - rows) if upper else (0, start)
                inverse = self.workspace + self._inverses + 4 * (upper * n + start) * PANEL
                beside, rest = factors.address + 4 * (start * pitch + known), given + 4 * start
                for product in (
                    (rest, beside, found + 4 * known, terms, pitch, n, count, True),
                    (found + 4 * start, inverse, rest, rows, PANEL, n, count, False),
                ):
                    self.launch("subtract_products", rows * count, THREADS, *product)
            given, found = found, given
