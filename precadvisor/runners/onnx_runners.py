"""What the libraries that take an ONNX file share. A torch module reaches them through one export."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from precadvisor.core.devices import has_fast
from precadvisor.core.errors import Error
from precadvisor.core.setting import Setting
from precadvisor.runners.base import Run, TrialInputs
from precadvisor.runners.network import Arguments, NetworkRunner
from precadvisor.runners.templates import Snippet

MODEL_FILE = "model.onnx"
_LARGEST_IN_ONE_FILE = 4e8  # Weights. Protobuf stops at 2 GB.
SMALLEST_EXTERNAL_BYTES = 1024  # Smaller tensors may be shapes, which must stay in the graph.

Feeds = dict[str, Any]


class OnnxRunner(NetworkRunner):
    @property
    def needs_export(self) -> bool:
        return self.workload.model.path is None

    @property
    def needs_copy(self) -> bool:
        from precadvisor.workloads.models.onnx_file import has_linked_weights

        return bool(self.workload.model.weight_files) and has_linked_weights(self.workload.model)

    def copy_file(self, folder: Path) -> None:
        from precadvisor.artifacts.onnx_weights import load_with_weights

        self.save_onnx(load_with_weights(self.source), folder / MODEL_FILE)

    def naming_the_file(self, snippet: Snippet) -> Snippet:
        """Add the model's path, and have the snippet copy weights that are behind a link."""
        linked = self.needs_copy and not self.exported
        values = {"path": repr(self.onnx_path), "weight_files": repr(list(self.workload.model.weight_files))}
        return snippet.adding(*(["linked"] if linked else []), **values)

    def can_try(self, setting: Setting) -> bool:
        network = self.workload
        return bool(network.model.recipe) and not (network.model.obstacle or network.generating)

    @property
    def source(self) -> Path:
        return self.exported / MODEL_FILE if self.exported else Path(self.workload.model.path or "")

    def source_key(self, setting: Setting, data: object) -> object:
        """For `build_key`. An export's folder is named after all that it depends on."""
        origin = self.exported.name if self.exported else self.workload.model.digest
        return origin, self.calibrates(setting) and data, self.seven_bits

    @property
    def threads(self) -> int:
        """Runtimes count the host's cores, and overshoot a container's quota. 0 leaves it to them."""
        return int(min(self.device.threads or 0, self.device.cores or 2**16))

    @property
    def seven_bits(self) -> bool:
        """Without VNNI, x86 adds pairs of products in 16 bits, and saturates on weights of eight."""
        return self.device.architecture == "x86_64" and not has_fast(self.device, "int8")

    @cached_property
    def signature(self) -> Any:
        import onnx

        from precadvisor.runners.signature import Parameter, Signature

        if self.exported and self.needs_export:
            return Signature.read(self.exported)
        graph = onnx.load(self.source, "protobuf", load_external_data=False).graph
        shapes = {given.name: given.type.tensor_type for given in graph.input}
        parameters = []
        for name, item, dtype in self.workload.model.inputs:
            known = shapes[name].HasField("shape")
            sizes = [d.dim_value if d.dim_value > 0 else None for d in shapes[name].shape.dim]
            parameters.append(Parameter(str(name), dtype, sizes if known else [None] * (1 + len(item))))
        outputs = ["list", list(range(len(graph.output)))] if len(graph.output) > 1 else 0
        return Signature(parameters, len(parameters), outputs)

    def feeds(self, arguments: Arguments | Sequence[Any]) -> Feeds:
        feeds: Feeds | None = self.signature.feeds(list(arguments))
        if feeds is None:
            raise Error("its ONNX form does not take an input of this size")
        return feeds

    def calibration(self, calls: Sequence[Arguments]) -> list[Feeds]:
        from precadvisor.runners.signature import ON_VALUES

        if ON_VALUES in self.signature.verdicts:
            raise Error("the module branches on values, which calibrated ranges would clip first")
        return list(filter(None, map(self.signature.feeds, calls)))

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """A module would have to be exported by hand, so the short way is ours."""
        return self.handover_lines if self.workload.model.origin == "module" and self.version else ()

    def save_onnx(self, model: Any, path: Path) -> None:
        import onnx

        # onnx.save's own option for this fails if the working directory has a file of that name.
        for tensor in (
            model.graph.initializer if self.workload.model.parameters > _LARGEST_IN_ONE_FILE else ()
        ):
            if len(tensor.raw_data) >= SMALLEST_EXTERNAL_BYTES:
                onnx.external_data_helper.set_external_data(tensor, f"{path.name}.data")
        onnx.save(model, path)


class CompilingRunner(OnnxRunner):
    """For a library that compiles for one size. Its trial runs the very code of its saved folder."""

    @property
    def needs_copy(self) -> bool:
        """An export's tests of its sizes are needless at one size, and a compiler may not read them."""
        from precadvisor.runners.signature import ON_SIZES, Signature

        if self.exported and self.needs_export:
            return ON_SIZES in Signature.read(self.exported).verdicts
        return super().needs_copy

    def copy_file(self, folder: Path) -> None:
        from precadvisor.artifacts.onnx_graph import drop_last_output
        from precadvisor.artifacts.onnx_weights import load_with_weights
        from precadvisor.runners.signature import Signature

        model = load_with_weights(self.source)
        if self.needs_export:
            signature = Signature.read(self.source.parent)
            signature._replace(verdicts=signature.verdicts[:-1]).write(folder)
            drop_last_output(model.graph)
        self.save_onnx(model, folder / MODEL_FILE)

    @cached_property
    def used_inputs(self) -> list[str]:
        import onnx

        graph = onnx.load(self.source, "protobuf", load_external_data=False).graph
        own = {each.name for each in self.signature.parameters}
        return [given.name for given in graph.input if given.name in own]

    @cached_property
    def fixed_signature(self) -> Any:
        shapes = zip(self.workload.model.inputs, self.workload.operand_shapes, strict=True)
        return self.signature.fixed_at([(given.name, shape) for given, shape in shapes])

    def write_runner(self, setting: Setting, folder: Path) -> None:
        raise NotImplementedError

    def write_files(self, setting: Setting, given: TrialInputs, folder: Path) -> None:
        from precadvisor.runners.saved import copy_build

        copy_build(given.build, folder)
        self.write_runner(setting, folder)

    def started(self, setting: Setting, given: TrialInputs) -> Any:
        import tempfile

        from precadvisor.runners.saved import folder_code

        with tempfile.TemporaryDirectory() as folder:  # The build's own may be read-only.
            self.write_runner(setting, Path(folder))
            code = folder_code(Path(folder))
        code.FOLDER = given.build
        return code.start()


def run_of(call: Callable[[Feeds], Sequence[Any]], feeds: Feeds, signature: Any) -> Run:
    def evaluate(arguments: Sequence[Any]) -> Sequence[Any] | None:
        """Give None for an input that the build does not cover, as `function` runs the original for it."""
        others = signature.feeds(list(arguments))
        results = others and call(others)
        return results if results and signature.covers(results) else None

    return Run(lambda: call(feeds), _floats, evaluate=evaluate)


def _floats(outputs: Sequence[Any]) -> list[Any]:
    return [values for values in outputs if hasattr(values, "dtype") and values.dtype.kind == "f"]
