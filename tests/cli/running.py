"""The command line in this process, which spares each test Python's start-up."""

import io
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

import pytest

from precadvisor.cli import main


def run(*arguments):
    """The exit status, stdout and stderr."""
    with (
        patch("sys.argv", ["precadvisor", *map(str, arguments)]),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as stopped,
    ):
        main()
    return stopped.value.code or 0, out.getvalue(), err.getvalue()
