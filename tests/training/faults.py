"""Networks and losses with one planted fault each, which shows in FP16 under a GPU's autocast."""

import inspect
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.functional import mse_loss

WIDTH = 32


class Gate(nn.Module):
    def forward(self, x):
        large = x * 1000
        gated = large * large
        return gated / 1e6


class RootMeanSquare(nn.Module):
    def forward(self, x):
        faint = x * 1e-4
        squares = faint * faint
        return faint / squares.mean(-1, keepdim=True).sqrt()


class Spread(nn.Module):
    def forward(self, x):
        gaps = x[:, None] - x[None]  # Those of a row from itself are 0.
        distances = torch.sqrt((gaps * gaps).mean(-1, keepdim=True) + 1e-12)
        return x + distances.mean(1)


class FaintBranch(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.branch = nn.Linear(width, width)

    def forward(self, x):
        return x + self.branch(x) * 1e-12


def gram_loss(output, target):
    features = output * 400
    gram = features.T @ features
    return gram.mean() / 1e6 + mse_loss(output, target)


def log_loss(output, target):
    chance = torch.sigmoid(output * 40)
    return -torch.log(chance + 1e-8).mean()


class Fault(NamedTuple):
    middle: type
    loss: object
    step: str
    phase: str
    problem: str
    code: str  # On the line that is to blame.

    def network(self):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(16, WIDTH), self.middle(), nn.Linear(WIDTH, 8))

    @property
    def line(self):
        lines, first = inspect.getsourcelines(self.loss if self.phase == "loss" else self.middle)
        return first + next(number for number, text in enumerate(lines) if self.code in text)


FAULTS = {
    "product": Fault(Gate, mse_loss, "1", "forward", "overflow", "large * large"),
    "squares": Fault(RootMeanSquare, mse_loss, "1", "forward", "underflow", "faint * faint"),
    "gram": Fault(nn.Tanh, gram_loss, "(loss)", "loss", "overflow", "features.T @"),
    "logarithm": Fault(nn.Identity, log_loss, "(loss)", "loss", "underflow", "torch.log"),
    "root": Fault(Spread, mse_loss, "1", "backward", "overflow", "torch.sqrt"),
    "branch": Fault(FaintBranch, mse_loss, "1.branch", "backward", "underflow", "1e-12"),
}


def gradients(network, loss, batch):
    """Return the gradients in plain FP32."""
    network.zero_grad()
    loss(network(batch[0]), batch[1]).backward()
    return {name: weight.grad.clone() for name, weight in network.named_parameters()}


def worst_error(network, truth, scale):
    errors = [
        (x.grad.cpu() / scale - truth[name]).double().norm() / truth[name].double().norm()
        for name, x in network.named_parameters()
    ]
    return float(torch.stack(errors).max())


def check_named(advice, fault):
    [step] = [step for step in advice.steps if step.problem]
    assert (step.name, step.phase, step.problem) == (fault.step, fault.phase, fault.problem)
    assert (step.file, step.line) == (__file__, fault.line)
    assert (advice.precision, list(advice.best.overrides)) == ("fp16", [fault.step])
    assert "The cause is fp16's range: in bf16" in advice.findings[0].message


def check_trains(step, fault):
    """The step has FP32's gradients on a batch that the search has not seen, and lowers its loss."""
    batch = batches()[-1]
    first = step.accumulate(batch)
    truth = gradients(fault.network(), fault.loss, batch)
    assert worst_error(step.module, truth, step.scaler.get_scale()) < 0.02
    assert [step(batch) for _ in range(20)][-1] < first


def batches(count=4):
    generator = torch.Generator().manual_seed(1)
    return [tuple(torch.randn(32, size, generator=generator) for size in (16, 8)) for _ in range(count)]
