import json
import signal
import socket

import pytest

import precadvisor
from precadvisor.advice.wording import describe
from tests.daemon.browser import browser_tab
from tests.daemon.running import daemon, wait_for
from tests.fakes.gpu import FakeGpu


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with browser_tab(tmp_path_factory.mktemp("chromium")) as tab:
        yield tab


def text(tab, selector):
    return tab.value(f"document.querySelector({selector!r}).textContent") or ""


def submit(tab, form, **values):
    tab.value(f"""{{
      const form = document.getElementById({form!r});
      for (const [name, value] of Object.entries({json.dumps(values)})) form.elements[name].value = value;
      form.querySelector("button").click();
    }}""")


def each(tab, selector, expression="node.textContent"):
    return tab.value(f"[...document.querySelectorAll({selector!r})].map(node => {expression})")


def click(tab, label, within="#answer"):
    buttons = f"[...document.querySelectorAll('{within} button')]"
    assert tab.value(f"{buttons}.find(each => each.textContent.includes({label!r})).click() ?? true") is True


def load(tab, service, query="", width=1280):
    tab.value("window.left = true")
    tab.open(f"{service.url}/?{query}", width)
    wait_for(lambda: tab.value("!window.left && !(byId('status').hidden && byId('unlock').hidden)"))


def ask(tab, service, query, width=1280):
    load(tab, service, query, width)
    submit(tab, "ask")
    wait_for(lambda: each(tab, "#answer article, #answer .refusal"))


def assert_shows(tab, told):
    assert each(tab, "#answer h3, #answer p") == [told.headline, told.summary, told.legend]
    assert each(tab, "#answer tr", "[...node.cells].slice(0, -1).map(cell => cell.textContent)") == [
        ["", *told.headings],
        *(["▸" * row.picked, *row.cells] for row in told.rows),
    ]
    assert each(tab, "#answer li") == [str(reason).replace("`", "") for reason in told.reasons]
    assert tab.value("document.documentElement.scrollWidth - document.documentElement.clientWidth") == 0


@pytest.mark.parametrize("width", [360, 1280])
def test_the_page_shows_the_machine_and_answers_a_question(tab, shared, width):
    load(tab, shared, width=width)
    assert "Use NumPy" in text(tab, "#standing")
    assert text(tab, "h1") == f"What {socket.gethostname()} can do"
    assert shared.gpu_name in text(tab, "#devices")
    assert "40 °C" in text(tab, "#devices")
    bars = tab.value("[...document.querySelectorAll('.peaks .bar')].map(bar => bar.offsetWidth)")
    assert len(bars) > 8
    assert max(bars) > 250

    submit(tab, "ask", workload="gemm", shape='<b id="name">')
    wait_for(lambda: '<b id="name">' in text(tab, "#answer"))
    assert tab.value("document.querySelectorAll('#name, img').length") == 0
    submit(tab, "ask", shape="4096x4096x4096", device="A100", tolerance="0.005")
    wait_for(lambda: "Use cuBLAS in fp16" in text(tab, "#answer"))
    click(tab, "Show the whole program")
    assert "cublas" in text(tab, "#answer pre")

    assert tab.value("document.documentElement.scrollWidth - document.documentElement.clientWidth") == 0
    requested = [event["request"]["url"] for event in tab.seen("Network.requestWillBeSent")]
    assert f"{shared.url}/page/status" in requested
    assert all(url.startswith((shared.url, "data:")) for url in requested)
    assert not tab.seen("Runtime.exceptionThrown")
    assert not [event for event in tab.seen("Log.entryAdded") if event["entry"]["source"] == "security"]


@pytest.mark.parametrize("width", [360, 1280])
def test_the_page_shows_what_the_terminal_shows(tab, shared, width):
    advice = precadvisor.recommend("cnn", device="A100", tolerance=0.01)
    ask(tab, shared, "workload=cnn&device=A100&tolerance=0.01", width)
    short, explained = describe(advice), describe(advice, explain=True)
    assert_shows(tab, short)
    click(tab, f"Show {len(explained.rows) - len(short.rows)} more rows and every reason")
    assert_shows(tab, explained)
    assert "precadvisor devices" in each(tab, "#answer code")
    click(tab, "Show the whole program")
    assert text(tab, "#answer pre") == advice.snippet
    click(tab, "Show less")
    assert_shows(tab, short)


