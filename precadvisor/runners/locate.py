"""Finds libraries without importing them."""

import os
from collections.abc import Callable, Iterable
from functools import cache
from typing import TYPE_CHECKING

from precadvisor.core.trial import Installation

if TYPE_CHECKING:
    from ctypes import CDLL

    from precadvisor.core.devices import Device
    from precadvisor.runners.base import Library


def locate_package(module: str, *distributions: str) -> Installation | None:
    """Return a Python package's version and path without importing it, or None if it is not installed.

    `distributions` are other names that it may be installed under.
    """
    from importlib import metadata, util

    spec = util.find_spec(module)
    if spec is None or spec.origin is None:
        return None
    for name in (module, *distributions):
        try:
            return Installation(metadata.version(name), spec.origin)
        except metadata.PackageNotFoundError:
            continue
    # Built from source: the file's time stands in, so that a rebuild is measured again.
    return Installation(f"unknown-{os.stat(spec.origin).st_mtime:.0f}", spec.origin)


class _AbsentError(OSError):
    """The error for a shared library that is not on this machine."""

    pass


@cache
def load_nvidia(name: str) -> "CDLL":
    """Load one of NVIDIA's shared libraries, or raise OSError if it is missing or does not load."""
    import ctypes
    from ctypes.util import find_library

    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        path = load_nvidia_dynamic_lib(name).abs_path
    except RuntimeError as error:
        # pathfinder knows CUDA 12 and later; JetPack 4 and 5 have older libraries on the system's path.
        path = find_library(name) or _find_file(name)
        if path is None and not isinstance(error, DynamicLibNotFoundError) and name in str(error):
            raise OSError(str(error)) from None
    if path is None:
        raise _AbsentError(f"lib{name} was not found")
    return ctypes.CDLL(path)


def _find_file(name: str) -> str | None:
    """Search pip's NVIDIA wheels and LD_LIBRARY_PATH for a shared library.

    pathfinder reports a library as not found if it lacks a dependency, or is damaged and on the path.
    """
    import glob
    import site

    wheels = [os.path.join(glob.escape(folder), "nvidia", "*", "lib") for folder in site.getsitepackages()]
    listed = map(glob.escape, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)))
    files = (file for folder in (*wheels, *listed) for file in glob.glob(f"{folder}/lib{name}.so.*"))
    return next(files, None)


def locate_nvidia(name: str, read_version: Callable[["CDLL"], Iterable[int]]) -> Installation | None:
    """Return the version and path of one of NVIDIA's shared libraries, or None if it is missing.

    One that is present and does not load raises the loader's error.
    """
    try:
        library = load_nvidia(name)
    except (ImportError, _AbsentError):
        return None
    return Installation(".".join(map(str, read_version(library))), library._name, ("gpu",))


def version_properties(function: str, library: "CDLL") -> list[int]:
    """Return a library's major, minor and patch version, by calling its GetProperty function."""
    import ctypes

    numbers = [ctypes.c_int() for _ in range(3)]
    for index, number in enumerate(numbers):
        getattr(library, function)(index, ctypes.byref(number))
    return [number.value for number in numbers]


def install_hint(library: "Library", device: "Device", found: Installation | None) -> str:
    """Return the command that installs the library, or that replaces its build for another kind of device."""
    command = library.install_command(device)
    return reinstall_command(command) if found else command


def reinstall_command(install_command: str) -> str:
    """Turn an install command into one that replaces what is there, where pip would do nothing."""
    forced = install_command.replace("pip install ", "pip install --force-reinstall ")
    if "onnxruntime-gpu" in forced:  # The two packages overwrite each other's files.
        forced = f"pip uninstall -y onnxruntime && {forced}"
    return forced.replace("apt install ", "apt install --reinstall ")
