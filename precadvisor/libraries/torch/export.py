"""Writes a torch module as ONNX, or as torch's own program, open to as many sizes as it is right for."""

import inspect
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from precadvisor.core.errors import Error
from precadvisor.libraries.torch.branches import Branches
from precadvisor.runners.onnx_runners import MODEL_FILE
from precadvisor.runners.signature import Parameter, Signature
from precadvisor.workloads.network import Arguments

_OPSET = 17  # The first with LayerNormalization, and one that all the runtimes read.
_AXES = ("batch", "length")
_SAME_BRANCH_ERROR = 1e-2  # Between a module and its exported program. Another branch differs far more.


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """A wrapper that takes and returns a flat tuple of tensors, as both exporters need."""

    def __init__(self, module: torch.nn.Module, names: list[str | None]) -> None:
        """Wrap the module, and put it in evaluation mode."""
        super().__init__()
        self.module, self.names = module, names
        self.branch_checks: list[str] = []  # The kinds of check that the last trace added as outputs.
        self.structure: Any = None  # That of the last result, in the form of `Signature.outputs`.
        self.eval()

    def call(self, tensors: Any, results: list[torch.Tensor]) -> None:
        """Call the module, append its tensors to `results`, and record the structure that held them."""
        named = list(zip(self.names, tensors, strict=True))
        args, kwargs = [x for name, x in named if not name], {name: x for name, x in named if name}
        self.structure = _structure(self.module(*args, **kwargs), results)

    def forward(self, *tensors: Any) -> tuple[torch.Tensor, ...]:
        """Return the module's outputs as a flat tuple.

        Under torch.jit.trace, append flags that say whether an input takes the `if` branches that were
        traced.
        """
        results: list[torch.Tensor] = []
        if not torch.jit.is_tracing():
            self.call(tensors, results)
            return tuple(results)
        with Branches(tensors) as branches:
            self.call(tensors, results)
        branch_checks = branches.checks()
        self.branch_checks = list(branch_checks)
        return *results, *branch_checks.values()


def _structure(value: Any, tensors: list[torch.Tensor]) -> Any:
    """Append a nested result's tensors to `tensors`, and return a JSON-ready description of the nesting.

    In the description, each tensor is replaced by its index in that list.
    """
    kind = type(value)
    if torch.is_tensor(value):
        tensors.append(value)
        return len(tensors) - 1
    if isinstance(value, Mapping) or hasattr(value, "_asdict"):
        items = value if isinstance(value, Mapping) else value._asdict()
        return [f"{kind.__module__}:{kind.__name__}", {k: _structure(v, tensors) for k, v in items.items()}]
    if isinstance(value, tuple | list):
        return ["list" if isinstance(value, list) else "tuple", [_structure(v, tensors) for v in value]]
    if isinstance(value, int | float | str | None):
        return ["value", value]
    hint = "; set its config's use_cache to False" if "Cache" in kind.__name__ else ""
    raise Error(f"it returns a {kind.__name__}, which an exported model cannot{hint}")


