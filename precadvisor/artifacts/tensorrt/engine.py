"""Summarises the precisions of a TensorRT engine's layers, weighted by time if a profile is given."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from precadvisor.artifacts.inspection import (
    ARITHMETIC,
    Inspection,
    Layer,
    count,
    dominant,
    mostly_inferred,
    name_layers,
    percent,
    shares,
)
from precadvisor.artifacts.tensorrt.commands import FOR_LAYER_INFO, FOR_PROFILE
from precadvisor.artifacts.tensorrt.layers import OPAQUE, STORAGE_ONLY, RawLayer, classify_layer
from precadvisor.core.errors import BadInput
from precadvisor.core.results import Finding
from precadvisor.core.units import format_seconds

_COSTLY_REFORMATS = 0.1  # As a fraction of the engine's time.


class Engine(NamedTuple):
    """A TensorRT engine, as read from its layer information or its build log."""

    kind: str
    layers: Sequence[RawLayer]
    findings: tuple[Finding, ...] = ()
    allowed: tuple[str, ...] = ()  # The precisions that the build's flags permitted, where a log says.


def inspect_engine(engine: Engine, profile: Mapping[str, float] | None) -> Inspection:
    """Report the precisions that an engine runs in. `profile` maps layer names to seconds."""
    layers = [classify_layer(raw) for raw in engine.layers]
    findings = list(engine.findings)
    reformat_share = None
    if profile is not None:
        layers, mismatch = _with_times(layers, profile)
        findings += mismatch
        reformats = [layer for layer in layers if layer.role == "reformat"]
        reformat_share = _total_seconds(reformats) / _total_seconds(layers)

    working = [layer for layer in layers if layer.role in ARITHMETIC]
    weighted = [(layer, 1.0 if profile is None else layer.seconds or 0.0) for layer in working]
    share = shares((layer.precision, weight) for layer, weight in weighted)
    precision = dominant(share)
    inferred = mostly_inferred(precision, weighted)
    unit = "computing layers" if profile is None else "computing time"
    tensor_core_share = None
    if share and any(layer.tensor_cores is not None for layer in working):
        on_tensor_cores = sum(weight for layer, weight in weighted if layer.tensor_cores)
        tensor_core_share = on_tensor_cores / sum(weight for _, weight in weighted)

    findings += _unused_flag_findings(engine.allowed, working)
    findings += _hidden_precisions(working)
    findings += _other_precisions(working, precision)
    if tensor_core_share is not None:
        message = f"Kernels named for tensor cores make up {percent(tensor_core_share)} of the {unit}."
        findings.append(Finding("tensor-cores", "info", message))
    findings += _reformat_findings(layers, reformat_share)
    findings += _uncertainty_findings(engine.kind, working, inferred)
    if profile is None:
        findings.append(
            Finding("not-timed", "info", "Each layer counts once, whatever it costs.", FOR_PROFILE)
        )
    headline = "No layer of this engine shows a precision."
    if precision:
        verb = "appears to run" if inferred else "runs"
        headline = f"This TensorRT engine {verb} in {precision}: {percent(share[precision])} of its {unit}."
    return Inspection(
        kind=engine.kind,
        headline=headline,
        dominant_precision=precision,
        share=share,
        share_of="layers" if profile is None else "time",
        inferred=inferred,
        tensor_core_share=tensor_core_share,
        reformat_time_share=reformat_share,
        layers=tuple(layers),
        findings=tuple(findings),
    )


def _total_seconds(layers: Sequence[Layer]) -> float:
    """Sum the layers' times, counting an untimed layer as zero."""
    return sum(layer.seconds or 0 for layer in layers)


def _with_times(layers: Sequence[Layer], seconds: Mapping[str, float]) -> tuple[list[Layer], list[Finding]]:
    """Give each layer its time from the profile, and warn if the profile seems to be of another build."""
    name_counts = Counter(layer.name for layer in layers)
    timed = [
        replace(layer, seconds=seconds[layer.name] / name_counts[layer.name])
        if layer.name in seconds
        else layer
        for layer in layers
    ]
    matched = _total_seconds(timed) / sum(seconds.values())
    if matched < 0.5:
        raise BadInput(
            f"the --times profile is of another engine: only {percent(matched)} of its time is in layers of "
            f"this one. {FOR_PROFILE}"
        )
    unmatched = sum(name not in name_counts and time > 0 for name, time in seconds.items())
    untimed = sum(layer.role != "other" and layer.seconds is None for layer in timed)
    if not unmatched and not untimed:
        return timed, []
    message = (
        f"The profile may be of another build: it times {count(unmatched, 'layer')} that this engine lacks, "
        f"and omits {untimed:,} that it has."
    )
    return timed, [Finding("profile-mismatch", "warning", message, FOR_PROFILE)]


