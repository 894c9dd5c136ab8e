"""library_limits.toml and gpu_code.toml."""

from tests.catalog.facts.schemas.common import Capability, Sourced, Strict, Text


class FromVersion(Sourced):
    from_version: Text
    on: list[Capability] = []


class FromCapability(Sourced):
    from_capability: Capability


class CudnnAttention(Sourced):
    head_size: int
    large_head_size: int
    large_on: list[Capability]
    most_batch_or_heads: int


class PackedProduct(FromVersion):
    group: int
    columns: int


class LibraryLimits(Strict):
    numpy_fp32_fft: FromVersion
    cupy_bf16: FromVersion
    torch_compile: FromCapability
    torch_int4: PackedProduct
    cudnn_attention: CudnnAttention
    cudnn_attention_preferred: FromVersion
    torchao_int4_packing: FromVersion
    vllm_bitsandbytes_plugin: FromVersion
    cusolver_64_bit: FromVersion
    cublas_emulated_fp64: FromVersion
    cublas_emulated_fp32: FromVersion


class Sign(Sourced):
    kernels: Text
    section: Text | None = None
    text: Text | None = None


class GpuCode(Strict):
    sign: list[Sign]
