"""One step of decoding, which can be called again and again at the same depth."""

from collections.abc import Callable
from itertools import count

import torch

_WARM_UP_CALLS = 3  # A compiled step records its CUDA graph only after a warm-up.


def eager_step(module: torch.nn.Module, context: torch.Tensor) -> Callable[[], None]:
    """Fill a KV cache from the prompt `context`, and return a function that decodes one token.

    Each call removes its token from the cache again, so that every call does the same work.
    """
    cache, token = module(context, use_cache=True).past_key_values, context[:, -1:]

    def step() -> None:
        module(token, past_key_values=cache, use_cache=True)
        cache.crop(-1)

    return step


def compiled_step(model: torch.nn.Module, context: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Fill a static KV cache with the context, and return a compiled call that decodes one token.

    This is how `generate` works with a static cache: the prompt runs eagerly, and the step is compiled.
    """
    import transformers

    context = context.to(model.device)
    size = context.shape[1] + 1
    cache, places = transformers.StaticCache(config=model.config, max_cache_len=size), count(size - 1)
    with torch.no_grad():
        model(context, past_key_values=cache, use_cache=True, logits_to_keep=1)
    call, token = model.get_compiled_call(None), context[:, -1:].clone()

    def step() -> torch.Tensor:
        if next(places) % size == 0:  # A step reads the whole of a static cache, however full it is.
            cache.reset()
        with torch.no_grad():
            return call(token, past_key_values=cache, use_cache=True).logits

    for _ in range(_WARM_UP_CALLS):
        step()
    return step
