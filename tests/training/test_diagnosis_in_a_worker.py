import pytest

import precadvisor
from tests.training.faults import FAULTS, batches, check_named, check_trains

ON_A_GPU = [pytest.param(name, "cuda:0", marks=pytest.mark.gpu) for name in FAULTS]


@pytest.mark.parametrize(("name", "device"), [("gram", "cpu"), *ON_A_GPU])
def test_a_planted_fault_is_named_and_the_step_trains(name, device):
    fault = FAULTS[name]
    advice = precadvisor.tune(fault.network(), batches(3), loss=fault.loss, precisions="fp16", device=device)
    check_named(advice, fault)
    check_trains(advice.function(), fault)
