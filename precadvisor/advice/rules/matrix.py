"""Rules for matrix products, and for the types that only matrix units have."""

from precadvisor.advice.case import Case
from precadvisor.advice.rules.other_gpus import why_unsupported
from precadvisor.advice.rules.registry import answer_rule, candidate_rule, title
from precadvisor.catalog.facts.architectures import first_capability
from precadvisor.core.devices import Device, has_cuda, has_fast, kind_in_words, lacks
from precadvisor.core.precisions import EIGHT_BIT, HALVES, TIE
from precadvisor.core.results import Candidate, find_candidate, setting_of
from precadvisor.core.trial import Trial
from precadvisor.core.units import format_seconds, format_shape
from precadvisor.libraries import LIBRARIES
from precadvisor.runners.matrix_options import Emulation, Layout, Sums
from precadvisor.runners.rule import OUR_MEASUREMENTS, Outcome, Verdict, unsupported
from precadvisor.workloads.gemm import Gemm

_OPERATIONS = ("gemm", "conv2d", "attention")
_CUBLAS_GUIDE = "cuBLAS guide (https://docs.nvidia.com/cuda/cublas/)"
_TORCH_NOTES = "PyTorch's CUDA notes (https://docs.pytorch.org/docs/stable/notes/cuda.html)"
_FP8_MULTIPLE = 16
_FEW_FP64_UNITS = 8  # Data-centre GPUs have half as many as for FP32, and others a 32nd or a 64th.


