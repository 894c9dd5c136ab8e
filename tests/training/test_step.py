"""The step against a plain loop. Each test runs eagerly, on a fake CUDA graph, and on a real one."""

import copy
import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from tests.fakes import cuda_graphs
from tests.training.models import (
    PlainStep,
    assert_same_state,
    images,
    make_step,
    momentum,
    small_cnn,
    step_code,
)

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
graphs_only = pytest.mark.parametrize("way", ["fake", GPU], indirect=True)
SETTINGS = {"weight": 1.0}


@pytest.fixture(params=["eager", "fake", GPU])
def way(request, monkeypatch):
    device = "cuda" if request.param == "gpu" else "cpu"
    if request.param == "fake":
        cuda_graphs.install(monkeypatch)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    tags = ("fused",) if request.param == "eager" else ("fused", "cuda_graph")
    return SimpleNamespace(
        device=device,
        step=partial(make_step, device=device),
        tags=tags,
        images=partial(images, device=device),
    )


def pair(way, net=None, *tags, **how):
    net = (net or small_cnn()).to(way.device)
    plain = PlainStep(net, **how)
    return way.step(net, *way.tags, *tags, **how), plain


def run_both(step, plain, batches, between=lambda each, number: None):
    """Train both from one seed, and check the losses, the state and what is drawn next."""
    results = []
    for each in (step, plain):
        torch.manual_seed(2), random.seed(2)
        losses = []
        for number, batch in enumerate(batches):
            between(each, number)
            losses.append(each(batch))
        results.append((torch.stack(losses), torch.rand(4, device=losses[0].device)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    assert_same_state(step.module, plain.module, 1e-4)


def replays(step, count):
    return step.graphs is None or (step.graphs.replays, step.graphs.obstacle) == (count, None)


def test_dropout_batch_norm_a_schedule_and_last_batches_follow_the_plain_loop(way):
    step, plain = pair(way, optimizer=partial(torch.optim.AdamW, eps=1e-3))
    schedules = {each: torch.optim.lr_scheduler.ExponentialLR(each.optimizer, 0.8) for each in (step, plain)}
    run_both(step, plain, way.images(*[8, 8, 8, 3] * 4), lambda each, n: n and schedules[each].step())
    assert step.module[1].num_batches_tracked == 16
    assert step.optimizer.param_groups[0]["fused"]
    assert replays(step, 12)


def test_accumulation_takes_the_mean_and_clipping_its_norm(way):
    step, plain = pair(way, small_cnn(0), "channels_last")
    step.max_grad_norm = 0.5
    plain.optimizer.register_step_pre_hook(
        lambda *_: nn.utils.clip_grad_norm_(plain.module.parameters(), 0.5) and None
    )
    for first, second, last in [way.images(8, 8, 8)] * 2 + [way.images(8, 8, 3)]:
        step.accumulate(first), step.accumulate(*second), step(list(last))
        plain(first, second, last)
    step.update()  # Nothing is left to apply.
    assert_same_state(step.module, plain.module, 1e-4)
    assert replays(step, 6)


def test_freezing_modes_and_values_that_the_loss_reads_are_followed(way):
    def change(each, number):
        each.module[0].requires_grad_(number >= 4)
        each.module[1].train(number < 16)
        SETTINGS["weight"] = 1.0 if number < 28 else 0.1

    step, plain = pair(
        way,
        loss=lambda output, y: SETTINGS["weight"] * cross_entropy(output, y),
        optimizer=partial(torch.optim.Adam, eps=1e-3),
    )
    run_both(step, plain, way.images(*[4] * 32), change)
    assert replays(step, 24)


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x.flatten(1)) / self.calls


class Skipping(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1)) * (random.random() < 0.8)


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(nn.functional.dropout(x.flatten(1))) * (2 if x.sum() > 0 else 1)


@graphs_only
@pytest.mark.parametrize(
    ("kind", "why"), [(Counting, "keeps changing"), (Skipping, "on the host"), (Branching, "be captured")]
)
def test_what_a_graph_would_get_wrong_runs_eagerly(way, kind, why):
    step, plain = pair(way, kind(192, 5))
    with pytest.warns(UserWarning, match=why):
        run_both(step, plain, way.images(*[4] * 12))
    assert step.graphs.replays == 0


@graphs_only
def test_a_hook_that_is_added_later_fires(way):
    step, calls = pair(way)[0], []
    for number, batch in enumerate(way.images(*[4] * 8)):
        if number == 4:
            step.module[0].register_forward_hook(lambda *_: calls.append(1))
        step(batch)
    assert (len(calls), step.graphs.replays) == (4, 2)


@graphs_only
def test_capturing_again_disturbs_nothing_and_finds_an_unseen_change(way):
    hidden = np.ones(1)
    step, plain = pair(way, loss=lambda output, y: float(hidden[0]) * cross_entropy(output, y))
    step.graphs.next_recapture = 2
    run_both(step, plain, way.images(*[4] * 10))
    assert replays(step, 8)
    hidden[0] = 0.5
    with pytest.warns(UserWarning, match="changed unseen"):
        run_both(step, plain, way.images(4, 4))


