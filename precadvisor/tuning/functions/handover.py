"""A tuned function as text, as a callable and as a saved folder."""

import linecache
import pickle
from pathlib import Path
from typing import Any, NamedTuple

from precadvisor.core.digest import digest
from precadvisor.core.errors import NoAnswer
from precadvisor.core.setting import Setting
from precadvisor.core.units import join_words
from precadvisor.runners.saved import RUN_FILE
from precadvisor.tuning.functions.operations import compile_source
from precadvisor.tuning.report import FunctionGlobals

_ARRAYS_FILE = "arrays.npz"


class TunedFunction(NamedTuple):
    """Hands over a function's rewritten source together with its global values."""

    source: str
    globals: FunctionGlobals

    @property
    def snippet(self) -> str:
        """The source with its imports and constants, to paste into the user's program."""
        return _join_code(self.globals.prelude, self.source)

    def function(self, advice: object, setting: Setting, *, check: bool) -> Any:
        """Compile and return the function. Its globals are copies, as they were when it was tuned."""
        text = _join_code(self.globals.header, self.source)
        scope = pickle.loads(self.globals.pickled)  # Made by our own worker.
        file = f"<tuned {self.globals.name} {digest(text)[:8]}>"
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file  # For tracebacks.
        exec(compile_source(text, file), scope)
        return scope[self.globals.name]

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
        text = _join_code(
            "from __future__ import annotations", captured.header, "\n".join(loading), self.source
        )
        (folder / RUN_FILE).write_text(f"{text}\n\n{entry}", encoding="utf-8")


def _join_code(*parts: str) -> str:
    """Join pieces of code with one blank line, or with two before a function."""
    text = ""
    for part in filter(None, parts):
        if text:
            text += "\n\n\n" if part.startswith(("def ", "@")) else "\n\n"
        text += part
    return text