@candidate_rule("needs-tensor-cores", *_OPERATIONS, source=_CUBLAS_GUIDE)
def needs_tensor_cores(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """TF32 needs tensor cores of compute capability 8.0, and FP8 those of 8.9. Without them the TF32
    switch does nothing, and FP8 is refused. Among AMD's GPUs only the MI300 series has TF32, and FP8 needs
    CDNA 3 or RDNA 4. No library here uses either on Intel's or Apple's."""
    precision = candidate.precision
    if precision not in ("tf32", "fp8") or precision in case.device.tensor_precisions:
        return None
    needs = f"It needs a GPU of compute capability {first_capability(precision)} or later."
    return unsupported(why_unsupported(case, precision) or needs)


@candidate_rule("8-bit-requirements", "gemm", source=f"{_CUBLAS_GUIDE}; behaviour of PyTorch 2.11")
def eight_bit_requirements(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """FP8 products need N and K in multiples of 16. INT8 ones need multiples of 4 (in PyTorch 8, and more
    than 16 rows) and compute capability 6.1. Both need a scale for each operand, and on a GPU a
    transposed B. Neither is considered unless you ask for it or give a tolerance."""
    precision, (m, n, k) = candidate.precision, case.workload.shape
    if precision not in EIGHT_BIT or candidate.status == "unsupported":
        return None
    if case.on_accelerator:
        if precision == "int8" and lacks(case.device, "int8"):
            needs = f"int8 products need compute capability {first_capability('int8')} or later."
            return unsupported(why_unsupported(case, precision) or needs)
        quirks = LIBRARIES[candidate.library].quirks
        multiple = quirks.int8_multiple if precision == "int8" else _FP8_MULTIPLE
        if n % multiple or k % multiple:
            return unsupported(f"{precision} needs N and K in multiples of {multiple}.", "Pad the matrices.")
        if precision == "int8" and m <= (rows := quirks.int8_rows_above):
            return unsupported(f"{title(candidate)}'s int8 product needs more than {rows} rows.")
    transposing = " It includes transposing B." if case.on_accelerator else ""
    return Verdict(f"Each operand needs a scale. The time excludes quantising them.{transposing}")


@candidate_rule("tf32", *_OPERATIONS, source=_TORCH_NOTES)
def tf32(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """TF32 is a mode, not a type: arrays stay FP32, and matrix units round the factors to 10 bits of
    mantissa. It is already on for convolutions in cuDNN, PyTorch and TensorRT, and off for matrix
    products in cuBLAS and PyTorch."""
    if candidate.precision != "tf32":
        return None
    default = "already on" if case.runners[candidate.library].default().precision == "tf32" else "off"
    return Verdict(f"The arrays stay fp32, and products keep about three digits. It is {default} by default.")


@answer_rule("alignment", "gemm", source=OUR_MEASUREMENTS)
def alignment(case: Case, outcome: Outcome) -> Verdict | None:
    """The fastest tensor-core kernels need rows that start on multiples of 16 bytes: N and K in multiples
    of 8 for 16-bit types. Other sizes can take several times as long, so padding is tried as a variant,
    with its copies counted."""
    gemm = case.workload_as(Gemm)
    if gemm.complex or (outcome.best and {*Emulation} & set(setting_of(outcome.best).options)):
        return None
    if gemm.aligned("fp16") or not (case.device.tensor_precisions and has_cuda(case.device)):
        return None
    message = "N or K is not a multiple of 8, which rules out the fastest tensor-core kernels."
    best = outcome.best
    if best and best.seconds and Layout.PADDED in setting_of(best).options:
        plain = find_candidate(outcome.candidates, setting_of(best)._replace(options=()))
        if plain and plain.seconds:
            message += f" Padding is {plain.seconds / best.seconds:.1f}× as fast, even with its copies."
    return Verdict(message, fix=f"Keep the matrices at {format_shape(gemm.padded('fp16').shape)} if you can.")


@candidate_rule(
    "emulated-half",
    *_OPERATIONS,
    source=f"{OUR_MEASUREMENTS}; CUDA programming guide, arithmetic throughput",
    fix="Store in 16 bits if memory is short, and compute in fp32.",
)
def emulated_half(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """Many devices can store FP16 or BF16 but have no arithmetic for it. F16C on x86 only converts;
    arithmetic needs AVX512-FP16 or ARMv8.2, and BF16 needs AVX512-BF16, AMX or ARMv8.6. NVIDIA's GPUs
    have BF16 from compute capability 8.0, and FP16 from 5.3, but at 1/64 of the rate on 6.1. Radeons have
    BF16 from RDNA 3, Apple's GPUs from the M3, and Intel's where they have XMX units."""
    precision, ignored = candidate.precision, LIBRARIES[candidate.library].quirks.ignores_half_hardware
    if precision not in HALVES or ignored or has_fast(case.device, precision) is not False:
        return None
    return Verdict(
        f"This {kind_in_words(case.device)} has no fast {precision} arithmetic, so it is emulated.", "warning"
    )


@candidate_rule("split-product", "gemm", source="Ootomo and Yokota, arXiv 2203.03341")
def split_product(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """Our own kernel scales each row of A and column of B by a power of two, splits each FP32 value into two
    FP16 pieces, and adds up three products of them on tensor cores. It is as accurate as FP32. A tile that
    holds an infinity or a NaN, or whose terms span more than FP16's range, is computed in plain FP32."""
    if Emulation.SPLIT not in setting_of(candidate).options:
        return None
    return Verdict("Three fp16 products on tensor cores give fp32's accuracy and range.")


@candidate_rule(
    "half-sums", "gemm", source=f"{_CUBLAS_GUIDE}; https://github.com/triton-lang/triton/issues/10851"
)
def half_sums(case: Case, candidate: Candidate, trial: Trial | None) -> Verdict | None:
    """A GeForce's tensor cores run at half rate when they sum in FP32, and so do GPUs before Volta. Sums in
    FP16 avoid that, and their error grows with K. Data-centre GPUs gain nothing from them."""
    if Sums.HALF not in setting_of(candidate).options:
        return None
    return Verdict(
        "The sums are in fp16 too. That is faster on this GPU, and the error grows with K.",
        fix="In PyTorch 2.7 or later, set torch.backends.cuda.matmul.allow_fp16_accumulation.",
    )


def _cpu_on_the_board(device: Device) -> Device | None:
    """Return the CPU that shares an integrated GPU's memory, if the database knows it."""
    if not (has_cuda(device) and device.integrated):
        return None
    from precadvisor.catalog.described_gpus import cpu_beside, describe_gpu
    from precadvisor.catalog.gpu_description import GpuDescription

    described = describe_gpu(GpuDescription(device.jetson_module or device.name))
    return cpu_beside(described) if described else None


@answer_rule("slow-fp64", "gemm", "solve", source="CUDA programming guide, arithmetic throughput")
def slow_fp64(case: Case, outcome: Outcome) -> Verdict | None:
    """Outside the data-centre parts, a GPU has one FP64 unit for every 32 or 64 in FP32. Emulation or
    refinement works around that. On a Jetson, the CPU can be faster in FP64 than the GPU."""
    best, wide, single = outcome.best, case.device.peak("fp64"), case.device.peak("fp32")
    if not (best and best.seconds and wide and single and "fp64" in (best.precision, case.question.dtype)):
        return None
    if (ratio := single.ops_per_second / wide.ops_per_second) < _FEW_FP64_UNITS:
        return None
    message = f"This GPU has few fp64 units: its fp32 arithmetic is {ratio:.0f}× as fast."
    emulated = next((c for c in outcome.contenders if c.variant == Emulation.CUBLAS), None)
    if best.precision != "fp64" and emulated and (emulated.speedup or 0) > TIE:
        message += f" If you need every digit, cuBLAS's emulation gains about {emulated.speedup:.1f}×."
    if cpu := _cpu_on_the_board(case.device):
        on_cpu = Case(case.question._replace(libraries=()), cpu, {}, {}, ())
        plain = on_cpu.baseline()
        seconds = on_cpu.estimate(plain._replace(precision="fp64")).seconds if plain else best.seconds
        if seconds * TIE < best.seconds:
            message += f" The board's CPU should be faster: an estimated {format_seconds(seconds)} in fp64."
            return Verdict(message, "warning", fix="Ask about the CPU with --device.")
    return Verdict(message)
