"""`precadvisor run` on twelve programs: python -m tests.benchmarks.whole_programs CLONES [NAME ...]

CLONES holds checkouts of github.com/scikit-image/scikit-image, jax-ml/jax and pytorch/examples, under those
names. It needs their libraries, Matplotlib, `patch`, and py-spy as the profiler to agree with.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from precadvisor.scripts.source import SourceFile

HERE = Path(__file__).parent
ENVIRONMENT = os.environ | {
    "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1",  # One example pickles its own NumPy data.
    "MPLBACKEND": "module://printed_figures",
    "PYTHONPATH": os.pathsep.join([str(HERE / "programs" / "site-packages"), *sys.path]),
}
ROUNDS = 3
NUMBER = re.compile(r"-?\d+\.\d+(?:e[-+]?\d+)?|\bnan\b|\binf\b")
CLOCK = re.compile(r"(ms/batch|time:) +[\d.]+")  # A program's own timings differ from run to run.
AUTOCAST = 'torch.autocast("cpu", dtype=torch.bfloat16)'


class Program(NamedTuple):
    path: str  # In programs/, or with a folder in CLONES.
    by_hand: dict[str, str]  # Five minutes of casts or autocast, as replacements in its source.
    tolerance: float = 1e-5
    arguments: tuple[str, ...] = ()
    setup: str = ""  # A shell command that makes its input.


def in_fp32(*expressions):
    return {each: f'({each}).astype("float32")' for each in expressions}


GALLERY = "scikit-image/doc/examples"
PROGRAMS = {
    "reaction": Program("reaction.py", in_fp32("0.1 + 0.15 * np.exp(-8 * (x**2 + 2 * y**2))")),
    "spectra": Program(
        "spectra.py",
        in_fp32("random.standard_normal((64, 2**16))", "signal.firwin(255, 0.4)", "np.hanning(2**16)"),
    ),
    "kernel_regression": Program(
        "kernel_regression.py",
        in_fp32("random.standard_normal((4000, 48))", "random.standard_normal((3000, 48))"),
    ),
    "embedding": Program("embedding.py", {"torch.no_grad()": f"torch.no_grad(), {AUTOCAST}"}, 0.01),
    "classifier": Program(
        "classifier.py", {"logits = model(x)": f"logits = {AUTOCAST}(model)(x).float()"}, 0.01
    ),
    "orbits": Program("orbits.py", {'x64", True': 'x64", False'}),
    "radon": Program(f"{GALLERY}/transform/plot_radon_transform.py", in_fp32("shepp_logan_phantom()")),
    "chan_vese": Program(f"{GALLERY}/segmentation/plot_chan_vese.py", in_fp32("img_as_float(data.camera())")),
    "gabor": Program(
        f"{GALLERY}/features_detection/plot_gabor.py",
        in_fp32(*(f"img_as_float(data.{name}())" for name in ("brick", "grass", "gravel"))),
    ),
    "advi": Program("jax/examples/advi.py", {}, 0.01),
    "sine_waves": Program(
        "examples/time_sequence_prediction/train.py",
        {"double": "float", "load('traindata.pt')": "load('traindata.pt').astype('float32')"},
        arguments=("--steps", "1"),
        setup='sed "s/^L = 1000/L = 250/" generate_sine_wave.py | "$PYTHON" -',
    ),
    "language_model": Program(
        "examples/word_language_model/main.py",
        {"\n            output = model(data)": f"\n            output = {AUTOCAST}(model)(data).float()"},
        0.01,
        ("--model", "Transformer", "--lr", "1", "--epochs", "1", "--data", "."),
        "for part in train:700 valid:20 test:20; do head -${part#*:} data/*/test.txt > ${part%:*}.txt; done",
    ),
}  # fmt: skip


def timed(folder, *arguments):
    """Run Python, and return its seconds and its stdout."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=ENVIRONMENT, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return time.perf_counter() - start, CLOCK.sub("", done.stdout.decode())


def under_run(folder, command):
    """Return the script's seconds and stdout under `run`, the seconds until the report, and the JSON."""
    import psutil

    flags, start = ["--json", "run.json", "--diff", "run.diff"], time.perf_counter()
    with open(folder / "out", "wb") as out, open(folder / "report", "wb") as err:
        launcher = [sys.executable, "-m", "precadvisor", "run", *flags, *command]
        empty_store = ENVIRONMENT | {"PRECADVISOR_CACHE_DIR": str(folder.with_name("store"))}
        process = psutil.Popen(launcher, cwd=folder, env=empty_store, stdout=out, stderr=err)
        while not (children := process.children()):
            time.sleep(0.01)
        children[0].wait()
        ended = time.perf_counter()
        assert process.wait() == 0, (folder / "report").read_text()
    text, answer = (folder / "out").read_text(), json.loads((folder / "run.json").read_text())
    return ended - start, CLOCK.sub("", text), time.perf_counter() - ended, answer


