"""The JSON Schema of everything that is printed or served. pydantic writes it from the result classes."""

from dataclasses import fields
from functools import cache
from types import NoneType
from typing import TypedDict, get_type_hints

from pydantic import Field, create_model
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from precadvisor import Advice, Candidate, Comparison, Finding, Inspection, Profile, Sweep
from precadvisor.advice.sweeps.result import Ceiling, Point, Roofline, Rung, Stretch
from precadvisor.artifacts import Layer
from precadvisor.cli.doctor import Check
from precadvisor.core.devices import LIVE_FIELDS, NON_NVIDIA_FIELDS, NVIDIA_FIELDS, Cpu, Device, Gpu, Peak
from precadvisor.core.results import OnArrays, Step
from precadvisor.core.trial import Trial
from precadvisor.core.validation import map_types
from precadvisor.scripts.answer import ScriptAdvice, Site
from precadvisor.scripts.findings import LineFinding
from precadvisor.workloads import WORKLOADS

# The objects that the product writes as plain dictionaries. test_public_surface.py holds them to its output.


class Setting(TypedDict):
    library: str
    precision: str
    variant: str | None


class Workload(TypedDict):
    name: str
    shape: list[int]
    batch: int


class DeviceName(TypedDict):
    id: str
    kind: str
    name: str


class Library(TypedDict):
    version: str
    kinds: list[str]


class Devices(TypedDict):
    devices: list[Device]
    findings: list[Finding]


class RecordFile(TypedDict):
    path: str
    added: bool
    device: str | None
    workloads: int
    problem: str | None


class Records(TypedDict):
    files: list[RecordFile]


class Rule(TypedDict):
    id: str
    workloads: list[str]
    explanation: str
    fix: str | None
    source: str


class Rules(TypedDict):
    rules: list[Rule]


class Doctor(TypedDict):
    checks: list[Check]


class Cache(TypedDict):
    path: str
    devices: list[str]
    trials: int
    measurements: list[Trial]
    builds: int
    build_bytes: int
    findings: list[Finding]


class Labels(TypedDict):
    labels: dict[str, str]


class Measurement(TypedDict):
    device: str
    workload: Workload | None
    age_seconds: float


class Status(TypedDict):
    version: str
    ready: bool
    measuring: str | None
    queued: int
    devices: list[Device]
    measurements: list[Measurement]
    advice: list[Advice]
    findings: list[Finding]


class Problem(TypedDict):
    type: str
    title: str
    status: int
    detail: str


# By the command or route that gives each.
DOCUMENTS = {
    "recommend": Advice,
    "tune": Advice,
    "run": ScriptAdvice,
    "sweep": Sweep,
    "compare": Comparison,
    "probe": Profile,
    "inspect": Inspection,
    "devices": Devices,
    "records": Records,
    "rules": Rules,
    "doctor": Doctor,
    "cache": Cache,
    "labels": Labels,
    "/v1/status": Status,
}
_PARAMETERS = {
    field.name: {"model": str, "trained_in": str | None, "norm": str}.get(field.name, type(field.default))
    for kind in WORKLOADS.values()
    for field in fields(kind)
    if field.name not in ("shape", "batch")
}


class OtherGpu(Gpu):
    """The schema's name for the JSON of a GPU that is not NVIDIA's."""


# Where `to_dict` departs from its class.
_WRITTEN_AS = {
    Gpu: {"compute_capability": str},
    Advice: {"workload": Workload, "device": DeviceName},
    Sweep: {"workload": Workload, "device": DeviceName},
    Comparison: {"common": Setting | None},
    Profile: {"libraries": dict[str, Library | None], "trials": list[Trial]},
    Trial: {"workload": Workload, **get_type_hints(Setting), "version": str | None, "data_on": str},
}
_LEFT_OUT = {
    Advice: (
        "_handover",
        "_layout",
    ),
    Sweep: ("subject",),
    Gpu: NON_NVIDIA_FIELDS,
    OtherGpu: NVIDIA_FIELDS,
}
_OPTIONAL = {
    Workload: _PARAMETERS | {"model_digest": str | None},
    Cpu: {name: get_type_hints(Gpu)[name] for name in LIVE_FIELDS},
    Gpu: {"uuid": str | None, "source": str, "confirmed": bool},
    OtherGpu: {"source": str, "confirmed": bool},
    # An earlier release may have stored the trial, before a field existed.
    Trial: get_type_hints(Trial)
    | {"cast_from": str | None, "device": str, "sample": list[str], "fingerprint": str},
}

