"""torch's TF32 switches. They belong to the whole process, so an app's own setting is always put back.

Snippets and saved folders hold a copy of `using_tf32`.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch


class _Switches(NamedTuple):
    """The values of torch's two generations of TF32 switches."""

    old: "tuple[str, bool] | None"  # None once an app has set the new ones, as reading these then raises.
    new: "list[str]"  # From torch 2.9.


_tf32_lock = threading.RLock()
_tf32_requests: dict[object, bool] = {}  # Those of the calls that are running, oldest first.
_saved_switches: list[_Switches] = []  # The app's own, while any call is running.


def allow_tf32(allowed: bool) -> None:
    """Turn TF32 on or off, with the kind of switch that the process uses, as torch refuses a mixture."""
    if _read_switches().old:
        _write_switches(_Switches(("high" if allowed else "highest", allowed), []))
    else:
        _write_switches(_Switches(None, ["tf32" if allowed else "ieee"] * 3))


@contextmanager
def using_tf32(allowed: bool) -> Iterator[None]:
    """Turn TF32 on or off within a block, and then restore the app's own setting."""
    key = object()
    try:
        _request_tf32(key, allowed)
        yield
    finally:
        _release_tf32(key)


def _request_tf32(key: object, allowed: bool) -> None:
    """Turn TF32 on or off on behalf of one call, identified by `key`, until `_release_tf32(key)`.

    Calls may overlap in threads, so only the first saves the application's own TF32 setting.
    """
    with _tf32_lock:
        if not _tf32_requests:
            _saved_switches.append(_read_switches())
        _tf32_requests[key] = allowed
        allow_tf32(allowed)


def _release_tf32(key: object) -> None:
    """Withdraw the TF32 choice made under `key`, and go back to the latest one that is still active.

    If none is left, restore the application's own TF32 setting.
    """
    with _tf32_lock:
        if _tf32_requests.pop(key, None) is None:
            return
        if _tf32_requests:
            allow_tf32(next(reversed(_tf32_requests.values())))
        else:
            _write_switches(_saved_switches.pop())


def _new_switch_owners() -> list[Any]:
    """Return the objects that have the `fp32_precision` switch of torch 2.9 and later."""
    backends = torch.backends
    if not hasattr(backends.cudnn, "conv"):
        return []
    return [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]


def _read_switches() -> _Switches:
    """Return the state of torch's TF32 switches, in both its old and its new interface."""
    try:
        old = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    except RuntimeError:
        old = None
    return _Switches(old, [owner.fp32_precision for owner in _new_switch_owners()])


def _write_switches(switches: _Switches) -> None:
    """Restore torch's TF32 switches to a state from `_read_switches`."""
    if switches.old:
        torch.set_float32_matmul_precision(switches.old[0])
        torch.backends.cudnn.allow_tf32 = switches.old[1]
    for owner, value in zip(_new_switch_owners(), switches.new):  # noqa: B905
        owner.fp32_precision = value


def multiplying_with_tf32(multiply: Callable[[Any, Any], Any], allowed: bool) -> Callable[[Any, Any], Any]:
    """Wrap a matrix product so that it runs with TF32 on or off.

    Setting the switches takes longer than a small product, so they are left alone if they are already right.
    """

    def call(a: Any, b: Any) -> Any:
        try:
            is_set = not _tf32_requests and torch.get_float32_matmul_precision() == (
                "high" if allowed else "highest"
            )
        except RuntimeError:  # The app uses the new switches.
            is_set = False
        if is_set:
            return multiply(a, b)
        with using_tf32(allowed):
            return multiply(a, b)

    return call


def use_tf32_backward(outputs: Iterable[Any], allowed: bool) -> None:
    """Turn TF32 on or off from when a backward pass reaches one of the outputs until that pass ends."""

    def begin(gradient: Any) -> None:
        key = object()
        end = partial(_release_tf32, key)
        # A pass that raises drops its callbacks without calling them.
        weakref.finalize(end, _release_tf32, key)
        _request_tf32(key, allowed)
        torch.autograd.Variable._execution_engine.queue_callback(end)

    for output in outputs:
        if torch.is_tensor(output) and output.grad_fn:
            output.register_hook(begin)
