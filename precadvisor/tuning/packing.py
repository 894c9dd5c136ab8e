"""In the caller: tells what a target is, and packs it for a worker. None of the user's code runs."""

import inspect
import os
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from precadvisor.core.errors import BadInput
from precadvisor.core.units import describe_exception, quote
from precadvisor.tuning.functions.program import Program, program_of
from precadvisor.tuning.samples import SampleCall
from precadvisor.workloads.pickling import pickled

_FORMS = "a function, a torch module or one of its methods, an ONNX file, file.py:name or module:name"


class PackedTarget(NamedTuple):
    """A target in a form that can be sent to a worker. See `TuningRequest` for the fields."""

    kind: str
    target: bytes | str
    folders: tuple[str, ...]
    place: str | None = None  # The device that its weights are on.
    program: Program | None = None  # For a function, with the caller's own values.


def module_of(target: object) -> Any:
    """Return `target` if it is a torch module, its module if it is a bound method of one, or else None."""
    owner, torch = getattr(target, "__self__", target), sys.modules.get("torch")
    return owner if torch and isinstance(owner, torch.nn.Module) else None


def method_of(target: object) -> str:
    """Return the name of a torch module's bound method, even under a decorator, or "forward" for a module."""
    module = module_of(target)
    names = [getattr(target, "__name__", ""), *(dir(type(module)) if module is not target else ())]
    found = next(
        (
            name
            for name in names
            if name and inspect.getattr_static(module, name, None) is getattr(target, "__func__", 0)
        ),
        "forward",
    )
    return "forward" if found in ("__call__", "_wrapped_call_impl") else found


def pack_target(target: object, call: SampleCall) -> PackedTarget:
    """Serialise what is to be tuned for a worker process: a function, module, method, ONNX path or name.

    The sample `call` shows which methods a function calls. Raise `BadInput` for any other kind of target.
    """
    folders = tuple(os.path.abspath(entry) for entry in (*sys.path, ".") if isinstance(entry, str))
    if isinstance(target, str | os.PathLike):
        return _pack_named(os.path.expanduser(os.fsdecode(target).strip()), folders)
    if not callable(target) or inspect.isclass(target):
        raise BadInput(f"the target must be {_FORMS}, not {quote(target)}")
    if (module := module_of(target)) is not None:
        homes = {kind.__module__ for part in module.modules() for kind in type(part).__mro__}
        place = next((str(weight.device) for weight in module.parameters()), None)
        return PackedTarget(
            "module", pickle_for_worker((module, method_of(target)), homes, "the module"), folders, place
        )
    program = program_of(target, call)
    data = pickle_for_worker(program.for_a_worker, program.homes, "the target")
    return PackedTarget("function", data, folders, program=program)


def pickle_for_worker(value: object, homes: Iterable[str], what: str) -> bytes:
    """Pickle a value whose code comes from the modules in `homes`. `what` names it in an error."""
    try:
        return pickled(value, homes)
    except Exception as error:  # It can hold anything, from a lock to an open file.
        raise BadInput(f"{what} cannot be copied to a worker: {describe_exception(error)}") from None


def _pack_named(text: str, folders: tuple[str, ...]) -> PackedTarget:
    """Parse `file.py:name`, `module:name` or an ONNX path into what a worker process needs to load it.

    `folders` is the import path for the worker. A file's own folder is put before it.
    """
    home, _, name = text.removesuffix("()").replace("::", ":").rpartition(":")
    if home and all(part.isidentifier() for part in name.split(".")) and not os.path.exists(text):
        if home.endswith(".py"):
            if not os.path.isfile(home):
                raise BadInput(f"there is no file {quote(home)}")
            path = os.path.abspath(home)
            return PackedTarget("name", f"{path}:{name}", (os.path.dirname(path), *folders))
        if all(part.isidentifier() for part in home.split(".")):
            return PackedTarget("name", f"{home}:{name}", folders)
    if text.endswith(".py"):
        raise BadInput(f"name the function too, as in {quote(f'{text}:my_function')}")
    if not (os.path.exists(text) or text.lower().endswith(".onnx")):
        raise BadInput(f"the target must be {_FORMS}, not {quote(text)}")
    return PackedTarget("onnx", os.path.abspath(text), folders)
