"""The modules that are raced for a held model: its network, called as its holder calls it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils import parametrize

from precadvisor.workloads.models.torch_copies import copy_module

MOST_NEW_TOKENS = 32  # Enough to outweigh the prompt, and few enough to try every setting in time.
_USUAL = {"return_dict": True, "use_cache": False, "output_attentions": False, "output_hidden_states": False}


def unusual_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a call's keyword arguments that are neither None nor at their usual value."""
    return {
        name: value for name, value in options.items() if value is not None and value is not _USUAL.get(name)
    }


def sharing_tensors(module: torch.nn.Module) -> Any:
    """Return a copy of a module that takes no new memory. Moving or casting it leaves the original alone."""
    return copy_module(module, lambda tensor: tensor)


def picklable_copy(network: torch.nn.Module) -> Any:
    """Copy a torch module so that it can be pickled, sharing its tensors with the original.

    Parametrizations such as `weight_norm`, which torch refuses to pickle, become plain weights. torch's own
    way to remove them would also change the original's class.
    """
    network = sharing_tensors(network)
    for part in list(filter(parametrize.is_parametrized, network.modules())):
        weights = {name: getattr(part, name).detach() for name in part.parametrizations}
        part.__class__ = parametrize.type_before_parametrizations(part)
        del part.parametrizations
        part._load_state_dict_pre_hooks.clear()
        for name, weight in weights.items():
            part.register_parameter(name, torch.nn.Parameter(weight))
    return network


class NetworkCall(torch.nn.Module):  # type: ignore[misc]
    """Calls a network with its tensors by name, and with fixed options.

    With a SentenceTransformer's `head`, it returns the embeddings and then the network's own outputs.
    """

    def __init__(self, network: Any, options: Mapping[str, Any], head: Sequence[Any] = ()) -> None:
        """Wrap a transformers model with fixed keyword `options`, and any pooling layers to run after it."""
        super().__init__()
        self.network, self.options, self.head = network, dict(options), torch.nn.ModuleList(head)

    def around(self, network: Any) -> "NetworkCall":
        """Return a module with the same options and pooling layers that calls `network` instead."""
        head = [sharing_tensors(layer).to(network.device) for layer in self.head]
        call: NetworkCall = type(self)(network, self.options, head).eval()
        return call

    def forward(self, **tensors: Any) -> Any:
        """Run the model on the tensors. With pooling layers, return the embedding and the model's outputs."""
        outputs = self.network(**tensors, **self.options)
        if not self.head:
            return outputs
        features = {**tensors, "token_embeddings": outputs[0]}
        for layer in self.head:
            features = layer(features)
        return features["sentence_embedding"], outputs


class GenerateCall(NetworkCall):
    """Generates without sampling, so that settings can be compared.

    It returns the new tokens, with -1 for padding, and the lead of the likeliest token at each step.
    """

    def forward(self, **tensors: Any) -> Any:
        """Run `generate`, and return the new tokens and each step's margin between the two best scores.

        Padding and end tokens become -1.
        """
        from transformers import LogitsProcessorList

        leads = []

        def note_lead(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            best = scores.topk(2).values
            leads.append(best[:, 0] - best[:, 1])
            return scores

        options, limited = dict(self.options), self._limits()
        if given := options.get("generation_config"):
            options["generation_config"] = copy.deepcopy(given)
            vars(options["generation_config"]).update(limited)
            options = {name: value for name, value in options.items() if name not in limited}
        else:
            options |= limited
        options["logits_processor"] = LogitsProcessorList([*options.get("logits_processor", ()), note_lead])
        result = self.network.generate(**tensors, **options)
        tokens = result["sequences"] if isinstance(result, Mapping) else result
        if not self.network.config.is_encoder_decoder and "input_ids" in tensors:
            tokens = tokens[:, tensors["input_ids"].shape[1] :]
        config = given or self.network.generation_config
        for padding in (config.pad_token_id, config.eos_token_id):
            if padding is not None:
                tokens = tokens.masked_fill(torch.isin(tokens, torch.tensor(padding).to(tokens)), -1)
        # A token that is forced has an infinite lead.
        return tokens, torch.cat(leads).clamp(max=1e4)

    def _limits(self) -> dict[str, Any]:
        """Return the generation settings that make a call short and repeatable."""
        config = self.options.get("generation_config") or self.network.generation_config
        own = self.options.get("max_new_tokens") or config.max_new_tokens or MOST_NEW_TOKENS
        return {"do_sample": False, "num_return_sequences": 1, "max_new_tokens": min(own, MOST_NEW_TOKENS)}
