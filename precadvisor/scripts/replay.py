"""Turns a region into a function that `tune` can take, and its captures into that function's samples."""

import ast
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from precadvisor.arrays.adapter import adopt_settings
from precadvisor.core.effects import refusing_effects
from precadvisor.scripts.names import read_first
from precadvisor.scripts.record import Capture
from precadvisor.scripts.source import Region
from precadvisor.tuning.functions.printing import JUDGES_PRINTS

OURS = "  # (replay)"  # It ends each line that is not the user's.
REPLAY_FILE, ROUNDS = "replay.py", "_rounds"
_DRAWS = re.compile(r"rand|normal|uniform|choice|bernoulli|multinomial")
_SEEDS = {"numpy": '__import__("numpy").random.seed(0)', "random": '__import__("random").seed(0)'}
_SLOW_SEEDS = {"torch": '__import__("torch").manual_seed(0)', "cupy": '__import__("cupy").random.seed(0)'}


@cache
def captured_values(path: str) -> dict[str, Any]:
    """Load a saved snapshot of the script's variables by name, and restore its array libraries' settings."""
    with open(path, "rb") as stream, refusing_effects():
        adopt_settings(pickle.load(stream))
        values: dict[str, Any] = pickle.load(stream)
    return values


def _captured_value(path: str, name: str) -> Any:
    """Return the variable `name` from the snapshot of the script's variables that is saved at `path`."""
    return captured_values(path)[name]


@dataclass
class _Deferred:
    """Stands for a captured variable, and becomes it in the worker that unpickles it."""

    path: str
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _captured_value, (self.path, self.name)


class Replay:
    """A region as the source of a function. It takes the variables that the region reads."""

    def __init__(self, region: Region, capture: Capture, shortened: list[int], libraries: set[str]) -> None:
        """Generate a function that runs a code region, taking the variables in `capture` as parameters.

        Loops at the `shortened` line numbers get an iteration limit. The random generators of `libraries` are
        seeded at each call.
        """
        self.region, self._capture, self._shortened = region, capture, shortened
        own = getattr(region.function.node, "name", "") if region.function else f"line_{region.first}"
        self.name = f"{own}_" if own in region.inputs else own
        lines = (
            f"lines {region.first} to {region.last}" if region.last > region.first else f"line {region.first}"
        )
        self.title = own if region.is_whole_function else f"the code at {lines}"
        self.results = [] if region.returns else sorted(region.outputs | region.printed)
        self.extra_indent = "" if region.statements[0].indent else "    "
        self.indent = region.statements[0].indent + self.extra_indent
        always = read_first(region.nodes)[1]
        start = [f"{name} = None" for name in self.results if name not in (*always, *capture.parameters)]
        start += [*_SEEDS.values(), *(_SLOW_SEEDS[name] for name in sorted(libraries & _SLOW_SEEDS.keys()))]
        start += [f"_round{line} = 0" for line in shortened]
        self._lines = [(region.first, f"{self.indent}{text}{OURS}\n") for text in start]
        self._add_body()

    def _add_body(self) -> None:
        """Append the user's lines to the generated function, adding a `break` to each loop with a limit."""
        file, ends = self.region.file, {}
        for line in self._shortened:
            first = file.by_node[file.by_line[line].node.body[0]]  # type: ignore[attr-defined]
            test = f"(_round{line} := _round{line} + 1) > {ROUNDS}[{line}]"
            ends[first.first] = f"{first.indent}if {test}: break{OURS}\n"
        for number in range(self.region.first, self.region.last + 1):
            for text in filter(None, (ends.get(number), file.lines[number - 1])):
                self._lines.append(
                    (number, self.extra_indent * bool(text.strip()) + text.rstrip("\n") + "\n")
                )
        if self.results:
            self._lines.append((self.region.last, f"{self.indent}return {', '.join(self.results)}\n"))

    @property
    def text(self) -> str:
        """The source of the generated function that wraps the user's statements."""
        parameters = [*self._capture.parameters, *([ROUNDS] if self._shortened else [])]
        return f"def {self.name}({', '.join(parameters)}):\n" + "".join(text for _, text in self._lines)

    def write(self, folder: Path) -> str:
        """Write the generated function to a file in `folder`, and return its "path:name" for `tune`.

        The file loads the function's globals from the saved snapshot of the script's variables.
        """
        loading = f"import {__name__} as _; globals().update(_.captured_values({self._capture.path!r}))\n"
        marking = f"{self.name}.{JUDGES_PRINTS} = True\n"
        (path := folder / REPLAY_FILE).write_text(loading + self.text + marking, encoding="utf-8")
        return f"{path}:{self.name}"

    def sample(self, capture: Capture, rounds: Mapping[int, float]) -> tuple[Any, ...]:
        """Return the generated function's arguments for one saved snapshot of the script's variables.

        `rounds` maps a loop's line number to its iteration limit.
        """
        values = [_Deferred(capture.path, name) for name in capture.parameters]
        return (*values, dict(rounds)) if self._shortened else tuple(values)

    def own_line(self, number: int) -> int:
        """Map a line number in the generated replay file to the line number in the user's file."""
        return self._lines[min(max(number - 3, 0), len(self._lines) - 1)][0]


def draws_random_numbers(nodes: list[ast.stmt]) -> bool:
    """Return whether the names in the nodes suggest that they use a random generator."""
    return any(_DRAWS.search(getattr(x, "attr", "")) for node in nodes for x in ast.walk(node))
