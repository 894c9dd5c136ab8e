"""libraries.toml and its kin. Their headers say what each field means."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from precadvisor.backends import BACKENDS
from precadvisor.catalog.facts.other_gpus import architectures
from precadvisor.core.devices import OTHER_GPU_KINDS
from tests.catalog.facts.schemas.common import Precision, Share, Sourced, Text


class Efficiency(Sourced):
    library: list[Text] | None = None
    family: list[Text] | None = None
    kind: list[Literal[(*BACKENDS, *OTHER_GPU_KINDS)]] | None = None
    precision: list[Precision] | None = None
    variant: list[Text] | None = None
    path: list[Literal["matrix", "vector", "emulated"]] | None = None
    capability: list[Text] | None = None
    architecture: list[Literal[tuple(architectures())]] | None = None
    training: list[bool] | None = None
    part: Text | None = None
    without: Text | None = None
    features: dict[Literal["tensor_cores", "native"], bool] = {}
    call_seconds: NonNegativeFloat | None = None
    compute: Share | None = None
    memory: Share | None = None
    reach: float | None = Field(None, gt=0, le=2)  # FP16 sums can double the rate of the peak's FP32 sums.
    threaded: bool | None = None
    computes_in_fp32: bool | None = None
    kernel_seconds: PositiveFloat | None = None
    matrix: Share | None = None
    depthwise: Share | None = None
    convolution: Share | None = None
    convolution_call_seconds: NonNegativeFloat | None = None
    extra_calls: NonNegativeInt | None = None
    fuses: bool | None = None
    casts: bool | None = None
    transposes: bool | None = None
    computes_in: Precision | None = None
    activations_in: Precision | None = None


class PowerLimits(Sourced):
    watts: dict[Text, PositiveFloat]
