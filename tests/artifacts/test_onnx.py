from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from precadvisor.artifacts import inspect, onnx_graph, onnx_inference
from precadvisor.core.errors import BadInput
from tests.artifacts.support import assert_sound_or_refused, damaged, need_module, rules, seeded

onnx = need_module("onnx")
helper = onnx.helper

BRANCHES = """g (float[2,2] x, bool c) => (float[2,2] y) <float16[2,2] w = {0,0,0,0}> {
    h = Cast<to=10>(x)
    r = If(c) <then_branch = a () => (p) { p = MatMul(h, w) }, else_branch = b () => (q) { q = Gemm(h, w) }>
    s = Relu(r)
    y = Cast<to=1>(s)
}"""
QUANTISER = "<int8[2,2] w = {1,2,3,4}, float s = {0.5}, int8 z = {0}>"


@pytest.fixture
def model(tmp_path):
    def write(text):
        header = '<ir_version: 9, opset_import: ["": 19, "local": 1]>'
        onnx.save(onnx.parser.parse_model(header + text), tmp_path / "model")
        return tmp_path / "model"

    return write


def test_real_networks_are_read_whole():
    paths = list(Path(onnx.__file__).parent.glob("backend/test/data/light/*.onnx"))
    if not paths:
        pytest.skip("this release of onnx ships no sample networks")
    for path in paths:
        inspection = inspect(path)
        assert [layer.type for layer in inspection.layers] == [n.op_type for n in onnx.load(path).graph.node]
        assert inspection.share == {"fp32": 1}


@pytest.mark.parametrize("size", [2, 200])
def test_external_weights_are_not_read(tmp_path, monkeypatch, size):
    weights = onnx.numpy_helper.from_array(np.zeros((size, size), np.float16), "w")
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT16, ["batch", size])
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "g", [x], [], [weights])
    onnx.save(
        helper.make_model(graph), tmp_path / "m", save_as_external_data=True, location="w", size_threshold=0
    )
    (tmp_path / "w").unlink()
    monkeypatch.setattr(onnx.numpy_helper, "to_array", pytest.fail)
    assert inspect(tmp_path / "m").share == {"fp16": 1}


def test_types_go_on_past_operators_outside_the_standard(model):
    text = """g (float16[2,2] x) => (y) {
        a = com.microsoft.FastGelu(x)  b = MatMul(a, a)  c = Cast<to=11>(b)  d = own.Op(c)  y = Relu(d)
    }"""
    assert [layer.precision for layer in inspect(model(text)).layers] == [
        "fp16",
        "fp16",
        None,
        "fp64",
        "fp64",
    ]


def test_a_caller_may_choose_the_type_of_a_cast(model):
    text = """g (float[2,2] x) => (y) { h = local.F<kind=10>(x)  y = MatMul(h, h) }
    <domain: "local", opset_import: ["": 19]> F <kind> (p) => (q) { q = Cast<to: int = @kind>(p) }"""
    assert inspect(model(text)).share == {"fp16": 1}


def test_types_pass_through_casts_and_branches(model):
    inspection = inspect(model(BRANCHES))
    assert (inspection.kind, inspection.share, inspection.inferred) == ("onnx", {"fp16": 1}, False)
    computing = [(layer.type, layer.precision) for layer in inspection.layers if layer.precision]
    assert computing == [("MatMul", "fp16"), ("Gemm", "fp16"), ("Relu", "fp16")]
    assert "1 from fp32 to fp16" in rules(inspection)["casts"].message


def test_a_loop_passes_its_values_in_and_out(model):
    text = """g (bfloat16[2] x, int64 n, bool c) => (y) {
        r = Loop(n, c, x) <body = b (i, go, v) => (go, w) { w = Mul(v, v) }>
        y = Add(r, r)
    }"""
    assert [layer.precision for layer in inspect(model(text)).layers] == ["bf16", "bf16"]


def test_a_function_takes_the_types_of_each_call(model):
    text = """g (float16[2,2] x, double[2,2] d) => (y) { a = local.F(x)  b = local.F(a)  y = local.F(d) }
    <domain: "local", opset_import: ["": 19]> F (p) => (q) { q = MatMul(p, p) }"""
    assert inspect(model(text)).share == pytest.approx({"fp16": 2 / 3, "fp64": 1 / 3})


def test_half_weights_cast_to_float_are_only_storage(model):
    text = "g (float[2,2] x) => (y) <float16[2,2] w = {0,0,0,0}> { f = Cast<to=1>(w)  y = MatMul(x, f) }"
    inspection = inspect(model(text))
    assert inspection.dominant_precision == "fp32"
    assert "fp16-storage-only" in rules(inspection)


