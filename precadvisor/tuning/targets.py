"""In a worker: loads the user's target and samples, and wraps them as a `Tunable`."""

import importlib
import importlib.util
import inspect
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import reduce
from types import ModuleType
from typing import Any

from precadvisor.arrays.adapter import (
    ArrayAdapter,
    adapter_named,
    adopt_settings,
    imported_adapters,
    main_adapter,
)
from precadvisor.arrays.torch import TorchAdapter
from precadvisor.arrays.values import adapter_for, leaves, spec_of
from precadvisor.backends import backend_of
from precadvisor.core.effects import refusing_effects
from precadvisor.core.errors import BadInput
from precadvisor.core.units import join_words, quote
from precadvisor.tuning.functions.program import Program, needs_arguments, program_of
from precadvisor.tuning.functions.tunable import TunableFunction
from precadvisor.tuning.original import user_error
from precadvisor.tuning.packing import method_of, module_of
from precadvisor.tuning.request import TuningRequest
from precadvisor.tuning.samples import SampleCall
from precadvisor.tuning.tunable import Tunable
from precadvisor.workloads.pickling import unpickled


def load_tunable(request: TuningRequest, guarding: ExitStack) -> Tunable:
    """Unpickle or import the function or model to tune, and return it with its samples as a `Tunable`.

    From its first call until `guarding` closes, the user's code may not connect to a network, start a
    process, or write files outside the temporary folder.
    """
    sys.dont_write_bytecode = True  # Importing the user's modules leaves nothing in their folders.
    sys.path += [
        folder for folder in request.folders if folder not in sys.path
    ]  # Last, to shadow no library.
    adopt_settings(request.settings)
    try:
        calls = unpickled(request.samples)  # Both were made by the caller's own process.
        target: Any = unpickled(request.target) if isinstance(request.target, bytes) else request.target
    except Exception as error:
        raise user_error("copying the target and its samples to a worker", error) from None
    target = import_target(target) if request.kind == "name" else target
    guarding.enter_context(refusing_effects(tempfile.gettempdir()))
    if request.kind == "onnx":
        from precadvisor.tuning.onnx_file import TunableOnnx

        return TunableOnnx(request, calls)
    if request.kind == "module" or module_of(target) is not None:
        from precadvisor.tuning.torch_module import TunableModule

        module, method = target if request.kind == "module" else (module_of(target), method_of(target))
        if not calls[0].values:
            raise BadInput("a model needs samples: give --input FILE for each call")
        calls = [call.with_arrays(TorchAdapter().xp.as_tensor) for call in calls]
        if request.objective:
            from precadvisor.tuning.torch_training import TunableTraining

            return TunableTraining(request, module, request.objective, *on_the_device(request, calls))
        return TunableModule(request, module, method, *on_the_device(request, calls))
    if request.kind == "name" and not calls[0].values and needs_arguments(target):
        raise BadInput("give --input FILE: a .npy file, or a .npz file of keywords, for each call")
    program = target if isinstance(target, Program) else program_of(target, calls[0])
    calls = [_in_its_arrays(program, call) for call in calls]
    return TunableFunction(request, program, *on_the_device(request, calls))


def import_target(text: str) -> Any:
    """Import and return the function or module that `file.py:name` or `module:name` refers to."""
    home, _, name = text.rpartition(":")
    try:
        module = _file_as_module(home) if home.endswith(".py") else importlib.import_module(home)
    except (Exception, SystemExit) as error:
        raise user_error(f"importing {quote(home)}", error) from None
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


def _file_as_module(path: str) -> ModuleType:
    """Import a file. Its `if __name__ == "__main__"` block does not run."""
    name = os.path.basename(path).removesuffix(".py")
    spec = importlib.util.spec_from_file_location(f"{name}_" if name in sys.modules else name, path)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.argv = [path]
    spec.loader.exec_module(module)
    return module


def _in_its_arrays(program: Program, call: SampleCall) -> SampleCall:
    """Convert a sample's NumPy arrays to the array library that the user's function uses, such as torch.

    Only samples that were read from a file are converted.
    """
    if not call.from_file:
        return call
    all_globals = getattr(program.whole, "__globals__", {})
    libraries = _array_libraries(program.values.values()) or _array_libraries(all_globals.values())
    if libraries <= {ArrayAdapter.module}:
        return call
    others = sorted(libraries - {ArrayAdapter.module})
    conversions = [call.with_arrays(adapter_named(name).from_numpy) for name in others]
    for converted in conversions:
        with suppress(Exception, SystemExit):
            converted.with_arrays(lambda array: array + 0).pass_to(program.whole)  # It runs on copies.
            return converted
    return call if ArrayAdapter.module in libraries else conversions[0]


def _array_libraries(values: Iterable[object]) -> set[str]:
    """Return the array libraries among the modules in `values`. SciPy counts as NumPy."""
    packages = {value.__name__.partition(".")[0] for value in values if inspect.ismodule(value)}
    found = packages & {adapter.module for adapter in imported_adapters()}
    found |= {adapter.module for adapter in imported_adapters() if packages & set(adapter.helper_modules)}
    return found | {ArrayAdapter.module} if "scipy" in packages else found


def on_the_device(
    request: TuningRequest, calls: list[SampleCall]
) -> tuple[list[SampleCall], Callable[[], None]]:
    """Make the request's GPU current, and return the sample calls moved to it and a synchronize function.

    For a CPU, or a device that is not on this machine, the calls are unchanged and the function does nothing.
    """
    device = request.device
    if not (request.is_local and backend_of(device).accelerator):
        return calls, lambda: None
    adapter = main_adapter({spec.library for value in leaves(calls[0].values) if (spec := spec_of(value))})
    if not adapter.runs_on_accelerators:  # The function may move its arguments to the current device itself.
        adapter = next((each for each in imported_adapters() if each.follows_current_device), adapter)
    if not adapter.runs_on_accelerators:
        raise BadInput(
            f"a function of NumPy arrays cannot run on {device.id}; give torch, CuPy or JAX arrays"
        )
    place = backend_of(device).place(device)
    synchronize = adapter.use_device(place)
    return [call.with_arrays(lambda x: adapter_for(x).to_device(x, place)) for call in calls], synchronize
