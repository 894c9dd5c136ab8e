"""Writes the parts of the manual that come from the code: python -m tests.generated_docs

A part replaces what stands between its markers in a page. The text around them is written by hand.
"""

import ast
import inspect
import json
import re
from dataclasses import fields, is_dataclass
from pathlib import Path

import typer

import precadvisor
from precadvisor import cli
from precadvisor.advice.rules import all_rules
from precadvisor.api.config_schema import _File as ConfigFile
from precadvisor.core.units import format_shape
from precadvisor.daemon.app import make_app
from precadvisor.daemon.guard import Access
from precadvisor.daemon.service import Service
from precadvisor.workloads import WORKLOADS
from tests.json_schema import DOCUMENTS, schema

DOCS = Path(__file__).parents[1] / "docs"
_PART = re.compile(r"(<!-- (\w+): from `python -m tests.generated_docs` -->\n).*?(<!-- end -->)", re.DOTALL)
_CONFIG_MEANINGS = {
    "tolerance": "Used where a question gives none, just as if it had. So FP8 and INT8 compete when they "
    "meet it; ban them if they should not.",
    "banned_precisions": "Never listed, tried or picked. Asking for one by name is an error. The answer's "
    "`banned` finding names what was left out.",
    "banned_libraries": "The same, for libraries.",
    "token_hosts": "The hosts beyond loopback that [may be sent](service.md#who-is-sent-the-token) "
    "`PRECADVISOR_TOKEN`.",
    "ca_file": "PEM certificates to trust for daemons, besides the system's. A relative path starts from the "
    "config file's folder.",
    "workloads": "Standing questions, which the daemon keeps answered in its status and metrics. The keys "
    "are the [parameters of `/v1/recommend`](service.md#questions). The daemon checks them when it starts; "
    "the library and the command line ignore them.",
}


def commands():
    """By name, such as "service systemd"."""
    found = {}
    for name, command in typer.main.get_command(cli.make_app()).commands.items():
        inner = getattr(command, "commands", None)
        found |= {f"{name} {word}": each for word, each in inner.items()} if inner else {name: command}
    return found


def web_app():
    return make_app(Service([], None), Access()).app


def public_routes():
    return [route for route in web_app().routes if not route.path.startswith("/page/")]


def _table(heading, rows):
    lines = [f"| {' | '.join(cell.replace('|', '&#124;') for cell in row)} |" for row in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])


def _code(names):
    return ", ".join(f"`{name}`" for name in names)


def _type_in_words(kind):
    if "$ref" in kind:
        name = kind["$ref"].rpartition("/")[2]
        return f"[{name}](#{name.lower()})" if name != "JsonValue" else "anything"
    if "anyOf" in kind:
        return " or ".join(map(_type_in_words, kind["anyOf"]))
    if "prefixItems" in kind:
        return f"list of {_type_in_words(kind['prefixItems'][0])}"
    if kind["type"] == "array":
        return f"list of {_type_in_words(kind['items'])}"
    return (
        f"map to {_type_in_words(kind['additionalProperties'])}" if kind["type"] == "object" else kind["type"]
    )


def _given_type(kind):
    """Leaving a key out is how one gives null."""
    return _type_in_words(kind).removesuffix(" or null").replace("map to anything", "table")


def _field_table(noun, described):
    """`described` has a name, a type and a meaning. Those alike but for the name share a row."""
    rows = {}
    for name, kind, meaning in described:
        rows.setdefault((kind, meaning), []).append(name)
    return _table((noun, "Type", "Meaning"), [(_code(names), *rest) for rest, names in rows.items()])


def rules():
    parts = []
    for rule in all_rules():
        details = (("Workloads", ", ".join(rule.families)), ("Fix", rule.fix), ("Source", rule.source))
        listed = "\n".join(f"- {label}: {text}" for label, text in details if text)
        parts.append(f"## {rule.id}\n\n{rule.explanation}\n\n{listed}")
    return "\n\n".join(parts)


def _flag_row(parameter):
    value = "" if getattr(parameter, "is_flag", False) else parameter.metavar
    usage = f"{parameter.opts[0]} {value}".strip() if parameter.opts[0].startswith("-") else value
    default = f" Default {parameter.default}." if parameter.default and not parameter.required else ""
    return f"`{usage}`", parameter.help + default


def flags():
    question, parts = list(map(_flag_row, commands()["recommend"].params)), []
    for name, command in commands().items():
        rows = [
            _flag_row(parameter) for parameter in command.params if not getattr(parameter, "hidden", False)
        ]
        text = inspect.cleandoc(command.help)
        if name != "recommend" and question[0] in rows:
            rows = [row for row in rows if row not in question]
            text += " It takes recommend's flags, and these."
        parts.append(f"## precadvisor {name}\n\n{text}\n\n{_table(('Argument', 'Meaning'), rows)}")
    return "\n\n".join(parts)


def workloads():
    def own_flags(kind):
        return _code(
            f"--{f.name.replace('_', '-')}" for f in fields(kind) if f.name not in ("shape", "batch")
        )

    rows = [
        (name, kind.shape_meaning, format_shape(kind.default_shape), own_flags(kind))
        for name, kind in WORKLOADS.items()
    ]
    return _table(("Workload", "`--shape`", "Default", "Its own flags"), rows)


