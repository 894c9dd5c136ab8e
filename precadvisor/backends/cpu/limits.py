"""The processor time and memory that Linux's control groups allow this process."""

import re
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath

ReadFile = Callable[[str], str]  # Gives "" for a file that cannot be read.


def thread_quota(read: ReadFile) -> int | None:
    """Return how many threads the cgroup's CPU quota allows, or None if it has none.

    It is rounded down, because threads that exceed the quota are all stopped until the next period.
    """
    shares = []
    for folder in _groups(read, "cpu"):
        old_style = f"{read(f'{folder}/cpu.cfs_quota_us')} {read(f'{folder}/cpu.cfs_period_us')}"
        match (read(f"{folder}/cpu.max") or old_style).split():
            case [quota, period] if _is_number(quota) and _is_number(period) and int(period):
                shares.append(int(quota) // int(period))
    return max(1, min(shares)) if shares else None


def memory_limit(read: ReadFile) -> int | None:
    """Return the cgroup's memory limit in bytes, or None if it has none."""
    limits = [
        read(f"{folder}/{name}").strip()
        for folder in _groups(read, "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    return min((int(limit) for limit in limits if _is_number(limit)), default=None)


def _is_number(text: str) -> bool:
    """Return whether the text is an unsigned integer of at most 20 digits."""
    return text.isdecimal() and len(text) <= 20


def _groups(read: ReadFile, controller: str) -> Iterator[PurePosixPath]:
    """Yield the folders of this process's cgroups and of their parents, whose limits also apply."""
    paths: dict[str, PurePosixPath] = {}
    for line in read("/proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(group))
    for root, mount, key in _mounts(read, controller):
        path = paths.get(key, root)
        # A container may see only its own group, under the path that the host knows it by.
        inside = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
        yield from (mount / folder for folder in (inside, *inside.parents))


def _mounts(read: ReadFile, controller: str) -> list[tuple[PurePosixPath, PurePosixPath, str]]:
    """Return each cgroup mount's root group, its mount point, and its key in /proc/self/cgroup."""
    mounts = []
    for line in read("/proc/self/mountinfo").splitlines():
        match line.split():
            case [_, _, _, root, point, *_, "-", "cgroup2", _, _]:
                mounts.append((root, point, ""))
            case [_, _, _, root, point, *_, "-", "cgroup", _, options] if controller in options.split(","):
                mounts.append((root, point, controller))
    usual = [("/", "/sys/fs/cgroup", ""), ("/", f"/sys/fs/cgroup/{controller}", controller)]
    return [(_mount_path(root), _mount_path(point), key) for root, point, key in mounts or usual]


def _mount_path(text: str) -> PurePosixPath:
    """Decode a path from mountinfo, which writes spaces and backslashes in octal."""
    return PurePosixPath(re.sub(r"\\(040|134)", lambda code: chr(int(code[1], 8)), text))
