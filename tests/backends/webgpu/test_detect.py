import json
import sys
from dataclasses import replace
from itertools import permutations

import pytest

from precadvisor.backends import BACKENDS
from precadvisor.backends.choices import asked_for
from precadvisor.backends.webgpu.adapter_info import join
from precadvisor.backends.webgpu.adapters import webgpu_gpus
from precadvisor.backends.webgpu.detect import describe_all
from precadvisor.backends.webgpu.system import apple_gpus
from precadvisor.backends.webgpu.torch_devices import kinds_of_torch
from precadvisor.core.devices import Gpu
from precadvisor.core.errors import BadInput
from precadvisor.core.results import Finding
from tests.backends.webgpu import machines
from tests.backends.webgpu.machines import GIB, adapter, kernel, torch_with
from tests.optional import require_module

RADV = adapter("AMD Radeon RX 7900 XTX (RADV NAVI31)", "1002:744c", features=["shader-f64"])
RADV_APU = adapter("AMD Radeon Graphics (RADV RAPHAEL_MENDOCINO)", "1002:164e", kind="IntegratedGPU")
GEFORCE = adapter("NVIDIA GeForce RTX 4090", "10de:2684", driver="NVIDIA")
LAVAPIPE = adapter("llvmpipe (LLVM 15.0.6, 256 bits)", "10005:0", kind="CPU", driver="llvmpipe")
ROCM = {"name": "Radeon RX 7900 XTX", "gcnArchName": "gfx1100", "total_memory": 24 * GIB}
ROCM_APU = {"name": "AMD Radeon Graphics", "gcnArchName": "gfx1036", "total_memory": 15 * GIB}


def detect(files, adapters=(), by_torch=(), torch_kinds=(), system=None):
    seen = join(join(system or files.gpus(), webgpu_gpus(adapters, ())), by_torch)
    found = list(describe_all(seen, torch_kinds, 32 * GIB, files))
    return [[each for each in found if isinstance(each, kind)] for kind in (Gpu, Finding)]


@pytest.mark.parametrize("order", list(permutations([0, 1])))
def test_three_reports_of_a_card_and_an_apu_give_two_gpus(tmp_path, monkeypatch, order):
    files = kernel(tmp_path, machines.RAPHAEL, machines.RX_7900)
    by_torch = torch_with(monkeypatch, "amd-gpu", *([ROCM, ROCM_APU][index] for index in order))
    (card, apu), findings = detect(files, [RADV_APU, RADV, LAVAPIPE], by_torch)
    assert (card.id, card.kind, card.name, card.adapter) == ("gpu:0", "amd-gpu", "AMD Radeon RX 7900 XTX", 1)
    assert (card.gfx_target, card.compute_units, card.memory_bytes) == ("gfx1100", 96, 24 * GIB)
    assert (card.clock_hz, card.power_watts, card.temperature_celsius) == pytest.approx((2304e6, 61, 47))
    assert card.peak("fp16", "matrix").evidence == "estimated"
    assert (apu.gfx_target, apu.compute_units, apu.memory_bytes) == ("gfx1036", 2, 32 * GIB)
    assert [card.torch_device, apu.torch_device] == [f"cuda:{order.index(index)}" for index in (0, 1)]
    assert not findings


def test_an_overridden_target_does_not_give_the_cards_place_in_torch_to_the_apu(tmp_path, monkeypatch):
    files = kernel(tmp_path, machines.RAPHAEL, machines.RX_7900)
    by_torch = torch_with(monkeypatch, "amd-gpu", ROCM_APU | {"gcnArchName": "gfx1101"})
    gpus, _ = detect(files, [RADV_APU, RADV], [by_torch[0]._replace(name="AMD Radeon GPU")])
    assert [gpu.torch_device for gpu in gpus] == ["cuda:0", None]


