"""Turns a held model and raw inputs into a module to race, and its calls on tensors."""

import inspect
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from precadvisor.core.errors import BadInput
from precadvisor.core.units import describe_exception, printable
from precadvisor.workloads.held import Wanted
from precadvisor.workloads.held.holders import Call, Holder
from precadvisor.workloads.held.hub import short_name
from precadvisor.workloads.held.loading import NotLoaded
from precadvisor.workloads.held.network_call import (
    MOST_NEW_TOKENS,
    GenerateCall,
    NetworkCall,
    picklable_copy,
    unusual_options,
)
from precadvisor.workloads.held.raw_inputs import IMAGES, TEXTS, built_in, is_raw, kind_taken_by, read_raw
from precadvisor.workloads.metric import Metric
from precadvisor.workloads.models.base import (
    Held,
    Input,
    LayerWork,
    Model,
    ModelUse,
    Original,
    shape_of,
    total_operations,
)
from precadvisor.workloads.models.torch_layers import layers_of
from precadvisor.workloads.models.torch_module import with_module
from precadvisor.workloads.models.transformer import transformer_model
from precadvisor.workloads.sample import read_arrays

Tensors = dict[str, Any]

_MOST_CALLS, _LEAST_CALLS = 256, 2
_OPERATIONS_PER_SECOND = 4e9  # Of the timeout. Every setting runs every call that is judged.
_PRODUCTS_PER_READ = 8  # A decoding step waits for memory as long as for this many tokens' arithmetic.
_CHOOSING_HEADS = ("Classification", "ForMaskedLM", "ForCTC", "ForQuestionAnswering", "ForMultipleChoice")


def needs_capture(holder: Holder, samples: Sequence[object]) -> bool:
    """Return whether a Hugging Face object's calls must be recorded before its model can be timed.

    That is so for a pipeline, for raw inputs such as text, and for an encoder-decoder that must generate.
    """
    network, sample = holder.network, samples[0]
    if holder.owner is not network or (sample is not None and is_raw(sample, kind_taken_by(network))):
        return True
    has_decoder_input = isinstance(sample, Mapping) and any(name.startswith("decoder_") for name in sample)
    takes_one = not isinstance(sample, tuple) or len(sample) == 1
    return bool(
        network.config.is_encoder_decoder and network.can_generate() and takes_one and not has_decoder_input
    )


def capture(
    holder: Holder, samples: Sequence[object], batch: int | None, wanted: Wanted
) -> tuple[Model, list[Tensors]]:
    """Preprocess the samples as a Hugging Face object would, and return its model and each call's tensors.

    The first call is the one to time. The timeout limits the number of calls.
    """
    network, kind = holder.network, kind_taken_by(holder.network)
    name = printable(short_name(network.name_or_path) or type(network).__name__)[:60]
    given = [sample for sample in samples if sample is not None]
    may_generate = wanted.workload is None or wanted.workload.generating or network.config.is_encoder_decoder
    if given and not is_raw(given[0], kind):
        generates = may_generate and network.can_generate()
        calls, total = [Call(_named(sample, network), generates) for sample in given], None
    else:
        rate = holder.sampling_rate if kind not in (TEXTS, IMAGES) else 0
        inputs = [each for sample in given for each in read_raw(sample, kind, rate)] or built_in(kind, rate)
        inputs = holder.in_order(inputs)
        size, total = min(batch or holder.usual_batch, len(inputs)), len(inputs)
        batches = [inputs[start : start + size] for start in range(0, total, size)][:_MOST_CALLS]
        calls = _Calls(holder, name, batches, may_generate=may_generate).within(wanted.timeout)
    tensors = [_split(call)[0] for call in calls]
    module = _module_for(holder, calls[0])
    tensors.insert(0, tensors.pop(_typical(tensors)))
    model = _describe(name, module, tensors[0])
    used = sum(len(next(iter(each.values()))) for each in tensors)
    whose = f"{used} of your {total}" if total and used < total else f"your {used}"
    noun = kind if total else "inputs"
    noun = noun.removesuffix("s") if (total or used) == 1 else noun
    sizes = {tuple(x.shape[1:] for x in each.values()) for each in tensors}
    held = Held(
        metric=_metric_for(module),
        generates=isinstance(module, GenerateCall),
        # Only a trial can tell what that gains, as the estimates know no such split.
        encoder_is_raced=wanted.with_weights
        and isinstance(module, GenerateCall)
        and network.config.is_encoder_decoder,
        has_head=bool(module.head),
        sizes_vary=kind == TEXTS or network.main_input_name == "input_values" or len(sizes) > 1,
        judged_on=f"{whose if given else f'{used} built-in'} {noun}",
        built_in=not given,
        network=Original(network),
        processors=holder.processors if total or holder.owner is not network else _any_processors(holder),
    )
    return with_module(model, module)._replace(held=held), tensors


