import sys
from pathlib import Path

import platformdirs
import pytest

from precadvisor.core.user_files import NOWHERE, user_directory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems have other folders")


@pytest.mark.parametrize(
    ("kind", "usual"), [("cache", ".cache"), ("config", ".config"), ("data", ".local/share")]
)
@pytest.mark.parametrize("value", ["", "relative", "~/mine", "/else", "/else/"])
def test_only_an_absolute_xdg_variable_moves_the_users_folders(monkeypatch, kind, usual, value):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv(f"XDG_{kind.upper()}_HOME", value)
    assert user_directory(kind) == Path("/else" if "else" in value else f"/home/me/{usual}", "precadvisor")
    assert user_directory(kind) == getattr(platformdirs, f"user_{kind}_path")("precadvisor")


@pytest.mark.parametrize(("value", "folder"), [("", NOWHERE), ("/else", Path("/else/precadvisor"))])
def test_with_no_home_folder(monkeypatch, value, folder):
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.setenv("XDG_CACHE_HOME", value)
    assert user_directory("cache") == folder
