"""The objects that hold a transformers network, and the calls that each makes to it."""

import copy
import inspect
from collections.abc import Callable, Sequence
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
import transformers

from precadvisor.core.errors import BadInput
from precadvisor.workloads.held.hub import cached_folder
from precadvisor.workloads.held.loading import load_processor
from precadvisor.workloads.held.network_call import sharing_tensors
from precadvisor.workloads.held.raw_inputs import AUDIO, IMAGES, TEXTS, built_in, kind_taken_by

_PROCESSOR_PARTS = {TEXTS: "tokenizer", IMAGES: "image_processor", AUDIO: "feature_extractor"}


class Call(NamedTuple):
    """One call of a network."""

    arguments: dict[str, Any]  # By name.
    generates: bool


class _Captured(BaseException):
    """Stops a holder at its first call of the network. Libraries do not catch a BaseException."""


def by_name(method: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a call's arguments, all by name."""
    return dict(zip(inspect.signature(method).parameters, args, strict=False)) | kwargs if args else kwargs


class Holder:
    """A bare transformers model. Raw inputs go through the processor in the folder that it came from."""

    usual_batch = 1

    def __init__(self, owner: Any) -> None:
        """Wrap the user's object: a transformers model, or a pipeline or SentenceTransformer around one."""
        self.owner = owner

    @property
    def network(self) -> Any:
        """The transformers model."""
        return self.owner

    @property
    def head(self) -> list[Any]:
        """The layers that turn the network's output into embeddings, if any."""
        return []

    @cached_property
    def processors(self) -> list[Any]:
        """The tokenizer and the processors that go with the network."""
        source = self.network.name_or_path
        folder = source and (Path(source) if Path(source).is_dir() else cached_folder(source))
        processor = load_processor(folder) if folder else None
        return [] if processor is None else [processor]

    @property
    def sampling_rate(self) -> int:
        """The rate of the audio that the network takes."""
        return int(getattr(self._processor_for(AUDIO), "sampling_rate", 16000))

    def in_order(self, inputs: list[Any]) -> list[Any]:
        """Return the inputs in the order in which the user's object would put them into batches."""
        return inputs

    def with_network(self, network: Any) -> Any:
        """Return a copy of the user's object with its transformers model replaced by `network`."""
        return network

    def call_on(self, inputs: list[Any], *, may_generate: bool) -> Call:
        """Preprocess one batch of texts, images or audio into the model's arguments, without running it.

        With `may_generate`, the call is to `generate` if the model has that.
        """
        kind, generates = kind_taken_by(self.network), may_generate and self.network.can_generate()
        if (processor := self._processor_for(kind)) is None:
            raise BadInput("it has no processor for raw inputs; give tensors, or the pipeline that holds it")
        options: dict[str, Any] = {"sampling_rate": self.sampling_rate} if kind == AUDIO else {}
        if kind == TEXTS:
            processor.pad_token = processor.pad_token or processor.eos_token
            is_prompt = generates and not self.network.config.is_encoder_decoder
            options = {"truncation": True, "padding": True, "padding_side": "left" if is_prompt else None}
        elif self.network.main_input_name == "input_values":
            options["padding"] = True
        arguments = dict(processor(inputs, return_tensors="pt", **options))
        accepted = inspect.signature(self.network.forward).parameters
        if kind == TEXTS and "pixel_values" in accepted and not self.network.can_generate():
            # A model such as CLIP compares texts with images, and needs both.
            images = built_in(IMAGES, 0)
            chosen = [images[number % len(images)] for number in range(len(inputs))]
            arguments |= self._processor_for(IMAGES)(chosen, return_tensors="pt")
        if generates:
            arguments = {name: value for name, value in arguments.items() if name in accepted}
        return Call(arguments, generates)

    def _processor_for(self, kind: str) -> Any:
        """Return the part of the processor that takes this kind of input, or None if there is none."""
        parts = [getattr(each, _PROCESSOR_PARTS[kind], each) for each in self.processors]
        return next((part for part in parts if kind != AUDIO or hasattr(part, "sampling_rate")), None)


class _Caller(Holder):
    """An object that prepares raw inputs and calls the network itself."""

    def call_on(self, inputs: list[Any], *, may_generate: bool) -> Call:
        """Run the user's object on a batch until it calls its model, and return that call's arguments."""
        try:
            with torch.no_grad():
                self._run(self._probe, inputs)
        except _Captured as captured:
            call: Call = captured.args[0]
            return call
        raise BadInput("it never calls its network's forward or generate")

    @cached_property
    def _probe(self) -> Any:
        """A copy of the user's object whose model raises `_Captured` with its arguments, and does not run."""
        network = sharing_tensors(self.network)

        def stopping(method: Callable[..., Any], *, generates: bool) -> Callable[..., Any]:
            @wraps(method)
            def stop(*args: Any, **kwargs: Any) -> NoReturn:
                raise _Captured(Call(by_name(method, args, kwargs), generates))

            return stop

        network.forward = stopping(network.forward, generates=False)
        if network.can_generate():
            network.generate = stopping(network.generate, generates=True)
        return self.with_network(network)

    def _run(self, owner: Any, inputs: list[Any]) -> None:
        """Call `owner`, a pipeline or SentenceTransformer, on one batch of raw inputs."""
        raise NotImplementedError


class _Pipeline(_Caller):
    """A transformers pipeline."""

    def __init__(self, owner: Any) -> None:
        """Wrap a transformers pipeline, noting its batch size and its tokenizer or processors."""
        super().__init__(owner)
        self.usual_batch = getattr(owner, "_batch_size", None) or 1
        parts = (getattr(owner, name, None) for name in _PROCESSOR_PARTS.values())
        self.processors = [part for part in parts if part is not None]

    @property
    def network(self) -> Any:
        """The transformers model inside the pipeline."""
        return self.owner.model

    def with_network(self, network: Any) -> Any:
        """Return a shallow copy of the pipeline with `network` as its model."""
        twin = copy.copy(self.owner)
        twin.model = network
        return twin

    def _run(self, owner: Any, inputs: list[Any]) -> None:
        """Call the pipeline on the inputs as one batch."""
        owner(inputs, batch_size=len(inputs), num_workers=0)


class _SentenceModel(_Caller):
    """A SentenceTransformer or a CrossEncoder."""

    usual_batch = 32  # The default of `encode` and `predict`.

    def __init__(self, owner: Any) -> None:
        """Wrap a sentence-transformers model, and find the transformers model inside or raise `BadInput`."""
        super().__init__(owner)
        parts = owner.named_modules()
        path = next((name for name, part in parts if isinstance(part, transformers.PreTrainedModel)), None)
        if path is None:
            raise BadInput(f"this {type(owner).__name__} holds no transformers model in PyTorch")
        self._path = path
        self.processors = [part for part in [getattr(owner, "tokenizer", None)] if part is not None]

    @property
    def network(self) -> Any:
        """The transformers model inside the sentence-transformers model."""
        return self.owner.get_submodule(self._path)

    @property
    def head(self) -> list[Any]:
        """The pooling and later layers that turn token vectors into an embedding, or [] without pooling."""
        layers = list(self.owner.children())[1:]
        return layers if any(type(layer).__name__.endswith("Pooling") for layer in layers) else []

    def in_order(self, inputs: list[Any]) -> list[Any]:
        """Sort the texts by length, so that similar lengths share a batch as in sentence-transformers."""
        return sorted(inputs, key=lambda text: len(str(text)))

    def with_network(self, network: Any) -> Any:
        """Return a copy of the sentence-transformers model with `network` as its transformers model."""
        twin, (parent, _, name) = sharing_tensors(self.owner), self._path.rpartition(".")
        setattr(twin.get_submodule(parent), name, network)
        return twin

    def _run(self, owner: Any, inputs: list[Any]) -> None:
        """Call `encode` on the inputs as one batch, or `predict` for a cross-encoder."""
        if hasattr(owner, "encode"):
            owner.encode(inputs, batch_size=len(inputs), show_progress_bar=False)
        else:
            pairs = [(each, each) if isinstance(each, str) else each for each in inputs]
            owner.predict(pairs, batch_size=len(pairs), show_progress_bar=False)


def holder_of(owner: object) -> Holder | None:
    """Wrap a pipeline, sentence-transformers model or transformers model in a `Holder`, or return None."""
    homes = [kind.__module__ for kind in type(owner).__mro__]
    if "transformers.pipelines.base" in homes:
        return _Pipeline(owner)
    is_sentence_model = any(home.startswith("sentence_transformers.") for home in homes)
    if is_sentence_model and (hasattr(owner, "encode") or hasattr(owner, "predict")):
        return _SentenceModel(owner)
    return Holder(owner) if "transformers.modeling_utils" in homes else None
