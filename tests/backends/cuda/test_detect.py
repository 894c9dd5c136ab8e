import pytest

from precadvisor.backends.cuda.ctypes_route import CtypesRoute
from precadvisor.backends.cuda.faults import NO_DRIVER
from precadvisor.backends.cuda.route import NoDriverError
from precadvisor.core.devices import Gpu
from tests.fakes.gpu import FakeGpu, evaluate

DETECT = "from precadvisor.backends.cuda.detect import detect_gpus\nlist(detect_gpus())"
FIRST_UUID = "gpu-a0a0a0a0-a0a0-a0a0-a0a0-a0a0a0a0a0a0"


def summary(found):
    return [item.id if isinstance(item, Gpu) else (item.rule, item.severity) for item in found]


def test_every_field_of_a_card_is_filled():
    [gpu] = FakeGpu(throttle_bits=0x1 | 0x4 | 0x40, rival_percent=30).evaluate(DETECT)
    unknown = {name for name, value in gpu.to_dict().items() if value is None}
    assert unknown == {
        "bandwidth_bytes_per_second",
        "launch_seconds",
        "jetson_module",
        "jetpack",
        "power_mode",
    }
    assert (gpu.name, gpu.architecture, gpu.capability) == ("NVIDIA H100 80GB HBM3", "Hopper", (9, 0))
    assert (gpu.sm_count, gpu.memory_bytes, gpu.l2_bytes) == (8, 8 << 30, 1 << 20)
    assert (gpu.clock_hz, gpu.max_clock_hz, gpu.memory_clock_hz) == (1.2e9, 1.5e9, 2e9)
    assert (gpu.power_watts, gpu.power_limit_watts, gpu.utilisation) == (70, 300, 0.3)
    assert (gpu.driver_version, gpu.cuda_version, gpu.uuid) == ("580.1.2", "13.0", FIRST_UUID)
    assert gpu.throttle_reasons == ("its power cap", "heat")


def test_nvml_is_not_joined_by_index():
    *gpus, hidden = FakeGpu(count=4).evaluate(DETECT, CUDA_VISIBLE_DEVICES="2,0")
    assert [(gpu.id, gpu.temperature_celsius) for gpu in gpus] == [("cuda:0", 42), ("cuda:1", 40)]
    assert (hidden.severity, hidden.message) == ("info", "CUDA_VISIBLE_DEVICES='2,0' hides 2 of 4 GPUs.")


def test_listing_every_gpu_hides_none():
    assert summary(FakeGpu(count=2).evaluate(DETECT, CUDA_VISIBLE_DEVICES="1,0")) == ["cuda:0", "cuda:1"]


@pytest.mark.parametrize("fail", [{}, {"nvmlInit": 12}])
@pytest.mark.parametrize("setting", ["", "-1", "7", "nonsense"])
def test_hiding_every_gpu_is_no_fault(setting, fail):
    found = FakeGpu(fail=fail).evaluate(DETECT, CUDA_VISIBLE_DEVICES=setting)
    assert summary(found) == [("gpus-hidden", "info")]


@pytest.mark.parametrize("fail", [{}, {"nvmlInit": 9}])
def test_the_variable_is_not_blamed_where_there_is_no_gpu(fail):
    [finding] = FakeGpu(count=0, fail=fail).evaluate(DETECT, CUDA_VISIBLE_DEVICES="0")
    assert "finds no GPU" in finding.message


@pytest.mark.parametrize("cuda_version", [12020, 13000])
def test_a_mig_slice_has_its_own_uuid_and_its_parents_state(cuda_version):
    [gpu] = FakeGpu(mig=True, cuda_version=cuda_version).evaluate(DETECT)
    assert (gpu.mig, gpu.uuid[:8], gpu.power_watts, gpu.utilisation) == (True, "mig-c0c0", 70, None)


def test_the_pci_id_tells_turing_without_tensor_cores():
    [gpu] = FakeGpu(name="Graphics Device", capability="7.5", pci_device_id=0x2184).evaluate(DETECT)
    assert (gpu.features["tensor_cores"], gpu.tensor_precisions) == (False, ())


@pytest.mark.parametrize("fail", [{"nvmlInit": 18}, {"nvml*": 3}, {"nvml*": 4}])
def test_cuda_alone_is_enough(fail):
    gpu, finding = FakeGpu(fail=fail).evaluate(DETECT)
    assert (finding.rule, finding.severity) == ("gpu-unwatched", "info")
    assert (gpu.uuid, gpu.sm_count, gpu.power_watts, gpu.throttle_reasons) == (FIRST_UUID, 8, None, None)


def test_one_unsupported_field_costs_no_other():
    fail = {"nvmlDeviceGetPowerUsage": 3, "nvmlDeviceGetCurrentClocksEventReasons": 13}
    [gpu] = FakeGpu(fail=fail, throttle_bits=0x20).evaluate(DETECT)
    assert (gpu.power_watts, gpu.power_limit_watts, gpu.throttle_reasons) == (None, 300, ("heat",))


@pytest.mark.parametrize("fault", [{"lost_card": 0}, {"broken_card": 0}])
def test_a_lost_gpu_leaves_the_others(fault):
    assert summary(FakeGpu(count=2, **fault).evaluate(DETECT)) == [("gpu-lost", "warning"), "cuda:1"]


def test_a_free_gpu_in_exclusive_mode_is_no_fault():
    assert summary(FakeGpu(compute_mode=3).evaluate(DETECT)) == [("gpu-exclusive", "info"), "cuda:0"]


def test_a_damaged_library_is_not_taken_for_an_absent_one(tmp_path):
    (tmp_path / "libcuda.so.1").write_text("cut short")
    [finding] = evaluate(DETECT, LD_LIBRARY_PATH=str(tmp_path))
    assert "is broken (libcuda.so.1: " in finding.message


def test_no_driver_means_a_remark_and_no_heavy_import():
    try:
        CtypesRoute()
    except NoDriverError:
        code = f"import sys\n{DETECT}, [name for name in ('cuda.bindings', 'pynvml') if name in sys.modules]"
        assert evaluate(code) == ([NO_DRIVER], [])
    else:
        pytest.skip("this machine has a driver")


def test_live_state_needs_no_cuda():
    gpu = FakeGpu(count=2, fail={"cuInit": "crash"}).evaluate(f"""
from precadvisor.backends.cuda.state import Gpu, gpu_state
gpu_state(Gpu(id="cuda:1", name="", compute_capability="9.0", uuid={FIRST_UUID!r}, temperature_celsius=99))
""")
    assert (gpu.temperature_celsius, gpu.throttle_reasons) == (40, ())


@pytest.mark.gpu
def test_a_real_gpu_is_joined_to_nvml():
    gpu = next(item for item in evaluate(DETECT) if isinstance(item, Gpu))
    assert gpu.uuid.startswith(("gpu-", "mig-"))
    assert gpu.integrated or 0 < gpu.temperature_celsius < 110
