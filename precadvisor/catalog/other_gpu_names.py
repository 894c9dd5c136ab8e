"""Matches the name of an AMD, Intel or Apple GPU, and whatever else is known of it, to a product."""

import re
import unicodedata
from functools import cache

from precadvisor.catalog.facts.gpus import Product, products
from precadvisor.catalog.facts.other_gpus import (
    Architecture,
    architectures,
    gfx_by_code_name,
    kind_by_brand,
)
from precadvisor.catalog.gpu_description import GpuDescription
from precadvisor.catalog.gpu_match import Match, first_of, prefer, stand_in

_OPTIONAL = re.compile(
    r"\b(amd|intel|apple|radeon|instinct|rx|arc|graphics|gpu|data center|ai|pro(?= [a-z] \d))\b"
)
# After a model, one of these makes it another product.
_SUFFIX = r"(?! (xtx|xt|gre|[msxa]|pro|max|ultra)\b)"
_MEMORY = re.compile(r"\b(\d{1,3}) g(?:i?b)?\b")
_GPU_CORES = re.compile(r"\b(\d{1,3}) (?:c(?:ores?)? )?gpu\b|\b(\d{1,3}) cores?\b(?! cpu)")
_MOST_LISTED = 3
_MEMORY_SHOWN = (0.85, 1.1)  # Of a card's memory. A driver keeps some of it back.


def spell(name: str) -> str:
    """Normalise a name: lower case, a space between letters and digits, and no punctuation."""
    text = unicodedata.normalize("NFKC", name.replace("™", " ")).lower()
    return " ".join(re.findall(r"[a-z]+|[0-9]+", re.sub(r"\((r|tm)\)|\b0x[0-9a-f]{4}\b", " ", text)))


def named_memory_gb(name: str) -> int | None:
    """Return the memory size that a name gives, or None."""
    size = _MEMORY.search(spell(name))
    return int(size[1]) or None if size else None


def _model(spelling: str) -> str:
    """Reduce a normalised name to its model, by removing brand words."""
    return " ".join(_OPTIONAL.sub(" ", spelling).split())


@cache
def _models() -> list[tuple[str, Product]]:
    """List each model name and alias of the AMD, Intel and Apple products, with its product."""
    others = (product for product in products().values() if product.architecture)
    return [(_model(spell(name)), each) for each in others for name in (each.name, *each.aliases)]


def kind_of(seen: GpuDescription) -> str | None:
    """Infer a GPU's maker from its description, as a device kind such as "amd-gpu" or "intel-gpu".

    Return the description's own kind if it has one. Otherwise, None means NVIDIA's or unknown.
    """
    if seen.kind or seen.gfx_target:
        return seen.kind or "amd-gpu"
    spelling = spell(seen.name)
    makers = {"amd": "amd-gpu", "intel": "intel-gpu"}
    if kind := kind_by_brand(spelling):
        return kind
    # With no brand, only a whole model of letters and digits counts: a Ryzen is a 7600 too.
    model, maker = _model(_MEMORY.sub("", spelling)), makers.get(spelling.partition(" ")[0])
    mixed = re.search(r"\d", model) and not model.isdecimal()
    bare = (product for known, product in _models() if mixed and known == model)
    found = next(bare, None) or product_in_chip(seen.name)
    return found.kind if found and maker in (None, found.kind) else None


def product_in_chip(name: str) -> Product | None:
    """Return the integrated GPU of the processor that is named, or None.

    Unless PyTorch's usual builds can use that GPU, the name must include a word such as "GPU".
    """
    spelling = spell(name)
    wanted = re.search(r"\b(i?gpu|graphics|radeon|arc)\b", spelling)
    inside = (p for p in products().values() if p.chips and (wanted or p.leads))
    return next((p for p in inside if re.search(rf"\b({p.chips})\b", spelling)), None)


