"""Made-up machines: the kernel's files, and what wgpu and torch say, in the forms of public reports."""

from types import SimpleNamespace

from precadvisor.backends.webgpu.kernel_files import KernelFiles

GIB = 2**30


def kernel(root, *cards):
    """Each card is (driver, "vendor:device", PCI address, files below its device, kfd's properties)."""
    for minor, (driver, ids, address, files, compute) in enumerate(cards, 128):
        vendor, device = ids.split(":")
        uevent = f"DRIVER={driver}\n"
        if address:
            uevent += f"PCI_ID={ids}\nPCI_SLOT_NAME={address}.0\n"
        own = {"uevent": uevent, "vendor": f"0x{vendor}", "device": f"0x{device}", **files}
        written = {f"sys/class/drm/renderD{minor}/device/{name}": text for name, text in own.items()}
        written[f"dev/dri/renderD{minor}"] = ""
        if compute:
            lines = (f"{name} {value}" for name, value in (compute | {"drm_render_minor": minor}).items())
            written[f"sys/class/kfd/kfd/topology/nodes/{minor - 127}/properties"] = "\n".join(lines)
        for name, text in written.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{text}\n")
    return KernelFiles(root)


def compute(target, simds, simds_in_unit, megahertz):
    names = "gfx_target_version", "simd_count", "simd_per_cu", "max_engine_clk_fcompute"
    return dict(zip(names, (target, simds, simds_in_unit, megahertz), strict=True))


RX_7900_FILES = {
    "mem_info_vram_total": 24 * GIB,
    "gpu_busy_percent": 3,
    "hwmon/hwmon4/freq1_input": 2304000000,
    "hwmon/hwmon4/power1_average": 61000000,
    "hwmon/hwmon4/temp1_input": 47000,
}
RX_7900 = "amdgpu", "1002:744c", "0000:03:00", RX_7900_FILES, compute(110000, 192, 2, 2482)
RAPHAEL = "amdgpu", "1002:164e", "0000:12:00", {"mem_info_vram_total": 2**29}, compute(100306, 4, 2, 2200)
MI210 = "amdgpu", "1002:740f", "0000:c1:00", {"mem_info_vram_total": 64 * GIB}, compute(90010, 416, 4, 1700)
IRIS_XE = "i915", "8086:9a49", "0000:00:02", {"drm/card1/gt_RP0_freq_mhz": 1300}, None
ARC_A770 = "i915", "8086:56a0", "0000:04:00", {"drm/card2/gt_RP0_freq_mhz": 2400}, None
GEFORCE = "nvidia", "10de:2684", "0000:01:00", {}, None


def adapter(name, ids="0:0", api="Vulkan", kind="DiscreteGPU", driver="radv", features=()):
    vendor_id, device_id = (int(part, 16) for part in ids.split(":"))
    info = {"device": name, "vendor": driver, "description": "25.0.7", "backend_type": api}
    info |= {"vendor_id": vendor_id, "device_id": device_id, "adapter_type": kind}
    return SimpleNamespace(info=info, features=set(features))


def torch_with(monkeypatch, kind, *properties):
    """A build of torch for that kind, whose devices have those properties."""
    from precadvisor.backends.webgpu import torch_devices

    module = SimpleNamespace(
        is_available=lambda: bool(properties),
        device_count=lambda: len(properties),
        get_device_properties=lambda index: SimpleNamespace(**properties[index]),
    )
    monkeypatch.setattr(torch_devices, "kinds_of_torch", lambda: ("cpu", kind))
    monkeypatch.setattr(torch_devices, "_module", lambda family: module)
    return list(torch_devices.torch_gpus())
