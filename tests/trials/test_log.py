"""The log of one question's trials."""

from contextlib import closing

import pytest

from precadvisor.api.question import parse_question
from precadvisor.catalog.targets import resolve_name
from precadvisor.core.setting import Setting
from precadvisor.core.trial import Trial
from precadvisor.trials.log import TrialLog
from precadvisor.trials.machine import Machine


@pytest.fixture
def log():
    with closing(Machine(10)) as machine:
        device = resolve_name("H100").profile.devices[0]
        yield TrialLog(machine, parse_question("gemm", tolerance=1e-3), device, {})


def test_only_a_setting_that_can_be_the_pick_sets_the_time_to_beat(log):
    log.add(Setting("cublas", "fp32"), Trial(seconds=9, error=1e-6))
    log.add(Setting("cublas", "bf16"), Trial(seconds=1, error=3e-3))
    log.add(Setting("cublas", "fp16"), Trial(seconds=1, finite=False))
    assert log.seconds_to_beat() == 9


def test_a_snapshot_does_not_change_when_a_trial_is_added(log):
    before = log.snapshot()
    log.add(Setting("cublas", "fp32"), Trial(seconds=1))
    assert (len(before), len(log.snapshot())) == (0, 1)
