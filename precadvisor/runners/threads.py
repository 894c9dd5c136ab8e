"""The number of threads for a model's runtime. Snippets and saved folders hold a copy of this code."""

import os
from pathlib import Path


def usable_threads() -> int:
    """Return the number of CPUs that this process is limited to, or 0, which lets the runtime choose.

    By default a runtime counts all of the host's cores, and a container's quota then throttles it.
    """
    limits = [len(os.sched_getaffinity(0))] if hasattr(os, "sched_getaffinity") else []
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", f).read_text() for f in files).split())
        except (OSError, ValueError):  # There is no such file, or the quota is "max".
            continue
        if quota > 0:
            limits.append(max(quota // period, 1))
    return min((limit for limit in limits if limit < (os.cpu_count() or 0)), default=0)
