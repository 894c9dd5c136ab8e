"""The options of a whole torch module."""

from precadvisor.catalog.facts.library_limits import library_limit
from precadvisor.core.setting import Option, Setting
from precadvisor.core.units import version_numbers
from precadvisor.runners.locate import locate_package
from precadvisor.runners.network import Quantisation


class TorchOption(Option):
    """An option for running a whole module."""

    AUTOCAST = "autocast"
    CHANNELS_LAST = "channels_last"
    FUSED = "fused"  # A training step's optimiser.
    CUDA_GRAPH = "cuda_graph"
    COMPILED = "compiled"
    TORCHAO = "torchao"  # It is compiled too.


QUANTISERS = {  # By precision, and whether only the weights are narrow.
    ("int8", True): "Int8WeightOnlyConfig",
    ("fp8", True): "Float8WeightOnlyConfig",
    ("int4", True): "Int4WeightOnlyConfig",
    ("int8", False): "Int8DynamicActivationInt8WeightConfig",
    ("fp8", False): "Float8DynamicActivationFloat8WeightConfig",
}


def quantiser_keywords(precision: str) -> dict[str, str]:
    """Return the keywords of torchao's config, for the installed release or else for the newest."""
    if precision != "int4":
        return {}
    found = locate_package("torchao")
    release = version_numbers(found.version) if found else ()
    if release and release < version_numbers(library_limit("torchao_int4_packing")["from_version"]):
        return {}  # Until then, this packing was the default.
    # The default packing needs a further package. This one uses a kernel of torch's own.
    return {"int4_packing_format": "tile_packed_to_4d"}


def uses_torchao(setting: Setting) -> bool:
    """Return whether the setting is quantised by torchao, whether fully or in its weights only."""
    return bool({TorchOption.TORCHAO, Quantisation.WEIGHT_ONLY} & set(setting.options))


def is_compiled(setting: Setting) -> bool:
    """Return whether the setting runs through torch.compile."""
    return bool({TorchOption.COMPILED, TorchOption.TORCHAO} & set(setting.options))


def can_apply(setting: Setting, built: bool, training: bool) -> bool:
    """Return whether `Advice.apply` can convert a module to the setting.

    Not every model compiles, so a compiled setting needs `built`: that a benchmark has shown it to work. With
    `training`, CUDA graphs and torchao are refused, as they need our own training step.
    """
    if training and (TorchOption.CUDA_GRAPH in setting.options or uses_torchao(setting)):
        return False
    known = set(setting.options) <= {*TorchOption, Quantisation.WEIGHT_ONLY}
    floating = setting.precision in ("fp32", "tf32", "fp16", "bf16")
    return known and (floating or uses_torchao(setting)) and (built or not is_compiled(setting))
