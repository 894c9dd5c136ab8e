"""Names for the numbers in a Jetson's system files."""

from precadvisor.core.resources import DATABASE, read_toml

_PATH = DATABASE / "jetson_releases.toml"


def jetpack_of(l4t: str) -> str | None:
    """Return the JetPack release for a version of Linux for Tegra, or None."""
    rows = read_toml(_PATH)["release"]
    return next((row["jetpack"] for row in rows if f"{l4t}.".startswith(f"{row['l4t']}.")), None)


def module_named_in(text: str) -> str | None:
    """Return the Jetson module whose part number is in the text, or None."""
    return next((row["name"] for row in read_toml(_PATH)["module"] if row["part"] in text), None)
