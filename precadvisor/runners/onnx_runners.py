"""Base classes for the libraries that take an ONNX file. A torch module is exported once for all of them."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from precadvisor.core.devices import has_fast
from precadvisor.core.errors import Error
from precadvisor.core.setting import Setting
from precadvisor.runners.base import Run, TrialInputs
from precadvisor.runners.network import NetworkRunner
from precadvisor.runners.templates import Snippet
from precadvisor.workloads.network import Arguments, Network

if TYPE_CHECKING:
    from onnx import ModelProto

    from precadvisor.runners.signature import Signature

MODEL_FILE = "model.onnx"
_LARGEST_IN_ONE_FILE = 4e8  # A number of weights. Protobuf stops at 2 GB.
SMALLEST_EXTERNAL_BYTES = 1024  # Smaller tensors may be shapes, which must stay in the graph.

Feeds = dict[str, Any]


class OnnxRunner(NetworkRunner):
    """A runner whose library reads an ONNX file: the whole model, or the encoder of one that generates."""

    @classmethod
    def handles(cls, workload: Network) -> bool:
        """Return whether the workload is plain inference, or generates with an encoder."""
        return super().handles(workload) or workload.model.encoder_is_raced

    @property
    def needs_export(self) -> bool:
        """Whether the model is not an ONNX file, and so must be exported first."""
        return self.workload.model.path is None

    @property
    def needs_copy(self) -> bool:
        """Whether the ONNX model must be copied before loading, as its weight files are behind a link."""
        from precadvisor.workloads.models.onnx_file import has_linked_weights

        return bool(self.workload.model.weight_files) and has_linked_weights(self.workload.model)

    def copy_file(self, folder: Path) -> None:
        """Save the ONNX model in the folder, with its external weights read in."""
        from precadvisor.artifacts.onnx_weights import load_with_weights

        self.save_onnx(load_with_weights(self.source), folder / MODEL_FILE)

    def with_model_path(self, snippet: Snippet) -> Snippet:
        """Return the snippet with the model's path, and with code to copy weights that are behind a link."""
        linked = self.needs_copy and not self.exported
        values = {"path": repr(self.onnx_path), "weight_files": repr(list(self.workload.model.weight_files))}
        return snippet.adding(*(["linked"] if linked else []), **values)

    def can_try(self, setting: Setting) -> bool:
        """Return whether the model can be built and exported, and does not generate text."""
        network = self.workload
        return bool(network.model.recipe) and not (network.model.obstacle or network.generating)

    @property
    def source(self) -> Path:
        """The ONNX file to read: the export or the copy if there is one, and otherwise the user's own."""
        return self.exported / MODEL_FILE if self.exported else Path(self.workload.model.path or "")

    def source_key(self, setting: Setting, data: object) -> object:
        """Return what identifies the model and its calibration data in a converted model's cache key.

        An export's folder is named after everything that the export depends on.
        """
        origin = self.exported.name if self.exported else self.workload.model.digest
        return origin, self.calibrates(setting) and data, self.seven_bits

    @property
    def threads(self) -> int:
        """The number of threads for checks on the host, within a container's quota. 0 means any."""
        return int(min(self.device.threads or 0, self.device.cores or 2**16))

    @property
    def seven_bits(self) -> bool:
        """Whether INT8 weights must keep to seven bits, as x86 without VNNI saturates on eight."""
        return self.device.architecture == "x86_64" and not has_fast(self.device, "int8")

    @cached_property
    def signature(self) -> "Signature":
        """The model's inputs and outputs, from the export or from the ONNX file."""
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
        """Return a call's arguments by input name, or raise `Error` if the graph refuses their sizes."""
        feeds = self.signature.feeds(list(arguments))
        if feeds is None:
            raise Error("its ONNX form does not take an input of this size")
        return feeds

    def calibration(self, calls: Sequence[Arguments]) -> list[Feeds]:
        """Return the inputs to calibrate on: those of the calls whose sizes the graph takes."""
        from precadvisor.runners.signature import ON_VALUES

        if ON_VALUES in self.signature.branch_checks:
            raise Error("the module branches on values, which calibrated ranges would clip first")
        return list(filter(None, map(self.signature.feeds, calls)))

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """Point to `Advice.function` for a torch module, which would otherwise need exporting by hand."""
        return self.handover_lines if self.workload.model.origin == "module" and self.version else ()

    def save_onnx(self, model: "ModelProto", path: Path) -> None:
        """Save an ONNX model, with its weights in a second file if they are too large for one."""
        import onnx

        # onnx.save's own option for this fails if the working directory has a file of that name.
        too_large = self.workload.model.parameters > _LARGEST_IN_ONE_FILE
        for tensor in model.graph.initializer if too_large else ():
            if len(tensor.raw_data) >= SMALLEST_EXTERNAL_BYTES:
                onnx.external_data_helper.set_external_data(tensor, f"{path.name}.data")
        onnx.save(model, path)


