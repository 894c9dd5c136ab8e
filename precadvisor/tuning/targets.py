"""In a worker: loads the user's target and samples, and makes the subject of the search from them."""

import importlib
import importlib.util
import inspect
import os
import pickle
import sys
from collections.abc import Callable
from functools import reduce
from typing import Any

from precadvisor.backends import backend_of
from precadvisor.core.errors import BadInput
from precadvisor.core.units import join_words, quote
from precadvisor.libraries.torch.tensors import use_device
from precadvisor.tuning.arrays import form_of, leaves, mapped
from precadvisor.tuning.functions.program import Program, program_of
from precadvisor.tuning.functions.subject import FunctionSubject
from precadvisor.tuning.job import Job
from precadvisor.tuning.kinds import method_of, module_of
from precadvisor.tuning.original import raised_by
from precadvisor.tuning.samples import Call
from precadvisor.tuning.subject import Subject


def subject_of(job: Job) -> Subject:
    sys.dont_write_bytecode = True  # Importing the user's modules leaves nothing in their folders.
    sys.path += [folder for folder in job.folders if folder not in sys.path]  # Last, to shadow no library.
    try:
        calls = pickle.loads(job.samples)  # Both were made by the caller's own process.
        target = job.target if job.kind in ("onnx", "name") else pickle.loads(job.target)
    except Exception as error:
        raise raised_by("copying the target and its samples to a worker", error) from None
    if job.kind == "onnx":
        from precadvisor.tuning.onnx_file import OnnxSubject

        return OnnxSubject(job, calls)
    target = _imported(target) if job.kind == "name" else target
    if job.kind == "module" or module_of(target) is not None:
        from precadvisor.tuning.torch_module import ModuleSubject

        module, method = target if job.kind == "module" else (module_of(target), method_of(target))
        calls = [_changed(call, sys.modules["torch"].as_tensor) for call in calls]
        return ModuleSubject(job, module, method, *_on_the_device(job, calls))
    program = target if isinstance(target, Program) else program_of(target)
    calls = [_in_its_arrays(program, call) for call in calls]
    return FunctionSubject(job, program, *_on_the_device(job, calls))


def _imported(text: str) -> Any:
    home, _, name = text.rpartition(":")
    try:
        module = _file_as_module(home) if home.endswith(".py") else importlib.import_module(home)
    except (Exception, SystemExit) as error:
        raise raised_by(f"importing {quote(home)}", error) from None
    try:
        target = reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        listed = f"; it defines {join_words(own[:8])}" if own else ""
        raise BadInput(f"{quote(home)} has no {quote(name)}{listed}") from None
    if not callable(target) or inspect.isclass(target):
        raise BadInput(f"{quote(name)} is a {type(target).__name__}; name a function or a torch module")
    return target


def _file_as_module(path: str) -> Any:
    """Import a file. Its `if __name__ == "__main__"` block does not run."""
    name = os.path.basename(path).removesuffix(".py")
    spec = importlib.util.spec_from_file_location(f"{name}_" if name in sys.modules else name, path)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.argv = [path]
    spec.loader.exec_module(module)
    return module


def _in_its_arrays(program: Program, call: Call) -> Call:
    """A file holds NumPy's arrays. A function that is written for another library gets that one's."""
    values = [*program.values.values(), *getattr(program.whole, "__globals__", {}).values()]
    used = [
        {str(getattr(v, "__name__", "")).partition(".")[0] for v in some if inspect.ismodule(v)}
        for some in (program.values.values(), values)
    ]
    libraries = next(
        (found for names in used if (found := names & {"torch", "cupy", "numpy", "scipy"})), set()
    )
    library = next((name for name in ("cupy", "torch") if name in libraries), None)
    if not (call.from_file and library):
        return call
    try:
        converted = _changed(call, sys.modules[library].asarray)
        _changed(converted, lambda array: array + 0).to(program.whole)
    except (Exception, SystemExit):
        return call if "numpy" in libraries else converted
    return converted


def _changed(call: Call, change: Callable[[Any], Any]) -> Call:
    return Call(mapped(call.args, change), mapped(call.kwargs, change))


def _on_the_device(job: Job, calls: list[Call]) -> tuple[list[Call], Callable[[], None]]:
    """With the function that waits for that device."""
    if not (job.at_hand and backend_of(job.device).accelerator):
        return calls, lambda: None
    libraries = {form.library for value in leaves(calls[0].values) if (form := form_of(value))}
    if "torch" in libraries:
        torch, place = sys.modules["torch"], backend_of(job.device).place(job.device)
        use_device(job.device)
        moved = [_changed(call, lambda x: x.to(place) if torch.is_tensor(x) else x) for call in calls]
        return moved, torch.get_device_module(torch.device(place)).synchronize
    if "cupy" in sys.modules:
        gpu = sys.modules["cupy"].cuda.Device(int(job.device.id.partition(":")[2]))
        gpu.use()
        return calls, gpu.synchronize
    raise BadInput(f"a function of NumPy arrays cannot run on {job.device.id}; give torch or CuPy arrays")
