"""The interface that each back end implements for its kind of device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar

from precadvisor.core.devices import Device

if TYPE_CHECKING:
    from precadvisor.backends.memory import Memory
    from precadvisor.core.results import Finding

BUSY_SHARE = 0.2  # Of a GPU's time, which other programs may take. It leaves room for a desktop.

DeviceT = TypeVar("DeviceT", bound=Device)


class Probe(Protocol):
    """A measurement of one device's peaks. Building one compiles its kernels."""

    def measure(self) -> Iterator[Device | Finding]:
        """Measure the device's peak throughput and memory bandwidth with microbenchmarks.

        Yield an updated `Device` after each new result, and a `Finding` for each benchmark that fails.
        """


class Watch:
    """A check for other work on a device, made before a measurement and read after it.

    This base class never reports anything.
    """

    def disturbance(self) -> str | None:
        """Describe any other load or throttling on the device since this object was made, or return None.

        An example is "other programs took 50% of the GPU's time". This base class always returns None.
        """
        return None


class BackendFor(Generic[DeviceT]):
    """The code that detects, probes and allocates on one kind of device.

    This base class stands for a kind that only a later release knows. Heavy imports belong in the methods.
    """

    kind: ClassVar[str] = ""
    more_kinds: ClassVar[tuple[str, ...]] = ()  # One detection finds the devices of all its kinds.
    numbered_after: ClassVar[str | None] = None  # The kind whose numbers its devices' ids continue.
    # Whether "auto" takes its device although no installed library can use it.
    worth_installing_for: ClassVar[bool] = True
    # An accelerator has memory of its own, and works on while the host launches more.
    accelerator: ClassVar[bool] = True
    source: ClassVar[str] = "the system about its devices"  # The detection source, for messages.
    detection_fix: ClassVar[str | None] = None  # What to do if detection hangs or fails.
    undetected: ClassVar[Device | None] = None  # What stands in if detection fails.
    # Measurements that were made under other values of these environment variables do not apply.
    speed_variables: ClassVar[tuple[str, ...]] = ()
    # For a device whose probe failed: they still rank the libraries and size the trials.
    typical_ops_per_second: ClassVar[float] = 5e12
    typical_bandwidth: ClassVar[float] = 2e11

    def may_have_devices(self) -> bool:
        """Return whether the machine may have a device of this back end's kind.

        The check is quick, and starts no worker process.
        """
        return True

    def claims(self, name: str) -> bool:
        """Return whether a lower-case name, such as "cuda:1", has the form that this back end uses."""
        return name.partition(":")[0] == self.kind

    def matches(self, name: str, device: DeviceT) -> bool:
        """Return whether a name from `--device` means this device."""
        return device.id in (name, f"{name}:0")

    def named(self, name: str, devices: Sequence[DeviceT]) -> list[Device]:
        """Return the devices that a name from `--device` means."""
        return [device for device in devices if self.matches(name, device)]

    def place(self, device: DeviceT) -> str:
        """Return the name that an array library gives the device, such as "cuda:0"."""
        return device.id

    def identity(self, device: DeviceT) -> Sequence[object]:
        """Return extra device properties for the key under which its measurements are cached.

        If one of them changes, the cached measurements are no longer used.
        """
        return ()

    def facts(self, device: DeviceT) -> Sequence[object]:
        """Return short descriptions of the device, such as "132 SMs", for `precadvisor probe` to print.

        The caller skips falsy items.
        """
        return ()

    def versions(self, device: DeviceT) -> dict[str, str | None]:
        """Return the versions of the device's driver and other software, by name."""
        return {}

    def busy(self, device: DeviceT) -> str | None:
        """Return a phrase that says how other programs are using the device, or None if it is free."""
        return None

    def read_state(self, device: DeviceT) -> tuple[Device, dict[str, Any]]:
        """Read the device's sensors, such as its clock, temperature and utilisation.

        Return the updated device, and the readings by name. Like `busy` and `count`, this runs in the
        daemon's own process, and not in a worker process.
        """
        return device, {}

    def count(self) -> int | None:
        """Return the number of devices of this back end's kind, or None if only a worker process can tell."""
        return None

    # The rest runs only in a worker, or in a caller that has asked for a function.

    def start(self, device_id: str | None) -> None:
        """Initialise the driver, and the device with this id, such as "cuda:0", if one is given.

        A worker process calls this in a thread while it is still importing modules.
        """

    def is_idle(self, device: DeviceT) -> bool:
        """Return whether the device is idle, from a quick check that starts no work on it."""
        return True

    def is_unusable(self, error: Exception) -> bool:
        """Return whether the error means that the device itself cannot be used, by any library."""
        return False

    def detect(self) -> Iterator[Device | Finding]:
        """Yield this machine's devices of this back end's kind, and a `Finding` for each problem."""
        raise NotImplementedError

    def entered(self, device: DeviceT) -> AbstractContextManager[None]:
        """Return a context manager that makes the device current for the calling thread."""
        return nullcontext()

    def open_probe(self, device: DeviceT) -> Probe:
        """Compile the microkernels that measure the device's peak rates, and return a `Probe` to run them."""
        raise NotImplementedError

    def open_memory(self, device: DeviceT) -> Memory:
        """Return the object that allocates, fills and compares arrays on the device."""
        raise NotImplementedError

    def open_watch(self, device: DeviceT) -> Watch:
        """Return a `Watch` that monitors the device from now on for load that would disturb a benchmark."""
        return Watch()


Backend = BackendFor[Any]  # A back end for any kind of device.
