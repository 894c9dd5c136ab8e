"""The workloads that can be asked about, a file for each family."""

from precadvisor.workloads.attention import Attention
from precadvisor.workloads.base import Workload
from precadvisor.workloads.conv1d import Conv1d
from precadvisor.workloads.conv2d import Conv2d
from precadvisor.workloads.elementwise import Elementwise
from precadvisor.workloads.fft import Fft1d, Fft2d, Fft3d
from precadvisor.workloads.gemm import Gemm
from precadvisor.workloads.network import Cnn, LlmDecode, LlmPrefill, Transformer
from precadvisor.workloads.solve import Solve

_ALL: tuple[type[Workload], ...] = (
    Fft1d,
    Fft2d,
    Fft3d,
    Gemm,
    Solve,
    Conv1d,
    Conv2d,
    Elementwise,
    Attention,
    Cnn,
    Transformer,
    LlmDecode,
    LlmPrefill,
)
WORKLOADS = {workload.name: workload for workload in _ALL}
