import ctypes
import sys
from functools import cache

import pytest

from precadvisor.trials.log import TrialLog


@cache
def _has_driver():
    for name in ("libcuda.so.1", "nvcuda.dll"):
        try:
            ctypes.CDLL(name)
        except OSError:
            continue
        return True
    return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_driver():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def usual_tf32():
    """Trials and snippets that run in this process set torch's TF32 switches, so put its defaults back."""
    yield
    if hasattr(sys.modules.get("torch"), "backends"):
        from precadvisor.libraries.torch.tf32 import _Switches, _write_switches

        _write_switches(_Switches(("highest", True), ["none", "tf32", "tf32", "none"]))


@pytest.fixture(autouse=True)
def store_folder(tmp_path_factory, monkeypatch):
    """Every test starts with an empty store of its own."""
    folder = tmp_path_factory.mktemp("store")
    monkeypatch.setenv("PRECADVISOR_CACHE_DIR", str(folder))
    monkeypatch.setenv("PRECADVISOR_DATA_DIR", str(tmp_path_factory.mktemp("data")))
    monkeypatch.setenv("PRECADVISOR_CONFIG", "")
    for name in ("PRECADVISOR_URL", "PRECADVISOR_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture
def keep_when_busy(monkeypatch):
    """A test machine is often busy, and tests of the store need their trials kept all the same."""
    keep = TrialLog.add

    def undisturbed(trials, setting, trial):
        keep(trials, setting, trial._replace(disturbance=None))

    monkeypatch.setattr(TrialLog, "add", undisturbed)
