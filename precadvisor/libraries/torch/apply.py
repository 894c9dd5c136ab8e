"""Turns a torch module into one that runs in a chosen setting. torch is imported only to do so."""

import sys
from typing import Any

from precadvisor.core.errors import BadInput
from precadvisor.core.setting import Setting
from precadvisor.core.units import describe_exception


def convert(module: Any, setting: Setting, device: str | None, training: bool) -> Any:
    """Wrap a torch module so that it runs in the setting's precision and options, for `Advice.apply`.

    It is converted in place if `training`, and copied otherwise. A device that this machine lacks is ignored.
    """
    torch = sys.modules.get("torch")
    if not (torch and isinstance(module, torch.nn.Module)):
        hint = (
            "; to apply it to a pipeline, ask about that pipeline on this machine"
            if hasattr(module, "task")
            else ""
        )
        raise BadInput(f"apply takes a torch.nn.Module, not a {type(module).__name__}{hint}")
    from precadvisor.libraries.torch.advised import AdvisedModule

    family, _, number = (device or "cpu").partition(":")
    if not hasattr(torch, family) or int(number or 0) >= getattr(torch, family).device_count():
        device = None  # The advice came from another machine.
    try:
        return AdvisedModule(module, setting, device, training)
    except TypeError as error:
        raise BadInput(f"the module cannot be copied: {describe_exception(error)}") from None
