"""Copies a block of rows within a GPU, to add padding to an array or take it off."""

from typing import NamedTuple

from precadvisor.backends.cuda.driver import open_driver


class Rows(NamedTuple):
    """Where a block of rows lies in a GPU's memory."""

    address: int
    pitch: int  # Bytes from one row to the next.


class RowCopy:
    """A prepared copy of `rows` rows of `row_bytes` each."""

    def __init__(self, source: Rows, target: Rows, row_bytes: int, rows: int) -> None:
        """Prepare a pitched copy between two places on one GPU. Nothing is copied yet."""
        self._driver, self._source, self._target = open_driver(), source.address, target.address
        self._copy = self._driver.route.prepare_row_copy(target.pitch, source.pitch, row_bytes, rows)

    def __call__(self, stream: int = 0, target: int = 0, source: int = 0) -> None:
        """Start the copy on a stream. `target` and `source` are added to the addresses of the rows."""
        if status := self._copy(stream, target + self._target, source + self._source):
            raise self._driver.error("cuMemcpy2DAsync", status)
