"""The status as Prometheus metrics, in base units."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from precadvisor.daemon.service import Service

Sample = tuple[Mapping[str, object], float | None]
# By the status's field.
_DEVICE_GAUGES = {
    "clock_hz": ("clock_hertz", "The device's clock now."),
    "temperature_celsius": ("temperature_celsius", "The device's temperature now."),
    "power_watts": ("power_watts", "The device's power draw now."),
    "utilisation": ("utilisation_ratio", "The share of recent time in which the device was at work."),
}


def make_registry(service: Service, requests: Counter[tuple[str, int]]) -> CollectorRegistry:
    """Build the Prometheus registry of the service's and the process's metrics."""
    registry = CollectorRegistry()
    registry.register(_StatusCollector(service, requests))
    ProcessCollector(registry=registry)
    return registry


class _StatusCollector(Collector):
    """Reads the metrics from the service each time that Prometheus scrapes them."""

    def __init__(self, service: Service, requests: Counter[tuple[str, int]]) -> None:
        """Keep the service and the HTTP request counts, which `collect` reports to Prometheus."""
        self._service, self._requests = service, requests

    def collect(self) -> Iterator[Metric]:
        """Yield the service's status metrics, and the counts of worker failures and HTTP requests."""
        yield from status_metrics(self._service.status())
        failures = self._service.jobs.failures
        yield CounterMetricFamily("precadvisor_worker_failures", "Workers that crashed or overran.", failures)
        requests = CounterMetricFamily("precadvisor_http_requests", "Requests.", labels=["route", "code"])
        for (route, code), count in list(self._requests.items()):
            requests.add_metric([route, str(code)], count)
        yield requests


def status_metrics(status: Mapping[str, Any]) -> Iterator[Metric]:
    """Yield the Prometheus gauges for the daemon's status, given as the JSON of `/v1/status`."""
    devices = status["devices"]
    yield _gauge("build_info", "The daemon's version.", [({"version": status["version"]}, 1)])
    yield _gauge("queued_measurements", "Measurements that wait their turn.", [({}, status["queued"])])
    yield _gauge(
        "device_info",
        "The devices.",
        [
            ({"device": d["id"]} | _labels(d, "kind", "name", "driver_version", "power_mode"), 1)
            for d in devices
        ],
    )
    for field, (name, meaning) in _DEVICE_GAUGES.items():
        yield _gauge(f"device_{name}", meaning, [({"device": d["id"]}, d[field]) for d in devices])
    known = [device for device in devices if device["throttle_reasons"] is not None]
    yield _gauge(
        "device_throttled",
        "1 while the device is throttled.",
        [({"device": d["id"]}, bool(d["throttle_reasons"])) for d in known],
    )
    yield _gauge(
        "peak_operations_per_second",
        "The most arithmetic that one kind of unit reached.",
        [
            (
                {"device": d["id"]} | _labels(p, "precision", "unit", "threads", "evidence"),
                p["ops_per_second"],
            )
            for d in devices
            for p in sorted(d["peaks"], key=lambda peak: peak["ops_per_second"])
        ],
    )
    yield _gauge(
        "peak_age_seconds",
        "Time since the device was probed.",
        [({"device": m["device"]}, m["age_seconds"]) for m in status["measurements"] if not m["workload"]],
    )
    yield _gauge(
        "advice_seconds",
        "One call of a standing workload, in its best setting.",
        [_advice_sample(index, advice) for index, advice in enumerate(status["advice"]) if advice["best"]],
    )
    warnings = Counter(finding["rule"] for finding in status["findings"] if finding["severity"] != "info")
    yield _gauge("warnings", "Warnings in the status.", [({"rule": r}, n) for r, n in warnings.items()])


def _labels(plain: Mapping[str, Any], *names: str) -> dict[str, object]:
    """Return the named fields as labels, with "" for any that is missing."""
    return {name: plain.get(name) or "" for name in names}


def _advice_sample(index: int, advice: Mapping[str, Any]) -> Sample:
    """Return the Prometheus labels and the seconds of a configured workload's best setting."""
    work, best = advice["workload"], advice["best"]
    labels = {"index": index, "device": advice["device"]["id"], "workload": work["name"]}
    labels["shape"] = "x".join(map(str, work["shape"]))
    return labels | _labels(best, "library", "precision", "evidence"), best["seconds"]


def _gauge(name: str, meaning: str, samples: Iterable[Sample]) -> Metric:
    """Build a gauge, leaving out unknown values. Of samples with the same labels, the last is kept."""
    gauge = GaugeMetricFamily(f"precadvisor_{name}", meaning)
    distinct = {tuple(labels.items()): value for labels, value in samples if value is not None}
    for labels, value in distinct.items():
        gauge.add_sample(gauge.name, {label: str(text) for label, text in labels}, float(value))
    return gauge
