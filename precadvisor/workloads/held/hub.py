"""Finds a Hugging Face Hub id in the local cache. The network is used only with `download`."""

import json
import os
import re
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from precadvisor.core.errors import BadInput
from precadvisor.core.units import describe_exception, format_bytes, quote
from precadvisor.core.user_files import replace_file, store_directory
from precadvisor.workloads.models.named import find_known
from precadvisor.workloads.models.weight_files import FOLDER_MARKS, HEADER_SUFFIX, has_all_shards

_PART = r"\w[\w.-]{0,95}"
_FILE_ENDING = r"(?i)\.(onnx|json|gguf|safetensors|pt|pth|bin|ckpt|h5|pb|tflite|engine)$"
_CONFIGS = ["*config.json", "*index.json"]
_WEIGHTS_AND_PROCESSORS = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.safetensors"]
# Many repositories hold the same weights several times.
_COPIES = ["onnx/*", "openvino/*", "coreml/*", "original/*", "consolidated*", "*.*.safetensors"]


def is_hub_id(given: object, *, download: bool) -> bool:
    """Return whether the text has the form owner/name, and is no path. To download, a name alone will do."""
    if type(given) is not str or os.path.exists(text := given.strip()) or re.search(_FILE_ENDING, text):
        return False
    return bool(re.fullmatch(rf"{_PART}/{_PART}" + (f"|{_PART}" if download else ""), text))


def cached_folder(hub_id: str) -> Path | None:
    """Return the model's folder in the local cache, or None. This opens no connection."""
    if not find_spec("huggingface_hub"):
        return None
    from huggingface_hub import try_to_load_from_cache

    try:
        found = [try_to_load_from_cache(hub_id, name) for name in FOLDER_MARKS]
    except (ValueError, OSError):  # It is no valid id, or the cache cannot be read.
        return None
    return next((Path(path).parent for path in found if isinstance(path, str)), None)


def hub_folder(hub_id: str, *, download: bool, with_weights: bool) -> Path | None:
    """Return a Hub model's local folder, fetching its weights or only its headers if `download` allows.

    `with_weights` says that the weights are needed. Return None where the built-in description of a
    well-known model should be used instead, and raise `BadInput` if there is neither.
    """
    folder, known = cached_folder(hub_id), find_known(hub_id)
    if folder and with_weights and has_all_shards(folder):
        return folder
    if known and not (download and with_weights):
        return None
    if download and with_weights:
        return _download(hub_id, _fetch_weights)
    if not (folder and any(folder.rglob("*.safetensors"))):
        if download:
            return _download(hub_id, _fetch_headers)
        if any((_headers_folder(hub_id) / name).is_file() for name in FOLDER_MARKS):
            return _headers_folder(hub_id)
    if folder is None:
        raise BadInput(
            f"{quote(hub_id)} is no folder or well-known name, and is not in the local Hugging Face cache. "
            + download_hint(hub_id, with_weights=with_weights)
        )
    return folder


def download_hint(hub_id: str, *, with_weights: bool, parameters: float = 0) -> str:
    """Say how to fetch a model, with its size as far as that is known without a connection."""
    how = "Add --download (download=True in Python) to fetch"
    if not with_weights:
        return f"{how} its configuration and headers, without the weights."
    if not parameters and (named := re.search(r"(?i)[-_/](\d{1,4}(?:\.\d+)?)([bm])(?:[-_]|$)", hub_id)):
        parameters = float(named[1]) * (1e9 if named[2] in "bB" else 1e6)
    if not parameters:
        return f"{how} it. Only the Hub knows its size, which is printed before the download starts."
    return f"{how} its weights, about {format_bytes(2 * parameters)} to {format_bytes(4 * parameters)}."


def _download(hub_id: str, fetch: Callable[[str], Path]) -> Path:
    """Call `fetch` to download a Hub model's files, and return their folder, or raise `BadInput`."""
    if not find_spec("huggingface_hub"):
        raise BadInput("downloading needs huggingface_hub: pip install huggingface_hub")
    try:
        folder = fetch(hub_id)
    except Exception as error:  # The client raises its own errors, and those of its HTTP library.
        raise BadInput(f"{quote(hub_id)} could not be downloaded: {describe_exception(error)}") from None
    if not any((folder / name).is_file() for name in FOLDER_MARKS):
        raise BadInput(f"{quote(hub_id)} has no config.json; download its ONNX or GGUF file, and give that")
    return folder


def _fetch_weights(hub_id: str) -> Path:
    """Fetch a model's weights and processors into the Hugging Face cache, and return their folder."""
    from huggingface_hub import snapshot_download

    chosen = {"allow_patterns": _WEIGHTS_AND_PROCESSORS, "ignore_patterns": _COPIES}
    with suppress(TypeError):  # Before release 1.0, the client cannot tell the size.
        files = snapshot_download(hub_id, dry_run=True, **chosen)
        size = sum(file.file_size for file in files if file.will_download)
        print(f"Downloading {format_bytes(size)} of {hub_id}.", file=sys.stderr)
    return Path(snapshot_download(hub_id, **chosen))


def _headers_folder(hub_id: str) -> Path:
    """Return the folder for a model's configs and headers. The Hugging Face cache holds only whole files."""
    return store_directory() / "hub" / f"models--{hub_id.replace('/', '--')}" / "snapshots" / "headers"


def _fetch_headers(hub_id: str) -> Path:
    """Fetch a model's configs and the headers of its safetensors files, and return their folder."""
    import huggingface_hub as hub

    print(f"Downloading the configuration and headers of {hub_id}.", file=sys.stderr)
    model, folder = hub.model_info(hub_id), _headers_folder(hub_id)
    # The names come from the server, and must stay inside the folder.
    names = [
        file.rfilename for file in model.siblings if re.fullmatch(rf"({_PART}/)?{_PART}", file.rfilename)
    ]
    chosen = partial(hub.utils.filter_repo_objects, names, ignore_patterns=_COPIES)

    def text_of(name: str) -> str:
        if not name.endswith(".safetensors"):
            return Path(hub.hf_hub_download(hub_id, name)).read_text(encoding="utf-8")
        tensors = hub.parse_safetensors_file_metadata(hub_id, name, revision=model.sha).tensors
        return json.dumps({key: vars(tensor) for key, tensor in tensors.items()})

    wanted = [*chosen(allow_patterns="*.safetensors"), *chosen(allow_patterns=_CONFIGS)]
    with ThreadPoolExecutor() as threads:  # A large model has hundreds of shards.
        texts = list(threads.map(text_of, wanted))
    shutil.rmtree(folder, ignore_errors=True)
    for name, text in zip(wanted, texts, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        replace_file(folder / (name + HEADER_SUFFIX if name.endswith(".safetensors") else name), text)
    return folder


def short_name(name_or_path: object) -> str:
    """Return a model's name without its owner, from its Hub id or its folder."""
    in_cache = re.search(r"models--(?:[^/\\]+?--)?([^/\\]+)[/\\]snapshots", str(name_or_path))
    return in_cache[1] if in_cache else Path(str(name_or_path)).name