_GRADE = "measured, recorded or estimated"
# Every object, in the manual's order, with the fields that their names and types do not explain.
MEANINGS = {
    Advice: {
        "headline": "The answer, its speed-up, and any caveat",
        "complete": "False if a deadline or a fault cut the measuring short",
        "best": "The pick. Null if nothing meets the request",
        "baseline": "What you get by doing nothing",
        "best_by_library": "Each library's own pick",
        "candidates": "Every setting that was considered, so every precision appears",
        "snippet": "Code for the pick, which runs as printed",
        "metric": "The metric of the errors and the tolerance",
        "steps": "From `tune`, in running order. Otherwise empty",
        "usage": "The few lines of code that matter",
        "casts": "For numpy, cupy and torch, the type that `dtype` gives",
        "on_arrays": "By your arrays' type. For an operation: the question's `dtype`, or else fp32 and fp64. "
        "For a tuned function: fp32, if keeping its arguments in that is faster",
    },
    OnArrays: {
        "best": "What `function()` runs for such arrays. Its time includes every cast and scaling",
        "baseline": "The plain call in that type",
        "candidates": "The others that meet the request, fastest first and without their findings",
    },
    Candidate: {
        "overrides": "From `tune`: the steps that run in another precision, and theirs",
        "installed": "Null where it cannot be known",
        "status": "ok, unsupported, inaccurate or failed. `findings` says why",
        "evidence": f"Of `seconds`: {_GRADE}",
        "source": "Where a recorded or estimated time comes from",
        "seconds": "One warm call on the whole batch",
        "seconds_range": "For an estimate: low and high, meant to hold four times in five",
        "spread": "The interquartile range over the median",
        "first_call_seconds": "Planning, compiling and one call",
        "build_seconds": "Exporting, converting and compiling, when they were done",
        "memory_bytes": "The most that a model added while it was loaded and first run",
        "speedup": "Against the baseline",
        "speedup_range": "Low and high, where this time or the baseline's is an estimate",
        "error": "Relative L2 error. Null after an overflow",
        "error_data": "synthetic or sample",
        "noise_floor_db": "For FFTs",
        "safe_max_abs": "The input magnitude up to which FP16 cannot overflow",
        "scale": "The factor that prevents an overflow or underflow",
    },
    Step: {
        "name": "The variable that is assigned, the module's path or the ONNX node",
        "precision": "In the pick: the widest that the step uses",
        "max_abs": "The largest magnitude that it reaches on your samples",
        "problem": "Why it stays wide: overflow, underflow, absorption, cancellation, rounding or failed",
        "phase": "Where the problem shows: forward or, in a training step, also loss or backward",
    },
    Finding: {
        "rule": "The id of a rule, or an event such as `measurement-incomplete` or `device-assumed`",
        "severity": "info, warning or error",
    },
    Workload: {"model_digest": "Tells models of one name apart"},
    DeviceName: {"kind": "cpu, gpu (which is NVIDIA's), amd-gpu, intel-gpu, apple-gpu or other-gpu"},
    ScriptAdvice: {
        "seconds": "How long the script ran, without the watching",
        "speedup": "Projected for the whole program, with every change made",
        "complete": "False if the time ran out, or Ctrl-C ended the advice",
        "sites": "The hot places, slowest first",
    },
    Site: {
        "name": "The function, or the start of a statement at the top level",
        "line": "Its slowest line",
        "share": "Of the script's time, from 0 to 1",
        "precision": "What it really ran in",
        "activity": "What it did if it was not computing, such as reading files",
        "change": "Such as fp32 or bf16 autocast. Null if nothing should change",
        "speedup": "Measured on the code that was replayed, which may hold other sites",
        "advice": "From `tune` or `recommend`. Null if it was not replayed",
    },
    LineFinding: {},
    Sweep: {
        "varies": "shape or batch",
        "complete": "False if the deadline or a fault cut any size short",
        "rungs": "Smallest first",
        "stretches": "Runs of sizes with one answer",
        "roofline": "Null if the peaks are unknown",
    },
    Rung: {
        "size": "The longest side that grows, or the batch",
        "given": "The size asked about, or else the workload's default",
        "out_of_time": "No time was left for trials",
        "points": "The best of each precision",
    },
    Point: {"speedup_evidence": "The weaker of this time's grade and the baseline's"},
    Stretch: {
        "first": "An index into `rungs`",
        "last": "An index into `rungs`, inclusive",
        "evidence": "The number of sizes with each grade",
        "safe_max_abs": "For FP16: the input magnitude that is safe at all its sizes",
        "flip": "Whether the answer flips at its first size",
        "near_tie": "The answer from before, if that is within 10% at all its sizes. Then it is no flip",
    },
    Roofline: {},
    Ceiling: {},
    Comparison: {
        "advice": "One for each device. Groups of daemons come last",
        "common": "The best setting common to all",
        "urls": "For each answer, the equal daemons that it stands for",
    },
    Setting: {},
    Profile: {
        "versions": "Of precadvisor and Python, and the system's name",
        "libraries": "Null for one that is not installed",
        "trials": "All trials but those on your own data",
    },
    Device: {
        "features": "Null where a feature cannot be known",
        "memory_sizes_bytes": "Where `memory_bytes` is assumed from the name: the sizes that it may have",
    },
    Cpu: {"threads": "What the process may use, after affinity and quotas"},
    Gpu: {
        "cuda_version": "The newest CUDA that the driver supports",
        "utilisation": "From 0 to 1",
        "uuid": "Never in a profile or the status",
        "source": "Of a product's figures, in `precadvisor devices`",
        "confirmed": "Whether that source was checked",
    },
    OtherGpu: {
        "gfx_target": "AMD's name for the instruction set",
        "compute_units": "AMD's compute units, Intel's Xe cores or Apple's GPU cores",
        "api": "The API through which it was found: Vulkan, Metal or D3D12",
        "adapter": "Its index among WebGPU's adapters",
        "torch_device": "What PyTorch calls it",
    },
    Peak: {
        "unit": "vector or matrix",
        "threads": "Null on a GPU",
        "ops_per_second": "A multiply-add is two",
        "native": "False if it is emulated",
        "lower_bound": "The device has a faster instruction than the one that was timed",
    },
    Library: {"kinds": "The devices that this build can use: cpu, gpu"},
    Trial: {
        "seconds": "For the whole workload, scaled up if only `part` ran",
        "copy_seconds": "The share of `seconds` spent on copies to and from the GPU",
        "part_reason": "memory or time",
        "scaled_error": "The error once the first operand is multiplied by `scale`",
        "device": "Its id, in a profile",
        "sample": "Digests of your own data",
    },
    Inspection: {
        "kind": "tensorrt-layers, tensorrt-log, onnx, elf, gguf or safetensors",
        "dominant_precision": "The one with the largest share",
        "share": "Fractions, by precision",
        "share_of": "time, layers, matrix layers, instructions or weights",
        "inferred": "Most of the dominant share is inferred",
        "tensor_core_share": "TensorRT only. A lower bound: it counts kernels named for tensor cores",
        "reformat_time_share": "TensorRT only",
        "fp16_arithmetic": "Compiled code only: native, emulated or mixed",
    },
    Layer: {
        "role": "matrix, compute, reformat or other",
        "inferred": "The file suggests this precision, but does not state it",
        "instructions": "The number of arithmetic instructions in a function",
    },
    Devices: {},
    Records: {},
    RecordFile: {"added": "Yours, and not built in", "problem": "Why it is not used"},
    Rules: {},
    Rule: {"workloads": "The workload families that it applies to. Empty for all"},
    Doctor: {},
    Check: {"status": "found, missing or broken"},
    Cache: {"devices": "The names of the devices that have been probed"},
    Labels: {},
    Status: {
        "ready": "Whether the devices are known",
        "measuring": "What is being worked on",
        "queued": "How many jobs wait",
        "devices": "With clock, power, temperature, utilisation and throttling read every 2 s",
        "measurements": "Each device's peaks, and its 100 latest workloads",
        "advice": "The answers to the standing workloads, in the config's order",
    },
    Measurement: {"workload": "Null for the device's peaks"},
    Problem: {"detail": "The cause"},
}


