"""What a route to the CUDA driver provides, and the errors of a driver."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, SupportsInt

from precadvisor.core.errors import Error

Handle = SupportsInt  # A context, module, kernel or event. Only the route that made it can use it.


class NoDriverError(Error):
    """The driver's library is not on this machine."""


class BrokenDriverError(Error):
    """The driver's library is here, but cannot be loaded or lacks a function."""


class CudaError(Error):
    """A function of the driver returned an error status."""

    def __init__(self, call: str, code: int, name: str) -> None:
        """Build a message that names the failed call and its status."""
        super().__init__(f"{call} failed with {name} ({code})")
        self.code = code


class Route(Protocol):
    """A way to call the driver.

    The `prepare_` methods serve the calls that a user's code repeats. They convert the fixed arguments once,
    and return callables whose result is the driver's status.
    """

    name: str

    def call(self, function: str, *inputs: object) -> tuple[Any, ...]:
        """Call a function of the driver, and return its status and then its outputs."""

    def prepare_launch(self, kernel: Handle, sizes: Sequence[int], arguments: int) -> Callable[[int], int]:
        """Return a callable that launches the kernel on the stream that it is given.

        `sizes` are the grid's three, the block's three and the bytes of shared memory. `arguments` is the
        address of a table of pointers to the kernel's arguments.
        """

    def prepare_row_copy(
        self, target_pitch: int, source_pitch: int, row_bytes: int, rows: int
    ) -> Callable[[int, int, int], int]:
        """Return a callable that copies rows within a GPU. It takes a stream, the target and the source."""

    def prepare_context_switch(self, context: Handle) -> tuple[Callable[[], int], Callable[[], object]]:
        """Return one callable that pushes the context for the calling thread, and one that pops it."""
