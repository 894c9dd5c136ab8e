"""OpenVINO's GPU device, against a made-up list of its devices."""

import sys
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


def device_in_snippet(runner, core, monkeypatch):
    """Return the device that the snippet's own code picks among the core's."""
    monkeypatch.setitem(sys.modules, "openvino", SimpleNamespace(Core=lambda: core))
    snippet, names = runner.snippet(runner.setting("fp16"), "python"), {}
    exec(str(snippet).partition("\npath = ")[0], names)
    return eval(snippet.values["arguments"], names)[0]


@pytest.mark.parametrize(("name", "wanted"), [("Arc A770", "GPU.2"), ("UHD 770", "GPU")])
def test_the_code_finds_intels_own_gpu(name, wanted, monkeypatch):
    device = resolve_name(name).profile.devices[0]
    runner = LIBRARIES["openvino"].runner(parse_question("cnn").workload, device)
    assert device_in_snippet(runner, CORE, monkeypatch) == wanted
    assert {setting.precision for setting in runner.settings()} == {"fp32", "fp16", "int8"}


def test_it_is_advised_for_a_gpu_that_is_only_named():
    advice = precadvisor.recommend("cnn", batch=16, device="Arc A770", libraries="openvino")
    assert (advice.library, advice.precision, advice.device.kind) == ("openvino", "fp16", "intel-gpu")


@pytest.mark.parametrize(
    ("name", "address", "wanted"),
    [("Arc B580", None, "GPU.3"), ("Arc A770", "0000:03:00", "GPU.2"), ("Arc A770", "0000:1a:00", "GPU.4")],
)
def test_among_several_cards_the_one_that_was_asked_about_is_used(name, address, wanted, monkeypatch):
    names = DEVICES | {"GPU.3": "Intel(R) Arc(TM) B580 Graphics (dGPU)", "GPU.4": DEVICES["GPU.2"]}

    def get_property(device, key):
        slot = SimpleNamespace(domain=0, bus={"GPU.2": 3, "GPU.4": 26}.get(device, 9), device=0, function=0)
        known = {"FULL_DEVICE_NAME": names[device], "DEVICE_PCI_INFO": slot}
        return known.get(key, known)

    device = replace(resolve_name(name).profile.devices[0], pci_address=address)
    runner = LIBRARIES["openvino"].runner(parse_question("cnn").workload, device)
    core = SimpleNamespace(available_devices=list(names), get_property=get_property)
    assert device_in_snippet(runner, core, monkeypatch) == wanted