def test_gpus_without_vulkan_are_found_through_torch_by_their_place_on_the_bus(tmp_path, monkeypatch):
    second = (*machines.MI210[:2], "0000:c5:00", *machines.MI210[3:])
    properties = {"name": "AMD Instinct MI210", "gcnArchName": "gfx90a:sramecc+:xnack-", "total_memory": 1}
    place = {"pci_domain_id": 0, "pci_bus_id": 0xC5, "pci_device_id": 0}
    by_torch = torch_with(monkeypatch, "amd-gpu", properties | place)
    [gpu], [finding] = detect(kernel(tmp_path, machines.MI210, second), (), by_torch)
    assert (gpu.pci_address, gpu.torch_device, gpu.api) == ("0000:c5:00", "cuda:0", None)
    assert (gpu.gfx_target, gpu.compute_units, gpu.integrated) == ("gfx90a", 104, False)
    assert "0000:c1:00" in finding.message


def test_torch_is_believed_about_fp64_on_an_arc_beside_a_processors_graphics(tmp_path, monkeypatch):
    adapters = [
        adapter("Intel(R) Iris(R) Xe Graphics (TGL GT2)", "8086:9a49", kind="IntegratedGPU"),
        adapter("Intel(R) Arc(tm) A770 Graphics (DG2)", "8086:56a0", features=["shader-f64"]),
    ]
    arc = {"name": "Intel(R) Arc(TM) A770 Graphics", "total_memory": 16 * GIB, "has_fp64": 0}
    files = kernel(tmp_path, machines.IRIS_XE, machines.ARC_A770)
    (card, iris), _ = detect(files, adapters, torch_with(monkeypatch, "intel-gpu", arc))
    assert (card.torch_device, card.features["fp64"], card.max_clock_hz) == ("xpu:0", False, 2400e6)
    assert (card.memory_bytes, iris.torch_device, iris.integrated) == (16 * GIB, None, True)


def test_a_mac_has_the_cores_that_the_system_reports(tmp_path, monkeypatch):
    report = json.dumps({"SPDisplaysDataType": [{"sppci_model": "Apple M3 Max", "sppci_cores": "30"}]})
    metal = adapter("Apple M3 Max", api="Metal", kind="IntegratedGPU", driver="")
    by_torch = torch_with(monkeypatch, "apple-gpu", {})
    [gpu], _ = detect(kernel(tmp_path), [metal], by_torch, system=apple_gpus(report.encode()))
    assert (gpu.kind, gpu.compute_units, gpu.memory_bytes) == ("apple-gpu", 30, 32 * GIB)
    assert (gpu.api, gpu.torch_device, gpu.features["fp64"]) == ("Metal", "mps", False)


@pytest.mark.parametrize(
    "report", [b"", b"{}", b"[]", b"\xff", b'{"SPDisplaysDataType": [{"sppci_cores": 8}]}']
)
def test_a_report_of_another_form_adds_nothing(report):
    assert apple_gpus(report) == []


@pytest.mark.parametrize(
    ("asked", "places"),
    [((), [2, 3]), (["nvidia"], [1, 2, 3]), (["software"], [2, 3, 6]), (["opengl"], [2, 3, 8])],
)
def test_one_chip_is_one_device_whatever_lists_it(asked, places):
    adapters = [
        adapter("AMD Radeon RX 7900 XTX", "1002:744c", api="D3D12", driver=""),
        GEFORCE,
        RADV,
        RADV,  # A second card.
        adapter("AMD Radeon RX 7900 XTX", "1002:744c", driver="AMD open-source driver"),
        adapter("NVIDIA GeForce RTX 4090", "10de:2684", api="D3D12", driver=""),
        LAVAPIPE,
        adapter("AMD Radeon RX 7900 XTX (radeonsi)", "1002:0", api="OpenGL", kind="Unknown"),
        adapter("Mali-G52 (Panfrost)", "13b5:0", api="OpenGL", kind="IntegratedGPU"),
    ]
    assert [seen.adapter for seen in webgpu_gpus(adapters, asked)] == places


def test_a_geforce_under_the_open_driver_has_no_cuda_twin():
    assert webgpu_gpus([adapter("NVIDIA GeForce RTX 4090 (NVK AD102)", "10de:2684", driver="NVK")], ())


def test_only_a_gpu_that_is_not_nvidias_and_is_in_the_container_is_worth_a_worker(tmp_path):
    jetson = "nv_platform", "0:0", "", {}, None
    assert not kernel(tmp_path, machines.GEFORCE, jetson).nodes()
    files = kernel(tmp_path, machines.GEFORCE, machines.IRIS_XE)
    assert [node.name for node in files.nodes()] == ["renderD129"]
    (tmp_path / "dev/dri/renderD129").unlink()
    assert not files.nodes()


