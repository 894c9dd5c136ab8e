"""Language models whose checkpoints come quantised."""

from collections.abc import Sequence

from precadvisor.catalog.facts.checkpoints import Scheme
from precadvisor.core.devices import figure, tensor_precisions
from precadvisor.core.setting import Setting
from precadvisor.core.units import version_numbers
from precadvisor.libraries.network import Quantisation
from precadvisor.libraries.templates import Snippet
from precadvisor.libraries.torch.networks import TorchNetworkRunner
from precadvisor.libraries.torch.variants import Way
from precadvisor.workloads.network import Network


class QuantisedCheckpointRunner(TorchNetworkRunner):
    """It is only estimated, as its kernels are in packages of their own. vLLM brings them all."""

    @classmethod
    def handles(cls, workload: Network) -> bool:
        return workload.is_packed and workload.model.origin != "gguf"

    @property
    def _scheme(self) -> Scheme:
        assert self.workload.structure
        assert self.workload.structure.scheme
        return self.workload.structure.scheme

    def _has(self, lowest: str | None) -> bool:
        if capability := figure(self.device, "capability"):
            return bool(lowest and capability >= version_numbers(lowest))
        return self.on_accelerator and self._scheme.precision in tensor_precisions(self.device)

    def settings(self) -> Sequence[Setting]:
        return [self.default()] if self._scheme.form == "hub" and self._has(self._scheme.runs_from) else []

    def default(self) -> Setting:
        scheme = self._scheme
        unpacked = not (scheme.computes_from and self._has(scheme.computes_from))
        options = [scheme.name, *[Quantisation.WEIGHT_ONLY] * unpacked, *[Way.COMPILED] * (not scheme.slow)]
        return Setting(self.library, scheme.precision, tuple(options))

    def can_try(self, setting: Setting) -> bool:
        return False

    def needs_trial(self, setting: Setting) -> bool:
        return False

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        folder, context = self.snippet(setting, language).values.values()
        return [f"model = vllm.LLM({folder}, max_model_len={context})"]

    def snippet(self, setting: Setting, language: str) -> Snippet:
        network = self.workload
        folder = network.structure and network.structure.path
        values = {"folder": ascii(folder or "MODEL_FOLDER"), "context": network.shape[0] + 1}
        return Snippet("torch_quantised.py", (), values)