def _unused_flag_findings(allowed: Sequence[str], working: Sequence[Layer]) -> Iterator[Finding]:
    """Warn about each precision that the build allowed but that no layer uses."""
    used = {layer.precision for layer in working}
    for precision in dict.fromkeys(allowed):
        if precision != "fp32" and precision not in used:
            yield Finding(
                "precision-flag-unused",
                "warning",
                f"The build allowed {precision}, but no layer shows it. The flag is a permission: TensorRT "
                "takes whichever kernel it timed fastest on that GPU.",
                "See what the GPU is fast in with `precadvisor recommend --workload cnn --library tensorrt`.",
            )


def _hidden_precisions(working: Sequence[Layer]) -> Iterator[Finding]:
    """Report layers whose arithmetic differs from their tensors' type, such as TF32 on FP32 tensors."""
    if tf32 := [layer for layer in working if layer.precision == "tf32"]:
        yield Finding(
            "tf32-behind-fp32",
            "info",
            f"TF32 runs behind the FP32 tensors of {count(len(tf32), 'layer')}: operands are rounded to "
            "FP16's three digits, with FP32's range.",
            "For true FP32, build with `--noTF32`, or clear the builder's TF32 flag.",
        )
    if widened := [layer for layer in working if layer.note == STORAGE_ONLY]:
        message = f"FP16 is only the storage in {name_layers(widened)}; the kernels compute in FP32."
        yield Finding("fp16-storage-only", "info", message)


def _other_precisions(working: Sequence[Layer], precision: str | None) -> Iterator[Finding]:
    """Report the convolutions and matrix products that are not in the dominant precision."""
    matrix = [layer for layer in working if layer.role == "matrix" and layer.precision]
    others = [layer for layer in matrix if layer.precision != precision]
    if others and precision:
        others.sort(key=lambda layer: -(layer.seconds or 0))
        message = (
            f"Convolutions and matrix products that are not in {precision}: {len(others):,} of "
            f"{len(matrix):,} ({name_layers(others)})."
        )
        yield Finding("mixed-precision", "warning" if len(others) > len(matrix) / 2 else "info", message)


def _reformat_findings(layers: Sequence[Layer], time_share: float | None) -> Iterator[Finding]:
    """Report the layers that only convert types or layouts, and warn if they take much time."""
    reformats = [layer for layer in layers if layer.role == "reformat"]
    if not reformats:
        return
    message = f"Reformatting between types and layouts takes {count(len(reformats), 'layer')}"
    if time_share:
        message += f" and {percent(time_share)} of the time ({format_seconds(_total_seconds(reformats))})"
    if (time_share or 0) < _COSTLY_REFORMATS:
        yield Finding("reformatting", "info", f"{message}.")
        return
    fix = (
        "Give the engine its inputs and outputs in the type and layout that it computes in, and keep "
        "neighbouring layers in one precision."
    )
    yield Finding("reformatting", "warning", f"{message}.", fix)


def _uncertainty_findings(kind: str, working: Sequence[Layer], inferred: bool) -> Iterator[Finding]:
    """Report the layers whose precision is inferred, hidden in a fused subgraph, or unknown."""
    if guessed := [layer for layer in working if layer.inferred]:
        message = (
            f"For {count(len(guessed), 'layer')}, no kernel name states the precision, so it is inferred "
            "from the tensors' types."
        )
        if any(layer.precision == "fp32" and layer.role == "matrix" for layer in guessed):
            message += " On Ampere and later GPUs, FP32 tensors may hide TF32."
        fix = FOR_LAYER_INFO if inferred and kind == "tensorrt-log" else None
        yield Finding("precision-inferred", "info", message, fix)
    if fused := [layer for layer in working if layer.note == OPAQUE]:
        message = (
            f"Only the inputs and outputs of fused subgraphs are visible ({name_layers(fused)}). Inside, "
            "they may use any precision that the build allowed."
        )
        yield Finding("fused-subgraph", "warning", message)
    if unknown := [layer for layer in working if layer.precision is None]:
        message = f"Left out of the shares, since no type is given: {name_layers(unknown)}."
        yield Finding("precision-unknown", "warning", message)
