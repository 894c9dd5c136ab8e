"""A saved folder: the result's files, run.py, whose `load()` needs no precadvisor, and advice.json."""

import json
import os
import shutil
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from precadvisor.core.errors import BadInput, NoAnswer
from precadvisor.core.units import describe_exception, quote
from precadvisor.runners.scratch import draft_folder

FORMAT_VERSION = 1
ADVICE_FILE, RUN_FILE = "advice.json", "run.py"
_OUTPUTS_FILE = ".outputs.npz"


def unused_folder(folder: object) -> Path:
    """Raises `BadInput` unless the folder is new or empty."""
    path = _path(folder)
    try:
        if os.path.lexists(path) and not (path.is_dir() and next(path.iterdir(), None) is None):
            raise BadInput(f"{quote(str(folder))} already exists, and nothing is saved over other files")
    except OSError as error:
        raise BadInput(f"cannot save to {quote(str(folder))}: {error.strerror}") from None
    return path


def write_folder(folder: object, advice: Mapping[str, Any], fill: Callable[[Path], None]) -> Path:
    """Through a hidden draft beside it, so that the folder is whole or absent."""
    path = unused_folder(folder)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft_folder(path.parent) as hidden:
            (draft := hidden / "draft").mkdir()
            fill(draft)
            text = json.dumps({"format_version": FORMAT_VERSION, **advice}, indent=2)
            (draft / ADVICE_FILE).write_text(text + "\n", encoding="utf-8")
            if path.is_dir():
                path.rmdir()  # It fails if a file has arrived meanwhile.
            os.rename(draft, path)
    except OSError as error:
        raise BadInput(f"cannot save to {quote(str(folder))}: {error.strerror or error}") from None
    return path


def copy_build(build: Path, folder: Path) -> None:
    shutil.copytree(build, folder, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)


def read_advice(folder: object) -> tuple[Path, dict[str, Any]]:
    path, name = _path(folder), quote(str(folder))
    try:
        advice = json.loads((path / ADVICE_FILE).read_bytes())
        version = int(advice["format_version"])
    except OSError as error:
        raise BadInput(f"{name} is no saved folder: {ADVICE_FILE}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, RecursionError, OverflowError):
        raise BadInput(f"{name} is no saved folder: its {ADVICE_FILE} is damaged, or is not ours") from None
    if version > FORMAT_VERSION:
        raise BadInput(f"{name} was saved by a later release, in format {version}; upgrade precadvisor")
    return path, advice


def folder_code(path: Path) -> Any:
    """Its run.py as a module. Unlike an import, this leaves no bytecode there."""
    module = types.ModuleType("run")
    module.__file__ = str(path / RUN_FILE)
    exec(compile((path / RUN_FILE).read_bytes(), module.__file__, "exec"), vars(module))
    return module


def run_folder(path: Path) -> Any:
    try:
        return folder_code(path).load()
    except Exception as error:
        raise NoAnswer(f"{quote(path.name)} cannot run here: {describe_exception(error)}") from error


def arrays_in(result: object) -> Iterator[Any]:
    """Yield the arrays and tensors of a model's result, in order, as NumPy arrays."""
    if isinstance(result, Mapping | tuple | list):
        for item in result.values() if isinstance(result, Mapping) else result:
            yield from arrays_in(item)
    elif hasattr(result, "detach"):
        tensor = result.detach().cpu()
        yield (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()
    elif hasattr(result, "__array_interface__"):
        yield result


def call_with(function: Callable[..., Any], arguments: Sequence[tuple[str | None, Any]]) -> Any:
    return function(*(x for name, x in arguments if not name), **{name: x for name, x in arguments if name})


def record_outputs(folder: Path, arguments: Sequence[tuple[str | None, Any]]) -> None:
    """Run a folder that is being written, and leave its outputs there for `take_outputs`."""
    import numpy as np

    np.savez(folder / _OUTPUTS_FILE, *arrays_in(call_with(folder_code(folder).load(), arguments)))


def take_outputs(folder: Path) -> list[Any] | None:
    import numpy as np

    if not (folder / _OUTPUTS_FILE).exists():
        return None
    with np.load(folder / _OUTPUTS_FILE) as file:
        outputs = list(file.values())
    (folder / _OUTPUTS_FILE).unlink()
    return outputs


def _path(folder: object) -> Path:
    text = os.fsdecode(folder) if isinstance(folder, str | os.PathLike) else ""
    if not text.strip() or "\0" in text:
        raise BadInput(f"the folder must be a path, not {quote(folder)}")
    return Path(os.path.realpath(os.path.expanduser(text)))