def test_a_gpu_that_nothing_reaches_is_named_with_what_mends_it(tmp_path, monkeypatch):
    files = kernel(tmp_path, machines.RX_7900)
    gpus, [finding] = detect(files)
    assert (gpus, finding.rule) == ([], "gpu-unreachable")
    assert "AMD GPU gfx1100 at 0000:03:00" in finding.message
    monkeypatch.setattr("os.access", lambda *arguments: False)
    assert "group render" in detect(files)[1][0].fix


def test_a_source_that_fails_leaves_the_others_account(monkeypatch):
    def fail():
        raise RuntimeError("HIP error: no ROCm-capable device")

    require_module("wgpu")
    require_module("torch")
    for name, source in {
        "all_adapters": lambda: [RADV],
        "torch_gpus": fail,
        "system_gpus": list,
    }.items():
        monkeypatch.setattr(f"precadvisor.backends.webgpu.detect.{name}", source)
    fault, gpu = BACKENDS["amd-gpu"].detect()
    assert ("HIP error" in fault.message, gpu.name, gpu.api) == (True, "AMD Radeon RX 7900 XTX", "Vulkan")


def test_a_build_of_torch_that_sees_no_gpu_of_its_maker_is_reported(tmp_path):
    [gpu], [finding] = detect(kernel(tmp_path, machines.RX_7900), [RADV], torch_kinds=("cpu", "amd-gpu"))
    assert (gpu.torch_device, finding.rule) == (None, "gpu-unseen-by-torch")


@pytest.mark.parametrize(
    ("files", "asked", "kinds"),
    [
        (["libtorch_cpu.so"], "", ()),
        (["libtorch_cuda.so"], "", ("gpu",)),
        (["libtorch_cuda.so"], "nvidia", ("gpu", "other-gpu")),
        (["libtorch_hip.so", "libc10_hip.so"], "nvidia", ("amd-gpu",)),
        (["torch_xpu.dll"], "", ("intel-gpu",)),
    ],
)
def test_a_build_for_rocm_is_not_taken_for_nvidias(tmp_path, monkeypatch, files, asked, kinds):
    (tmp_path / "torch/lib").mkdir(parents=True)
    for name in ("__init__.py", *(f"lib/{file}" for file in files)):
        (tmp_path / "torch" / name).touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setenv("PRECADVISOR_WEBGPU", asked)
    assert kinds_of_torch() == ("cpu", *kinds)


def test_a_busy_card_is_left_alone_and_a_sleeping_one_is_not_woken(tmp_path, monkeypatch):
    def card_with(**changes):
        files = kernel(tmp_path, (*machines.RX_7900[:3], machines.RX_7900_FILES | changes, None))
        monkeypatch.setattr("precadvisor.backends.webgpu.kernel_files.THIS_KERNEL", files)

    backend, gpu = (
        BACKENDS["amd-gpu"],
        Gpu(id="gpu:0", kind="amd-gpu", name="Radeon", pci_address="0000:03:00"),
    )
    card_with()
    assert backend.busy(gpu) is None
    card_with(gpu_busy_percent=97)
    assert backend.busy(gpu) == "other programs kept the GPU 97% busy"
    card_with(**{"gpu_busy_percent": "N/A", "power/runtime_status": "active"})
    assert backend.read_state(gpu)[0].utilisation is None
    card_with(**{"power/runtime_status": "suspended"})
    assert backend.read_state(gpu)[0] == replace(gpu, utilisation=0)


def test_the_variable_is_read_as_people_type_it(monkeypatch):
    monkeypatch.setenv("PRECADVISOR_WEBGPU", ' "Software, OpenGL" ')
    assert asked_for() == {"software", "opengl"}
    monkeypatch.setenv("PRECADVISOR_WEBGPU", "1")
    with pytest.raises(BadInput, match="PRECADVISOR_WEBGPU holds '1'; it takes nvidia, software and opengl"):
        asked_for()
