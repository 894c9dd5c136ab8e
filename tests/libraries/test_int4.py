"""PyTorch's product with 4-bit weights."""

import pytest

import precadvisor
from tests.optional import require_module

QUESTION = {"shape": (3, 48, 256), "precisions": "int4", "libraries": "torch", "tolerance": 0.2}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_it_is_timed_and_packs_each_weight_once_until_that_changes(device, monkeypatch):
    require_module("torch")
    import torch

    from precadvisor.libraries.torch import int4

    advice = precadvisor.recommend("gemm", device=device, timeout=120, **QUESTION)
    assert (advice.precision, advice.best.evidence, advice.best.error_evidence) == ("int4", *["measured"] * 2)
    assert 0.08 < advice.best.error < 0.12

    def is_near(c, a, b):
        return (c.float() - a.float() @ b.float()).norm() < 0.15 * c.float().norm()

    exec(advice.snippet, names := {})
    a, b, multiply, packings, pack = names["a"], names["b"], advice.function(), [], int4.pack
    assert is_near(names["c"], a, b)
    assert names["codes"].is_contiguous()  # Only the GPU's packing demands it.
    monkeypatch.setattr(int4, "pack", lambda *given: packings.append(1) or pack(*given))
    other = torch.randn_like(b)
    assert all(is_near(multiply(a, weights), a, weights) for weights in (b, other, b, other))
    assert len(packings) == 2
    assert is_near(multiply(a, b.neg_()), a, b)
    assert is_near(multiply(a.float(), other.float()), a, other)


@pytest.mark.parametrize(
    ("device", "shape", "why"),
    [("Tesla T4", (1, 4096, 4096), "compute capability 8.0"), ("A100", (1, 4096, 4000), "multiples of 128")],
)
def test_it_says_what_the_kernel_needs(device, shape, why):
    advice = precadvisor.recommend("gemm", device=device, **QUESTION | {"shape": shape})
    [row] = advice.candidates
    assert row.status == "unsupported"
    assert why in " ".join(finding.message for finding in row.findings)
