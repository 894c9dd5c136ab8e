"""Reads the arguments of one call from a NumPy, MATLAB, CSV or WAV file."""

import csv
import os
import warnings
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np

from precadvisor.artifacts.files import open_file, size_of
from precadvisor.core.errors import BadInput
from precadvisor.core.reading import check_size, decode
from precadvisor.core.units import describe_exception, quote
from precadvisor.workloads.sample import LARGEST_ARCHIVED, read_arrays

_UNNAMED = "arr_0"  # As NumPy names the first positional array.
_SEPARATORS = "\t;,|"


def read_input(path: str) -> dict[str, Any]:
    """Return a file's arrays by name. Those without a name are "arr_0", "arr_1" and so on."""
    if (reader := _READERS.get(os.path.splitext(path)[1].lower())) is None:
        return read_arrays(path)
    with open_file(path) as stream, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # SciPy warns of each chunk of metadata that it skips.
        check_size(size_of(stream), LARGEST_ARCHIVED, "a file to tune on")
        stream.seek(0)
        try:
            return reader(stream)
        except BadInput:
            raise
        except Exception as error:  # A damaged file fails in many ways.
            raise BadInput(f"it is damaged, or of another format: {describe_exception(error)}") from None


def _read_mat(stream: BinaryIO) -> dict[str, Any]:
    """Return a MATLAB file's variables, without their axes of length one."""
    from scipy.io import loadmat

    try:
        variables = loadmat(stream, squeeze_me=True)
    except NotImplementedError:
        raise BadInput("it is in MATLAB's format 7.3; save it with -v7") from None
    found = {name: value for name, value in variables.items() if not name.startswith("__")}
    for name, value in found.items():
        if isinstance(value, np.ndarray) and value.dtype.kind in "OV":
            raise BadInput(f"{quote(name)} is a struct or a cell array; save each argument as a variable")
    return found


def _read_wav(stream: BinaryIO) -> dict[str, Any]:
    """Return a WAV file's samples in FP64, from -1 to 1, with a column for each channel if it has several."""
    from scipy.io import wavfile

    samples = wavfile.read(stream)[1]
    if samples.dtype.kind == "f":
        return {_UNNAMED: samples.astype(np.float64)}
    full_scale = 2.0 ** (8 * samples.itemsize - 1)
    return {_UNNAMED: samples / full_scale - (1 if samples.dtype.kind == "u" else 0)}


def _read_csv(stream: BinaryIO) -> dict[str, Any]:
    """Return a table of numbers as one FP64 array. Titles and headings above it are skipped."""
    numbered = enumerate(decode(stream.read()).text.splitlines(), 1)
    lines = {
        number: line for number, line in numbered if line.strip(_SEPARATORS + ' "#') and line[:2] != "# "
    }
    last = next(reversed(lines.values()), "").strip()
    separator = next((each for each in _SEPARATORS if each in last), " ")
    cells = csv.reader(
        (line.strip(" ") for line in lines.values()), delimiter=separator, skipinitialspace=True
    )
    rows: list[list[float | None]] = []
    for number, row in zip(lines, cells, strict=False):
        values = [_number(cell, separator) for cell in row]
        if not rows and all(value is None or not cell for value, cell in zip(values, row, strict=True)):
            continue
        if None in values:
            raise BadInput(
                f"line {number} has {quote(row[values.index(None)])}; give numbers only, as 1234.5"
            )
        if rows and len(values) != len(rows[0]):
            raise BadInput(f"line {number} has {len(values)} columns, and those before it {len(rows[0])}")
        rows.append(values)
    if not rows:
        raise BadInput("it has no row of numbers")
    table = np.array(rows)
    table = table[:, ~np.isnan(table).all(axis=0)]  # Spreadsheets leave empty columns at the edges.
    return {_UNNAMED: table.ravel() if 1 in table.shape else table}


def _number(cell: str, separator: str) -> float | None:
    """Return a cell's number, NaN if it is empty, or None if it is text. Semicolons imply decimal commas."""
    try:
        return float(cell.replace(",", ".") if separator == ";" else cell) if cell.strip() else np.nan
    except ValueError:
        return None


_READERS: dict[str, Callable[[BinaryIO], dict[str, Any]]] = {
    ".mat": _read_mat,
    ".wav": _read_wav,
    ".csv": _read_csv,
}
ENDINGS = (".npy", ".npz", *_READERS)
