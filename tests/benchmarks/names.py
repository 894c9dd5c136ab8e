"""How well names and captures resolve, and how near the predicted peaks are to measured ones.

python tests/benchmarks/names.py [FOLDER]

The folder holds third-party data that is kept outside the repository:
gpu_names.txt, measured_peaks.csv, nvidia-smi/.
"""

import csv
import statistics
import sys
from pathlib import Path

from precadvisor.catalog.facts.gpus import products
from precadvisor.catalog.targets import resolve_name, resolve_target
from precadvisor.core.devices import has_cuda
from precadvisor.core.errors import BadInput

CAPTURES = Path(__file__).parents[3] / "shared" / "captures"


def labelled_names(folder: Path) -> list[tuple[str, str]]:
    """Each name with its compute capability, which is empty where the list gives none."""
    lines = (folder / "gpu_names.txt").read_text(encoding="utf-8").splitlines()
    rows = [line.split("\t") for line in lines if not line.startswith("#")]
    return [(name, stated or inferred) for name, stated, _, inferred, *_ in rows]


def outcome(name: str, capability: str) -> str:
    try:
        target = resolve_name(name)
    except BadInput:
        return "refused"
    gpu = target.profile.devices[0]
    if not has_cuda(gpu) or capability not in ("", gpu.compute_capability):
        return "wrong"
    return (
        "by family" if any(finding.rule == "device-family" for finding in target.findings) else "by product"
    )


def peak_ratios(folder: Path) -> dict[str, list[tuple[float, str]]]:
    """Predicted over measured, for the clpeak runs on products that the database lists."""
    ratios: dict[str, list[tuple[float, str]]] = {"fp32_gflops": [], "fp64_gflops": [], "bandwidth_gbs": []}
    with (folder / "measured_peaks.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            if not row["method"].startswith("clpeak") or outcome(row["device"], "") != "by product":
                continue
            gpu = resolve_name(row["device"]).profile.devices[0]
            predicted = (
                gpu.peak("fp32").ops_per_second,
                gpu.peak("fp64").ops_per_second,
                gpu.bandwidth_bytes_per_second,
            )
            for column, value in zip(ratios, predicted, strict=True):
                ratios[column].append((value / 1e9 / float(row[column]), row["device"]))
    return ratios


def main() -> None:
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else CAPTURES
    if not folder.is_dir():
        sys.exit(f"{folder} is not a folder")
    print(
        f"products: {len(products('gpu'))}, confirmed: {sum(p.confirmed for p in products('gpu').values())}"
    )

    for title, labelled in (("names with a capability", True), ("names without one", False)):
        results = {name: outcome(name, cc) for name, cc in labelled_names(folder) if bool(cc) == labelled}
        print(f"{title}: {len(results)}")
        for kind in ("by product", "by family", "refused", "wrong"):
            names = [name for name, result in results.items() if result == kind]
            print(f"  {kind}: {len(names)}", *([] if kind == "by product" else names), sep="\n    ")

    print("captures:")
    for path in sorted((folder / "nvidia-smi").iterdir()):
        try:
            gpus = resolve_target(str(path)).profile.devices
            print(f"  {path.name}: {'; '.join(f'{gpu.name}, {gpu.compute_capability}' for gpu in gpus)}")
        except BadInput as error:
            print(f"  {path.name}: refused: {error}")

    print("predicted over measured:")
    for column, pairs in peak_ratios(folder).items():
        ratios = [ratio for ratio, _ in pairs]
        far = ", ".join(f"{name} {ratio:.2f}" for ratio, name in sorted(pairs) if abs(ratio - 1) > 0.15)
        near = sum(abs(ratio - 1) <= 0.15 for ratio in ratios)
        print(
            f"  {column}: median {statistics.median(ratios):.2f}, {near} of {len(ratios)} within 15%; {far}"
        )


if __name__ == "__main__":
    main()
