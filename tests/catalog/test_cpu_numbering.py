import pytest

from precadvisor.catalog.facts.cpu_numbering import core_by_number
from precadvisor.catalog.facts.cpus import known_cores
from precadvisor.catalog.facts.gpus import products
from precadvisor.catalog.targets import resolve_name
from precadvisor.core.errors import BadInput
from precadvisor.core.resources import DATABASE, read_toml
from tests.catalog.facts.schemas.cpus import Numbering

# Model-labelled.
PRODUCTS = {
    "Zen 1": [
        "Ryzen 7 2700X",
        "Ryzen 5 3400G",
        "Ryzen 5 3550H",
        "Threadripper 1950X",
        "EPYC 7551P",
        "t3a.large",
    ],
    "Zen 2": [
        "ryzen 3600",
        "Ryzen 7 4800H",
        "Ryzen 5 5500U",
        "Ryzen 5 7520U",
        "AMD EPYC 7B12",
        "n2d-standard-8",
    ],
    "Zen 3": [
        "Ryzen 5 5600H",
        "Ryzen 7 7735HS",
        "Ryzen 7 5800X3D",
        "Ryzen Threadripper PRO 5995WX",
        "Standard_D8as_v5",
    ],
    "Zen 4": ["AMD Ryzen 7 7840HS w/ Radeon 780M Graphics", "Ryzen 7 8700G", "EPYC 9R14", "m7a.large"],
    "Zen 5": ["Ryzen 7 9800X3D", "Ryzen AI 9 HX 370", "Ryzen AI Max+ 395", "EPYC 9755"],
    "Sandy Bridge": ["i5-2500K", "i7-3930K", "Xeon E5-2670"],
    "Haswell": ["i7 4790k", "i7-5820K", "Intel(R) Xeon(R) CPU E5-2680 v3 @ 2.50GHz"],
    "Skylake": ["Core i7-8750H", "i9-10900K", "i5-10210U", "Xeon E3-1270 v6"],
    "Skylake-SP": ["Xeon Silver 4116", "i9-7980XE", "Xeon W-2145", "c5.xlarge"],
    "Cascade Lake": ["Xeon Gold 6248R", "i9-10980XE", "Xeon Platinum 8259CL", "n2-standard-4"],
    "Ice Lake client": ["i7-1065G7"],
    "Ice Lake-SP": ["Xeon Silver 4314", "Xeon Gold 6338", "c6i", "Standard_D4s_v5"],
    "Tiger Lake": ["11th Gen Intel® Core™ i5-1135G7", "i7-11800H"],
    "Rocket Lake": ["i7-11700K"],
    "Alder Lake": ["i7-12700K", "i5-1235U"],
    "Raptor Lake": ["i9-14900KF", "i7-1360P", "Core 7 150U"],
    "Meteor Lake": ["Core Ultra 7 155H"],
    "Arrow Lake": ["Intel Core Ultra 9 285K"],
    "Gracemont": ["Intel N100", "i3-N305"],
    "Sapphire Rapids": ["Xeon 8480+", "Xeon w9-3495X", "m7i-flex.large", "c3-standard-22"],
    "Sierra Forest": ["Xeon 6780E"],
    "Granite Rapids": ["Xeon 6980P", "Xeon 6527P"],
    "Neoverse N1": ["t4g.small", "t2a-standard-4"],
    "Neoverse V1": ["c7g", "AWS c7gn.16xlarge"],
    "Neoverse V2": ["r8g", "c4a-highcpu-8"],
}


def cpu(name):
    return resolve_name(name).profile.devices[0]


def test_the_table_fits_its_schema():
    table = Numbering.model_validate(read_toml(DATABASE / "cpu_numbering.toml"))
    assert {row.core for row in table.design} <= set(known_cores())


@pytest.mark.parametrize(("core", "names"), PRODUCTS.items(), ids=PRODUCTS)
def test_a_number_gives_its_core_and_says_what_was_assumed(core, names):
    for name in names:
        if len(resolve_name(name).profile.devices) > 1:  # It has a GPU too.
            name = f"{name} CPU"
        target = resolve_name(name)
        assert target.profile.devices[0].name.startswith(f"{name} ({core}, ")
        assert [finding.rule for finding in target.findings] == ["device-assumed"]


@pytest.mark.parametrize(
    ("name", "cores"),
    [
        ("Ryzen 5 5600H", 6),
        ("EPYC 9654", 96),
        ("AMD EPYC 7402 24-Core Processor", 24),
        ("c7g.4xlarge", 16),
        ("c6i.4xlarge", 8),
        ("t3.micro", 1),
        ("n2-highmem-32", 16),
        ("Standard_D8ps_v5", 8),
    ],
)
def test_the_count_of_cores(name, cores):
    assert cpu(name).cores == cores


def test_a_silver_xeon_has_one_fma_unit():
    silver, gold = (
        cpu(name).peak("fp32", one_thread=True) for name in ("Xeon Silver 4116", "Xeon Gold 6148")
    )
    assert silver.ops_per_second == gold.ops_per_second / 2


def test_no_gpus_name_is_read_as_a_cpus_number():
    names = [name for product in products("gpu").values() for name in (product.name, *product.aliases)]
    assert [name for name in (*names, "T4G", "M4", "M5") if core_by_number(name)] == []


@pytest.mark.parametrize(
    "name",
    [
        "Ryzn 5 5600",
        "Ryzen 5",
        "Xeon 1650",
        "Celeron G4900",
        "Athlon 3050U",
        "i7-1070",
        "Apple A10",
        "graviton9",
        "7950X",
        "r5 5600x",
        "12700K",
    ],
)
def test_a_near_miss_for_a_cpu_suggests_no_gpu(name):
    with pytest.raises(BadInput, match="nearest names") as refusal:
        resolve_name(name)
    suggested = str(refusal.value).split("nearest names are ")[1].split(";")[0].replace(" and ", ", ")
    assert not set(suggested.split(", ")) & set(products("gpu"))


def test_a_cpu_and_a_gpu_in_one_name_are_refused():
    with pytest.raises(BadInput, match="a CPU and a GPU"):
        resolve_name("i7-12700K RTX 3080")