def test_a_refused_row_has_no_bar(tab, shared):
    ask(tab, shared, "workload=gemm&device=A100&tolerance=1e-5")
    rows = each(
        tab, "#answer tr + tr", "[node.className, node.querySelector('.bar')?.style.width, node.textContent]"
    )
    assert rows[0][:2] == ["refused", None]
    assert rows[0][2].endswith("inaccurate")
    assert [width for kind, width, _ in rows if kind == "picked"] == ["100%"]


def test_the_copy_button_copies_the_code(tab, shared):
    ask(tab, shared, "workload=gemm&device=A100")
    tab.call("Emulation.setFocusEmulationEnabled", enabled=True)
    tab.call("Browser.grantPermissions", permissions=["clipboardReadWrite"])
    click(tab, "Show the whole program")
    click(tab, "Copy")
    assert tab.value("navigator.clipboard.readText()").strip() == text(tab, "#answer pre").strip()
    assert text(tab, "#answer .code button") == "Copied"


def test_a_suggested_flag_is_a_button(tab, shared):
    ask(tab, shared, "workload=transformer&model=resnet50&device=A100")
    click(tab, "--workload cnn")
    wait_for(lambda: "for cnn resnet50" in text(tab, "#answer h3"))

    advised = "--library cupy --precision fp16 gives it; raise --tolerance or see `x --batch 2`, not --json."
    question = {"workload": "fft2d", "shape": [64, 64], "device": "A100"}
    suggest = f"byId('answer').replaceChildren(...prose({advised!r}, {json.dumps(question)}))"
    tab.value(suggest)
    assert each(tab, "#answer button") == ["--library cupy --precision fp16", "--tolerance"]
    click(tab, "--tolerance")
    assert tab.value("document.activeElement.name") == "tolerance"
    click(tab, "--library")
    wait_for(lambda: "Use CuPy in fp16 (interleaved) for fft2d 64×64" in text(tab, "#answer h3"))


def fields(tab):
    return tab.value("Object.fromEntries([...new FormData(form)].filter(([, value]) => value))")


def test_a_suggested_command_keeps_every_value(tab, shared):
    load(tab, shared)
    command = "precadvisor recommend --workload cnn --model resnet50 --training --library torch --library tvm"
    question = {"workload": "cnn", "device": "A100", "effort": "estimate", "library": "tensorrt"}
    tab.value(
        f"byId('answer').replaceChildren(...prose('This settles it: {command}', {json.dumps(question)}))"
    )
    click(tab, command.removeprefix("precadvisor recommend "))
    expected = {"model": "resnet50", "training": "true", "library": "torch,tvm"}
    assert fields(tab) == {"workload": "cnn", "device": "A100"} | expected
    assert tab.value("byId('more').open")


def test_the_address_may_repeat_a_parameter(tab, shared):
    ask(tab, shared, "workload=fft2d&device=H100&library=vkfft&library=cufft&real=false")
    assert fields(tab) == {"workload": "fft2d", "device": "H100", "library": "vkfft,cufft"}
    click(tab, "every reason")
    assert set(each(tab, "#answer td.library")) == {"vkfft", "cufft"}


@pytest.mark.parametrize("width", [390, 1280])
def test_every_column_can_be_read(tab, shared, width):
    ask(tab, shared, "workload=gemm&device=A100&library=cublas", width)
    looks = "[node.className, getComputedStyle(node).opacity, node.offsetWidth > 35]"
    cells = each(tab, "#answer td:not(.pick, :empty)", looks)
    assert ["range", "1", True] in cells
    assert [cell for cell in cells if cell[1:] != ["1", True]] == []


def test_another_workload_starts_with_its_own_defaults(tab, shared):
    load(tab, shared, "workload=fft2d&shape=64x64&batch=16&library=cufft&max-abs=3&device=T4&tolerance=0.001")
    tab.value("""form.elements.workload.value = "gemm";
      form.elements.workload.dispatchEvent(new Event("change", {bubbles: true}))""")
    assert fields(tab) == {"workload": "gemm", "device": "T4", "tolerance": "0.001"}


