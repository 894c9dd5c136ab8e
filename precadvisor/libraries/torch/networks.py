"""Whole networks in PyTorch."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

from precadvisor.catalog.facts.library_limits import library_limit
from precadvisor.core.devices import Device, has_cuda, has_fast
from precadvisor.core.errors import Error
from precadvisor.core.precisions import EIGHT_BIT, HALVES, PRECISIONS, QUANTISED
from precadvisor.core.setting import Setting
from precadvisor.core.units import version_numbers
from precadvisor.libraries.torch.apply import convert
from precadvisor.libraries.torch.tensors import can_use, device_name, torch_build
from precadvisor.libraries.torch.variants import (
    QUANTISERS,
    TorchOption,
    is_compiled,
    quantiser_keywords,
    uses_torchao,
)
from precadvisor.runners.base import Run, TrialInputs
from precadvisor.runners.network import NetworkRunner, Quantisation
from precadvisor.runners.rule import Verdict, rule, unsupported
from precadvisor.runners.templates import Snippet, true_tags
from precadvisor.workloads.network import Arguments, Network

# Beyond these, filling a model with random weights would use up a question's time.
_MOST_RANDOM_WEIGHTS = (4e8, 1e10)  # On the host, and on an accelerator.
_COMPILING_SECONDS = 25
WITH_TRITON = ("gpu", "amd-gpu", "intel-gpu")  # torch.compile writes its GPU kernels in it.
_COPIES_IN_A_TRIAL = 3  # The original, the converted one, and room to convert.
_HALF_INSTRUCTIONS = {  # As torch.cpu.get_capabilities names them.
    "bf16": ("avx512_bf16", "amx_bf16", "bf16"),
    "fp16": ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


@rule("cuda-graph", "network", source="PyTorch's CUDA notes")
def cuda_graph(runner: NetworkRunner, setting: Setting) -> Verdict | None:
    """A CUDA graph replays a whole pass with one launch. Not every model can be captured, so it is listed
    only where a trial can show that it works."""
    if TorchOption.CUDA_GRAPH not in setting.options:
        return None
    return Verdict("A graph is captured for each input shape, and Python code in the model runs only then.")


@rule("torch-compile-capability", "network", source="PyTorch's GPUTooOldForTriton error")
def compile_capability(runner: NetworkRunner, setting: Setting) -> Verdict | None:
    """On a GPU torch.compile writes Triton kernels, and Triton refuses GPUs older than Volta. torchao's
    quantised layers are fast only when compiled."""
    if not (has_cuda(runner.device) and is_compiled(setting)):
        return None
    lowest = library_limit("torch_compile")["from_capability"]
    if runner.device.capability >= version_numbers(lowest):
        return None
    return unsupported(f"torch.compile needs compute capability {lowest}.")


class TorchNetworkRunner(NetworkRunner):
    """Runs a whole model in PyTorch."""

    runs_in_place = True
    candidate_rules = (
        torch_build,
        compile_capability,
        cuda_graph,
    )

    def __init__(self, library: str, workload: Network, device: Device) -> None:
        """Set up the runner, and rule out trials of a model that is too large."""
        super().__init__(library, workload, device)
        model, most = workload.model, _MOST_RANDOM_WEIGHTS[self.on_accelerator]
        overfull = device.memory_bytes and _COPIES_IN_A_TRIAL * 4 * model.parameters > device.memory_bytes
        if overfull or (not model.has_weights and model.parameters > most):
            self.obstacle = "it is too large"

    @classmethod
    def handles(cls, workload: Network) -> bool:
        """Return whether it is inference with a model that is neither a file nor a quantised checkpoint."""
        return workload.model.path is None and not (workload.is_packed or workload.training)

    @property
    def wide_precisions(self) -> tuple[str, ...]:
        """The precisions that keep every tensor in FP32: "fp32", and "tf32" where it has any effect."""
        # Other makers' GPUs use TF32 only for matrix products.
        in_products = self.tf32_if_present == "tf32" and not self.workload.convolutional
        return ("fp32", "tf32") if has_cuda(self.device) or in_products else ("fp32",)

    def settings(self) -> Sequence[Setting]:
        """Return each mix of precision, autocast, layout and CUDA graphs, and the compiled settings."""
        network = self.workload
        casts = (None,) if network.generating else (None, TorchOption.AUTOCAST)  # A plain cast is faster.
        types = [*product(self.wide_precisions, [None]), *((half, cast) for cast in casts for half in HALVES)]
        layouts = (None, TorchOption.CHANNELS_LAST) if network.convolutional else (None,)
        repeats_itself = not (network.generating or network.model.generates or network.model.sizes_vary)
        graphs = (None, TorchOption.CUDA_GRAPH) if has_cuda(self.device) and repeats_itself else (None,)
        eager = [
            self.setting(*kind, layout, graph) for kind, layout, graph in product(types, layouts, graphs)
        ]
        if network.model.generates:
            return eager
        compiled = self._triton_settings() if self.device.kind in WITH_TRITON else []
        return eager + self._compiled_settings_for_trial(graphs) + compiled

    def _compiled_settings_for_trial(self, graphs: Sequence[TorchOption | None]) -> list[Setting]:
        """Return the torch.compile settings for inference, which are offered only if they can be benchmarked.

        `graphs` has the CUDA graph options to combine them with, where None means no graph.
        """
        network = self.workload
        if network.generating:
            return []
        layout = TorchOption.CHANNELS_LAST if network.convolutional else None
        types = [
            p
            for p in ("fp32", "tf32", *HALVES)
            if has_fast(self.device, p) and (p != "tf32" or has_cuda(self.device))
        ]
        compiled = [
            self.setting(p, layout, graph, TorchOption.COMPILED) for p, graph in product(types, graphs)
        ]
        if not (self.on_accelerator or network.convolutional):
            compiled.append(self.setting("int8", TorchOption.TORCHAO))
        return compiled

    def _triton_settings(self) -> list[Setting]:
        """Return the quantised and the decoding settings that need torch.compile's GPU kernels."""
        if self.workload.convolutional:
            return []
        # A stand-in cannot tell whether the user's own decoder compiles.
        if not self.workload.decoding or self.workload.model.origin == "typical":
            return [self.setting(precision, TorchOption.TORCHAO) for precision in EIGHT_BIT]
        compiled = [self.setting(precision, TorchOption.COMPILED) for precision in ("fp32", *HALVES)]
        narrow = (
            (*EIGHT_BIT, "int4") if has_cuda(self.device) and has_fast(self.device, "bf16") else EIGHT_BIT
        )
        return [*compiled, *(self.setting(p, Quantisation.WEIGHT_ONLY, TorchOption.COMPILED) for p in narrow)]

    def default(self) -> Setting:
        """Return torch's own default, in which TF32 is on for convolutions and off for matrix products."""
        in_cudnn = self.workload.convolutional and has_cuda(self.device)
        return self.setting(self.tf32_if_present if in_cudnn else "fp32")

    def references(self) -> Sequence[Setting]:
        """Return the settings to measure errors against: FP64, then FP32 for models that hard-code FP32.

        A model inside another object, such as a pipeline, uses only FP32. One that cannot run here has none.
        """
        # A held model is judged by its task's result, which FP32's rounding does not move.
        precisions = ("fp32",) if self.workload.model.held else ("fp64", "fp32")
        return [self.setting(precision) for precision in precisions] if self.can_try(self.default()) else []

    def can_try(self, setting: Setting) -> bool:
        """Return whether the model can be built here, and a trial supports the setting's options."""
        if self.workload.generating and TorchOption.TORCHAO in setting.options:
            return False
        present = not uses_torchao(setting) or find_spec("torchao")
        return bool(self.workload.model.recipe and present) and can_use(self.device) and not self.obstacle

    def needs_trial(self, setting: Setting) -> bool:
        """Return whether the setting is offered only after a benchmark, and never on an estimate.

        That holds for CUDA graphs, and for torch.compile on a CPU or on a model that does not generate text.
        """
        on_host = is_compiled(setting) and not self.on_accelerator
        return TorchOption.CUDA_GRAPH in setting.options or self.is_refinement(setting) or on_host

    def is_refinement(self, setting: Setting) -> bool:
        """Return whether the setting adds torch.compile to a model that does not generate text."""
        return TorchOption.COMPILED in setting.options and not self.workload.generating

    def compiles_when_called(self, setting: Setting) -> bool:
        """Return whether the setting uses torch.compile, which compiles at the first call."""
        return is_compiled(setting)

    def build_of(self, setting: Setting) -> Setting:
        """Return the setting without its CUDA graph option, which does not change what is compiled."""
        return setting._replace(
            options=tuple(each for each in setting.options if each != TorchOption.CUDA_GRAPH)
        )

    def slow_build_seconds(self, setting: Setting) -> float:
        """Return a guess at the time that torch.compile takes, or 0 for an eager setting."""
        return _COMPILING_SECONDS if is_compiled(setting) else 0

    def is_plain_cast(self, setting: Setting) -> bool:
        """Return whether the setting is plain FP16, plain BF16 or the default, with no options."""
        return not setting.options and (setting.precision in HALVES or setting == self.default())

    def quantisation(self, setting: Setting) -> Quantisation:
        """Return how activations are quantised: dynamically with torchao, or else as the base class says."""
        return (
            Quantisation.DYNAMIC if TorchOption.TORCHAO in setting.options else super().quantisation(setting)
        )

    def load(self) -> None:
        """Build or unpickle the module on the device, once for all settings."""
        from precadvisor.libraries.torch.loaded import LoadedModule

        self._module = LoadedModule(self.workload, self.device)

    def prepare(self, setting: Setting, given: TrialInputs) -> Run:
        """Convert the loaded module to the setting, and bind it to the trial's inputs."""
        return self._module.run(setting, given)

    def prepare_around(self, encoder: Callable[..., Any], setting: Setting, given: TrialInputs) -> Run:
        """Return a benchmark of `generate` in which the function `encoder` replaces the model's own encoder.

        `setting` is that of the library which runs the encoder. PyTorch runs the decoder.
        """
        return self._module.run_around(encoder, setting, given)

    def export(self, arguments: Arguments, folder: Path) -> None:
        """Export the loaded module to the folder as ONNX, traced on these arguments."""
        self._module.export(arguments, folder)

    def function(self, setting: Setting) -> Any:
        """Return the user's own module converted to the setting, on the device."""
        from precadvisor.libraries.torch.original import UsersModule

        module = UsersModule.of(self.workload.model).get()
        return convert(module, setting, device_name(self.device), training=False)

    def write(self, setting: Setting, given: TrialInputs, folder: Path) -> None:
        """Save the model and its run.py in `folder`, with torch.compile turned off meanwhile."""
        import torch

        # Compiling the program would take far longer than saving it, and its results do not need that.
        eagerly = getattr(torch.compiler, "set_stance", nullcontext)
        with eagerly("force_eager"):
            super().write(setting, given, folder)

    def write_files(self, setting: Setting, given: TrialInputs, folder: Path) -> None:
        """Save the module as model.pt2, with its run.py. Raise `Error` for training or generation."""
        if self.workload.training or self.workload.generating:
            raise Error("only a plain pass can be exported; use apply, or the snippet")
        signature = self._module.save(setting, list(given.operands), folder / "model.pt2")
        _, tags, values = self.snippet(setting, "python").adding(
            "sets_tf32", instructions=_HALF_INSTRUCTIONS.get(setting.precision)
        )
        signature.write_runner(folder, self.library, tags, **values)

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """Return the lines that move, cast, quantise or compile the user's `model` for the setting."""
        values, options = self.snippet(setting, language).values, setting.options
        if TorchOption.CUDA_GRAPH in options and is_compiled(setting):
            return self.handover_lines
        if TorchOption.CUDA_GRAPH in options:
            return [
                f'fast = precadvisor.recommend("{self.workload.name}", model=model, sample=x).apply(model)'
            ]
        device, dtype = f'"{values["device"]}"', f"torch.{values['dtype']}"
        arguments = [device, "torch.float32" if TorchOption.AUTOCAST in options else dtype]
        if TorchOption.CHANNELS_LAST in options:
            arguments.append("memory_format=torch.channels_last")
        lines = [f"model = model.to({', '.join(arguments)})"]
        if setting.precision == "tf32":
            lines.append("torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True")
        if Quantisation.WEIGHT_ONLY in options:
            # It moves each layer as it goes, as the whole may not fit until it is quantised.
            lines = [f"config = torchao.quantization.{values['quantiser']}({values['keywords']})"]
            lines.append(f"torchao.quantization.quantize_(model.to({dtype}), config, device={device})")
        elif values["quantiser"]:
            lines.append(
                f"torchao.quantization.quantize_(model, torchao.quantization.{values['quantiser']}())"
            )
        if TorchOption.COMPILED in options and self.workload.generating:
            lines.append('model.generation_config.cache_implementation = "static"  # generate then compiles')
        elif is_compiled(setting):
            lines.append("model = torch.compile(model)")
        if TorchOption.AUTOCAST in options:
            lines += [f'with torch.autocast("{values["kind"]}", {dtype}):', "    y = model(x)"]
        return lines

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return a program for inference, training or decoding in the setting."""
        network, precision = self.workload, setting.precision
        template = "decode" if network.generating else "train" if network.training else "infer"
        half = "bf16" if self.device.features.get("bf16") else "fp16"
        around_quantised = half if self.on_accelerator else "fp32"
        values = {
            "device": device_name(self.device),
            "kind": device_name(self.device).partition(":")[0],
            "dtype": PRECISIONS[around_quantised if precision in QUANTISED else precision].type_name,
            "tf32": precision == "tf32",
            "quantiser": QUANTISERS.get((precision, Quantisation.WEIGHT_ONLY in setting.options)),
            "keywords": ", ".join(f'{k}="{v}"' for k, v in quantiser_keywords(precision).items()),
            "overrides": [(repr(name), PRECISIONS[wide].type_name) for name, wide in setting.overrides],
        }
        tags = [precision, network.name, self.device.kind, *map(str, setting.options)]
        # ROCm has the same switch. Elsewhere it is off by default, so the snippet leaves it alone.
        tags += true_tags(sets_tf32=has_cuda(self.device) or precision == "tf32")
        return Snippet(f"torch_{template}.py", tags, values)
