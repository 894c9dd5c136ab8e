"""A device reads the same from the store, a daemon, a file of records and a saved profile."""

import json
import math
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from precadvisor.api.remote import DaemonUnavailable
from precadvisor.api.remote.connecting import connect
from precadvisor.catalog.facts.records import read_records, user_folder
from precadvisor.catalog.targets import parse_profile
from precadvisor.core.devices import Device, Gpu, Peak
from precadvisor.core.errors import BadInput, Error
from precadvisor.core.memo import memoised
from precadvisor.core.restore import restore
from precadvisor.core.results import Candidate, Finding
from precadvisor.core.validation import validate
from precadvisor.trials.store import Store
from tests.catalog.test_saved_profiles import PROFILE
from tests.daemon.test_clients import stand_in

CPU, GPU = PROFILE.devices
OTHER = Device(id="npu:0", kind="npu", name="Some NPU", peaks=(Peak("fp32", "vector", None, 1e13),))
RADEON = Gpu(id="gpu:0", kind="amd-gpu", name="Radeon", peaks=OTHER.peaks, gfx_target="gfx1100")


def stored(kind, value):
    with closing(Store()) as store:
        store.put(kind, "scope", "", value)
        return store.get(kind, "scope")


def from_store(plain, folder):
    entry = stored("peaks", {"device": plain, "findings": []})
    return entry and restore(Device, entry.value["device"])


def from_daemon(plain, folder):
    with stand_in(lambda path: (200, {"schema_version": 1, "devices": [plain], "findings": []})) as url:
        daemon = connect(url)
        daemon._read_status()
    return daemon._devices[plain["id"]]


def from_records(plain, folder):
    header = {"schema_version": 1, "product": None, "device": plain}
    row = {"family": "gemm", "workload": {"name": "gemm"}, "times": []}
    (folder / "records.jsonl").write_text(f"{json.dumps(header)}\n{json.dumps(row)}")
    [record] = read_records(folder / "records.jsonl")
    return record.device


def from_profile(plain, folder):
    return parse_profile({"schema_version": 1, "devices": [plain]}).devices[0]


@pytest.mark.parametrize("source", [from_store, from_daemon, from_records, from_profile])
@pytest.mark.parametrize("device", [CPU, GPU, RADEON, OTHER], ids=lambda device: device.kind)
def test_every_kind_of_device_is_read_whatever_a_later_release_adds(tmp_path, source, device):
    plain = device.to_dict() | {"novelty": [1]}
    plain["peaks"][0]["novelty"] = {}
    assert source(plain, tmp_path) == device


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"name": None}, "name is wrong: it must be text"),
        ({"kind": 7}, "kind is wrong"),
        ({"sm_count": True}, "sm_count is wrong: it must be a whole number"),
        ({"bandwidth_bytes_per_second": 0}, "bandwidth_bytes_per_second is wrong: it must be from 1 to 1e24"),
        ({"compute_capability": "8"}, "compute_capability is wrong: it must be of the form 8.6"),
        ({"peaks": [{"precision": "fp32"}]}, r"peaks\.0\.unit is missing"),
    ],
)
def test_a_fault_is_found_in_every_source(tmp_path, change, words):
    plain = GPU.to_dict() | change
    assert from_store(plain, tmp_path) is None
    for source, error in [
        (from_daemon, DaemonUnavailable),
        (from_records, BadInput),
        (from_profile, BadInput),
    ]:
        with pytest.raises(error, match=words):
            source(plain, tmp_path)


def test_records_outlive_a_fault_in_a_field_that_estimates_do_not_need(tmp_path):
    edited = GPU.to_dict() | {"jetpack": 4.4, "memory_bytes": 8e9, "compute_capability": "2.1"}
    assert from_records(edited, tmp_path) == replace(GPU, memory_bytes=8 * 10**9, compute_capability="2.1")
    with pytest.raises(BadInput, match="jetpack is wrong"):
        from_profile(edited, tmp_path)
    with pytest.raises(BadInput, match=r"compute_capability is wrong: it must be 3\.0 or later"):
        from_profile(edited | {"jetpack": "4.4"}, tmp_path)


@pytest.mark.parametrize("capability", [{}, {"compute_capability": None}])
def test_an_nvidia_gpu_must_have_a_compute_capability_in_every_source(tmp_path, capability):
    plain = {"id": "cuda:0", "kind": "gpu", "name": "Some GPU"} | capability
    assert from_store(plain, tmp_path) is None
    for source in (from_daemon, from_records, from_profile):
        with pytest.raises(Error, match="compute_capability is"):
            source(plain, tmp_path)


def test_a_users_records_load_pydantic_only_when_they_have_changed():
    code = (
        "import sys; from precadvisor.catalog.facts.records import records;"
        "print(records('gemm', 'gpu')[0].source, 'pydantic' in sys.modules)"
    )
    user_folder().mkdir()
    for source in ("first", "second"):
        header = {"schema_version": 1, "product": None, "source": source, "device": GPU.to_dict()}
        row = {"family": "gemm", "workload": {"name": "gemm"}, "times": [["cublas", "fp32", None, 1]]}
        (user_folder() / "mine.jsonl").write_text(f"{json.dumps(header)}\n{json.dumps(row)}")
        runs = [subprocess.check_output([sys.executable, "-c", code], text=True).split() for _ in range(2)]
        assert runs == [[source, "True"], [source, "False"]]


def test_a_damaged_memo_is_computed_again(store_folder):
    results = iter([10, 20])
    assert [memoised("count", "source", results.__next__) for _ in range(2)] == [10, 10]
    memo = store_folder / "memos" / "count.json"
    memo.write_text(memo.read_text().replace("10]", "11]"))
    assert memoised("count", "source", results.__next__) == 20


def test_a_library_may_use_any_kind_of_device():
    found = {"version": "1", "kinds": ["amd-gpu"]}
    assert stored("library", found | {"path": None, "modified": None})
    assert parse_profile(PROFILE.to_dict() | {"libraries": {"new": found}}).libraries == {"new": found}


def test_a_stored_finding_may_have_a_later_releases_fields():
    plain = {"rule": "a", "severity": "info", "message": "b", "novelty": 1}
    assert stored("devices", {"devices": [], "findings": [plain]})
    assert restore(Finding, plain) == Finding("a", "info", "b")


@pytest.mark.parametrize("span", [[], [1], [1, 2, 3], [1, "2"], [1, 10**400], [1, math.nan]])
def test_a_range_is_two_numbers(span):
    with pytest.raises(BadInput, match="speedup_range"):
        validate(Candidate, {"library": "numpy", "precision": "fp32", "speedup_range": span})
