"""torch's TF32 switches. They belong to the whole process, so an app's own setting is always put back.

A saved folder holds the part of this file that comes before `multiplying_with_tf32`.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch


class _Switches(NamedTuple):
    old: tuple[str, bool] | None  # None once an app has set the new ones, as reading these then raises.
    new: list[str]  # From torch 2.9.


_lock = threading.RLock()
_holders: dict[object, bool] = {}
_apps_own: list[_Switches] = []


def allow_tf32(allowed: bool) -> None:
    """Through the switches that the process already uses, as torch refuses a mixture."""
    if _read().old:
        _write(_Switches(("high" if allowed else "highest", allowed), []))
    else:
        _write(_Switches(None, ["tf32" if allowed else "ieee"] * 3))


@contextmanager
def using_tf32(allowed: bool) -> Iterator[None]:
    holder = object()
    try:
        _hold(holder, allowed)
        yield
    finally:
        _release(holder)


def _hold(holder: object, allowed: bool) -> None:
    """Calls overlap in threads, so only the first saves the app's setting, and only the last restores it."""
    with _lock:
        if not _holders:
            _apps_own.append(_read())
        _holders[holder] = allowed
        allow_tf32(allowed)


def _release(holder: object) -> None:
    with _lock:
        if _holders.pop(holder, None) is None:
            return
        if _holders:
            allow_tf32(next(reversed(_holders.values())))
        else:
            _write(_apps_own.pop())


def _new_owners() -> list[Any]:
    backends = torch.backends
    if not hasattr(backends.cudnn, "conv"):
        return []
    return [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]


def _read() -> _Switches:
    try:
        old = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    except RuntimeError:
        old = None
    return _Switches(old, [owner.fp32_precision for owner in _new_owners()])


def _write(switches: _Switches) -> None:
    if switches.old:
        torch.set_float32_matmul_precision(switches.old[0])
        torch.backends.cudnn.allow_tf32 = switches.old[1]
    for owner, value in zip(_new_owners(), switches.new, strict=False):
        owner.fp32_precision = value


def multiplying_with_tf32(multiply: Callable[[Any, Any], Any], allowed: bool) -> Callable[[Any, Any], Any]:
    """Setting the switches takes longer than a small product, so those that already fit are left alone."""

    def call(a: Any, b: Any) -> Any:
        try:
            fits = not _holders and torch.get_float32_matmul_precision() == ("high" if allowed else "highest")
        except RuntimeError:  # The app uses the new switches.
            fits = False
        if fits:
            return multiply(a, b)
        with using_tf32(allowed):
            return multiply(a, b)

    return call


def use_tf32_backward(outputs: Iterable[Any], allowed: bool) -> None:
    """From when a backward pass reaches one of the outputs until that pass ends."""

    def begin(gradient: Any) -> None:
        holder = object()
        end = partial(_release, holder)
        weakref.finalize(
            end, _release, holder
        )  # A pass that raises drops its callbacks without calling them.
        _hold(holder, allowed)
        torch.autograd.Variable._execution_engine.queue_callback(end)

    for output in outputs:
        if torch.is_tensor(output) and output.grad_fn:
            output.register_hook(begin)
