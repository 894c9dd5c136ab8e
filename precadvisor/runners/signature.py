"""What a model takes and returns, so that another runtime can stand in for it."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from pprint import pformat
from typing import Any, NamedTuple

from precadvisor.runners.network import Arguments
from precadvisor.runners.saved import RUN_FILE
from precadvisor.runners.templates import render

_FILE = "signature.json"
ON_VALUES, ON_SIZES = "values", "sizes"  # What a verdict tests. They come in this order.


class Parameter(NamedTuple):
    name: str
    dtype: str
    sizes: list[int | None]  # None where any size will do.

    def fits(self, shape: tuple[int, ...]) -> bool:
        same = (size in (None, given) for size, given in zip(self.sizes, shape, strict=False))
        return len(shape) == len(self.sizes) and all(same)


class Signature(NamedTuple):
    parameters: list[Parameter]
    positional: int  # How many of them may be given without their names.
    # An output's place, or a kind of container and its items. A "value" is returned as it is.
    outputs: Any
    result_type: str = "float32"  # Of floating-point tensors, for a caller who gave tensors.
    # The graph's last outputs. Each holds a 0 if the input would take another branch of the module's code.
    verdicts: Sequence[str] = ()

    def covers(self, results: Sequence[Any]) -> bool:
        return all(verdict.all() for verdict in results[len(results) - len(self.verdicts) :])

    def feeds(self, arguments: Arguments) -> dict[str, Any] | None:
        """By name and in the model's types, or None if their sizes do not fit."""
        given = {name or own.name: x for (name, x), own in zip(arguments, self.parameters, strict=True)}
        if not all(own.fits(given[own.name].shape) for own in self.parameters):
            return None
        return {own.name: given[own.name].astype(own.dtype, copy=False) for own in self.parameters}

    def fixed_at(self, shapes: list[tuple[str | None, tuple[int, ...]]]) -> "Signature":
        """Its open sizes take those of the shapes, which are named as arguments are."""
        given = {name or own.name: shape for (name, shape), own in zip(shapes, self.parameters, strict=False)}
        fixed = [
            own._replace(sizes=[size or given[own.name][axis] for axis, size in enumerate(own.sizes)])
            for own in self.parameters
        ]
        return self._replace(parameters=fixed)

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(self), encoding="utf-8")

    @staticmethod
    def read(folder: Path) -> "Signature":
        parameters, *rest = json.loads((folder / _FILE).read_bytes())
        return Signature([Parameter(*each) for each in parameters], *rest)

    def write_runner(self, folder: Path, library: str, tags: Iterable[str] = (), **values: object) -> None:
        """The library's part is its template of that name, which defines `start`."""
        inputs = {name: (dtype, tuple(sizes)) for name, dtype, sizes in self.parameters}
        text = render(
            "saved_model.py",
            when=[library, *tags],
            branch_checks=len(self.verdicts),
            library=library,
            inputs=pformat(inputs, width=100, sort_dicts=False),
            outputs=pformat(self.outputs, width=100, sort_dicts=False),
            positional=self.positional,
            result_type=repr(self.result_type),
            **values,
        )
        (folder / RUN_FILE).write_text(text, encoding="utf-8")
