"""The handles of cuSOLVER and cuBLAS, and the checked calls that the solvers make through them."""

from ctypes import byref, c_void_p
from functools import cache

from precadvisor.backends.cuda.driver import open_driver
from precadvisor.libraries.cublas import cublas_handle
from precadvisor.libraries.cusolver.dense import Calls
from precadvisor.runners.locate import load_nvidia
from precadvisor.runners.nvidia import CUBLAS_STATUSES, check

_STATUSES = {
    2: "CUSOLVER_STATUS_ALLOC_FAILED",
    3: "CUSOLVER_STATUS_INVALID_VALUE",
    6: "CUSOLVER_STATUS_EXECUTION_FAILED",
    7: "CUSOLVER_STATUS_INTERNAL_ERROR",
    9: "CUSOLVER_STATUS_NOT_SUPPORTED",
}


@cache
def open_calls(ordinal: int) -> Calls:
    """Return error-checked functions that call the CUDA driver, cuBLAS and cuSOLVER on a GPU.

    GPU number `ordinal` must be the current one. The result is cached, and its handles last until exit.
    """
    cublas, cusolver = load_nvidia("cublas"), load_nvidia("cusolver")
    blas_handle, handle = cublas_handle(ordinal), c_void_p()

    def blas(name: str, *arguments: object) -> None:
        """Call a function of cuBLAS."""
        check(getattr(cublas, f"cublas{name}")(blas_handle, *arguments), f"cublas{name}", CUBLAS_STATUSES)

    def solver(name: str, *arguments: object) -> None:
        """Call a function of cuSOLVER."""
        check(getattr(cusolver, f"cusolverDn{name}")(*arguments), f"cusolverDn{name}", _STATUSES)

    solver("Create", byref(handle))
    return Calls(open_driver().call, blas, solver, handle)
