"""Matches an NVIDIA GPU's name, as a driver prints it or a person types it, to a product."""

import re
from functools import cache
from typing import NamedTuple

from precadvisor.catalog.facts.architectures import architecture_names, nearest_capability
from precadvisor.catalog.facts.gpus import (
    Family,
    Product,
    family_of_chip,
    family_of_name,
    is_too_old,
    products,
    typical_product,
)
from precadvisor.catalog.gpu_description import GpuDescription
from precadvisor.catalog.gpu_match import Match, assumed_finding, first_of, list_products, prefer, stand_in
from precadvisor.catalog.gpu_models import identify
from precadvisor.catalog.memory_sizes import GIB
from precadvisor.catalog.name_words import Words, brands, optional_words, read_words
from precadvisor.core.devices import NVIDIA_KIND
from precadvisor.core.errors import BadInput
from precadvisor.core.units import quote, squash

_CUT_SHORT = ("...", "…")  # nvidia-smi's table does this to long names.
_MOST_LISTED = 6


class Clues(NamedTuple):
    """What is known of a GPU beside its name, to choose among the products that the name fits."""

    compute_capability: str | None
    memory_gb: float | None
    sms: int | None = None


class _Entry(NamedTuple):
    """A product, with its names prepared for matching."""

    product: Product
    whole_names: tuple[str, ...]
    words: frozenset[str]
    needed: tuple[frozenset[str], ...]  # For each of its names, the words that cannot be left out.


@cache
def _entries() -> tuple[_Entry, ...]:
    """Prepare the names of every NVIDIA product for matching."""
    entries = []
    architectures, optional = architecture_names(), optional_words()
    for product in products(NVIDIA_KIND).values():
        names = (product.name, *product.aliases)
        word_sets = [read_words(name).words for name in names]
        architecture = architectures[product.compute_capability].lower()
        words = frozenset({architecture}).union(*word_sets)
        if product.laptop:
            words |= {"laptop"}
        if not (product.integrated or "sxm" in words):
            words |= {"pcie"}
        needed = tuple(word_set - optional for word_set in word_sets)
        entries.append(_Entry(product, tuple(map(squash, names)), words, needed))
    return tuple(entries)


def _fitting(words: frozenset[str]) -> list[_Entry]:
    """Return the NVIDIA products that match the words of a GPU's name.

    A product matches if it has all of the words, and they include every required word of one of its names.
    """
    return [e for e in _entries() if words <= e.words and any(needed <= words for needed in e.needed)]


def _known(words: frozenset[str]) -> frozenset[str]:
    """Return those of the words that occur in the name of some NVIDIA product in the database."""
    return frozenset(word for word in words if any(word in entry.words for entry in _entries()))


def match_product(seen: GpuDescription, *, guess: bool) -> Match | None:
    """Find the database's product for a reported NVIDIA GPU, or else a similar one to use in its place.

    With `guess`, a name may have unknown words. Return None if nothing fits.
    """
    name = seen.name
    chip = family_of_chip(seen.pci_device_id) if seen.pci_device_id else None
    capability = seen.compute_capability or (chip.like.compute_capability if chip else None)
    clues = Clues(capability, seen.memory_bytes and seen.memory_bytes / GIB, seen.compute_units)
    if capability and int(capability.split(".")[0]) < 3:
        raise BadInput(f"compute capability {capability} is older than Kepler (3.0), the oldest covered")
    try:
        match = _find_product(name, clues) or (_guess_product(name, clues) if guess else None)
    except BadInput:
        if capability is None:
            raise
        match = None
    if capability is None or (match and match.product.compute_capability == capability):
        return match
    if chip and chip.like.compute_capability == capability:
        return stand_in(name, chip.like, chip.name)
    return stand_in(name, typical_product(nearest_capability(capability)), f"compute capability {capability}")


