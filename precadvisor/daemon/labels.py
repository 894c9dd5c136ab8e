"""Node labels, as a feature file of Kubernetes' node-feature-discovery."""

import os
import time
from collections.abc import Mapping
from pathlib import Path

from precadvisor.advice.answer import Advice
from precadvisor.api.question import parse_question
from precadvisor.core.errors import BadInput
from precadvisor.core.precisions import PRECISIONS
from precadvisor.core.user_files import replace_file
from precadvisor.workloads.question import Question

_PREFIX = "feature.node.kubernetes.io/precadvisor."


def label_question() -> Question:
    """Return the query behind the Kubernetes node labels: the best precision for a 4096-cubed GEMM.

    At that size, kernel launch overhead does not affect the result.
    """
    return parse_question("gemm", shape=(4096, 4096, 4096))


def labels_of(advice: Advice) -> dict[str, str]:
    """Return Kubernetes node labels for the advice's device, such as fast-fp16 and gemm-precision.

    What is unknown has no label, and no text that a device reports is used in one.
    """
    device, best = advice.device, advice.best
    labels: dict[str, object] = {
        "device": device.kind,
        "fast-fp16": device.features.get("fast_fp16", device.features.get("fp16_arithmetic")),
        "tensor-cores": device.features.get("tensor_cores", device.features.get("matrix_units")),
    }
    labels |= {f"tensor-{p}": True for p in PRECISIONS if p in getattr(device, "tensor_precisions", ())}
    if best:
        labels |= {"gemm-precision": best.precision, "gemm-evidence": best.evidence}
    return {_PREFIX + name: str(value).lower() for name, value in labels.items() if value is not None}


def feature_file(labels: Mapping[str, str]) -> str:
    """Format Kubernetes node labels as the lines of a node-feature-discovery file."""
    return "".join(f"{name}={value}\n" for name, value in labels.items())


def write_labels(path: Path, labels: Mapping[str, str], *, lifetime: float | None = None) -> None:
    """Write Kubernetes node labels to a node-feature-discovery file, replacing it atomically.

    With `lifetime`, the labels expire after that many seconds.
    """
    text = feature_file(labels)
    if lifetime:
        expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + lifetime))
        text = f"# +expiry-time={expiry}\n{text}"
    if os.path.exists(path) and not os.path.isfile(path):
        raise BadInput(f"cannot write the labels to {path}: it is not a plain file")
    try:
        replace_file(path, text)
        path.chmod(0o644)
    except OSError as error:
        raise BadInput(f"cannot write the labels to {path}: {error.strerror}") from None
