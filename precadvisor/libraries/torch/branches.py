"""Keeps track of the decisions that a module's Python code makes while it is traced.

A trace holds only the branch that was taken. So wherever a size or a value of the input leaves the graph, as
in `if x.max() > 2` or `range(x.shape[1])`, the graph gets a check that it is still the same.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from precadvisor.core.errors import Error
from precadvisor.runners.signature import ON_SIZES, ON_VALUES

# What a tensor depends on: nothing, the inputs' sizes, their values, or their values even for its size.
_CONSTANT, _SIZES, _VALUES, _SIZED_BY_VALUES = range(4)
# Operators whose result is sized by values, with the position of the first operand for which that holds.
_SIZING_OPERAND = {
    **dict.fromkeys(("nonzero", "nonzero_numpy", "argwhere", "_unique2", "unique_dim", "arange", "nms"), 0),
    **dict.fromkeys(("index", "masked_select", "slice", "narrow", "topk", "repeat_interleave"), 1),
}
_SIZE_READERS = ("aten::size", "aten::numel")
_TO_TRUTH = ("__bool__", "is_nonzero")
_TO_NUMBERS = ("item", "tolist", "numpy", "__array__", "__int__", "__index__", "__float__", "__complex__")
_TO_LENGTH = ("__len__", "__iter__")
# These give a Python bool. Each has the same test, as a tensor.
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "equal": lambda a, b: (a == b).all() if a.shape == b.shape else torch.tensor(False),
    "allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
    "__contains__": lambda tensor, element: (tensor == element).any(),
}


class Branches(TorchFunctionMode):  # type: ignore[misc]
    """A torch function mode that records a traced module's decisions, as checks in the graph."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        """Start to follow which values in a torch.jit trace depend on these input tensors."""
        super().__init__()
        self._depends = {torch._C._get_value_trace(x).unique(): _VALUES for x in inputs}
        self._checks: dict[str, list[torch.Tensor]] = {ON_VALUES: [], ON_SIZES: []}

    def checks(self) -> dict[str, torch.Tensor]:
        """Return flags, computed in the trace, that are 1 where an input takes the traced `if` branches.

        There is one tensor of them for the conditions on values, and one for those on sizes.
        """
        return {kind: torch.cat(tests) for kind, tests in self._checks.items() if tests}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run a torch call, recording a check if it turns a tensor into a Python truth value or number."""
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in _COMPARISONS:
            return self._decide(_COMPARISONS[name](*args, **kwargs))
        if name in _TO_TRUTH:
            return self._decide(args[0])
        if name in _TO_LENGTH and args[0].ndim:
            self._freeze(args[0].size(0))
        elif name in _TO_NUMBERS:
            self._freeze(args[0])
        elif name == "__get__" and getattr(function.__self__, "__name__", "") == "data":
            return args[0].detach()  # A trace would take `.data` for a constant.
        return function(*args, **kwargs)

    def _decide(self, condition: torch.Tensor) -> bool:
        """Return `bool(condition)`, and add a check to the trace that later inputs give the same answer."""
        taken = bool(condition)
        if (source := self._source(condition)) != _CONSTANT:
            self._add_check(source, condition.bool().to(torch.int32), int(taken))
        return taken

    def _freeze(self, tensor: torch.Tensor) -> None:
        """Add a check to the trace that a tensor which Python reads, as by `.item()`, keeps this value.

        Raise `Error` for a floating-point one that depends on the input's values.
        """
        source = self._source(tensor)
        if source == _CONSTANT:
            return
        if source >= _VALUES and (tensor.is_floating_point() or tensor.is_complex()):
            raise Error("its Python code reads values that depend on the input, which an export would freeze")
        self._add_check(source, tensor, tensor.tolist())

    def _add_check(self, source: int, tensor: torch.Tensor, wanted: Any) -> None:
        """Add a check to the graph that the tensor equals `wanted`."""
        test = tensor == torch.tensor(wanted, dtype=tensor.dtype)
        self._checks[ON_SIZES if source == _SIZES else ON_VALUES].append(test.to(torch.int32).reshape(-1))

    def _source(self, tensor: object) -> int:
        """Return a code for what a traced tensor depends on: constants, input sizes or input values."""
        if not torch.is_tensor(tensor):
            return _CONSTANT
        last = torch._C._get_value_trace(tensor)
        waiting, known = [last], self._depends
        while waiting:
            value = waiting.pop()
            if value.unique() in known:
                continue
            operands = list(value.node().inputs())
            if unknown := [each for each in operands if each.unique() not in known]:
                waiting += [value, *unknown]
                continue
            known[value.unique()] = _result_source(value.node().kind(), [known[x.unique()] for x in operands])
        return known[last.unique()]


def _result_source(operator: str, operands: list[int]) -> int:
    """Return a code for whether an operator's result depends on input sizes or values, from its operands'."""
    source = max(operands, default=_CONSTANT)
    if operator in _SIZE_READERS:
        return source if source == _SIZED_BY_VALUES else min(source, _SIZES)
    first = _SIZING_OPERAND.get(operator.partition("::")[2], len(operands))
    return _SIZED_BY_VALUES if _VALUES in operands[first:] else source
