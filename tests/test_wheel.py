"""The built wheel, away from the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from precadvisor import __version__
from tests.optional import require_module

ROOT = Path(__file__).parents[1]
PLACES = {"precadvisor": "precadvisor", "database": "precadvisor/database", "probes": "precadvisor/probes"}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    require_module("hatchling")
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site-packages")
    return folder / "site-packages"


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix() for path in paths}


def test_it_holds_every_file_under_one_name(unpacked):
    wanted = {f"{place}/{name}" for source, place in PLACES.items() for name in files_in(ROOT / source)}
    assert {name for name in files_in(unpacked) if ".dist-info/" not in name} == wanted
    assert "precadvisor/py.typed" in wanted


def test_it_measures_and_has_a_version_and_completion(unpacked, tmp_path):
    def python(*arguments, **variables):
        environment = os.environ | {"PYTHONPATH": str(unpacked)} | variables
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment, text=True)

    assert python("-c", "from precadvisor.core.resources import PROBES; print(PROBES)").startswith(
        str(unpacked)
    )
    question = ("recommend", "--workload", "fft1d", "--shape", "64", "--library", "numpy")
    answer = python("-m", "precadvisor", *question)
    assert ("measured" in answer, "Could not" in answer) == (True, False)
    assert "np.fft" in python("-m", "precadvisor", *question, "--code")
    assert python("-m", "precadvisor", "--version") == f"precadvisor {__version__}\n"
    typed = {"_PRECADVISOR_COMPLETE": "complete_bash", "COMP_WORDS": "precadvisor doc", "COMP_CWORD": "1"}
    assert python("-m", "precadvisor", **typed) == "doctor\n"
    typed |= {"COMP_WORDS": "precadvisor sweep --workload c", "COMP_CWORD": "3"}
    assert python("-m", "precadvisor", **typed).split() == ["conv1d", "conv2d", "cnn"]
