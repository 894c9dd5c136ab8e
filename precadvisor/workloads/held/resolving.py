"""Decides what to race for whatever the user gave as `model`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from precadvisor.core.errors import BadInput
from precadvisor.workloads.held import Wanted
from precadvisor.workloads.held.hub import download_hint, hub_folder, is_hub_id, short_name
from precadvisor.workloads.held.loading import NotLoaded, load_folder
from precadvisor.workloads.models import ModelName
from precadvisor.workloads.models.base import Model
from precadvisor.workloads.models.weight_files import FOLDER_MARKS

_HOLDING_PACKAGES = ("transformers", "sentence_transformers")


class Resolved(NamedTuple):
    """A model in a form that `read_model` takes, with its samples."""

    model: object
    samples: Sequence[object]
    name: str | None = None  # If the model's reader would not know it.
    hub_id: str | None = None
    why_no_weights: str | None = None

    def annotate(self, model: Model) -> Model:
        """Return `model` with its resolved name, and a hint on why its real weights are not loaded, if so."""
        hint = self.why_no_weights
        if self.hub_id and not model.has_weights:
            hint = download_hint(self.hub_id, with_weights=True, parameters=model.parameters)
        return model._replace(name=self.name or model.name, weights_hint=hint)


def resolve(given: object, samples: Sequence[object], wanted: Wanted) -> Resolved:
    """Turn the user's `model` and samples into a model and inputs that can be timed.

    It finds a Hub id's folder, loads a folder's weights, and tokenises or preprocesses raw inputs.
    """
    hub_id = None
    if not isinstance(given, ModelName) and is_hub_id(given, download=wanted.download):
        hub_id = str(given).strip()
        folder = hub_folder(hub_id, download=wanted.download, with_weights=wanted.with_weights)
        if folder is None:
            return _without_weights(Resolved(hub_id, samples, hub_id=hub_id), wanted)
        given = folder
    if folder := _folder_of(given):
        resolved = _from_folder(folder, samples, wanted)
        lacks_files = hub_id and not wanted.download and not any(folder.rglob("*.safetensors"))
        return resolved._replace(hub_id=hub_id) if lacks_files else resolved
    if any(kind.__module__.partition(".")[0] in _HOLDING_PACKAGES for kind in type(given).__mro__):
        from precadvisor.workloads.held.uses import use_object

        return Resolved(*use_object(given, samples, wanted))
    return Resolved(given, samples)


def _folder_of(given: object) -> Path | None:
    """Return the path if it is a Hugging Face model's folder."""
    if isinstance(given, ModelName) or not isinstance(given, str | os.PathLike):
        return None
    text = os.path.expanduser(os.fsdecode(given).strip())
    found = text and any(os.path.isfile(os.path.join(text, name)) for name in FOLDER_MARKS)
    return Path(os.path.abspath(text)) if found else None


def _from_folder(folder: Path, samples: Sequence[object], wanted: Wanted) -> Resolved:
    """Load a folder with its own weights, or else leave it to be read by its config and headers."""
    name = short_name(folder) if "snapshots" in folder.parts else None
    by_config = Resolved(folder, samples, name)
    if not wanted.with_weights:
        why = "A folder's weights are loaded only for trials on this machine."
        return _without_weights(by_config._replace(why_no_weights=why), wanted)
    try:
        owner = load_folder(folder, wanted.timeout)
    except NotLoaded as reason:
        why = f"Its own weights were not used, as {reason}."
        return _without_weights(by_config._replace(why_no_weights=why), wanted)
    from precadvisor.workloads.held.uses import use_loaded

    found = use_loaded(owner, folder, samples, wanted)
    return Resolved(*found, short_name(folder)) if found else by_config


def _without_weights(resolved: Resolved, wanted: Wanted) -> Resolved:
    """Drop text, image or audio samples for a model whose weights are not loaded.

    Raise `BadInput` instead if trials were wanted and the model only needs downloading.
    """
    first = resolved.samples[0]
    while isinstance(first, list | tuple) and first:
        first = first[0]
    is_array_file = isinstance(first, str | os.PathLike) and os.fsdecode(first).endswith((".npy", ".npz"))
    is_array = getattr(first, "ndim", 0) > 1 or isinstance(first, int | float | Mapping)
    if first is None or is_array or is_array_file:
        return resolved
    if wanted.with_weights and resolved.hub_id:
        hint = download_hint(resolved.hub_id, with_weights=True)
        raise BadInput(f"your inputs need the model, which is not in the local Hugging Face cache. {hint}")
    return resolved._replace(samples=[None])
