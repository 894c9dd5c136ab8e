"""Decides whether compiled code does FP16 arithmetic natively, by converting to FP32, or in software."""

from collections.abc import Iterator, Sequence
from typing import BinaryIO

from precadvisor.artifacts.compiled.elf import Binary, read_elf
from precadvisor.artifacts.compiled.functions import (
    HELPER_CALL,
    LOOKALIKE_CALL,
    CompiledFunction,
    read_functions,
)
from precadvisor.artifacts.compiled.marks import BY_HAND, NARROW, WIDEN
from precadvisor.artifacts.inspection import (
    Inspection,
    Layer,
    clean,
    dominant,
    name_layers,
    percent,
    shares,
)
from precadvisor.core.results import Finding
from precadvisor.core.units import join_words

NATIVE = "native fp16"
CONVERTED = "fp16 converted around fp32"
SOFTWARE = "fp16 converted in software"
STORAGE = "only converts fp16"

_NATIVE_BUILD = {
    "aarch64": "If the target CPU has FP16 arithmetic, build with -march=armv8.2-a+fp16 (in TVM, mattr "
    "+v8.2a and +fullfp16). If it has none, use FP32.",
    "x86-64": "FP16 arithmetic needs AVX512-FP16, as with -march=sapphirerapids. On other CPUs, use FP32, or "
    "keep FP16 for storage and build with -march=x86-64-v3, which converts in hardware.",
}
_HEADLINES = {
    "native": "has native FP16 arithmetic",
    "emulated": "has emulated FP16 arithmetic, done in FP32",
    "mixed": "has both native and emulated FP16 arithmetic",
    None: "has no FP16 arithmetic",
}


def inspect_elf(stream: BinaryIO) -> Inspection:
    """Report the precisions of an ELF file's CPU code, and whether its FP16 is native or emulated."""
    binary = read_elf(stream)
    functions = read_functions(stream, binary)
    layers = [layer for layer in map(_classify_function, functions) if layer.precision or layer.note]
    share = shares(item for function in functions for item in function.arithmetic.items())
    precision = dominant(share)
    notes = {layer.note for layer in layers}
    verdict = "native" if NATIVE in notes else None
    if notes & {CONVERTED, SOFTWARE}:
        verdict = "mixed" if verdict else "emulated"
    headline = f"This {binary.machine} code {_HEADLINES[verdict]}"
    if precision:
        headline += f": {percent(share[precision])} of its arithmetic instructions are {precision}"
    if binary.gpu_code:
        headline += f". The file also holds {join_words(binary.gpu_code)} kernels, which were not read"
    return Inspection(
        kind="elf",
        headline=f"{headline}.",
        dominant_precision=precision,
        share=share,
        share_of="instructions",
        fp16_arithmetic=verdict,
        layers=tuple(layers),
        findings=tuple(_findings(binary, layers, verdict)),
    )


def _classify_function(function: CompiledFunction) -> Layer:
    """Work out a function's main precision, and how it handles FP16."""
    counts, arithmetic = function.counts, function.arithmetic
    looks_like_software = counts[LOOKALIKE_CALL] or counts[BY_HAND]
    computes_wider = "fp32" in arithmetic or "fp64" in arithmetic
    note: str | None
    if "fp16" in arithmetic:
        note = NATIVE
    elif computes_wider and counts[WIDEN]:
        note = CONVERTED
    elif computes_wider and (counts[HELPER_CALL] or looks_like_software):
        note = SOFTWARE
    else:
        note = STORAGE if counts[WIDEN] or counts[NARROW] or counts[HELPER_CALL] else None
    return Layer(
        name=clean(function.name),
        type="function",
        role="compute" if arithmetic else "reformat",
        precision=dominant(shares(arithmetic.items())),
        inferred=note == SOFTWARE and not counts[HELPER_CALL],
        instructions=sum(arithmetic.values()),
        note=note,
    )


def _findings(binary: Binary, layers: Sequence[Layer], verdict: str | None) -> Iterator[Finding]:
    """Report which functions use FP16 natively and which emulate it, with the flags that fix that."""

    def with_note(note: str) -> list[Layer]:
        """Return the compiled functions whose FP16 handling is `note`, most arithmetic instructions first."""
        return sorted((x for x in layers if x.note == note), key=lambda layer: -(layer.instructions or 0))

    fix = _NATIVE_BUILD[binary.machine]
    if native := with_note(NATIVE):
        yield Finding("fp16-native", "info", f"FP16 arithmetic is native in {name_layers(native)}.")
    if converted := with_note(CONVERTED):
        message = (
            f"FP16 is emulated in {name_layers(converted)}: values are converted to FP32, and the arithmetic "
            "is FP32. That saves memory, but takes more instructions than plain FP32."
        )
        yield Finding("fp16-emulated-by-conversion", "warning", message, fix)
    if software := with_note(SOFTWARE):
        message = (
            f"FP16 is emulated in software in {name_layers(software)}: helper code converts each value to "
            "FP32 with integer instructions."
        )
        if any(layer.inferred for layer in software):
            message += " Where the helpers have no known name, this is inferred from their shifts and masks."
        yield Finding("fp16-emulated-in-software", "warning", message, fix)
    if verdict is None and (storage := with_note(STORAGE)):
        message = f"FP16 is only a storage format here, converted in {name_layers(storage)}."
        yield Finding("fp16-storage-only", "info", message)
    if verdict == "mixed":
        message = "A library may hold code for several CPUs and choose as it runs; the file can't say which."
        yield Finding("fp16-mixed", "info", message)
    if binary.gpu_code:
        message = "Only the CPU code is judged here, which says nothing of the GPU kernels' precision."
        listing = "List the kernels with `cuobjdump --dump-sass`." if "CUDA" in binary.gpu_code else None
        yield Finding("gpu-code-unread", "warning", message, listing)
