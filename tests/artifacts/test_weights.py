"""The headers of GGUF and safetensors files."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import precadvisor
from precadvisor import BadInput
from precadvisor.api.question import parse_question
from precadvisor.catalog.facts.checkpoints import gguf_facts
from precadvisor.cli.inspect import render_inspection
from tests.language_models import TINY, save_config, save_gguf, save_safetensors
from tests.optional import require_module


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_gguf(tmp_path_factory.mktemp("gguf") / "tiny.gguf")


def test_our_table_of_types_is_that_of_the_gguf_package():
    require_module("gguf")
    import gguf

    for number, (name, *block) in gguf_facts()["types"].items():
        if int(number) > max(gguf.GGMLQuantizationType):  # The package's releases lag behind llama.cpp.
            continue
        kind = gguf.GGMLQuantizationType(int(number))
        assert (kind.name, gguf.GGML_QUANT_SIZES[kind]) == (name, tuple(block))
    for number, name in gguf_facts()["mixtures"].items():
        assert gguf.LlamaFileType(int(number)).name == f"MOSTLY_{name}"


def test_a_gguf_file_gives_the_share_of_each_type(tiny):
    found = precadvisor.inspect(tiny)
    matrices, norms = 2 * (2 * 256 * 256 + 2 * 128 * 256 + 3 * 512 * 256) + 260 * 256, 5 * 256
    assert (found.kind, found.share_of, len(found.layers)) == ("gguf", "weights", 20)
    assert found.share == pytest.approx(
        {"fp16": matrices / (matrices + norms), "fp32": norms / (matrices + norms)}
    )
    assert len(render_inspection(found).splitlines()) < 24


@pytest.mark.parametrize(
    ("precision", "tensors"),
    [
        ("fp8", {"a.weight": ("F8_E4M3", [96, 128], 1), "a.weight_scale_inv": ("F32", [1, 1], 4)}),
        (
            "int4",
            {
                "a.qweight": ("I32", [128, 12], 4),
                "a.qzeros": ("I32", [1, 12], 4),
                "a.scales": ("F16", [1, 96], 2),
            },
        ),
        (
            "int8",
            {
                "a.qweight": ("I32", [32, 96], 4),
                "a.qzeros": ("I32", [1, 24], 4),
                "a.scales": ("F16", [1, 96], 2),
            },
        ),
        ("int4", {"a.weight": ("U8", [6144, 1], 1), "a.weight.absmax": ("F32", [192], 4)}),
        ("fp4", {"a.up_blocks": ("U8", [96, 4, 16], 1), "a.up_scales": ("U8", [96, 4], 1)}),
        ("fp4", {"a.weight": ("U8", [96, 64], 1), "a.weight_scale": ("F8_E4M3", [96, 8], 1)}),
    ],
)
def test_packed_weights_count_as_what_they_hold(precision, tensors, tmp_path):
    path = save_safetensors(tmp_path / "x.safetensors", tensors | {"head.weight": ("BF16", [32, 128], 2)})
    assert precadvisor.inspect(path).share == {precision: 0.75, "bf16": 0.25}


def test_a_cut_or_foreign_file_gets_one_clear_line(tiny, tmp_path):
    whole = save_safetensors(tmp_path / "whole", {"a": ("F16", [64, 64], 2)}).read_bytes()
    cases = [
        ("cut.gguf", tiny.read_bytes()[:-5000], "cut short: it has"),
        ("head.gguf", tiny.read_bytes()[:900], "header is damaged or cut short"),
        ("old.gguf", b"GGUF\1\0\0\0" + bytes(64), "GGUF version 1"),
        ("page.gguf", b"<html>Not found</html>", "not a GGUF file"),
        ("model.safetensors", whole[:-100], "cut short: it has"),
    ]
    save_config(tmp_path, TINY)
    for name, data, cause in cases:
        (tmp_path / name).write_bytes(data)
        with pytest.raises(BadInput, match=rf"^[^\n]*{name}: [^\n]*{cause}[^\n]*$"):
            parse_question("llm-decode", model=tmp_path / name)


@settings(derandomize=True, max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.data(), st.booleans())
def test_a_damaged_header_is_read_or_refused(tiny, tmp_path, data, in_gguf):
    source = tiny if in_gguf else save_safetensors(tmp_path / "x", {"a.qweight": ("I32", [8, 8], 4)})
    damaged = bytearray(source.read_bytes())
    places = st.integers(4, 700) | st.integers(6300, 7600) if in_gguf else st.integers(0, 120)
    for place in data.draw(st.lists(places, min_size=1, max_size=3)):
        damaged[place] = data.draw(st.sampled_from([0, 1, 9, 48, 127, 255]))
    (path := tmp_path / f"damaged{source.suffix}").write_bytes(damaged)
    try:
        assert sum(precadvisor.inspect(path).share.values()) == pytest.approx(1)
        assert not in_gguf or precadvisor.recommend("llm-decode", model=path, device="L4").headline
    except BadInput as error:
        assert "damaged" in str(error)  # noqa: PT017  The file's name.
