"""Small models, and the plain loop that a step must agree with."""

import copy

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from precadvisor.runners.templates import Snippet


def small_cnn(dropout=0.2):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(dropout), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8 * 6 * 6, 5))


def images(*sizes, device="cpu"):
    random = torch.Generator().manual_seed(1)
    batches = [
        (torch.randn(n, 3, 8, 8, generator=random), torch.randint(5, (n,), generator=random)) for n in sizes
    ]
    return [(x.to(device), y.to(device)) for x, y in batches]


def momentum(weights):
    return torch.optim.SGD(weights, 0.02, momentum=0.9)


def step_code(*tags, dtype="float32", device="cpu"):
    tags = (*tags, "sets_tf32", *(["autocast"] if dtype != "float32" else []))
    return Snippet("torch_train.py", tags, {"device": device, "dtype": dtype, "tf32": False, "overrides": []})


def make_step(net, *tags, loss=cross_entropy, optimizer=momentum, **how):
    return step_code(*tags, **how).execute()["make_step"](net, loss, optimizer)


class PlainStep:
    """The loop from torch's own manual, on a copy of the model."""

    def __init__(self, net, loss=cross_entropy, optimizer=momentum):
        self.module, self.loss = copy.deepcopy(net), loss
        self.optimizer = optimizer(self.module.parameters())

    def __call__(self, *batches):
        self.optimizer.zero_grad()
        for x, y in batches:
            loss = self.loss(self.module(x), y)
            (loss / len(batches)).backward()
        self.optimizer.step()
        return loss.detach()


def assert_same_state(first, second, tolerance=1e-5):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=tolerance, atol=tolerance)
