"""Training steps in PyTorch: the settings that are offered, and how one is handed over."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from precadvisor.core.devices import has_cuda, has_fast
from precadvisor.core.precisions import HALVES
from precadvisor.core.setting import Setting
from precadvisor.libraries.torch.networks import WITH_TRITON, TorchNetworkRunner
from precadvisor.libraries.torch.variants import TorchOption, is_compiled
from precadvisor.runners.base import Run, TrialInputs
from precadvisor.runners.templates import Snippet
from precadvisor.workloads.network import Network

_FUSING_KINDS = ("cpu", "gpu", "amd-gpu")  # Where every supported release of torch has fused optimisers.


class TorchTrainingRunner(TorchNetworkRunner):
    """Runs a whole training step in PyTorch: both passes, the loss and the optimiser."""

    @classmethod
    def handles(cls, workload: Network) -> bool:
        """Return whether the workload is a training step of a model that torch can run."""
        return workload.training and workload.model.path is None and not workload.is_packed

    def settings(self) -> Sequence[Setting]:
        """Return the settings, with the likeliest winners first, as trials run in this order."""
        network, device, autocast = self.workload, self.device, TorchOption.AUTOCAST
        types = [*product(("bf16", "fp16"), [autocast]), *product(self.wide_precisions[::-1], [None])]
        layouts = (TorchOption.CHANNELS_LAST, None) if network.convolutional else (None,)
        objective = network.model.objective
        fused = (
            TorchOption.FUSED if device.kind in _FUSING_KINDS and (not objective or objective.fuses) else None
        )
        graphs = (TorchOption.CUDA_GRAPH, None) if has_cuda(device) else (None,)
        settings = [
            self.setting(*kind, layout, optimiser, graph)
            for optimiser, layout, kind, graph in product((fused, None), layouts, types, graphs)
            if optimiser == fused or not graph
        ]
        fast = [kind for kind in types if kind[0] not in HALVES or has_fast(device, kind[0])]
        if device.kind in WITH_TRITON or not self.on_accelerator:
            settings += [
                self.setting(*kind, layouts[0], fused, graph, TorchOption.COMPILED)
                for kind, graph in product(fast, graphs)
            ]
        if device.kind in WITH_TRITON and not network.convolutional:
            settings += [
                self.setting("fp8", autocast, fused, graphs[0], TorchOption.TORCHAO),
                self.setting("fp8", autocast, TorchOption.TORCHAO),
            ]
        return list(dict.fromkeys([*settings[:2], self.default(), *settings]))  # The baseline needs a time.

    def references(self) -> Sequence[Setting]:
        """Return the setting to measure training errors against: FP32, or FP64 for an FP64 model."""
        objective = self.workload.model.objective
        reference = self.setting(objective.reference if objective else "fp32")
        return [reference] if self.can_try(self.default()) else []

    def needs_trial(self, setting: Setting) -> bool:
        """Return whether the setting has an option that not every model or optimiser supports."""
        return bool({TorchOption.FUSED, TorchOption.CUDA_GRAPH, TorchOption.COMPILED} & set(setting.options))

    def improved(self, setting: Setting) -> Setting | None:
        """Return the setting with a fused optimiser, which is never slower."""
        if self.needs_trial(setting):
            return None
        fused = (each for each in self.settings() if each != setting and each.precision == setting.precision)
        added = {TorchOption.FUSED, TorchOption.CUDA_GRAPH} if is_compiled(setting) else {TorchOption.FUSED}
        return next((each for each in fused if set(each.options) - added == set(setting.options)), None)

    def is_refinement(self, setting: Setting) -> bool:
        """Return whether the setting uses torch.compile, and so is benchmarked only after the eager ones."""
        return is_compiled(setting)

    def slow_build_seconds(self, setting: Setting) -> float:
        """Return a guess at the time that torch.compile takes for both passes, or 0 for an eager setting."""
        return 2 * super().slow_build_seconds(setting)

    def load(self) -> None:
        """Build or unpickle the module on the device, once for all settings."""
        from precadvisor.libraries.torch.loaded import LoadedModule
        from precadvisor.libraries.torch.step_trials import StepTrials

        self._module = LoadedModule(self.workload, self.device)
        self._steps = StepTrials(self._module, self.workload.model.objective)

    def prepare(self, setting: Setting, given: TrialInputs) -> Run:
        """Make the setting's step on a copy of the loaded module, and bind it to the trial's batch."""
        return self._steps.run(setting, self._step_code(setting), given)

    def function(self, setting: Setting) -> Any:
        """Return a callable that does one training step on the user's own module, in the setting."""
        from precadvisor.libraries.torch.original import UsersModule

        module, objective = UsersModule.of(self.workload.model).get(), self.workload.model.objective
        assert objective
        step = self._step_code(setting).execute()["make_step"](module, objective.loss, objective.optimizer)
        step.target = objective.target or step.target
        return step

    def _step_code(self, setting: Setting) -> Snippet:
        """Return the generated program that defines the training step, with its TF32 switches always set."""
        return self.snippet(setting, "python").adding("sets_tf32")

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """Return example code that gets our training step, or that adapts the user's training loop."""
        objective = self.workload.model.objective
        has_loss = objective and objective.has_loss
        needs_our_step = {TorchOption.CUDA_GRAPH, TorchOption.TORCHAO} & set(setting.options)
        if has_loss or needs_our_step or (objective and objective.optimizer is not None):
            if not self.workload.model.has_weights:
                asking = "precadvisor.recommend(model=model, sample=(x, y), training=True, loss=loss_of)"
                return [f"step = {asking}.function()", "loss = step(x, y)"]
            note = "" if has_loss else "  # Ask with loss= unless the model returns its own."
            return [f"step = advice.function(){note}", "loss = step(batch)"]
        fused = ["optimizer = torch.optim.AdamW(model.parameters(), fused=True)"]
        move, *rest = super().usage(setting, language)
        return [move, *(fused if TorchOption.FUSED in setting.options else ()), *rest]
