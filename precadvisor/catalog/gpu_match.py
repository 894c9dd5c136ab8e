"""The product that a GPU's name was matched to, and the findings that say what the match assumed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from precadvisor.catalog.facts.gpus import Product
from precadvisor.core.results import Finding
from precadvisor.core.units import join_words, quote

_Item = TypeVar("_Item")


class Match(NamedTuple):
    """A product that a name matches, with what had to be assumed."""

    product: Product
    findings: tuple[Finding, ...] = ()
    others: Sequence[Product] = ()  # The name matches these as well.
    stand_in: bool = False  # The GPU is not this product, and only borrows its figures.


def stand_in(name: str, product: Product, family: str) -> Match:
    """Return a match that uses `product` in place of an unlisted GPU of its family, with a warning."""
    message = (
        f"{quote(name)} is not in the database. The {product.name} stands in for its family "
        f"({family}), so the times may be far off."
    )
    fix = "Run `precadvisor probe --json` on it, and pass that file as the device."
    return Match(product, (Finding("device-family", "warning", message, fix),), stand_in=True)


def first_of(name: str, products: Sequence[Product], most_listed: int) -> Match:
    """Match a GPU's name to the first of several products that it fits, with a finding that says so.

    The finding names up to `most_listed` of the other products.
    """
    first, *others = products
    message = f"{quote(name)} is taken for the {first.name}."
    if others:
        message += f" It also fits the {list_products(others, most_listed)}."
    return Match(first, (assumed_finding("info", message),), others)


def assumed_finding(severity: str, message: str) -> Finding:
    """Build the finding that says which product a name was assumed to mean."""
    return Finding("device-assumed", severity, message, "`precadvisor devices` lists the full names.")


def list_products(products: Sequence[Product], most: int) -> str:
    """List the products' names for a message, and count those beyond `most`.

    One product of each compute capability comes first, so that a shortened list shows the real choice.
    """
    firsts = {product.compute_capability: product.name for product in reversed(products)}
    names = sorted((product.name for product in products), key=lambda name: name not in firsts.values())
    if len(names) > most:
        names = [*names[:most], f"{len(names) - most} more"]
    return join_words(names)


def prefer(items: list[_Item], condition: Callable[[_Item], object]) -> list[_Item]:
    """Return the items that meet the condition, or all of them if none does."""
    return [item for item in items if condition(item)] or items
