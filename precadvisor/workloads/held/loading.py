"""Has transformers or sentence-transformers load a folder, without its code, its pickles or the network."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from precadvisor.core.errors import Error
from precadvisor.core.units import printable
from precadvisor.workloads.models.weight_files import has_all_shards, read_json, tensors_in

_SAFELY = {"local_files_only": True, "trust_remote_code": False}
_PROCESSOR_FILES = ("tokenizer*.json", "vocab.*", "*.model", "*processor_config.json")
_WEIGHTS_PER_SECOND = 2e7  # Of the timeout. A larger model would use it up in being copied and converted.
_BYTES_PER_WEIGHT = 24  # The caller's copies and a worker's.
# With these, transformers or timm fetches a kernel or a network, or reads the weights from another file.
_RISKY_SETTING = re.compile(
    r"'\w*_implementation': (\{[^}]*)?'[^']*/|'(backbone|architecture)': '[^']*[:/]"
    r"|'transformers_weights'|'gguf_file'|'checkpoint_path'"
)


class NotLoaded(Error):
    """The reason why a folder's own weights are not used."""


def load_folder(folder: Path, timeout: float) -> Any:
    """Return the folder's SentenceTransformer or transformers model, or raise `NotLoaded`."""
    config = _checked_config(folder, timeout)
    import transformers

    # transformers has its own class even for some checkpoints that bring theirs.
    names = config.get("architectures")
    if not names and "pretrained_cfg" in config:  # timm wrote it.
        names = ["TimmWrapperForImageClassification" if config.get("num_classes") else "TimmWrapperModel"]
    with _loading():  # A class whose packages are missing may raise already.
        kind: Any = getattr(transformers, str(names[0]), None) if isinstance(names, list) and names else None
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise NotLoaded("transformers does not have its architecture, and a folder's own code is never run")
    with _loading():
        if _is_sentence_transformer(folder):
            from sentence_transformers import SentenceTransformer

            options = {"use_safetensors": True}
            return SentenceTransformer(str(folder), device="cpu", model_kwargs=options, **_SAFELY)
        network, report = kind.from_pretrained(
            folder, use_safetensors=True, output_loading_info=True, **_SAFELY
        )
    # Checkpoints often lack a vector that only training reads. A missing matrix would be random.
    network.unloaded_weights = sorted(report["missing_keys"])
    weights = network.state_dict()
    for name in network.unloaded_weights:
        if weights[name].ndim > 1:
            raise NotLoaded(f"its files lack some weights, such as {name}")
        if not name.endswith(".weight"):
            weights[name].zero_()  # So that the model's hash is the same each time.
    return network


def load_processor(folder: Path) -> Any:
    """Return the folder's tokenizer or processor, or None if it has none."""
    import transformers

    with _loading():
        if any(path for pattern in _PROCESSOR_FILES for path in folder.glob(pattern)):
            return transformers.AutoProcessor.from_pretrained(folder, **_SAFELY)
        config = read_json(folder / "config.json") if (folder / "config.json").is_file() else None
        if isinstance(config, dict) and "pretrained_cfg" in config:  # timm keeps its preprocessing there.
            return transformers.AutoImageProcessor.from_pretrained(folder, **_SAFELY)
    return None


def _checked_config(folder: Path, timeout: float) -> dict[str, Any]:
    """Return a model folder's config.json, after checking that the model can be loaded.

    Raise `NotLoaded` if its files are unsafe or unsupported, or it is too large for the free memory or for
    `timeout`.
    """
    import psutil

    if not ((folder / "config.json").is_file() and has_all_shards(folder)):
        raise NotLoaded("it has no transformers weights in safetensors files, and a pickle is never loaded")
    if not (find_spec("torch") and find_spec("transformers")):
        raise NotLoaded("loading them needs torch and transformers")
    config = read_json(folder / "config.json")
    if not isinstance(config, dict) or config.get("quantization_config") or config.get("quantization"):
        raise NotLoaded("it comes quantised")
    settings = [read_json(path) for path in (*folder.glob("*config.json"), *folder.glob("*/*config.json"))]
    if _RISKY_SETTING.search(str(settings)) or (folder / "adapter_config.json").exists():
        raise NotLoaded("its configuration names code or weights elsewhere")
    weights = sum(tensor.values for tensor in tensors_in(folder))
    if weights * _BYTES_PER_WEIGHT > psutil.virtual_memory().available:
        raise NotLoaded("there is too little free memory for the copies that trials need")
    if weights > _WEIGHTS_PER_SECOND * timeout:
        raise NotLoaded(f"that needs a --timeout of {weights // _WEIGHTS_PER_SECOND + 1:.0f} or more")
    return config


def _is_sentence_transformer(folder: Path) -> bool:
    """Return whether sentence-transformers should load the folder. Raise `NotLoaded` if that is unsafe."""
    if not ((folder / "modules.json").is_file() and find_spec("sentence_transformers")):
        return False
    modules: Any = read_json(folder / "modules.json")
    for module in modules:
        if not module["type"].startswith("sentence_transformers."):
            raise NotLoaded("its modules.json names code of its own, which is never run")
        for pickle in (folder / module["path"]).rglob("pytorch_model.bin") if module["path"] else ():
            if not pickle.with_name("model.safetensors").is_file():
                raise NotLoaded("one of its modules is a pickle, which is never loaded")
    return any(module["type"].endswith("Pooling") for module in modules)


@contextmanager
def _loading() -> Iterator[None]:
    """Keep transformers quiet and offline within the block, and turn any failure into `NotLoaded`."""
    from huggingface_hub import constants
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    # In spite of `local_files_only`, a config may ask the Hub about its backbone.
    was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    except NotLoaded:
        raise
    except Exception as error:  # A damaged folder fails in many ways.
        cause = printable(" ".join(str(error).split()))[:160]
        raise NotLoaded(f"loading failed ({type(error).__name__}: {cause})") from None
    finally:
        constants.HF_HUB_OFFLINE = was_offline
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
