"""An FFT's function on tensors that need gradients, on integers, and on ml_dtypes' complex32."""

import random

import numpy as np
import pytest

from precadvisor.binding.function import Function
from precadvisor.binding.operands import read_operands
from precadvisor.binding.selection import Choice, Choices, Selection
from precadvisor.catalog.targets import resolve_name
from precadvisor.core.setting import Setting
from precadvisor.libraries.cuda.fft import LONGEST_AXIS
from precadvisor.workloads import WORKLOADS
from precadvisor.workloads.fft import NORMS, Fft1d, Fft2d
from tests.libraries.cases import function_of, local_device, require_library
from tests.libraries.test_own_fft import random_shape
from tests.optional import require_module
from tests.references import relative_error


def random_fft(seed):
    rng = random.Random(seed)
    shape, norm = random_shape(rng, 40000), rng.choice(list(NORMS))
    return WORKLOADS[f"fft{len(shape)}d"](shape, rng.randint(1, 4), real=seed % 2 == 1, norm=norm)


FFTS = [
    Fft1d((70,), 3),
    Fft2d((6, 10), 2, norm="ortho"),
    Fft2d((12, 22), 2, real=True),
    Fft1d((45,), 2, real=True, norm="forward"),
    *map(random_fft, range(4)),
]
ON_GPU = pytest.param("gpu", "cuda", "fp32", marks=pytest.mark.gpu)
SETTINGS = [("cpu", "scipy", "fp32"), ON_GPU, pytest.param("gpu", "cuda", "fp16", marks=pytest.mark.gpu)]


def slow_function(fft, kind, setting):
    """A function whose call is said to be long enough for a gradient of ours to pay."""
    require_library(setting.library, kind)
    require_library("torch", kind)
    choices = {"fp32": Choices(0.01, [Choice(setting, 1)]), "bf16": Choices(0.01, [Choice(setting, 1)])}
    return Function(fft, local_device(kind), setting, choices)


def torch_transform(fft, inverse):
    import torch

    transform = getattr(torch.fft, ("i" if inverse else "") + ("rfftn" if fft.real else "fftn"))
    return lambda x: transform(x, s=fft.shape, dim=fft.axes, norm=fft.norm)


def gradients(transform, x):
    """The gradient of a loss, and the gradient of a function of that one."""
    import torch

    x = x.detach().requires_grad_()
    y = transform(x)
    values = (torch.view_as_real(y) if y.is_complex() else y).flatten()
    weights = torch.linspace(-1, 2, len(values), device=x.device).sin()
    [first] = torch.autograd.grad((weights * values.float() ** 2).sum(), x, create_graph=True)
    [second] = torch.autograd.grad((first.abs() ** 2).sum(), x)
    return y.grad_fn.name(), *(each.detach().cpu().cdouble().numpy() for each in (first, second))


@pytest.mark.parametrize(("kind", "library", "precision"), SETTINGS)
@pytest.mark.parametrize("fft", FFTS, ids=lambda fft: fft.describe())
def test_gradients_are_those_of_torchs_own_fft(fft, kind, library, precision):
    function = slow_function(fft, kind, Setting(library, precision))
    import torch

    torch.manual_seed(0)
    place = "cuda" if kind == "gpu" else "cpu"
    signal = torch.randn(fft.batch, *fft.shape, dtype=torch.cfloat, device=place)
    spectrum = torch.randn(fft.batch, *fft.spectrum_shape, dtype=torch.cfloat, device=place)
    forward, inverse = torch_transform(fft, False), torch_transform(fft, True)
    cases = [(function, forward, signal.real), (function.inverse, inverse, spectrum)]
    cases.append(
        (function.inverse, lambda x: inverse(torch.view_as_complex(x)), torch.view_as_real(spectrum))
    )
    if not fft.real:
        cases.append((function, forward, signal))
    for ours, theirs, x in cases:
        (_, *found), (_, *wanted) = gradients(ours, x), gradients(theirs, x)
        assert max(map(relative_error, found, wanted)) < (1e-5 if precision == "fp32" else 3e-3)
    assert gradients(function.inverse, spectrum)[0] == "_LinearBackward"


