"""Single operations in PyTorch."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from precadvisor.backends.memory import Memory
from precadvisor.catalog.facts.architectures import first_capability
from precadvisor.catalog.facts.library_limits import library_limit
from precadvisor.core.devices import lacks
from precadvisor.core.errors import NoAnswer
from precadvisor.core.precisions import HALVES, PRECISIONS, QUANTISED
from precadvisor.core.setting import Option, Setting
from precadvisor.libraries.cufft import HALF_RULES
from precadvisor.libraries.torch.tensors import OnTorch, device_name, torch_build
from precadvisor.runners.array_runners import ArrayElementwise, ArrayFft, ArrayGemm
from precadvisor.runners.matrix_options import ConvolutionRunner, Layout, gpu_gemm_settings
from precadvisor.runners.routine import Routine
from precadvisor.runners.rule import Verdict, rule, unsupported
from precadvisor.runners.templates import Snippet, true_tags

_FLOATS = ("fp64", "fp32", "fp16", "bf16")
# What else torch multiplies on other makers' GPUs, if their matrix units have it.
_ON_MATRIX_UNITS = {"amd-gpu": ("tf32", "int8", "fp8"), "intel-gpu": ("int8",)}


class Kernel(Option):
    """The fused attention kernels."""

    FLASH = "flash"
    CUDNN = "cudnn"
    EFFICIENT = "efficient"


# torch's name in its enable_*_sdp switches, and its SDPBackend.
_KERNEL_NAMES: dict[str, tuple[str, str]] = {
    Kernel.FLASH: ("flash", "FLASH_ATTENTION"),
    Kernel.CUDNN: ("cudnn", "CUDNN_ATTENTION"),
    Kernel.EFFICIENT: ("mem_efficient", "EFFICIENT_ATTENTION"),
    "math": ("math", "MATH"),
}


class FftRunner(OnTorch, ArrayFft):
    """Runs an FFT with `torch.fft`."""

    template = "torch_fft"
    wraps = "cufft"
    candidate_rules = (torch_build, *HALF_RULES)

    def settings(self) -> Sequence[Setting]:
        """Return the base class's FFT precisions, plus FP16 on NVIDIA GPUs or for powers of two on AMD."""
        has_half = self.on_nvidia or (self.on_rocm and self.workload.power_of_two)
        return [*super().settings(), self.setting("fp16")] if has_half else super().settings()

    def keywords(self, setting: Setting) -> dict[str, object]:
        """Return the axes to transform, as torch's `dim` argument."""
        return {"dim": self.workload.axes}

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """Return the `torch.fft` transform. In FP16 its inverse is left unnormalised."""
        routine, fft = super().routine(setting, memory, build), self.workload
        if setting.precision != "fp16":
            return routine
        # The inverse is left unnormalised: torch would divide in FP16, where 1/N may be zero.
        inverse = partial(self.transform(f"i{self.function_name}", setting), s=fft.shape, norm="forward")
        return routine._replace(inverse=lambda: Routine(inverse, scale=fft.points))


@rule("int4-product", "gemm", source="behaviour of PyTorch 2.11 and 2.13")
def int4_product(runner: "GemmRunner", setting: Setting) -> Verdict | None:
    """PyTorch multiplies a BF16 matrix by 4-bit weights, which it unpacks as it reads them. That pays only
    for a few rows. It needs K in multiples of 128, N in multiples of 16, and on a GPU compute capability
    8.0. It competes only if you name int4, and its error of 0.1 needs a tolerance."""
    if setting.precision != "int4" or setting not in runner.settings():
        return None
    limit, (_, n, k) = library_limit("torch_int4"), runner.workload.shape
    if runner.older_than(limit["from_version"]):
        return unsupported(f"It needs PyTorch {limit['from_version']}.")
    if runner.on_nvidia and "bf16" not in runner.device.tensor_precisions:
        return unsupported(f"It needs a GPU of compute capability {first_capability('bf16')} or later.")
    if k % limit["group"] or n % limit["columns"]:
        needs = f"int4 needs K in multiples of {limit['group']}, and N of {limit['columns']}."
        return unsupported(needs, "Pad the matrices.")
    return Verdict(
        "Only B is in 4 bits. It is packed once, and that is not in the time.",
        fix="function().with_weights(b) packs it.",
    )