def config_keys():
    keys = ConfigFile.model_json_schema()["properties"]
    return _field_table(
        "Key", [(key, _given_type(kind), _CONFIG_MEANINGS[key]) for key, kind in keys.items()]
    )


def routes():
    spec, *own = public_routes()
    rows = []
    for route in own:
        query = "".join(f"?{field.name}={field.name.upper()}" for field in route.dependant.query_params)
        rows += [
            (f"`{method} {route.path}{query}`", route.description)
            for method in sorted(route.methods - {"HEAD"})
        ]
    return _table(("Route", "Gives"), [*rows, (f"`GET {spec.path}`", "The routes in OpenAPI.")])


def parameters():
    described = []
    for parameter in web_app().openapi()["paths"]["/v1/recommend"]["get"]["parameters"]:
        kind = parameter["schema"]
        limit = f"At most {kind['maximum']:g}." if "maximum" in kind else ""
        meaning = "Required." if parameter["required"] else kind.get("description", limit)
        described.append((parameter["name"], _given_type(kind), meaning))
    return _field_table("Parameter", described)


def _signature(node):
    """From the source, as annotations print differently in each release of Python."""
    listed = re.sub(r"(?<=[\w\]])=", " = ", ast.unparse(node.args))
    listed = listed.replace("DEFAULT_TIMEOUT", repr(precadvisor.api.advising.DEFAULT_TIMEOUT))
    listed = re.sub(r"^self(, )?", "", listed)
    returns = ast.unparse(node.returns)
    if len(listed) > 80:
        listed = "".join(f"\n    {part}," for part in re.split(r", (?![^\[]*\])", listed)) + "\n"
    return f"{node.name}({listed}) -> {returns}"


def _member_row(node):
    is_property = bool(node.decorator_list)
    usage = f"{node.name}: {ast.unparse(node.returns)}" if is_property else _signature(node)
    return f"- `{usage}`" + (f". {text}" if (text := ast.get_docstring(node)) else "")


def python_names():
    functions, classes = [], []
    for name in precadvisor.__all__:
        value = getattr(precadvisor, name)
        [node] = ast.parse(inspect.getsource(value)).body
        parts = [ast.get_docstring(node)]
        if inspect.isfunction(value):
            parts.insert(0, f"```text\n{_signature(node)}\n```")
        elif is_dataclass(value):
            names = (field.name for field in fields(value) if not field.name.startswith("_"))
            parts.append(f"[Fields](json.md#{name.lower()}): {_code(names)}.")
            members = [n for n in node.body if isinstance(n, ast.FunctionDef) and not n.name.startswith("_")]
            parts.append("\n".join(_member_row(n) for n in members if n.name != "to_dict"))
        else:
            parts.append(f"A subclass of {_code(base.__name__ for base in value.__bases__)}.")
        (functions if inspect.isfunction(value) else classes).append(
            "\n\n".join([f"### {name}", *filter(None, parts)])
        )
    return "\n\n".join(["## Functions", *functions, "## Classes", *classes])


def documents():
    def giver(name):
        return f"`GET {name}`" if name.startswith("/") else f"`precadvisor {name} --json`"

    rows = [(giver(name), f"[{kind.__name__}](#{kind.__name__.lower()})") for name, kind in DOCUMENTS.items()]
    return _table(("From", "Document"), [*rows, ("An HTTP error", "[Problem](#problem)")])


def json_objects():
    objects, parts = schema()["$defs"], []
    for name, found in objects.items():
        inherited = objects["Device"]["properties"] if name in ("Cpu", "Gpu", "OtherGpu") else ()
        described = [
            (
                field,
                _type_in_words(kind) + ("" if field in found["required"] else ", optional"),
                kind.get("description", ""),
            )
            for field, kind in found["properties"].items()
            if field != "schema_version" and field not in inherited
        ]
        lead = "The fields of a [Device](#device), and:\n\n" if inherited else ""
        parts.append(f"## {name}\n\n{lead}{_field_table('Field', described)}")
    return "\n\n".join(parts)


def schema_file():
    """A field to a line, so that it can be read and compared."""

    def lines(value, depth):
        if depth == 4 or not isinstance(value, dict):
            return json.dumps(value)
        items = [f"{'  ' * (depth + 1)}{json.dumps(key)}: {lines(v, depth + 1)}" for key, v in value.items()]
        return "{\n" + ",\n".join(items) + f"\n{'  ' * depth}}}"

    return lines(schema(), 0) + "\n"


PARTS = {
    "commands.md": (flags, workloads),
    "install.md": (config_keys,),
    "json.md": (documents, json_objects),
    "python.md": (python_names,),
    "rules.md": (rules,),
    "service.md": (routes, parameters),
}
FILES = (*PARTS, "schema.json")


def current(file_name):
    if file_name not in PARTS:
        return schema_file()
    made = {part.__name__: part() for part in PARTS[file_name]}
    text = (DOCS / file_name).read_text(encoding="utf-8")
    text = _PART.sub(lambda found: f"{found[1]}\n{made.pop(found[2])}\n\n{found[3]}", text)
    assert not made, f"{file_name} has no markers for {list(made)}"
    return text


if __name__ == "__main__":
    for name in FILES:
        (DOCS / name).write_text(current(name), encoding="utf-8")
