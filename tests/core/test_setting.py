from precadvisor.catalog.targets import resolve_name
from precadvisor.core.precisions import PRECISIONS, Precision, accuracy_rank
from precadvisor.core.setting import Setting
from precadvisor.estimates.roofline import arithmetic_path
from precadvisor.libraries.torch.variants import TorchOption
from precadvisor.workloads.gemm import Gemm


def test_a_setting_from_a_file_equals_the_typed_one():
    typed = Setting("torch", "fp16", (TorchOption.AUTOCAST, TorchOption.CUDA_GRAPH))
    assert {typed: 1}[Setting.parse(**typed.to_dict())] == 1
    assert str(typed) == "torch fp16 (autocast+cuda_graph)"
    assert Setting.parse("torch", "fp16", "of+a later release").variant == "of+a later release"


def test_overrides_make_another_setting_in_print_and_in_the_store():
    plain, mixed = Setting("torch", "fp16"), Setting("torch", "fp16", overrides=(("norm", "fp32"),))
    assert (str(plain), str(mixed)) == ("torch fp16", "torch fp16 (norm in fp32)")
    assert mixed.to_dict() == plain.to_dict() | {"overrides": {"norm": "fp32"}}


def test_narrow_storage_with_wide_arithmetic_is_one_row(monkeypatch):
    monkeypatch.setitem(PRECISIONS, "w4a16", Precision(4, 3, 7, "fp16", "uint8", ""))
    gemm = Gemm((64, 64, 64))
    assert gemm.memory("w4a16") == gemm.memory("fp16") / 4
    assert arithmetic_path(gemm, "w4a16", resolve_name("V100").profile.devices[0]) == "matrix"
    assert sorted(PRECISIONS, key=accuracy_rank) == "fp64 fp32 tf32 fp16 bf16 int8 fp8 int4 w4a16 fp4".split()  # noqa: SIM905