def test_quantise_and_dequantise_pairs_are_inferred_int8(model):
    text = f"""g (float[2,2] x) => (y) {QUANTISER} {{
        q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)  d = DequantizeLinear(w, s, z)
        t = Transpose(d)  m = MatMul(a, t)  y = Softmax(m)
    }}"""
    inspection = inspect(model(text))
    assert (inspection.share, inspection.inferred) == ({"int8": 1}, True)
    assert inspection.layers[-1].precision == "fp32"
    assert "fuses" in rules(inspection)["quantised-regions"].message


def test_quantised_weights_alone_leave_the_arithmetic_in_float(model):
    inspection = inspect(
        model(f"g (float[2,2] x) => (y) {QUANTISER} {{ d = DequantizeLinear(w, s, z)  y = MatMul(x, d) }}")
    )
    assert inspection.share == {"fp32": 1}
    assert "weight-only-quantisation" in rules(inspection)


def test_cheap_nodes_do_not_outvote_integer_products(model):
    text = f"""g (float[2,2] x) => (y) {QUANTISER} {{
        q, k, p = DynamicQuantizeLinear(x)  i = MatMulInteger(q, w, p, z)  f = Cast<to=1>(i)
        a = Mul(k, s)  b = Mul(f, a)  y = Relu(b)
    }}"""
    inspection = inspect(model(text))
    assert (inspection.share, inspection.inferred) == ({"int8": 1}, False)
    assert "3 nodes in fp32" in rules(inspection)["mixed-precision"].message


def test_arithmetic_on_shapes_has_no_precision(model):
    assert inspect(model("g (float[2] x) => (y) { s = Shape(x)  y = Mul(s, s) }")).dominant_precision is None


def test_functions_that_double_at_each_level_are_refused(model):
    header = '<domain: "local", opset_import: ["local": 1]>'
    levels = [
        f"{header} F{i} (p) => (q) {{ a = local.F{i + 1}(p)  q = local.F{i + 1}(a) }}" for i in range(50)
    ]
    with pytest.raises(BadInput, match="functions expanded"):
        inspect(model("g (float[2] x) => (y) { y = local.F0(x) }" + "\n".join(levels)))


def test_a_function_that_calls_itself_is_refused(model):
    text = """g (float[2] x) => (y) { y = local.F(x) }
    <domain: "local", opset_import: ["local": 1]> F (p) => (q) { q = local.F(p) }"""
    with pytest.raises(BadInput, match="nest deeper"):
        inspect(model(text))


@pytest.mark.parametrize(
    ("module", "limit"),
    [
        *((onnx_graph, limit) for limit in ("LARGEST_BYTES", "MAX_DEPTH", "MOST_STEPS")),
        *((onnx_inference, limit) for limit in ("MOST_DIMENSIONS", "MOST_ELEMENTS")),
    ],
)
def test_limits(model, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 0)
    with pytest.raises(BadInput, match="the limit of"):
        inspect(model(BRANCHES))


def test_a_download_that_was_cut_short(model):
    path = model(BRANCHES)
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(BadInput, match="ONNX model: it is cut short"):
        inspect(path)


@seeded
@given(st.data())
def test_damaged_models(model, data):
    path = model(BRANCHES)
    path.write_bytes(data.draw(damaged(path.read_bytes())))
    assert_sound_or_refused(path)


NORM = """g ({0}[2,8] x) => (y) <{0} two = {{{1}}}> {{
    [square] p = {2}  m = ReduceMean(p)  r = Sqrt(m)  y = Div(x, r) }}"""


@pytest.mark.parametrize(
    ("text", "rule", "name"),
    [
        (NORM.format("float", 2, "Pow(x, two)"), "fp16-norm", "square"),
        (NORM.format("float16", 0x4000, "Pow(x, two)"), "fp16-norm", "square"),
        (NORM.format("float16", 0, "Mul(x, x)"), "fp16-norm", "square"),
        (NORM.format("float", 3, "Pow(x, two)"), None, None),
        (NORM.format("float", 1e9, "Mul(x, two)"), "fp16-constants", "two"),
        (NORM.format("float", 1e-12, "Add(x, two)"), "fp16-constants", "two"),
        ("g (uint8[1,1,3,3] x, uint8[1,1,1,1] w) => (y) { [c] y = ConvInteger(x, w) }", "conv-integer", "c"),
    ],
)
def test_what_a_file_shows_by_itself_is_warned_of(model, text, rule, name):
    warnings = [f for f in inspect(model(text)).findings if f.severity == "warning"]
    assert [(f.rule, f"'{name}'" in f.message) for f in warnings] == [(rule, True)] * bool(rule)
