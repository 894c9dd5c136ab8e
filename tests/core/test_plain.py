from dataclasses import replace

from precadvisor.core.devices import Cpu, Device
from precadvisor.core.results import Candidate, Finding


def test_results_compare_hash_and_print_as_dataclasses_do():
    finding = Finding("a", "info", "b")
    assert repr(finding) == "Finding(rule='a', severity='info', message='b', fix=None)"
    assert len({finding, replace(finding), replace(finding, fix="c")}) == 2
    candidate = Candidate(library="numpy", precision="fp16")
    assert len({candidate, replace(candidate), replace(candidate, overrides={"x": "fp32"})}) == 2
    assert Cpu(name="a") == Cpu(name="a") != Device(id="cpu", kind="cpu", name="a")