def test_probing_a_busy_gpu_says_so(tab):
    with daemon(**FakeGpu().environment()) as service:
        service.settle()
        load(tab, service)
        service.change(FAKE_RIVAL_PERCENT=90)
        wait_for(lambda: service.status()["devices"][1]["utilisation"] == 0.9)
        click(tab, "Probe again", "#status")
        wait_for(lambda: not tab.value("byId('probe').disabled"))
        assert "90% busy, so nothing was measured" in text(tab, "#probed")


def test_messages_about_an_outage_end_with_it(tab, shared):
    def set_offline(offline):
        rates = {"latency": 0, "downloadThroughput": -1, "uploadThroughput": -1}
        tab.call("Network.emulateNetworkConditions", offline=offline, **rates)

    load(tab, shared, "workload=gemm&device=A100")
    set_offline(True)
    try:
        submit(tab, "ask")
        click(tab, "Probe again", "#status")
        for place in ("#answer", "#probed", "#trouble"):
            wait_for(lambda: "cannot be reached" in text(tab, place))  # noqa: B023
    finally:
        set_offline(False)
    tab.value("refresh()")
    assert "cannot be reached" not in tab.value("document.body.innerText")
    click(tab, "Ask again")
    wait_for(lambda: "Use cuBLAS" in text(tab, "#answer"))


def test_the_form_has_the_options_and_only_its_workloads_parameters(tab, shared):
    load(tab, shared, "workload=conv2d")
    offered = set(each(tab, "#ask [name]:enabled", "node.name"))
    assert offered >= {"library", "precision", "tolerance", "effort", "timeout", "refresh", "kernel"}
    assert not offered & {"heads", "model", "input"}


def test_refreshing_keeps_a_selection_an_opened_card_and_the_question(tab, shared):
    load(tab, shared)
    click(tab, "Show the whole program", "#standing")
    for selector in ("#standing pre", "#devices h3", "#version"):
        tab.value(f"getSelection().selectAllChildren(document.querySelector({selector!r}))")
        selected = tab.value("getSelection().toString()")
        assert selected
        tab.value("""request("page/status", 60).then(status => {
          status.devices.forEach(device => { device.utilisation = 0.42; });
          showStatus(status);
        })""")
        assert "load42%" in text(tab, "#devices")
        assert tab.value("getSelection().toString()") == selected
    assert "Show less" in text(tab, "#standing")

    submit(tab, "ask", workload="fft1d", device="T4", effort="estimate")
    load(tab, shared, tab.value("location.search.slice(1)"))
    kept = tab.value("[...new FormData(form).values()].filter(Boolean)")
    assert (kept, text(tab, "#answer")) == (["fft1d", "T4", "estimate"], "")


def test_a_wrong_token_and_a_hung_or_stopped_daemon_are_plain_to_see(tab, tmp_path):
    def trouble():
        return tab.value("byId('trouble').offsetHeight && byId('trouble').textContent") or ""

    (tmp_path / "file").touch()
    with daemon(PRECADVISOR_TOKEN="secret", PRECADVISOR_CACHE_DIR=tmp_path / "file") as service:
        service.settle()
        load(tab, service, width=360)
        wait_for(lambda: "needs its token" in trouble())
        assert text(tab, "h1") == "What this machine can do"
        for token, words in [("guess", "is wrong"), (" ", "needs its token"), ("€", "is wrong")]:
            submit(tab, "unlock", token=token)
            wait_for(lambda: words in trouble())  # noqa: B023
        submit(tab, "unlock", token="secret")
        wait_for(lambda: "Warning: The store cannot be used" in text(tab, "#findings"))
        assert (trouble(), tab.value("byId('unlock').offsetHeight")) == ("", 0)

        click(tab, "Probe again", "#status")
        wait_for(lambda: 'code="200",route="/v1/probe"' in service.get("/metrics").text)

        service.process.send_signal(signal.SIGSTOP)
        tab.value("void refresh()")
        wait_for(lambda: "may be hung. What is shown is from" in trouble())
        assert (text(tab, "#state"), tab.value("document.body.className")) == ("", "stale")
    tab.value("refresh()")
    assert "may have stopped" in trouble()
    tab.open("about:blank", 360)
