"""Reads a model from a well-known name, an ONNX or GGUF file, a config.json or a torch module.

Each reader is imported on first use.
"""

import os
import re
import sys
from pathlib import Path

from precadvisor.core.errors import BadInput, UnknownArchitecture, WrongWorkload
from precadvisor.core.units import quote
from precadvisor.workloads.models.base import Model, ModelUse

_ACCEPTED = (
    "a well-known name, an ONNX or GGUF file, a Hugging Face folder, Hub id or config.json or, from Python, "
    "a module, a SentenceTransformer or a pipeline"
)
_WEIGHT_FILES = (".pt", ".pth", ".bin", ".ckpt", ".h5", ".pb", ".tflite", ".engine")
_LIKE_A_PATH = r"(?i)^[~./]|\\|/.*/|\.(onnx|json|gguf|safetensors)$"


class ModelName(str):
    """A well-known name that is never tried as a path."""


def read_model(given: object, use: ModelUse) -> Model:
    """Read whatever the user gave as `model`: a name, a path or a module. A `Model` is already read."""
    if isinstance(given, Model):
        return given
    if isinstance(given, ModelName):
        return _from_name(given, use)
    torch = sys.modules.get("torch")
    if torch and isinstance(given, torch.nn.Module):
        from precadvisor.workloads.models.torch_module import module_model

        return module_model(given, use)
    if not isinstance(given, str | os.PathLike):
        raise BadInput(f"the model must be {_ACCEPTED}, not a {type(given).__name__}")
    text = os.fsdecode(given).strip()
    path = Path(os.path.abspath(os.path.expanduser(text.replace("\0", ""))))
    if text and os.path.isdir(path) and (model := _from_folder(path, use)):
        return model
    if text.lower().endswith(_WEIGHT_FILES):
        raise BadInput(f"{quote(path.name)} is a kind of file that is never loaded; give {_ACCEPTED}")
    if os.path.isfile(path) or isinstance(given, os.PathLike) or re.search(_LIKE_A_PATH, text):
        return _from_file(path, use)
    return _from_name(text, use)


def _from_name(name: str, use: ModelUse) -> Model:
    """Look up a well-known model by name."""
    from precadvisor.workloads.models.named import named_model

    return named_model(name, use)


def _from_folder(folder: Path, use: ModelUse) -> Model | None:
    """Read a folder by its config.json, or else by the headers of its weights. None if it has neither."""
    from precadvisor.workloads.models.sized_folder import sized_model

    try:
        if os.path.isfile(folder / "config.json"):
            return _from_file(folder / "config.json", use)
        model, problem = sized_model(folder, use), f"{quote(folder.name)} has no config.json"
    except UnknownArchitecture as error:
        model, problem = sized_model(folder, use), str(error)
        if model is None:
            raise
    if model and use.generating:
        raise WrongWorkload(f"{problem}; to size it by its weights, ask with --workload transformer")
    return model


def _from_file(path: Path, use: ModelUse) -> Model:
    """Read a model from a file, choosing the reader by its suffix and first bytes."""
    from precadvisor.artifacts.files import open_file
    from precadvisor.artifacts.recognise import ONNX_START
    from precadvisor.artifacts.weights import GGUF_MAGIC, SAFETENSORS_START

    with open_file(path) as stream:
        head = stream.read(4096)
    if head.startswith(b"version https://git-lfs"):
        raise BadInput(f"{quote(path.name)} is a Git LFS pointer; fetch the file with `git lfs pull`")
    if path.suffix.lower() == ".gguf" or head.startswith(GGUF_MAGIC):
        from precadvisor.workloads.models.gguf_file import gguf_model

        return gguf_model(path, use)
    if path.suffix.lower() == ".safetensors" or SAFETENSORS_START.match(head):
        if not path.with_name("config.json").is_file():
            raise BadInput(
                f"{quote(path.name)} needs its config.json beside it, which names the architecture"
            )
        path, head = path.with_name("config.json"), b""
    if path.suffix.lower() != ".onnx" and not ONNX_START.match(head):
        from precadvisor.workloads.models.config_file import config_model

        return config_model(path, use)
    if use.prefill:
        raise BadInput("for the prompt of an ONNX model, ask with --workload transformer")
    from precadvisor.workloads.models.onnx_file import onnx_model

    return onnx_model(path, use)
