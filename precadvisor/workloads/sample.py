"""The user's own data: checked in the caller's process, read again in the worker."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from precadvisor.core.errors import BadInput
from precadvisor.core.reading import check_size
from precadvisor.core.units import printable, quote

if TYPE_CHECKING:
    from numpy.typing import NDArray

_CHUNK_VALUES = 1 << 22
LONGEST_HEADER = 10_000  # NumPy's own limit, which it applies only after reading up to 4 GB.
LARGEST_ARCHIVED = 2**30  # Bytes. Unlike a .npy file, an archive cannot be mapped, and is read whole.
WIDEST_MAGNITUDE = 1e60  # Errors are sums of squares of products, which must stay within FP64.
_FLOAT_TYPES = {
    **dict.fromkeys(("float64", "complex128"), "fp64"),
    **dict.fromkeys(("float32", "complex64"), "fp32"),
    **dict.fromkeys(("float16", "complex32"), "fp16"),
    "bfloat16": "bf16",
}
_NPY_MAGIC = b"\x93NUMPY"
_ZIP_MAGIC, _PICKLE_MAGIC = b"PK", b"\x80"


class Operand(NamedTuple):
    """One array of the user's sample, with what a scan of it found."""

    source: str | NDArray[Any]  # A file stays a path, so that it is mapped and not copied.
    shape: tuple[int, ...]
    is_complex: bool
    max_abs: float
    digest: str
    name: str | None = None  # Of a model's argument.
    precision: str | None = None  # The floating-point type that the user has it in, if any.

    def values(self) -> NDArray[Any]:
        """Return the array, reading it again if it is a file."""
        return _read_file(self.source) if isinstance(self.source, str) else self.source


Sample = tuple[Operand, ...]


def read_sample(sample: object, operands: int = 0, *, free_form: bool = False) -> Sample:
    """Check and describe an array, a file's path, or a tuple of them.

    `operands` is how many arrays the workload takes. With `free_form`, as for a model, the arrays may
    come in a dict by name, and may be all zeros.
    """
    parts: list[tuple[str | None, object]]
    if free_form and isinstance(sample, Mapping):
        parts = [(str(name), part) for name, part in sample.items()]
    elif isinstance(sample, list) and _lists_operands(sample, operands):
        parts = [(None, part) for part in sample]
    else:
        parts = [(None, part) for part in (sample if isinstance(sample, tuple) else (sample,))]
    if not parts:
        raise BadInput(f"the sample is an empty {type(sample).__name__}; give an array, or a tuple of arrays")
    return tuple(_read_operand(part, name, free_form) for name, part in parts)


def _lists_operands(items: list[object], operands: int) -> bool:
    """Return whether a list holds separate arrays or file paths, and not the values of one array.

    `operands` is the number of arrays that the workload takes.
    """
    if items and all(isinstance(item, str | os.PathLike) for item in items):
        return True
    return len(items) == operands > 1 and all(
        isinstance(item, str | os.PathLike) or getattr(item, "ndim", 0) for item in items
    )


def _read_operand(given: object, name: str | None, takes_zeros: bool) -> Operand:
    """Describe one array or file. Raise `BadInput` if no error can be measured on it."""
    source: str | NDArray[Any]
    if isinstance(given, str | os.PathLike):
        source = os.path.abspath(given)
        label, values = quote(os.path.basename(source)), _read_file(source)
    else:
        label, values = "the sample", _as_array(given)
        source = values
    if values.dtype.kind not in "biufc":
        raise BadInput(f"{label} holds {printable(str(values.dtype))[:60]} values; it must hold numbers")
    if values.size == 0 or values.ndim == 0:
        raise BadInput(
            f"{label} is {'one number' if values.size else 'empty'}; it must be an array of values"
        )
    max_abs, digest = _scan(values, label, name)
    if max_abs == 0 and not takes_zeros:
        raise BadInput(f"{label} is all zeros, so no relative error can be measured on it")
    if max_abs and not 1 / WIDEST_MAGNITUDE <= max_abs <= WIDEST_MAGNITUDE:
        raise BadInput(
            f"{label} reaches {max_abs:.0e}; its largest value must be from 1e-60 to 1e60, so scale it"
        )
    own_type = getattr(given, "dtype", values.dtype)
    widened = getattr(own_type, "itemsize", values.itemsize) < values.itemsize
    precision = _FLOAT_TYPES.get(str(own_type).removeprefix("torch.") if widened else values.dtype.name)
    if widened:  # The same values in FP32 need other casts.
        digest += "-widened"
    return Operand(source, values.shape, values.dtype.kind == "c", max_abs, digest, name, precision)


