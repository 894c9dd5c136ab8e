"""Answers about training steps on an NVIDIA GPU, and the steps that are compiled."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import precadvisor
from tests.optional import require_module
from tests.training.models import PlainStep, assert_same_state, images, make_step, small_cnn
from tests.workloads.networks import finding

pytestmark = pytest.mark.gpu


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Flatten(), nn.Linear(192, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 5)
    ).cuda()


def test_a_small_step_is_bound_by_the_host_and_its_graph_trains_the_users_model():
    net, [batch] = small_cnn(), images(32)
    advice = precadvisor.recommend(model=net, sample=batch, training=True, loss=cross_entropy, timeout=100)
    assert_same_state(net, small_cnn(), 0)
    tried = [candidate for candidate in advice.candidates if candidate.evidence == "measured"]
    assert [(candidate.variant, candidate.findings) for candidate in tried if candidate.status != "ok"] == []
    assert sum("cuda_graph" in (candidate.variant or "") for candidate in tried) == 8
    state_bytes = 16 * sum(
        weight.numel() for weight in net.parameters()
    )  # With gradients and Adam's moments.
    assert all(state_bytes < candidate.memory_bytes < 2**29 for candidate in tried)
    step = advice.function()
    losses = [step(batch) for _ in range(30)]
    assert losses[-1] < losses[0] / 2
    assert net[1].num_batches_tracked == 30
    net.zero_grad()
    advice.apply(net).eval()(batch[0]).sum().backward()
    assert net[0].weight.grad.any()
    assert "bound by the host" in finding(advice, "step-bound-by-host")
    assert step.graphs.replays == 28


@pytest.mark.parametrize(("option", "tolerance"), [("compiled", 0.03), ("torchao", 0.2)])
def test_a_compiled_graph_follows_the_plain_loop_through_a_last_batch(option, tolerance):
    if option == "torchao":
        require_module("torchao")
        if torch.cuda.get_device_capability() < (8, 9):
            pytest.skip("needs FP8")
    net = perceptron()
    plain, start = PlainStep(net), net[1].weight.detach().clone()
    step = make_step(net, option, "cuda_graph", dtype="bfloat16", device="cuda")
    for batch in images(32, 32, 32, 32, 7, 32, device="cuda"):
        step(batch), plain(batch)
    assert (step.graphs.replays, step.graphs.obstacle) == (3, None)
    assert type(net[1]) is nn.Linear
    assert 0 < (net[1].weight - plain.module[1].weight).norm() < tolerance * (net[1].weight - start).norm()
