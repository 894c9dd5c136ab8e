import subprocess
import sys

import onnx
import pytest

from precadvisor.core.errors import BadInput
from precadvisor.core.user_files import store_directory
from precadvisor.workloads.models.base import ModelUse, total_operations
from precadvisor.workloads.models.onnx_file import onnx_model


@pytest.fixture
def read(tmp_path):
    """Keywords give the shapes of FP32 weights."""

    def read(text, shape=None, *, opset=17, decoding=False, **weights):
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> {text}')
        for name, dims in weights.items():
            model.graph.initializer.add(name=name, dims=dims, data_type=onnx.TensorProto.FLOAT)
        onnx.save(model, tmp_path / "model.onnx")
        return onnx_model(tmp_path / "model.onnx", ModelUse(shape, (), len(shape or ()) == 2, decoding))

    return read


def operations(model):
    return [(layer.kind, layer.operations) for layer in model.layers if layer.operations]


RESIZE = """g (float[N,3,H,W] x) => (y) <float[4] scales = {1,1,3,3}> {
    large = Resize(x, , scales)  y = Conv(large, w)
}"""


@pytest.mark.parametrize(("height", "width"), [(8, 8), (10, 6)])
def test_a_resize_by_three_on_dynamic_axes(read, height, width):
    positions = (3 * height - 2) * (3 * width - 2)
    model = read(RESIZE, (height, width), w=(4, 3, 3, 3))
    assert operations(model) == [("convolution", 2 * 4 * 27 * positions)]
    assert [layer.outputs for layer in model.layers] == [27 * height * width, 4 * positions]


@pytest.mark.parametrize("batch", ["N", "1", "4"])
def test_work_is_that_of_one_item(read, batch):
    text = f"""g (float[{batch},3,8,8] x) => (y) <int64[2] rows = {{-1,32}}> {{
        a = ConvTranspose<strides=[2,2]>(x, up)  b = Conv<group=2>(a, each)  c = Reshape(b, rows)
        y = Gemm<transB=1>(c, w)
    }}"""
    model = read(text, up=(3, 2, 2, 2), each=(2, 1, 1, 1), w=(5, 32))
    assert operations(model) == [
        ("convolution", 2 * 24 * 64),
        ("depthwise", 2 * 2 * 256),
        ("product", 2 * 16 * 160),
    ]


@pytest.mark.parametrize(("opset", "unsqueeze"), [(11, "Unsqueeze<axes=[0]>(n)"), (17, "Unsqueeze(n, zero)")])
def test_attention_whose_heads_are_cut_by_arithmetic_on_shapes(read, opset, unsqueeze):
    text = f"""g (float[N,T,24] x) => (y)
    <int64 two = {{2}}, int64 heads = {{4}}, int64[1] zero = {{0}}, int64[3] lead = {{0,0,4}}> {{
        p = MatMul(x, w)  s = Shape(p)  width = Gather(s, two)  n = Div(width, heads)  each = {unsqueeze}
        cut = Concat<axis=0>(lead, each)  r = Reshape(p, cut)
        q = Transpose<perm=[0,2,1,3]>(r)  k = Transpose<perm=[0,2,3,1]>(r)
        scores = MatMul(q, k)  shares = Softmax(scores)  y = MatMul(shares, q)
    }}"""
    model = read(text, (10,), opset=opset, w=(24, 48))
    assert operations(model) == [("product", 2 * 10 * 24 * 48), *[("attention", 2 * 10 * 10 * 48)] * 2]
    assert model.layers[-2].outputs == 4 * 10 * 10


def test_decoding_attends_to_the_whole_context(read):
    text = """g (float[N,T,8] x, float[N,P,8] past_key) => (y) {
        keys = Concat<axis=1>(past_key, x)  k = Transpose<perm=[0,2,1]>(keys)  y = MatMul(x, k)
    }"""
    model = read(text, (100,), decoding=True)
    assert (operations(model), model.cache_values) == ([("attention", 2 * 101 * 8)], 8)


@pytest.mark.parametrize(
    ("node", "expected", "width"),
    [
        ("FastGelu(x)", 0, 8),
        ("MatMulNBits<K=8, N=24>(x, packed)", 2 * 10 * 8 * 24, 24),
        ("DynamicQuantizeMatMul(x, w, packed)", 2 * 10 * 8 * 24, 24),
        ("Attention<num_heads=2>(x, w)", 2 * 10 * 8 * 24 + 4 * 10 * 10 * 8, 8),
        ("MultiHeadAttention<num_heads=2>(x, x, x)", 4 * 10 * 10 * 8, 8),
    ],
)
def test_sizes_go_on_past_the_operators_of_onnx_runtime(read, node, expected, width):
    text = f"g (float[N,T,8] x) => (y) {{ a = com.microsoft.{node}  y = MatMul(a, last) }}"
    model = read(text, (10,), w=(8, 24), packed=(24, 1, 4), last=(width, 3))
    assert total_operations(model.layers) == expected + 2 * 10 * width * 3


def test_one_branch_and_every_call_of_a_function_count(read):
    text = """g (float[1,4] x) => (y) <bool no = {0}> {
        y = If(no) <then_branch = a () => (p) { p = local.F(x, w) },
                    else_branch = b () => (q) { h = local.F(x, w)  q = local.F(h, w) }>
    }
    <domain: "local", opset_import: ["": 17]> F (u, v) => (z) { z = MatMul(u, v) }"""
    assert operations(read(text, w=(4, 4))) == [("product", 32)] * 2


def test_dimensions_that_double_at_each_node_are_refused(read):
    nodes = " ".join(f"x{i + 1} = Gather(x{i}, x{i})" for i in range(40))
    with pytest.raises(BadInput, match="more dimensions than the limit"):
        read(f"g (int64[1,1] x0) => (x40) {{ {nodes} }}")


def test_a_shape_of_billions_of_axes_is_not_followed(read):
    model = read("g (float[1,4] x, int64[2147483648] s) => (y) { y = Expand(x, s) }")
    assert [layer.outputs for layer in model.layers] == [4]


def test_a_second_reading_loads_neither_onnx_nor_numpy(read, tmp_path):
    first = read(RESIZE, (8, 8), w=(4, 3, 3, 3))
    code = (
        "import sys, pathlib; from precadvisor.workloads.models import ModelUse, read_model;"
        "print(read_model(sys.argv[1], ModelUse((8, 8), (), True, False)), "
        "{'onnx', 'numpy'} & sys.modules.keys())"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "model.onnx"], capture_output=True, text=True
    )
    assert done.stdout == f"{first} set()\n", done.stderr


def test_what_was_kept_is_not_used_once_it_is_damaged_or_outdated(read, tmp_path):
    first = read(RESIZE, (8, 8), w=(4, 3, 3, 3))
    (memo,) = (store_directory() / "onnx-layers").iterdir()
    for damaged in (memo.read_text().replace("convolution", "depthwise"), "[1]", "null", "\0"):
        memo.write_text(damaged)
        assert onnx_model(tmp_path / "model.onnx", ModelUse((8, 8), (), True, False)) == first
    assert read(RESIZE, (8, 8), w=(400, 3, 3, 3)).parameters == 400 * 27 + 4
