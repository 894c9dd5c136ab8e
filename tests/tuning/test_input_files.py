import numpy as np
import pytest
import scipy.io

from precadvisor import BadInput
from precadvisor.tuning.samples import parse_call


def test_a_mat_file_gives_keywords(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"x": np.arange(3.0), "gain": 2.5, "mode": "same"})
    given = parse_call(tmp_path / "a.mat").kwargs
    assert (given["x"].tolist(), given["gain"], given["mode"]) == ([0, 1, 2], 2.5, "same")


@pytest.mark.parametrize("samples", [np.int16([-32768, 16384]), np.uint8([0, 192]), np.float32([-1, 0.5])])
def test_a_wav_file_gives_fp64_samples_within_one(tmp_path, samples):
    scipy.io.wavfile.write(tmp_path / "a.wav", 8000, samples)
    [x] = parse_call(str(tmp_path / "a.wav")).args
    assert (x.dtype, x.tolist()) == (np.float64, [-1, 0.5])


@pytest.mark.parametrize(
    "text",
    ["1.5,2\n3,4\n", 'Title\n\n"a","b"\r\n1.5, 2\r\n3, 4\r\n', "a;b;\n1,5;2;\n3;4;\n", "# x\n1.5  2\n 3 4"],
)
def test_a_csv_file_gives_one_array(tmp_path, text):
    (tmp_path / "a.csv").write_text(text, encoding="utf-8-sig")
    assert parse_call(tmp_path / "a.csv").args[0].tolist() == [[1.5, 2], [3, 4]]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", "1,2\n3,x\n", "line 2 has 'x'"),
        ("a.csv", "1,2\n3,4,5\n", "line 2 has 3 columns"),
        ("a.csv", "1,2\n#DIV/0!,4\n", "line 2 has '#DIV"),
        ("a.csv", "a,b\n", "no row of numbers"),
        ("a.wav", "RIFF", "damaged"),
        ("a.mat", "nothing", "damaged"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, said):
    (tmp_path / name).write_text(content)
    with pytest.raises(BadInput, match=f"{name}: .*{said}"):
        parse_call(tmp_path / name)
