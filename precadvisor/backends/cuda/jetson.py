"""Reads a Jetson's device tree and sysfs, since NVML is absent or partial there."""

import re
from glob import glob
from pathlib import Path

from precadvisor.catalog.facts.jetson_releases import jetpack_of, module_named_in
from precadvisor.core.reading import read_system_file
from precadvisor.core.units import printable

# The first links to the second, but a container may be given either alone.
_DEVICE_TREES = ("proc/device-tree", "sys/firmware/devicetree/base")
_GPU_NODE = re.compile(r"gpu(-gpc-0)?$|g[pvab]1[01]b$")
_L4T = re.compile(r"R(\d+) \(release\), REVISION: (\d+(?:\.\d+)*)")


class Jetson:
    """A reader of a Jetson's files under `root`. A value that cannot be read is None."""

    def __init__(self, root: Path = Path("/")) -> None:
        """Prepare to read a Jetson's system files below `root`."""
        self._root = root

    def module(self) -> str | None:
        """Return the module's name, such as "Jetson AGX Xavier", or None on another machine."""
        compatible = self._device_tree("compatible")
        if "nvidia,tegra" not in compatible:
            return None
        # The model names the developer kit, which may hold another module than its own.
        named = module_named_in(compatible) or module_named_in(self._device_tree("nvidia,dtsfilename"))
        return named or printable(self._device_tree("model")) or None

    def jetpack(self) -> str | None:
        """Return the JetPack release."""
        found = _L4T.search(self._text("etc/nv_tegra_release"))
        return jetpack_of(f"{found[1]}.{found[2]}") if found else None

    def power_mode(self) -> str | None:
        """Return the name of the current nvpmodel mode, such as "MAXN"."""
        found = re.search(r"pmode:(\d{1,9})", self._text("var/lib/nvpmodel/status"))
        if not found:
            return None
        number = int(found[1])
        definition = rf"^[ \t]*<\s*POWER_MODEL\s+ID={number}\s+NAME=([\w.-]+)"
        named = re.search(definition, self._text("etc/nvpmodel.conf"), re.MULTILINE)
        return named[1] if named else f"mode {number}"

    def clock_hz(self) -> float | None:
        """Read the GPU's current clock frequency from devfreq."""
        return self._gpu_number("cur_freq")

    def max_clock_hz(self) -> float | None:
        """Return the highest GPU clock that the power mode allows."""
        return self._gpu_number("max_freq")

    def utilisation(self) -> float | None:
        """Read the GPU's load, as a fraction from 0 to 1."""
        return self._gpu_number("device/load", per_unit=1000)

    def temperature_celsius(self) -> float | None:
        """Read the temperature of the GPU's thermal zone."""
        for zone in self._folders("sys/class/thermal"):
            if self._text(f"{zone}/type").lower().startswith("gpu-therm"):
                return self._number(f"{zone}/temp", per_unit=1000)
        return None

    def _gpu_number(self, name: str, per_unit: int = 1) -> float | None:
        """Read a number from the GPU's devfreq folder, and divide it by `per_unit`."""
        node = next(filter(_GPU_NODE.search, self._folders("sys/class/devfreq")), None)
        return self._number(f"{node}/{name}", per_unit) if node else None

    def _device_tree(self, name: str) -> str:
        """Read a property of the device tree, or return ""."""
        return next(filter(None, (self._text(f"{tree}/{name}") for tree in _DEVICE_TREES)), "")

    def _folders(self, path: str) -> list[str]:
        """List the entries of a folder, relative to the root."""
        return sorted(glob(f"{path}/*", root_dir=self._root))

    def _number(self, path: str, per_unit: int) -> float | None:
        """Read a file that holds a whole number, and divide it by `per_unit`."""
        text = self._text(path).strip()
        # A sensor that is switched off reads −256 °C.
        return int(text) / per_unit if re.fullmatch(r"[0-9]{1,18}", text) else None

    def _text(self, path: str) -> str:
        """Read a file below the root, or return ""."""
        return read_system_file(self._root / path)


THIS_JETSON = Jetson()
