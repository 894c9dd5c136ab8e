"""Writes a systemd unit and a Kubernetes manifest that run the daemon."""

import re
import sys
from pathlib import Path

from precadvisor.api.remote.hosts import is_loopback
from precadvisor.core.errors import BadInput
from precadvisor.core.templates import render_template
from precadvisor.core.units import quote

_HERE = Path(__file__).parent
# Without render, CUDA on JetPack 6 fails with error 801: https://github.com/NVIDIA/NemoClaw/pull/7762
_GPU_GROUPS = ("video", "render")


def systemd_unit(host: str, port: int, python: str = sys.executable, *, tls_elsewhere: bool = False) -> str:
    """Return the text of a systemd unit that runs the daemon with this Python.

    `tls_elsewhere` says that a proxy provides TLS, so the daemon may serve plain HTTP.
    """
    if not re.fullmatch(r"[A-Za-z0-9:][A-Za-z0-9:.-]*", host):
        raise BadInput(f"the host is an address or a name, such as 0.0.0.0, not {quote(host)}")
    if not python.isprintable() or set(python) & set("\"'\\$"):
        raise BadInput(f"systemd cannot run {quote(python)}; install precadvisor under a plainer path")
    return render_template(
        _HERE / "precadvisor.service.tmpl",
        python=python,
        host=host,
        port=port,
        exposed=not is_loopback(host),
        tls_elsewhere=tls_elsewhere,
        groups=[name for name in _GPU_GROUPS if _has_group(name)],
    )


def _has_group(name: str) -> bool:
    """Return whether the user group exists. systemd will not start a unit that names a missing one."""
    try:
        import grp

        grp.getgrnam(name)
    except (ImportError, KeyError):
        return False
    return True


def kubernetes_manifest(
    image: str, port: int, runtime_class: str | None = "nvidia", *, tls_elsewhere: bool = False
) -> str:
    """Return the YAML of a DaemonSet that runs the daemon from an image.

    `tls_elsewhere` says that a proxy provides TLS, so the daemon may serve plain HTTP.
    """
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_./:@-]*", image):
        raise BadInput(f"an image is named like registry.example/precadvisor:1, not {quote(image)}")
    if runtime_class and not re.fullmatch(r"[a-z]([a-z0-9.-]*[a-z0-9])?", runtime_class):
        raise BadInput(f"a runtime class is named like nvidia or nvidia-cdi, not {quote(runtime_class)}")
    return render_template(
        _HERE / "daemonset.yaml.tmpl",
        image=image,
        port=port,
        runtime_class=runtime_class,
        tls_elsewhere=tls_elsewhere,
    )
