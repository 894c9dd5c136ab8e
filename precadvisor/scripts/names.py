"""Which variables a piece of source reads and assigns, and what the names of its calls say that it does."""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence

from precadvisor.core.effects import READS, WRITES

PLOTS, WAITS, LOOKS_AROUND = "plots", "reads the clock or waits", "looks at its own variables"
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
LOOPS = (ast.For, ast.While)
_LOGGERS = ("debug", "info", "warning", "error", "pprint", "echo", "set_description", "set_postfix")
# Compiled code can write without an audit event, and a branch that writes may not have run yet.
_EFFECTS_BY_NAME = {
    WRITES: r"(im)?(save|write)\w*|dump|tofile|flush|create_dataset|send(all|to)?|add_scalars?"
    r"|to_(csv|parquet|feather|hdf|pickle|sql|excel|netcdf|zarr)",
    READS: r"open|File|input|(im)?(load|read)(txt|mat|lines?|_\w+)?|fromfile|genfromtxt|memmap",
    PLOTS: r"plot|imshow|show|figure|subplots?|pause|legend|set_(title|[xy]label)|tight_layout",
    WAITS: r"time|perf_counter|monotonic|process_time|default_timer|now|sleep",
    LOOKS_AROUND: r"super|locals|globals|vars|exec|getrefcount",
}


def called_name(call: ast.Call) -> str:
    """Return the last part of what a call calls, such as "solve"."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def calls_in(nodes: Iterable[ast.AST]) -> list[ast.Call]:
    """Return every call in the nodes, the outermost first."""
    return [inner for node in nodes for inner in ast.walk(node) if isinstance(inner, ast.Call)]


def effect_by_name(nodes: Iterable[ast.AST]) -> str | None:
    """Guess from function names the side effect of the calls in syntax nodes, such as "plots", or None."""
    calls = calls_in(nodes)
    for effect, pattern in _EFFECTS_BY_NAME.items():
        if any(re.fullmatch(pattern, called_name(call)) for call in calls):
            return effect
    return PLOTS if any(ast.unparse(call.func).startswith("plt.") for call in calls) else None


def is_print(node: ast.AST | None) -> bool:
    """Return whether a node is a call of `print`."""
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) == "print"


def is_logging(node: ast.AST | None) -> bool:
    """Return whether a node is a call that reports its arguments, as a logger's does, but not `print`."""
    return isinstance(node, ast.Call) and called_name(node) in _LOGGERS


def logs_own_variables(nodes: Sequence[ast.AST]) -> bool:
    """Return whether the nodes give a logger a variable that they assign."""
    return bool(stores(nodes) & loads(filter(is_logging, calls_in(nodes))))


def writes_in_place(nodes: Iterable[ast.AST]) -> bool:
    """Return whether the nodes may write into an array or an object that exists."""
    return any(
        isinstance(node, ast.AugAssign)
        or (isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store))
        or (isinstance(node, ast.keyword) and str(node.arg).startswith(("out", "overwrite")))
        or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and not is_print(node.value))
        for outer in nodes
        for node in ast.walk(outer)
    )


def walk_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield the nodes and all under them, without entering a function or a class."""
    for node in nodes:
        yield node
        if not isinstance(node, SCOPES):
            yield from walk_scope(ast.iter_child_nodes(node))


def loads(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the outer variables that the nodes read, also from inside functions and comprehensions."""
    found: set[str] = set()
    for node in nodes:
        inner = loads(ast.iter_child_nodes(node))
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            inner.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            inner.add(node.target.id)
        elif generators := getattr(node, "generators", None):
            inner = inner - stores(each.target for each in generators) | loads([generators[0].iter])
        elif isinstance(node, ast.FunctionDef | ast.Lambda):
            own = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
            body = node.body if isinstance(node.body, list) else []
            inner = inner - (own | stores(body) - shared_names(body)) | loads([node.args])
        found |= inner
    return found


def stores(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the variables that the nodes may assign in their own scope."""
    found: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            found.add(node.name)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        elif not isinstance(node, (*SCOPES, ast.comprehension)):
            found |= stores(ast.iter_child_nodes(node))
    return found


def shared_names(body: Iterable[ast.AST]) -> set[str]:
    """Return the variables that a function's body declares `global` or `nonlocal`."""
    declarations = (node for node in walk_scope(body) if isinstance(node, ast.Global | ast.Nonlocal))
    return {name for node in declarations for name in node.names}


def read_first(statements: Sequence[ast.stmt]) -> tuple[set[str], set[str]]:
    """Return the variables that statements may read before assigning, and those that they always assign."""
    read: set[str] = set()
    assigned: set[str] = set()
    for node in statements:
        always: set[str] = set()
        if isinstance(node, ast.For | ast.While | ast.If):
            (body, in_body), (other, in_other) = read_first(node.body), read_first(node.orelse)
            if isinstance(node, ast.For):
                own = loads([node.iter]) | body - stores([node.target]) | other
            else:
                own = loads([node.test]) | body | other
                always = in_body & in_other if isinstance(node, ast.If) else always
        elif isinstance(node, ast.With):
            body, always = read_first(node.body)
            own = loads(node.items) | body - stores(node.items)
        else:
            own = loads([node])
            always = always if isinstance(node, ast.Try | ast.Match) else stores([node])
        read |= own - assigned
        assigned |= always
    return read, assigned


def is_chain(node: ast.AST) -> bool:
    """Return whether an expression is a variable, or an attribute of one such as `self.grid.u`."""
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and is_chain(node.value))


def chains(nodes: Iterable[ast.AST]) -> list[str]:
    """Return the variables and full dotted names, such as "self.grid.u", that the syntax nodes use."""
    found: list[str] = []
    for node in nodes:
        if is_chain(node):
            found.append(ast.unparse(node))
        elif not isinstance(node, SCOPES):
            found += chains(ast.iter_child_nodes(node))
    return list(dict.fromkeys(found))


def assigned_chains(target: ast.AST) -> list[str]:
    """Return the variables and attributes that an assignment to the target replaces or writes into."""
    if isinstance(target, ast.Subscript | ast.Starred):
        return assigned_chains(target.value)
    if isinstance(target, ast.Tuple | ast.List):
        return [chain for item in target.elts for chain in assigned_chains(item)]
    return chains([target]) if is_chain(target) else []


def imports(nodes: Iterable[ast.AST], module: str, alias: str) -> bool:
    """Return whether one of the syntax nodes is an import of `module` under the name `alias`."""
    for node in nodes:
        for name in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            home = getattr(node, "module", None)
            whole = (
                f"{home}.{name.name}" if home else name.name if name.asname else name.name.partition(".")[0]
            )
            if whole == module and stores([name]) == {alias}:
                return True
    return False
