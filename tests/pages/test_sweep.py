import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from html import escape, unescape
from html.parser import HTMLParser

import pytest

from precadvisor.core.results import Finding
from precadvisor.pages.sweep import render_page
from tests.advice.sweeps.made_up import GPU, HALF_LOSES, HALF_WINS, fft_sweep
from tests.optional import require

AWKWARD_NAME = """<b id="name">GPU</b> & 'co' </title>""" + "x" * 120


def elements(page):
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda name, attributes: found.append((name, dict(attributes)))
    parser.feed(page)
    return found


def mixed_sweep():
    """Eight sizes, with all three grades."""
    times = {16 << step: HALF_WINS if step < 4 else HALF_LOSES for step in range(7)} | {2048: {}}
    sweep = fft_sweep(times, replace(GPU, name=AWKWARD_NAME))
    first, *rest = sweep.rungs
    points = tuple(replace(p, evidence="recorded", speedup_evidence="recorded") for p in first.points)
    return replace(sweep, rungs=(replace(first, points=points), *rest))


def test_a_name_stays_text_and_nothing_is_loaded():
    page = render_page(mixed_sweep())
    assert AWKWARD_NAME not in page
    assert AWKWARD_NAME in unescape(page)
    for name, attributes in elements(page):
        assert name not in ("script", "link", "img")
        assert not {"src", "href"} & set(attributes)
        assert attributes.get("id") != "name"
    assert not re.search(r"url\(|@import", page)


def test_template_syntax_in_a_name_is_text_and_control_characters_are_spaces():
    page = render_page(fft_sweep({128: HALF_WINS}, replace(GPU, name="{{ 6 * 7 }}\x1b{% if\udc80x")))
    assert "<h1>fft2d on {{ 6 * 7 }} {% if x</h1>" in page


@pytest.mark.parametrize(
    ("sweep", "words"),
    [
        (lambda: fft_sweep({128: HALF_WINS}, replace(GPU, peaks=())), "peaks or bandwidth are not known"),
        (lambda: fft_sweep({128: {}}, precisions="fp8"), "Nothing can run this size"),
        (lambda: fft_sweep({128: {}}, libraries="numpy"), "nothing to compare"),
    ],
)
def test_what_cannot_be_drawn_is_explained(sweep, words):
    assert words in render_page(sweep())


def test_backticks_become_code_and_what_they_hold_stays_text():
    finding = Finding("rule", "info", "See `<b>` or `x`.", "A lone ` stays.")
    page = render_page(replace(fft_sweep({128: HALF_WINS}), findings=(finding,)))
    assert "<li>See <code>&lt;b&gt;</code> or <code>x</code>. A lone ` stays.</li>" in page
    assert page.count("`") == 1


# The page has no script, so a host page frames it at each width and reports what the browser laid out.
_HOST = """<!doctype html><meta charset="utf-8"><body>{frames}<pre></pre><script>
onload = () => document.querySelector("pre").textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({{contentDocument: page, contentWindow: view}}) => {{
    const all = selector => [...page.querySelectorAll(selector)];
    const box = element => element.getBoundingClientRect();
    const look = mark => mark.tagName + view.getComputedStyle(mark).fill;
    const ticks = all("#speedups .tick.middle").map(box);
    return {{
      title: page.querySelector("h1").textContent,
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      ticksApart: ticks.slice(1).map((tick, i) => tick.left > ticks[i].right),
      pointsInside: all(".plot .mark").map(mark => {{
        const point = box(mark), plot = box(mark.closest(".plot"));
        return point.width > 5 && point.left > plot.left && point.right < plot.right
          && point.top > plot.top && point.bottom < plot.bottom;
      }}),
      looks: ["measured", "recorded", "estimated"].map(grade => look(all(`.plot .fp32.${{grade}} .mark`)[0])),
    }};
  }}));
</script>"""


def test_the_page_lays_out_in_chromium_on_a_phone_and_a_desktop(tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    require(browser, "Chromium")
    sweep = mixed_sweep()
    page = escape(render_page(sweep))
    frames = "".join(f'<iframe width="{width}" srcdoc="{page}"></iframe>' for width in (360, 1280))
    host = tmp_path / "host.html"
    host.write_text(_HOST.format(frames=frames), encoding="utf-8")
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    flags = ["--headless", "--disable-background-networking", f"--user-data-dir={tmp_path / 'profile'}"]
    command = [browser, *flags, *["--no-sandbox"] * as_root, "--dump-dom", host.as_uri()]
    shown = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout

    phone, desktop = json.loads(unescape(re.search(r"<pre>(.*?)</pre>", shown, re.DOTALL)[1]))
    for layout in (phone, desktop):
        assert layout["title"] == f"fft2d on {AWKWARD_NAME}"
        assert layout["overflow"] == 0
        assert layout["ticksApart"] == [True] * 7
        assert layout["pointsInside"] == [True] * 2 * sum(len(rung.points) for rung in sweep.rungs)
        assert len(set(layout["looks"])) == 3