def match_product(seen: GpuDescription, kind: str) -> Match | None:
    """Find the database's product for a reported AMD, Intel or Apple GPU, or else a similar one.

    The name counts most: a user can override the gfx target, and several products share a PCI id.
    """
    spelling = spell(seen.name)
    own = list(products(kind).values())
    written = re.search(r"(?i)gfx(\d{2,3}[0-9a-f])\b", seen.name)
    gfx = seen.gfx_target or (f"gfx{written[1].lower()}" if written else gfx_by_code_name(spelling))
    ids = [f"{seen.pci_device_id:04x}"] if seen.pci_device_id else re.findall(r"0x(\w{4})", seen.name.lower())
    chip = [product for product in own if any(each in product.pci_ids for each in ids)]
    in_chip = product_in_chip(seen.name)
    # lspci's "RX 6700/6700 XT/6750 XT" lists what a chip is sold as.
    if fits := _named(spelling, kind, several="/" in seen.name) or ([in_chip] if in_chip else []):
        return _choose(fits, seen)
    family = _family(spelling, kind)
    if family and re.search(r"\b(rx|w|mi|arc [ab]) \d\d", spelling):
        return _stand_in(seen, _relative(spelling, family))  # A product that we do not list.
    if gfx := chip[0].gfx_target if chip else gfx:
        chip = [*chip, *(p for p in own if p.gfx_target == gfx and p not in chip)]
    family = next((a for a in architectures().values() if gfx and a.gfx and re.fullmatch(a.gfx, gfx)), family)
    if chip and seen.compute_units:
        # Owners of an integrated GPU often pass it off as a card of the same architecture.
        kin = [p for p in own if p.architecture == chip[0].architecture and p.integrated]
        sized = [p for p in (*chip, *kin) if p.units == seen.compute_units]
        return _choose(list({p.name: p for p in sized}.values()), seen) if sized else _stand_in(seen, chip[0])
    if chip:
        return _choose(chip, seen)
    return _stand_in(seen, products()[family.like]) if family else None


def _stand_in(seen: GpuDescription, product: Product) -> Match:
    """Match an unlisted GPU to a product of the same architecture."""
    return stand_in(seen.name, product, product.architecture)


def _named(spelling: str, kind: str, *, several: bool) -> list[Product]:
    """Return the GPU products of the maker `kind` whose model name occurs in the normalised name `spelling`.

    Without `several`, only those with the longest matching model name are returned.
    """
    if kind == "apple-gpu":  # The cores are read apart, as people write them in many ways.
        chip = re.search(r"\bm \d( pro| max| ultra)?\b", spelling)
        return [product for model, product in _models() if chip and model == chip[0]]
    asked = f" {_model(spelling)} "
    held = [(model, p) for model, p in _models() if f" {model} " in asked and p.kind == kind]
    held = [(model, p) for model, p in held if re.search(rf" {model}\b{_SUFFIX}", asked)]
    longest = max((len(model) for model, _ in held), default=0)
    return list({p.name: p for model, p in held if several or len(model) == longest}.values())


def _family(spelling: str, kind: str) -> Architecture | None:
    """Return the architecture that a normalised name belongs to, or None."""
    own = [each for each in architectures().values() if each.kind == kind]
    exact = (each for each in own if _model(spelling) == spell(each.name))
    return next(exact, None) or next((a for a in own if a.names and re.search(a.names, spelling)), None)


def _relative(spelling: str, family: Architecture) -> Product:
    """Return the discrete GPU of the architecture `family` with the model number nearest to the name's."""

    def number(text: str) -> int:
        """Return the first model number in the text, or 0."""
        return int(next(iter(re.findall(r"\d{2,4}", text)), 0))

    kin = [p for p in products().values() if p.architecture == family.name and not p.integrated]
    return min(kin, key=lambda p: abs(number(p.name) - number(spelling)), default=products()[family.like])


def _choose(fits: list[Product], seen: GpuDescription) -> Match:
    """Choose among the products that a name fits, by the stated cores and memory."""
    counts = [int(gpu or bare) for gpu, bare in _GPU_CORES.findall(spell(seen.name))]
    for units in (seen.compute_units, *reversed(counts)):
        fits = [product for product in fits if product.units == units] or fits
    if seen.memory_bytes and not fits[0].integrated:
        shown, (least, most) = seen.memory_bytes / 2**30, _MEMORY_SHOWN
        fits = prefer(fits, lambda p: any(least < shown / size < most for size in p.memory_sizes_gb))
    stated = seen.system_memory_bytes or seen.memory_bytes
    if gigabytes := stated / 2**30 if stated else named_memory_gb(seen.name):
        fits = prefer(fits, lambda p: gigabytes in p.memory_sizes_gb)
        fits = prefer(fits, lambda p: any(gigabytes < _MEMORY_SHOWN[1] * size for size in p.memory_sizes_gb))
    elif all(product.integrated and product.memory_gb for product in fits):
        # The smallest size of some Apple chips is sold only with the fewer cores.
        fits = sorted(fits, key=lambda product: product.memory_gb)
    return first_of(seen.name, fits, _MOST_LISTED) if len(fits) > 1 else Match(fits[0])
