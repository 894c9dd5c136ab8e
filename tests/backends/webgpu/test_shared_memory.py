"""An integrated GPU is recognised, and gets the memory that its driver allows."""

from precadvisor.catalog.facts.other_gpus import usable_memory
from tests.backends.webgpu import machines
from tests.backends.webgpu.machines import GIB, kernel, torch_with
from tests.backends.webgpu.test_detect import RADV_APU, detect


def test_xpu_says_that_a_gpu_is_integrated(tmp_path, monkeypatch):
    properties = {"name": "Intel(R) Graphics [0xffff]", "total_memory": 18 * GIB, "is_integrated_gpu": True}
    [gpu], _ = detect(kernel(tmp_path), by_torch=torch_with(monkeypatch, "intel-gpu", properties))
    assert (gpu.integrated, gpu.memory_bytes, usable_memory(gpu)) == (True, 32 * GIB, 18 * GIB)


def test_an_apu_gets_the_kernels_limit_or_else_half(tmp_path):
    driver, ids, address, files, compute = machines.RAPHAEL
    for limit, usable in (({"mem_info_gtt_total": 24 * GIB}, 24 * GIB), ({}, 16 * GIB)):
        card = driver, ids, address, files | limit, compute
        [apu], _ = detect(kernel(tmp_path / str(usable), card), [RADV_APU])
        assert usable_memory(apu) == usable
