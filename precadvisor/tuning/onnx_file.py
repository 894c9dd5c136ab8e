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

from precadvisor.arrays.values import to_numpy
from precadvisor.artifacts.onnx_weights import load_with_weights
from precadvisor.backends import backend_of
from precadvisor.core.errors import BadInput
from precadvisor.core.precisions import unit_roundoff
from precadvisor.core.setting import Setting
from precadvisor.core.units import describe_exception, join_words, printable
from precadvisor.libraries.onnxruntime import LIBRARY
from precadvisor.libraries.onnxruntime.imitation import widened
from precadvisor.libraries.onnxruntime.mixed import MixedGraph
from precadvisor.libraries.onnxruntime.sessions import host_session
from precadvisor.runners.network import Quantisation
from precadvisor.tuning.diagnosis import Symptoms
from precadvisor.tuning.models import TunableModel, race_question
from precadvisor.tuning.original import check_repeatable, copy_outputs
from precadvisor.tuning.ranges import Sketch, ValueRange, merge_ranges, range_of, sketch, sketch_error
from precadvisor.tuning.report import ModelSource
from precadvisor.tuning.request import TuningRequest
from precadvisor.tuning.samples import SampleCall
from precadvisor.tuning.tunable import WATCHED_SAMPLES, Outputs, PrecisionMix

_WATCHED_BYTES = 2**29  # Of tensors at once.
_LARGEST_BYTES = 2**31 - 2**24  # In FP32. A graph is handed to the runtime in one piece.


