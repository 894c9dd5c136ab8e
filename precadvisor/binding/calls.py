"""Joins a routine to the arrays of one library, whether it takes another library's arrays or addresses."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from precadvisor.arrays.adapter import HOST, ArrayAdapter, ArrayType
from precadvisor.backends import backend_of
from precadvisor.backends.arrays import Shape
from precadvisor.backends.memory import Memory
from precadvisor.runners.casting import Cast, Conversion, casting_addresses, casting_arrays
from precadvisor.runners.nvidia import ordinal
from precadvisor.runners.operation import OperationRunner
from precadvisor.runners.routine import OPERAND_ALIGNMENT, Routine

Call = Callable[..., Any]
# Routines share their libraries' handles, and those that take addresses keep state between launches.
LAUNCHING = threading.RLock()


class RunContext(NamedTuple):
    """Where a routine runs."""

    runner: OperationRunner[Any]
    memory: Memory
    entered: AbstractContextManager[Any]  # Makes the device the calling thread's for a while.
    from_host: bool  # Whether arrays on the host may be copied to the device and back.

    @property
    def place(self) -> str:
        """The device's name as arrays give it, such as "cuda:0"."""
        return backend_of(self.runner.device).place(self.runner.device)


class Binding(NamedTuple):
    """The arrays that one kind of call takes, the casts that they need, and the result's shape."""

    adapter: ArrayAdapter
    place: str
    shapes: Sequence[Shape]
    conversion: Conversion
    result_shape: Shape


def bind(site: RunContext, routine: Routine, binding: Binding) -> Call:
    """Return a function that runs a library's routine on the caller's arrays, with any casts.

    `site` has the library's runner and memory, and `binding` the arrays' library, shapes and casts. As much
    as possible is decided here, since a small operation takes less time than a few lines of Python.
    """
    if site.runner.adapter:
        return _on_arrays(site, routine, binding)
    return _on_addresses(site, casting_addresses(routine, site.memory, binding.conversion), binding)


def _on_arrays(site: RunContext, routine: Routine, binding: Binding) -> Call:
    """Bind a routine that takes an array library's arrays, which may not be the caller's library."""
    runner: Any = site.runner
    adapter, place, given_shapes, (casts, last, scaling), result_shape = binding
    own, device, gpu = runner.adapter(), site.place, ordinal(runner.device)

    def shared(form: ArrayType) -> ArrayType:
        """Return the type in which the routine's library holds these values.

        Complex 16-bit values are passed as pairs, as only torch has a type for them.
        """
        return site.runner.form(form.precision, complex_values=form.complex)

    inner, made = [cast._replace(old=shared(cast.old)) for cast in casts], shared(last.new)
    shapes = runner.shapes_for(inner)
    compute = casting_arrays(routine, own, Conversion(inner, last._replace(new=made), scaling)).call

    def reshape_and_compute(*arrays: Any) -> Any:
        """Give the operands the routine's shapes and memory layout, and run it."""
        operands = [x.reshape(shape) for x, shape in zip(arrays, shapes, strict=True)]
        return compute(*(map(own.channels_last, operands) if routine.channels_last else operands))

    arranged = list(given_shapes) == list(shapes) and not routine.channels_last
    native, both_on_gpu = compute if arranged else reshape_and_compute, place != HOST

    def via_other_library(*arrays: Any) -> Any:
        """Pass the operands to the routine's library, run it, and pass the result back."""
        same_stream = both_on_gpu and own.stream(gpu) == adapter.stream(gpu)
        operands = [
            own.adopt(adapter.lend(adapter.convert(x, outer.old, cast.old)), device, same_stream)
            for x, outer, cast in zip(arrays, casts, inner, strict=True)
        ]
        y = native(*operands)
        y = adapter.adopt(own.lend(y) if place == device else own.to_host(y), place, same_stream)
        return adapter.convert(y, made, last.new)

    chosen = native if type(own) is type(adapter) and place == device else via_other_library

    def call(*arrays: Any) -> Any:
        """Run the routine, and give its result the shape that the caller expects."""
        y = chosen(*arrays)
        return y if y.shape == result_shape else y.reshape(result_shape)

    def on_device(*arrays: Any) -> Any:
        """Run the call with the routine's GPU as the current device."""
        with site.entered:
            return call(*arrays)

    return on_device if runner.on_accelerator and own.follows_current_device else call


