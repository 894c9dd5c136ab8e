"""The layers of a convolutional network, from its stages."""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise

from precadvisor.catalog.facts.models import Stage, block_named
from precadvisor.workloads.base import Shape
from precadvisor.workloads.models.base import LayerWork, pointwise


def convolutional_layers(stages: Iterable[Stage], image: Shape, channels: int = 3) -> Iterator[LayerWork]:
    """Yield the work of each layer in these stages, for one image of this height and width."""
    height, width = image
    for stage in stages:
        block = block_named(stage.block)
        for repeat in range(stage.repeats):
            before = LayerWork("copy", channels * height * width, 0)
            entering, positions = channels, height * width
            if repeat == 0:
                height, width = math.ceil(height / stage.stride), math.ceil(width / stage.stride)
            if not block.convolutions:
                channels = stage.channels or channels
                yield before._replace(outputs=channels * height * width)
            # The first spatial filter takes the stride.
            strided = next((i for i, conv in enumerate(block.convolutions) if conv.kernel > 1), 0)
            for index, conv in enumerate(block.convolutions):
                inputs, channels_in = channels * positions, 1 if conv.depthwise else channels
                if not conv.depthwise:
                    channels = round(entering * conv.expand if conv.expand else stage.channels * conv.width)
                positions = height * width if index >= strided else positions
                weights = channels_in * channels * conv.kernel**2
                kind = "depthwise" if conv.depthwise else "convolution"
                yield LayerWork(kind, inputs, channels * positions, 2 * weights * positions, weights)
                yield pointwise(channels * positions, repeats=block.pointwise)
            outputs = channels * height * width
            if block.projects and (channels != entering or outputs != before.inputs):
                weights = entering * channels
                yield LayerWork("convolution", before.inputs, outputs, 2 * weights * height * width, weights)
                yield pointwise(outputs)
            if block.projects or (block.residual and outputs == before.inputs):
                yield pointwise(outputs, operands=2)


def classifier_layers(sizes: Iterable[int]) -> Iterator[LayerWork]:
    """Yield a fully connected layer for each consecutive pair of sizes."""
    for inputs, outputs in pairwise(sizes):
        yield LayerWork("product", inputs, outputs, 2 * inputs * outputs, inputs * outputs)
