"""The flags that make up a question, shared by the commands that take one."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer

from precadvisor.api.question import parse_question
from precadvisor.libraries import LIBRARIES
from precadvisor.workloads.fields import FIELDS, Field
from precadvisor.workloads.question import DEFAULT_TOLERANCE, Question

Command = TypeVar("Command", bound=Callable[..., None])


def _flag(field: Field) -> inspect.Parameter:
    """Build the typer option for one field of a request for advice, such as `--shape`.

    Values stay text, so that the command line and Python share one parser and its messages.
    """
    switch = field.kind.json is bool
    kind: Any = bool if switch else list[str] | None if field.kind.json == list[str] else str | None
    choices = LIBRARIES if field.name == "libraries" else field.kind.choices
    option = typer.Option(
        f"--{field.flag}",
        metavar=None if switch else field.kind.metavar,
        help=field.help.format(
            choices=", ".join(choices), default=field.default, tolerance=DEFAULT_TOLERANCE
        ),
        show_default=False,
        autocompletion=(lambda: list(choices)) if choices else None,
    )
    default = False if switch else None
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


def takes_question(command: Command) -> Command:
    """Decorate a CLI command with the options that describe a workload, which it receives as `**flags`.

    The command's own parameters replace any options of the same name.
    """
    own = [p for p in inspect.signature(command).parameters.values() if p.kind is p.KEYWORD_ONLY]
    shared = [_flag(f) for f in FIELDS.values() if f.local and f.name not in {p.name for p in own}]
    command.__signature__ = inspect.Signature([*shared, *own])  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in (*shared, *own)}
    return command


def given_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Return only the command-line options that the user set, as keyword arguments for the Python API."""
    given = {name: tuple(value) if isinstance(value, list) else value for name, value in flags.items()}
    return {name: value for name, value in given.items() if value not in (None, False, ())}


def question_from(flags: dict[str, Any]) -> Question:
    """Parse command-line options into a `Question`: the workload to advise on, and its constraints."""
    return parse_question(**given_flags(flags))
