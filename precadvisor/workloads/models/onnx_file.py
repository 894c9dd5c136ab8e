"""Reads a model from an ONNX file, and caches the result, since importing onnx is slow."""

import hashlib
import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from precadvisor.core.digest import digest
from precadvisor.core.user_files import replace_file, store_directory
from precadvisor.core.version import __version__
from precadvisor.workloads.models.base import Input, LayerWork, Model, ModelUse, Recipe

MEMO_FOLDER = "onnx-layers"
_COARSEST_CLOCK_SECONDS = 2  # FAT's. Two writes this close together can leave the same time stamps.


def onnx_model(path: Path, use: ModelUse) -> Model:
    """Read an ONNX file's model, from the cache if the file has not changed."""
    memo = _CacheEntry(
        "layers", path, use._replace(sample=()), [(each.name, each.shape) for each in use.sample]
    )
    if fields := memo.read():
        kept = Model(*fields)
        kept = kept._replace(
            shape=tuple(kept.shape),
            layers=tuple(LayerWork(*layer) for layer in kept.layers),
            inputs=tuple(Input(name, tuple(shape), dtype) for name, shape, dtype in kept.inputs),
            recipe=Recipe("onnx", str(path)),
            weight_files=tuple(kept.weight_files),
        )
        if is_unchanged(kept):
            return kept
    from precadvisor.workloads.models.onnx_layers import read_onnx

    model = read_onnx(path, use)
    model = model._replace(digest=_content_digest(model))
    memo.write(model)
    return model


def is_unchanged(model: Model) -> bool:
    """Return whether a model's ONNX file and external weights have the same contents as when it was read."""
    return _content_digest(model) == model.digest


def has_linked_weights(model: Model) -> bool:
    """Return whether an ONNX model's external weights are behind a symbolic or hard link.

    onnx and some runtimes refuse to load those.
    """
    file, *weights = _model_files(model)
    folder = Path(os.path.realpath(file.parent))
    with suppress(OSError):
        return any(
            Path(os.path.realpath(each)) != folder / name or each.stat().st_nlink > 1 or file.is_symlink()
            for name, each in zip(model.weight_files, weights, strict=True)
        )
    return False


def _model_files(model: Model) -> list[Path]:
    """Return the path of the ONNX file, followed by those of its external weights."""
    path = Path(model.path or "")
    return [path, *(path.parent / name for name in model.weight_files)]


def _content_digest(model: Model) -> str:
    """Hash the file and its weights, reusing the last hash if no time stamp has changed."""
    files = _model_files(model)
    memo, started = _CacheEntry("content", files[0]), time.time()
    stamps = [_file_stamps(file) for file in files]
    if (kept := memo.read()) and kept[0] == stamps:
        return str(kept[1])
    content = digest(*map(_file_hash, files))
    if not any(abs(started - at / 1e9) < _COARSEST_CLOCK_SECONDS for each in stamps for at in each[:2]):
        memo.write([stamps, content])
    return content


def _file_stamps(file: Path) -> list[int]:
    """Return a file's time stamps, size and inode, or [] if it is missing.

    The change time is included because a copy can preserve the modification time.
    """
    with suppress(OSError):
        status = file.stat()
        return [status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino]
    return []


def _file_hash(file: Path) -> str | None:
    """Return the SHA-256 of a file, or None if it cannot be read."""
    with suppress(OSError):  # The trial reports weights that are missing.
        if file.is_file():
            with file.open("rb") as stream:
                content = hashlib.sha256()
                while chunk := stream.read(2**20):
                    content.update(chunk)
                return content.hexdigest()
    return None


class _CacheEntry:
    """A cached fact about a file. Each topic has 256 slots, so the folder cannot grow without limit."""

    def __init__(self, topic: str, path: Path, *conditions: object) -> None:
        """Hash the file's path and the conditions into a key, which picks the slot's cache file."""
        self._key = digest(__version__, Model._fields, topic, str(path), conditions)
        self._file = store_directory() / MEMO_FOLDER / f"{topic}-{self._key[:2]}.json"

    def read(self) -> list[Any] | None:
        """Return the cached values, or None if they are missing, damaged or for another key."""
        with suppress(OSError, ValueError, TypeError, RecursionError):
            check, values = json.loads(self._file.read_bytes())
            if check == digest(self._key, values):
                return list(values)
        return None

    def write(self, values: Iterable[object]) -> None:
        """Cache the values, ignoring a failure to write."""
        with suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            replace_file(self._file, json.dumps([digest(self._key, values), values]))
