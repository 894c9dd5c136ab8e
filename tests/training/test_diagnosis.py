import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.checkpoint import checkpoint

import precadvisor
from precadvisor import BadInput, NoAnswer
from tests.training.faults import (
    FAULTS,
    WIDTH,
    Gate,
    batches,
    check_named,
    check_trains,
    gradients,
    worst_error,
)
from tests.tuning.cases import problems
from tests.tuning.conftest import in_process  # noqa: F401

pytestmark = pytest.mark.usefixtures("in_process")
every_fault = pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)


def tuned(network, loss=mse_loss, samples=None, **more):
    return precadvisor.tune(network, samples or batches(3), loss=loss, **{"precisions": "fp16", **more})


def around(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, WIDTH), *middle, nn.Linear(WIDTH, 8))


@every_fault
def test_a_planted_fault_is_named_for_a_gpu_that_is_not_here(fault):
    advice = tuned(fault.network(), fault.loss, device="H100")
    check_named(advice, fault)
    assert '"cuda' in advice.snippet


@every_fault
def test_a_planted_fault_is_named_and_the_step_trains(fault):
    network = fault.network()
    advice = tuned(network, fault.loss, device="cpu")
    check_named(advice, fault)
    assert all(map(torch.equal, network.parameters(), fault.network().parameters()))
    step = advice.function()
    assert step.module is network
    check_trains(step, fault)


def test_the_snippet_trains_without_precadvisor(tmp_path):
    fault, names = FAULTS["root"], {}
    advice = tuned(fault.network(), device="cpu")
    assert "precadvisor" not in advice.snippet
    exec(advice.snippet, names)
    check_trains(names["make_step"](fault.network(), fault.loss), fault)
    with pytest.raises(NoAnswer, match="cannot be exported"):
        advice.save(tmp_path / "step")


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(WIDTH, WIDTH), Gate())

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)


@pytest.mark.parametrize("middle", [Gate, Checkpointed])
def test_apply_serves_a_loop_and_leaves_no_hook(middle):
    network, batch = around(middle()), batches()[-1]
    truth, weights = gradients(network, mse_loss, batch), list(network.parameters())
    advice = tuned(network, device="cpu")
    assert list(problems(advice).values()) == ["overflow"]
    applied = advice.apply(network)
    network.zero_grad()
    (mse_loss(applied(batch[0]), batch[1]) * 1024).backward()
    assert 1e-5 < worst_error(network, truth, 1024) < 0.02
    assert list(map(id, applied.parameters())) == list(map(id, weights))
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in network.modules())
    torch.save(applied, io.BytesIO())
    assert copy.deepcopy(applied)(batch[0]).isfinite().all()


def test_a_sound_network_with_dropout_and_batch_norm_keeps_nothing_wide():
    samples = [[x, y.argmax(1)] for x, y in batches(3)]  # Lists, as a DataLoader gives them.
    loss = nn.CrossEntropyLoss(torch.linspace(1, 2, 8))
    advice = tuned(around(nn.BatchNorm1d(WIDTH), nn.ReLU(inplace=True), nn.Dropout()), loss, samples)
    assert (advice.best.overrides, problems(advice)) == ({}, {})
    assert (advice.metric, advice.workload["training"]) == ("gradients", True)
    assert "loss-scaling" in [finding.rule for finding in advice.findings]


def test_each_of_several_faults_is_found_behind_the_first():
    advice = tuned(around(Gate(), nn.Linear(WIDTH, WIDTH), FAULTS["root"].middle()), FAULTS["gram"].loss)
    assert [(step.name, step.phase) for step in advice.steps if step.problem] == [
        ("1", "forward"),
        ("(loss)", "loss"),
        ("3", "backward"),
    ]
    assert "`1` (faults.py" in advice.findings[0].message


class Offset(nn.Module):
    def forward(self, x):
        return (x + 400) - 400


def test_too_few_digits_are_said_to_be_bf16s_own():
    advice = tuned(around(Offset()), precisions="bf16")
    assert list(advice.best.overrides) == ["1"]
    assert "The cause is bf16's few digits: in fp16" in advice.findings[0].message


class Steep(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * 1e6 * 1e6 / 1e12


class Custom(nn.Module):
    def forward(self, x):
        return Steep.apply(x)


def test_a_custom_backward_pass_is_named():
    advice = tuned(around(Custom()))
    assert problems(advice) == {"1": "overflow"}
    assert "in the backward pass, at `Steep`" in advice.findings[0].message


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = around(Gate())

    def forward(self, x, labels):
        return {"loss": cross_entropy(self.body(x), labels)}


def test_a_model_may_return_its_own_loss():
    samples = [{"x": x, "labels": y.argmax(1)} for x, y in batches(3)]
    advice = tuned(
        OwnLoss(), None, samples, training=True, optimizer=lambda weights: torch.optim.SGD(weights, 0.1)
    )
    assert problems(advice) == {"body.1": "overflow"}
    step = advice.function()
    assert isinstance(step.optimizer, torch.optim.SGD)
    assert step(samples[0]) > step(samples[0])


def test_a_tolerance_bounds_the_outputs_and_the_gradients_still_count():
    assert tuned(around(Offset())).best.overrides == {}
    assert "1" in tuned(around(Offset()), tolerance=0.01).best.overrides
    assert "1.branch" in tuned(FAULTS["branch"].network(), tolerance=0.01).best.overrides


class Root(nn.Module):
    def forward(self, x):
        return torch.sqrt(x * 0)


class Masked(nn.Module):
    def forward(self, x):
        mask = torch.zeros(WIDTH).masked_fill(torch.arange(WIDTH) < 4, -torch.inf)
        return (x + mask).softmax(-1).to(x.dtype) * WIDTH


def test_a_mask_is_not_taken_for_the_fault():
    assert problems(tuned(around(Masked(), Gate()))) == {"2": "overflow"}


def test_a_nan_that_fp32_has_too_is_located():
    with pytest.raises(BadInput, match=r"even in fp32: in the backward pass, `sqrt` in `1` \(test_diag"):
        tuned(around(Root()))
    with pytest.raises(BadInput, match="even in fp32: in the loss, `log`"):
        tuned(around(), lambda output, target: output.log().mean())
    with pytest.raises(BadInput, match="even in fp32: in the loss, `log` in"):
        tuned(around(Masked()), lambda output, target: -output.relu().log().mean())
    samples = batches(3)
    samples[1][0][0, 0] = torch.nan
    with pytest.raises(BadInput, match=r"on sample 2.*`linear` in `0` is given inf or NaN"):
        tuned(around(Masked()), samples=samples)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"network": torch.sin}, "needs the torch.nn.Module itself"),
        ({"loss": nn.MSELoss}, r"give MSELoss\(\)"),
        ({"loss": lambda output, target: output}, "one value"),
        ({"samples": [torch.ones(4, 16)]}, "and then the target"),
        ({"loss": None, "training": True, "samples": [torch.ones(4, 16)]}, "no loss of its own"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(BadInput, match=message):
        tuned(**{"network": around(), **changes})
