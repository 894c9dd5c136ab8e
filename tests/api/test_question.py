import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from precadvisor import BadInput
from precadvisor.api.question import parse_question
from tests.optional import require_module


@pytest.mark.parametrize(
    "shape",
    [
        "2048x1024",
        "2048X1024",
        "2048×1024",
        "2048,1024",
        " 2048 x 1024 ",
        "(2048, 1024)",
        "2048 1024",
        [2048, 1024],
        np.array([2048, 1024]),
    ],
)
def test_shapes_are_read_as_people_write_them(shape):
    assert parse_question("fft2d", shape=shape).workload.shape == (2048, 1024)


@pytest.mark.parametrize(
    "name", ["fp16", "FP16", "half", "float16", np.float16, np.dtype("float16"), "torch.float16"]
)
def test_precisions_have_many_names(name):
    assert parse_question("fft2d", precisions=name).precisions == ("fp16",)


def test_precisions_may_come_in_any_collection():
    for given_as in (iter, np.array, dict.fromkeys):
        assert parse_question("fft2d", precisions=given_as(["half", "fp32"])).precisions == ("fp16", "fp32")


def test_limits_may_be_repeated_listed_or_given_by_title():
    question = parse_question("FFT-2D", libraries=["PyTorch,cuFFT", "torch"], language="C++")
    assert (question.workload.name, question.libraries, question.language) == (
        "fft2d",
        ("torch", "cufft"),
        "cpp",
    )


@pytest.mark.parametrize(
    ("workload", "keywords", "message"),
    [
        ("fft4d", {}, "unknown workload 'fft4d'; choose from fft1d, fft2d"),
        ("fft2d", {"shape": "8x8x8"}, "the shape of fft2d is H×W, such as 1024x1024"),
        ("fft2d", {"shape": "0x16"}, "whole number from 1"),
        ("fft2d", {"shape": "1x16"}, "at least 2"),
        ("fft2d", {"shape": (16.5, 16)}, "not 16.5"),
        ("fft2d", {"shape": "9" * 5000 + "x2"}, "whole number"),
        ("fft2d", {"shape": (10**9, 10**9)}, "too large"),
        ("fft2d", {"shape": range(1, 10**15)}, "the shape of fft2d is H×W"),
        ("fft2d", {"real": np.ones(2)}, "True or False"),
        ("fft1d", {"sample": "a\0.npy"}, "expected the path of a file"),
        ("fft2d", {"batch": -1}, "batch must be"),
        ("fft2d", {"batch": True}, "batch must be"),
        ("fft2d", {"kernel": 3}, "fft2d has no parameter 'kernel'; it takes shape, batch, real and norm"),
        ("fft2d", {"real": "no"}, "True or False"),
        ("fft2d", {"tolerance": 0}, "tolerance must be a positive number"),
        ("fft2d", {"timeout": float("nan")}, "timeout must be a positive number"),
        ("fft2d", {"precisions": "fp12"}, "choose from fp64"),
        ("fft2d", {"libraries": "cublas"}, "cublas does not offer fft2d"),
        ("fft2d", {"libraries": "fftw"}, "unknown library 'fftw'; choose from cufft"),
        ("conv2d", {"in_channels": 6, "out_channels": 8, "groups": 4}, "must divide"),
        ("conv2d", {"in_channels": 3, "libraries": "npp"}, "npp does not offer"),
        ("gemm", {"sample": (np.ones((2, 3)), np.ones((4, 5)))}, "2×3 matrix cannot be multiplied by a 4×5"),
        ("fft2d", {"sample": np.ones((8, 8)), "shape": "16x16"}, "implies shape 8×8, not 16×16"),
        ("fft1d", {"sample": np.ones(8, complex), "real": True}, "the sample is complex"),
        ("fft1d", {"sample": np.array([1, np.inf])}, "NaN or infinity"),
        ("fft1d", {"sample": np.full(8, 1e200)}, "reaches 1e\\+200"),
        ("fft1d", {"sample": np.zeros(8)}, "all zeros"),
        ("fft1d", {"sample": np.array(["a", "b"])}, "must hold numbers"),
        ("conv2d", {"sample": np.ones((32, 32, 3))}, "channels first"),
    ],
)
def test_bad_input_gets_one_line_that_says_what_is_accepted(workload, keywords, message):
    with pytest.raises(BadInput, match=message) as raised:
        parse_question(workload, **keywords)
    assert "\n" not in str(raised.value)
    assert len(str(raised.value)) < 250


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.sampled_from(["fft1d", "fft3d", "gemm", "conv2d", "attention"]),
    st.dictionaries(
        st.sampled_from(
            ["shape", "batch", "kernel", "stride", "heads", "real", "tolerance", "precisions", "libraries"]
        ),
        st.text("0123456789x, ×-.e\n²fpk^*%")
        | st.integers()
        | st.floats()
        | st.lists(st.integers(-1, 99), max_size=4),
    ),
)
def test_any_question_is_either_sound_or_refused(workload, keywords):
    try:
        question = parse_question(workload, **keywords)
    except BadInput:
        return
    assert question.workload.operations > 0
    assert 0 < question.workload.part(0).operations <= question.workload.operations


