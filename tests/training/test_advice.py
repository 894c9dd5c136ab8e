"""Asking about a training step, with real trials on the CPU."""

import copy
import statistics
import threading
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import precadvisor
from precadvisor.api.question import parse_question
from precadvisor.core.setting import Setting
from precadvisor.runners.base import TrialInputs
from precadvisor.runners.gradients import judge_gradients
from tests.advice.cases import make_case
from tests.fakes import cuda_graphs
from tests.optional import require_module
from tests.training.models import PlainStep, assert_same_state, images, momentum, small_cnn
from tests.workloads.networks import finding

ask = partial(precadvisor.recommend, training=True, device="cpu", timeout=200)


def test_digits_trained_in_each_advised_precision_end_within_the_spread_of_fp32(keep_when_busy):
    require_module("sklearn")
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)

    def network(seed):
        torch.manual_seed(seed)
        return nn.Sequential(
            nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 10)
        )

    def held_out_loss(step, seed):
        torch.manual_seed(seed)
        for rows in [rows for _ in range(14) for rows in torch.randperm(1400).split(64)][:300]:
            step((x[rows], y[rows]))
        return cross_entropy(step.module.eval()(x[1400:]), y[1400:]).item()

    plain = [held_out_loss(PlainStep(network(seed)), seed) for seed in range(5)]
    seed = plain.index(statistics.median(plain))  # The best or the worst would be on the edge by definition.
    assert max(plain) < 0.5
    for precision in (None, "fp32", "bf16", "fp16"):
        net = network(seed)
        advice = ask(
            model=net, sample=(x[:64], y[:64]), loss=cross_entropy, optimizer=momentum, precisions=precision
        )
        assert_same_state(net, network(seed), 0)
        assert (advice.best.evidence, advice.metric) == ("measured", "gradients")
        step = advice.function()
        assert step.module is net
        assert min(plain) <= held_out_loss(step, seed) <= max(plain), precision


def test_a_loss_and_an_optimiser_that_refer_to_the_model_get_the_trials_copy():
    net, [batch] = small_cnn(), images(16)
    net.register_parameter("pull", nn.Parameter(torch.ones(4, 4)))  # Only the loss reads it.
    optimiser = torch.optim.RMSprop([{"params": net[5].parameters(), "lr": 0.1}, {"params": [net.pull]}])

    def loss(output, target):
        return cross_entropy(output, target) + (net.pull - 1).sqrt().sum()

    advice = ask(model=net, sample=list(batch), loss=loss, optimizer=optimiser, precisions="fp32")
    assert advice.best is None
    assert "gradient of pull holds infinity or NaN" in advice.headline
    assert not any("fused" in (candidate.variant or "") for candidate in advice.candidates)
    assert not optimiser.state


def test_a_transformers_model_is_trained_on_its_own_loss_and_a_tolerance_bounds_its_outputs():
    require_module("transformers")
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    net = GPT2LMHeadModel(
        GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    )
    tokens = torch.randint(50, (4, 8))
    batch = {"input_ids": tokens, "labels": tokens}
    advice = ask(model=net, sample=batch, tolerance=1e-4, precisions=["fp32", "bf16"])
    [narrow] = [candidate for candidate in advice.candidates if candidate.variant == "autocast+fused"]
    assert (advice.precision, advice.metric, narrow.status) == ("fp32", "l2", "inaccurate")
    assert finding(narrow, "gradients").startswith("No gradient is off")
    step = advice.function()
    losses = [step(batch) for _ in range(20)]
    assert losses[-1] < losses[0] - 0.1


@pytest.mark.parametrize("dropout", [0, 0.2])
def test_the_trial_of_a_captured_step_has_the_references_gradients(dropout, monkeypatch):
    cuda_graphs.install(monkeypatch)
    net, [batch] = small_cnn(dropout), images(16)
    case = make_case("cnn", model=net, sample=batch, training=True, loss=cross_entropy, on="Zen 3")
    runner, given = case.runners["torch"], TrialInputs([(None, x.numpy()) for x in batch], None)
    runner.load()
    [reference] = runner.prepare(Setting("torch", "fp32"), given).reference_gradients([given.operands])
    run = runner.prepare(Setting("torch", "fp32", ("channels_last", "fused", "cuda_graph")), given)
    run.checked_call()
    assert judge_gradients(reference, run.gradients(given.operands)).error < 1e-4
    run.call()
    assert run.call.func.graphs.replays == 3


def test_a_target_without_a_loss_gets_a_hint():
    case = make_case("cnn", model=small_cnn(), sample=images(2)[0], training=True, on="Zen 3")
    runner = case.runners["torch"]
    runner.load()
    with pytest.raises(precadvisor.Error, match="is the target, give loss="):
        runner.prepare(runner.default(), TrialInputs([(None, x.numpy()) for x in images(2)[0]], None))


class TinyDifferences(nn.Linear):
    def forward(self, x):
        return super().forward((1e9 + x) - 1e9)


def test_a_model_that_needs_its_fp64_is_not_advised_to_train_in_fp32():
    torch.manual_seed(0)
    net, batch = TinyDifferences(8, 3).double(), (torch.randn(16, 8).double(), torch.randint(3, (16,)))
    advice = ask(model=net, sample=batch, loss=cross_entropy, precisions="fp32")
    assert advice.best is None
    assert "gradient of weight is lost" in advice.headline


def test_the_key_of_a_stored_answer_covers_the_loss_the_optimiser_and_frozen_layers():
    net, [batch] = small_cnn(), images(4)

    def key(net=net, loss=cross_entropy, **more):
        return parse_question(model=net, sample=batch, training=True, loss=loss, **more).workload.model.digest

    frozen = copy.deepcopy(net)
    frozen[1].eval()
    keys = [key(), key(frozen), key(optimizer=momentum), key(optimizer=momentum(net.parameters()))]
    keys += [key(loss=lambda output, y, k=k: k * cross_entropy(output, y)) for k in (1, 2)]
    keys += [key(loss=nn.CrossEntropyLoss(label_smoothing=share)) for share in (0, 0.1)]
    keys += [key(optimizer=partial(torch.optim.Adam, amsgrad=on)) for on in (False, True)]
    assert len(set(keys)) == len(keys)
    assert key(copy.deepcopy(net), optimizer=momentum) == keys[2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"training": False}, "add training=True"),
        ({"sample": torch.ones(2, 3, 8, 8)}, "and then the target"),
        ({"loss": nn.CrossEntropyLoss}, r"give CrossEntropyLoss\(\)"),
        ({"loss": partial(cross_entropy, threading.Lock())}, "cannot be copied"),
        ({"optimizer": "adam"}, "callable from parameters"),
        ({"optimizer": len}, "returned int"),
        ({"optimizer": torch.optim.LBFGS}, "your own loop"),
        ({"optimizer": momentum(nn.Linear(1, 1).parameters())}, "none of the model's"),
        ({"model": small_cnn().requires_grad_(False)}, "no weight to train"),
        ({"model": "resnet50"}, "as a torch.nn.Module"),
    ],
)
def test_bad_input_names_its_cause(changes, message):
    with pytest.raises(precadvisor.BadInput, match=message):
        ask(**{"model": small_cnn(), "sample": images(2)[0], "loss": cross_entropy} | changes)
