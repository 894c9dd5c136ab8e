"""Every GPU and every memory size that a name or a paste states reaches the answer."""

import json
from pathlib import Path

import pytest

from precadvisor.catalog.facts.other_gpus import usable_memory
from precadvisor.catalog.targets import resolve_name, resolve_target
from precadvisor.core.errors import BadInput
from tests.cli.running import run

GIB = 2**30
INPUTS = Path(__file__).parents[3] / "shared" / "inputs"

LLAMA_CUDA = """ggml_cuda_init: found 3 CUDA devices:
  Device 0: NVIDIA GeForce RTX 4060 Ti, compute capability 8.9, VMM: yes
  Device 1: NVIDIA GeForce RTX 4060 Ti, compute capability 8.9, VMM: yes
  Device 2: NVIDIA GeForce RTX 4070, compute capability 8.9, VMM: yes, VRAM: 12282 MiB
ggml_vulkan: 0 = NVIDIA GeForce RTX 4070 (NVIDIA) | uma: 0 | fp16: 1
llama_model_load: using device CUDA0 (NVIDIA GeForce RTX 4060 Ti) (0000:01:00.0) - 15200 MiB free
"""
LLAMA_ROCM = """ggml_cuda_init: found 2 ROCm devices:
  Device 0: Radeon RX 7900 XTX, compute capability 11.0, VMM: no
  Device 1: AMD Radeon RX 9060 XT, gfx1200 (0x1200), VMM: no, Wave Size: 32, VRAM: 16304 MiB
"""
LLAMA_LIST = """Available devices:
  Vulkan0: Intel(R) Arc(tm) A770 Graphics (DG2) (16288 MiB, 14659 MiB free)
  Vulkan1: AMD Radeon RX 580 Series (RADV POLARIS10) (8192 MiB, 8000 MiB free)
"""
LLAMA_METAL = (
    "ggml_metal_init: GPU name:   Apple M1 Max\nggml_metal_init: recommendedMaxWorkingSetSize  = {}\n"
)
OLLAMA = """msg="inference compute" id=GPU-a library=cuda compute=8.6 name="NVIDIA GeForce RTX 3060" \
total="7.8 GiB" available="7.1 GiB"
level=INFO msg="inference compute" id=GPU-b library=cuda compute=8.6 name="NVIDIA GeForce RTX 3090" \
total="23.7 GiB" available="23.4 GiB"
level=INFO msg="inference compute" id=0 library=rocm compute=gfx1200 name=1002:7590 total="15.9 GiB"
"""
CLINFO = """Number of devices                                 1
  Device Name                                     gfx1200
  Device Type                                     GPU
  Device Board Name (AMD)                         AMD Radeon RX 9060 XT
  Max compute units                               16
  Global memory size                              17095983104 (15.92GiB)
Number of devices                                 2
  Device Name                                     AMD Radeon RX 9060 XT (radeonsi, gfx1200, LLVM 19.1.7)
  Device Type                                     GPU
  Global memory size                              17095983104 (15.92GiB)
  Device Name                                     llvmpipe (LLVM 19.1.7, 256 bits)
  Device Type                                     CPU
NULL platform behavior
    Device Name                                   gfx1200
"""
AMDS_CLINFO = """Number of devices:\t\t 1
  Device Type:\t\t CL_DEVICE_TYPE_GPU
  Board name:\t\t AMD Radeon Graphics
  Global memory size:\t\t 34342961152
  Name:\t\t gfx906:sramecc+:xnack-
"""
AMD_SMI_CARD = """GPU: {}
    ASIC:
        MARKET_NAME: AMD Radeon RX 9060 XT
        TARGET_GRAPHICS_VERSION: gfx1200
    VRAM:
        TYPE: GDDR6
        SIZE: {} MB
    CACHE_INFO:
        CACHE_SIZE: 32 KB
"""
AMD_SMI_JSON = [{"gpu": 0, "asic": {"market_name": "Instinct MI50"}, "vram": {"size": {"value": 32752}}}]
AMD_SMI_TABLE = """| BDF                        GPU-Name | Mem-Uti   Temp   UEC       Power-Usage |
|=====================================+========================================|
| 0000:03:00.0  AMD Radeon RX 9060 XT | 0 %      35 °C   0            12/160 W |
|   0       0     N/A             N/A | 0 %      0.0 %             57/16304 MB |
|-------------------------------------+----------------------------------------|
| 0000:c3:00.0 ...deon 8060S Graphics | N/A      40 °C   0             9/N/A W |
|   1       1     N/A             N/A | 0 %        N/A            150/98304 MB |
"""
VULKANINFO = """\tvendorID = 0x8086
\tdeviceID = 0x56a0
\tdeviceType = PHYSICAL_DEVICE_TYPE_DISCRETE_GPU
\tdeviceName = Intel(R) Arc(tm) A770 Graphics (DG2)
\tmemoryHeaps[0]:
\t\tsize   = 17079205888 (0x3fa000000) (15.91 GiB)
\t\tflags: count = 1
\t\t\tMEMORY_HEAP_DEVICE_LOCAL_BIT
"""
COLLECT_ENV = "GPU models and configuration: GPU 0: NVIDIA GeForce RTX 3060\nNvidia driver version: 550.54\n"


