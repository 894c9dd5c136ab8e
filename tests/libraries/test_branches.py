"""A saved folder gives the module's own result, or raises ValueError."""

import numpy as np
import pytest

from tests.optional import require_module


def ones(batch=4, length=32, value=1):
    return value * np.random.default_rng(0).random((batch, length, 4), np.float32)


def long_or_short(x):
    return x[:, -64:] if x.shape[1] > 64 else x


def padded(x):
    return x + 1 if x.shape[1] % 5 == 0 else x


def in_pairs(x):
    x = x[:, 1:] if x.shape[1] % 2 else x
    return x.reshape(x.shape[0], -1, 2, 4).sum(2)


def alone(x):
    return -x if x.shape[0] == 1 else x


def crowded(x):
    return -x if len(x) > 3 else x


def looped(x):
    for _ in range(x.shape[1] // 20):
        x = x * 2
    return x


def either_range(x):
    return x / 255 if x.max() > 2 else x


def counted(x):
    return x / (1 + int((x > 2).any()))


def compared(x):
    return x if x.equal(x.clamp(max=2)) else -x


def through_data(x):
    return x / 255 if x.data.max() > 2 else x


# Each with an input that takes another branch, and one that takes the sample's.
ON_SIZES = [
    (long_or_short, ones(length=200), ones(1, 50)),
    (padded, ones(length=35), ones(3, 33)),
    (in_pairs, ones(length=35), ones(3)),
    (alone, ones(1), ones()),
    (crowded, ones(2), ones()),
    (looped, ones(length=45), ones()),
]
ON_VALUES = [(each, ones(value=255), ones(2, 9)) for each in (either_range, counted, compared, through_data)]


def export_of(step):
    require_module("torch")
    import torch

    from precadvisor.libraries.torch.export import Export

    class Net(torch.nn.Module):
        def forward(self, x):
            return step(x).mean(1)

    return Export(Net(), Net(), [(None, ones())], "cpu"), lambda x: Net()(torch.from_numpy(x)).numpy()


def check(folder, truth, other, same):
    from precadvisor.runners.saved import run_folder

    model = run_folder(folder)
    np.testing.assert_allclose(model(same), truth(same), rtol=1e-5)
    with pytest.raises(ValueError, match=r"another branch|was built for|does not run"):
        model(other)


@pytest.mark.parametrize(("step", "other", "same"), ON_SIZES + ON_VALUES)
def test_an_onnx_export_refuses_another_branch(tmp_path, step, other, same):
    require_module("onnxruntime")
    from precadvisor.runners.signature import Signature

    export, truth = export_of(step)
    export.as_onnx(tmp_path)
    values = {"providers": ["CPUExecutionProvider"]}
    Signature.read(tmp_path).write_runner(tmp_path, "onnxruntime", ["cpu"], **values)
    check(tmp_path, truth, other, same)


@pytest.mark.parametrize(("step", "other", "same"), ON_SIZES)
def test_a_torch_program_refuses_another_branch(tmp_path, step, other, same):
    export, truth = export_of(step)
    signature = export.as_program(tmp_path / "model.pt2")
    signature.write_runner(tmp_path, "torch", ["cpu"], device="cpu")
    check(tmp_path, truth, other, same)


def test_a_value_that_is_read_into_python_stops_the_export(tmp_path):
    require_module("onnx")
    export, _ = export_of(lambda x: x / x.max().item())
    with pytest.raises(Exception, match="reads values that depend on the input"):
        export.as_onnx(tmp_path)
    with pytest.raises(Exception, match="branches on the input's values"):
        export_of(either_range)[0].as_program(tmp_path / "model.pt2")
