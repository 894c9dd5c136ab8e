import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from precadvisor.catalog.cpu_names import cpu_names
from precadvisor.catalog.facts.gpus import products
from precadvisor.catalog.targets import parse_profile, resolve_name, resolve_target
from precadvisor.core.devices import Cpu, Gpu, Peak
from precadvisor.core.errors import BadInput
from precadvisor.core.results import Finding, Profile
from precadvisor.core.trial import Trial

PROFILE = Profile(
    devices=(
        Cpu(name="Carmel", flags=("asimdhp",), threads=8, peaks=(Peak("fp32", "vector", 1, 3e10, 0.01),)),
        Gpu(
            id="cuda:0",
            name="Xavier",
            compute_capability="7.2",
            features={"tensor_cores": True, "bf16": None},
            tensor_precisions=("fp16", "int8"),
            sm_count=4,
            bandwidth_bytes_per_second=1e11,
            peaks=(
                Peak("fp32", "vector", None, 1.4e12),
                Peak("fp16", "matrix", None, 1e13, evidence="estimated"),
            ),
        ),
    ),
    versions={"precadvisor": "0.1.0"},
    libraries={"cufft": {"version": "10.1", "kinds": ["gpu"]}, "torch": None},
    trials=(
        {
            "device": "cuda:0",
            "workload": {"name": "fft2d", "shape": [64, 64], "batch": 16, "real": False},
            "library": "cufft",
            "precision": "fp32",
            "variant": None,
            **Trial(seconds=0.002, error=3e-7, timeout=30)._asdict(),
        },
    ),
    findings=(Finding("device-disturbed", "warning", "The GPU was busy."),),
)


def changed(path, value):
    """The profile's JSON, with one value replaced."""
    place = plain = json.loads(json.dumps(PROFILE.to_dict()))
    for step in path[:-1]:
        place = place[step]
    place[path[-1]] = value
    return plain


def paths_in(value, path=()):
    steps = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [deeper for step in steps for deeper in [(*path, step), *paths_in(value[step], (*path, step))]]


def test_a_round_trip():
    assert parse_profile(json.loads(json.dumps(PROFILE.to_dict()))) == PROFILE


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.sampled_from([*products("gpu"), *sorted(set(cpu_names()) - {"K10"})]))
def test_the_profile_of_any_known_device_survives_a_round_trip(name):
    profile = resolve_name(name).profile
    assert resolve_name(json.dumps(profile.to_dict(), allow_nan=False)).profile == profile


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_measured_peaks_become_recorded_and_the_rest_is_kept(tmp_path, encoding):
    text = f"$ precadvisor probe --json\n{json.dumps(PROFILE.to_dict(), indent=2)}\n$ "
    (tmp_path / "jetson.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    target = resolve_target(str(tmp_path / "jetson.json"))
    assert [peak.evidence for peak in target.profile.devices[1].peaks] == ["recorded", "estimated"]
    assert replace(target.profile, devices=PROFILE.devices) == PROFILE


def test_a_gpu_saved_without_peaks_gets_estimates_for_the_sms_that_it_had():
    gpu = resolve_name(json.dumps(changed(("devices", 1, "peaks"), []))).profile.devices[1]
    whole = resolve_name("Jetson AGX Xavier").profile.devices[0]
    assert gpu.peak("fp32").ops_per_second == whole.peak("fp32").ops_per_second / 2
    assert (gpu.peak("fp32").evidence, gpu.name, gpu.bandwidth_bytes_per_second) == (
        "estimated",
        "Xavier",
        1e11,
    )


@pytest.mark.parametrize("place", [(), ("devices", 1), ("devices", 1, "peaks", 0), ("findings", 0)])
def test_fields_from_a_later_release_are_ignored(place):
    assert parse_profile(changed((*place, "novelty"), {"a": [1]})) == PROFILE


@pytest.mark.parametrize(("path", "value"), [(("schema_version",), 1.0), (("devices", 1, "sm_count"), 4.0)])
def test_whole_numbers_may_have_a_point(path, value):
    assert parse_profile(changed(path, value)) == PROFILE


def test_control_characters_do_not_survive():
    plain = changed(("devices", 1, "name"), "Xavier\x1b[2J\x07\u202e")
    plain["libraries"]["\x1bnpp"] = {"version": "1\r2"}
    profile = parse_profile(plain)
    assert profile.devices[1].name == "Xavier [2J"
    assert profile.libraries["npp"]["version"] == "1 2"


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("schema_version",), 2, "from a newer precadvisor"),
        (("schema_version",), "1", "whole number"),
        (("devices",), [], "devices is wrong"),
        (("devices", 1, "id"), "cpu", "same id"),
        (("devices", 1, "compute_capability"), "sm_72", "devices.1.compute_capability is wrong.*form 8.6"),
        (("devices", 1, "peaks", 0, "ops_per_second"), 0, r"devices.1.peaks.0.ops_per_second is wrong"),
        (("devices", 1, "peaks", 0), {"unit": "vector", "ops_per_second": 9}, "precision is missing"),
        (("devices", 1, "sm_count"), 10**30, "not a usable JSON value"),
        (("trials", 0, "seconds"), float("nan"), "holds nan"),
        (("trials", 0, "seconds"), "0.1", "trials.0.seconds is wrong"),
        (("trials", 0, "finite"), [], "trials.0.finite is wrong"),
        (("trials",), [{}] * 50_001, "more than 50,000 items"),
        (("novelty",), json.loads("[" * 40 + "]" * 40), "nested more than 32"),
    ],
)
def test_a_faulty_field_is_named(path, value, message):
    with pytest.raises(BadInput, match=message):
        parse_profile(changed(path, value))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"schema_version": 1,\n"devices": [', "cut short, at line 3"),
        ('{"schema_version": 1, "best": null}', "it has no devices"),
        ('[\n{"name": "T4"}]', "a JSON object with a schema_version"),
        ('{"a":' * 100_000, "nested more than 32"),
    ],
    ids=lambda value: value[:20],
)
def test_json_that_is_no_profile(text, message):
    with pytest.raises(BadInput, match=message):
        resolve_name(text)


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.sampled_from(paths_in(PROFILE.to_dict())), _JSON)
def test_any_value_anywhere_is_refused_or_survives_a_round_trip(path, value):
    try:
        profile = parse_profile(changed(path, value))
    except BadInput:
        return
    text = json.dumps(profile.to_dict(), allow_nan=False)
    assert parse_profile(json.loads(text)) == profile
    assert all(device.name.isprintable() for device in resolve_name(text).profile.devices)
