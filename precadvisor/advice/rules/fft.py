"""Rules for Fourier transforms."""

from precadvisor.advice.case import Case
from precadvisor.advice.rules.registry import answer_rule, candidate_rule, title
from precadvisor.core.devices import has_cuda
from precadvisor.core.precisions import HALVES, TIE
from precadvisor.core.results import Candidate, setting_of
from precadvisor.core.trial import Trial
from precadvisor.core.units import format_shape, join_words
from precadvisor.libraries import LIBRARIES, cufft, wrapped_library
from precadvisor.runners.rule import OUR_MEASUREMENTS, Outcome, Verdict, unsupported
from precadvisor.workloads.fft import is_smooth, next_smooth

_FAST_FACTORS = (2, 3, 5, 7)


@candidate_rule(
    "fft-no-complex32",
    "fft",
    source="behaviour of NumPy 2.4, SciPy 1.17 and PyTorch 2.13; https://github.com/pytorch/pytorch/issues/70664",
    fix="Keep float16 pairs for storage, and cast to complex64 to transform them.",
)
def no_complex32(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """NumPy has no complex32, so neither have SciPy and CuPy, and no CPU library here has a 16-bit FFT.
    On a CPU, float16 is for storage only. On a GPU, cuFFT and our own FFT take pairs of halves."""
    if candidate.precision not in HALVES or case.runners.offer(setting_of(candidate)):
        return None
    if not case.on_accelerator:
        return unsupported("NumPy has no complex32, and no CPU library has a 16-bit FFT.")
    if not LIBRARIES[candidate.library].array_types:
        return None
    if not has_cuda(case.device):
        return unsupported(f"We know of no {candidate.precision} FFT of this size for this GPU.")
    return unsupported(
        f"{title(candidate)} has no complex type made of {candidate.precision}.",
        "Transform (real, imaginary) pairs: --library cuda or --library cufft gives the code.",
    )


@candidate_rule(
    "fft-no-complex-integers",
    "fft",
    source="behaviour of NumPy 2.4, SciPy 1.17 and CuPy 14; " + cufft.GUIDE,
    fix="Store (real, imaginary) pairs in a last axis of two, then x.astype('float32').view('complex64').",
)
def no_complex_integers(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """NumPy and CuPy have no complex integer types, and no library here has an integer FFT.
    Given integers, numpy.fft and scipy.fft compute in complex128."""
    if candidate.precision != "int8":
        return None
    return unsupported("There is no integer FFT, and NumPy and CuPy have no complex integers.")


@answer_rule(
    "fft-float16-promoted",
    "fft",
    source="behaviour of NumPy 1.26 and 2.4, SciPy 1.17 and CuPy 14",
)
def float16_promoted(case: Case, outcome: Outcome) -> Verdict | None:
    """numpy.fft, scipy.fft and cupy.fft accept float16 and silently compute in a wider type. Timing them
    on float16 measures FP32 and a cast."""
    in_use = {*case.question.libraries, *(c.library for c in (outcome.best, outcome.baseline) if c)}
    promoting = sorted((LIBRARIES[n].kinds, n) for n in in_use if LIBRARIES[n].quirks.promotes_float16)
    names = [f"{name}.fft" for _, name in promoting if case.installed(name) is not False]
    if not names:
        return None
    return Verdict(f"Passing float16 to {join_words(names, 'or')} gains nothing: it is silently promoted.")


@answer_rule("fft-half-speed", "fft", source=OUR_MEASUREMENTS)
def half_speed(case: Case, outcome: Outcome) -> Verdict | None:
    """Peak rates do not predict 16-bit FFTs. cuFFT has fewer tuned kernels for them, so on one GPU FP16
    takes half as long as FP32 at one size and twice as long at another."""
    library = outcome.baseline.library if outcome.baseline else None
    single, half = outcome.fastest("fp32", library), outcome.fastest("fp16", library)
    if not (single and single.seconds and half and half.seconds):
        return None
    if cufft.LIBRARY.name not in (library, wrapped_library(half.library, "fft", case.device.kind)):
        return None
    ratio = half.seconds / single.seconds
    if 1 / TIE <= ratio <= TIE:
        return None
    takes = "is estimated to take" if "estimated" in (single.evidence, half.evidence) else "takes"
    message = (
        f"In {title(half)}, fp16 {takes} {ratio:.{1 if ratio > 1 else 2}f}× as long as fp32 at this size"
    )
    peak, half_peak = case.device.peak("fp32"), case.device.peak("fp16")
    gain = half_peak.ops_per_second / peak.ops_per_second if peak and half_peak else 1
    if gain < 0.5:
        return Verdict(f"{message}, as this GPU does fp16 arithmetic at 1/{1 / gain:.0f} of its fp32 rate.")
    if ratio > 1 and gain > 1.3:
        message += f", although this GPU's fp16 peak is {gain:.2g}× its fp32 peak"
    sweep = f"See `precadvisor sweep --workload {case.workload.name}`."
    return Verdict(f"{message}. Other sizes can give the opposite answer.", fix=sweep)


@answer_rule("fft-no-tensor-cores", "fft", source=OUR_MEASUREMENTS)
def no_tensor_cores(case: Case, outcome: Outcome) -> Verdict | None:
    """Tensor cores multiply matrices, and no FFT here uses them. The FP16 figure on a spec sheet is
    theirs, as are TF32 and FP8, so none of these says anything about an FFT."""
    if not case.device.features.get("tensor_cores"):
        return None
    tensor, single = case.device.peak("fp16", "matrix"), case.device.peak("fp32")
    if not (tensor and single):
        return Verdict("No FFT here uses tensor cores, so the spec sheet's FP16 figure does not apply.")
    return Verdict(
        f"No FFT here uses tensor cores, so their {tensor.ops_per_second / 1e12:.3g} TFLOPS in fp16 "
        f"({tensor.evidence}) do not apply. "
        f"The ordinary cores give {single.ops_per_second / 1e12:.3g} in fp32."
    )


@answer_rule("fft-large-prime-factor", "fft", source="cuFFT guide, Accuracy and Performance")
def large_prime_factor(case: Case, outcome: Outcome) -> Verdict | None:
    """FFT libraries are fastest when a size's only prime factors are 2, 3, 5 and 7."""
    shape = case.workload.shape
    if all(is_smooth(size, _FAST_FACTORS) for size in shape):
        return None
    padded = format_shape(next_smooth(size, _FAST_FACTORS) for size in shape)
    return Verdict(
        f"{format_shape(shape)} has a prime factor above 7, which can cost more than any precision saves.",
        fix=f"If padding suits your use, try {padded}.",
    )
