from precadvisor.api.question import parse_question
from precadvisor.core.setting import Setting
from precadvisor.core.trial import PlannedTrial
from precadvisor.trials import bench
from precadvisor.trials.request import TrialRequest
from tests.libraries.cases import local_device


def test_a_setting_that_raises_while_it_is_timed_does_not_fail_its_rivals(monkeypatch):
    def broken(repeats):
        raise RuntimeError("it broke")

    def start(self, setting, *arguments, start=bench.Bench._start):
        rival = start(self, setting, *arguments)
        return rival._replace(burst=broken) if setting.precision == "fp32" else rival

    monkeypatch.setattr(bench.Bench, "_start", start)
    single, double = plans = [PlannedTrial(Setting("numpy", name), 1e-4) for name in ("fp32", "fp64")]
    request = TrialRequest(
        parse_question("gemm", shape=64), local_device("cpu"), {}, plans, [double], 60, 1e9
    )
    trials = dict(bench.Bench(request).run())
    assert "it broke" in trials[single.setting].failure
    assert (trials[double.setting].failure, trials[double.setting].provisional) == (None, False)
