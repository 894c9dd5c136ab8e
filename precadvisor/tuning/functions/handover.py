"""A tuned function as text, as a callable and as a saved folder."""

import functools
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from precadvisor.core.errors import NoAnswer
from precadvisor.core.setting import Setting
from precadvisor.core.units import join_words
from precadvisor.runners.saved import RUN_FILE
from precadvisor.tuning.functions.checking import CheckedFunction
from precadvisor.tuning.functions.compiled import CompiledSource
from precadvisor.tuning.functions.global_values import header_of
from precadvisor.tuning.functions.program import Program, as_one_step
from precadvisor.tuning.report import FunctionGlobals
from precadvisor.tuning.samples import SampleCall
from precadvisor.workloads.pickling import unpickled

_ARRAYS_FILE = "arrays.npz"


class TunedFunction(NamedTuple):
    """Hands over a function's rewritten source together with its global values."""

    source: str
    globals: FunctionGlobals
    program: Program | None  # The caller's own, unless only the worker has imported it.
    error: Callable[[Any, Any], float]  # Of a call's outputs, against the accurate version's.
    is_original: bool
    wide_source: str | None  # The accurate version, where the original is not accurate.

    @property
    def snippet(self) -> str:
        """The source with its imports and constants, to paste into the user's program."""
        return _join_code(header_of(self.globals, self.source), self.globals.comment, self.source)

    def function(self, advice: Any, setting: Setting, *, check: bool) -> Any:
        """Return the tuned function, with the original's signature. It reads the globals at each call."""
        captured = self.globals
        program = self.program or unpickled(captured.program)  # Made by our own worker.
        if self.is_original:
            return program.whole
        modules = {alias: import_module(name) for name, alias in captured.aliases.items()}
        program = program._replace(values=modules | program.values)
        if check:
            error = None if self.source == self.wide_source else self.error
            run: Callable[..., Any] = CheckedFunction(
                program,
                captured.verified,
                self.source,
                advice.tolerance,
                error=error,
                wide_source=self.wide_source,
            )
        else:
            run = functools.partial(
                _run_unchecked, program, program.bound, CompiledSource(self.source, program)
            )

        @functools.wraps(program.whole, updated=())
        def tuned(*args: Any, **kwargs: Any) -> Any:
            return run(*args, **kwargs)

        return tuned

    def write(self, advice: object, setting: Setting, folder: Path) -> None:
        """Write run.py and the global arrays. Raise `NoAnswer` if a global cannot be saved."""
        captured, loading = self.globals, []
        if captured.objects:
            raise NoAnswer(
                f"{captured.name} uses {join_words(captured.objects)}, which no saved file can hold. "
                "Put the snippet into your own program."
            )
        if captured.loaders:
            (folder / _ARRAYS_FILE).write_bytes(captured.archive)
            loading = [f"import {module}" for module in dict.fromkeys(["os", "numpy", *captured.modules])]
            path = f'os.path.join(os.path.dirname(__file__), "{_ARRAYS_FILE}")'
            loading += ["", f"with numpy.load({path}) as _arrays:"]
            loading += [f"    {name} = {loader}" for name, loader in captured.loaders.items()]
        entry = f"def load():\n    return {captured.name}\n"
        if captured.name == "load":
            entry = "_tuned = load\n\n\ndef load():\n    return _tuned\n"
        header = "from __future__ import annotations", header_of(captured, self.source), "\n".join(loading)
        text = _join_code(*header, captured.comment, self.source)
        (folder / RUN_FILE).write_text(f"{text}\n\n{entry}", encoding="utf-8")


def program_as_tuned(program: Program | None, captured: FunctionGlobals, calls: Sequence[SampleCall]) -> Any:
    """Return the user's function in the form that was tuned: as it is, or inside a one-line wrapper.

    The wrapper is used if `captured`, from the worker process, says that the source could not be traced.
    """
    return as_one_step(program, captured.one_step, calls) if program and captured.one_step else program


def _run_unchecked(
    program: Program, bound: tuple[Any, ...], source: CompiledSource, /, *args: Any, **kwargs: Any
) -> Any:
    """Call the tuned function with the current globals and no accuracy check. `bound` holds any `self`."""
    return source.given(program.current_values())(*bound, *args, **kwargs)


def _join_code(*parts: str) -> str:
    """Join pieces of code with one blank line, or with two before a function."""
    text = ""
    for part in filter(None, parts):
        if text:
            text += "\n\n\n" if part.startswith(("def ", "@")) else "\n\n"
        text += part
    return text
