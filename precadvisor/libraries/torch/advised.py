"""The module that `Advice.apply` returns. Trials time this same class."""

import inspect
import threading
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from precadvisor.core.precisions import PRECISIONS
from precadvisor.core.setting import Setting
from precadvisor.libraries.torch.masks import mask_dropper
from precadvisor.libraries.torch.mixed import ROOT, mix
from precadvisor.libraries.torch.tf32 import use_tf32_backward, using_tf32
from precadvisor.libraries.torch.variants import (
    QUANTISERS,
    Way,
    is_compiled,
    quantiser_keywords,
    uses_torchao,
)
from precadvisor.workloads.models.torch_copies import convert_in_place, copy_module

_HEED_TF32 = ("fp32", "tf32")
_MOST_GRAPHS = 4  # Each keeps its own activations, so further shapes run eagerly.
_WARM_UP_CALLS = 2
_REPLAYING = threading.Lock()  # A graph has one set of buffers.


class _Graph(NamedTuple):
    graph: Any
    inputs: list[Any]
    outputs: Any


def _around_quantised(module: Any, device: str | None) -> Any:
    """The type of what torchao leaves alone."""
    home = device or next((weight.device for weight in module.parameters()), "cpu")
    if torch.device(home).type == "cpu":
        return torch.float32
    native = torch.device(home).type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float16


