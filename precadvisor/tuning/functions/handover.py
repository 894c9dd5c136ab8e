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
from precadvisor.tuning.job import FunctionGlobals

_ARRAYS_FILE = "arrays.npz"


class TunedFunction(NamedTuple):
    source: str
    needs: FunctionGlobals

    @property
    def snippet(self) -> str:
        return _joined(self.needs.prelude, self.source)

    def function(self, advice: object, setting: Setting, *, check: bool) -> Any:
        """Its global values are copies, as they were when it was tuned."""
        text = _joined(self.needs.header, self.source)
        scope = pickle.loads(self.needs.pickled)  # Made by our own worker.
        file = f"<tuned {self.needs.name} {digest(text)[:8]}>"
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file  # For tracebacks.
        exec(compile_source(text, file), scope)
        return scope[self.needs.name]

    def write(self, advice: object, setting: Setting, folder: Path) -> None:
        needs, loading = self.needs, []
        if needs.objects:
            raise NoAnswer(
                f"{needs.name} uses {join_words(needs.objects)}, which no saved file can hold. "
                "Put the snippet into your own program."
            )
        if needs.loaders:
            (folder / _ARRAYS_FILE).write_bytes(needs.archive)
            homes = {loader.partition(".")[0] for loader in needs.loaders.values()} & {"torch", "cupy"}
            loading = [f"import {home}" for home in ("os", "numpy", *homes)]
            path = f'os.path.join(os.path.dirname(__file__), "{_ARRAYS_FILE}")'
            loading += ["", f"with numpy.load({path}) as _arrays:"]
            loading += [f"    {name} = {loader}" for name, loader in needs.loaders.items()]
        entry = f"def load():\n    return {needs.name}\n"
        if needs.name == "load":
            entry = "_tuned = load\n\n\ndef load():\n    return _tuned\n"
        text = _joined("from __future__ import annotations", needs.header, "\n".join(loading), self.source)
        (folder / RUN_FILE).write_text(f"{text}\n\n{entry}", encoding="utf-8")


def _joined(*parts: str) -> str:
    """Two blank lines come before a function."""
    text = ""
    for part in filter(None, parts):
        text += ("\n\n\n" if part.startswith(("def ", "@")) else "\n\n") * bool(text) + part
    return text
