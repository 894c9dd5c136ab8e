"""Reads verbose build logs: the only route on TensorRT 7 and 8.0."""

import io
import re
from collections.abc import Iterator
from typing import BinaryIO

from precadvisor.artifacts.files import decode_start, size_of
from precadvisor.artifacts.inspection import count
from precadvisor.artifacts.tensorrt.commands import FOR_LAYER_INFO, FOR_LOG
from precadvisor.artifacts.tensorrt.engine import Engine
from precadvisor.artifacts.tensorrt.layers import EngineTensor, RawLayer, check_layer_count, operand, type_in
from precadvisor.core.errors import BadInput
from precadvisor.core.reading import check_size, tidy_text
from precadvisor.core.results import Finding

LARGEST_BYTES = 2_000_000_000
LONGEST_LINE = 1_000_000
MOST_KERNELS = 1_000_000
_MOST_WRAPS = 40
_SMALLEST_UNIQUE_TACTIC = 0x10000  # Smaller ids are numbered afresh for each type of layer.

_ID = r"(0x[0-9a-fA-F]{1,16}|-?[0-9]{1,20})"
_LAYER = re.compile(r"\bLayer\((\w{1,100})\): ?")
_TACTIC = re.compile(rf", ?Tactic: ?{_ID}?")
# name[Half(1,3,8,8)] up to version 8, and name (Half[1,3,8,8]) later.
_TENSOR = re.compile(r"\[(\w{1,20})\(([-0-9, ]{0,200})\)\]|\((\w{1,20})\[([-0-9, ]{0,200})\]\)")
_KERNEL = re.compile(rf"Tactic Name: (\S{{1,1000}})(?: Tactic: {_ID})?")
_TIMED = re.compile(rf"Tactic: {_ID} [tT]ime")
_ALLOWED = re.compile(r"\] Precision: ([A-Z0-9+]{1,50})")
_NOT_NATIVE = re.compile(r"requested on hardware without native (FP16|INT8) support", re.IGNORECASE)
# The one-line form of `--dumpLayerInfo` and the engine inspector.
_DETAILED_TYPE = re.compile(r", LayerType: (\w{1,100})")
_DETAILED_TENSOR = re.compile(r"Dimensions: \[([-0-9, ]{0,200})\][^}]{0,200}?Data[tT]ype: ([^}]{1,200})")
_DETAILED_WEIGHTS = re.compile(r'Weights: \{"Type": "(\w{1,20})", "Count": [1-9]')
_DETAILED_KERNEL = re.compile(r"TacticName: ([^\s,]{1,1000})")


def read_log(stream: BinaryIO) -> Engine:
    """Read the layers of the last engine in a verbose build log."""
    check_size(size_of(stream), LARGEST_BYTES, "a log")
    start, log = decode_start(stream), _Log()
    stream.seek(0)
    with io.TextIOWrapper(stream, start.encoding, errors="replace") as text:
        for line in _unwrapped(_lines(text)):
            log.read(line)
    if not log.layers and '"Layers"' in start.text:
        raise BadInput("it has other text in front of its JSON; keep only the part from the opening brace")
    if not log.layers:
        raise BadInput(
            "it is text, but neither TensorRT layer information nor a log with layers under "
            f"'Engine Layer Information', which a verbose build prints as it ends. {FOR_LOG}"
        )
    return Engine("tensorrt-log", log.layers, tuple(log.findings()), log.allowed)


def _lines(text: io.TextIOBase) -> Iterator[str]:
    """Yield the log's non-empty lines, and reject any that is too long."""
    while line := text.readline(LONGEST_LINE + 1):
        if len(line) > LONGEST_LINE:
            raise BadInput(f"it has a line longer than the limit of {LONGEST_LINE:,} characters")
        if line != "\n":  # Line ends that were converted twice would part a kernel's name from its id.
            yield tidy_text(line.rstrip("\n"))


def _unwrapped(lines: Iterator[str]) -> Iterator[str]:
    """Yield the lines, rejoining any layer's line that a console or a paste has wrapped."""
    pending, wraps = "", 0
    for line in lines:
        starts_layer = "Layer(" in line and _LAYER.search(line) is not None
        if pending and (starts_layer or "Layer Information" in line):
            yield pending
            pending = ""
        if not pending and not starts_layer:
            yield line
            continue
        pending, wraps = pending + line, wraps + 1 if pending else 0
        if (pending.rstrip().endswith((")]", "])")) and "->" in pending) or wraps == _MOST_WRAPS:
            yield pending
            pending = ""
    yield pending


