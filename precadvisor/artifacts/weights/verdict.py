"""The share of each type in a file of weights."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import BinaryIO

from precadvisor.artifacts.inspection import Inspection, Layer, clean, dominant, percent, shares
from precadvisor.artifacts.weights.gguf import read_gguf
from precadvisor.artifacts.weights.safetensors import read_safetensors
from precadvisor.artifacts.weights.tensor import Tensor
from precadvisor.catalog.facts.checkpoints import gguf_scheme
from precadvisor.core.errors import BadInput
from precadvisor.core.precisions import PRECISIONS, QUANTISED
from precadvisor.core.results import Finding
from precadvisor.core.units import format_bytes, join_words

_PLAIN = {"F64": "fp64", "F32": "fp32", "F16": "fp16", "BF16": "bf16", "I8": "int8", "F4": "fp4"}
_PLAIN |= dict.fromkeys(("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ"), "fp8")
_SCALES = r"(scales?(_inv|_2)?|qzeros|zero_point|g_idx|weight_shape|absmax|quant_map|quant_state\..*|\.SCB)$"

_Weights = tuple[str | None, float, bool]  # The precision, how many there are, and whether that is inferred.


def inspect_gguf(stream: BinaryIO) -> Inspection:
    """Report the precisions that a GGUF file stores its weights in."""
    gguf = read_gguf(stream)
    tensors = [tensor for tensor in gguf.tensors if tensor.values]
    weights = [(_gguf_precision(tensor), tensor.values, False) for tensor in tensors]
    findings = []
    if (parts := gguf.part[1]) > 1:
        message = f"It is one of {parts} parts of the model, and only its own tensors are counted."
        findings.append(Finding("one-part", "info", message))
    return _summarise_weights(
        "gguf", f"a {gguf.scheme} GGUF file" if tensors else "", tensors, weights, findings
    )


def _gguf_precision(tensor: Tensor) -> str | None:
    """Map a GGUF tensor's type to a precision, or to None for wide integers."""
    if tensor.type in _PLAIN or re.fullmatch(r"I\d+", tensor.type):
        return _PLAIN.get(tensor.type)
    return gguf_scheme(tensor.type, 8 * tensor.bytes / tensor.values).precision


def inspect_safetensors(stream: BinaryIO) -> Inspection:
    """Report the precisions that a safetensors file stores its weights in."""
    tensors = [tensor for tensor in read_safetensors(stream) if tensor.values]
    by_name = {tensor.name: tensor for tensor in tensors}
    weights = [_count_weights(tensor, by_name) for tensor in tensors]
    return _summarise_weights("safetensors", "a safetensors file", tensors, weights, [])


def _count_weights(tensor: Tensor, by_name: Mapping[str, Tensor]) -> _Weights:
    """Return a tensor's precision, its number of weights, and whether these are inferred.

    safetensors has no 4-bit integers. They are packed in wider ones, which we recognise by the tensor's name.
    """
    name, module = tensor.name, tensor.name.rpartition(".")[0]
    if re.search(_SCALES, name) and not (len(tensor.shape) == 1 and name.endswith(".scale")):
        return None, 0, False
    if tensor.type in ("I32", "U32") and name.endswith(("qweight", "weight_packed", ".weight")):
        zeros, scales = by_name.get(f"{module}.qzeros"), by_name.get(f"{module}.scales")
        packed = scales.values / zeros.values if zeros and scales else 8  # Zeros are packed as weights are.
        return "int8" if packed < 6 else "int4", packed * tensor.values, True
    if tensor.type == "U8" and f"{name}.absmax" in by_name:
        return "fp4" if f"{name}.quant_state.bitsandbytes__fp4" in by_name else "int4", 2 * tensor.bytes, True
    if tensor.type == "U8" and (name.endswith("blocks") or f"{module}.weight_scale" in by_name):
        return "fp4", 2 * tensor.bytes, True
    return _PLAIN.get(tensor.type), tensor.values, False


def _summarise_weights(
    kind: str, title: str, tensors: Sequence[Tensor], weights: Sequence[_Weights], findings: list[Finding]
) -> Inspection:
    """Build the report on a weights file: each precision's share of the weights, and the bits per weight.

    `weights` has each tensor's precision, weight count and whether those are inferred. `kind` is the file
    format, and `title` describes the file in the headline.
    """
    share = shares((precision, count) for precision, count, _ in weights)
    if not (top := dominant(share)):
        raise BadInput("it holds no weights in a type that we know")
    total, size = sum(count for precision, count, _ in weights if precision), sum(t.bytes for t in tensors)
    by_type: Counter[str] = Counter()
    for tensor in tensors:
        by_type[clean(tensor.type)[:20]] += tensor.bytes
    types = join_words(f"{name} {percent(held / size)}" for name, held in by_type.most_common(12))
    findings = [Finding("stored-types", "info", f"By bytes, its types are {types}."), *findings]
    if top in QUANTISED and PRECISIONS[top].bits < 8:
        message = "This is how the weights are stored. Most devices unpack them, and compute in 8 or 16 bits."
        findings.append(Finding("storage-only", "info", message))
    amount = f"{total / 1e9:.3g} billion" if total >= 1e9 else f"{total / 1e6:.3g} million"
    return Inspection(
        kind=kind,
        headline=f"It is {title} with {percent(share[top])} of its weights in {top}: "
        f"{amount} in {format_bytes(size)}, or {8 * size / total:.3g} bits each.",
        dominant_precision=top,
        share=share,
        share_of="weights",
        inferred=any(inferred for precision, _, inferred in weights if precision == top),
        layers=tuple(
            Layer(
                name=clean(tensor.name),
                type=clean(tensor.type),
                role="matrix" if precision and len(tensor.shape) > 1 else "other",
                precision=precision,
                inferred=inferred,
            )
            for tensor, (precision, _, inferred) in zip(tensors, weights, strict=True)
        ),
        findings=tuple(findings),
    )
