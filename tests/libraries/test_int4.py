"""PyTorch's product with 4-bit weights."""

import pytest

import precadvisor
from tests.optional import require_module

QUESTION = {"shape": (3, 48, 256), "precisions": "int4", "libraries": "torch", "tolerance": 0.2}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_it_is_timed_and_never_multiplies_by_stale_weights(device):
    require_module("torch")
    import torch

    advice = precadvisor.recommend("gemm", device=device, timeout=120, **QUESTION)
    assert (advice.precision, advice.best.evidence, advice.best.error_evidence) == ("int4", *["measured"] * 2)
    assert 0.08 < advice.best.error < 0.12

    def is_near(c, a, b):
        return (c.float() - a.float() @ b.float()).norm() < 0.15 * c.float().norm()

    exec(advice.snippet, names := {})
    a, b, multiply = names["a"], names["b"], advice.function()
    assert is_near(names["c"], a, b)
    assert names["codes"].is_contiguous()  # Only the GPU's packing demands it.
    first, packed = b.clone(), multiply.with_weights(b)
    assert is_near(multiply(a, b), a, b)
    b.data.copy_(torch.randn_like(b))  # torch does not count a change through .data.
    assert is_near(multiply(a, b), a, b)
    b.data[5, 7] = 1000
    assert is_near(multiply(a, b), a, b)
    assert torch.equal(packed(a), names["c"])
    assert is_near(packed(a[0].float()), a[0], first)
    with pytest.raises(precadvisor.BadInput, match=r"tensor of shape \(256, 48\)"):
        multiply.with_weights(b.T)


@pytest.mark.parametrize(
    ("device", "shape", "why"),
    [("Tesla T4", (1, 4096, 4096), "compute capability 8.0"), ("A100", (1, 4096, 4000), "multiples of 128")],
)
def test_it_says_what_the_kernel_needs(device, shape, why):
    advice = precadvisor.recommend("gemm", device=device, **QUESTION | {"shape": shape})
    [row] = advice.candidates
    assert row.status == "unsupported"
    assert why in " ".join(finding.message for finding in row.findings)
