"""Reads a run's record: where the time went, and what each line was doing."""

import ast
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property

from precadvisor.core.effects import CONNECTS, READS, STARTS, WRITES
from precadvisor.scripts import names
from precadvisor.scripts.record import IMPORTING, TRAINING, WAITING, Line, Record, Stack, Types
from precadvisor.scripts.source import Region, SourceFile, Span, Statement

IN_CHILDREN = "in child processes"
_ACTIVITIES = {
    READS: "reading files",
    WRITES: "writing files",
    CONNECTS: "on the network",
    STARTS: IN_CHILDREN,
}


def place_of(line: Line) -> str:
    """Return a line as in "script.py:12"."""
    return f"{os.path.basename(line[0])}:{line[1]}"


class Profile:
    """The time of each stack of the user's lines, with their parsed files."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.files = {
            path: SourceFile(path, data, is_main=path == record.main_file)
            for path, data in record.sources.items()
        }
        # By stack, and by what it did if that was not computing.
        self.seconds: dict[tuple[Stack, str], float] = defaultdict(float)
        for (stack, activity), seconds in record.seconds.items():
            self.seconds[stack, self._activity(stack, activity)] += seconds
        self._move_gpu_time()
        self.total = sum(self.seconds.values()) or 1e-9
        self.wall_seconds = self.total + record.exit_seconds  # As `time python script.py` would give it.
        self.computing = Counter({stack: s for (stack, activity), s in self.seconds.items() if not activity})

    def _move_gpu_time(self) -> None:
        """Give each line the time that a GPU spent on its work, and take it from the lines that waited."""
        for stack, extra in self.record.gpu_seconds.items():
            own = [key for key in self.seconds if key[0] == stack]
            if extra > 0:
                self.seconds[stack, ""] += extra
            elif total := sum(self.seconds[key] for key in own):
                for key in own:
                    self.seconds[key] *= max(1 + extra / total, 0)

    def _activity(self, stack: Stack, sampled: str) -> str:
        """Return what a call stack's innermost line was doing, such as "reading files", or "" if computing.

        `sampled` is the activity that the sampling profiler saw, which the line's side effects refine.
        """
        if not stack or sampled == IMPORTING:
            return IMPORTING
        if sampled == WAITING:
            return IN_CHILDREN if STARTS in self.record.effects.values() else WAITING
        statement = self.statement(stack[-1])
        effect = self.record.effects.get(stack) or names.effect_by_name(statement.parts)
        sleeps = any(names.called_name(call) in ("sleep", "input") for call in statement.calls)
        return WAITING if sleeps else sampled or _ACTIVITIES.get(effect or "", "")

    def statement(self, line: Line) -> Statement:
        """Return the statement that starts at a line."""
        return self.files[line[0]].by_line[line[1]]

    @cached_property
    def regions(self) -> dict[tuple[Span, str], Region]:
        """The code regions seen during the run, keyed by their line range and by how they are replayed."""
        found = {}
        for span, kind in self.record.regions:
            first = self.statement(span[:2])
            options = [first.step] if kind == TRAINING else [*first.regions, Region([first])]
            found[span, kind] = next(each for each in options if each and each.span == span)
        return found

    def stacks_in(self, region: Region) -> set[Stack]:
        """Return the sampled call stacks that pass through a code region, leaving out I/O and waiting."""
        return {stack for stack in self.computing if region.depth_in(stack) is not None}

    def seconds_of(self, stacks: Iterable[Stack]) -> float:
        """Return the time for which the stacks were computing."""
        return sum(self.computing[stack] for stack in stacks)

    @cached_property
    def own_seconds(self) -> Counter[Line]:
        """The time for which each line was computing, without the user's functions that it called."""
        found = Counter[Line]()
        for stack, seconds in self.computing.items():
            found[stack[-1]] += seconds
        return found

    def types_of(self, line: Line) -> Types | None:
        """Return the precision, array library and device that a source line computed with, or None.

        A line that calls `backward` gets those of its forward pass.
        """
        statement, types = self.statement(line), self.record.types
        if "backward" in map(names.called_name, statement.calls):
            steps = [each for each in self.regions.values() if statement in each.updates]
            line = steps[0].span[:2] if steps else line
        return types.get(line)

    @property
    def seconds_after_imports(self) -> float:
        """The time of the run, less that of its imports."""
        return self.total * (1 - self.share_of(IMPORTING))

    def share_of(self, activity: str) -> float:
        """Return the share of the run that went to an activity."""
        return sum(seconds for (_, each), seconds in self.seconds.items() if each == activity) / self.total

    def functions_under(self, nodes: Iterable[ast.AST]) -> list[Statement]:
        """Return the definitions of the user's functions that the nodes may call, going by names alone."""
        found: list[Statement] = []
        waiting = list(nodes)
        while waiting:
            used = {getattr(x, "id", None) or getattr(x, "attr", None) for x in ast.walk(waiting.pop())}
            new = [
                each for name in used for each in self._definitions.get(str(name), ()) if each not in found
            ]
            found += new
            waiting += [each.node for each in new]
        return found

    @cached_property
    def _definitions(self) -> dict[str, list[Statement]]:
        """The definitions of all the user's functions, by name. A constructor goes by its class's."""
        found: dict[str, list[Statement]] = {}
        for file in self.files.values():
            for node, statement in file.by_node.items():
                if isinstance(node, ast.FunctionDef):
                    owner = statement.function if node.name in ("__init__", "__call__") else None
                    found.setdefault(getattr(owner.node if owner else node, "name", ""), []).append(statement)
        return found
