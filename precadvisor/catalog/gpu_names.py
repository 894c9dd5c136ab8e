"""Matches the name of any maker's GPU to a product in the database.

The makers build their names differently, so `nvidia_names` and `other_gpu_names` hold the rules for each.
"""

from precadvisor.catalog import nvidia_names, other_gpu_names
from precadvisor.catalog.facts.gpus import Product, products
from precadvisor.catalog.gpu_description import GpuDescription
from precadvisor.catalog.gpu_match import Match
from precadvisor.core.devices import NVIDIA_KIND
from precadvisor.core.units import squash


def match_product(seen: GpuDescription, kind: str, *, guess: bool) -> Match | None:
    """Find the database's product for a reported GPU of the maker `kind`. None if its family is unknown.

    Without `guess`, every word of an NVIDIA GPU's name must fit the product.
    """
    if kind == NVIDIA_KIND:
        return nvidia_names.match_product(seen, guess=guess)
    return other_gpu_names.match_product(seen, kind)


def search_products(text: str, kind: str | None = None) -> list[Product]:
    """Return the products whose names contain the text or its words, or whose architecture it names."""
    part = squash(text)
    by_words = {product.name for product in nvidia_names.products_with_words(text)}
    return [
        product
        for product in products(kind).values()
        if product.name in by_words
        or (part and any(part in squash(name) for name in (product.name, *product.aliases)))
        or (product.architecture and part in (squash(product.architecture), product.gfx_target))
    ]
