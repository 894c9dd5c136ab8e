import subprocess
import sys

import pytest

from precadvisor.catalog.cpu_names import cpu_names
from precadvisor.catalog.facts.gpus import products
from precadvisor.catalog.targets import LARGEST_BYTES, resolve_name, resolve_target
from precadvisor.core.errors import BadInput
from tests.catalog.smi_samples import LIST

CPUINFO = """\
processor\t: 0
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp
CPU implementer\t: 0x4e
CPU architecture: 8
CPU part\t: 0x004
"""


def test_a_file_outranks_a_product_of_the_same_name_but_only_for_resolve_target(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "L4").write_text(LIST)
    (tmp_path / "A30").mkdir()
    assert [device.id for device in resolve_target("L4").profile.devices] == ["cuda:0", "cuda:1"]
    assert [device.id for device in resolve_name("L4").profile.devices] == ["l4"]
    assert resolve_target("A30") == resolve_name("A30")


def test_resolve_name_does_not_read_a_path(tmp_path):
    (tmp_path / "gpus").write_text(LIST)
    with pytest.raises(BadInput, match="unknown device"):
        resolve_name(str(tmp_path / "gpus"))


def test_no_gpu_takes_a_cpus_name():
    for name in set(cpu_names()) - {"K10"}:
        kinds = [device.kind for device in resolve_name(name).profile.devices]
        assert kinds == (["apple-gpu", "cpu"] if name.startswith("Apple") else ["cpu"]), name


def test_a_name_that_is_both_needs_its_brand():
    with pytest.raises(BadInput, match="Tesla K10 and the CPU"):
        resolve_name("K10")
    assert [resolve_name(name).profile.devices[0].kind for name in ("Tesla K10", "AMD K10")] == ["gpu", "cpu"]


def test_a_misspelt_cpu_gets_the_nearest_names():
    with pytest.raises(BadInput, match="nearest names are Sapphire Rapids"):
        resolve_name("saphire rapid")


def test_a_jetson_comes_with_its_cpu():
    for name in filter(lambda name: name.startswith("Jetson"), products()):
        assert [device.kind for device in resolve_name(name).profile.devices] == ["gpu", "cpu"], name
    assert len(resolve_name("sm_87").profile.devices) == 1


def test_one_file_may_hold_gpus_and_a_cpu(tmp_path):
    (tmp_path / "machine.txt").write_bytes(
        f"$ nvidia-smi -L\n{LIST}$ cat /proc/cpuinfo\n{CPUINFO}".encode("utf-16")
    )
    *gpus, cpu = resolve_target(str(tmp_path / "machine.txt")).profile.devices
    assert len(gpus) == 2
    assert cpu.features["fp16_arithmetic"]
    assert {peak.evidence for peak in cpu.peaks} == {"estimated"}


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "it is empty"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary file"),
        (b" " * (LARGEST_BYTES + 1), "over the limit of 16 MiB"),
    ],
    ids=["empty", "binary", "huge"],
)
def test_a_file_that_is_refused_is_named(tmp_path, contents, message):
    (tmp_path / "device.txt").write_bytes(contents)
    with pytest.raises(BadInput, match=f"device.txt' as a device: .*{message}"):
        resolve_target(str(tmp_path / "device.txt"))


def test_a_missing_file_is_not_taken_for_a_name(tmp_path):
    with pytest.raises(BadInput, match="does not exist"):
        resolve_target("rtx-4090.json")
    with pytest.raises(BadInput, match="is a folder"):
        resolve_target(str(tmp_path))


def test_a_name_or_a_capture_loads_nothing_heavy():
    code = (
        "import sys; from precadvisor.catalog.targets import resolve_target;"
        f"resolve_target('rtx 4090'); resolve_target({LIST + CPUINFO!r});"
        "print({'pydantic', 'numpy', 'cuda', 'pynvml', 'subprocess'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == "set()"
