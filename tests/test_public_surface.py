"""What released docs show keeps working. To pin additions: python -m tests.test_public_surface"""

import inspect
import json
import re
from collections import Counter
from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np
import pytest
import typer
from jsonschema import Draft202012Validator

import precadvisor
from precadvisor import cli
from precadvisor.api.question import parse_question
from precadvisor.binding.function import Function
from precadvisor.core.precisions import PRECISIONS
from precadvisor.daemon.metrics import make_registry
from precadvisor.daemon.service import Service
from precadvisor.libraries import LIBRARIES
from precadvisor.workloads import WORKLOADS
from tests.artifacts import engines
from tests.cli.running import run
from tests.daemon.running import SMALL, daemon
from tests.fakes.gpu import FakeGpu
from tests.generated_docs import DOCS, ConfigFile, commands, public_routes, web_app
from tests.json_schema import DOCUMENTS, schema

RELEASED = Path(__file__).with_name("public_surface.txt")


def _calling(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    named = [p for p in parameters if p.kind is not p.VAR_KEYWORD]
    places = [f"{p.name}@{place}" for place, p in enumerate(named) if p.kind is not p.KEYWORD_ONLY]
    return {
        f"{name} takes": [p.name for p in named] + places + ["**"] * (named != parameters),
        f"{name} requires": [p.name for p in named if p.default is p.empty],
    }


def _python():
    found = {"precadvisor": [*precadvisor.__all__, "__version__"]}
    for name in precadvisor.__all__:
        value = getattr(precadvisor, name)
        if inspect.isfunction(value):
            found |= _calling(name, value)
        elif is_dataclass(value):
            members = [member for member in dir(value) if not member.startswith("_")]
            own = [field.name for field in fields(value) if not field.name.startswith("_")]
            found[name] = list(dict.fromkeys([*own, *members]))
            for member in members:
                if inspect.isfunction(method := getattr(value, member)):
                    found |= _calling(f"{name}.{member}", method)
        else:
            found[f"{name} is"] = [base.__name__ for base in value.__mro__[1:-2]]
    members = [member for member in (*Function.__annotations__, *dir(Function)) if not member.startswith("_")]
    return found | {"Advice.function gives": members}


def _flags(command):
    """An argument's name is never typed, so its place is what counts."""
    shown = [parameter for parameter in command.params if not getattr(parameter, "hidden", False)]
    words = [word for parameter in shown for word in parameter.opts]
    options = [word for word in words if word.startswith("-")]
    return [*options, *(f"@{place}" for place in range(len(words) - len(options)))]


def _http():
    paths, found = web_app().openapi()["paths"], {}
    for route in public_routes():
        for method in route.methods - {"HEAD"}:
            described = paths.get(route.path, {}).get(method.lower(), {})
            found[f"{method} {route.path}"] = [each["name"] for each in described.get("parameters", ())]
    names = [metric.name for metric in make_registry(Service([], None), Counter()).collect()]
    return found | {"metrics": [name for name in names if name.startswith("precadvisor_")]}


def surface():
    return {
        **_python(),
        "command": _flags(typer.main.get_command(cli.make_app())),
        **{f"command {name}": _flags(command) for name, command in commands().items()},
        **_http(),
        **{f"json {name}": list(found["properties"]) for name, found in schema()["$defs"].items()},
        "config": list(ConfigFile.model_fields),
        "workloads": list(WORKLOADS),
        "libraries": list(LIBRARIES),
        "precisions": list(PRECISIONS),
    }


def released():
    lines = [line.partition(":") for line in RELEASED.read_text(encoding="utf-8").splitlines()]
    return {owner: names.split() for owner, _, names in lines}


def breaches(old, new):
    found = [f"{owner} is gone" for owner in old if owner not in new]
    for owner in old.keys() & new.keys():
        if owner.endswith(" requires"):
            found += [f"{owner} {name} too" for name in new[owner] if name not in old[owner]]
        else:
            found += [f"{owner}: {name} is gone" for name in old[owner] if name not in new[owner]]
    return found


def test_nothing_released_is_removed_or_renamed():
    assert breaches(released(), surface()) == []


def test_only_what_the_docs_show_is_pinned():
    pages = [*DOCS.glob("*.md"), DOCS.parent / "README.md"]
    text = " ".join(page.read_text(encoding="utf-8") for page in pages)
    shown = set(re.findall(r"[\w.-]+", text)) | set(re.findall(r"\w+", text))
    pinned = {name.partition("@")[0] for names in released().values() for name in names} - {"", "**"}
    metrics = {name.removeprefix("precadvisor_") for name in released()["metrics"]}
    assert {name for name in metrics if not {name, f"{name}_total"} & shown} == set()
    assert pinned - set(released()["metrics"]) - shown == set()


def test_only_additions_that_need_no_change_of_callers_are_allowed():
    old = {"f takes": ["a"], "f requires": ["a"]}
    assert breaches(old, {"f takes": ["a", "b"], "f requires": [], "g takes": []}) == []
    assert breaches(old, {"f requires": ["a", "b"]}) == ["f takes is gone", "f requires b too"]
    assert breaches(old, old | {"f takes": ["b"]}) == ["f takes: a is gone"]


def test_the_daemon_takes_every_flag_of_recommend():
    now = surface()
    flags = {flag.removeprefix("--") for flag in now["command recommend"]}
    assert flags - set(now["GET /v1/recommend"]) == {
        "input",
        "json",
        "code",
        "explain",
        "require",
        "expect",
        "metric",
        "save",
        "download",
    }


def _real_documents(folder):
    layers = engines.write_layers(folder, engines.MIXED)
    times = engines.write_profile(folder, engines.MIXED_MILLISECONDS)
    np.save(folder / "x.npy", np.linspace(0, 1, 100))
    for arguments in (
        ["recommend", *(f"--{name}={value}" for name, value in SMALL.items())],
        *(["recommend", "--workload", name, "--device", "T4"] for name in WORKLOADS),
        ["recommend", "--workload", "gemm", "--complex", "--device", "T4", "--tolerance", "1e-30"],
        ["sweep", "--workload", "fft2d", "--device", "T4", "--norm", "ortho"],
        ["compare", "--workload", "gemm", "--device", "T4", "--device", "Zen 4"],
        ["probe", "--device", "cpu"],
        ["probe", "--device", "Jetson AGX Xavier"],
        ["probe", "--device", "RX 7900 XTX"],
        ["tune", "numpy:exp", "--input", folder / "x.npy"],
        ["inspect", layers, "--times", times],
        ["devices", "xavier"],
        *([name] for name in ("records", "rules", "doctor", "cache", "labels")),
    ):
        yield DOCUMENTS[arguments[0]].__name__, json.loads(run(*arguments, "--json")[1])
    script = "import time, numpy\nnumpy.log(numpy.zeros(1))\ntime.sleep(0.1)"
    (folder / "script.py").write_text(script, encoding="utf-8")
    run("run", "--json", folder / "run.json", folder / "script.py")
    yield "ScriptAdvice", json.loads((folder / "run.json").read_text(encoding="utf-8"))
    with daemon(**FakeGpu().environment()) as service:
        yield "Advice", service.ask(**SMALL, device="cpu")
        yield "Status", service.settle()
        yield "Profile", service.get("/v1/profile").json
        yield "Problem", service.get("/v1/recommend").json


def _field_names(value):
    if isinstance(value, dict):
        return set(value) | _field_names(list(value.values()))
    return set().union(*map(_field_names, value)) if isinstance(value, list) else set()


@pytest.mark.usefixtures("keep_when_busy")
def test_real_output_has_the_published_schemas_fields_and_no_others(tmp_path, monkeypatch):
    # Loading the large libraries would take most of the time, and would add no field.
    monkeypatch.setattr("precadvisor.cli.doctor.LIBRARIES", {"numpy": LIBRARIES["numpy"]})
    monkeypatch.setattr("precadvisor.daemon.labels.label_question", _small_question)
    published = json.loads((DOCS / "schema.json").read_text(encoding="utf-8"))
    Draft202012Validator.check_schema(published)
    closed = {name: found | {"additionalProperties": False} for name, found in published["$defs"].items()}
    documents = list(_real_documents(tmp_path))
    for name, document in documents:
        Draft202012Validator({"$ref": f"#/$defs/{name}", "$defs": closed}).validate(document)
    printing = {name for name, command in commands().items() if "--json" in _flags(command)}
    assert {DOCUMENTS[name].__name__ for name in printing} <= {name for name, _ in documents}
    declared = {field for found in closed.values() for field in found["properties"]}
    assert declared - _field_names([document for _, document in documents]) == set()


def _small_question():
    return parse_question("gemm", shape=(8, 8, 8), effort="estimate")


if __name__ == "__main__":
    assert not (found := breaches(released(), surface())), found
    lines = [" ".join([f"{owner}:", *names]) + "\n" for owner, names in surface().items()]
    RELEASED.write_text("".join(lines), encoding="utf-8")
