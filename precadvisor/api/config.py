"""Finds and reads the config file, which the library, the command line and the daemon share."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from precadvisor.core.errors import BadInput
from precadvisor.core.memo import memoised
from precadvisor.core.reading import read_bytes
from precadvisor.core.user_files import user_directory

_SYSTEM_FILE = Path("/etc/precadvisor/config.toml")
LARGEST_BYTES = 2**20


class Config(NamedTuple):
    """The settings of the config file, or the defaults if there is none."""

    path: Path | None = None
    tolerance: float | None = None
    banned_precisions: Sequence[str] = ()
    banned_libraries: Sequence[str] = ()
    workloads: Sequence[Mapping[str, Any]] = ()  # Questions that the daemon keeps answered.
    token_hosts: Sequence[str] = ()
    ca_file: str | None = None

    @property
    def ca_path(self) -> Path | None:
        """The file of certificates to trust. A relative name starts from the config file's folder."""
        return self.path.parent / os.path.expanduser(self.ca_file) if self.path and self.ca_file else None

    @property
    def banned(self) -> tuple[str, ...]:
        """The banned precisions and libraries together."""
        return (*self.banned_precisions, *self.banned_libraries)

    def check_allowed(self, names: Iterable[str]) -> None:
        """Raise `BadInput` if any of these precisions or libraries is banned."""
        for name in names:
            if name in self.banned:
                raise BadInput(f"{name} is banned by the config file; ask for another, or lift the ban")


def load_config() -> Config:
    """Return the config, which is read once per process. Raises `BadInput` naming the file and key."""
    path = _find_file()
    return _read(path) if path else Config()


def _find_file() -> Path | None:
    """Return the path of the config file to use, or None if there is none."""
    if (chosen := os.environ.get("PRECADVISOR_CONFIG")) is not None:
        return Path(os.path.expanduser(chosen)) if chosen else None
    own = user_directory("config") / "config.toml"
    return next(filter(os.path.exists, (own, _SYSTEM_FILE)), None)


@cache
def _read(path: Path) -> Config:
    """Read and validate a config file."""
    try:
        with path.open("rb") as file:
            contents = read_bytes(file, LARGEST_BYTES, "a config file")
        # Loading pydantic takes longer than a whole stored answer, so the checked settings are kept.
        return Config(path, **memoised("config", contents.hex(), lambda: _validate(contents)))
    except (OSError, BadInput) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise BadInput(f"cannot use the config file {path}: {reason}") from None


def _validate(contents: bytes) -> dict[str, Any]:
    """Validate the file's contents with pydantic, which is imported only now."""
    from precadvisor.api.config_schema import check_config

    return check_config(contents)