def _find_product(name: str, clues: Clues) -> Match | None:
    """Find the product whose name has every word of `name`, or None.

    `clues` are the reported capability, memory and SM count. Raise `BadInput` if products with different
    precisions remain.
    """
    asked = read_words(name)
    if is_too_old(asked.spelling):
        raise BadInput(f"{quote(name)} is older than Kepler (2012), the oldest architecture that is covered")
    if name.endswith(_CUT_SHORT):
        start = squash(name)
        fits = [e for e in _entries() if e.whole_names[0].startswith(start) and e.whole_names[0] != start]
        # A name that would have fitted the column was not cut. Old drivers leave out the maker.
        room = len(name.replace("…", "...").removeprefix("NVIDIA "))
        fits = [e for e in fits if len(_as_printed(e.product)) > room]
        # The digits of a name cut short need not be its memory size.
        return _choose(name, fits, clues, None)
    return _choose(name, _fitting(asked.words), clues, asked.memory_gb)


def _as_printed(product: Product) -> str:
    """Return a product's name as drivers print it: a larger edition has the name of the smaller."""
    bare = re.sub(r" \d+GB$", "", product.name)
    return bare if bare in products() else product.name


def _guess_product(name: str, clues: Clues) -> Match | None:
    """Guess the product for a name that has unknown words, with a finding that says so."""
    asked = read_words(name)
    # Without one of NVIDIA's words, "Apple A10" would pass for an A10.
    if "nvidia" in asked.spelling or asked.words & brands() or "titan" in asked.words:
        for words in (_known(asked.words), asked.words - brands()):
            if match := _choose(name, _fitting(words), clues, asked.memory_gb):
                message = f"No product is called {quote(name)}; it is taken for the {match.product.name}."
                return Match(match.product, (assumed_finding("warning", message),))
    family = family_of_name(asked.spelling)
    return stand_in(name, _relative(asked, family), family.name) if family else None


def _relative(asked: Words, family: Family) -> Product:
    """Pick a known GPU to stand in for an unlisted one: the family's product with the same model number.

    If none shares a number with the name in `asked`, return the family's default product.
    """
    numbers = {word for word in asked.words if re.search(r"\d\d", word)}
    relatives = [
        entry
        for entry in _entries()
        if entry.product.compute_capability == family.like.compute_capability and numbers & entry.words
    ]
    return (
        max(relatives, key=lambda entry: len(entry.words & asked.words)).product if relatives else family.like
    )


def _choose(name: str, fits: list[_Entry], clues: Clues, named_memory_gb: int | None) -> Match | None:
    """Narrow down the products that fit a name by the reported capability, SM count and memory size.

    Return None if none is left, and raise `BadInput` if those left support different precisions.
    """
    if clues.compute_capability:
        fits = [entry for entry in fits if entry.product.compute_capability == clues.compute_capability]
    if not fits:
        return None
    fits = prefer(fits, lambda entry: squash(name) in entry.whole_names)
    fits = prefer(fits, lambda entry: entry.product.units == clues.sms)
    if named_memory_gb:
        fits = prefer(fits, lambda entry: entry.product.memory_gb == named_memory_gb)
    elif seen := clues.memory_gb:  # A driver keeps some of the memory back.
        fits = prefer(fits, lambda entry: 0.85 < seen / entry.product.memory_gb < 1.05)
    if not name.endswith(_CUT_SHORT):
        fits = prefer(fits, lambda entry: not entry.product.laptop)
    first, *others = found = [entry.product for entry in fits]
    if not others and not name.endswith(_CUT_SHORT):
        return Match(first)
    if any(_abilities(other) != _abilities(first) for other in others):
        remedy = "`nvidia-smi -L` prints the whole name" if name.endswith(_CUT_SHORT) else "say which"
        listed = list_products(found, _MOST_LISTED)
        raise BadInput(f"{quote(name)} fits GPUs that need different advice: {listed}; {remedy}")
    return first_of(name, found, _MOST_LISTED)


def _abilities(product: Product) -> object:
    """Return a value that is equal for products that can run the same precisions."""
    return product.compute_capability, identify(product.name, product.compute_capability)


def products_within(text: str) -> list[Product]:
    """Return the products whose model name is somewhere among the text's words."""
    return [entry.product for entry in _fitting(_known(read_words(text).words))]


def products_with_words(text: str) -> list[Product]:
    """Return the products whose names have every word of the text."""
    words = read_words(text).words
    return [entry.product for entry in _entries() if words and words <= entry.words]
