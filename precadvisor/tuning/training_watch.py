"""Follows each operation of a training step through both passes, with the line of code that called it."""

import inspect
import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from precadvisor.core.units import describe_exception
from precadvisor.tuning.diagnosis import Observed
from precadvisor.tuning.step_handover import LOSS
from precadvisor.tuning.torch_emulation import HALF_TYPES
from precadvisor.tuning.torch_watch import UNFILLED, Operations, floats_in

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCHS = os.path.dirname(torch.__file__) + os.sep


class Site(NamedTuple):
    """One run of an operation. It is the same in every precision."""

    module: str
    operation: str
    file: str | None
    line: int | None
    repeat: int = 0
    operand: int | None = None  # In the backward pass: whose gradient it computes.

    @property
    def phase(self) -> str:
        """The phase of the training step in which the operation runs: "forward", "loss" or "backward"."""
        if self.operand is not None:
            return "backward"
        return "loss" if self.module == LOSS else "forward"

    def observed(self, position: int = 0) -> Observed:
        """Return this operation's phase, name and source line, with its `position` in running order."""
        return Observed(self.phase, self.operation, self.file, self.line, position)


# It is given the site, a summary of each operand, the result, and whether the operation ran in 16 bits.
Recorder = Callable[[Site, Sequence[Any], torch.Tensor, bool], None]


def _calling_line() -> tuple[str | None, int | None]:
    """Return the innermost line of the model or the loss that is not torch's own, if there is one."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename.startswith((__file__, _TORCHS)):
        frame = frame.f_back
    if frame is None or frame.f_code.co_filename.startswith(_OURS):
        return None, None
    return _file_of(frame.f_code, frame.f_globals), frame.f_lineno


def _file_of(code: Any, its_globals: dict[str, Any]) -> str | None:
    """Return the source file of a code object. Pickling by value keeps it only in the function's globals."""
    file: str | None = its_globals.get("__file__") if code.co_filename.startswith("<") else code.co_filename
    return file


def _base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def _dense(value: Any) -> list[torch.Tensor]:
    """Return the floating-point tensors in a value that are not sparse."""
    return [x for x in floats_in(value) if x.layout == torch.strided]


class TrainingOperations(Operations):
    """A mode that records each operation, and later each gradient that its backward pass computes."""

    def __init__(self, summarise: Callable[[torch.Tensor], Any], record: Recorder) -> None:
        """Set up a torch function mode that calls `record` for each operation and each gradient.

        `summarise` reduces an operand to the statistics that `record` gets, before it can be overwritten.
        """
        super().__init__(self._at_a_modules_edge)
        self._summarise, self._record = summarise, record
        self._repeats, self._nodes = Counter[Site](), set[Any]()
        self.called: dict[str, Any] = {}  # A summary of each module's output, in the order that they finish.
        self.failure: tuple[Site, str] | None = None

    def _at_a_modules_edge(self, name: str, place: str, tensor: torch.Tensor) -> None:
        """Handle a tensor that enters (`place` is "in") or leaves ("out") the submodule `name`.

        Save a summary of an output, and hook any custom `autograd.Function` that produced the tensor.
        """
        if place == "out":
            self.called[name] = self._summarise(tensor)
        self._follow_custom(tensor, name if place == "out" else self.inside[-2])

    def tell(self, name: str, place: str, value: Any) -> None:
        """Pass a submodule's inputs (`place` is "in") or output ("out") to the listener callback.

        On output, the submodule is also added to `called`.
        """
        if place == "out":
            self.called.setdefault(name)
        super().tell(name, place, value)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run a torch function, and record it if it computes new values."""
        full, kwargs = getattr(function, "__name__", ""), kwargs or {}
        name, operands = full.strip("_"), _dense((args, kwargs))
        if self._listening or len(self.inside) < 2 or not operands or name in (*UNFILLED, "get"):
            return function(*args, **kwargs)
        site = Site(self.inside[-1], name, *_calling_line())
        for operand in operands:
            self._follow_custom(operand, site.module)
        overwrites = kwargs.get("inplace") or full == f"{name}_" or full.startswith("__i")
        given = list(map(self._summarise, operands)) if overwrites else None
        edges = [get_gradient_edge(x)[:2] if _has_gradient(x) else None for x in operands]
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            self.failure = site, describe_exception(error)
            raise
        for first in _dense(result)[:1]:
            if overwrites or not any(_base_of(first) is _base_of(x) for x in operands):
                site, narrow = self._numbered(site), first.dtype in HALF_TYPES
                self._record(site, given or list(map(self._summarise, operands)), first, narrow)
                self._follow(site, first, edges, narrow)
        return result

    def _numbered(self, site: Site) -> Site:
        """Return `site`, an operation at a source line, with `repeat` set to its number of earlier runs."""
        self._repeats[site] += 1
        return site._replace(repeat=self._repeats[site] - 1)

    def _follow(self, site: Site, result: torch.Tensor, edges: list[Any], narrow: bool) -> None:
        """Add backward hooks that record the gradients of the operation at `site`, which produced `result`.

        `edges` are its operands' autograd gradient edges, and `narrow` says whether it ran in 16 bits.
        """
        if result.grad_fn is None or result.grad_fn in self._nodes:
            return
        incoming: list[Any] = []
        result.grad_fn.register_prehook(partial(self._note_incoming, incoming))
        nodes, ends = [result.grad_fn], {edge[0] for edge in edges if edge}
        while nodes:
            self._nodes.add(node := nodes.pop())
            slots = {
                slot: edges.index(edge) for slot, edge in enumerate(node.next_functions) if edge in edges
            }
            if slots:
                node.register_hook(partial(self._note_gradients, site, slots, incoming, narrow))
            further = {each for each, _ in node.next_functions if each and each.next_functions}
            nodes += further - ends - self._nodes - set(nodes)

    def _follow_custom(self, tensor: torch.Tensor, module: str) -> None:
        """Add backward hooks to the custom `autograd.Function` that produced the tensor, if one did.

        A torch function mode does not see such calls. The gradients are attributed to the submodule `module`.
        """
        node = tensor.grad_fn
        if isinstance(node, BackwardCFunction) and node not in self._nodes:
            kind = node._forward_cls
            backward = inspect.unwrap(kind.backward)
            code = getattr(backward, "__code__", None)
            place = (_file_of(code, backward.__globals__), code.co_firstlineno) if code else (None, None)
            site = Site(module, kind.__name__, *place)
            edges = [edge if edge[0] else None for edge in node.next_functions]
            self._follow(self._numbered(site), tensor, edges, tensor.dtype in HALF_TYPES)

    def _note_incoming(self, incoming: list[Any], gradients: Any) -> None:
        """Store in `incoming` a summary of an operation's output gradient. This is a backward pre-hook."""
        incoming[:] = map(self._summarise, _dense(gradients)[:1])

    def _note_gradients(
        self, site: Site, slots: dict[int, int], incoming: list[Any], narrow: bool, gradients: Any, _: Any
    ) -> None:
        """Record the gradients that an autograd node computed for the operands of the operation at `site`.

        `slots` maps positions in `gradients` to operand positions. `incoming` summarises the output's
        gradient, and `narrow` says whether the operation ran in 16 bits.
        """
        for slot, operand in slots.items():
            for gradient in _dense(gradients[slot]):
                is_narrow = narrow or gradient.dtype in HALF_TYPES
                self._record(site._replace(operand=operand), incoming, gradient, is_narrow)


def _has_gradient(tensor: torch.Tensor) -> bool:
    """Return whether an operation on the tensor, run now, will have a backward pass."""
    return bool(tensor.requires_grad and torch.is_grad_enabled())
