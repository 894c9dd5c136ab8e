"""CUDA graphs on a CPU. As a real one does, it replays operators on fixed tensors, and runs no Python."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _tensors(value):
    return [x for x in tree_leaves(value) if torch.is_tensor(x)]


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.before = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing CUDA operation")
        self.before += [(x, x.clone()) for x in _tensors(args)]
        result = function(*args, **kwargs or {})
        self.calls.append((function, args, kwargs or {}, result))
        return result

    def pool(self):
        return None

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, result in self.calls:
            for kept, new in zip(_tensors(result), _tensors(function(*args, **kwargs)), strict=True):
                if kept.data_ptr() != new.data_ptr():
                    kept.data.copy_(new)


@contextmanager
def _capture(graph, pool, stream, capture_error_mode):
    generator = torch.get_rng_state()
    try:
        with graph:
            yield
    finally:  # A capture runs no kernel.
        torch.set_rng_state(generator)
        for tensor, values in reversed(graph.before):
            if not torch.equal(tensor, values):
                tensor.data.copy_(values)


def install(monkeypatch):
    stream = SimpleNamespace(wait_stream=lambda other: None, device="cpu")
    fakes = dict.fromkeys(("Stream", "current_stream"), lambda device: stream)
    fakes |= dict.fromkeys(
        ("synchronize", "get_sync_debug_mode", "set_sync_debug_mode", "graph_pool_handle"), lambda *_: None
    )
    fakes |= {"CUDAGraph": Graph, "graph": _capture, "stream": nullcontext, "device": nullcontext}
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    # torch's host generator stands in for the GPU's, and there is no old graph to collect.
    monkeypatch.setattr("precadvisor.libraries.torch.step_graphs.gc", SimpleNamespace(collect=lambda: None))
    host = SimpleNamespace(**vars(torch) | {"get_rng_state": lambda: torch.zeros(1)})
    monkeypatch.setattr("precadvisor.libraries.torch.python_state.torch", host)