class TunableOnnx(TunableModel):
    """An ONNX file. The search emulates its mixes on the CPU, and the race of runtimes times them."""

    kind, library = "onnx", LIBRARY.name

    def __init__(self, request: TuningRequest, calls: Sequence[SampleCall]) -> None:
        """Load and validate the model, check that it is repeatable, and record each tensor's range."""
        super().__init__(request)
        self._path = os.fsdecode(request.target)
        self.name = printable(os.path.basename(self._path))
        try:
            self._graph = graph = MixedGraph(_load_model(self._path))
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
        self.original = tuple("fp16" if name in halved else "fp32" for name in self.names)
        self.widest = ("fp32",) * len(self.names)
        self.calls = [self._as_feeds(call, number) for number, call in enumerate(calls)]
        counts = [request.device.threads, request.device.cores] if request.is_local else []
        self._threads = min(filter(None, counts), default=0)  # It would overshoot a container's quota.
        self._cached_session = lru_cache(2)(self._emulating_session)
        self._references: dict[int, Outputs] = {}
        check_repeatable(
            self.name, list(self.reference(0)), list(self.outputs(self.widest, 0)), request.tolerance
        )
        self._tensors = list(
            dict.fromkeys(n for node in self._nodes for n in (*node.input, *node.output) if n in graph.floats)
        )
        self._ranges: dict[str, ValueRange] = defaultdict(ValueRange)
        self._sketches: dict[str, Sketch] = {}
        for name, values in self._tensor_values(self.widest, len(self.calls[:WATCHED_SAMPLES])):
            self._ranges[name] = merge_ranges(self._ranges[name], range_of(values, masks=True))
            self._sketches.setdefault(name, sketch(values))
        self.ranges = [max(self._ranges[name] for name in node.output) for node in self._nodes]

    def _as_feeds(self, call: SampleCall, number: int) -> SampleCall:
        """Return a call's arrays by input name, in the file's dtypes. Unnamed ones go in order."""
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
        return SampleCall((), {name: np.asarray(to_numpy(given[name]), types[name]) for name in wanted})

    def _emulating_session(self, mix: PrecisionMix, also: Sequence[str] = ()) -> Any:
        """Return a CPU ONNX Runtime session that emulates the per-node precisions in `mix` by rounding.

        The tensors named in `also` become extra outputs.
        """
        lowered = {name: p for name, p in zip(self.names, mix, strict=True) if p != "fp32"}
        return host_session(self._graph.model(lowered, imitated=True, also=also), self._threads)

    def _fp32_feeds(self, sample: int) -> dict[str, Any]:
        """Return a sample's arrays with FP16 widened to FP32, as an emulating session takes them."""
        return widened(self.calls[sample].kwargs)

    def _tensor_values(self, mix: PrecisionMix, samples: int = 1) -> Iterator[tuple[str, Any]]:
        """Run the first `samples` inputs in the per-node precisions of `mix`, and yield each tensor by name.

        The (name, values) pairs are computed a few at a time, to limit the memory used.
        """
        left = []
        for name in self._tensors:
            if name in self.calls[0].kwargs:
                yield from ((name, self._fp32_feeds(sample)[name]) for sample in range(samples))
            elif (constant := self._graph.constant(name)) is not None:
                yield name, constant
            else:
                left.append(name)
        count = 64
        while left:
            some, left, largest = left[:count], left[count:], 1
            session = self._emulating_session(mix, some)
            for sample in range(samples):
                results = session.run(some, self._fp32_feeds(sample))
                largest = max(largest, sum(values.nbytes for values in results) // len(some))
                yield from zip(some, results, strict=True)
            count = max(_WATCHED_BYTES // largest, 16)

    def gains_from(self, precision: str) -> bool:
        """Return whether the precision may save time. On a CPU that is INT8, and on a GPU it is FP16."""
        on_cpu = not backend_of(self.request.device).accelerator
        if precision == "int8":
            return on_cpu
        return precision == "fp32" or (not on_cpu and super().gains_from(precision))

    def reference(self, sample: int) -> Outputs:
        """Return a sample's outputs with every node in FP32. Raise `BadInput` if the file does not run."""
        if sample not in self._references:
            try:
                self._references[sample] = self.outputs(self.widest, sample)
            except ImportError:
                command = LIBRARY.install_command(self.request.device)
                raise BadInput(f"tuning an ONNX file needs {LIBRARY.title}: {command}") from None
            except Exception as error:
                raise BadInput(
                    f"{self.name} does not run on sample {sample + 1}: {describe_exception(error)}"
                ) from None
        return self._references[sample]

    def outputs(self, mix: PrecisionMix, sample: int) -> Outputs:
        """Return a sample's outputs, with each node's values rounded to its precision in the mix."""
        return copy_outputs(self._cached_session(mix).run(None, self._fp32_feeds(sample)))

    def lowerable(self, precision: str) -> list[int]:
        """Return the indices of the graph's nodes that can run in the precision."""
        return [part for part, name in enumerate(self.names) if name in self._lowerable.get(precision, ())]

    def symptoms(self, mix: PrecisionMix | None, sample: int = 0) -> Mapping[int, Symptoms]:
        """Return each node's value range, and its error on the first sample in the precisions of `mix`.

        No error is measured if `mix` is None or contains INT8.
        """
        errors: dict[str, float] = defaultdict(float)
        quantised = "int8" in (mix or ())  # Its ranges say enough.
        for name, values in self._tensor_values(mix) if mix and not quantised else ():
            errors[name] = sketch_error(self._sketches[name], sketch(values))
        found, floor = {}, max(map(unit_roundoff, mix or self.original))
        for part, node in enumerate(self._nodes):
            given, error = (max(errors[name] for name in names) for names in (node.input, node.output))
            found[part] = Symptoms(
                self.ranges[part],
                max(self._ranges[name] for name in node.input[: 1 if quantised else None]),
                error,
                error / max(given, floor) if given < math.inf else 1,
                subtracts=node.op_type in ("Sub", "Add"),
                accumulates=node.op_type in ("ReduceSum", "ReduceMean", "CumSum"),
                periodic=node.op_type in ("Sin", "Cos"),
            )
        return found

    def setting(self, mix: PrecisionMix) -> Setting:
        """Summarise per-node precisions as a `Setting`: the lowest, with the wider nodes as overrides.

        An INT8 setting always uses dynamic quantisation.
        """
        setting = super().setting(mix)
        return setting._replace(options=(Quantisation.DYNAMIC,)) if setting.precision == "int8" else setting

    def context(self) -> ModelSource:
        """Return the `Question` with which the caller's process times the ONNX file in each runtime."""
        return ModelSource(
            race_question(self.request, Path(self._path), self.calls, convolutional="Conv" in self.texts)
        )


def _load_model(path: str) -> onnx.ModelProto:
    """Load an ONNX file with its weights. Raise `BadInput` if it is too large to tune."""
    model = load_with_weights(path)
    if sum(len(tensor.raw_data) for tensor in model.graph.initializer) > _LARGEST_BYTES:
        raise BadInput(
            f"the weights of {printable(os.path.basename(path))} are over the limit of 2 GB for tuning"
        )
    return model
