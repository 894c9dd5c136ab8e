"""`run` on CuPy and torch scripts on a real GPU, and `tune` there under the guard against outside effects."""

import shutil

import pytest

import precadvisor
from tests.scripts.running import advised, apply_patch, line_of, python, write

pytestmark = pytest.mark.gpu

CUPY_SCRIPT = """
    import cupy as cp

    def sharpen(images, response):
        spectrum = cp.fft.fft2(images)
        return cp.abs(cp.fft.ifft2(spectrum * response)) ** 2

    cp.random.seed(0)
    images, response = cp.random.rand(8, 2048, 2048), cp.random.rand(2048, 2048)
    narrow = cp.ones((2048, 2048), cp.float32)
    planted = narrow * response
    for round in range(600):
        power = sharpen(images, response)
        print(float(power[0, :64].mean()))
"""
TRAINING_SCRIPT = """
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = [nn.Linear(4096, 4096), nn.GELU(), nn.Linear(4096, 4096), nn.GELU(), nn.Linear(4096, 10)]
    model = nn.Sequential(*layers).to("cuda")
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    data = torch.randn(65536, 4096, device="cuda")
    labels = data[:, :10].argmax(1)
    edges = nn.functional.conv2d(data[:64].view(1, 64, 64, 64), data[:9].view(64, 64, 3, 3))
    for epoch in range(8):
        for x, y in zip(data.split(4096), labels.split(4096)):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
        print(loss.item())
"""
INFERENCE_SCRIPT = """
    import torch
    from torch import nn

    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    model = nn.Sequential(nn.Linear(4096, 4096), nn.GELU(), nn.Linear(4096, 4096)).to("cuda").eval()
    x = torch.rand(16384, 4096, device="cuda")
    gram = x[:512] @ x[:512].T
    logarithm = (gram - gram.mean()).log()
    with torch.no_grad():
        for _ in range(500):
            y = model(x)
            print(y.norm().item())
"""
GRAPH_SCRIPT = """
    import torch

    def step(x):
        return (x @ x).tanh()

    x, graph = torch.full((2048, 2048), 1e-4, device="cuda"), torch.cuda.CUDAGraph()
    for _ in range(3):
        step(x)
    with torch.cuda.graph(graph):
        for _ in range(20):
            y = step(x)
    graph.replay()
    print(y.sum().item())
"""


def advised_and_patched(folder):
    """The JSON, and the numbers that the script prints before and after its patch."""
    out, report, answer = advised(folder, "script.py")
    patch = (folder / "fix.diff").read_bytes()
    print(report, patch.decode())
    (copy := folder / "patched").mkdir()
    shutil.copy(folder / "script.py", copy)
    apply_patch(copy, patch)
    status, patched, err = python(copy, "script.py")
    assert status == 0, err
    return answer, *(list(map(float, text.split())) for text in (out, patched))


def findings(answer):
    return [(each["rule"], each["line"]) for each in answer["findings"]]


def test_a_cupy_script_is_advised(tmp_path):
    pytest.importorskip("cupy")
    script = write(tmp_path, CUPY_SCRIPT)
    answer, before, after = advised_and_patched(tmp_path)
    site = answer["sites"][0]
    assert (site["name"], site["precision"]) == ("sharpen", "fp64")  # Not the line that waits for it.
    assert site["change"].startswith("fp32")
    assert after == pytest.approx(before, rel=1e-4)
    assert findings(answer) == [("promotion", line_of(script, "planted"))]


def test_a_training_script_is_advised_and_its_tf32_is_found(tmp_path):
    pytest.importorskip("torch")
    script = write(tmp_path, TRAINING_SCRIPT)
    answer, before, after = advised_and_patched(tmp_path)
    assert findings(answer) == [("tf32-in-use", line_of(script, "conv2d"))]
    site = answer["sites"][0]
    assert (site["line"], site["change"]) == (line_of(script, "backward"), "bf16 autocast")
    assert after == pytest.approx(before, rel=0.1)


def test_a_model_is_compared_with_the_tf32_that_the_script_runs_in(tmp_path):
    pytest.importorskip("torch")
    script = write(tmp_path, INFERENCE_SCRIPT)
    answer, before, after = advised_and_patched(tmp_path)
    planted = {("tf32-in-use", line_of(script, "gram = ")), ("not-finite", line_of(script, ".log()"))}
    assert planted <= set(findings(answer))
    site = answer["sites"][0]
    assert (site["line"], site["precision"]) == (line_of(script, "model(x)"), "tf32")
    assert site["advice"]["baseline"]["precision"] == "tf32"
    assert after == pytest.approx(before, rel=0.01)


def test_a_script_can_still_capture_a_cuda_graph(tmp_path):
    pytest.importorskip("torch")
    write(tmp_path, GRAPH_SCRIPT)
    out, report, answer = advised(tmp_path, "--timeout=5", "script.py")
    assert answer["exit_status"] == 0, report
    assert float(out) == pytest.approx(2048**3 * 1e-8, rel=1e-3)


def test_cupy_can_fill_its_kernel_cache_while_a_function_is_tuned(tmp_path, monkeypatch):
    cp = pytest.importorskip("cupy")
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))

    def wave(x):
        return cp.fft.rfft(cp.sinh(x) * cp.cumsum(x, 1)).real @ x[:, :513].T

    samples = [cp.random.rand(2048, 1024) for _ in range(2)]
    advice = precadvisor.tune(wave, samples, tolerance=1e-2, precisions="fp32")
    assert ("fp32", "ok") in [(each.precision, each.status) for each in advice.candidates], advice
    assert list(tmp_path.iterdir())


def test_torch_can_fill_its_kernel_cache_while_a_function_is_tuned(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("PYTORCH_KERNEL_CACHE_PATH", str(tmp_path))

    def wave(x):
        return torch.special.i0e(x) @ x.T  # torch compiles this kernel when it is first used.

    samples = [torch.rand(2048, 1024, dtype=torch.float64, device="cuda") for _ in range(2)]
    advice = precadvisor.tune(wave, samples, tolerance=1e-2, precisions="fp32")
    assert ("fp32", "ok") in [(each.precision, each.status) for each in advice.candidates], advice
    assert list(tmp_path.iterdir())
