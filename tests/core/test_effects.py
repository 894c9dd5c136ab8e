"""The guard refuses what the user's code would do to the files, servers and processes that a test sets up."""

import os
import shutil
import socket
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import precadvisor
from precadvisor.core.effects import Refused, refusing_effects
from tests.optional import require_module


@pytest.mark.parametrize(
    "change",
    [
        lambda path: path.write_text("lost"),
        lambda path: open(path, "r+").close(),
        lambda path: np.save(path.with_name("new"), 1),
        lambda path: path.rename(path.with_name("spared") / "moved"),
        lambda path: sqlite3.connect(path.with_name("new")),
        lambda path: shutil.rmtree(path.parent),
        lambda path: subprocess.run([sys.executable, "-c", f"open({str(path)!r}, 'w')"]),
        Path.unlink,
    ],
)
def test_a_change_to_a_file_is_refused(tmp_path, change):
    (path := tmp_path / "file").write_text("kept")
    (tmp_path / "spared").mkdir()
    with refusing_effects(str(tmp_path / "spared")), pytest.raises(Refused):
        change(path)
    assert (sorted(os.listdir(tmp_path)), path.read_text()) == (["file", "spared"], "kept")


def test_torchs_own_writer_is_refused_too(tmp_path):
    require_module("torch")
    import torch

    with refusing_effects(), pytest.raises(Refused):
        torch.save(torch.ones(1), tmp_path / "weights.pt")
    assert os.listdir(tmp_path) == []


def test_a_connection_is_refused_only_within_the_block():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as client:
        with refusing_effects(), pytest.raises(Refused):
            client.connect(server.getsockname())
        client.connect(server.getsockname())


def test_reading_and_the_spared_folder_are_allowed(tmp_path):
    (tmp_path / "file").write_text("kept")
    with refusing_effects(str(tmp_path / "spared")):
        (tmp_path / "spared").mkdir()
        (tmp_path / "spared" / "copy").write_text((tmp_path / "file").read_text())
        assert (tmp_path / "spared" / "copy").read_text() == "kept"
        shutil.rmtree(tmp_path / "spared")
        Path(os.devnull).write_text("nothing")


def test_tune_refuses_a_function_that_writes(tmp_path):
    def logging(x):
        (tmp_path / "log").write_text("called")
        return np.exp(x)

    with pytest.raises(precadvisor.BadInput, match="writes a file"):
        precadvisor.tune(logging, [np.ones(3)])
    assert os.listdir(tmp_path) == []