@cache
def _model(kind):
    """Build the pydantic model of what `to_dict` writes for a class."""
    optional = _OPTIONAL.get(kind, {})
    versioned = {"schema_version": int} if kind in DOCUMENTS.values() else {}
    own = get_type_hints(kind)
    if issubclass(kind, Device):
        own = {field.name: own[field.name] for field in fields(kind)}
    hints = versioned | own | _WRITTEN_AS.get(kind, {}) | optional
    assert MEANINGS[kind].keys() <= hints.keys(), f"{kind.__name__} has lost a field that is described"
    model_fields = {}
    for name, hint in hints.items():
        if name not in _LEFT_OUT.get(kind, ()):
            default = {"default_factory": NoneType} if name in optional else {}
            field = Field(description=MEANINGS[kind].get(name), **default)
            model_fields[name] = map_types(hint, _written_type), field
    return create_model(kind.__name__, **model_fields)


def _written_type(kind):
    if kind is Device:
        return _model(Cpu) | _model(Gpu) | _model(OtherGpu)
    return _model(kind) if kind in MEANINGS else kind


class _WithoutFieldTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema):
        return False


def schema():
    """Return the JSON Schema, with its objects in the manual's order."""
    models = [(_model(kind), "validation") for kind in MEANINGS]
    objects = models_json_schema(models, schema_generator=_WithoutFieldTitles)[1]["$defs"]
    assert len(objects) == len(MEANINGS), "an object is not in MEANINGS"
    return {
        "$schema": GenerateJsonSchema.schema_dialect,
        "description": "Refer to one of precadvisor's documents in $defs. Later releases may add fields.",
        "$defs": {kind.__name__: objects[kind.__name__] for kind in MEANINGS},
    }
