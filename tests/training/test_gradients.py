"""The judge of gradients, on real modules."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from precadvisor.libraries.torch.gradients import gradients_of, reference_gradients
from precadvisor.runners.gradients import judge_gradients
from tests.training.models import assert_same_state, images, make_step, small_cnn

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def verdict(make, batch, dtype, *tags, scale=1.0, device="cpu", loss=cross_entropy):
    def step_of(*tags, **how):
        torch.manual_seed(0)
        return make_step(make(), *tags, device=device, loss=loss, **how)

    wide, step = step_of(), step_of(*tags, dtype=dtype)
    [reference] = reference_gradients(wide.module, wide.loss_of, [wide.batch_of(batch, {})])
    assert_same_state(wide.module, step.module, 0)
    return judge_gradients(
        reference, gradients_of(step.module, partial(step.loss_of, step.batch_of(batch, {})), scale)
    )


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 16, 1), nn.Linear(16, 5)
        self.attention = nn.TransformerEncoderLayer(16, 2, 32, 0.3, "gelu", batch_first=True)

    def forward(self, x):
        x = nn.functional.dropout(self.first(x), 0.5)
        return self.last(self.attention((x + torch.randn_like(x)).flatten(2).mT)[:, 0])


@on_each_device
def test_draws_are_the_same_in_any_type_and_layout(device):
    assert 0 < verdict(Noisy, images(16), "bfloat16", "channels_last", device=device).error < 0.05


def test_a_gradient_that_is_truly_zero_is_not_held_against_a_setting():
    assert verdict(small_cnn, images(16), "bfloat16").error < 0.2  # The first bias is in front of batch norm.


def test_a_bias_whose_gradient_cancels_in_a_balanced_batch_is_not_held_against_a_setting():
    def classifier():
        head = nn.Linear(192, 2)
        nn.init.normal_(head.weight, std=1e-4), nn.init.zeros_(head.bias)
        return nn.Sequential(nn.Flatten(), head)

    assert verdict(classifier, (images(16)[0][0], torch.arange(16) % 2), "bfloat16").error < 0.1


class FaintBranch(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.faint = nn.Linear(192, 5), nn.Linear(192, 5, bias=False)

    def forward(self, x):
        return self.main(x.flatten(1)) + 1e-13 * self.faint(x.flatten(1)).float()


def test_a_small_lost_gradient_does_not_hide_in_the_total():
    assert verdict(FaintBranch, images(16), "float16", scale=2**16)[1:] == ("faint.weight", "underflow")
    assert verdict(FaintBranch, images(16), "bfloat16").problem is None
    assert verdict(FaintBranch, images(16), "float16", scale=2**30).problem == "overflow"


class FarCentres(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(100 + 0.1 * torch.randn(5, 192))

    def forward(self, x):
        x = 100 + 0.1 * x.flatten(1)
        return 2 * (x @ self.centres.T) - self.centres.square().sum(1) - x.square().sum(1, keepdim=True)


def test_cancellation_is_not_excused_as_noise():
    assert verdict(FarCentres, images(64), "bfloat16")[1:] == ("centres", "rounding")


def test_a_deep_network_whose_fp32_gradients_are_chaotic_may_train_in_bf16():
    def deep():
        blocks = [(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU()) for _ in range(30)]
        return nn.Sequential(nn.Flatten(), nn.Linear(192, 32), *sum(blocks, ()), nn.Linear(32, 5))

    assert verdict(deep, images(32), "bfloat16").problem is None
