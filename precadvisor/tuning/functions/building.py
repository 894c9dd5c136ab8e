"""Puts together the source of a tuned function: its helpers, its body with the casts, and its edges."""

from functools import partial
from typing import Any

from precadvisor.arrays.values import spec_of
from precadvisor.core.errors import Error
from precadvisor.tuning.functions.casting import Casting
from precadvisor.tuning.functions.edges import Edges
from precadvisor.tuning.functions.editing import Editor
from precadvisor.tuning.functions.rewriting import Rewriting
from precadvisor.tuning.functions.traced import Traced


class Builder:
    """Writes one version of a traced function."""

    def __init__(self, traced: Traced) -> None:
        self._traced, self._source = traced, traced.source

    def as_it_is(self) -> str:
        """Return the source of the user's function and its helpers, with no cast added."""
        return "\n\n".join(definition.text for definition in self._source.program.definitions)

    def source(self, casting: Casting) -> str:
        """Run the samples with `casting`, and return the user's source with the resulting casts written in.

        Raise `Error` if no one version would return the original's dtypes on every sample.
        """
        traced, source = self._traced, self._source
        rewriting = Rewriting(source, traced.seen, casting.precisions, traced.aliases)
        edges = Edges(traced.runs, self._copied(casting), traced.aliases, rewriting.new_name)
        repairs: list[list[str]] = []

        def look(sample: int, result: Any) -> None:
            repairs.append(edges.repairs(result, traced.runs.roots(sample), traced.expected(sample).types))

        for sample in range(traced.watched if source.branches else 1):
            casting.arguments = set(map(id, traced.runs.calls[sample].values))
            traced.run(casting, sample, look=partial(look, sample))
        if any(each != repairs[0] for each in repairs):
            raise Error("its results would not keep their types")
        *helpers, target = rewriting.pieces(casting.source_casts(), edges.paths)
        name = source.program.name
        if edges.paths or repairs[0]:
            body = rewriting.new_name(f"{name}_body")
            helpers.append(target.replace(f"def {name}(", f"def {body}(", 1))
            target = edges.function(source.target, body, repairs[0])
        if casting.uses_fp64 and (decorator := traced.adapter.fp64_decorator()):
            target = f"{decorator}\n{target}"
        return "\n\n".join([*helpers, target])

    def _copied(self, casting: Casting) -> dict[str, Any]:
        """Return the input arrays that a wrapper function must cast, as {"self.u": (old type, new type)}.

        A plain parameter that is only read is left out, as the function's own first lines cast it.
        """
        traced, found = self._traced, {}
        state, text = traced.runs.state(0), self._source.program.definitions[-1].text
        has_room = Editor(text).line_beside(self._source.target) is not None  # Not in a one-line `def`.
        for index, precision in casting.precisions.items():
            path = (operation := self._source.operations[index]).verb
            in_first_lines = has_room and path.isidentifier() and not traced.is_changed(path)
            if operation.kind != "entry" or in_first_lines:
                continue
            if (spec := spec_of(state[path])) and spec.precision != precision:
                found[path] = spec, spec.at(precision)
        return found
