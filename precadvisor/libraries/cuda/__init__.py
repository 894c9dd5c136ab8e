"""Our own kernels. Each is a template in snippets/, and NVRTC compiles it."""

from functools import partial

from precadvisor.catalog.facts.installing import install_command
from precadvisor.libraries.cuda.conv1d import OwnConv1d
from precadvisor.libraries.cuda.fft import OwnFft
from precadvisor.libraries.cuda.filter import FilterRunner
from precadvisor.libraries.cuda.nvrtc import read_version
from precadvisor.libraries.cuda.split import SplitGemm
from precadvisor.runners.base import Library
from precadvisor.runners.locate import locate_nvidia

LIBRARY = Library(
    name="cuda",
    title="a direct CUDA kernel",
    kinds=("gpu",),
    direct=True,
    locate=partial(locate_nvidia, "nvrtc", read_version),
    install_command=partial(install_command, "cuda"),
    runners=(OwnFft, OwnConv1d, SplitGemm, FilterRunner),
)
