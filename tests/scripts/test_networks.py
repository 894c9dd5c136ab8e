"""A torch module's call and a training step are captured, replayed and patched. No result rests on a time."""

import shutil

import pytest

from precadvisor.core.setting import Setting
from precadvisor.scripts.module_patch import STEP_SETTINGS, ModuleCall, call_edits, step_edits
from precadvisor.scripts.networks import NetworkReplay
from precadvisor.scripts.patch import as_patch
from precadvisor.scripts.record import INFERENCE, TRAINING
from precadvisor.scripts.replay import captured_values
from tests.optional import require, require_module
from tests.scripts.running import apply_patch, line_of, profile_of, python, write

SCRIPT = """
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = nn.Linear(512, 512), nn.Linear(512, 4)

        def forward(self, x, state):
            state = torch.tanh(self.cell(x + state))
            return self.head(state), state

    torch.manual_seed(0)
    net, data, state = Net(), torch.randn(20_000, 512), torch.zeros(500, 512)
    optimizer = torch.optim.SGD(net.parameters(), 0.01, momentum=0.5)
    for x in data.split(500):
        optimizer.zero_grad()
        if len(x):  # step
            state = state.detach()
            logits, state = net(x, state)
        loss = (logits**2).mean()
        (loss / 2).backward()
        optimizer.step()
    print(loss.detach().numpy(), logits.detach().numpy().std())
    encoder = nn.Sequential(nn.Linear(512, 512), nn.ReLU())
    with torch.no_grad():
        for x in data.split(500) * 3:
            codes = encoder(x)  # call
    print(codes.numpy().std())
"""


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    require_module("torch")
    script = write(tmp_path_factory.mktemp("script"), SCRIPT)
    profile = profile_of(script)
    found = {(span[1], kind): region for (span, kind), region in profile.regions.items()}
    step, call = (
        found[line_of(script, f"# {x}"), kind] for x, kind in (("step", TRAINING), ("call", INFERENCE))
    )
    return script, profile, step, call


def test_a_step_is_raced_in_just_the_settings_that_a_patch_can_have(watched, tmp_path):
    _, profile, step, _ = watched
    advice = NetworkReplay(profile, step, TRAINING).advise(tmp_path, None, 60, None).advice
    timed = {(each.precision, each.variant) for each in advice.candidates if each.evidence == "measured"}
    assert (advice.metric, timed) == ("gradients", {("fp32", None), ("bf16", "autocast")})


def test_a_batch_is_captured_without_the_data_set_that_it_is_a_view_of(watched):
    _, profile, _, call = watched
    capture = profile.record.regions[call.span, INFERENCE].captures[0]
    assert captured_values(capture.path)["args"][0].shape == (500, 512)
    assert capture.size < 3e6


def test_the_patched_script_gives_nearly_the_same_numbers_in_the_same_types(watched, tmp_path):
    require(shutil.which("patch"), "patch")
    script, profile, step, call = watched
    floats = NetworkReplay(profile, step, TRAINING).float_outputs()
    edits = step_edits(step, STEP_SETTINGS[0], "cpu", floats)
    edits += call_edits(
        call, ModuleCall("encoder", "fp32", True, True, True), Setting("torch", "bf16"), "cpu"
    )
    shutil.copy(script, tmp_path)
    apply_patch(tmp_path, as_patch(edits, str(script.parent)))
    before, after = (list(map(float, python(x, "script.py")[1].split())) for x in (script.parent, tmp_path))
    assert after != before
    assert after == pytest.approx(before, rel=0.02)