def place_of(path, line):
    """Return the function that a line is in, or at the top level its statement."""
    statement = SourceFile(path, Path(path).read_bytes(), is_main=True).by_line[line]
    return Path(path).name, (statement.function or statement).first


def profiled(folder, command):
    """Return py-spy's samples for each place in the folder's files, without those that import."""
    spy = ["py-spy", "record", "-f", "raw", "-o", "stacks", "--idle", "--full-filenames", "--nonblocking"]
    subprocess.run([*spy, "--", sys.executable, *command], cwd=folder, env=ENVIRONMENT, capture_output=True)
    found = Counter()
    for line in (folder / "stacks").read_text(errors="replace").splitlines():
        stack, _, count = line.rpartition(" ")
        own = re.findall(rf"\(({re.escape(str(folder))}/\w+\.py):([1-9]\d*)\)", stack)
        if own and "importlib" not in stack:
            found[own[-1]] += int(count)
    places = Counter()
    for (path, line), count in found.items():
        places[place_of(path, int(line))] += count
    return places


def error_of(text, expected):
    """Return the largest relative error among the printed numbers. One near zero counts as a thousandth."""
    found, exact = (np.array(NUMBER.findall(each), float) for each in (text, expected))
    differ = (found != exact) & ~(np.isnan(found) & np.isnan(exact))
    return np.max(np.abs(found - exact)[differ] / np.maximum(np.abs(exact[differ]), 1e-3), initial=0)


def check(name, program, clones, scratch):
    """Print a program's figures, and return the goals that it misses."""
    source = (clones if "/" in program.path else HERE / "programs") / program.path
    plain, by_hand, patched = (scratch / name / each for each in ("plain", "by_hand", "patched"))
    shutil.copytree(source.parent, plain)
    subprocess.run(
        program.setup, shell=True, cwd=plain, env=ENVIRONMENT | {"PYTHON": sys.executable}, check=True
    )
    command, text = [source.name, *program.arguments], source.read_text()
    for old, new in program.by_hand.items():
        assert old in text, old
        text = text.replace(old, new)
    (shutil.copytree(plain, by_hand) / source.name).write_text(text)
    places = profiled(plain, command)
    watched, output, waited, answer = under_run(plain, command)
    patch = (plain / "run.diff").read_bytes()
    subprocess.run(["patch", "-sp1"], cwd=shutil.copytree(plain, patched), input=patch, check=True)
    versions = [plain, *([by_hand] if program.by_hand else []), *([patched] if patch else [])]
    rounds = [{each: timed(each, *command) for each in versions} for _ in range(ROUNDS)]
    seconds, expected = min(each[plain] for each in rounds)
    usual = np.median([each[plain][0] for each in rounds])  # It is watched only once.
    hand_gain, gain = (seconds / min(r.get(each, r[plain])[0] for r in rounds) for each in (by_hand, patched))
    hand_error, error = (
        error_of(rounds[0].get(each, (0, expected))[1], expected) for each in (by_hand, patched)
    )
    hottest = place_of(*(answer["sites"][0][key] for key in ("file", "line")))
    print(
        f"{name:18} {usual:5.1f} s, watched {watched:5.1f} s, report {waited:4.1f} s;"
        f" by hand {hand_gain:.2f}× ({hand_error:.0e}), patched {gain:.2f}× ({error:.0e}),"
        f" projected {answer['speedup']:.2f}×; hottest {hottest}, py-spy's {places.most_common(2)}"
    )
    goals = {
        "same output": output == expected,
        "hottest place": places[hottest] >= 0.9 * max(places.values()),  # Samples cannot split a closer tie.
        "gain": hand_gain < 1.3 or gain >= 0.9 * hand_gain,
        "projection": abs(gain / answer["speedup"] - 1) <= 0.2,
        "error": error <= 10 * program.tolerance,
        "never slower": gain >= 1,
        "overhead": watched <= 1.2 * usual + 2,
        "report": waited <= 60,
    }
    missed = [goal for goal, is_met in goals.items() if not is_met]
    if missed or os.environ.get("VERBOSE"):
        print(f"  missed: {missed}\n{(plain / 'report').read_text()}\n{patch.decode()}")
    return missed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        names, folder = sys.argv[2:] or PROGRAMS, Path(scratch).resolve()
        sys.exit(sum(len(check(name, PROGRAMS[name], Path(sys.argv[1]), folder)) for name in names))
