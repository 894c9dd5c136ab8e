"""The imports, constants and arrays that a rewritten function needs around it."""

import ast
import inspect
import io
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from precadvisor.core.units import join_words
from precadvisor.tuning.arrays import form_of, on_host
from precadvisor.tuning.functions.program import Program
from precadvisor.tuning.job import FunctionGlobals
from precadvisor.workloads.pickling import _is_apps_own, pickled

_USUAL_NAMES = {"numpy": "np", "cupy": "cp", "torch": "torch"}
_LONGEST_CONSTANT = 2000  # Characters.


def alias_of(library: str, values: Mapping[str, Any], taken: set[Any]) -> str:
    """What the source calls the library, or can call it."""
    if own := next((name for name, value in values.items() if value is sys.modules[library]), None):
        return own
    return next(name for name in (_USUAL_NAMES[library], library, f"{library}_") if name not in taken)


def surroundings_of(name: str, values: Mapping[str, Any], program: Program) -> FunctionGlobals:
    text = "\n".join(definition.text for definition in program.definitions)
    imports, constants, others, arrays, loaders = [], [], {}, {}, {}
    for key, value in values.items():
        if line := _import_of(key, value):
            imports += [line, *_submodules(key, value, text)]
        elif constant := _constant(value):
            constants.append(f"{key} = {constant}")
        else:
            others[key] = value
            if loader := _loader(key, value):
                arrays[key], loaders[key] = on_host(value), loader
    archive = io.BytesIO()
    np.savez(archive, **{f"_{key}": values for key, values in arrays.items()})
    objects = tuple(key for key in others if key not in loaders)
    note = [f"# It uses your own {join_words([*loaders, *objects])}."] if others else []
    header, prelude = _block(imports, constants), _block(imports, [*constants, *note])
    return FunctionGlobals(
        name, header, pickled(others, program.homes), archive.getvalue(), loaders, objects, prelude
    )


def _block(imports: list[str], lines: list[str]) -> str:
    single = [ast.unparse(node) for line in imports for node in _one_by_one(ast.parse(line).body[0])]
    ordered = sorted(set(single), key=lambda line: (line.startswith("from"), line))
    return "\n\n".join(filter(None, map("\n".join, (ordered, lines))))


def _one_by_one(node: Any) -> list[ast.AST]:
    if isinstance(node, ast.Import):
        return [ast.Import([alias]) for alias in node.names]
    return [ast.ImportFrom(node.module, [alias], 0) for alias in node.names]


def _import_of(name: str, value: Any) -> str | None:
    if inspect.ismodule(value):
        home, _, last = value.__name__.rpartition(".")
        if home and last == name:
            return f"from {home} import {name}"
        return f"import {value.__name__}" + f" as {name}" * (name != value.__name__)
    own_name, home = getattr(value, "__name__", None), getattr(value, "__module__", None) or "scipy.special"
    if not (isinstance(own_name, str) and isinstance(home, str)) or home == "__main__":
        return None
    parts = home.split(".")
    for module in (sys.modules.get(".".join(parts[: count + 1])) for count in range(len(parts))):
        if module and vars(module).get(own_name) is value and not _is_apps_own(module):
            return f"from {module.__name__} import {own_name}" + f" as {name}" * (name != own_name)
    return None


def _submodules(name: str, module: Any, text: str) -> list[str]:
    """`scipy.signal.lfilter` may need more than `import scipy`."""
    if not inspect.ismodule(module) or name != module.__name__ or name in _USUAL_NAMES:
        return []
    parts = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute))
    return [
        f"import {dotted}"
        for dotted in map(ast.unparse, parts)
        if dotted.startswith(f"{name}.") and dotted in sys.modules
    ]


def _constant(value: Any) -> str | None:
    if isinstance(value, int | float | complex | str | bytes | tuple | list | dict | None):
        with suppress(Exception):  # It holds something that cannot be written out.
            if len(text := repr(value)) < _LONGEST_CONSTANT and type(ast.literal_eval(text)) is type(value):
                return text
    return f"float({str(value)!r})" if type(value) is float else None


def _loader(name: str, value: Any) -> str | None:
    form, read = form_of(value), f'_arrays["_{name}"]'
    if form is None or not (type(value) is np.ndarray or form.scalar or form.library != "numpy"):
        return None
    if form.library == "torch":
        return f'torch.from_numpy({read}).to("{value.device}", {value.dtype})'
    return f"cupy.asarray({read})" if form.library == "cupy" else read + "[()]" * form.scalar
