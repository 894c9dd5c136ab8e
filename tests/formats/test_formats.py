"""What users stored with a release opens, whole, in every later one.

The files beside this one were written by the code of their version. Never change one: add the next.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import precadvisor
from precadvisor.api.config import load_config
from precadvisor.api.operation_handover import SavedOperation
from precadvisor.catalog.facts import records
from precadvisor.cli.cache import cache
from precadvisor.core.plain import SCHEMA_VERSION
from precadvisor.core.setting import Setting
from precadvisor.daemon.asking import standing_jobs
from precadvisor.trials import fingerprint, store
from tests.advice.cases import candidate


def every_version(name, latest):
    paths = [Path(__file__).with_name(name.format(version)) for version in range(1, latest + 1)]
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


def holds(new, old):
    """Whether all of the old is in the new, which may have gained fields."""
    if isinstance(old, dict):
        return all(name in new and holds(new[name], value) for name, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@every_version("store-{}.sql", store.FORMAT_VERSION)
def test_a_store_keeps_every_row_and_shows_its_trials(path, store_folder, capsys):
    with closing(sqlite3.connect(store_folder / "store.sqlite")) as db:
        db.executescript(path.read_text())
        rows = db.execute("SELECT kind, scope, key, value FROM entries ORDER BY created").fetchall()
    with closing(store.Store()) as opened:
        for *key, value in rows:
            assert holds(opened.get(*key).value, json.loads(value))
    cache(as_json=True)
    shown = json.loads(capsys.readouterr().out)
    assert (shown["devices"], shown["trials"], shown["findings"]) == (["AMD EPYC (Zen 3)"], 5, [])
    assert holds(shown["measurements"], [json.loads(value) for kind, *_, value in rows if kind == "trial"])


@pytest.mark.usefixtures("keep_when_busy")
def test_an_upgrade_measures_again_and_keeps_the_old_trials(monkeypatch, capsys):
    def measure():
        return precadvisor.recommend("fft1d", shape=64, libraries="numpy", precisions="fp32").best.seconds

    before = measure()
    monkeypatch.setattr(fingerprint, "__version__", "99.0")
    after = measure()
    cache(as_json=True)
    shown = json.loads(capsys.readouterr().out)["measurements"]
    assert [trial["seconds"] for trial in shown if trial["precision"] == "fp32"] == [before, after]


@every_version("profile-{}.json", SCHEMA_VERSION)
def test_a_profile_opens_whole_and_answers_from_its_trials(path):
    # What was measured there is recorded here.
    saved = json.loads(path.read_text().replace('"evidence": "measured"', '"evidence": "recorded"'))
    del saved["schema_version"]
    assert holds(precadvisor.probe(path).to_dict(), saved)
    trial = next(t for t in saved["trials"] if (t["workload"]["name"], t["precision"]) == ("gemm", "fp16"))
    half = candidate(precadvisor.recommend("gemm", shape="64x64x64", device=path), "numpy fp16")
    assert (half.evidence, half.seconds, half.error) == ("recorded", trial["seconds"], trial["error"])


@every_version("records-{}.jsonl", records.FORMAT_VERSION)
def test_a_users_records_open_whole(path):
    records.user_folder().mkdir()
    shutil.copy(path, records.user_folder())
    header, *rows = map(json.loads, path.read_text().splitlines())
    assert len(rows) == 2
    for row in rows:
        found = records.records(row["family"], header["device"]["kind"])[0]
        assert (found.workload, found.source) == (row["workload"], header["source"])
        assert [[*each.to_dict().values(), seconds] for each, seconds in found.times.items()] == row["times"]
        assert holds(found.device.to_dict(), header["device"])


def test_a_saved_fp16_fft_that_divided_by_n_still_does(tmp_path):
    advice = json.loads((Path(__file__).parent / "release-0.1/saved/advice.json").read_text())
    advice["best"] |= {"library": "cuda", "precision": "fp16"}
    assert SavedOperation.read(tmp_path, advice).workload.scale == 1 / 64


every_release = pytest.mark.parametrize(
    "folder", sorted(Path(__file__).parent.glob("release-*")), ids=lambda folder: folder.name
)


@every_release
def test_each_releases_store_opens_whole(folder, store_folder):
    with closing(sqlite3.connect(store_folder / "store.sqlite")) as db:
        db.executescript((folder / "store.sql").read_text())
        rows = db.execute("SELECT kind, scope, key, value FROM entries").fetchall()
    assert {"devices", "peaks", "library", "trial"} <= {kind for kind, *_ in rows}
    with closing(store.Store()) as opened:
        for *key, value in rows:
            assert opened.get(*key).value == json.loads(value)


@every_release
def test_each_releases_profile_and_records_open(folder):
    trials = json.loads((folder / "profile.json").read_text())["trials"]
    [seconds] = [t["seconds"] for t in trials if (t["workload"]["name"], t["precision"]) == ("gemm", "fp32")]
    advice = precadvisor.recommend("gemm", shape="64x64x64", device=folder / "profile.json")
    assert candidate(advice, "numpy fp32").seconds == seconds
    found = {record.workload["name"]: record for record in records.read_records(folder / "records.jsonl")}
    assert found["gemm"].times[Setting("numpy", "fp32")] == pytest.approx(seconds, rel=0.01)
    assert found["gemm"].device.peaks


@every_release
def test_each_releases_config_opens(folder, monkeypatch):
    monkeypatch.setenv("PRECADVISOR_CONFIG", str(folder / "config.toml"))
    config = load_config()
    assert (config.tolerance, config.banned) == (1e-3, ("bf16", "cupy"))
    assert len(standing_jobs(config)) == 1


@every_release
def test_each_releases_saved_folder_loads_and_runs(folder):
    x = np.random.default_rng(0).random(64).astype("complex64")
    np.testing.assert_allclose(precadvisor.load(folder / "saved")(x), np.fft.fft(x), atol=1e-4)
