"""Groups a function's operations into the steps that its author sees: statements, and calls in long ones."""

import ast
import os
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence

from precadvisor.arrays.values import is_array, spec_of
from precadvisor.core.precisions import accuracy_rank
from precadvisor.core.results import Finding, Step
from precadvisor.core.units import join_words, printable
from precadvisor.tuning.functions.operations import Operation, Source
from precadvisor.tuning.functions.program import GLOBAL
from precadvisor.tuning.functions.state import NUMBERS, State, type_of
from precadvisor.tuning.functions.tracer import Observation
from precadvisor.tuning.ranges import ValueRange, largest_magnitude
from precadvisor.tuning.report import MatrixCall, StepDetail
from precadvisor.tuning.request import TuningRequest

_MOST_DESCRIBED = 12


class Steps:
    """A function's named steps in running order, each a group of its operations."""

    def __init__(self, source: Source, seen: Mapping[int, Observation], reached: Container[int]) -> None:
        """Group the operations in `seen` by statement, or by call in a long statement, and name each group.

        `seen` has those that gave floating-point arrays, by index, and `reached` has all that ran.
        """
        self._operations, self._seen, self._reached = source.operations, seen, reached
        groups: dict[ast.AST, list[int]] = {}
        for index in seen:
            if (operation := source.operations[index]).is_a_step:
                groups.setdefault(operation.call or operation.statement, []).append(index)
        order = list(seen)
        self._groups: dict[str, list[int]] = {}
        counts: Counter[str] = Counter()
        for group in sorted(groups.values(), key=lambda group: order.index(group[-1])):
            counts[name := source.operations[group[-1]].step_name] += 1
            self._groups[name if counts[name] == 1 else f"{name}#{counts[name]}"] = group

    def details(
        self,
        precisions: Mapping[int, str],
        movable: Container[int],
        problems: Mapping[int, str],
        ranges: Mapping[int, ValueRange],
    ) -> tuple[StepDetail, ...]:
        """Return a report row for each statement of the user's function, or each call in a long statement.

        A row shows the highest precision and the largest value range among its operations. The arguments are
        by operation index: `movable` has those that can be cast, and `problems` diagnoses such as "overflow".
        """
        steps = []
        for name, group in self._groups.items():
            operation, value_range = self._operations[group[-1]], max(ranges[index] for index in group)
            file = operation.definition.file
            computing = [i for i in group if i in movable or self._operations[i].writes]
            used = {precisions[index] for index in computing or group}
            step = Step(
                name=name,
                file=file,
                line=operation.line if file else None,
                precision="tf32" if used == {"tf32", "fp32"} else min(used, key=accuracy_rank),
                max_abs=value_range.largest,
                problem=next((problem for index, problem in problems.items() if index in group), None),
            )
            steps.append(StepDetail(step, _text_of(operation), value_range, tuple(self._matrix_calls(group))))
        return tuple(steps)

    def _matrix_calls(self, group: Sequence[int]) -> Iterator[MatrixCall]:
        """Yield the name, precision and sizes of each real matrix-vector or matrix-matrix operation.

        `group` has the indices of the operations to look at.
        """
        for index in group:
            seen = self._seen[index]
            if [*map(len, seen.shapes)] in ([2, 1], [2, 2]) and not any(s.is_complex for s in seen.specs):
                (m, k), (_, n, *_) = seen.shapes[0], (*seen.shapes[1], 1)
                yield MatrixCall(self._operations[index].verb, seen.own, m, n, k)

    def unreached(self) -> list[Finding]:
        """Return a warning if there are operations in a branch that no sample took."""
        reached = {each.statement for index, each in enumerate(self._operations) if index in self._reached}
        missed = [
            f"{os.path.basename(each.definition.file or '')}:{each.line}"
            for each in self._operations
            if each.kind != "entry" and each.statement not in reached
            if not isinstance(each.statement, ast.Raise | ast.Assert)
        ]
        if not (places := list(dict.fromkeys(missed))):
            return []
        listed = join_words(places if len(places) <= 3 else [*places[:3], f"{len(places) - 3} more lines"])
        message = f"No sample reached {listed}, so the snippet is not verified there."
        return [Finding("lines-not-run", "warning", message, "Add a sample that does.")]


def describe_samples(states: Sequence[State], request: TuningRequest, *, is_method: bool) -> str:
    """Return a comment for the tuned code, with its tolerance and the inputs that it was verified on.

    `states` has each sample's arguments and globals, whose dtypes, shapes and magnitudes are listed.
    """
    described = []
    for path, value in states[0].items():
        name, values = path.removeprefix(GLOBAL), [state[path] for state in states if path in state]
        if isinstance(value, NUMBERS):
            numbers = dict.fromkeys(f"{x:g}" if isinstance(x, float) else str(x) for x in values)
            described.append(f"{name} = {join_words(list(numbers), 'or')}")
        elif is_array(value) and spec_of(value):
            largest = max(largest_magnitude(x) for x in values if spec_of(x))
            shape = f" {tuple(value.shape)}" if hasattr(type(value), "shape") else ""
            described.append(f"{name}: {type_of(value)[1]}{shape}, up to {largest:.3g}")
    more = ["..."] if len(described) > _MOST_DESCRIBED else []
    verdict = f"Verified to an error of {request.tolerance:g} ({request.metric.name})"
    lines = [f"{verdict}, only for calls like these:" if described else f"{verdict}."]
    lines += [f"- {line}" for line in (*described[:_MOST_DESCRIBED], *more)]
    lines += ["It takes the object as its first argument."] if is_method else []
    return "\n".join(f"# {printable(line)}" for line in lines)


def _text_of(operation: Operation) -> str:
    """Return, on one line, the source of an operation's statement, or of its call in a long statement."""
    text = ast.get_source_segment(operation.definition.text, operation.call or operation.statement) or ""
    return " ".join((text.partition("\n")[0] if hasattr(operation.statement, "body") else text).split())
