"""A model's inputs and outputs, so that another runtime can stand in for the original."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from pprint import pformat
from typing import Any, NamedTuple

from precadvisor.runners.saved import RUN_FILE
from precadvisor.runners.templates import render
from precadvisor.workloads.network import Arguments

_FILE = "signature.json"
ON_VALUES, ON_SIZES = "values", "sizes"  # The kinds of branch check, in the order of the graph's outputs.


class Parameter(NamedTuple):
    """One input of a model."""

    name: str
    dtype: str
    sizes: list[int | None]  # None where any size will do.

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Return whether the input accepts an array of this shape."""
        same = (size in (None, given) for size, given in zip(self.sizes, shape, strict=False))
        return len(shape) == len(self.sizes) and all(same)


class Signature(NamedTuple):
    """The inputs of an exported model, and how to arrange its outputs as the original does."""

    parameters: list[Parameter]
    positional: int  # How many of them may be given without their names.
    # An output's index, or [kind of container, its items]. A "value" is returned as it is.
    outputs: Any
    result_type: str = "float32"  # The dtype of floating-point results, for a caller who gave tensors.
    # The graph's last outputs. Each holds a 0 if the input would take another branch of the module's code.
    branch_checks: Sequence[str] = ()

    def covers(self, results: Sequence[Any]) -> bool:
        """Return whether an input followed the same `if` branches as those traced in the ONNX export.

        `results` are the graph's outputs for that input. The last of them flag any other branch with a 0.
        """
        return all(check.all() for check in results[len(results) - len(self.branch_checks) :])

    def feeds(self, arguments: Arguments) -> dict[str, Any] | None:
        """Return a call's arguments by input name and in the model's types, or None if a size is wrong."""
        taken = {None, *(own.name for own in self.parameters)}  # An encoder takes only some of `generate`'s.
        arguments = [(name, x) for name, x in arguments if name in taken]
        given = {name or own.name: x for (name, x), own in zip(arguments, self.parameters, strict=True)}
        if not all(own.fits(given[own.name].shape) for own in self.parameters):
            return None
        return {own.name: given[own.name].astype(own.dtype, copy=False) for own in self.parameters}

    def fixed_at(self, shapes: list[tuple[str | None, tuple[int, ...]]]) -> "Signature":
        """Return a copy with the inputs' dynamic dimensions fixed, from (name or None, shape) pairs."""
        given = {name or own.name: shape for (name, shape), own in zip(shapes, self.parameters, strict=False)}
        fixed = [
            own._replace(sizes=[size or given[own.name][axis] for axis, size in enumerate(own.sizes)])
            for own in self.parameters
        ]
        return self._replace(parameters=fixed)

    def write(self, folder: Path) -> None:
        """Save the signature as a JSON file in the folder."""
        (folder / _FILE).write_text(json.dumps(self), encoding="utf-8")

    @staticmethod
    def read(folder: Path) -> "Signature":
        """Load the signature that `write` saved in the folder."""
        parameters, *rest = json.loads((folder / _FILE).read_bytes())
        return Signature([Parameter(*each) for each in parameters], *rest)

    def write_runner(self, folder: Path, library: str, tags: Iterable[str] = (), **values: object) -> None:
        """Write the folder's run.py. The template `saved_<library>.py` gives its `start` function."""
        inputs = {name: (dtype, tuple(sizes)) for name, dtype, sizes in self.parameters}
        text = render(
            "saved_model.py",
            when=[library, *tags],
            branch_checks=len(self.branch_checks),
            library=library,
            inputs=pformat(inputs, width=100, sort_dicts=False),
            outputs=pformat(self.outputs, width=100, sort_dicts=False),
            positional=self.positional,
            result_type=repr(self.result_type),
            **values,
        )
        (folder / RUN_FILE).write_text(text, encoding="utf-8")
