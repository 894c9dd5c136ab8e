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
    """Return a function that runs `routine`, a library's code for an operation, on the user's arrays.

    It does any casts. `site` has the device and its memory, and `binding` the arrays' library, shapes and
    casts. As much as possible is decided here, since a small operation takes less time than a little Python.
    """
    if site.runner.adapter:
        return _on_arrays(site, routine, binding)
    return _on_addresses(site, casting_addresses(routine, site.memory, binding.conversion), binding)


def _on_arrays(site: RunContext, routine: Routine, binding: Binding) -> Call:
    """Wrap an operation implemented in NumPy, CuPy or torch so that it takes and returns the user's arrays.

    It casts and reshapes them as `binding` says, and converts them if they are another library's.
    """
    runner: Any = site.runner
    adapter, place, given_shapes, (casts, last, scaling), result_shape = binding
    own, device, gpu = runner.adapter(), site.place, ordinal(runner.device)

    def shared(form: ArrayType) -> ArrayType:
        """Return the array type in which the library that runs the operation holds values of type `form`.

        Complex 16-bit values are passed as real pairs, as only torch has a dtype for them.
        """
        return site.runner.form(form.precision, complex_values=form.complex)

    inner, made = [cast._replace(old=shared(cast.old)) for cast in casts], shared(last.new)
    shapes = runner.shapes_for(inner)
    compute = casting_arrays(routine, own, Conversion(inner, last._replace(new=made), scaling)).call

    def reshape_and_compute(*arrays: Any) -> Any:
        """Give the input arrays the shapes and memory layout that the operation expects, and run it."""
        operands = [x.reshape(shape) for x, shape in zip(arrays, shapes, strict=True)]
        return compute(*(map(own.channels_last, operands) if routine.channels_last else operands))

    arranged = list(given_shapes) == list(shapes) and not routine.channels_last
    native, both_on_gpu = compute if arranged else reshape_and_compute, place != HOST

    def via_other_library(*arrays: Any) -> Any:
        """Convert the arrays to the library that runs the operation, run it, and convert back."""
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
        """Run the operation on the arrays, and reshape its result to the shape that the user expects."""
        y = chosen(*arrays)
        return y if y.shape == result_shape else y.reshape(result_shape)

    def on_device(*arrays: Any) -> Any:
        """Run the operation on the arrays, with its GPU made the current device for the call."""
        with site.entered:
            return call(*arrays)

    return on_device if runner.on_accelerator and own.follows_current_device else call


def _on_addresses(site: RunContext, routine: Routine, binding: Binding) -> Call:
    """Wrap a GPU operation that takes a CUDA stream and raw pointers so that it takes and returns arrays."""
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
        """Return an input array contiguous, aligned and in the kernel's layout, copying if necessary."""
        x = adapter.channels_last(x.reshape(cast.shape)) if channels_last else adapter.dense(x)
        return adapter.copy(x) if address(x) % alignment else x

    def call(*arrays: Any) -> Any:
        """Launch the GPU operation on the arrays' pointers, and return its newly allocated output."""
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
        """Run the operation, and slice any padding off the last two axes of its result."""
        *_, rows, columns = result_shape
        return call(*arrays)[..., :rows, :columns].reshape(result_shape)

    return call if shape == result_shape else call_and_crop


def _launcher_on_gpu(
    site: RunContext, routine: Routine, binding: Binding
) -> Callable[[int, Sequence[int]], None]:
    """Return a function that launches a GPU operation on the current CUDA stream.

    That function takes the device pointers of the output and of the inputs.
    """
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
        """Launch the GPU operation on the current CUDA stream, with that stream's scratch memory.

        `target` is the output's device pointer, and `sources` are the inputs'.
        """
        stream = adapter.stream(gpu)
        workspace = routine.workspace_bytes and (workspaces.get(stream) or new_workspace(stream))
        call(stream, workspace, target, *sources)

    return launch


def _launcher_from_host(
    site: RunContext, routine: Routine, binding: Binding
) -> Callable[[int, Sequence[int]], None]:
    """Return a function that copies host arrays to the GPU, runs the operation and copies the result back.

    That function takes the host addresses of the output and of the inputs.
    """
    memory, (casts, last, _) = site.memory, binding.conversion
    with site.entered:
        inputs = [memory.empty(cast.shape, cast.old.precision) for cast in casts]
        output = memory.empty(last.shape, last.new.precision)
        workspace = memory.zeros((routine.workspace_bytes,), "int8")

    def launch(target: int, sources: Sequence[int]) -> None:
        """Copy inputs from host addresses `sources` to the GPU, run, and copy the result to `target`."""
        for array, source in zip(inputs, sources, strict=True):
            memory.write(array, source)
        routine.call(0, *(array.address for array in (workspace, output, *inputs)))
        memory.read(output, target)

    return launch
