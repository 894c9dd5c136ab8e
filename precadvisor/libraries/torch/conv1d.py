"""conv1d in PyTorch. The running code is in filters.py."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from precadvisor.backends.memory import Memory
from precadvisor.core.setting import Setting
from precadvisor.libraries.torch.tensors import OnTorch
from precadvisor.runners.filtering import USUALLY_DIRECT, ArrayConv1d
from precadvisor.runners.routine import Routine
from precadvisor.runners.templates import Snippet
from precadvisor.workloads.conv1d import Method
from precadvisor.workloads.fft import next_smooth

_FUNCTIONS: dict[str, str] = {
    Method.DIRECT: "filter_directly",
    Method.FFT: "filter_by_fft",
    Method.OVERLAP: "filter_by_blocks",
}
_LEAST_BLOCK, _BLOCK_PER_TAP = 1024, 8


class Conv1dRunner(OnTorch, ArrayConv1d):
    """Filters signals with torch's convolution or its FFT."""

    template = "torch_conv1d"

    def settings(self) -> Sequence[Setting]:
        """Return the precisions and methods to try. On a CPU, long filters skip slow direct convolution."""
        slow = not self.on_accelerator and self.workload.kernel > USUALLY_DIRECT
        return [each for each in super().settings() if not (slow and Method.DIRECT in each.options)]

    def default(self) -> Setting:
        """Return FP32 with direct convolution if offered, or else with one FFT of the whole signal."""
        return next(each for each in self.settings() if each.precision == "fp32")

    def workspace(self, setting: Setting) -> int:
        """Return the bytes of temporary memory: for the FFTs, or for the CPU's unfolded FP64 input."""
        # Where oneDNN has no kernel, the CPU unfolds every window into a matrix.
        if not self.on_accelerator and setting == self.setting("fp64", Method.DIRECT):
            return int(self.workload.memory("fp64") // 2 * self.workload.kernel)
        return super().workspace(setting)

    def _keywords(self, setting: Setting) -> dict[str, int]:
        """Return `{"size": FFT length}` for the setting's filter function, or `{}` for direct convolution."""
        if Method.DIRECT in setting.options:
            return {}
        taps = self.workload.kernel
        whole = 2 * next_smooth((self.workload.shape[0] + taps) // 2, (2, 3, 5))
        block = next_smooth(max(_BLOCK_PER_TAP * taps, _LEAST_BLOCK), (2,))
        return {"size": whole if Method.FFT in setting.options else min(block, whole)}

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """Return the torch function that filters by the setting's method: direct, FFT or overlap-save."""
        from precadvisor.libraries.torch import filters

        return Routine(partial(getattr(filters, _FUNCTIONS[setting.options[0]]), **self._keywords(setting)))

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """Return the lines of code that call `conv1d`, or none for an FFT method or an even kernel."""
        if Method.DIRECT not in setting.options or self.workload.kernel % 2 == 0:
            return ()
        call = 'torch.nn.functional.conv1d(x[:, None], w[None, None], padding="same")[:, 0]'
        switch = ["torch.backends.cudnn.allow_tf32 = False"] if self.on_nvidia else []
        return *switch, self.cast_line("xw", setting), f"y = {call}"

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return the example program, with the method's function and its FFT size filled in."""
        snippet = super().snippet(setting, language)
        return snippet.adding(
            function=_FUNCTIONS[setting.options[0]], size=self._keywords(setting).get("size")
        )
