from dataclasses import replace

import pytest

from precadvisor import BadInput
from precadvisor.catalog.described_gpus import describe_gpu, with_estimated_peaks
from precadvisor.catalog.facts.gpus import products
from precadvisor.catalog.gpu_description import GpuDescription
from precadvisor.catalog.targets import parse_profile, resolve_target
from precadvisor.core.devices import Gpu, Peak


def names_of(text):
    return [device.name for device in resolve_target(text).profile.devices]


def rules_of(text):
    return {finding.rule for finding in resolve_target(text).findings}


def test_every_product_is_found_by_its_own_name():
    names = [product.name for product in products().values() if product.architecture]
    assert [names_of(name)[0] for name in names] == names


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("7900xtx", "AMD Radeon RX 7900 XTX"),
        ("AMD 7900 XT", "AMD Radeon RX 7900 XT"),
        ("Sapphire Pulse RX 6600 8GB", "AMD Radeon RX 6600"),
        ("AMD Radeon RX 7600M XT (RADV NAVI33)", "AMD Radeon RX 7600M XT"),
        ("AMD Radeon(TM) 8060S Graphics", "AMD Radeon 8060S"),
        ("AMD Instinct MI300X VF", "AMD Instinct MI300X"),
        ("AMD Custom GPU 0405 (RADV VANGOGH)", "AMD Steam Deck GPU"),
        ("Intel(R) Arc(TM) A770 Graphics", "Intel Arc A770"),
        ("Intel® Arc™ 140V GPU (16GB)", "Intel Arc 140V"),
        ("Intel(R) Iris(R) Xe Graphics", "Intel Iris Xe Graphics"),
        ("Core Ultra 7 155H GPU", "Intel Arc Graphics (Meteor Lake)"),
        ("M3 Max 30-core", "Apple M3 Max 30-core GPU"),
        ("M1 Pro 10-core CPU 14-core GPU", "Apple M1 Pro 14-core GPU"),
        ("Apple M4 Max 14CPU+32GPU", "Apple M4 Max 32-core GPU"),
    ],
)
def test_a_sure_name_gives_its_product(text, name):
    assert names_of(text)[0] == name
    assert not rules_of(text) & {"device-assumed", "device-family"}


@pytest.mark.parametrize(
    ("text", "architecture", "rule"),
    [
        ("gfx1100", "RDNA 3", "device-assumed"),
        ("AMD Radeon Graphics (RADV PHOENIX)", "RDNA 3", "device-assumed"),
        ("Navi 21 [Radeon RX 6800/6800 XT / 6900 XT]", "RDNA 2", "device-assumed"),
        ("MacBook Air M2", "Apple M2", "device-assumed"),
        ("RX 6500M", "RDNA 2", "device-family"),
        ("RX 9080 XT", "RDNA 4", "device-family"),
        ("CDNA 2", "CDNA 2", "device-family"),
        ("Intel(R) UHD Graphics", "Xe-LP", "device-family"),
        ("Apple M6", "Apple M5", "device-family"),
    ],
)
def test_a_guess_is_told(text, architecture, rule):
    assert resolve_target(text).profile.devices[0].architecture == architecture
    assert rule in rules_of(text)


@pytest.mark.parametrize("text", ["AMD Radeon Graphics", "Intel HD Graphics 4000", "Mali-G610", "MI9000"])
def test_a_name_that_says_too_little_is_refused(text):
    with pytest.raises(BadInput, match="unknown device"):
        resolve_target(text)


@pytest.mark.parametrize(
    ("text", "kinds"),
    [
        ("Apple M2", ["apple-gpu", "cpu"]),
        ("Apple M2 GPU", ["apple-gpu"]),
        ("Apple M2 CPU", ["cpu"]),
        ("AMD Ryzen 7 7840HS w/ Radeon 780M Graphics", ["amd-gpu", "cpu"]),
        ("Ryzen AI Max+ 395", ["amd-gpu", "cpu"]),
        ("Ryzen AI Max+ 395 CPU", ["cpu"]),
        ("Intel Core Ultra 7 258V", ["intel-gpu", "cpu"]),
        ("Core Ultra 9 285K", ["cpu"]),
        ("Ryzen 7 7840HS", ["cpu"]),
        ("Ryzen 7 5800H with Radeon Graphics", ["cpu"]),
        ("Ryzen 5 7600", ["cpu"]),
        ("Tesla M4", ["gpu"]),
    ],
)
def test_a_chip_with_both_gives_the_one_that_is_asked_for(text, kinds):
    assert [device.kind for device in resolve_target(text).profile.devices] == kinds


def test_a_macs_memory_is_shared_and_is_assumed_only_if_it_is_not_named():
    assert {d.memory_bytes for d in resolve_target("M3 Max 40-core 64GB").profile.devices} == {64 * 2**30}
    assert "memory-assumed" in rules_of("M3 Max 40-core") - rules_of("M3 Max 40-core 64GB")


def test_an_integrated_gpu_that_passes_for_a_card_is_told_by_its_size():
    seen = GpuDescription("AMD Radeon Graphics", gfx_target="gfx1100", compute_units=12)
    assert describe_gpu(seen).gpu.name == "AMD Radeon 780M"


def test_a_profile_cannot_put_code_into_a_snippet():
    gpu = resolve_target("Arc B580").profile.devices[0].to_dict() | {"torch_device": 'xpu"); print("'}
    with pytest.raises(BadInput, match="torch_device is wrong"):
        parse_profile({"schema_version": 1, "devices": [gpu]})


def test_the_database_adds_to_what_was_measured():
    measured = Peak("fp32", "vector", None, 3e13)
    gpu = Gpu(id="gpu:0", kind="amd-gpu", name="AMD Radeon RX 7900 XTX", peaks=(measured,))
    filled, _ = with_estimated_peaks(gpu)
    assert (filled.peak("fp32"), filled.peak("fp16", "matrix").evidence) == (measured, "estimated")
    unknown = replace(gpu, kind="other-gpu", name="Mali-G610")
    assert with_estimated_peaks(unknown) == (unknown, ())
