"""The user's own source with the casts added. Its comments and its layout stay."""

import ast
from collections import defaultdict
from collections.abc import Container, Mapping

from precadvisor.arrays.values import ArraySpec
from precadvisor.tuning.functions.casting import CALL, HELPER, RESULT, TYPE, SourceCast
from precadvisor.tuning.functions.editing import Editor
from precadvisor.tuning.functions.full_accuracy import REFINED, Helper
from precadvisor.tuning.functions.operations import Operation, Source, root_of
from precadvisor.tuning.functions.program import Definition
from precadvisor.tuning.functions.scopes import Scope
from precadvisor.tuning.functions.tracer import Observation

Site = tuple[int, int]  # An operation, and a place among its operands.
_REUSED, _MOSTLY_USED = 1.2, 0.5  # The values that its uses cast, over a variable's.


class Rewriting:
    """Writes a tracer's casts into the program's source, with as few of them as possible."""

    def __init__(
        self,
        source: Source,
        seen: Mapping[int, Observation],
        planned: Mapping[int, str],
        aliases: Mapping[str, str],
    ) -> None:
        """Prepare to edit casts into the source of each function.

        `seen` has each operation's original dtypes, and `planned` its new precision. `aliases` has the name
        under which each array library is imported.
        """
        self._source, self._seen, self._planned, self._aliases = source, seen, planned, aliases
        self._texts = {each: Editor(each.text, source.parents) for each in source.trees}
        self._scopes = {each: Scope(source.function(each), source.parents) for each in source.trees}
        self._taken = {*source.names, *source.program.values, *aliases.values()}
        self._constants: dict[tuple[str, ArraySpec], str] = {}

    def pieces(self, casts: Mapping[Site, SourceCast], copied: Container[str]) -> list[str]:
        """Write the casts into the source, and return it as blocks: global casts, helpers, the main function.

        The input arrays named in `copied` get no cast here, as a wrapper casts them.
        """
        left, operations = dict(casts), self._source.operations
        for site, cast in sorted(casts.items()):
            if operations[site[0]].kind == "entry":
                del left[site]
                if operations[site[0]].verb not in copied:
                    self._cast_argument(operations[site[0]].verb, cast)
        for definition, scope in self._scopes.items():
            for name in scope.parameters:
                self._cast_on_entry(definition, name, left)
        self._cast_once(left)
        for site, cast in sorted(left.items()):
            self._cast_at_site(site, cast)
        constants = [
            f"{new} = {name}{self._cast_source(spec)}\n" for (name, spec), new in self._constants.items()
        ]
        helpers = sorted({cast.helper for cast in casts.values() if cast.helper})
        return list(filter(None, ["".join(constants), *helpers, *map(str, self._texts.values())]))

    def _cast_argument(self, name: str, cast: SourceCast) -> None:
        """Add a line such as `x = x.astype(np.float32)` for a parameter, at the top of the tuned function."""
        definition = self._source.program.definitions[-1]
        place = self._texts[definition].line_beside(self._source.target)
        assert place
        new = (
            f"{self._dtype_source(cast.to)}({name})" if cast.to.scalar else name + self._cast_source(cast.to)
        )
        if name in self._source.optional:
            new = f'{new} if hasattr({name}, "dtype") else {name}'
        self._texts[definition].add_line(place, f"{name} = {new}")

    def _root(self, site: Site) -> ast.Name | None:
        """Return the variable behind the operand at (operation, position), such as `x` for `x[1:].T`."""
        return root_of(self._source.operations[site[0]].operands[site[1]]) if site[1] >= 0 else None

    def _cast_on_entry(self, definition: Definition, name: str, left: dict[Site, SourceCast]) -> None:
        """Cast a parameter once at the top of its function, if all its uses need the same precision.

        The casts that this replaces are removed from `left`, those still to be written.
        """
        scope, operations = self._scopes[definition], self._source.operations
        sites = {
            self._root((index, place)): (index, place)
            for index in self._seen
            for place in range(len(operations[index].operands))
        }
        used = [sites.get(use) for use in scope.uses(name)]
        used = [site for site in used if not (site in left and site and operations[site[0]].kind == "return")]
        fresh = [s for s in used if s and s in left and (left[s].only_arguments or not scope.stores(name))]
        wanted = {site and self._planned.get(site[0]) for site in used}
        place = self._texts[definition].line_beside(scope.function)
        if name in self._source.optional and scope.function is self._source.target:
            return  # Its default may be no array.
        if not (fresh and place and scope.is_steady(name) and (root := left[fresh[0]].root)) or root.scalar:
            return
        share = sum(left[site].values for site in fresh) / max(left[site].root_values or 1 for site in fresh)
        if wanted == {precision := left[fresh[0]].to.precision} and precision and share >= _MOSTLY_USED:
            idle = any(left[site].sometimes_idle for site in fresh) and not scope.stores(name)
            self._texts[definition].add_line(
                place, f"{name} = {name}{self._cast_source(root.at(precision), idle)}"
            )
            for site in fresh:
                del left[site]
            for index, _ in filter(None, used):  # An array that is made like it has its type already.
                if (
                    self._seen[index].takes_type
                    and self._seen[index].type_place is None
                    and not scope.stores(name)
                ):
                    left.pop((index, TYPE), None)

    def _cast_once(self, left: dict[Site, SourceCast]) -> None:
        """Replace repeated casts of a variable or global array with one copy, as in `x32 = x.astype(...)`.

        The casts that this replaces are removed from `left`, those still to be written.
        """
        groups: dict[tuple[Definition, str, ast.stmt | None, ArraySpec], list[Site]] = defaultdict(list)
        for site, cast in left.items():
            definition, root = self._source.operations[site[0]].definition, self._root(site)
            if root and cast.root and cast.to.precision and not cast.root.scalar:
                scope = self._scopes[definition]
                local = root.id in scope.parameters or scope.stores(root.id)
                binding = scope.binding(root) if local else None
                may_be_absent = binding is self._source.target and root.id in self._source.optional
                if (binding or not local) and scope.is_steady(root.id) and not may_be_absent:
                    groups[definition, root.id, binding, cast.root.at(cast.to.precision)].append(site)
        for (definition, name, binding, spec), sites in groups.items():
            text = self._texts[definition]
            if binding is None:
                if not all(scope.is_steady(name) for scope in self._scopes.values()):
                    continue
                new = self._constants.get((name, spec)) or self._new_name(name, spec)
                self._constants[name, spec] = new
            else:
                share = sum(left[site].values for site in sites) / max(
                    left[s].root_values or 1 for s in sites
                )
                if share < _REUSED or not (place := text.line_beside(binding)):
                    continue
                new, idle = self._new_name(name, spec), any(left[site].sometimes_idle for site in sites)
                text.add_line(place, f"{new} = {name}{self._cast_source(spec, idle)}")
            for site in sites:
                text.replace(self._root(site) or ast.Name(name), new)
                del left[site]

    def _cast_at_site(self, site: Site, cast: SourceCast) -> None:
        """Edit one cast into the source at `site`, an (operation index, operand position) pair.

        A negative position means the result, the `dtype` argument or the whole call. A call is replaced by
        SciPy's version or by a generated helper function, or is wrapped in a TF32 switch.
        """
        (index, place), operation = site, self._source.operations[site[0]]
        text, node = self._texts[operation.definition], operation.node
        if place == HELPER and (helper := self._seen[index].helper):
            return _call_helper(text, operation, helper)
        if place == CALL and cast.drop_in and isinstance(node, ast.Call):
            for key, value in cast.drop_in.added.items():
                text.add_keyword(node, f"{key}={value!r}")
            return text.replace(node.func, f"{self._aliases[cast.drop_in.module]}.{cast.drop_in.name}")
        if place == CALL and isinstance(node, ast.expr):
            return text.wrap(node, f"in_{cast.to.precision}(lambda: ", ")")
        if place == TYPE and (named := self._seen[index].type_place) is not None:
            return text.replace(operation.operands[named], self._dtype_source(cast.to))
        if place == TYPE and isinstance(node, ast.Call):
            return text.add_keyword(node, f"dtype={self._dtype_source(cast.to)}")
        node = node if place == RESULT else operation.operands[place]
        assert isinstance(node, ast.expr)
        method = self._cast_source(cast.to, cast.sometimes_idle)
        if cast.container and issubclass(cast.container, dict):
            return text.wrap(node, f"{{key: part{method} for key, part in (", ").items()}")
        if cast.container:
            ends = ("[", "]") if issubclass(cast.container, list) else ("tuple(", ")")
            return text.wrap(node, f"{ends[0]}part{method} for part in ", ends[1])
        return (
            text.wrap(node, f"{self._dtype_source(cast.to)}(", ")")
            if cast.to.scalar
            else text.wrap(node, "", method)
        )

    def _dtype_source(self, spec: ArraySpec) -> str:
        """Return the code for the spec's dtype, such as "np.float32"."""
        return f"{self._aliases[spec.library]}.{spec.type_name}"

    def _cast_source(self, spec: ArraySpec, sometimes_idle: bool = False) -> str:
        """Return the method call that casts an array to the spec, such as ".astype(np.float32)"."""
        alias = self._aliases.get(spec.library, spec.adapter.alias)
        return spec.adapter.cast_source(alias, spec.type_name, may_match=sometimes_idle)

    def _new_name(self, name: str, spec: ArraySpec) -> str:
        """Return an unused name for a variable's copy in another precision, such as `x32`."""
        ending = str(spec.precision).removeprefix("fp")
        new = f"{name}_{ending}" if spec.precision == "bf16" or name[-1].isdigit() else name + ending
        return self.new_name(new)

    def new_name(self, new: str) -> str:
        """Reserve and return an unused variable name: `new`, with underscores added if it is taken."""
        while new in self._taken:
            new += "_"
        self._taken.add(new)
        return new


def _call_helper(text: Editor, operation: Operation, helper: Helper) -> None:
    """Edit a matrix product or a solve in the source into a call of the replacement function `helper`.

    A solve's replacement gets the user's own solver as its first argument, to fall back on.
    """
    node = operation.node
    if isinstance(node, ast.BinOp):
        return text.call_in_place_of_matmul(node, helper.name)
    assert isinstance(node, ast.Call)
    if helper.method == REFINED:
        return text.pass_as_first_argument(node, node.func, helper.name)
    if len(node.args) == 2:  # `torch.mm(a, b)`, and not `a.mm(b)`.
        return text.replace(node.func, helper.name)
    return text.pass_as_first_argument(node, operation.operands[0], helper.name)
