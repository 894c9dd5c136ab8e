"""`precadvisor inspect`."""

import sys
from typing import Annotated

import typer

from precadvisor import artifacts
from precadvisor.artifacts.inspection import Inspection, Layer, percent, shorten
from precadvisor.cli.output import (
    JsonFlag,
    bold,
    finding_lines,
    join_blocks,
    json_text,
    paragraph,
    progress_line,
    table,
)
from precadvisor.core.precisions import parse_precision
from precadvisor.core.units import format_seconds, printable

_MOST_ROWS = 200


def inspect(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="TensorRT layer information or build log; an ONNX, GGUF, safetensors or ELF file.",
        ),
    ],
    times: Annotated[
        str | None,
        typer.Option(
            "--times", metavar="FILE", help="From `trtexec --exportProfile`: weights layers by time."
        ),
    ] = None,
    expect: Annotated[
        str | None,
        typer.Option("--expect", metavar="PRECISION", help="Exit with 1 unless this precision dominates."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Say what precision an engine, a model or a compiled library really runs in."""
    expected = None if expect is None else parse_precision(expect)
    with progress_line() as progress:
        if progress:
            progress(f"Reading {file}")
        inspection = artifacts.inspect(file, times=times)
    print(json_text(inspection) if as_json else render_inspection(inspection))
    if expected and expected != inspection.dominant_precision:
        found = inspection.dominant_precision or "unknown"
        print(f"precadvisor: expected {expected}, but the dominant precision is {found}", file=sys.stderr)
        raise typer.Exit(1)


def render_inspection(inspection: Inspection) -> str:
    """Format an inspection for the terminal."""
    share = [(precision, percent(fraction)) for precision, fraction in inspection.share.items()]
    blocks = [
        [bold(printable(inspection.headline))],
        table([("precision", f"share of {inspection.share_of}"), *share], "  ") if share else [],
        finding_lines(inspection.findings),
        _layers(inspection),
    ]
    return join_blocks(blocks)


def _layers(inspection: Inspection) -> list[str]:
    """Return the table of the most important layers, in their own order, with a legend."""
    layers = [layer for layer in inspection.layers if layer.role != "other" or layer.seconds]
    if not layers:
        return []
    if inspection.share_of == "weights":  # A model has hundreds, and they are much alike.
        return [f"--json lists its {len(inspection.layers):,} tensors."]
    ranked = sorted(range(len(layers)), key=lambda index: _interest(layers[index]), reverse=True)
    shown = [layers[index] for index in sorted(ranked[:_MOST_ROWS])]
    heading = ("precision", "time", "instructions", "tensor cores", "type", "name", "")
    lines = table([heading, *map(_row, shown)], "  ")
    legend = ["~ marks what is inferred."] if any(layer.inferred for layer in shown) else []
    if hidden := len(inspection.layers) - len(shown):
        legend.append(f"--json lists {hidden:,} more.")
    return [*lines, "", paragraph(" ".join(legend))] if legend else lines


def _interest(layer: Layer) -> tuple[float, bool, bool, int]:
    """Return a sort key that is highest for the layers most worth showing."""
    return layer.seconds or 0, layer.role == "matrix", layer.note is not None, layer.instructions or 0


def _row(layer: Layer) -> tuple[str, ...]:
    """Format a layer's precision, time, tensor-core use, type and name as the cells of a table row."""
    return (
        ("~" if layer.inferred else "") + (layer.precision or ("?" if layer.role == "compute" else "-")),
        format_seconds(layer.seconds) if layer.seconds else "",
        str(layer.instructions or ""),
        {True: "yes", False: "no", None: ""}[layer.tensor_cores],
        shorten(layer.type, 25),
        shorten(layer.name, 45),
        layer.note or "",
    )
