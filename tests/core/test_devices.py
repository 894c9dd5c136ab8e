from dataclasses import fields

import pytest

from precadvisor.catalog.targets import parse_profile, resolve_name
from precadvisor.core.devices import Cpu, Gpu, has_cuda
from precadvisor.core.errors import BadInput

NVIDIA_ONLY = {
    "compute_capability",
    "sm_count",
    "memory_clock_hz",
    "cuda_version",
    "mig",
    "power_limit_watts",
}
NVIDIA_ONLY |= {"jetson_module", "jetpack", "power_mode", "uuid"}
OTHERS_ONLY = {
    "gfx_target",
    "compute_units",
    "api",
    "adapter",
    "pci_address",
    "usable_memory_bytes",
    "torch_device",
}


def read_back(device):
    return parse_profile({"schema_version": 1, "devices": [device]}).devices[0]


@pytest.mark.parametrize(
    ("name", "absent"), [("RTX 3090", OTHERS_ONLY), ("RX 6800", NVIDIA_ONLY), ("M2 GPU", NVIDIA_ONLY)]
)
def test_a_gpus_json_has_only_the_fields_of_its_kind_and_reads_back(name, absent):
    [gpu] = resolve_name(name).profile.devices
    assert set(gpu.to_dict()) == {field.name for field in fields(Gpu)} - absent
    assert read_back(gpu.to_dict()) == gpu


def test_a_profile_cannot_give_another_makers_gpu_cuda():
    assert not has_cuda(
        read_back({"id": "gpu:0", "kind": "amd-gpu", "name": "Radeon", "compute_capability": "9.0"})
    )


@pytest.mark.parametrize("capability", [{}, {"compute_capability": None}])
def test_an_nvidia_gpu_needs_a_compute_capability(capability):
    with pytest.raises(BadInput, match="compute_capability"):
        read_back({"id": "cuda:0", "kind": "gpu", "name": "GeForce", **capability})


def test_a_cpu_reads_as_having_no_gpu_figures_and_does_not_write_them():
    cpu = Cpu(name="Some CPU")
    assert (cpu.sm_count, cpu.capability, cpu.tensor_precisions) == (None, (), ())
    assert "sm_count" not in cpu.to_dict()