class _Calls:
    """Captures the network's calls for batches of raw inputs."""

    def __init__(self, holder: Holder, name: str, batches: list[list[Any]], *, may_generate: bool) -> None:
        """Keep batches of raw inputs, to be turned into model calls. `name` is for error messages."""
        self._holder, self._name, self._batches, self._may_generate = holder, name, batches, may_generate

    def within(self, timeout: float) -> list[Call]:
        """Preprocess batches into model calls: as many as can be checked in `timeout`, evenly spaced."""
        first = self._call(self._batches[0])
        tensors = _split(first)[0]
        model = _describe(self._name, _module_for(self._holder, first), tensors)
        work = total_operations(model.layers) * len(self._batches[0])
        work += 2 * _PRODUCTS_PER_READ * sum(layer.weights * layer.repeats for layer in model.layers)
        count = min(
            max(int(_OPERATIONS_PER_SECOND * timeout / max(work, 1)), _LEAST_CALLS), len(self._batches)
        )
        places = (number * len(self._batches) // count for number in range(1, count))
        return [first, *(self._call(self._batches[place]) for place in places)]

    def _call(self, batch: list[Any]) -> Call:
        """Preprocess one batch of raw inputs into the model's arguments, or raise `BadInput`."""
        try:
            return self._holder.call_on(batch, may_generate=self._may_generate)
        except (BadInput, NotLoaded) as error:
            raise BadInput(f"{self._name}: {error}") from None
        except Exception as error:  # A processor fails in its own ways.
            raise BadInput(f"{self._name} does not take this input: {describe_exception(error)}") from None


def _any_processors(holder: Holder) -> list[Any]:
    """Return the model's tokenizer and processors, or [] if they do not load. Only saving needs them."""
    with suppress(NotLoaded):
        return holder.processors
    return []


def _named(sample: Any, network: Any) -> Tensors:
    """Return a sample as torch tensors by the model's argument names. A lone array is its main input."""
    if isinstance(sample, Mapping):
        return dict(sample)
    values = list(sample) if isinstance(sample, tuple) else [sample]
    names = [network.main_input_name] if len(values) == 1 else inspect.signature(network.forward).parameters
    arrays = (x if hasattr(x, "ndim") or isinstance(x, list) else _array_in(x) for x in values)
    return {
        name: x if torch.is_tensor(x) else torch.tensor(x) for name, x in zip(names, arrays, strict=False)
    }


def _array_in(path: object) -> Any:
    """Return the one array in a NumPy file."""
    [values] = read_arrays(str(path), several=False).values()
    return values


def _split(call: Call) -> tuple[Tensors, dict[str, Any]]:
    """Return a call's tensors, and its other arguments."""
    tensors = {name: x for name, x in call.arguments.items() if getattr(x, "ndim", 0)}
    if not tensors:
        raise BadInput("the sample holds no tensor for the network")
    return tensors, {name: value for name, value in call.arguments.items() if name not in tensors}


def _module_for(holder: Holder, call: Call) -> NetworkCall:
    """Wrap a copy of the model in a module that takes only tensors, with the call's other options fixed."""
    network, options = picklable_copy(holder.network), _split(call)[1]
    if call.generates:
        return GenerateCall(network, {name: x for name, x in options.items() if x is not None}).around(
            network
        )
    options = unusual_options(options)
    if "use_cache" in inspect.signature(network.forward).parameters:
        options.setdefault("use_cache", False)  # An export cannot return a cache.
    return NetworkCall(network, options, holder.head).around(network)


def _typical(calls: Sequence[Tensors]) -> int:
    """Return the index of the call of median size, among those with a full batch."""
    shapes = [next(iter(tensors.values())).shape for tensors in calls]
    full = [index for index, shape in enumerate(shapes) if shape[0] == shapes[0][0]]
    return sorted(full, key=lambda index: math.prod(shapes[index]))[len(full) // 2]


def _metric_for(module: NetworkCall) -> Metric:
    """Return the metric that suits the model's task."""
    if isinstance(module, GenerateCall):
        return Metric("tokens")
    config, names = module.network.config, [kind.__name__ for kind in type(module.network).__mro__]
    gives_scores = config.num_labels == 1 or config.problem_type in (
        "regression",
        "multi_label_classification",
    )
    if any(name.endswith(_CHOOSING_HEADS) for name in names) and not gives_scores:
        return Metric("top1")
    return Metric("cosine") if module.head else Metric()


def _describe(name: str, module: NetworkCall, tensors: Tensors) -> Model:
    """Build the `Model` description of one call: its input shapes, and each layer's work for one item."""
    inputs = tuple(Input(key, tuple(x.shape[1:]), _numpy_type(x)) for key, x in tensors.items())
    main = tensors.get(module.network.main_input_name, next(iter(tensors.values())))
    generates = isinstance(module, GenerateCall)
    shape = shape_of(tuple(main.shape))
    model = Model(name, "module", shape, (), 0, inputs=inputs)
    config, layers = module.network.config.to_dict(), tuple[LayerWork, ...]()
    with suppress(BadInput):  # A config tells the work of text models, and of some others.
        by_tokens = "input_ids" in tensors
        known = transformer_model(
            name, "module", config, ModelUse(shape if by_tokens else None, (), False, False)
        )
        if by_tokens or generates or known.inputs[0].shape == main.shape[1:]:
            layers, model = known.layers, model._replace(shape=known.shape)
        if generates:
            step = transformer_model(name, "module", config, ModelUse((MOST_NEW_TOKENS,), (), False, True))
            layers += tuple(x._replace(repeats=x.repeats * MOST_NEW_TOKENS) for x in step.layers)
    layers = layers or layers_of(module.network, inputs, math.prod(shape))
    return model._replace(
        layers=layers, part_timed=f"generating up to {MOST_NEW_TOKENS} tokens" if generates else None
    )


def _numpy_type(values: Any) -> str:
    """Return the NumPy name of an array's dtype. torch's 16-bit floats count as "float32"."""
    name = str(values.dtype).removeprefix("torch.")
    return "float32" if name in ("float16", "bfloat16") and torch.is_tensor(values) else name