@pytest.mark.parametrize(
    ("kind", "library", "precision"),
    [SETTINGS[0], pytest.param("gpu", "cuda", "bf16", marks=pytest.mark.gpu)],
)
def test_a_layer_trains_under_autocast_at_a_size_that_is_no_power_of_two(kind, library, precision):
    function = slow_function(Fft1d((400,), 8, real=True), kind, Setting(library, precision))
    import torch

    torch.manual_seed(0)
    place = "cuda" if kind == "gpu" else "cpu"
    layer, x = torch.nn.Linear(16, 400, device=place), torch.randn(8, 16, device=place)
    with torch.autocast(place, torch.bfloat16):
        loss = function(layer(x)).float().square().sum()
    [found] = torch.autograd.grad(loss, layer.weight)
    [wanted] = torch.autograd.grad(torch.fft.rfft(layer(x)).abs().square().sum(), layer.weight)
    assert relative_error(found.cpu().numpy(), wanted.cpu().numpy()) < 2e-2


@pytest.mark.parametrize(("kind", "library", "precision"), SETTINGS)
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_integer_images_and_iq_pairs_are_transformed(dtype, kind, library, precision):
    require_library(library, kind)
    require_library("torch", kind)
    import torch

    limits, setting = np.iinfo(dtype), Setting(library, precision)
    pairs = np.random.default_rng(0).integers(limits.min, limits.max, (2, 135, 150, 2), dtype, endpoint=True)
    image = pairs[..., 0].copy()
    cases = [
        (False, pairs, np.fft.fft2(pairs @ [1, 1j])),
        (False, image, np.fft.fft2(image)),
        (True, image, np.fft.rfft2(image)),
    ]
    for real, x, wanted in cases:
        function = function_of(Fft2d((135, 150), 2, real=real), local_device(kind), setting, check=True)
        for _ in range(3):  # The first two calls are checked.
            found = function(torch.from_numpy(x).to("cuda" if kind == "gpu" else "cpu")).cpu().numpy()
            found = found @ [1, 1j] if x is pairs else found
            assert relative_error(found, wanted) < (1e-6 if precision == "fp32" else 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "limit"), [("fp32", 2e-6), ("fp16", 1e-3)])
@pytest.mark.parametrize("real", [False, True])
def test_the_longest_axis_matches_fp64_both_ways(real, precision, limit):
    require_library("cuda", "gpu")
    require_library("torch", "gpu")
    import torch

    torch.manual_seed(0)
    fft = Fft1d((LONGEST_AXIS,), real=real)
    function = function_of(fft, local_device("gpu"), Setting("cuda", precision))
    exact = torch.randn(1, *fft.shape, dtype=torch.double if real else torch.cdouble, device="cuda")
    spectrum = function(exact.float() if real else exact.cfloat())
    wanted = torch_transform(fft, False)(exact)
    assert (spectrum - wanted).norm() < limit * wanted.norm()
    assert (function.inverse(spectrum) - exact).norm() < 1.5 * limit * exact.norm()


@pytest.mark.parametrize("real", [False, True])
def test_complex32_of_ml_dtypes_stays_complex32(real):
    ml_dtypes = pytest.importorskip("ml_dtypes", "0.6")
    function = function_of(Fft1d((60,), 2, real=real), local_device("cpu"), Setting("scipy", "fp32"))
    pairs = np.random.default_rng(0).standard_normal((2, 31 if real else 60, 2)).astype(np.float16)
    found = function.inverse(pairs.view(ml_dtypes.complex32)[..., 0])
    assert found.dtype == (np.float16 if real else ml_dtypes.complex32)
    wanted = (np.fft.irfft if real else np.fft.ifft)(pairs @ [1, 1j])
    assert relative_error(found.astype(np.complex128), wanted) < 1e-3


@pytest.mark.parametrize(("in_pairs", "library"), [(False, "torch"), (True, "cuda")])
def test_the_callers_library_wins_a_near_tie_only_on_its_own_complex_type(in_pairs, library):
    require_module("torch")
    import torch

    work, x = WORKLOADS["fft1d"]((4096,), 8), torch.zeros(8, 4096, dtype=torch.cfloat)
    ranked = [Choice(Setting("cuda", "fp32"), 93e-6), Choice(Setting("torch", "fp32"), 95e-6)]
    selection = Selection(work, resolve_name("H100").profile.devices[0], {"fp32": Choices(0.01, ranked)})
    given = read_operands(work, [torch.view_as_real(x) if in_pairs else x], "fp32", inverse=False)
    assert selection.fastest(given, check=True).setting.library == library
