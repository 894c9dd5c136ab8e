"""The manual: its generated parts are current, its links lead somewhere, and its examples run."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from precadvisor.api.config_schema import check_config
from precadvisor.daemon import DEFAULT_PORT
from precadvisor.daemon.asking import read_question
from tests.artifacts import engines
from tests.catalog.cpu_samples import x86_cpuinfo
from tests.catalog.facts.schemas.gpus import Product
from tests.cli.running import run
from tests.daemon.running import daemon
from tests.generated_docs import DOCS, FILES, current
from tests.optional import require, require_module

README = DOCS.parent / "README.md"
PAGES = [README, README.with_name("CHANGELOG.md"), *sorted(DOCS.glob("*.md"))]
_FLEET = re.compile(r"https?://gpu\d:\d+")
# Importing these would take most of each example's time.
_SLOW_TO_LOAD = ["scipy", "mkl", "openvino", "tvm"]


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language=r"\w*"):
    found = re.findall(r"^```(\w*)\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE)
    return [body for name, body in found if re.fullmatch(language, name)]


def examples(program):
    """The arguments up to any pipe, and in a transcript the lines of output that are shown after them."""
    for page in PAGES:
        for block in blocks(page, "sh|console|"):
            is_transcript = block.startswith("$ ")
            for entry in re.split(r"(?m)^\$ ", block) if is_transcript else block.splitlines():
                if entry.startswith(f"{program} "):
                    line, *shown = entry.splitlines()
                    yield shlex.split(line.partition(" | ")[0], comments=True)[1:], shown


def _command_examples():
    return [
        pytest.param(words, shown, id=" ".join(words), marks=[pytest.mark.gpu] * ("cuda:0" in words))
        for words, shown in examples("precadvisor")
        # These are tested elsewhere: one never ends, and one needs an idle machine.
        if words[0] != "serve" and words != ["records", "add"]
        if not any(map(_FLEET.match, words))
    ]


@pytest.fixture
def own_files(tmp_path, monkeypatch):
    """A working folder with the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    engines.write_layers(tmp_path, engines.MIXED)
    engines.write_profile(tmp_path, engines.MIXED_MILLISECONDS)
    Path("build.log").write_text(engines.LOG_7)
    Path("cpuinfo.txt").write_text(x86_cpuinfo())
    shutil.copy(README.parent / "tests/formats/profile-1.json", "jetson.json")
    Path("quick.toml").write_text(f"banned_libraries = {['torch', *_SLOW_TO_LOAD]}")
    monkeypatch.setenv("PRECADVISOR_CONFIG", str(tmp_path / "quick.toml"))


def _write_model():
    require_module("onnx")
    import onnx

    graph = "g (float[b,t,8] x) => (float[b,t,8] y) { y = MatMul(x, w) }"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(8, dtype="float32"), "w"))
    onnx.save(model, "model.onnx")


def _write_kernels():
    require(shutil.which("aarch64-linux-gnu-gcc"), "gcc for aarch64")
    command = [
        "aarch64-linux-gnu-gcc",
        "-O2",
        "-march=armv8.2-a+fp16",
        "-shared",
        "-xc",
        "-",
        "-o",
        "kernels.so",
    ]
    subprocess.run(command, input=b"_Float16 add(_Float16 a, _Float16 b) { return a + b; }", check=True)


@pytest.mark.parametrize("name", FILES)
def test_generated_parts_are_current(name):
    assert text_of(DOCS / name) == current(name), "run: python -m tests.generated_docs"


@pytest.mark.usefixtures("own_files")
@pytest.mark.parametrize(("words", "shown"), _command_examples())
def test_a_command_runs_and_prints_what_is_shown(words, shown, monkeypatch):
    for name, write in (("model.onnx", _write_model), ("kernels.so", _write_kernels)):
        if name in words:
            write()
    if {"model.onnx", "--save"} <= set(words):
        require_module("onnxruntime")  # Without a runtime, there is advice but nothing to save.
    if "--device" in words:
        monkeypatch.setenv("PRECADVISOR_CONFIG", "")
    status, out, err = run(*words)
    assert (status, bool(out)) == (0, True), err
    assert [line for line in shown if line != "..." and line not in out.splitlines()] == []


@pytest.mark.usefixtures("own_files")
@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=page.name)
        for page in PAGES
        for code in blocks(page, "python")
        if re.match("(import numpy as np\n)?import precadvisor", code)  # Others are fragments.
    ],
)
def test_a_python_example_runs_and_prints(code, capsys, monkeypatch):
    if "import torch" in code:
        require_module("torch")
        Path("quick.toml").write_text(f"banned_libraries = {['onnxruntime', *_SLOW_TO_LOAD]}")
    exec(code, {})
    assert re.search("(fp|tf|bf)(16|32|64)", capsys.readouterr().out)


@pytest.mark.usefixtures("own_files")
def test_the_examples_that_need_a_daemon_run():
    require(shutil.which("curl"), "curl")
    [fleet] = [words for words, _ in examples("precadvisor") if any(map(_FLEET.match, words))]
    with daemon(module="precadvisor") as service:
        outputs = [
            subprocess.check_output(
                ["curl", "--silent", "--fail", "--noproxy", "*"]
                + [word.replace(f"http://127.0.0.1:{DEFAULT_PORT}", service.url) for word in words]
            )
            for words, _ in examples("curl")
        ]
        status, out, _ = run(*(_FLEET.sub(service.url, word) for word in fleet))
    assert {bool(json.loads(output)["best"]) for output in outputs} == {True}
    assert (status, f"At {service.url}." in out) == (0, True)


def test_the_example_files_are_valid():
    [config] = blocks(DOCS / "install.md", "toml")
    standing = check_config(config.encode())["workloads"]
    assert [read_question(plain).workload.name for plain in standing] == ["fft2d", "cnn"]
    [products] = [block for block in blocks(DOCS / "devices.md", "json") if "compute_capability" in block]
    assert [Product.model_validate_json(row).name for row in products.splitlines()] == [
        "A40",
        "AMD Radeon RX 9070",
    ]


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", text_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_the_readme_lists_every_page(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in _anchors(target), f"{path}#{anchor}"
    assert page == README or f"({page.relative_to(README.parent).as_posix()})" in text_of(README)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_paths_that_a_page_names_exist(page):
    named = re.findall(r"(?<![\w/.-])(?:tests|database|probes|\.ci)/[\w/.*-]*\w", text_of(page))
    assert [path for path in named if not any(README.parent.glob(path))] == []
