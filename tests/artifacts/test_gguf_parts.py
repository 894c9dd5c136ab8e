"""GGUF files that are split, and those with llama.cpp's newer types."""

import os
import shutil
import struct

import pytest

import precadvisor
from precadvisor.api.question import parse_question
from tests.language_models import save_gguf


def model_of(path):
    return parse_question("llm-decode", model=path).workload.model


@pytest.fixture
def parts(tmp_path):
    save_gguf(tmp_path / "split.gguf", split_max_tensors=12)
    return sorted(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["model.gguf", "x-00001-of-00001.gguf", "x-00001-of-00003.gguf"])
@pytest.mark.parametrize("number", [1, 2])
def test_a_renamed_part_is_not_taken_for_the_model(parts, number, name):
    renamed = parts[number - 1].rename(parts[0].with_name(name))
    with pytest.raises(precadvisor.BadInput, match=f"only part {number} of 2.*-0000{number}-of-00002.gguf"):
        model_of(renamed)


def test_parts_must_be_what_their_names_say_and_of_one_model(parts, tmp_path):
    shutil.copy(*parts)
    with pytest.raises(precadvisor.BadInput, match="is not part 2 of 2"):
        model_of(parts[0])
    save_gguf(tmp_path / "other.gguf", split_max_tensors=15)
    (tmp_path / "other-00002-of-00002.gguf").replace(parts[1])
    with pytest.raises(precadvisor.BadInput, match="not all of one model"):
        model_of(parts[0])


def test_a_whole_file_with_a_parts_name_is_whole(tmp_path):
    whole, merged = (save_gguf(tmp_path / name) for name in ("whole.gguf", "m-00001-of-00002.gguf"))
    assert model_of(merged).parameters == model_of(whole).parameters


def test_other_weights_of_the_same_size_and_date_are_another_model(tmp_path):
    path = save_gguf(tmp_path / "tiny.gguf")
    before, stamp = model_of(path).digest, path.stat().st_mtime_ns
    while path.stat().st_mtime_ns == stamp:  # Files are stamped by a coarse clock.
        path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    os.utime(path, ns=(stamp, stamp))
    assert model_of(path).digest != before


def save_typed(path, kind, tensor_bytes):
    """Write a model of two 256×256 matrices. The gguf package that we test with lacks these types."""

    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    head = b"GGUF" + struct.pack("<IQQ", 3, 2, 2)
    head += text("general.architecture") + struct.pack("<I", 8) + text("llama")
    head += text("llama.embedding_length") + struct.pack("<II", 4, 256)
    for place, name in enumerate(("token_embd.weight", "blk.0.ffn_up.weight")):
        head += text(name) + struct.pack("<IQQIQ", 2, 256, 256, kind, place * tensor_bytes)
    path.write_bytes(head + bytes(-len(head) % 32 + 2 * tensor_bytes))
    return path


@pytest.mark.parametrize(
    ("kind", "name", "precision", "bits"), [(42, "Q2_0", "int4", 2.25), (43, "F8_E4M3", "fp8", 8)]
)
def test_the_newer_types_are_read_and_run_as_they_come(kind, name, precision, bits, tmp_path):
    path = save_typed(tmp_path / "new.gguf", kind, int(8192 * bits))
    found = precadvisor.inspect(path)
    assert (found.dominant_precision, f"or {bits} bits each" in found.headline) == (precision, True)
    for device in ("RTX 4090", "RTX 2080 Ti", "Zen 4"):
        advice = precadvisor.recommend("llm-decode", model=path, device=device)
        assert (advice.library, advice.precision, advice.variant) == ("llama.cpp", precision, name)


def test_a_forks_q2_0_is_not_called_cut_short(tmp_path):
    with pytest.raises(precadvisor.BadInput, match="a fork's block size"):
        precadvisor.inspect(save_typed(tmp_path / "fork.gguf", 42, 512 * 34))
