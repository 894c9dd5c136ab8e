import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from precadvisor.catalog.facts.gpus import products
from precadvisor.catalog.name_words import slug
from precadvisor.catalog.targets import resolve_name
from precadvisor.core.errors import BadInput
from tests.benchmarks.names import CAPTURES, labelled_names, outcome, peak_ratios

needs_captures = pytest.mark.skipif(not CAPTURES.is_dir(), reason="the third-party captures are not here")


def device(name):
    return resolve_name(name).profile.devices[0]


def finding(name, rule):
    return next((found for found in resolve_name(name).findings if found.rule == rule), None)


def test_every_product_answers_to_its_name_and_its_id():
    for name in products("gpu"):
        assert device(f"NVIDIA {name}").id == device(slug(name)).id == slug(name)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("1080Ti", "gtx-1080-ti"),
        ("  'rtx 4090' ", "rtx-4090"),
        ("4070tisuper", "rtx-4070-ti-super"),
        ("2070S", "rtx-2070-super"),
        ("NVIDIA® GeForce RTX™ 4070", "rtx-4070"),
        ("8x A100 SXM4 80G", "a100-sxm4-80gb"),
        ("A-40 PCIe x8", "a40"),
        ("nvidia-tesla-t4", "tesla-t4"),
        ("Tesla T4/PCIe/SSE2", "tesla-t4"),
        ("A10", "a10"),
        ("a10g", "a10g"),
        ("A6000", "rtx-a6000"),
        ("A6000 Ada", "rtx-6000-ada"),
        ("RTX 3060 mobile", "rtx-3060-laptop"),
        ("4090M", "rtx-4090-laptop"),
        ("GeForce GTX 1060 with Max-Q Design", "gtx-1060-laptop"),
        ("RTX 4050", "rtx-4050-laptop"),
        ("GTX 980M", "gtx-980m"),
        ("titanx pascal", "titan-x-pascal"),
        ("jetson tx 2", "jetson-tx2"),
        ("NVIDIA Jetson AGX Thor Developer Kit", "jetson-agx-thor-t5000"),
    ],
)
def test_a_name_that_fits_one_product(name, expected):
    assert device(name).id == expected
    assert finding(name, "device-assumed") is None


@pytest.mark.parametrize(
    ("name", "assumed", "other"),
    [
        ("Xavier", "Jetson AGX Xavier", "Jetson Xavier NX"),
        ("Orin (nvgpu)", "Jetson AGX Orin 64GB", "Jetson Orin NX 16GB"),
        ("NVIDIA Tegra X1", "Jetson Nano", "Jetson TX1"),
        ("H100", "H100 80GB HBM3", "H100 PCIe"),
        ("NVIDIA GeForce RTX 3060", "GeForce RTX 3060", "GeForce RTX 3060 8GB"),
    ],
)
def test_a_name_that_fits_several_says_which_was_assumed(name, assumed, other):
    assert device(name).name == f"NVIDIA {assumed}"
    message = finding(name, "device-assumed").message
    assert f"taken for the {assumed}." in message
    assert other in message


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("RTX 6000", "Quadro RTX 6000, RTX 6000 Ada Generation, RTX PRO 6000"),
        ("Titan X", r"GTX TITAN X and TITAN X \(Pascal\)"),
        ("Ampere", "sm_80, sm_86 and sm_87"),
        ("rtx 490", "nearest names are GeForce RTX 4090"),
        ("xavir", "nearest names are Jetson AGX Xavier"),
        ("Dell 3070", "nearest names are .*GeForce RTX 3070"),
        ("Quadro4 980 XGL", "unknown device"),
        ("Adreno 740", "only NVIDIA's, AMD's"),
        ("Quadro 4000", "older than Kepler"),
        ("sm_21", "older than Kepler"),
        (" ", "empty"),
        ("RTX " * 100, "at most 200 characters"),
    ],
)
def test_a_name_that_is_refused(name, message):
    with pytest.raises(BadInput, match=message):
        resolve_name(name)


@pytest.mark.parametrize(("name", "expected"), [("ASUS RTX 4090 OC", "rtx-4090"), ("GTX 3070", "rtx-3070")])
def test_a_guess_is_never_silent(name, expected):
    assert device(name).id == expected
    assert finding(name, "device-assumed").severity == "warning"


def test_a_missing_product_borrows_its_relatives_figures_but_not_its_name():
    missing, relative = device("RTX 4090 Ti"), device("RTX 4090")
    assert (missing.id, missing.name, missing.peaks) == ("rtx-4090-ti", "RTX 4090 Ti", relative.peaks)
    assert "GeForce RTX 4090 stands in" in finding("RTX 4090 Ti", "device-family").message


def test_a_missing_product_keeps_its_familys_exception():
    assert not device("GeForce GTX 1640").features["tensor_cores"]


@pytest.mark.parametrize(
    ("name", "capability"),
    [("sm_86", "8.6"), ("SM90a", "9.0"), ("compute_120", "12.0"), ("7.5", "7.5"), ("Ada Lovelace", "8.9")],
)
def test_a_compute_capability(name, capability):
    assert device(name).compute_capability == capability
    assert finding(name, "device-family")
    assert finding(name, "capability-unknown") is None


