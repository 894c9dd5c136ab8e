"""Language models whose checkpoints come quantised."""

from collections.abc import Sequence

from precadvisor.catalog.facts.checkpoints import Scheme
from precadvisor.catalog.facts.library_limits import library_limit
from precadvisor.core.devices import has_cuda
from precadvisor.core.setting import Setting
from precadvisor.core.units import version_numbers
from precadvisor.libraries.torch.networks import TorchNetworkRunner
from precadvisor.libraries.torch.variants import TorchOption
from precadvisor.runners.network import Quantisation
from precadvisor.runners.rule import Outcome, Verdict, rule
from precadvisor.runners.templates import Snippet
from precadvisor.workloads.network import Network


@rule("needs-vllm", "network", source="vLLM's guide; the sources in database/library_limits.toml")
def needs_vllm(runner: "QuantisedCheckpointRunner", outcome: Outcome) -> Verdict | None:
    """The snippet for a quantised checkpoint loads it with vLLM, which is installed apart from PyTorch. From
    release 0.28, vLLM reads bitsandbytes checkpoints only through a plugin."""
    if not (outcome.best and outcome.best.library == runner.library):
        return None
    return Verdict("The snippet needs vLLM.", fix=runner.install_command)


class QuantisedCheckpointRunner(TorchNetworkRunner):
    """A runner for a checkpoint that is already quantised. It is only estimated; its snippet uses vLLM."""

    answer_rules = (*TorchNetworkRunner.answer_rules, needs_vllm)

    @classmethod
    def handles(cls, workload: Network) -> bool:
        """Return whether the model is a quantised checkpoint, and not a GGUF file."""
        return workload.is_packed and workload.model.origin != "gguf"

    @property
    def _scheme(self) -> Scheme:
        """The checkpoint's quantisation scheme."""
        assert self.workload.structure
        assert self.workload.structure.scheme
        return self.workload.structure.scheme

    def _meets_capability(self, lowest: str | None) -> bool:
        """Return whether the GPU has at least compute capability `lowest`.

        Another maker's GPU must have matrix units for the checkpoint's quantised type instead.
        """
        if capability := self.device.capability:
            return bool(lowest and capability >= version_numbers(lowest))
        return self.on_accelerator and self._scheme.precision in self.device.tensor_precisions

    def settings(self) -> Sequence[Setting]:
        """Return the checkpoint's own setting if the device can run its scheme, and otherwise none."""
        return (
            [self.default()]
            if self._scheme.form == "hub" and self._meets_capability(self._scheme.runs_from)
            else []
        )

    def default(self) -> Setting:
        """Return the checkpoint's own scheme, as weight-only if the device cannot compute in it."""
        scheme = self._scheme
        options: list[str] = [scheme.name]
        if not (scheme.computes_from and self._meets_capability(scheme.computes_from)):
            options.append(Quantisation.WEIGHT_ONLY)
        if not scheme.slow:
            options.append(TorchOption.COMPILED)
        return Setting(self.library, scheme.precision, tuple(options))

    def can_try(self, setting: Setting) -> bool:
        """Return False, as a quantised checkpoint is only estimated."""
        return False

    def needs_trial(self, setting: Setting) -> bool:
        """Return False, so that the setting is offered on an estimate alone."""
        return False

    @property
    def install_command(self) -> str:
        """The command that installs vLLM, and whatever else the checkpoint's scheme needs."""
        plugin_from = library_limit("vllm_bitsandbytes_plugin")["from_version"]
        packages = f'"vllm>={plugin_from}" vllm-bnb-plugin bitsandbytes' if self._scheme.slow else "vllm"
        if has_cuda(self.device) and not self.device.integrated:
            return f"pip install {packages}"
        return f"Install the build of {packages} for this GPU: see docs.vllm.ai."  # PyPI's is for CUDA.

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """Return the lines that load the checkpoint in vLLM, with usage reporting off."""
        values = self.snippet(setting, language).values
        return [
            'os.environ["VLLM_NO_USAGE_STATS"] = "1"  # before import vllm, which otherwise reports usage',
            f'if __name__ == "__main__":  # {self.install_command}',
            f"    model = vllm.LLM({values['folder']}, max_model_len={values['context']})",
        ]

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return a program that runs the checkpoint's folder in vLLM."""
        network = self.workload
        folder = network.structure and network.structure.path
        values = {
            "folder": ascii(folder or "MODEL_FOLDER"),
            "context": network.shape[0] + 1,
            "install": self.install_command,
        }
        return Snippet("torch_quantised.py", (), values)
