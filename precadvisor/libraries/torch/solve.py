"""Dense solves in PyTorch."""

from precadvisor.libraries.torch.tensors import OnTorch
from precadvisor.runners.solving import ArraySolve


class TorchSolve(OnTorch, ArraySolve):
    """Runs a solve with `torch.linalg`."""

    wraps = "cusolver"
