"""Hands over a held model: as an object of its own class, or as a folder that can be put back into one."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from precadvisor.advice.answer import Advice
from precadvisor.backends import backend_of
from precadvisor.core.errors import BadInput, NoAnswer
from precadvisor.core.precisions import PRECISIONS
from precadvisor.core.setting import Setting
from precadvisor.libraries.torch.apply import convert
from precadvisor.libraries.torch.drop_in import (
    have_same_weights,
    plain_copy,
    with_fast_forward,
    with_fast_generate,
)
from precadvisor.libraries.torch.encoder import replace_encoder
from precadvisor.libraries.torch.original import UsersModule
from precadvisor.libraries.torch.variants import TorchOption
from precadvisor.runners.network import decoder_setting
from precadvisor.runners.saved import RUN_FILE
from precadvisor.runners.templates import render, true_tags
from precadvisor.workloads.held.holders import Holder, holder_of
from precadvisor.workloads.held.network_call import NetworkCall, picklable_copy, unusual_options
from precadvisor.workloads.models.base import Model, Original
from precadvisor.workloads.network import Network
from precadvisor.workloads.question import Question

_HOLDERS = "a SentenceTransformer, a CrossEncoder, a pipeline or a transformers model"


def required_holder(owner: object, what: str) -> Holder:
    """Wrap a pipeline, SentenceTransformer or transformers model in its `Holder`, or raise `BadInput`.

    `what` names the argument in the message.
    """
    if (holder := holder_of(owner)) is None:
        raise BadInput(f"{what} takes {_HOLDERS}, not a {type(owner).__name__}")
    return holder


def put_into(owner: object, loaded: Any) -> Any:
    """Return a copy of a pipeline or SentenceTransformer with its model replaced by `loaded`."""
    holder = required_holder(owner, "into")
    if (own := type(holder.network).__name__) != type(loaded).__name__:
        raise BadInput(f"the folder was not saved for a {own}, which this {type(owner).__name__} holds")
    return holder.with_network(loaded)


def _call_of(model: Model, network: Any) -> NetworkCall:
    """Return a torch module that calls `network` with the same options as when `model` was benchmarked.

    `network` is a transformers model, or None for the one that was benchmarked. Raise `NoAnswer` if its
    weights differ from that one's.
    """
    assert model.held
    asked: NetworkCall = UsersModule.of(model).get()
    network = model.held.network.get() if network is None else network
    if network is None:
        return asked
    if not have_same_weights(asked.network, picklable_copy(network)):
        raise NoAnswer(
            f"This {type(network).__name__} does not have the weights that {model.name} had when it was "
            "tried. Ask again about it."
        )
    return asked.around(plain_copy(network))


def fast_network(
    question: Question, advice: Advice, setting: Setting, network: Any, function: Callable[[Question], Any]
) -> Any:
    """Return a copy of a transformers model whose `forward` or `generate` runs in the setting.

    `network` is the model, or None for the one asked about. `function` builds the fast callable for a
    question.
    """
    work = question.workload
    assert isinstance(work, Network)
    assert work.model.held
    call = _call_of(work.model, network)
    if work.model.held.generates:
        device = backend_of(advice.device).place(advice.device)
        advised = convert(call.network, decoder_setting(setting), device, False)
        if setting != decoder_setting(setting):
            replace_encoder(advised.module, function(question))
        return with_fast_generate(call.network, advised)
    about_it = replace(work, model=work.model._replace(original=Original(call)))
    fast = function(question._replace(workload=about_it))
    return with_fast_forward(call, [str(given.name) for given in work.model.inputs], fast)


def write_generator(
    model: Model, advice: Advice, pick: Setting, folder: Path, write_encoder: Callable[[Path], object]
) -> None:
    """Write a text-generating model's weights, converted to the setting `pick`, and a run.py into `folder`.

    If `pick` is not a PyTorch setting, `write_encoder` fills a subfolder with the encoder for that runtime.
    """
    network, setting = _call_of(model, None).network, decoder_setting(pick)
    if pick != setting:
        (folder / "encoder").mkdir()
        write_encoder(folder / "encoder")
    convert(network, setting, "cpu", False).module.save_pretrained(folder)
    text = render(
        "saved_generator.py",
        when=[
            setting.precision,
            *map(str, setting.options),
            *true_tags(sets_tf32=setting.precision == "tf32", encoder=pick != setting),
        ],
        kind=type(network).__name__,
        device=backend_of(advice.device).place(advice.device),
        dtype=PRECISIONS[setting.precision].type_name,
        weight_type="float32"
        if TorchOption.AUTOCAST in setting.options
        else PRECISIONS[setting.precision].type_name,
        result_type=str(network.dtype).removeprefix("torch."),
    )
    (folder / RUN_FILE).write_text(text, encoding="utf-8")
    _write_processors(model, folder)


def add_drop_in(model: Model, folder: Path) -> None:
    """Add the config, tokenizer and code that make a saved folder load as the model's transformers class.

    Do nothing if the model is not of one of transformers' own classes.
    """
    module = _call_of(model, None) if model.held else UsersModule.of(model).get()
    network, options = (module.network, unusual_options(module.options)) if model.held else (module, {})
    stock = [kind for kind in type(network).__mro__ if kind.__module__.startswith("transformers.models.")]
    if not (stock and stock[0].__name__ == type(network).__name__):
        return
    network.config.to_json_file(folder / "config.json")
    tags = true_tags(head=model.held and model.held.has_head)
    text = render("saved_drop_in.py", when=tags, kind=type(network).__name__, options=repr(options))
    with open(folder / RUN_FILE, "a", encoding="utf-8") as file:
        file.write(text)
    _write_processors(model, folder)


def _write_processors(model: Model, folder: Path) -> None:
    """Save the tokenizer and the processors beside the model, so that the folder alone can be shipped."""
    for processor in model.held.processors if model.held else ():
        processor.save_pretrained(folder)
