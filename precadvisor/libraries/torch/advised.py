"""The module that `Advice.apply` returns. Trials time this same class."""

import copy
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial, wraps
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves

from precadvisor.core.precisions import PRECISIONS
from precadvisor.core.setting import Setting
from precadvisor.libraries.torch.forward import Casts, ForwardPass, convert_copy, float_type
from precadvisor.libraries.torch.masks import mask_dropper
from precadvisor.libraries.torch.mixed import mix
from precadvisor.libraries.torch.mixed_autocast import WideModules
from precadvisor.libraries.torch.tf32 import use_tf32_backward
from precadvisor.libraries.torch.variants import QUANTISERS, TorchOption, quantiser_keywords, uses_torchao
from precadvisor.runners.templates import Snippet
from precadvisor.workloads.models.torch_copies import convert_in_place


def _dtype(precision: str) -> torch.dtype:
    """Return the torch dtype of a precision."""
    return getattr(torch, PRECISIONS[precision].type_name)


def _dtype_beside_quantised(module: torch.nn.Module, device: str | None) -> torch.dtype:
    """Return the dtype for the layers that torchao does not quantise."""
    kind = torch.device(device or next((weight.device for weight in module.parameters()), "cpu")).type
    if kind == "cpu":
        return torch.float32
    native = kind != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float16


@cache
def _forward_pass_maker(tags: tuple[str, ...], dtype: str) -> Callable[[torch.nn.Module, Casts], ForwardPass]:
    """Return a function that wraps a module in the autocast, compiling or CUDA graphs that `tags` name.

    It is made from the same template as the snippet and the saved run.py.
    """
    names = Snippet("torch_forward.py", (*tags, "sets_tf32"), {"dtype": dtype}).execute()
    maker: Callable[[torch.nn.Module, Casts], ForwardPass] = names["make_forward_pass"]
    return maker


class AdvisedModule(torch.nn.Module):  # type: ignore[misc]
    """A module in a chosen setting. It takes and returns the types that the original does.

    For inference it holds a converted copy. For training it holds the module itself, converted in place, so
    that an optimiser that was made earlier goes on training it.
    """

    def __init__(self, module: torch.nn.Module, setting: Setting, device: str | None, training: bool) -> None:
        """Cast, quantise and compile the module as the setting says: a copy, or in place for training."""
        super().__init__()
        precision, options, quantised = setting.precision, setting.options, uses_torchao(setting)
        self._setting, self._for_training, self._copies_inputs = setting, training, False
        self._dtype = _dtype_beside_quantised(module, device) if quantised else _dtype(precision)
        weight_type = torch.float32 if TorchOption.AUTOCAST in options else self._dtype
        self._casts = Casts(weight_type, float_type(module), TorchOption.CHANNELS_LAST in options)
        if training:
            self.module = convert_in_place(module, partial(self._casts.convert, device=device, copy=False))
        else:
            self.module = convert_copy(module, self._casts, device)
        wide = {name: _dtype(other) for name, other in setting.overrides}
        self._wide = WideModules(self.module, self._dtype, wide) if wide and training else None
        if wide and not training:
            self._casts = self._casts._replace(dtype=mix(self.module, module, weight_type, wide))
        if quantised:
            from torchao import quantization

            config = getattr(quantization, QUANTISERS[precision, TorchOption.TORCHAO not in options])
            quantization.quantize_(self.module, config(**quantiser_keywords(precision)))
        if TorchOption.COMPILED in options and getattr(self.module, "generation_config", None):
            self.module.generation_config.cache_implementation = "static"  # `generate` then compiles.
        self._dropping_masks = mask_dropper(module)
        self._make_forward_passes()
        if not training:
            self.eval()

    def _make_forward_passes(self) -> None:
        """Build two wrappers that call the module in its setting: one as specified, one without CUDA graphs.

        Any CUDA graphs that were captured before are dropped.
        """
        tags = self._setting.precision, *map(str, self._setting.options)
        make = _forward_pass_maker(tags, str(self._dtype).removeprefix("torch."))
        self._forward = make(self.module, self._casts)
        self._forward.keeps_gradients = self._for_training
        self._forward.copies_inputs = self._copies_inputs
        if self._wide:
            self._forward.context = partial(self._wide.hooked_within, self._forward.context)
        self._without_graphs = copy.copy(self._forward)
        self._without_graphs.graphs = None

    def copy_inputs(self) -> None:
        """Give the module copies of its inputs from now on, in case it changes them in place."""
        self._copies_inputs = True
        self._make_forward_passes()

    def run_eagerly(self) -> None:
        """Stop using torch.compile and CUDA graphs. The dtypes and the weights stay as they are."""
        self._without_graphs.function = self.module
        self._forward = self._without_graphs

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the converted module, without CUDA graphs if it is in training mode."""
        forward = self._without_graphs if self.training else self._forward
        # The caller may be compiling or exporting this module.
        with self._dropping_masks() if torch.compiler.is_compiling() else nullcontext():
            return self._with_backward_hooks(forward(*args, **kwargs))

    def _with_backward_hooks(self, outputs: Any) -> Any:
        """Return the outputs, with hooks that make their backward pass use the setting's precisions too."""
        if self._wide:
            self._wide.hook_backward(tree_leaves(outputs))
        if self._for_training and self._setting.precision in ("fp32", "tf32"):
            use_tf32_backward(tree_leaves(outputs), self._setting.precision == "tf32")
        return outputs

    def __getattr__(self, name: str) -> Any:
        """Return an attribute of the inner module, such as `config` or `generate`."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":
                raise
            found = getattr(self.module, name)
            return wraps(found)(partial(self._call_method, found)) if inspect.ismethod(found) else found

    def _call_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the inner module, such as `generate`, with the setting's casts and context."""
        forward = copy.copy(self._without_graphs)
        forward.function, forward.tracing_context = method, nullcontext
        leaves, structure = tree_flatten((args, kwargs))
        if any(map(torch.is_tensor, leaves)):
            return self._with_backward_hooks(forward(*args, **kwargs))
        # Without a tensor to go by, the outputs stay on their device and in their type.
        with torch.set_grad_enabled(self._for_training and torch.is_grad_enabled()):
            return self._with_backward_hooks(forward.run(leaves, structure, forward.devices(leaves)[1]))

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, without the forward passes, which are rebuilt on loading."""
        return {**self.__dict__, "_forward": None, "_without_graphs": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the pickled state, and rebuild the forward passes."""
        super().__setstate__(state)
        self._make_forward_passes()

    def _apply(self, *args: Any, **kwargs: Any) -> "AdvisedModule":
        """Move or cast the weights, as `to` does, and drop any CUDA graphs, which would read freed memory."""
        super()._apply(*args, **kwargs)
        self._make_forward_passes()
        return self
