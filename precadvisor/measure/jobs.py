"""What a worker can be asked to do. Each job imports only what it needs, as start-up time counts."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from precadvisor.devices import Device
    from precadvisor.measure.order import Order
    from precadvisor.results import Finding
    from precadvisor.trials import Installation, Setting, Trial


def detect(kind: str) -> Iterator[Device | Finding]:
    if kind == "cpu":
        from precadvisor.hardware.cpu import blind_spots, detect_cpu

        yield detect_cpu()
        yield from blind_spots()
    else:
        from precadvisor.hardware.gpu import detect_gpus

        yield from detect_gpus()


def locate(name: str) -> Iterator[Installation | None]:
    from precadvisor.libraries import LIBRARIES

    yield LIBRARIES[name].locate()


def import_package(module: str) -> Iterator[None]:
    """Shows whether a package that is installed also loads."""
    import_module(module)
    yield None


def prepare_probe(device: Device) -> Iterator[None]:
    """Compiles the microkernels. Unlike timing them, that can overlap with other work."""
    from precadvisor.measure.probing import open_probe

    open_probe(device)
    yield None


def probe(device: Device) -> Iterator[Device | Finding]:
    """Yields the device again each time that it gains figures."""
    from precadvisor.measure.probing import measure_device

    yield from measure_device(device)


def run_trials(order: Order) -> Iterator[tuple[Setting, Trial | None]]:
    """Yields (setting, None) on starting each, so that a crash can be blamed on it."""
    if order.question.workload.family == "network":
        from precadvisor.measure.network_bench import run_network_trials

        yield from run_network_trials(order)
    else:
        from precadvisor.measure.bench import Bench

        yield from Bench(order).run()