@pytest.mark.parametrize(
    ("workload", "shapes", "implied"),
    [
        ("fft2d", [(3, 5, 16, 32)], {"shape": [16, 32], "batch": 15}),
        ("gemm", [(6, 8)], {"shape": [6, 8, 8], "batch": 1}),
        ("gemm", [(2, 6, 8), (8, 4)], {"shape": [6, 4, 8], "batch": 2}),
        (
            "conv2d",
            [(2, 6, 9, 9), (4, 3, 5, 5)],
            {"in_channels": 6, "out_channels": 4, "kernel": 5, "groups": 2},
        ),
        ("attention", [(2, 4, 10, 8)], {"shape": [10, 8], "batch": 2, "heads": 4}),
    ],
)
def test_a_sample_sets_the_parameters(workload, shapes, implied):
    sample = tuple(np.ones(shape) for shape in shapes)
    assert implied.items() <= parse_question(workload, sample=sample).workload.to_dict().items()


def test_the_same_values_are_one_sample_however_they_are_stored(tmp_path):
    values = np.arange(-128, 128, dtype=np.int8).reshape(16, 16)
    np.save(tmp_path / "columns.npy", np.asfortranarray(values))
    [in_memory], [on_disk] = (
        parse_question("fft2d", sample=s).sample for s in (values, tmp_path / "columns.npy")
    )
    assert (in_memory.digest, in_memory.max_abs) == (on_disk.digest, 128)
    assert isinstance(on_disk.values(), np.memmap)


def test_a_torch_tensor_is_a_sample():
    require_module("torch")
    import torch

    tensor = torch.full((4, 4), -3, dtype=torch.bfloat16, requires_grad=True)
    assert parse_question("gemm", sample=tensor).sample[0].max_abs == 3


def truncated(path):
    np.save(path, np.ones(1000))
    path.write_bytes(path.read_bytes()[:-9])


def zipped(path):
    with path.open("wb") as file:
        np.savez(file, x=np.ones(3), y=np.ones(3))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "cannot read .*data.npy: No such file"),
        (lambda path: path.mkdir(), "is a folder"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: np.save(path, np.ones((0, 4))), "is empty"),
        (truncated, "truncated"),
        (zipped, r"2 arrays \('x, y'\)"),
        (lambda path: path.write_bytes(b"\x93NUMPY\x01\x00\x10\x00{'descr': (((((\n"), "damaged"),
        (lambda path: path.write_text("1,2,3\n"), "not a .npy file"),
        (lambda path: path.write_bytes(pickle.dumps([1, 2])), "is a pickle"),
        (lambda path: np.save(path, np.array([{}, 1]), allow_pickle=True), "pickled objects"),
        (lambda path: np.save(path, np.array([1, np.nan])), "NaN or infinity"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, write, message):
    write(tmp_path / "data.npy")
    with pytest.raises(BadInput, match=message):
        parse_question("fft1d", sample=tmp_path / "data.npy")


def test_one_digit_is_a_gpus_number_and_more_are_a_products_name():
    assert [parse_question("gemm", device=device).device for device in (1, "1080")] == ["cuda:1", "1080"]


@pytest.mark.parametrize("kind", ["<U0", "|V0", "<f4"])
def test_a_npy_file_with_a_negative_size_is_refused(kind, tmp_path):
    with (tmp_path / "x.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": kind, "fortran_order": False, "shape": (-1,)})
        file.write(bytes(64))
    with pytest.raises(BadInput, match="negative size"):
        parse_question("fft1d", sample=tmp_path / "x.npy")
