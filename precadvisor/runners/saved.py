"""Writes and reads saved folders: the model's files, advice.json, and a run.py that needs no precadvisor."""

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
    """Return the folder's absolute path, or raise `BadInput` unless it is new or empty."""
    path = _absolute_path(folder)
    try:
        if os.path.lexists(path) and not (path.is_dir() and next(path.iterdir(), None) is None):
            raise BadInput(f"{quote(str(folder))} already exists, and nothing is saved over other files")
    except OSError as error:
        raise BadInput(f"cannot save to {quote(str(folder))}: {error.strerror}") from None
    return path


def write_folder(folder: object, advice: Mapping[str, Any], fill: Callable[[Path], None]) -> Path:
    """Create a saved folder with the advice and the files that `fill` writes, and return its path.

    It is written as a hidden draft and then renamed, so that the folder is either whole or absent.
    """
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
    """Copy a build's files into a folder, except for the hidden ones."""
    shutil.copytree(build, folder, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)


def read_advice(folder: object) -> tuple[Path, dict[str, Any]]:
    """Return a saved folder's path and the content of its advice.json, or raise `BadInput`."""
    path, name = _absolute_path(folder), quote(str(folder))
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


def folder_code(path: Path) -> types.ModuleType:
    """Execute a folder's run.py, and return it as a module. Unlike an import, this writes no bytecode."""
    module = types.ModuleType("run")
    module.__file__ = str(path / RUN_FILE)
    exec(compile((path / RUN_FILE).read_bytes(), module.__file__, "exec"), vars(module))
    return module


def run_folder(path: Path) -> Any:
    """Return the function that a folder's run.py loads, or raise `NoAnswer` if it cannot run here."""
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
    """Call a function with (name, value) pairs as its arguments. Those named None are positional."""
    return function(*(x for name, x in arguments if not name), **{name: x for name, x in arguments if name})


def record_outputs(folder: Path, arguments: Sequence[tuple[str | None, Any]]) -> None:
    """Run a newly saved model through its run.py, and save the outputs in its folder for checking."""
    import numpy as np

    np.savez(folder / _OUTPUTS_FILE, *arrays_in(call_with(folder_code(folder).load(), arguments)))


def take_outputs(folder: Path) -> list[Any] | None:
    """Return and delete the outputs that `record_outputs` left in the folder, or None if there are none."""
    import numpy as np

    if not (folder / _OUTPUTS_FILE).exists():
        return None
    with np.load(folder / _OUTPUTS_FILE) as file:
        outputs = list(file.values())
    (folder / _OUTPUTS_FILE).unlink()
    return outputs


def _absolute_path(folder: object) -> Path:
    """Return the real path of a folder that the user named, or raise `BadInput`."""
    text = os.fsdecode(folder) if isinstance(folder, str | os.PathLike) else ""
    if not text.strip() or "\0" in text:
        raise BadInput(f"the folder must be a path, not {quote(folder)}")
    return Path(os.path.realpath(os.path.expanduser(text)))
