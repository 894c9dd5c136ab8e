"""Turns a profile's trials into records, which then inform estimates for other shapes and devices."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from precadvisor.catalog.described_gpus import describe_gpu
from precadvisor.catalog.facts.records import FORMAT_VERSION, read_lines
from precadvisor.catalog.gpu_description import GpuDescription
from precadvisor.core.devices import LIVE_FIELDS, Device, has_cuda
from precadvisor.core.digest import digest
from precadvisor.core.errors import BadInput, Error
from precadvisor.core.results import DISTURBED, Profile
from precadvisor.core.user_files import replace_file
from precadvisor.workloads import WORKLOADS

_UNRECORDED_FIELDS = ("uuid", *LIVE_FIELDS)


def save_records(profile: Profile, folder: Path, source: str) -> dict[Path, int]:
    """Save a profile's trials as recorded timings, one file per device, and return each file's row count.

    Earlier records of the same device stay, unless the profile has the same setting of the same workload.
    """
    saved = {}
    disturbances = " ".join(finding.message for finding in profile.findings if finding.rule == DISTURBED)
    for device in profile.devices:
        # Times beside peaks that are too low would mislead every estimate that they correct.
        if f"While {device.id} was probed" not in disturbances and (rows := list(_rows(profile, device))):
            path = folder / f"{_file_stem(device)}.jsonl"
            header = {"schema_version": FORMAT_VERSION, "source": source, **describe_device(device)}
            saved[path] = _merge(path, header, rows)
    if disturbances and not saved:
        raise BadInput(f"nothing was added. {disturbances} Probe again when the device is idle.")
    if not saved:
        raise BadInput(
            "the profile holds no trials that timed a whole workload on an idle device; "
            "run `precadvisor recommend` on that machine, and probe again"
        )
    return saved


def describe_device(device: Device) -> dict[str, Any]:
    """Return the `product` and `device` fields for the header line of a file of recorded timings.

    The UUID and readings that change from moment to moment are left out.
    """
    plain = {
        name: v for name, v in device.to_dict().items() if name not in _UNRECORDED_FIELDS and v is not None
    }
    return {"product": _product_name(device), "device": plain}


def _product_name(device: Device) -> str | None:
    """Return the database's name for a whole NVIDIA GPU, or None."""
    if not has_cuda(device) or device.mig:
        return None
    try:
        described = describe_gpu(
            GpuDescription(device.jetson_module or device.name, device.compute_capability, kind=device.kind),
            guess=False,
        )
    except BadInput:
        return None
    return described.gpu.name if described else None


def _file_stem(device: Device) -> str:
    """Return a file name, without its suffix, that differs between devices and their configurations."""
    name = re.sub(r"[^a-z0-9]+", "-", re.sub(r"\((r|tm)\)|nvidia", "", device.name.lower())).strip("-")[:60]
    conditions = [getattr(device, field, None) for field in ("name", "sm_count", "threads", "power_mode")]
    return f"{name}-{digest(conditions)[:6]}"


def _rows(profile: Profile, device: Device) -> Iterator[dict[str, Any]]:
    """Yield a JSON row of workload and time for each of the device's benchmark results in the profile.

    Results that were partial, were disturbed by other load, or include host copies or casts are skipped.
    """
    for trial in profile.trials:
        kind = WORKLOADS.get(trial["workload"]["name"])
        on_device = trial["device"] == device.id and trial.get("data_on", "device") == "device"
        unusable = trial.get("cast_from") or trial.get("part") or trial.get("disturbance")
        if kind and on_device and trial.get("seconds") and not unusable:
            time = [
                trial["library"],
                trial["precision"],
                trial.get("variant"),
                float(f"{trial['seconds']:.3g}"),
            ]
            yield {"family": kind.family, "workload": trial["workload"], "times": [time]}


def _merge(path: Path, header: dict[str, Any], rows: list[dict[str, Any]]) -> int:
    """Merge timing rows into the JSON Lines file at `path`, and return how many workloads it then holds.

    `header` becomes the first line. A new time replaces an old one for the same workload and setting.
    """
    merged: dict[str, dict[str, Any]] = {}
    try:
        old_header, *old_rows = read_lines(path) if path.exists() else [header]
        if old_header["schema_version"] > FORMAT_VERSION:
            raise ValueError("a newer release of precadvisor wrote it")
        if old_header["source"] != header["source"]:
            old_rows = [{"source": old_header["source"], **row} for row in old_rows]
        for row in (*old_rows, *rows):
            key = json.dumps(row["workload"], sort_keys=True)
            times = {tuple(time[:3]): time for time in (*merged.get(key, row)["times"], *row["times"])}
            merged[key] = row | {"times": list(times.values())}
        lines = [json.dumps(line, separators=(",", ":")) + "\n" for line in (header, *merged.values())]
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, "".join(lines))
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError) as error:
        raise Error(f"{path} cannot be added to ({error}); move it away first") from None
    return len(merged)
