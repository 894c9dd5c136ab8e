"""OpenVINO's GPU device, against a made-up list of its devices."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

import precadvisor
from precadvisor.api.question import parse_question
from precadvisor.catalog.targets import resolve_name
from precadvisor.libraries import LIBRARIES

DEVICES = {
    "CPU": "13th Gen Intel(R) Core(TM) i7-13700K",
    "GPU.0": "Intel(R) UHD Graphics 770 (iGPU)",
    "GPU.1": "NVIDIA GeForce RTX 3060 (dGPU)",
    "GPU.2": "Intel(R) Arc(TM) A770 Graphics (dGPU)",
}
CORE = SimpleNamespace(available_devices=list(DEVICES), get_property=lambda name, key: DEVICES[name])


@pytest.mark.parametrize(
    ("name", "tried", "coded"), [("Arc A770", "GPU.2", "GPU.2"), ("UHD 770", "GPU.0", "GPU")]
)
def test_the_trial_and_the_code_find_the_same_gpu(name, tried, coded):
    runner = LIBRARIES["openvino"].runner(
        parse_question("cnn").workload, resolve_name(name).profile.devices[0]
    )
    runner._core = CORE
    snippet = runner.snippet(runner.setting("fp16"), "python")
    compile(str(snippet), "snippet", "exec")
    assert (runner._target, eval(snippet.values["device"], {"core": CORE})) == (tried, coded)
    assert {setting.precision for setting in runner.settings()} == {"fp32", "fp16", "int8"}


def test_it_is_advised_for_a_gpu_that_is_only_named():
    advice = precadvisor.recommend("cnn", batch=16, device="Arc A770", libraries="openvino")
    assert (advice.library, advice.precision, advice.device.kind) == ("openvino", "fp16", "intel-gpu")


@pytest.mark.parametrize(
    ("name", "address", "wanted"),
    [("Arc B580", None, "GPU.3"), ("Arc A770", "0000:03:00", "GPU.2"), ("Arc A770", "0000:1a:00", "GPU.4")],
)
def test_among_several_cards_the_one_that_was_asked_about_is_used(name, address, wanted):
    names = DEVICES | {"GPU.3": "Intel(R) Arc(TM) B580 Graphics (dGPU)", "GPU.4": DEVICES["GPU.2"]}

    def get_property(device, key):
        slot = SimpleNamespace(domain=0, bus={"GPU.2": 3, "GPU.4": 26}.get(device, 9), device=0, function=0)
        known = {"FULL_DEVICE_NAME": names[device], "DEVICE_PCI_INFO": slot}
        return known.get(key, known)

    device = replace(resolve_name(name).profile.devices[0], pci_address=address)
    runner = LIBRARIES["openvino"].runner(parse_question("cnn").workload, device)
    runner._core = core = SimpleNamespace(available_devices=list(names), get_property=get_property)
    coded = eval(runner.snippet(runner.setting("fp16"), "python").values["device"], {"core": core})
    assert (runner._target, coded) == (wanted, wanted)
