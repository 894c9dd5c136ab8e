"""What crept into a script is named at its line, and its time is charged to the right places."""

import html
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from precadvisor.arrays.torch import TorchAdapter
from precadvisor.core.devices import Gpu
from precadvisor.scripts.findings import findings_of
from precadvisor.scripts.record import TF32, Types
from precadvisor.scripts.watching.run import Run
from precadvisor.scripts.watching.tracer import Tracer
from tests.scripts.running import advised, line_of, profile_of, python, write

PLANTED = """
    import numpy as np

    WINDOW = np.hanning(1000)

    def clean(x):
        best = np.full(3, np.inf)
        spare = np.empty(1000)
        with np.errstate(all="ignore"):
            info = np.log(x - 1)
        wide = x.astype(np.float64) * WINDOW
        return x * 2.5 + x[np.arange(1000)] * len(WINDOW), np.minimum(best, np.inf), wide

    def promoting(x):
        y = x * np.sqrt(2)
        return (x * WINDOW).astype(np.float32)

    def drifting(level):
        with np.errstate(all="ignore"):
            for step in range(50):
                level = level - 1
                root = np.sqrt(level)  # <b>
                later = root * 2

    x = np.ones(1000, np.float32)
    clean(x)
    promoting(x)
    drifting(x * 37)
    half = np.ones((250, 250), np.float16)
    print(np.float32(half @ half)[0, 0])
"""


def test_promotion_nan_and_emulation_are_each_found_at_their_line(tmp_path):
    script = write(tmp_path, PLANTED)
    _, report, answer = advised(tmp_path, "--html", "page.html", "script.py")
    assert [(each["rule"], each["line"]) for each in answer["findings"]] == [
        ("not-finite", line_of(script, "info = ")),  # An infinity does not hide a later NaN.
        ("not-finite", line_of(script, "root = ")),
        ("promotion", line_of(script, "np.sqrt(2)")),
        ("promotion", line_of(script, "(x * WINDOW)")),
        ("emulated-half", line_of(script, "half @ half")),
    ]
    assert "`WINDOW` from line 3 promotes the work on `x` to FP64" in report
    assert "`np.sqrt(2)` promotes" in report
    assert answer["sites"][0]["precision"] == "fp16"
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert html.escape("# <b>") in page
    assert page.index("root = ") < page.index("seen to make NaN") < page.index("later = ")


def test_time_that_goes_to_files_is_a_good_answer(tmp_path):
    (tmp_path / "data.csv").write_text("1.5,2.5,3.5,4.5\n" * 100_000)
    write(
        tmp_path, "import numpy as np\nfor _ in range(3):\n    x = np.genfromtxt('data.csv', delimiter=',')"
    )
    _, _, answer = advised(tmp_path, "script.py")
    assert answer["headline"].startswith("Nothing to gain: ")
    assert answer["headline"].endswith("% of the time is reading files.")
    assert [answer["sites"][0][key] for key in ("line", "activity")] == [3, "reading files"]


def test_a_slow_statement_is_captured_after_tracing_has_paused(tmp_path):
    script = write(
        tmp_path,
        """
        import numpy as np
        a = np.ones((1500, 1500))
        for i in range(3_000_000):
            pass
        print()
        b = np.linalg.matrix_power(a / 1500, 8)
        print()
        """,
    )
    profile = profile_of(script)
    assert profile.record.regions[(str(script), 6, 6), "function"].captures


FAKE_GPU = """
    import time
    import numpy as np
    from precadvisor.arrays.adapter import ArrayAdapter
    from precadvisor.scripts.watching import looking

    class Queue:  # A device that works through what was launched while the host goes on.
        done = 0.0

        def record(self):
            return Event(max(self.done, time.perf_counter()))

        def between(self, start, end):
            return end.at - start.at if end.at <= time.perf_counter() else None

    class Event:
        def __init__(self, at):
            self.at = at

        def synchronize(self):
            time.sleep(max(self.at - time.perf_counter(), 0))

    queue = Queue()
    ArrayAdapter.place = lambda self, x: "cuda:0"
    looking.events_of = lambda adapter, place: queue

    def launch(seconds):
        queue.done = max(queue.done, time.perf_counter()) + seconds

    finish = lambda: queue.record().synchronize()
"""


def test_a_devices_work_is_charged_to_the_line_that_launched_it(tmp_path):
    (library := tmp_path / "site-packages").mkdir()
    write(library, FAKE_GPU, "fake_gpu.py")
    script = write(
        tmp_path,
        f"""
        import sys
        sys.path.append({str(library)!r})
        import numpy as np
        from fake_gpu import finish, launch
        x = np.ones(10)
        for _ in range(40):
            launch(0.015)
            launch(0.005)
            finish()
        """,
    )
    seconds = {line: own for (_, line), own in profile_of(script).own_seconds.items()}
    assert seconds[7] == pytest.approx(0.6, rel=0.3)
    assert seconds[7] > 1.5 * seconds[8]
    assert seconds[7] > 2 * seconds.get(9, 0)


@pytest.mark.parametrize(("units", "precision"), [(("fp16", "tf32"), "tf32"), (("fp16",), "fp32")])
def test_tf32_is_named_only_on_a_gpu_that_has_it(tmp_path, units, precision):
    line = str(script := write(tmp_path, "pass")), 1
    profile = profile_of(script)
    profile.record.notes[TF32, line], profile.record.types[line] = (
        ("conv2d",),
        Types("tf32", TorchAdapter, "cuda:0"),
    )
    gpu = Gpu(id="cuda:0", kind="gpu", name="a GPU", tensor_precisions=units)
    found = [(each.rule, each.line) for each in findings_of(profile, {"cuda:0": gpu}.get)]
    assert found == ([(TF32, 1)] if precision == "tf32" else [])
    assert profile.record.types[line].precision == precision


def test_numpy_is_not_used_while_it_is_being_imported(tmp_path):
    text = """
        import sys
        from precadvisor.scripts.watching.tracer import _is_numpy_ready

        class Finder:
            def find_spec(self, name, path, target=None):
                if "numpy.linalg" in sys.modules:
                    seen.add(_is_numpy_ready())

        seen = set()
        sys.meta_path.insert(0, Finder())
        import numpy
        print(seen, _is_numpy_ready())
    """
    assert python(tmp_path, write(tmp_path, text)) == (0, "{False} True\n", "")


def test_a_frame_that_another_thread_lets_go_of_does_not_move_the_tracer_there(tmp_path):
    tracer = Tracer(Run(str(tmp_path)))
    with ThreadPoolExecutor(1) as other:
        assert other.submit(lambda: (tracer.resume(None), sys.gettrace())[1]).result() is None
    assert not tracer.is_on
    tracer.end()


def test_arithmetic_in_the_arguments_of_a_plot_is_not_called_plotting(tmp_path):
    text = """
        import numpy as np

        imshow = len
        imshow(np.sin(np.arange(2e7)))
    """
    script = write(tmp_path, text)
    [(stack, _)] = profile_of(script).computing.most_common(1)
    assert stack[-1][1] == line_of(script, "np.sin")
