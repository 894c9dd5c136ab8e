"""PyTorch, on the CPU and on GPUs."""

from functools import partial

from precadvisor.arrays.torch import TorchAdapter
from precadvisor.catalog.facts.installing import install_command
from precadvisor.core.devices import OTHER_GPU_KINDS
from precadvisor.core.trial import Installation
from precadvisor.libraries.torch.apply import convert
from precadvisor.libraries.torch.checkpoints import QuantisedCheckpointRunner
from precadvisor.libraries.torch.conv1d import Conv1dRunner
from precadvisor.libraries.torch.networks import TorchNetworkRunner
from precadvisor.libraries.torch.operations import (
    AttentionRunner,
    ConvRunner,
    ElementwiseRunner,
    FftRunner,
    GemmRunner,
)
from precadvisor.libraries.torch.solve import TorchSolve
from precadvisor.libraries.torch.tensors import can_use, release
from precadvisor.libraries.torch.training import TorchTrainingRunner
from precadvisor.libraries.torch.variants import can_apply
from precadvisor.runners.array_runners import NUMPY_TYPES
from precadvisor.runners.base import (
    Applier,
    Library,
    Quirks,
    TypeNames,
)
from precadvisor.runners.locate import locate_package


def _locate() -> Installation | None:
    """Find torch, and the kinds of device that its build supports."""
    from precadvisor.backends.webgpu.torch_devices import kinds_of_torch

    found = locate_package("torch")
    return found and found._replace(kinds=kinds_of_torch())


LIBRARY = Library(
    name="torch",
    title="PyTorch",
    kinds=("cpu", "gpu", *OTHER_GPU_KINDS),
    heavy=True,
    locate=_locate,
    release=release,
    sees=can_use,
    install_command=partial(install_command, "torch"),
    runners=(
        FftRunner,
        GemmRunner,
        TorchSolve,
        Conv1dRunner,
        ConvRunner,
        ElementwiseRunner,
        AttentionRunner,
        TorchNetworkRunner,
        TorchTrainingRunner,
        QuantisedCheckpointRunner,
    ),
    quirks=Quirks(calls_cudnn=True, int8_multiple=8, int8_rows_above=16),
    array_types=TypeNames(
        "torch", {**NUMPY_TYPES.real, "bf16": "bfloat16"}, {**NUMPY_TYPES.complex, "fp16": "complex32"}
    ),
    adapter=TorchAdapter,
    applier=Applier(can_apply, convert),
)
