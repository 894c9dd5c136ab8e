"""OpenCV, for image filters on the CPU."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from precadvisor.backends.memory import Memory
from precadvisor.catalog.facts.installing import install_command
from precadvisor.core.precisions import PRECISIONS
from precadvisor.core.setting import Setting
from precadvisor.runners.array_runners import ArrayFilter
from precadvisor.runners.base import Library
from precadvisor.runners.locate import locate_package
from precadvisor.runners.routine import Routine

_DISTRIBUTIONS = [
    f"opencv{contrib}-python{headless}" for contrib in ("", "-contrib") for headless in ("", "-headless")
]


class FilterRunner(ArrayFilter):
    """Image filters with cv2.filter2D."""

    template = "opencv_filter"

    def routine(self, setting: Setting, memory: Memory, build: Path) -> Routine:
        """Build the routine that filters each image of the batch with a zero border."""
        import cv2
        import numpy as np

        def call(images: Any, weights: Any) -> Any:
            """Filter each image with cv2.filter2D, and return the results as one array."""
            output = np.empty(images.shape, images.dtype)
            for image, target in zip(images, output, strict=True):
                cv2.filter2D(image, -1, weights[0], dst=target, borderType=cv2.BORDER_CONSTANT)
            return output

        return Routine(call)

    def usage(self, setting: Setting, language: str) -> Sequence[str]:
        """Return the line of Python that runs the filter."""
        dtype = PRECISIONS[setting.precision].type_name
        return [f'y = cv2.filter2D(x.astype("{dtype}"), -1, w, borderType=cv2.BORDER_CONSTANT)']


LIBRARY = Library(
    name="opencv",
    title="OpenCV",
    kinds=("cpu",),
    locate=partial(locate_package, "cv2", *_DISTRIBUTIONS),
    install_command=partial(install_command, "opencv"),
    runners=(FilterRunner,),
)