def _on_addresses(site: RunContext, routine: Routine, binding: Binding) -> Call:
    """Bind a routine that takes a stream and raw addresses."""
    adapter, place, _, (casts, last, _), result_shape = binding
    channels_last, entered, is_dense, address = (
        routine.channels_last,
        site.entered,
        adapter.is_dense,
        adapter.address,
    )
    shape = last.shape if channels_last or routine.output_shape else result_shape
    make = adapter.maker(place, shape, last.new.type_name, channels_last=channels_last)
    launch = (_launcher_from_host if place == HOST else _launcher_on_gpu)(site, routine, binding)
    alignment = 1 if place == HOST else OPERAND_ALIGNMENT

    def laid_out(x: Any, cast: Cast) -> Any:
        """Return an operand that is contiguous, aligned and in the routine's layout, copying if necessary."""
        x = adapter.channels_last(x.reshape(cast.shape)) if channels_last else adapter.dense(x)
        return adapter.copy(x) if address(x) % alignment else x

    def call(*arrays: Any) -> Any:
        """Allocate the result, and launch the routine on the arrays' addresses."""
        with LAUNCHING, entered:
            addresses = [
                at for x in arrays if is_dense(x, channels_last) and not (at := address(x)) % alignment
            ]
            if len(addresses) < len(arrays):
                arrays = tuple(map(laid_out, arrays, casts))
                addresses = list(map(address, arrays))
            y = make()
            launch(address(y), addresses)
        return y

    def call_and_crop(*arrays: Any) -> Any:
        """Run the call, and crop the result to the caller's shape."""
        *_, rows, columns = result_shape
        return call(*arrays)[..., :rows, :columns].reshape(result_shape)

    return call if shape == result_shape else call_and_crop


def _launcher_on_gpu(
    site: RunContext, routine: Routine, binding: Binding
) -> Callable[[int, Sequence[int]], None]:
    """Return a launcher for arrays that are already on the GPU, on the caller's current stream."""
    adapter, gpu, call = binding.adapter, ordinal(site.runner.device), routine.call
    workspaces: dict[int, int] = {}  # By stream, as work on two streams overlaps.
    kept: list[Any] = []

    def new_workspace(stream: int) -> int:
        """Allocate a zeroed workspace for a stream, and return its address."""
        kept.append(workspace := adapter.maker(binding.place, (routine.workspace_bytes,), "uint8")())
        workspace[...] = 0
        # In a CUDA graph it is cleared only when the graph runs, so that one serves no other call.
        if not adapter.is_capturing(workspace):
            workspaces[stream] = adapter.address(workspace)
        return adapter.address(workspace)

    def launch(target: int, sources: Sequence[int]) -> None:
        """Run the routine on the current stream, with that stream's workspace."""
        stream = adapter.stream(gpu)
        workspace = routine.workspace_bytes and (workspaces.get(stream) or new_workspace(stream))
        call(stream, workspace, target, *sources)

    return launch


def _launcher_from_host(
    site: RunContext, routine: Routine, binding: Binding
) -> Callable[[int, Sequence[int]], None]:
    """Return a launcher that copies host arrays to the GPU, runs the routine and copies the result back."""
    memory, (casts, last, _) = site.memory, binding.conversion
    with site.entered:
        inputs = [memory.empty(cast.shape, cast.old.precision) for cast in casts]
        output = memory.empty(last.shape, last.new.precision)
        workspace = memory.zeros((routine.workspace_bytes,), "int8")

    def launch(target: int, sources: Sequence[int]) -> None:
        """Copy the inputs to the GPU, run the routine, and copy the result to `target`."""
        for array, source in zip(inputs, sources, strict=True):
            memory.write(array, source)
        routine.call(0, *(array.address for array in (workspace, output, *inputs)))
        memory.read(output, target)

    return launch
