"""A training step's fused optimiser, compilation and FP8 layers. Snippets hold a copy of this code."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from precadvisor.workloads.models.objective import can_fuse

# Other kinds of batch are compiled once there have been so many, and they make up this share of all.
_LEAST_OTHERS, _OTHERS_SHARE = 50, 0.2
_FP8_MULTIPLE = 16


def adopt_optimizer(optimizer: Any, module: torch.nn.Module, fused: bool) -> Any:
    """Move the optimiser's state to match its weights, switch it to fused if `fused` and able, and return it.

    A hook does the same again after each `load_state_dict`.
    """

    def adjust(optimizer: Any) -> None:
        fuses = fused and can_fuse(optimizer, module)
        for group in optimizer.param_groups if fuses else ():
            group.update(fused=True, foreach=None)
        if fused:  # With this, a GradScaler need not wait for the GPU.
            optimizer._step_supports_amp_scaling = fuses
        # Its state may be from before the weights moved, or changed their layout.
        for weight, state in optimizer.state.items():
            for name, value in state.items():
                if name == "step":
                    state[name] = value.to(weight.device, torch.float32) if fuses else value
                elif torch.is_tensor(value) and value.is_floating_point() and not value.is_sparse:
                    same = value.shape == weight.shape
                    state[name] = torch.empty_like(weight).copy_(value) if same else value.to(weight.device)

    adjust(optimizer)
    optimizer.register_load_state_dict_post_hook(adjust)
    return optimizer


class StepCompiler:
    """Compiles the forward pass for the first kind of batch, and for any size once others are common."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._fixed = torch.compile(forward, dynamic=False)
        self._any_size = torch.compile(forward, dynamic=True)
        self._first: object = None
        self._steps = self._others = 0
        self._sizes_vary = self._is_first_kind = False

    def __call__(self, kind: object) -> Any:
        """Return the compiled forward pass for a batch whose shapes and dtypes have the key `kind`.

        Return None for a rare shape, such as that of an epoch's last batch, which should run eagerly.
        """
        self._first, self._steps = self._first or kind, self._steps + 1
        self._is_first_kind = kind is not None and kind == self._first
        if kind is None or self._is_first_kind:
            return kind and self._fixed
        self._others += 1
        self._sizes_vary |= self._others > max(_LEAST_OTHERS, _OTHERS_SHARE * self._steps)
        return self._any_size if self._sizes_vary else None

    @contextmanager
    def autotuning(self) -> Iterator[None]:
        """Turn on `cudnn.benchmark` in the block, if the current batch has the same shapes as the first.

        Other shapes go without, as autotuning takes seconds for each. So does a deterministic run.
        """
        cudnn = torch.backends.cudnn
        must_repeat = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
        before = cudnn.benchmark
        cudnn.benchmark = before or (self._is_first_kind and not must_repeat)
        try:
            yield
        finally:
            cudnn.benchmark = before


def fp8_layers(
    module: torch.nn.Module, convert: Callable[[torch.nn.Module], torch.nn.Module]
) -> Callable[[], AbstractContextManager[None]]:
    """Return a context in which the module's linear layers are FP8 ones with the same parameters.

    Outside it the module is the user's own, for evaluation and for checkpoints.
    """
    swaps = [
        (parent._modules, name, layer, convert(layer))
        for parent in module.modules()
        for name, layer in parent._modules.items()
        if type(layer) is torch.nn.Linear and not (layer._forward_hooks or layer._forward_pre_hooks)
        if layer.in_features % _FP8_MULTIPLE == layer.out_features % _FP8_MULTIPLE == 0
    ]
    if not swaps:
        raise ValueError(f"FP8 needs torch.nn.Linear layers whose sizes are multiples of {_FP8_MULTIPLE}")

    @contextmanager
    def swapped() -> Iterator[None]:
        current = [
            (table, name, plain, narrow) for table, name, plain, narrow in swaps if table[name] is plain
        ]
        try:
            for table, name, plain, narrow in current:
                narrow.weight, narrow.bias, table[name] = plain.weight, plain.bias, narrow
            yield
        finally:
            for table, name, plain, _ in current:
                table[name] = plain

    return swapped