@graphs_only
def test_a_last_batch_that_has_no_room_beside_the_graph_is_run_once(way):
    failures = [1]

    def loss(output, y):
        if len(y) == 3 and failures and failures.pop():
            raise torch.cuda.OutOfMemoryError
        return cross_entropy(output, y)

    step, plain = pair(way, loss=loss)
    with pytest.warns(UserWarning, match="no memory"):
        run_both(step, plain, way.images(4, 4, 4, 3, 4))


def test_fp16_scales_a_tiny_loss_and_loses_no_step_to_a_large_one(way):
    for factor in (1e-7, 1e3):
        how = {
            "loss": lambda output, y, factor=factor: factor * cross_entropy(output, y),
            "optimizer": partial(torch.optim.Adam, lr=1e-3, eps=1e-20),
        }
        net = small_cnn(0).to(way.device)
        net[0].bias.requires_grad_(False)  # In front of batch norm, its gradient is only rounding.
        start, plain = net[0].weight.detach().clone(), PlainStep(net, **how)
        step = way.step(net, *way.tags, dtype="float16", **how)
        for batch in way.images(*[8] * 5):
            step(batch), plain(batch)
        assert (net[0].weight - plain.module[0].weight).norm() < 0.2 * (net[0].weight - start).norm()
        assert step.optimizer.state[net[0].weight]["step"] == net[1].num_batches_tracked == 5
        assert replays(step, 3 if factor < 1 else 4)


def test_a_checkpoint_of_the_plain_loop_resumes_in_another_layout(way):
    step, plain = pair(way, small_cnn(0), "channels_last", optimizer=torch.optim.AdamW)
    for each in (step, plain):
        each.module[0].bias.requires_grad_(False)
    batches = way.images(*[8] * 4)
    [step(batch) for batch in batches], [plain(batch) for batch in batches[:2]]
    step.module.load_state_dict(plain.module.state_dict())
    step.optimizer.load_state_dict(copy.deepcopy(plain.optimizer.state_dict()))
    run_both(step, plain, batches)
    assert step.optimizer.param_groups[0]["fused"]
    assert replays(step, 6)


class OwnLoss(nn.Linear):
    def forward(self, pixels, labels):
        return {"loss": cross_entropy(super().forward(pixels.flatten(1)), labels)}


class TakesDict(nn.Linear):
    def forward(self, batch):
        return super().forward(batch["pixels"].flatten(1))


def test_every_form_of_batch_gives_the_same_step(way):
    own, takes = OwnLoss(192, 5), TakesDict(192, 5)
    takes.load_state_dict(own.state_dict())
    first, second = way.step(own, *way.tags, loss=None), way.step(takes, *way.tags)
    second.target = "labels"
    for x, y in images(4, 4, 4):
        first(pixels=x, labels=y), first({"labels": y, "pixels": x}), first(x.double().numpy(), y.numpy())
        second({"labels": y, "pixels": x}), second({"pixels": x}, y), second(pixels=x, labels=y)
    assert_same_state(own, takes)
    with pytest.raises(ValueError, match="and then the target"):
        second(x)
    with pytest.raises(ValueError, match="no loss of its own"):
        way.step(small_cnn(), loss=None)(x)


def test_the_snippet_needs_no_precadvisor_and_trains_alike(way):
    text, names = str(step_code(*way.tags, device=way.device)), {"__name__": "snippet"}
    assert "precadvisor" not in text
    exec(text, names)
    net, batches = small_cnn(0), way.images(4, 4, 4, 4, 3)
    plain = PlainStep(net.to(way.device))
    names["train"](net, batches, cross_entropy, momentum)
    list(map(plain, batches))
    assert_same_state(net, plain.module, 1e-4)


def test_only_common_sizes_are_compiled_and_only_the_first_is_autotuned(monkeypatch):
    calls = []

    def compile_(run, dynamic):
        return lambda batch: calls.append((dynamic, torch.backends.cudnn.benchmark)) or run(batch)

    monkeypatch.setattr(torch, "compile", compile_)
    step = make_step(nn.Sequential(nn.Flatten(), nn.Linear(192, 5)), "compiled")
    list(map(step, images(4, 4, 3, 4)))
    assert calls == [(False, True)] * 3
    list(map(step, images(*[2, 3] * 26)))
    assert calls[3:] == [(True, False)] * 3
    assert not torch.backends.cudnn.benchmark


class Waiting(nn.Linear):
    def forward(self, x):
        torch.cuda.synchronize()
        return super().forward(nn.functional.dropout(x.flatten(1)))


@pytest.mark.parametrize("way", [GPU], indirect=True)
def test_a_capture_that_the_driver_spoils_leaves_cuda_usable(way):
    with pytest.warns(UserWarning, match="be captured"):
        run_both(*pair(way, Waiting(192, 5)), way.images(*[4] * 5))
    step, plain = pair(way)
    run_both(step, plain, way.images(*[4] * 5))
    assert replays(step, 3)