class GemmRunner(OnTorch, ArrayGemm):
    """Runs a matrix product in PyTorch, including its 8-bit and 4-bit kernels."""

    precisions = _FLOATS
    template = "torch_gemm"
    wraps = "cublas"
    candidate_rules = (torch_build, int4_product)

    def settings(self) -> Sequence[Setting]:
        """Return the precisions that PyTorch multiplies in on this device. Some need a batch of one."""
        if self.on_nvidia or not self.on_accelerator:
            usual = gpu_gemm_settings(self) if self.on_nvidia else super().settings()
            unbatched_only = ("int4",) if self.on_nvidia else ("int8", "int4")
            return [*usual, *map(self.setting, unbatched_only)] if self.workload.batch == 1 else usual
        beyond_floats = _ON_MATRIX_UNITS.get(self.device.kind, ())
        offered = {*_FLOATS, *(p for p in beyond_floats if p in self.device.tensor_precisions)}
        return [setting for setting in gpu_gemm_settings(self) if setting.precision in offered]

    def can_try(self, setting: Setting) -> bool:
        """Return whether the setting can be benchmarked in PyTorch here. The MI300's FP8 (fnuz) cannot."""
        return super().can_try(setting) and not self._has_own_fp8(setting)

    def goes_through_wrapped(self, setting: Setting) -> bool:
        """Return whether the product calls the BLAS library, as all but PyTorch's INT4 kernel do."""
        return setting.precision != "int4"

    def _has_own_fp8(self, setting: Setting) -> bool:
        """Return whether the setting uses the MI300's FP8, whose exponent bias differs from that of ours."""
        return setting.precision == "fp8" and bool(self.device.features.get("fp8_fnuz"))

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """Return torch's product for the precision: `@`, `_int_mm`, `_scaled_mm` or its INT4 kernel."""
        import torch
        from torch.nn.functional import pad

        from precadvisor.libraries.torch.int4 import with_weights
        from precadvisor.libraries.torch.tf32 import multiplying_with_tf32

        precision, (_, n, k) = setting.precision, self.workload.shape
        _, wide, deep = self.workload.padded(precision).shape

        def padded(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
            left = pad(a, (0, deep - k)) if deep > k else a
            return (left @ pad(b, (0, wide - n, 0, deep - k)))[..., :n].contiguous()

        def int8(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
            return torch._int_mm(a.contiguous(), b.t().contiguous().t() if a.is_cuda else b.contiguous())

        def fp8(one: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
            return torch._scaled_mm(
                a.contiguous(), b.t().contiguous().t(), one, one, out_dtype=torch.bfloat16
            )

        if precision == "int4":
            packing = partial(with_weights, library_limit("torch_int4")["group"])
            return Routine(lambda a, b: packing(b)(a), with_weights=packing)
        if precision == "int8":
            return Routine(int8, output_precision="int32")
        if self._has_own_fp8(setting):
            raise NoAnswer("This GPU's fp8 cannot be returned as a function. The snippet has its code.")
        if precision == "fp8":
            one = torch.tensor(1.0, dtype=torch.float32, device=device_name(self.device))
            return Routine(partial(fp8, one), output_precision="bf16")
        multiply = padded if Layout.PADDED in setting.options else operator.matmul
        if precision in ("fp32", "tf32"):
            return Routine(multiplying_with_tf32(multiply, precision == "tf32"))
        return Routine(multiply)

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return the program for the setting, with its padding, batching and quantisation filled in."""
        _, wide, deep = self.workload.padded(setting.precision).shape
        stack, snippet = "batch, " if self.workload.batch > 1 else "", super().snippet(setting, language)
        fp8 = {"dtype": "float8_e4m3fnuz", "largest": 240} if self._has_own_fp8(setting) else {"largest": 448}
        tags = true_tags(stacked=stack, gpu=self.on_rocm)
        group = library_limit("torch_int4")["group"]
        return snippet.adding(*tags, stack=stack, wide=wide, deep=deep, group=group, **fp8)

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """Return the lines that cast and multiply, or none if the setting has options or is quantised."""
        if setting.options or setting.precision in QUANTISED:
            return ()
        switch = ["torch.backends.cuda.matmul.allow_tf32 = True"] if setting.precision == "tf32" else []
        return *switch, *super().usage(setting, language)


class ConvRunner(OnTorch, ConvolutionRunner):
    """Runs a 2-D convolution in PyTorch."""

    template = "torch_conv"
    wraps = "cudnn"

    def settings(self) -> Sequence[Setting]:
        """Return the base class's precisions and layouts, leaving out TF32 unless the GPU is NVIDIA's."""
        return [setting for setting in super().settings() if self.on_nvidia or setting.precision != "tf32"]

    def default(self) -> Setting:
        """Return the baseline setting: the base class's on NVIDIA's GPUs, and FP32 elsewhere."""
        return (
            super().default() if self.on_nvidia else next(s for s in self.settings() if s.precision == "fp32")
        )

    def searches(self, setting: Setting) -> bool:
        """Return whether `cudnn.benchmark` has an effect. On ROCm it makes MIOpen search."""
        return self.on_nvidia or self.on_rocm

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return the program for the setting, with cuDNN's benchmark mode if it searches for kernels."""
        return super().snippet(setting, language).adding(*true_tags(searches=self.searches(setting)))

    def workspace(self, setting: Setting) -> int:
        """Return the bytes of the unfolded (im2col) input, which a CPU needs unless it runs FP32."""
        # Where oneDNN has no kernel, the CPU unfolds every window into a matrix.
        unfolds = not self.on_accelerator and setting.precision != "fp32"
        windows = math.prod(self.workload.output_shape) // self.workload.out_channels
        return PRECISIONS[setting.precision].bytes_for(windows * self.workload.terms) if unfolds else 0

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """Return a call of `torch._convolution` with the setting's layout and TF32 switch."""
        import torch

        conv = self.workload
        geometry = (conv.stride,) * 2, (conv.padding,) * 2, (1, 1), False, (0, 0), conv.groups
        # What conv2d calls. It takes as arguments what are otherwise switches of the whole process:
        # cudnn.benchmark, cudnn.deterministic, cudnn.enabled and cudnn.allow_tf32.
        switches = True, False, True, setting.precision == "tf32"

        def convolve(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
            return torch._convolution(x, w, None, *geometry, *switches)

        *_, rows, columns = conv.output_shape

        def cropped(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
            return convolve(x, w)[..., :rows, :columns]

        return Routine(
            cropped if conv.needs_cropping else convolve, channels_last=Layout.NHWC in setting.options
        )

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """Return the lines that set cuDNN's switches, cast the operands and call `conv2d`."""
        conv, lines = self.workload, [self.cast_line("xw", setting)]
        if self.on_nvidia and setting.precision == "fp32":
            lines.insert(0, "torch.backends.cudnn.allow_tf32 = False")
        if self.searches(setting):
            lines.insert(0, "torch.backends.cudnn.benchmark = True")
        if Layout.NHWC in setting.options:
            lines.append("x, w = (each.to(memory_format=torch.channels_last) for each in (x, w))")
        keywords = f"stride={conv.stride}, padding={conv.padding}, groups={conv.groups}"
        return *lines, f"y = torch.nn.functional.conv2d(x, w, {keywords}){self.crop}"


class ElementwiseRunner(OnTorch, ArrayElementwise):
    """Runs an elementwise sum in PyTorch."""

    precisions = _FLOATS
    template = "torch_elementwise"


@rule("attention-back-end", "attention", source="PyTorch's scaled_dot_product_attention and its warnings")
def attention_back_end(runner: "AttentionRunner", setting: Setting) -> Verdict | None:
    """PyTorch has three fused attention kernels for GPUs. FlashAttention and cuDNN's need 16 bits and
    compute capability 8.0. The memory-efficient one also takes FP32, but BF16 only from 8.0. FlashAttention
    takes head sizes up to 256. cuDNN's stops at 128, but for the newest releases on Hopper and data-centre
    Blackwell, where a trial has to show it. It and the memory-efficient one need multiples of 8."""
    if not setting.options:
        return None
    efficient, size = Kernel.EFFICIENT in setting.options, runner.workload.shape[1]
    if lacks(runner.device, "bf16") and (not efficient or setting.precision == "bf16"):
        lowest = first_capability("bf16")
        return unsupported(f"This back end needs compute capability {lowest} for {setting.precision}.")
    largest = runner.cudnn_head_size if Kernel.CUDNN in setting.options else 256
    if not efficient and size > largest:
        return unsupported(f"On this GPU, this back end takes head sizes up to {largest}.")
    most, attention = library_limit("cudnn_attention")["most_batch_or_heads"], runner.workload
    if Kernel.CUDNN in setting.options and (
        attention.shape[0] == 1 or max(attention.batch, attention.heads) > most
    ):
        return unsupported(
            f"This back end needs two positions or more, and a batch and heads of up to {most}."
        )
    if Kernel.FLASH not in setting.options and size % 8:
        return unsupported("This back end needs a head size that is a multiple of 8.")
    return None


class AttentionRunner(OnTorch):
    """Runs `scaled_dot_product_attention`, with each of its fused kernels on NVIDIA's GPUs."""

    family = "attention"
    precisions = _FLOATS
    template = "torch_attention"
    candidate_rules = (torch_build, attention_back_end)

    def settings(self) -> Sequence[Setting]:
        """Return the settings to try: on NVIDIA's GPUs, FP64, the default and each fused 16-bit kernel.

        Other devices get one setting for each precision.
        """
        if not self.on_nvidia:
            return super().settings()
        return [
            self.setting("fp64"),
            self.default(),
            *(self.setting(p, kernel) for p in HALVES for kernel in Kernel),
        ]

    @property
    def cudnn_head_size(self) -> int:
        """The largest head size that cuDNN's attention may take on this GPU."""
        limit = library_limit("cudnn_attention")
        large = self.device.compute_capability in limit["large_on"]
        return int(limit["large_head_size" if large else "head_size"])

    def needs_trial(self, setting: Setting) -> bool:
        """Return whether the setting uses cuDNN's kernel at a head size that it may not support."""
        certain = library_limit("cudnn_attention")["head_size"]
        return Kernel.CUDNN in setting.options and certain < self.workload.shape[1] <= self.cudnn_head_size

    def is_plain_cast(self, setting: Setting) -> bool:
        """Return whether torch picks the setting's kernel by default: the first in its order that works."""
        if not setting.options:
            return True
        preferred, order = library_limit("cudnn_attention_preferred"), [Kernel.FLASH, Kernel.EFFICIENT]
        on_such_a_gpu = self.device.compute_capability in preferred["on"]
        if on_such_a_gpu and not self.older_than(preferred["from_version"]):
            order.insert(0, Kernel.CUDNN)
        settings = (self.setting(setting.precision, kernel) for kernel in order)
        able = (s for s in settings if not (attention_back_end.check(self, s) or self.needs_trial(s)))
        return setting == next(able, None)

    def workspace(self, setting: Setting) -> int:
        """Return the bytes that unfused attention needs for its scores on a GPU, or 0 if it is fused."""
        # Without a fused kernel the scores are stored, a few times over. On NVIDIA's GPUs only FP64 has none.
        scores: int = self.workload.batch * self.workload.heads * self.workload.shape[0] ** 2
        if not self.on_accelerator or (self.on_nvidia and setting.precision != "fp64"):
            return 0
        return 4 * (8 if setting.precision == "fp64" else 4) * scores

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """Return a call of `scaled_dot_product_attention`, restricted to the setting's kernel if any."""
        import torch

        attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=self.workload.causal)
        rivals = [
            (
                getattr(torch.backends.cuda, f"{name}_sdp_enabled"),
                getattr(torch.backends.cuda, f"enable_{name}_sdp"),
            )
            for kernel, (name, _) in _KERNEL_NAMES.items()
            if kernel not in setting.options
        ]

        def with_one_kernel(*operands: torch.Tensor) -> torch.Tensor:
            """Run attention with all of torch's back ends but the chosen one turned off, then restore them.

            `sdpa_kernel` does the same, but takes longer than a short sequence does.
            """
            switches = [switch for is_on, switch in rivals if is_on()]
            try:
                for switch in switches:
                    switch(False)
                return attend(*(x.contiguous() if x.stride(-1) != 1 else x for x in operands))
            finally:
                for switch in switches:
                    switch(True)

        return Routine(with_one_kernel if setting.options else attend)

    def snippet(self, setting: Setting, language: str) -> Snippet:
        """Return the program for the setting, which selects its fused kernel if it names one."""
        snippet = super().snippet(setting, language)
        return (
            snippet.adding("fused", backend=_KERNEL_NAMES[setting.options[0]][1])
            if setting.options
            else snippet
        )

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """Return the lines that cast q, k and v, and run attention with the setting's kernel."""
        cast = (
            f"q, k, v = ({self.cast_code('x', PRECISIONS[setting.precision].type_name)} for x in (q, k, v))"
        )
        call = (
            f"y = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal={self.workload.causal})"
        )
        if not setting.options:
            return cast, call
        kernel = f"torch.nn.attention.SDPBackend.{_KERNEL_NAMES[setting.options[0]][1]}"
        return cast, f"with torch.nn.attention.sdpa_kernel({kernel}):", f"    {call}"