class _Log:
    """A line-by-line parser for a build log.

    Keeps the last engine's layers, and the kernel names that the timing runs gave earlier.
    """

    def __init__(self) -> None:
        """Start with no layers, build flags or kernel names read."""
        self.layers: list[RawLayer] = []
        self.allowed: tuple[str, ...] = ()
        self._engines = 0
        self._broken_lines = 0
        self._after_heading = False
        self._not_native: dict[str, None] = {}
        self._kernel_by_id: dict[int, str] = {}
        self._kernel_awaiting_id: str | None = None

    def read(self, line: str) -> None:
        """Parse one line, and record the layer, kernel name or build flag in it."""
        kernel, self._kernel_awaiting_id = self._kernel_awaiting_id, None
        if "Layer(" in line and (start := _LAYER.search(line)):
            self._add(self._brief_layer(start[1], line[start.end() :]))
        elif ", LayerType: " in line:
            self._add(_detailed_layer(line))
        elif "Layer Information" in line:
            self._engines += "Engine Layer Information" in line
            self._after_heading = True
        elif named := _KERNEL.search(line):
            if named[2]:
                self._name_kernel(named[2], named[1])
            else:  # Version 7 gives the id on the next line, with the time.
                self._kernel_awaiting_id = named[1]
        elif kernel and (timed := _TIMED.search(line)):
            self._name_kernel(timed[1], kernel)
        elif allowed := _ALLOWED.search(line):
            self.allowed = tuple(filter(None, map(type_in, allowed[1].split("+"))))
        elif "without native" in line and (missing := _NOT_NATIVE.search(line)):
            self._not_native[missing[1].upper()] = None

    def _add(self, layer: RawLayer | None) -> None:
        """Record a layer, or count an unreadable one. The first after a heading starts a new engine."""
        if self._after_heading:
            self.layers, self._broken_lines, self._after_heading = [], 0, False
        if layer is None:
            self._broken_lines += 1
        else:
            self.layers.append(layer)
            check_layer_count(len(self.layers))

    def _name_kernel(self, tactic: str, kernel: str) -> None:
        """Remember which kernel a tactic id stands for."""
        if (number := _tactic_number(tactic)) >= _SMALLEST_UNIQUE_TACTIC:
            self._kernel_by_id[number] = kernel
        if len(self._kernel_by_id) > MOST_KERNELS:
            raise BadInput(f"it names more kernels than the limit of {MOST_KERNELS:,}")

    def _brief_layer(self, kind: str, rest: str) -> RawLayer | None:
        """Parse a layer's name, kernel and tensors from `rest`, the log text after "Layer(kind):".

        Return None if the line is incomplete.
        """
        tactic = _TACTIC.search(rest)
        if tactic is None:
            return None
        inputs, outputs = _brief_tensors(rest[tactic.end() :])
        if not inputs and not outputs:
            return None
        kernel = self._kernel_by_id.get(_tactic_number(tactic[1])) if tactic[1] else None
        return RawLayer(rest[: tactic.start()], kind, inputs, outputs, tactic=kernel)

    def findings(self) -> Iterator[Finding]:
        """Yield notes on the log itself: TensorRT's warnings, extra engines and unreadable lines."""
        for precision in self._not_native:
            message = f"TensorRT warned that the GPU of this build has no native {precision} support."
            fix = "An engine is tuned to the GPU that builds it, so build on each target."
            yield Finding("precision-not-native", "warning", message, fix)
        if self._engines > 1:
            message = f"The log holds {self._engines} engines; this is the last. INT8 calibration adds one."
            yield Finding("several-engines", "info", message, "To see another, cut the log off after it.")
        if self._broken_lines:
            message = (
                f"Left out, being cut short or of an unknown form: {count(self._broken_lines, 'layer')}."
            )
            yield Finding("layers-unread", "warning", message, FOR_LAYER_INFO)


def _tactic_number(text: str) -> int:
    """Parse a tactic id, which is hexadecimal, or a signed decimal in older logs."""
    return int(text, 16 if text.startswith("0x") else 10) % 2**64


def _parse_dimensions(text: str) -> Iterator[int]:
    """Parse text such as "1,3,8,8"."""
    return map(int, re.findall(r"-?[0-9]+", text)[:16])


def _brief_tensors(text: str) -> tuple[list[EngineTensor], list[EngineTensor]]:
    """Parse "inputs -> outputs" into two lists of tensors.

    Names may hold arrows too, so only an arrow right after a tensor or the tactic counts.
    """
    inputs: list[EngineTensor] = []
    outputs: list[EngineTensor] = []
    side, position = inputs, 0
    for tensor in _TENSOR.finditer(text):
        if text[position : tensor.start()].lstrip(", ").startswith("->"):
            side = outputs
        side.append(operand(tensor[1] or tensor[3], _parse_dimensions(tensor[2] or tensor[4] or "")))
        position = tensor.end()
    return inputs, outputs


def _detailed_layer(line: str) -> RawLayer | None:
    """Parse a layer in the one-line form that `--dumpLayerInfo` prints."""
    kind = _DETAILED_TYPE.search(line)
    if kind is None:
        return None
    inputs, outputs = (
        [operand(tensor[2], _parse_dimensions(tensor[1])) for tensor in _DETAILED_TENSOR.finditer(side)]
        for side in line[kind.end() :].partition("Outputs: [")[::2]
    )
    weights, kernel = _DETAILED_WEIGHTS.search(line), _DETAILED_KERNEL.search(line)
    name = line[: kind.start()].partition("Name: ")[2]
    return RawLayer(
        name,
        kind[1],
        inputs,
        outputs,
        type_in(weights[1]) if weights else None,
        kernel[1] if kernel else None,
    )
