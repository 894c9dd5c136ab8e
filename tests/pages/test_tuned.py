"""The page of `tune`, as Chromium lays it out."""

import numpy as np
import pytest

from tests.cli.running import run
from tests.daemon.browser import browser_tab
from tests.daemon.running import wait_for

PROGRAM = """
import numpy as np


def spectrum(x):
    centred_signal_without_offset = x - x.mean(axis=-1, keepdims=True)
    return np.abs(np.fft.rfft(centred_signal_without_offset * np.hanning(x.shape[-1]))) ** 2
"""
_LAYOUT = """document.readyState === "complete" && document.querySelector(".ranges") && (() => {
  const all = selector => [...document.querySelectorAll(selector)];
  const lines = cell => {
    const range = new Range();
    range.selectNodeContents(cell);
    return range.getClientRects().length;
  };
  const ticks = all(".tick").map(tick => tick.getBoundingClientRect());
  return {
    text: document.body.innerText,
    code: all(".headline code").map(code => code.textContent),
    overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
    broken: all(".settings td + td").filter(cell => lines(cell) > 1).map(cell => cell.textContent),
    cut: all(".ranges :is(td, th):first-child").filter(cell => cell.scrollWidth > cell.clientWidth).length,
    bars: all(".ranges svg").map(bar => Math.round(bar.getBoundingClientRect().width)),
    ticksApart: ticks.slice(1).every((tick, index) => tick.left > ticks[index].right),
  };
})()"""


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with browser_tab(tmp_path_factory.mktemp("chromium")) as tab:
        yield tab


def test_on_a_phone_the_tables_stay_whole_and_names_are_code(tab, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "phone.py").write_text(PROGRAM)
    np.save("x.npy", np.random.default_rng(0).normal(1e7, 1, (4, 256)))
    status, _, err = run("tune", "phone.py:spectrum", "--input=x.npy", "--precision=fp32", "--html=page.html")
    assert status == 0, err
    tab.open((tmp_path / "page.html").as_uri(), 390)
    layout = wait_for(lambda: tab.value(_LAYOUT))
    assert (layout["overflow"], layout["broken"], layout["cut"], layout["ticksApart"]) == (0, [], 0, True)
    assert min(layout["bars"]) == max(layout["bars"]) > 300
    assert (layout["code"], "`" in layout["text"]) == (["centred_signal_without_offset"], False)