def test_a_future_capability_is_kept_and_treated_as_the_nearest():
    assert device("sm_107").compute_capability == "10.7"
    assert "treated as 10.3" in finding("sm_107", "capability-unknown").message


@pytest.mark.parametrize(
    ("name", "gibibytes"), [("2080Ti 22G", 22), ("NVIDIA GH200 480GB", 96), ("NVIDIA A40-12Q", 12)]
)
def test_memory_in_a_name(name, gibibytes):
    assert device(name).memory_bytes == gibibytes * 2**30


def test_a_mig_slice_is_a_share_of_its_card():
    part, card = device("NVIDIA A100-SXM4-40GB MIG 2g.10gb"), device("A100-SXM4-40GB")
    assert part.peak("fp32").ops_per_second == pytest.approx(
        card.peak("fp32").ops_per_second * 2 / 7, rel=0.05
    )
    assert part.bandwidth_bytes_per_second == card.bandwidth_bytes_per_second / 4
    assert part.name != card.name


@pytest.mark.parametrize(
    ("name", "fp32", "fp16"),
    [
        ("H100 NVL", 60, 835.5),
        ("H200 NVL", 60, 835.5),
        ("GH200 480GB", 67, 990),
        ("B200", 75, 2250),
        ("GB200", 80, 2500),
        ("RTX PRO 5000 Blackwell", 65, 258),
        ("RTX PRO 6000 Blackwell Max-Q", 109.7, 438.9),
        ("RTX 3080 Ti", 34.1, 68.2),
        ("RTX 2070", 7.5, 29.9),
    ],
)
def test_peaks_are_the_dense_teraflops_that_nvidia_prints(name, fp32, fp16):
    device = resolve_name(name).profile.devices[0]
    peaks = device.peak("fp32"), device.peak("fp16", "matrix")
    assert [peak.ops_per_second / 1e12 for peak in peaks] == pytest.approx([fp32, fp16], rel=0.01)


def test_a_bandwidth_that_the_source_does_not_give_is_pointed_out():
    assert finding("RTX 4060", "device-unconfirmed").message.startswith("The bandwidth of")


def test_recalled_figures_are_pointed_out():
    for name in ("GeForce GTX 970", "GeForce RTX 4090"):
        assert (finding(name, "device-unconfirmed") is None) == products("gpu")[name].confirmed


@pytest.mark.parametrize(("name", "bandwidth"), [("NVIDIA H100 80GB HBM3", 3.0e12), ("NVIDIA H200", 4.3e12)])
def test_predicted_peaks_are_near_those_probed_on_hopper(name, bandwidth):
    gpu = device(name)
    probed = {
        ("fp64", "vector"): 33e12,
        ("fp32", "vector"): 65e12,
        ("fp16", "vector"): 128e12,
        ("fp16", "matrix"): 950e12,
        ("fp8", "matrix"): 1900e12,
    }
    assert {kind: gpu.peak(*kind).ops_per_second for kind in probed} == pytest.approx(probed, rel=0.15)
    assert gpu.bandwidth_bytes_per_second == pytest.approx(bandwidth, rel=0.15)
    assert {peak.evidence for peak in gpu.peaks} == {"estimated"}


def test_the_exceptions_reach_the_peaks():
    pascal, volta = device("GTX 1080"), device("V100")
    assert pascal.peak("fp16").ops_per_second == pascal.peak("fp32").ops_per_second / 64
    assert not volta.peak("bf16").native
    assert volta.peak("bf16").ops_per_second < volta.peak("fp32").ops_per_second
    assert device("GTX 1660").peak("fp16", "matrix") is None
    assert device("L40").peak("fp8", "matrix").ops_per_second == pytest.approx(362e12, rel=0.01)
    assert "fp64" not in device("H20").tensor_precisions


_WORDS = sorted({word for name in products("gpu") for word in name.split()})
_ODD = ["MIG 1g.5gb", "MIG 8g.999gb", "-4Q", "...", "0GB", "sm_99", "\x1b[31m", "\0", "٣"]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.text(max_size=30) | st.lists(st.sampled_from(_WORDS) | st.sampled_from(_ODD), max_size=4).map(" ".join)
)
def test_any_name_gives_a_usable_device_or_a_clear_error(name):
    try:
        target = resolve_name(name)
    except BadInput as error:
        said = str(error)
    else:
        said = "".join(found.name for found in target.profile.devices) + "".join(
            f.message for f in target.findings
        )
        assert all(peak.ops_per_second > 0 for found in target.profile.devices for peak in found.peaks)
    assert said
    assert said.isprintable()


@needs_captures
def test_the_public_list_of_names():
    results = [outcome(name, capability) for name, capability in labelled_names(CAPTURES) if capability]
    assert "wrong" not in results
    assert results.count("refused") <= 0.03 * len(results)


@needs_captures
def test_the_devices_of_public_reports():
    for line in (CAPTURES.parent / "reports" / "gpu.jsonl").read_text(encoding="utf-8").splitlines():
        report = json.loads(line)
        assert outcome(report["question"]["device"], report["compute_capability"]) == "by product"


@needs_captures
def test_most_predicted_peaks_are_near_published_measurements():
    for pairs in peak_ratios(CAPTURES).values():
        assert sum(abs(ratio - 1) <= 0.15 for ratio, _ in pairs) >= 0.8 * len(pairs) > 0
