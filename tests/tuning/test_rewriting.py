"""Properties of the rewritten source, on made-up programs."""

import linecache
import random

import numpy as np
import pytest

from precadvisor.core.devices import Cpu
from precadvisor.tuning.functions.program import program_of
from precadvisor.tuning.functions.tunable import TunableFunction
from precadvisor.tuning.request import TuningRequest
from precadvisor.tuning.samples import SampleCall
from precadvisor.workloads.metric import Metric

LEAVES = [
    "a",
    "b",
    "c",
    "TABLE",
    "a[::-1]",
    "b.T",
    "np.arange(6)",
    "np.ones(6)",
    "np.eye(6)[2]",
    "np.full(6, s,)",
]
FORMS = [
    "{} + {}",
    "({} - {})",
    "({}) * s",
    "-({})",
    "np.sin({})",
    "np.maximum({},  # é\n {})",
    "({}).mean() + {}",
    "({}) / (1 + abs({}))",
    "helper({}, y={})",
    "({} if s > 1 else {})",
    "np.cumsum({})",
    "np.fft.ifft(np.fft.fft({})).real",
    "np.stack([{} * k for k in (1, 2)]).sum(axis=0)",
    "({}).astype(np.float64)",
]
STATEMENTS = [
    "{v} = {e}",
    "{v} = {e}",
    "{v} = ({e}) * 1.0; {v} += {f}",
    "{v} = ({e}) + 0.0\n    {v}[1:3] = ({f})[:2]",
    "for _ in range(2):\n        {v} = {e}",
    "if s > 1:\n        {v} = {e}\n    else:\n        {v} = {f}",
]


def made_up(seed):
    chance = random.Random(seed)

    def expression(depth):
        if depth == 0 or chance.random() < 0.15:
            return chance.choice(LEAVES)
        return chance.choice(FORMS).format(expression(depth - 1), expression(depth - 1))

    def statement():
        return chance.choice(STATEMENTS).format(v=chance.choice("abc"), e=expression(2), f=expression(1))

    body = "".join(f"    {statement()}\n" for _ in range(4))
    text = "def helper(x, y):\n    return x * 0.5 + y\n\n\n"
    text += f"def target(a, b, s):\n    c = a * b\n{body}    return c + a * 0.5, {expression(1)}\n"
    file, scope = f"<made up {seed}>", {"np": np, "TABLE": np.linspace(1, 2, 6)}
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec"), scope)
    return scope["target"], text


def call_of(seed, dtype):
    a, b = np.random.default_rng(seed).standard_normal((2, 6))
    return SampleCall((a, b.astype(dtype), 0.5 + seed % 2), {})


def tunable_of(function, dtype):
    request = TuningRequest("function", b"", b"", (), 1e-3, Metric(), Cpu(name="a CPU"), True)
    calls = [call_of(0, dtype), call_of(1, dtype)]
    tunable = TunableFunction(request, program_of(function), calls, lambda: None)
    assert "one-step" not in [finding.rule for finding in tunable.findings]
    return tunable


@pytest.mark.parametrize("seed", range(24))
def test_with_no_step_lowered_it_returns_just_what_the_original_does(seed):
    (function, text), dtype = made_up(seed), (np.float64, np.float32)[seed % 2]
    tunable, fresh = tunable_of(function, dtype), call_of(seed + 2, dtype)
    built = tunable.build(tunable.original)
    assert built.source in text
    for ours, theirs in zip(built.run(fresh), fresh.pass_to(function), strict=True):
        assert (ours.dtype, ours.tobytes()) == (theirs.dtype, theirs.tobytes())


@pytest.mark.parametrize("seed", range(24))
def test_with_any_steps_lowered_it_computes_what_the_search_judged(seed):
    function, chance = made_up(seed)[0], random.Random(seed)
    tunable = tunable_of(function, np.float64)
    mix = tuple(chance.choice(["fp32", "fp32", "fp64"]) for _ in tunable.original)
    built = tunable.build(mix)
    for number, call in enumerate(tunable.calls):
        results = zip(built.run(call), tunable.outputs(mix, number), call.pass_to(function), strict=True)
        for ours, judged, original in results:
            assert (ours.dtype, ours.tobytes()) == (original.dtype, judged.tobytes()), built.source
            np.testing.assert_allclose(ours, original, rtol=1e-3, atol=1e-3)