def _as_array(given: Any) -> NDArray[Any]:
    """Return any library's array as a NumPy array. torch's 16-bit types are widened to FP32."""
    import numpy as np

    if hasattr(given, "detach"):  # A torch tensor, perhaps on a GPU or in a type that NumPy lacks.
        given = given.detach().cpu().resolve_conj()
        if given.is_complex() and given.element_size() < 8:
            given = given.cfloat()
        elif given.is_floating_point() and given.element_size() < 4:
            given = given.float()
    elif hasattr(given, "__cuda_array_interface__") and hasattr(given, "get"):  # CuPy
        given = given.get()
    try:
        return np.asarray(given)
    except (TypeError, ValueError) as error:
        raise BadInput(f"the sample is not an array: {error}") from None


def _read_file(path: str) -> NDArray[Any]:
    """Return the one array in a .npy or .npz file."""
    [values] = read_arrays(path, several=False).values()
    return values


def read_arrays(path: str, *, several: bool = True) -> dict[str, NDArray[Any]]:
    """Return the arrays of a .npy or .npz file by name. A .npy file is mapped, and its array is "arr_0"."""
    import numpy as np

    from precadvisor.artifacts.files import open_file, read_at

    with open_file(path) as stream:
        archived = read_at(stream, 0, 2) == _ZIP_MAGIC
        try:
            with np.errstate(all="ignore"):  # The product of a damaged shape may overflow.
                if archived:
                    return _read_archive(stream, several)
                _check_header(stream)
                return {"arr_0": np.load(path, mmap_mode="r", allow_pickle=False)}
        except BadInput:
            raise
        except Exception as error:  # A damaged header fails in many ways, from EOFError to TokenError.
            if isinstance(error, OSError) and not archived:
                problem = f"it cannot be mapped into memory ({error.strerror}); give a part of it"
                raise BadInput(problem) from None
            raise BadInput(f"it is truncated or damaged: {printable(str(error))[:120]}") from None


def _read_archive(stream: IO[bytes], several: bool) -> dict[str, NDArray[Any]]:
    """Return the arrays of a .npz file by name. Unless `several`, it must hold exactly one."""
    from zipfile import ZipFile

    from numpy.lib import format as npy

    with ZipFile(stream) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        if not names:
            raise BadInput("it is a zip archive with no array, such as a torch file; use numpy.save")
        if len(names) > 1 and not several:
            listed = quote(", ".join(name.removesuffix(".npy") for name in names))
            raise BadInput(f"it holds {len(names)} arrays ({listed}); save each in a file of its own")
        arrays = {}
        for name in names:
            with archive.open(name) as member:
                check_size(_check_header(member), LARGEST_ARCHIVED, "an array in a .npz file")
                member.seek(0)
                arrays[name.removesuffix(".npy")] = npy.read_array(member, allow_pickle=False)
        return arrays


def _check_header(stream: IO[bytes]) -> int:
    """Check a .npy header, and return the size of its array in bytes.

    Given a size of -1 and items of no bytes, NumPy itself would end the process.
    """
    from numpy.lib import format as npy

    stream.seek(0)
    _check_start(stream.read(12))
    stream.seek(0)
    major, _ = npy.read_magic(stream)
    shape, _, dtype = (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(stream)
    if dtype.hasobject:
        raise BadInput("it holds pickled objects, which are never loaded; save numbers")
    if any(size < 0 for size in shape):
        raise BadInput("it is damaged: its shape has a negative size")
    return int(math.prod(shape) * dtype.itemsize)


def _check_start(start: bytes) -> None:
    """Check the start of a .npy file: the magic, two bytes of version, and the header's length."""
    if start.startswith(_PICKLE_MAGIC):
        raise BadInput("it is a pickle, which could run code if loaded; save the array with numpy.save")
    if not start.startswith(_NPY_MAGIC):
        raise BadInput("it is not a .npy file; save the array with numpy.save")
    length = start[8:10] if start[6:7] == b"\x01" else start[8:12]
    check_size(int.from_bytes(length, "little"), LONGEST_HEADER, "the header of a .npy file")


def _scan(values: NDArray[Any], label: str, name: str | None) -> tuple[float, str]:
    """Return the largest magnitude and a digest of the values, in one pass and bounded memory."""
    import hashlib

    import numpy as np

    digest = hashlib.sha256(f"{values.dtype.str}{values.shape}{name!a}".encode())
    max_abs = 0.0
    for chunk in _chunks(values):
        # Widened first: the magnitude of the lowest integer does not fit its own type.
        with np.errstate(all="ignore"):
            largest = float(np.abs(chunk.astype(np.result_type(chunk.dtype, np.float32), copy=False)).max())
        if not np.isfinite(largest):
            raise BadInput(f"{label} holds NaN or infinity, so no error can be measured on it")
        max_abs = max(max_abs, largest)
        digest.update(np.ascontiguousarray(chunk).data)
    return max_abs, digest.hexdigest()[:24]


def _chunks(values: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Yield the values in C order, a few million at a time."""
    import numpy as np

    chunks: Any = np.nditer(values, ("external_loop", "buffered"), order="C", buffersize=_CHUNK_VALUES)
    yield from chunks
