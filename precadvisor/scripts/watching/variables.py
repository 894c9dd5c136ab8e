"""Reads a running frame's variables without running the user's code, and without keeping them alive."""

import ctypes
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

# Until Python 3.13, `f_locals` is a copy that the frame keeps. Python 3.10 makes it for any tracer.
_KEEPS_A_COPY = (3, 11) <= sys.version_info < (3, 13)
_READS_THE_COPY = {"locals", "vars", "eval", "exec"}
_HAS_OWN_VARIABLES = 1  # CO_OPTIMIZED


def read_variables(frame: FrameType, names: Iterable[str], *, is_paused: bool = True) -> dict[str, Any]:
    """Return the values of those `names` that are bound in a frame's locals or globals, by name.

    Pass `is_paused=False` for a frame that is running in another thread.
    """
    code, own, outer = frame.f_code, frame.f_locals, frame.f_globals
    local = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    forgets = _KEEPS_A_COPY and is_paused and code.co_flags & _HAS_OWN_VARIABLES
    if forgets:  # Otherwise the copy is written back after the tracer, over what other threads have assigned.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
    found = {name: own[name] for name in names if name in own}
    found |= {name: outer[name] for name in names if name in outer and name not in (*found, *local)}
    if forgets and not _READS_THE_COPY.intersection(code.co_names):
        own.clear()
    return found


def read_chains(frame: FrameType, chains: Iterable[str]) -> dict[str, Any]:
    """Return the values of variables and attributes such as `self.u`.

    Where an attribute is not stored in its object, as with a method, the object stands in its place.
    """
    paths = [chain.split(".") for chain in chains]
    roots, found = read_variables(frame, [path[0] for path in paths]), {}
    for name, *attributes in (path for path in paths if path[0] in roots):
        value = roots[name]
        for attribute in attributes:
            stored = stored_attributes(value)
            if attribute not in stored:
                break
            name, value = f"{name}.{attribute}", stored[attribute]
        found[name] = value
    return found


def stored_attributes(value: object) -> dict[str, Any]:
    """Return an object's `__dict__`, with the layers and weights that a torch module keeps apart."""
    try:
        stored: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    if "_parameters" in stored and "_modules" in stored:
        return {**stored, **stored["_parameters"], **stored["_buffers"], **stored["_modules"]}
    return stored
