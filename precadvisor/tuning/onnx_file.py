"""An ONNX file as the search sees it. Its steps are its nodes."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from precadvisor.artifacts.onnx_weights import load_with_weights
from precadvisor.backends import backend_of
from precadvisor.core.errors import BadInput
from precadvisor.core.precisions import unit_roundoff
from precadvisor.core.setting import Setting
from precadvisor.core.units import describe_exception, join_words, printable
from precadvisor.libraries.onnxruntime import LIBRARY
from precadvisor.libraries.onnxruntime.imitation import widened
from precadvisor.libraries.onnxruntime.mixed import MixedGraph
from precadvisor.libraries.onnxruntime.sessions import host_session, import_quietly
from precadvisor.runners.network import Quantisation
from precadvisor.runners.nvidia import ordinal
from precadvisor.tuning import arrays
from precadvisor.tuning.diagnosis import Symptoms
from precadvisor.tuning.job import Job, ModelNeeds, ValueRange
from precadvisor.tuning.models import ModelSubject, question_of
from precadvisor.tuning.original import check_repeatable, outputs_of
from precadvisor.tuning.samples import Call
from precadvisor.tuning.subject import WATCHED_CALLS, Built, Plan

_WATCHED_BYTES = 2**29  # Of tensors at once.
_LARGEST_BYTES = 2**31 - 2**24  # In FP32. A graph is handed to the runtime in one piece.


class OnnxSubject(ModelSubject):
    kind, library = "onnx", LIBRARY.name
    runs_as_planned = False

    def __init__(self, job: Job, calls: Sequence[Call]) -> None:
        super().__init__(job)
        self.name = printable(os.path.basename(job.target))
        try:
            self._graph = graph = MixedGraph(_loaded(job.target))
        except BadInput:
            raise
        except Exception as error:  # Nodes that feed each other, or tensors whose bytes don't suit them.
            raise BadInput(f"{self.name} is not a valid model: {describe_exception(error)}") from None
        if not graph.nodes:
            raise BadInput(f"{self.name} has no node that computes in fp32 or fp16")
        self.names, self._nodes = list(graph.nodes), list(graph.nodes.values())
        self.texts = [node.op_type for node in self._nodes]
        self._lowerable = {p: set(graph.lowerable(p)) for p in ("fp16", "int8")}
        halved = set(graph.halved)
        self.own = tuple("fp16" if name in halved else "fp32" for name in self.names)
        self.widest = ("fp32",) * len(self.names)
        self.calls = [self._fed(call, number) for number, call in enumerate(calls)]
        counts = [job.device.threads, job.device.cores] if job.at_hand else []
        self._threads = min(filter(None, counts), default=0)  # It would overshoot a container's quota.
        self._imitation = lru_cache(2)(self._imitated)
        self._references: dict[int, Sequence[Any]] = {}
        check_repeatable(
            self.name, list(self.reference(0)), list(self.outputs(self.widest, 0)), job.tolerance
        )
        self._tensors = list(
            dict.fromkeys(n for node in self._nodes for n in (*node.input, *node.output) if n in graph.floats)
        )
        self._ranges: dict[str, ValueRange] = defaultdict(ValueRange)
        self._sketches: dict[str, Any] = {}
        for name, values in self._watched(self.widest, len(self.calls[:WATCHED_CALLS])):
            self._ranges[name] = arrays.joined(self._ranges[name], arrays.spread_of(values, masks=True))
            self._sketches.setdefault(name, arrays.sketch(values))
        self.spreads = [max(self._ranges[name] for name in node.output) for node in self._nodes]

    def _fed(self, call: Call, number: int) -> Call:
        """By name, and in the file's own types. Arrays without names fill its inputs in order."""
        wanted = {info.name: info.type.tensor_type.elem_type for info in self._graph.inputs}
        given = (
            dict(zip((name for name in wanted if name not in call.kwargs), call.args, strict=False))
            | call.kwargs
        )
        if len(call.args) > len(wanted) or not wanted.keys() <= given.keys():
            raise BadInput(
                f"sample {number + 1} must give the model's inputs: {printable(join_words(wanted))[:200]}"
            )
        types = {
            name: np.float16 if name in self._graph.halves else onnx.helper.tensor_dtype_to_np_dtype(dtype)
            for name, dtype in wanted.items()
        }
        return Call((), {name: np.asarray(arrays.on_host(given[name]), types[name]) for name in wanted})

    def _model(self, plan: Plan, **how: Any) -> Any:
        return self._graph.model({n: p for n, p in zip(self.names, plan, strict=True) if p != "fp32"}, **how)

    def _imitated(self, plan: Plan, also: Sequence[str] = ()) -> Any:
        return host_session(self._model(plan, imitated=True, also=also), self._threads)

    def _widened(self, call: int) -> dict[str, Any]:
        return widened(self.calls[call].kwargs)

    def _watched(self, plan: Plan, calls: int = 1) -> Iterator[tuple[str, Any]]:
        """Every tensor's values. The first few show how many more fit in memory at once."""
        left = []
        for name in self._tensors:
            if name in self.calls[0].kwargs:
                yield from ((name, self._widened(call)[name]) for call in range(calls))
            elif (constant := self._graph.constant(name)) is not None:
                yield name, constant
            else:
                left.append(name)
        count = 64
        while left:
            some, left, largest = left[:count], left[count:], 1
            session = self._imitated(plan, some)
            for call in range(calls):
                results = session.run(some, self._widened(call))
                largest = max(largest, sum(values.nbytes for values in results) // len(some))
                yield from zip(some, results, strict=True)
            count = max(_WATCHED_BYTES // largest, 16)

    def gains_from(self, precision: str) -> bool:
        """Its CPU provider computes FP16 in FP32, and its INT8 products are for CPUs."""
        on_host = not backend_of(self.job.device).accelerator
        return precision == "fp32" or (
            on_host if precision == "int8" else not on_host and super().gains_from(precision)
        )

    def reference(self, call: int) -> Sequence[Any]:
        if call not in self._references:
            try:
                self._references[call] = self.outputs(self.widest, call)
            except ImportError:
                raise BadInput(
                    f"tuning an ONNX file needs {LIBRARY.title}: {LIBRARY.install_command(self.job.device)}"
                ) from None
            except Exception as error:
                raise BadInput(
                    f"{self.name} does not run on sample {call + 1}: {describe_exception(error)}"
                ) from None
        return self._references[call]

    def outputs(self, plan: Plan, call: int) -> Sequence[Any]:
        return outputs_of(self._imitation(plan).run(None, self._widened(call)))

    def lowerable(self, precision: str) -> list[int]:
        return [part for part, name in enumerate(self.names) if name in self._lowerable.get(precision, ())]

    def symptoms(self, plan: Plan | None, call: int = 0) -> Mapping[int, Symptoms]:
        errors: dict[str, float] = defaultdict(float)
        quantised = "int8" in (plan or ())  # Its ranges say enough.
        for name, values in self._watched(plan) if plan and not quantised else ():
            errors[name] = arrays.distance(self._sketches[name], arrays.sketch(values))
        found, floor = {}, max(map(unit_roundoff, plan or self.own))
        for part, node in enumerate(self._nodes):
            given, error = (max(errors[name] for name in names) for names in (node.input, node.output))
            found[part] = Symptoms(
                self.spreads[part],
                max(self._ranges[name] for name in node.input[: 1 if quantised else None]),
                error,
                error / max(given, floor) if given < math.inf else 1,
                subtracts=node.op_type in ("Sub", "Add"),
                accumulates=node.op_type in ("ReduceSum", "ReduceMean", "CumSum"),
                periodic=node.op_type in ("Sin", "Cos"),
            )
        return found

    def build(self, plan: Plan) -> Built:
        onnxruntime = import_quietly()
        options, device = onnxruntime.SessionOptions(), self.job.device
        options.log_severity_level, options.intra_op_num_threads = 4, self._threads
        options.add_session_config_entry("session.force_spinning_stop", "1")
        providers: list[Any] = ["CPUExecutionProvider"]
        if self.job.at_hand and device.id.startswith("cuda:"):
            providers = [("CUDAExecutionProvider", {"device_id": ordinal(device)})]
        model = _loaded(self.job.target) if plan == self.own else self._model(plan)
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=providers)
        if self.job.at_hand and backend_of(device).accelerator and len(session.get_providers()) < 2:
            raise BadInput(f"this {LIBRARY.title} cannot use {device.id}; ask for cpu, or name the device")
        return Built(lambda call: session.run(None, call.kwargs))

    def setting(self, plan: Plan) -> Setting:
        setting = super().setting(plan)
        return setting._replace(options=(Quantisation.DYNAMIC,)) if setting.precision == "int8" else setting

    def needs(self) -> ModelNeeds:
        return ModelNeeds(
            question_of(self.job, Path(self.job.target), self.calls, convolutional="Conv" in self.texts)
        )


def _loaded(path: str) -> Any:
    model = load_with_weights(path)
    if sum(len(tensor.raw_data) for tensor in model.graph.initializer) > _LARGEST_BYTES:
        raise BadInput(
            f"the weights of {printable(os.path.basename(path))} are over the limit of 2 GB for tuning"
        )
    return model
