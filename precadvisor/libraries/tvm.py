"""Apache TVM: the exact target, and a trial on the CPU. Tuning takes hours, so that is never tried."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from precadvisor.catalog.facts.installing import install_command
from precadvisor.catalog.facts.toolchains import CompilerTarget, cpu_target
from precadvisor.core.devices import Cpu, Device, has_fast
from precadvisor.core.setting import Option, Setting
from precadvisor.runners.base import Library, Run, TrialInputs
from precadvisor.runners.locate import locate_package
from precadvisor.runners.network import NetworkRunner
from precadvisor.runners.onnx_runners import CompilingRunner, make_run
from precadvisor.runners.rule import Outcome, Verdict, rule
from precadvisor.runners.templates import Snippet

_FILE = "model.so"
_LEAST_BUILD_SECONDS, _SECONDS_PER_LAYER = 5, 0.2


class Schedules(Option):
    """The option for schedules that were tuned on the device, in place of the stock ones."""

    TUNED = "tuned"


def target_for(device: Device) -> CompilerTarget:
    """Return the TVM target and the compiler flags for the device."""
    if device.compute_capability:
        arch, host = "sm_" + device.compute_capability.replace(".", ""), _jetson_cpu_target(device)
        target = {"kind": "cuda", "arch": arch, **({"host": host.tvm} if host else {})}
        return CompilerTarget(
            target, f"nvcc: -arch={arch}" + (f"; gcc and clang: {host.flags}" if host else "")
        )
    known = cpu_target(device.architecture, device.flags if isinstance(device, Cpu) else ())
    if known is None:
        return CompilerTarget(
            {"kind": "llvm"}, "We know no flags for this architecture, so compile on the device"
        )
    return known._replace(flags=f"gcc and clang: {known.flags}")


def _jetson_cpu_target(gpu: Device) -> CompilerTarget | None:
    """Return the target of a Jetson's CPU, which its compute capability identifies, or else None."""
    from precadvisor.catalog.facts.cpus import known_chips, known_cores
    from precadvisor.catalog.facts.gpus import products

    names = (p.cpu for p in products().values() if p.compute_capability == gpu.compute_capability)
    name = next(filter(None, names), None) if gpu.integrated else None
    core = (known_cores() | {chip.name: chip.clusters[0].core for chip in known_chips()}).get(name or "")
    return cpu_target(core.architecture, core.flags) if core else None


@rule("tvm-target", "network", source="behaviour of TVM 0.27; https://github.com/apache/tvm/pull/18785")
def tvm_target(runner: NetworkRunner, outcome: Outcome) -> Verdict | None:
    """TVM uses only the instructions that its target names. Without +fullfp16 it converts every FP16 value
    to FP32 and back, and a bare "cuda" may mean sm_50. Old and new releases accept a dictionary."""
    target = target_for(runner.device)
    return Verdict(f"The TVM target is {json.dumps(target.tvm)}. {target.flags}.")


@rule("tvm-fp16", "network", source="a report from 2019 of a ResNet slower in FP16 on a Jetson TX2")
def tvm_fp16(runner: NetworkRunner, outcome: Outcome) -> Verdict | None:
    """FP16 pays in TVM only on a device with FP16 arithmetic, and only with schedules tuned for it: the stock
    ones were written for FP32 and INT8."""
    if not has_fast(runner.device, "fp16"):
        message = (
            f"Do not use FP16: this {runner.device.kind.upper()} has no fast FP16 arithmetic in any target."
        )
        return Verdict(message, "warning", fix="Stay with FP32.")
    return Verdict(
        "FP16 needs tuned schedules in TVM. With the stock ones it can be slower than FP32.",
        "warning",
        fix="Tune on the device, and check the built library with `precadvisor inspect`.",
    )


class _Runner(CompilingRunner):
    """Compiles a model with TVM's Relax, and times it on a CPU."""

    template = "tvm_build"
    answer_rules = (tvm_target, tvm_fp16)

    def settings(self) -> Sequence[Setting]:
        """Return FP32 and FP16, each with stock and with tuned schedules."""
        return [self.setting(p, option) for p in ("fp32", "fp16") for option in (None, Schedules.TUNED)]

    def can_try(self, setting: Setting) -> bool:
        """Return whether the setting has stock schedules, for a runnable FP32 model on a CPU."""
        stock = not setting.options and self.workload.model.stored_in == "fp32"
        return stock and not self.on_accelerator and super().can_try(setting)

    def slow_build_seconds(self, setting: Setting) -> float:
        """Return a guess at the compile time, which grows with the number of layers."""
        return _LEAST_BUILD_SECONDS + _SECONDS_PER_LAYER * sum(
            each.repeats for each in self.workload.model.layers
        )

    def build_key(self, setting: Setting, data: object) -> object:
        """Return what the compiled model depends on: its source, input shapes and TVM target."""
        return self.source_key(setting, data), self.workload.operand_shapes, target_for(self.device).tvm

    def build(self, setting: Setting, operands: Sequence[Any], folder: Path) -> None:
        """Compile the model into a library in `folder`, with the example program that the user is shown."""
        program: dict[str, Any] = {}
        exec(str(self.snippet(setting, "python")), program)
        shapes = [
            tuple(each.sizes) for each in self.fixed_signature.parameters if each.name in self.used_inputs
        ]
        program["build"](self.source, shapes).export_library(str(folder / _FILE))

    def prepare(self, setting: Setting, given: TrialInputs) -> Run:
        """Load the compiled model through its run.py, and bind it to the trial's inputs."""
        call = self.start_saved_code(setting, given)
        return make_run(call, self.feeds(given.operands), self.fixed_signature)

    def write_runner(self, setting: Setting, folder: Path) -> None:
        """Write the run.py that loads the compiled model, with the names of the inputs that it uses."""
        self.fixed_signature.write_runner(folder, self.library, file=repr(_FILE), used=repr(self.used_inputs))

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """Return the line that creates TVM's target for the device."""
        return [f"target = tvm.target.Target({json.dumps(target_for(self.device).tvm)})"]

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return a program that compiles the model, with the device's target and input shapes filled in."""
        target, snippet = target_for(self.device), super().snippet(setting, language)
        shapes = self.workload.operand_shapes
        return self.with_model_path(
            snippet.adding(target=json.dumps(target.tvm), flags=target.flags, shapes=shapes)
        )


LIBRARY = Library(
    name="tvm",
    title="TVM",
    kinds=("cpu", "gpu"),
    heavy=True,
    locate=lambda: locate_package("tvm", "apache-tvm"),
    install_command=partial(install_command, "tvm"),
    runners=(_Runner,),
)
