"""The readers behind `inspect`, which find the precision that an engine, model or library runs in."""

from precadvisor.artifacts.inspection import Inspection, Layer
from precadvisor.artifacts.recognise import inspect

__all__ = ["Inspection", "Layer", "inspect"]
