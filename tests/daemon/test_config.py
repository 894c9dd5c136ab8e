import pytest

import precadvisor
from precadvisor.api.config import load_config
from tests.daemon.running import SMALL, run_cli
from tests.fakes.gpu import evaluate

# As the first release documented it. Every later one must read it alike.
FIRST_RELEASE = """
tolerance = 1e-3
banned_precisions = ["float16", "TF32"]
banned_libraries = ["cuDNN", "cupy"]

[[workloads]]
workload = "fft2d"
shape = "2048x2048"
batch = 16
"""


@pytest.fixture
def configure(tmp_path, monkeypatch):
    def write(contents):
        path = tmp_path / "config.toml"
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        monkeypatch.setenv("PRECADVISOR_CONFIG", str(path))

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_first_releases_file_is_read_as_windows_saves_it(configure, encoding):
    configure(FIRST_RELEASE.replace("\n", "\r\n").encode(encoding))
    config = load_config()
    assert (config.tolerance, config.banned) == (1e-3, ("fp16", "tf32", "cudnn", "cupy"))
    assert config.workloads == [{"workload": "fft2d", "shape": "2048x2048", "batch": 16}]


def test_the_tolerance_is_a_default_and_bans_hold(configure):
    configure(FIRST_RELEASE)
    advice = precadvisor.recommend("gemm", device="A100")
    assert advice.tolerance == 1e-3
    assert not {"fp16", "tf32", "cupy"} & {
        name for c in advice.candidates for name in (c.precision, c.library)
    }
    assert "banned" in [finding.rule for finding in advice.findings]
    assert precadvisor.recommend("gemm", device="A100", tolerance=0.01).precision == "bf16"
    with pytest.raises(precadvisor.BadInput, match="fp16 is banned"):
        precadvisor.recommend("gemm", device="A100", precisions="half")


def test_the_users_own_file_is_found(tmp_path, monkeypatch):
    (tmp_path / "precadvisor").mkdir()
    (tmp_path / "precadvisor" / "config.toml").write_text("tolerance = 0.5")
    monkeypatch.delenv("PRECADVISOR_CONFIG")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert load_config().tolerance == 0.5


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        ("tolerance = ", "not valid TOML"),
        (b"tolerance = 1 # \xb5\0\0\0 a hole", "text is damaged"),
        ("tolerence = 0.1", "unknown key 'tolerence'"),
        ("tolerance = -1", "tolerance: input should be greater than 0"),
        ("tolerance = nan", "tolerance"),
        ("tolerance = true", "tolerance"),
        ('banned_precisions = "fp16"', "valid list"),
        ('banned_precisions = ["fp7"]', "unknown precision 'fp7'"),
        ('banned_libraries = ["fftw"]', "unknown library 'fftw'"),
        ('[[workloads]]\nworkload = "gemm"\nbanned_libraries = ["cupy"]', "must come before"),
        ('token_hosts = ["*"]', "token_hosts: a host is like"),
        ('token_hosts = ["10.0.0.*"]', "token_hosts: a host is like"),
        ('[[workloads]]\nworkload = "gemm"\nca_file = "ca.pem"', "must come before"),
        ("[[workloads]]\nbatch = 2024-01-01", "workloads"),
    ],
)
def test_a_fault_is_named_with_the_file(configure, contents, words):
    configure(contents)
    with pytest.raises(precadvisor.BadInput, match=rf"config\.toml: .*{words}"):
        precadvisor.recommend("gemm", device="A100")


def test_the_command_line_names_a_missing_file(tmp_path):
    finished = run_cli("recommend", "--workload", "gemm", PRECADVISOR_CONFIG=str(tmp_path / "absent.toml"))
    assert finished.returncode == 2
    assert "absent.toml: No such file" in finished.stderr


def test_pydantic_loads_only_for_a_file_not_seen_before(configure):
    code = f"""
import precadvisor, sys
advice = precadvisor.recommend("elementwise", shape={SMALL["shape"]}, libraries="numpy", precisions="fp32")
advice.tolerance, sorted({{"pydantic", "numpy", "fastapi", "typer"}} & set(sys.modules))
"""
    assert evaluate(code) == (0.01, [])
    for tolerance in (0.03, 0.04):
        configure(f"tolerance = {tolerance}")
        assert evaluate(code) == (tolerance, ["pydantic"])
        assert evaluate(code) == (tolerance, [])
