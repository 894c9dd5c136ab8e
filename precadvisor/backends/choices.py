"""Reads PRECADVISOR_WEBGPU, which adds adapters to those that WebGPU lists."""

import os
import re

from precadvisor.core.errors import BadInput
from precadvisor.core.units import join_words, quote

VARIABLE = "PRECADVISOR_WEBGPU"
_CHOICES = ("nvidia", "software", "opengl")


def asked_for() -> frozenset[str]:
    """Return the options in PRECADVISOR_WEBGPU, such as "nvidia". Raise `BadInput` for an unknown one."""
    words = re.findall(r"[^\s,;\"']+", os.environ.get(VARIABLE, "").lower())
    if unknown := [word for word in words if word not in _CHOICES]:
        raise BadInput(f"{VARIABLE} holds {quote(unknown[0])}; it takes {join_words(_CHOICES)}, with commas")
    return frozenset(words)