@pytest.mark.parametrize(
    ("text", "cards"),
    [
        (2 * LLAMA_CUDA, [("4060 Ti", 16), ("4060 Ti", 8), ("4070", 12)]),
        (LLAMA_ROCM, [("7900 XTX", 24), ("9060 XT", 16)]),
        (LLAMA_LIST, [("A770", 16), ("RX 580", 8)]),
        (LLAMA_METAL.format("51539.61 MB"), [("M1 Max", 48)]),
        (LLAMA_METAL.format("21845.34 MB"), [("M1 Max", 21)]),
        (2 * OLLAMA, [("3060", 8), ("3090", 24), ("9060 XT", 16)]),
        (COLLECT_ENV + OLLAMA, [("3060", 8), ("3090", 24), ("9060 XT", 16)]),
        (COLLECT_ENV + CLINFO, [("3060", 12), ("9060 XT", 16)]),
        (AMDS_CLINFO, [("MI", 32)]),
        (AMD_SMI_CARD.format(0, 16304) + AMD_SMI_CARD.format(1, 8144), [("9060 XT", 16), ("9060 XT", 8)]),
        (json.dumps(AMD_SMI_JSON, indent=4), [("MI50", 32)]),
        (AMD_SMI_TABLE, [("9060 XT", 16), ("8060S", 96)]),
        (VULKANINFO, [("A770", 16)]),
        ("GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-1)\n", [("A100", 40)]),
        ("My machine:\nan RTX 4060 Ti 16GB and 2x RTX 3090", [("4060 Ti", 16), ("3090", 24), ("3090", 24)]),
        ("My machine:\nan RTX 5070 Ti and an RTX 5060 Ti", [("5070 Ti", 16), ("5060 Ti", 8)]),
        ("Radeon 780M\nMemTotal:       67108864 kB", [("780M", 32)]),
        *((name, 2 * [("3090", 24)]) for name in ("2x RTX 3090", "2×3090", "RTX 3090 x2", "dual RTX 3090s")),
        ("8xH100", 8 * [("H100", 80)]),
        ("2 x 7900 XTX + RX 6800", [("7900 XTX", 24), ("7900 XTX", 24), ("6800", 16)]),
        ("RTX 3090 and RTX 3060", [("3090", 24), ("3060", 12)]),
        ("Radeon 8060S + RTX 4090", [("4090", 24), ("8060S", 16)]),
        (
            '.\nmsg="inference compute" library=ROCm compute=gfx1151 name=ROCm0 total="96 GiB"',
            [("8060S", 96)],
        ),
        ("A40 PCIe x8", [("A40", 48)]),
        ("Ryzen AI Max+ 395 128GB", [("8060S", 64)]),
        ("M3 Max, 96GB", [("30-core", 72)]),
    ],
)
def test_each_gpu_is_kept_with_the_memory_that_it_can_use(text, cards):
    gpus = [device for device in resolve_name(text).profile.devices if device.kind != "cpu"]
    assert [round(usable_memory(gpu) / GIB) for gpu in gpus] == [size for _, size in cards]
    assert all(name in gpu.name for gpu, (name, _) in zip(gpus, cards, strict=True))
    assert len({gpu.id for gpu in gpus}) == len(gpus)


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [
        ("Raspberry Pi 5 8GB", 8),
        ("Ryzen 5 5600H with 16 GB RAM", 16),
        ("Apple M2 CPU 24GB", 24),
        ("Ryzen AI Max+ 395 CPU 64GB", 64),
    ],
)
def test_a_cpus_name_can_state_its_memory(name, gigabytes):
    [cpu] = resolve_name(name).profile.devices
    assert (cpu.memory_bytes, cpu.memory_sizes_bytes) == (gigabytes * GIB, ())


def test_a_count_of_whole_computers_or_sockets_is_not_dropped_silently():
    for name in ("2x DGX Spark", "2x EPYC 9654"):
        assert "not for 2 together" in resolve_name(name).findings[0].message
    with pytest.raises(BadInput, match="has more than"):
        resolve_name("999x RTX 3090")


def test_the_devices_command_shows_each_card_of_a_count():
    _, out, _ = run("devices", "2x RTX 3090", "--json")
    assert [device["name"] for device in json.loads(out)["devices"]] == 2 * ["NVIDIA GeForce RTX 3090"]


@pytest.mark.skipif(not INPUTS.is_dir(), reason="the shared inputs are not here")
@pytest.mark.parametrize(
    ("file", "mebibytes"),
    [
        ("llama-bench-two-gpus.txt", [15842, 15850]),
        ("clinfo-m4-pro.txt", [16384]),
        ("ollama-log-gfx1151.txt", [65536]),
    ],
)
def test_users_own_pastes(file, mebibytes):
    devices = resolve_target(str(INPUTS / file)).profile.devices
    assert [usable_memory(device) // 2**20 for device in devices if device.kind != "cpu"] == mebibytes
