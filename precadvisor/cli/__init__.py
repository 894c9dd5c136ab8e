"""The command line: a thin front end over `api`."""

import atexit
import errno
import gc
import os
import sys
from importlib import import_module

import typer

from precadvisor.cli.streams import is_broken_pipe, prepare_streams
from precadvisor.core.errors import BadInput, Error
from precadvisor.core.units import printable
from precadvisor.core.version import __version__

# The module that holds each command, in the order of the help.
_MODULES = {
    "recommend": "recommend",
    "tune": "tune",
    "run": "run",
    "sweep": "sweep",
    "compare": "compare",
    "probe": "probe",
    "inspect": "inspect",
    "devices": "devices",
    "records": "records",
    "rules": "rules",
    "doctor": "doctor",
    "cache": "cache",
    "serve": "service",
    "labels": "service",
    "service": "service",
}
_EXAMPLES = """\
Examples:
  # Measure the best precision and library for an operation on this machine
  precadvisor recommend --workload fft2d --shape 1024x1024 --batch 4

  # Estimate it for a model on a GPU that you do not have
  precadvisor recommend --workload cnn --model resnet50 --device "RTX 4090"

  # Find what a lower precision would gain in your own program, unchanged
  precadvisor run script.py"""


def make_app(first_word: str = "") -> typer.Typer:
    """Build the typer app. If `first_word` is a command, only that one is loaded, to start faster."""
    app = typer.Typer(
        help="Which precision and which library should a workload use on a device?",
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(invoke_without_command=True)(_start)
    for name in [first_word] if first_word in _MODULES else _MODULES:
        command = getattr(import_module(f"precadvisor.cli.{_MODULES[name]}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            # Left to itself, click cuts each summary short at the end of the line.
            settings = getattr(command, "context_settings", None)
            app.command(short_help=command.__doc__, context_settings=settings)(command)
    return app


def _start(
    context: typer.Context, version: bool = typer.Option(False, "--version", help="Print the version.")
) -> None:
    """Print the version if it is asked for, or the help with examples if no command is given."""
    if version:
        print(f"precadvisor {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help(), _EXAMPLES, sep="\n\n")
        raise typer.Exit


def main() -> None:
    """Run the command line, and turn errors into one line on stderr and an exit status."""
    atexit.register(gc.freeze)  # Collecting garbage on the way out only keeps the user waiting.
    prepare_streams()
    try:
        status = make_app(*sys.argv[1:2])(prog_name="precadvisor", standalone_mode=False)
        print(end="", flush=True)  # Now, so that a full disk is reported here and not at exit.
    except Error as error:
        status = _fail(str(error), 2 if isinstance(error, BadInput) else 1)
    except (typer.Abort, KeyboardInterrupt):
        status = 130
    except OSError as error:
        if not (pipe_closed := is_broken_pipe(error)) and error.errno != errno.ENOSPC:
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python would try the rest again at exit.
        status = 1 if pipe_closed else _fail(f"cannot write the result: {error.strerror}", 1)
    except Exception as error:
        # Usage errors come from click, which typer exposes under no stable name.
        if not hasattr(error, "format_message"):
            raise
        status = _fail(f"{error.format_message()} See --help.", 2)
    sys.exit(status)


def _fail(message: str, status: int) -> int:
    """Print an error message, and return the exit status."""
    print(f"precadvisor: {printable(message)}", file=sys.stderr)
    return status
