import os
from contextlib import closing

import pytest

from precadvisor.core.devices import Gpu
from precadvisor.core.setting import Setting
from precadvisor.core.trial import PlannedTrial
from precadvisor.libraries import LIBRARIES
from precadvisor.runners import builds
from precadvisor.runners.builds import Builds, kept_builds
from precadvisor.trials.request import TrialRequest
from precadvisor.trials.starter import Starter
from precadvisor.workloads.conv2d import Conv2d
from precadvisor.workloads.question import Question
from tests.optional import require


def build(key, size=1000):
    """The bytes that the build holds."""
    with closing(Builds()) as store:
        folder = store.get(key, lambda folder: (folder / "file").write_bytes(bytes(size))).folder
        return len((folder / "file").read_bytes())


def test_the_least_recently_used_go_when_the_cap_is_passed(monkeypatch, store_folder):
    monkeypatch.setattr(builds, "LARGEST_BYTES", 2500)
    for age, key in enumerate("ab"):
        build(key)
        os.utime(store_folder / "builds" / key, (age, age))
    assert build("a", size=1) == 1000
    build("c")
    assert {folder.name for folder in kept_builds()} == {"a", "c"}
    assert build("too large", size=3000) == 3000
    assert {folder.name for folder in kept_builds()} == {"a", "c"}


def test_a_build_that_was_cut_short_is_made_again():
    def fail(folder):
        (folder / "file").write_bytes(b"half")
        raise RuntimeError

    with pytest.raises(RuntimeError):
        Builds().get("a", fail)
    assert build("a") == 1000


def test_a_store_that_cannot_be_written_costs_only_the_keeping(store_folder):
    (store_folder / "builds").write_text("a file in the way")
    assert [build("a"), build("a", size=5)] == [1000, 5]


def test_our_kernel_is_compiled_without_a_gpu_and_another_librarys_fault_is_left_to_its_trial():
    require(LIBRARIES["cuda"].locate(), "NVRTC")
    absent = Gpu(id="cuda:99", name="an absent GPU", compute_capability="9.0")
    plans = [PlannedTrial(Setting(*words.split()), 1) for words in ("cuda fp32", "cuda fp16", "npp fp32")]
    starter = Starter(TrialRequest(Question(Conv2d((64, 64))), absent, {}, plans, [], 60, 1))
    starter.memory = None
    starter.preload()
    assert [(folder / "filter").read_bytes()[:4] for folder in kept_builds()] == [b"\x7fELF"] * 2
