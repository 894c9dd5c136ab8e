"""The function that is handed over for a torch module, whichever runtime runs it."""

from collections.abc import Callable
from typing import Any

from precadvisor.core.setting import Setting
from precadvisor.libraries.torch.advised import AdvisedModule
from precadvisor.libraries.torch.original import UsersModule, with_tensors
from precadvisor.runners.checked import Checked, Guard


class ModuleFunction:
    """A callable that runs the fast version of a module, and has that version's attributes."""

    def __init__(self, fast: Any, method: str = "forward") -> None:
        """Wrap `fast`, the optimised model. If it is a torch module, its `method` is what gets called.

        NumPy arguments for a torch module are converted to tensors.
        """
        self._fast = self._plain = fast
        if isinstance(fast, AdvisedModule):
            entry = fast if method == "forward" else getattr(fast, method)
            self._plain = lambda *args, **kwargs: with_tensors(entry, *args, **kwargs)
        self._checked: Callable[..., Any] = self._plain

    def check(
        self,
        original: UsersModule,
        setting: Setting,
        tolerance: float,
        wrapper: type[Checked] = Checked,
        **how: Any,
    ) -> None:
        """Turn on run-time checks that the fast model matches the `original` module within `tolerance`.

        `wrapper` is the class that does the checking, and `how` holds further keyword arguments for it.
        """
        original.serve_as_reference(setting)
        original.watch()
        how.setdefault("accurate", original)
        in_torch = isinstance(self._fast, AdvisedModule)
        if in_torch:
            self._fast.copy_inputs()
        # A wide range is not enough: BF16 rounds p to 1 in log(1 - p), and another runtime has other kernels.
        unchanged = in_torch and setting.precision == "fp32" and not setting.overrides
        guard = Guard.UNLESS_BUSY if unchanged else Guard.FULL
        name = f"the model in {setting}"
        self._checked = wrapper(
            self._plain, tolerance=tolerance, name=name, state=original.state, guard=guard, **how
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the fast model, with any checks of its accuracy against the user's original.

        A call with a KV cache is not checked, as running both models would advance the cache twice.
        """
        # An object such as a KV cache is advanced by each call, so it cannot be given to both versions.
        stateful = isinstance(self._fast, AdvisedModule) and any(
            hasattr(value, "get_seq_length") for value in (*args, *kwargs.values())
        )
        return (self._plain if stateful else self._checked)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Look up a public attribute on the fast module."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._fast, name)
