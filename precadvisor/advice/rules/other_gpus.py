"""What AMD's, Intel's and Apple's GPUs lack or emulate."""

from precadvisor.advice.case import Case
from precadvisor.advice.rules.registry import answer_rule, candidate_rule
from precadvisor.catalog.facts.other_gpus import architecture_of, architectures
from precadvisor.core.devices import OTHER_GPU_KINDS, lacks
from precadvisor.core.precisions import TIE
from precadvisor.core.results import Candidate
from precadvisor.core.trial import Trial
from precadvisor.core.units import join_words
from precadvisor.libraries import torch
from precadvisor.runners.rule import Outcome, Verdict, unsupported

_PRODUCTS = ("gemm", "conv2d", "attention", "network")
_MOST_NAMED = 3
_OWNERS = "owners' timings in https://github.com/zzc0721/torch-performance-test-data"


def _this_gpu(case: Case) -> str:
    """Return "This GPU", with its architecture's name if that is known."""
    design = architecture_of(case.device)
    return f"This GPU ({design.name})" if design else "This GPU"


def why_unsupported(case: Case, precision: str) -> str | None:
    """Explain that an AMD, Intel or Apple GPU lacks a precision. Return None for any other device."""
    if case.device.kind not in OTHER_GPU_KINDS:
        return None
    own = (each for each in architectures().values() if each.kind == case.device.kind)
    able = [each.name for each in own if each.has(precision)]
    needs = f", which needs {join_words(able, 'or')}" if 0 < len(able) <= _MOST_NAMED else ""
    return f"{_this_gpu(case)} has no {precision} arithmetic that a library here can use{needs}."


@candidate_rule(
    "no-fp64",
    source="https://github.com/intel/torch-xpu-ops/issues/1742; huggingface/transformers#46174",
    fix="Do the FP64 steps on the CPU.",
)
def no_fp64(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """Apple's GPUs have no FP64, and nor have Intel's Arc A series and Iris Xe. PyTorch refuses the type."""
    if candidate.precision != "fp64" or not lacks(case.device, "fp64"):
        return None
    return unsupported(f"{_this_gpu(case)} has no fp64.")


@candidate_rule("fp8-variant", *_PRODUCTS, source="ROCm's precision support; pytorch/pytorch#143465")
def fp8_variant(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """The MI300 series has an FP8 of its own, FNUZ, which ends at 240 and has no negative zero. It refuses
    the usual E4M3, and the same bits stand for half the value. The MI350 series and RDNA 4 have the usual."""
    if candidate.precision != "fp8" or not case.device.features.get("fp8_fnuz"):
        return None
    message = "This GPU's fp8 is float8_e4m3fnuz, which ends at 240. It refuses the usual float8_e4m3fn."
    return Verdict(message, "warning", fix="Convert fp8 weights and their scales when you load them.")


@answer_rule("halves-gain-little", *_PRODUCTS, source=f"{_OWNERS}; philipturner/metal-benchmarks")
def halves_gain_little(case: Case, outcome: Outcome) -> Verdict | None:
    """Up to the M4, Apple's GPUs do FP16 arithmetic at the rate of FP32. So, in effect, do Radeons before
    RDNA 2, as their FP16 cannot be summed in FP32. 16 bits then save only memory and its traffic."""
    single, half = outcome.fastest("fp32"), outcome.fastest("fp16")
    design = architecture_of(case.device)
    if not (design and single and half and single.seconds and half.seconds) or design.matrix:
        return None
    if single.seconds / half.seconds > 1.5:
        return None
    if design.vector["fp16"] > design.vector["fp32"] and single.seconds > TIE * half.seconds:
        return None
    return Verdict(f"{_this_gpu(case)} has no matrix units, and 16 bits mostly save memory and its traffic.")


@answer_rule("torch-coverage", source="recalled from the makers' lists of supported GPUs, and unconfirmed")
def torch_coverage(case: Case, outcome: Outcome) -> Verdict | None:
    """PyTorch's usual builds leave out AMD's GPUs before RDNA 2 and CDNA, and Intel's before Arc. On a Mac
    with an Intel processor, the last release was 2.2."""
    best, design = outcome.best, architecture_of(case.device)
    if not (best and design) or best.library != torch.LIBRARY.name or case.trial(best):
        return None
    if case.device.api == "Metal" and not design.name.startswith("Apple"):
        return Verdict("On a Mac with an Intel processor, PyTorch ends at release 2.2.", "warning")
    if design.torch is None:
        return None
    return Verdict(f"PyTorch may not run on this GPU ({design.name}).", "warning", fix=design.torch)