class CompilingRunner(OnnxRunner):
    """A runner whose library compiles for fixed input sizes. Its trial runs the saved folder's run.py."""

    @classmethod
    def handles(cls, workload: Network) -> bool:
        """Return whether the workload is plain inference."""
        return NetworkRunner.handles(workload)

    def can_try(self, setting: Setting) -> bool:
        return super().can_try(setting) and not self.workload.model.sizes_vary

    @property
    def needs_copy(self) -> bool:
        """Whether the ONNX file must be rewritten by `copy_file` before this library compiles it.

        That is so if its weight files are behind a link, or if the export added checks of the input sizes,
        which are needless at fixed sizes and which a compiler may not support.
        """
        from precadvisor.runners.signature import ON_SIZES, Signature

        if self.exported and self.needs_export:
            return ON_SIZES in Signature.read(self.exported).branch_checks
        return super().needs_copy

    def copy_file(self, folder: Path) -> None:
        """Save the ONNX model in the folder. An export loses its last output, the check of input sizes."""
        from precadvisor.artifacts.onnx_graph import drop_last_output
        from precadvisor.artifacts.onnx_weights import load_with_weights
        from precadvisor.runners.signature import Signature

        model = load_with_weights(self.source)
        if self.needs_export:
            signature = Signature.read(self.source.parent)
            signature._replace(branch_checks=signature.branch_checks[:-1]).write(folder)
            drop_last_output(model.graph)
        self.save_onnx(model, folder / MODEL_FILE)

    @cached_property
    def used_inputs(self) -> list[str]:
        """The names of the inputs that the graph has. An export drops any that nothing reads."""
        import onnx

        graph = onnx.load(self.source, "protobuf", load_external_data=False).graph
        own = {each.name for each in self.signature.parameters}
        return [given.name for given in graph.input if given.name in own]

    @cached_property
    def fixed_signature(self) -> "Signature":
        """The model's inputs and outputs, with each dynamic dimension fixed at the workload's size."""
        shapes = zip(self.workload.model.inputs, self.workload.operand_shapes, strict=True)
        return self.signature.fixed_at([(given.name, shape) for given, shape in shapes])

    def write_runner(self, setting: Setting, folder: Path) -> None:
        """Write the setting's run.py to the folder."""
        raise NotImplementedError

    def write_files(self, setting: Setting, given: TrialInputs, folder: Path) -> None:
        """Copy the compiled build to the folder, and write its run.py."""
        from precadvisor.runners.saved import copy_build

        copy_build(given.build, folder)
        self.write_runner(setting, folder)

    def start_saved_code(self, setting: Setting, given: TrialInputs) -> Any:
        """Load the build through the run.py that would be saved with it, and return its callable."""
        import tempfile

        from precadvisor.runners.saved import folder_code

        with tempfile.TemporaryDirectory() as folder:  # The build's own may be read-only.
            self.write_runner(setting, Path(folder))
            code = folder_code(Path(folder))
        vars(code)["FOLDER"] = given.build
        return code.start()


def make_run(call: Callable[[Feeds], Sequence[Any]], feeds: Feeds, signature: "Signature") -> Run:
    """Wrap a model's function, which takes a dict of inputs, as a `Run` that is timed on `feeds`."""

    def evaluate(arguments: Sequence[Any]) -> Sequence[Any] | None:
        """Return the outputs for other arguments, or None if their sizes or branches were not exported."""
        others = signature.feeds(list(arguments))
        results = others and call(others)
        return results if results and signature.covers(results) else None

    return Run(lambda: call(feeds), _floating_arrays, evaluate=evaluate)


def _floating_arrays(outputs: Sequence[Any]) -> list[Any]:
    """Return the outputs that are arrays of real floating-point values."""
    return [values for values in outputs if hasattr(values, "dtype") and values.dtype.kind == "f"]
