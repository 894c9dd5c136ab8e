"""The error message for a name that fits no device."""

import difflib
import re

from precadvisor.catalog.cpu_names import cpu_names
from precadvisor.catalog.facts.cpu_numbering import is_written_like_a_cpu
from precadvisor.catalog.facts.gpus import products
from precadvisor.catalog.facts.instances import instance_spelling, instances
from precadvisor.catalog.gpu_description import GpuDescription
from precadvisor.catalog.gpu_names import search_products
from precadvisor.catalog.name_words import brands, optional_words, read_words
from precadvisor.catalog.nvidia_names import products_within
from precadvisor.catalog.other_gpu_names import kind_of
from precadvisor.core.devices import NVIDIA_KIND
from precadvisor.core.units import join_words, quote, squash

_LEAST_LIKENESS = 1.6  # Out of 3.
_CLOSE_INSTANCE = 0.8


def unknown_name_message(name: str) -> str:
    """Write the error message for an unknown device name, with the nearest known names."""
    kind = kind_of(GpuDescription(name))
    if kind or re.search(r"(?i)\btpu", name):
        return f"unknown device {quote(name)}; {_other_advice(name, kind)}"
    if close := difflib.get_close_matches(instance_spelling(name), instances(), 4, cutoff=_CLOSE_INSTANCE):
        nearest = join_words(instances()[each].name for each in close)
        return (
            f"unknown device {quote(name)}; the nearest cloud instances are {nearest}; or give the GPU's name"
        )
    names = _nearest_names(name)
    is_cpu = names[0] not in products() if names else is_like_a_cpu(name)
    other = "a product such as i7-12700K" if is_cpu else "a compute capability such as sm_86"
    return (
        f"unknown device {quote(name)}; "
        + (f"the nearest names are {join_words(names)}; " if names else "")
        + f"`precadvisor devices` lists all, and {other} also works"
    )


def _nearest_names(text: str) -> list[str]:
    """Return up to four known names that are close to the text: all GPUs or all CPUs."""

    def model(name: str) -> str:
        """Reduce a name to its model, by removing brand words."""
        return " ".join(word for word in read_words(name).spelling.split() if word not in ignored)

    def likeness(name: str) -> float:
        """Score from 0 to 3 how closely a known device's name resembles the user's text.

        The similarity without brand words counts twice as much as that of the whole names.
        """
        whole = difflib.SequenceMatcher(None, text.lower(), name.lower()).ratio()
        return whole + 2 * difflib.SequenceMatcher(None, asked, model(name)).ratio()

    ignored = {"nvidia", *optional_words()}
    asked = model(text)
    containing = [product.name for product in search_products(text, NVIDIA_KIND) or products_within(text)]
    containing += [name for name in cpu_names() if squash(text) and squash(text) in squash(name)]
    if is_like_a_cpu(text):
        cpus = [name for name in cpu_names() if not has_a_gpus_brand(name)]
        containing = [name for name in containing if name in cpus] or cpus
    close = (name for name in (*products(NVIDIA_KIND), *cpu_names()) if likeness(name) >= _LEAST_LIKENESS)
    ranked = sorted(containing or close, key=likeness, reverse=True)
    return [name for name in ranked if (name in products()) == (ranked[0] in products())][:4]


def has_a_gpus_brand(text: str) -> bool:
    """Return whether the text has one of NVIDIA's brand words, such as "GeForce"."""
    return bool(read_words(text).words & brands())


def is_like_a_cpu(text: str) -> bool:
    """Return whether the text looks like a CPU's name, and has none of NVIDIA's words."""
    return is_written_like_a_cpu(text) and not has_a_gpus_brand(text) and "nvidia" not in text.lower()


def _other_advice(name: str, kind: str | None) -> str:
    """Write the hint for an error about an unknown non-NVIDIA device: similar names, or to give a profile."""
    own = list(products(kind)) if kind else []
    if not own:
        return "the database has only NVIDIA's, AMD's, Intel's and Apple's GPUs, so give its profile"
    nearest = join_words(difflib.get_close_matches(name, own, 3, cutoff=0))
    return f"give the GPU's model, as in {nearest}; `precadvisor devices` lists all"