class Export:
    """Exports a module for one sample call, leaving the batch and length open where that is safe."""

    def __init__(
        self, module: torch.nn.Module, original: torch.nn.Module, arguments: Arguments, device: str
    ) -> None:
        """Prepare to export `module`. `original` gives the names of the arguments and the result's type."""
        accepted = inspect.signature(original.forward).parameters.values()
        order = [each.name for each in accepted if each.kind is each.POSITIONAL_OR_KEYWORD]
        names = [
            name or (order[i] if i < len(order) else f"input{i}") for i, (name, _) in enumerate(arguments)
        ]
        places = sorted(range(len(names)), key=lambda i: order.index(names[i]) if names[i] in order else 1e9)
        self._names, self._values = [names[i] for i in places], [arguments[i][1] for i in places]
        self._flat, self._device = _Flat(module, [arguments[i][0] for i in places]), device
        in_order = [
            not arguments[i][0] or order[place : place + 1] == [names[i]] for place, i in enumerate(places)
        ]
        self._positional = [*in_order, False].index(False)
        floats = (weight.dtype for weight in original.parameters() if weight.is_floating_point())
        self._result_type = str(next(floats, torch.float32)).removeprefix("torch.")

    def as_onnx(self, folder: Path, *, any_length: bool = False) -> None:
        """Write the ONNX file and its signature to the folder.

        A trace can fix a size silently, so an axis stays open only if a trace at another size is the same.
        With `any_length`, raise `Error` unless the length stays open too.
        """
        torch.backends.mha.set_fastpath_enabled(False)  # The exporter does not know those fused operators.
        for open_axes, example in self._attempts():
            if any_length and open_axes < len(_AXES):
                raise Error("the inputs differ in size, and it would take only one size")
            nodes = self._trace(example, open_axes, folder)
            # A sample of one item is itself another size, and the same graph means the same branches.
            is_single = open_axes == 1 and len(self._values[0]) == 1
            by_sample = is_single and self._gives_graph(nodes, self._sample(), open_axes, folder)
            if open_axes and not (
                by_sample or self._gives_graph(nodes, self._example(open_axes, other=True), open_axes, folder)
            ):
                continue
            signature = self._signature(open_axes)._replace(branch_checks=self._flat.branch_checks)
            if (
                by_sample
                or not signature.branch_checks
                or self._takes_the_samples_branches(signature, example)
            ):
                return signature.write(folder)
        raise Error("its Python code takes other branches each time that it runs")

    def as_program(self, path: Path) -> Signature:
        """Save the module with torch.export, and return its signature.

        torch.export proves which sizes the program is right for, and the program refuses the others.
        """
        failure: Exception = Error("its exported program does not give the module's own results")
        for open_axes, example in self._attempts():
            try:
                program = self._program(example, open_axes)
                if self._agrees(program.module(), open_axes):
                    torch.export.save(program, path)
                    with torch.no_grad():
                        self._flat(*example)
                    return self._signature(open_axes)
            except Exception as error:
                failure = error
        if "DataDependent" in type(failure).__name__:
            raise Error("its Python code branches on the input's values, so use function() or apply()")
        raise failure

    def _program(self, example: tuple[torch.Tensor, ...], open_axes: int) -> torch.export.ExportedProgram:
        """Export the module with the first `open_axes` axes of its inputs left dynamic."""
        shapes = tuple(
            dict.fromkeys(self._open_axes_of(x, open_axes), torch.export.Dim.DYNAMIC) for x in self._values
        )
        # Without this, a condition such as `length % 8 == 0` may go unchecked when the program runs.
        checks = {"prefer_deferred_runtime_asserts_over_guards": True}
        checks = checks if checks.keys() <= inspect.signature(torch.export.export).parameters.keys() else {}
        with torch.no_grad():
            program = torch.export.export(
                self._flat, example, dynamic_shapes=(shapes,), strict=False, **checks
            )
        # The examples are the user's data, but torch needs their form to check later inputs.
        program.example_inputs = tuple(x.new_zeros(()).expand(x.shape) for x in example), {}
        return program

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _agrees(self, program: torch.nn.Module, open_axes: int) -> bool:
        """Return whether the exported program gives the module's results on the sample inputs.

        It also tries them with the first `open_axes` axes, the dynamic ones, cut to size 1, as torch.export
        assumes that a size of 1 takes the same branch as larger ones.
        """
        for count in range(open_axes + 1):
            for ones in combinations(range(open_axes), count):
                try:
                    wanted = self._flat(*self._sample(open_axes, ones))
                    found = program(*self._sample(open_axes, ones))
                except Exception:
                    if ones:  # A size that is refused cannot give a wrong result.
                        continue
                    return False
                if len(found) != len(wanted) or not all(map(_is_close, found, wanted)):
                    return False
        return True

    def _takes_the_samples_branches(self, signature: Signature, example: tuple[torch.Tensor, ...]) -> bool:
        """Return whether the sample takes the same branches as the smaller example that was traced."""
        with suppress(Exception), warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            traced = torch.jit.trace(self._flat, tuple(x.clone() for x in example), check_trace=False)
            with torch.jit.optimized_execution(False):
                return signature.covers(traced(*self._sample()))
        return False

    def _attempts(self) -> Iterator[tuple[int, tuple[torch.Tensor, ...]]]:
        """Yield (number of dynamic leading axes, example inputs) for each export to try, most dynamic first.

        The last has the sample inputs as they are, with no dynamic axis.
        """
        for open_axes in self._open_axis_counts():
            yield open_axes, self._example(open_axes)
        if not all(map(torch.equal, self._sample(), self._example(0))):
            yield 0, self._sample()

    def _sample(self, open_axes: int = 0, ones: tuple[int, ...] = ()) -> tuple[torch.Tensor, ...]:
        """Return the sample inputs as tensors, cut to size 1 along the axes in `ones`.

        Only the first `open_axes` axes, the dynamic ones, can be cut.
        """
        tensors = []
        for whole in self._values:
            cut = tuple(slice(1 if axis in ones else None) for axis in self._open_axes_of(whole, open_axes))
            tensors.append(self._tensor(whole[cut]))
        return tuple(tensors)

    def _tensor(self, values: NDArray[Any]) -> torch.Tensor:
        """Return a NumPy array as a tensor on the device, in the type that the export takes."""
        return torch.from_numpy(values.astype(_input_dtype(values), order="C")).to(self._device)

    def _open_axis_counts(self) -> Iterator[int]:
        """Yield how many leading axes (batch, length) the export might leave dynamic, largest first.

        An image's height and width are never dynamic.
        """
        first = self._values[0]
        for open_axes in (2, 1) if first.ndim in (2, 3) and first.shape[1] > 2 else (1,):
            with suppress(Exception), torch.no_grad():
                self._flat(*self._example(open_axes, other=True))
                yield open_axes
        yield 0

    def _open_axes_of(self, values: NDArray[Any], open_axes: int) -> list[int]:
        """Return those of the first `open_axes` axes that this input shares with the first input."""
        first = self._values[0].shape
        return [axis for axis in range(open_axes) if values.shape[: axis + 1] == first[: axis + 1]]

    def _example(self, open_axes: int, *, other: bool = False) -> tuple[torch.Tensor, ...]:
        """Return small inputs to trace with, for an export whose first `open_axes` axes are dynamic.

        With `other`, return a second set, whose sizes along those axes are different.
        """
        tensors = []
        for name, whole in zip(self._names, self._values, strict=True):
            values, axes = whole.copy(), self._open_axes_of(whole, open_axes)
            if 0 in axes:  # A small batch traces quickly, but a batch of one would be taken as fixed.
                values = values[np.arange(3 if other else 2) % len(values)]
            if 1 in axes and other:
                values = values[:, :-1].copy()
            if "mask" in name.lower() and values.ndim == 2 and values.all():
                values[-1, -1] = 0  # Without padding, a model may skip the code that handles it.
            tensors.append(self._tensor(values))
        return tuple(tensors)

    def _signature(self, open_axes: int) -> Signature:
        """Describe the export's inputs, with `open_axes` dynamic leading axes, and its latest outputs."""
        parameters = [
            Parameter(
                name,
                _input_dtype(x),
                [None if i in self._open_axes_of(x, open_axes) else n for i, n in enumerate(x.shape)],
            )
            for name, x in zip(self._names, self._values, strict=True)
        ]
        return Signature(parameters, self._positional, self._flat.structure, self._result_type)

    def _gives_graph(
        self, nodes: list[bytes], inputs: tuple[torch.Tensor, ...], open_axes: int, folder: Path
    ) -> bool:
        """Return whether an ONNX export on these inputs gives exactly the serialised `nodes`.

        Its first `open_axes` axes are dynamic. It is written to a temporary subfolder of `folder`.
        """
        (check := folder / "check").mkdir()
        try:
            return self._trace(inputs, open_axes, check, with_weights=False) == nodes
        finally:
            shutil.rmtree(check)

    def _trace(
        self, example: tuple[torch.Tensor, ...], open_axes: int, folder: Path, *, with_weights: bool = True
    ) -> list[bytes]:
        """Write the module to the folder as ONNX, and return its serialised nodes, for comparing."""
        import onnx

        axes = {
            name: {axis: _AXES[axis] for axis in self._open_axes_of(values, open_axes)}
            for name, values in zip(self._names, self._values, strict=True)
        }
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                self._flat,
                tuple(x.clone() for x in example),  # The module may change its arguments.
                str(folder / MODEL_FILE),
                input_names=self._names,
                dynamic_axes=axes,
                opset_version=_OPSET,
                export_params=with_weights,  # Writing them is a third of the time.
                dynamo=False,  # Several times quicker, and it needs no further package.
            )
        graph = onnx.load(folder / MODEL_FILE, load_external_data=False).graph
        return [node.SerializeToString() for node in graph.node]


def _is_close(found: torch.Tensor, wanted: torch.Tensor) -> bool:
    """Return whether two tensors have the same shape, and differ by at most 1% in relative L2 norm."""
    if found.shape != wanted.shape:
        return False
    found, wanted = (x.cpu().double().nan_to_num(0, 0, 0) for x in (found, wanted))
    return bool((found - wanted).norm() <= _SAME_BRANCH_ERROR * wanted.norm())


def _input_dtype(values: NDArray[Any]) -> str:
    """Return the dtype in which an export takes this array: float32 for any floating-point one."""
    return "float32" if values.dtype.kind == "f" else str(values.dtype)
