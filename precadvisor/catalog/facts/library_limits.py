"""What a library's releases can do, and on which GPUs."""

from typing import Any

from precadvisor.core.resources import DATABASE, read_toml


def library_limit(name: str) -> dict[str, Any]:
    """Return which library versions or GPUs support a feature, such as "cupy_bf16" or "torch_compile".

    The result is the table of that name in library_limits.toml.
    """
    row: dict[str, Any] = read_toml(DATABASE / "library_limits.toml")[name]
    return row