class AdvisedModule(torch.nn.Module):  # type: ignore[misc]
    """A module in a chosen setting. It takes and returns the types that the original does.

    For inference it holds a converted copy. For training it holds the module itself, converted in place, so
    that an optimiser that was made earlier goes on training it.
    """

    copies_inputs = False  # Set where the caller's tensors must survive a module that changes them in place.

    def __init__(self, module: Any, setting: Setting, device: str | None, training: bool) -> None:
        super().__init__()
        precision, parts = setting.precision, setting.options
        floats = (t.dtype for t in (*module.parameters(), *module.buffers()) if t.is_floating_point())
        self._outer_type = next(floats, torch.float32)
        self._precision, self._for_training = precision, training
        quantised = uses_torchao(setting)
        chosen_type = (
            _around_quantised(module, device)
            if quantised
            else getattr(torch, PRECISIONS[precision].type_name)
        )
        self._autocast_type = chosen_type if Way.AUTOCAST in parts else None
        self._inner_type = torch.float32 if Way.AUTOCAST in parts else chosen_type
        self._channels_last, self._graphed = Way.CHANNELS_LAST in parts, Way.CUDA_GRAPH in parts
        self._graphs: dict[Any, _Graph] = {}
        if training:
            self.module = convert_in_place(module, lambda tensor: self._converted(tensor, device))
        else:
            self.module = copy_module(module, lambda tensor: self._converted(tensor, device, copy=True))
        if setting.overrides:
            wide = {name: getattr(torch, PRECISIONS[other].type_name) for name, other in setting.overrides}
            mix(self.module, module, self._inner_type, wide)
            self._inner_type = wide.get(ROOT, self._inner_type)
        if quantised:
            from torchao import quantization

            config = getattr(quantization, QUANTISERS[precision, Way.TORCHAO not in parts])
            quantization.quantize_(self.module, config(**quantiser_keywords(precision)))
        self.compiles = is_compiled(setting)
        if Way.COMPILED in parts and getattr(self.module, "generation_config", None):
            self.module.generation_config.cache_implementation = "static"  # `generate` then compiles.
        self._dropping_masks = mask_dropper(module)
        self._compiled: list[Any] = []  # In a list, so that it is no submodule.
        self._anchor = [next(iter((*self.module.parameters(), *self.module.buffers())), None)]
        if not training:
            self.eval()

    def __getattr__(self, name: str) -> Any:
        """Such as `config` and `generate`."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":
                raise
            found = getattr(self.module, name)
            return wraps(found)(partial(self._call_method, found)) if inspect.ismethod(found) else found

    def _call_method(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        """A method such as `generate` calls the inner module itself, so the setting is put around it."""
        leaves, structure = tree_flatten((args, kwargs))
        home, device = self._places(leaves)
        with torch.set_grad_enabled(self._for_training and torch.is_grad_enabled()):
            outputs = self._run(leaves, structure, device, method)
        return self._restored(outputs, home, copy=False) if any(map(torch.is_tensor, leaves)) else outputs

    def _places(self, leaves: list[Any]) -> tuple[Any, Any]:
        """The device that the caller's tensors are on, and the one that the work is done on."""
        home = next((leaf.device for leaf in leaves if torch.is_tensor(leaf)), torch.device("cpu"))
        return home, home if self._anchor[0] is None else self._anchor[0].device

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_graphs": {}, "_compiled": []}

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._graphs.clear()  # Moving the weights leaves a graph reading freed memory.
        return super()._apply(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree_flatten((args, kwargs))
        home, device = self._places(leaves)
        with torch.set_grad_enabled(self._for_training and torch.is_grad_enabled()):
            graphed = self._graphed and device.type == "cuda"
            graph = self._graph(leaves, structure, tuple(kwargs), device) if graphed else None
            if graph is None:
                return self._restored(self._run(leaves, structure, device), home, copy=False)
            with _REPLAYING, torch.cuda.device(device):
                for buffer, leaf in zip(graph.inputs, leaves, strict=True):
                    if torch.is_tensor(leaf):
                        buffer.copy_(leaf)
                graph.graph.replay()
                return self._restored(graph.outputs, home, copy=True)

    def _converted(self, tensor: Any, device: Any, *, copy: bool = False) -> Any:
        last = self._channels_last and tensor.ndim == 4
        return tensor.to(
            device=device,
            dtype=self._inner_type if tensor.is_floating_point() else None,
            memory_format=torch.channels_last if last else torch.preserve_format,
            copy=copy,
        )

    def _restored(self, outputs: Any, device: Any, *, copy: bool) -> Any:
        def restore(tensor: Any) -> Any:
            dtype = self._outer_type if tensor.is_floating_point() else None
            tensor = tensor.to(device=device, dtype=dtype, copy=copy)
            return tensor.contiguous() if self._channels_last else tensor

        return tree_map_only(torch.Tensor, restore, outputs)

    def _run(self, leaves: list[Any], structure: Any, device: Any, method: Any = None) -> Any:
        copy = self.copies_inputs
        converted = [self._converted(x, device, copy=copy) if torch.is_tensor(x) else x for x in leaves]
        args, kwargs = tree_unflatten(converted, structure)
        traced = method is None and (self.compiles or self._graphed or torch.compiler.is_compiling())
        with self._arithmetic(device), self._dropping_masks() if traced else nullcontext():
            outputs = (method or self._pass())(*args, **kwargs)
        if self._for_training and self._precision in _HEED_TF32:
            use_tf32_backward(tree_leaves(outputs), self._precision == "tf32")
        return outputs

    def _pass(self) -> Any:
        if self.compiles and not self._compiled:
            self._compiled.append(torch.compile(self.module))
        return self._compiled[0] if self.compiles else self.module

    def _arithmetic(self, device: Any) -> Any:
        if self._autocast_type is None:
            return using_tf32(self._precision == "tf32") if self._precision in _HEED_TF32 else nullcontext()
        # A graph must not point into autocast's cache, which is freed on leaving.
        return torch.autocast(device.type, self._autocast_type, cache_enabled=not self._graphed)

    def _graph(self, leaves: list[Any], structure: Any, names: tuple[str, ...], device: Any) -> _Graph | None:
        shapes = [(leaf.shape, leaf.dtype) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        if self.training or not all(isinstance(shape, tuple | int | float | str | None) for shape in shapes):
            return None
        key = (structure.num_nodes, *names, *shapes)
        if key not in self._graphs and len(self._graphs) < _MOST_GRAPHS:
            # Buffers made in inference mode could not be filled outside it.
            with _REPLAYING, torch.inference_mode(False), torch.no_grad(), torch.cuda.device(device):
                self._graphs[key] = self._capture(leaves, structure, device)
        return self._graphs.get(key)

    def _capture(self, leaves: list[Any], structure: Any, device: Any) -> _Graph:
        inputs = [
            self._converted(leaf, device, copy=True) if torch.is_tensor(leaf) else leaf for leaf in leaves
        ]
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_CALLS):
                outputs = self._run(inputs, structure, device)
            if not all(
                isinstance(leaf, torch.Tensor | int | float | str | None) for leaf in tree_leaves(outputs)
            ):
                raise RuntimeError("a CUDA graph cannot return objects such as a KV cache")
            stream.synchronize()
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                outputs = self._run(inputs, structure, device)
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        return _Graph(graph, inputs, outputs)
