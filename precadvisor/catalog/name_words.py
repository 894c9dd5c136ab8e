"""Normalises the many ways to write a GPU's name, and reads counts such as "2x"."""

import re
import unicodedata
from typing import NamedTuple

from precadvisor.core.resources import DATABASE, read_toml

_PATH = DATABASE / "gpu_spellings.toml"
_COUNT_WORDS = {"dual": 2, "two": 2, "triple": 3, "three": 3, "quad": 4, "four": 4, "six": 6, "eight": 8}
_COUNT = rf"(?i:([1-9]\d{{0,2}}) ?[x×*] ?|({'|'.join(_COUNT_WORDS)})[ -]|([1-9]) (?=[a-z]{{3}}|[a-z]\d))"
# In "PCIe x8" the number is of lanes, and in "Tegra X2" it is part of the name.
_COUNT_AFTER = r"(?i:(?<!pcie)(?<!tegra) \(?[x×*] ?([1-9]\d?)\)?|(?<=\d)[x×*]([1-9]))"


class Words(NamedTuple):
    """A GPU's name, normalised and split into words."""

    spelling: str  # Every word but the memory size, in order.
    words: frozenset[str]  # Those that tell products apart.
    memory_gb: int | None


def brands() -> set[str]:
    """Return NVIDIA's brand words, such as "geforce"."""
    return set(read_toml(_PATH)["brands"])


def optional_words() -> set[str]:
    """Return the words that may be left out of an NVIDIA product's name."""
    return brands().union(read_toml(_PATH)["optional"])


def read_words(name: str) -> Words:
    """Normalise an NVIDIA GPU's name, and split it into its words and its memory size."""
    text = unicodedata.normalize("NFKC", name.replace("™", " ").replace("×", "x")).lower()
    for pattern, replacement in read_toml(_PATH)["rewrites"]:
        text = re.sub(pattern, replacement, text)
    sizes = [int(word.removesuffix("GB")) for word in text.split() if word.endswith("GB")]
    words = [word for word in text.split() if not word.endswith("GB")]
    telling = frozenset(words).difference(read_toml(_PATH)["noise"])
    return Words(" ".join(words), telling, next(filter(None, sizes), None))


def counted_names(text: str) -> list[tuple[str, int]]:
    """Split "2x RTX 3090 + RTX 3060" into its names and their counts."""
    counted = []
    for part in re.split(r"(?i) ?[+&] ?(?=\w{2})(?<!max\+ )| and |, ", text):
        if before := re.fullmatch(rf"{_COUNT}(.+?)(?:(?<=\d)'?s)?", part):
            counted.append((before[4], _count_of(before)))
        elif after := re.fullmatch(rf"(.+?){_COUNT_AFTER}", part):
            counted.append((after[1], int(after[2] or after[3])))
        else:
            counted.append((part, 1))
    return counted


def count_before(text: str) -> int:
    """Return the number of GPUs at the end of the text, such as 2 for "I have 2x NVIDIA ", or else 1."""
    found = re.search(rf"\b{_COUNT}(?i:(?:NVIDIA|AMD|Intel) )?$", text)
    return _count_of(found) if found else 1


def _count_of(found: re.Match[str]) -> int:
    """Return the number in a match of `_COUNT`, written as digits or as a word."""
    return _COUNT_WORDS[found[2].lower()] if found[2] else int(found[1] or found[3])


def slug(name: str) -> str:
    """Turn a GPU's name into an id, such as "rtx-4090"."""
    words = re.findall(r"[a-z0-9]+", name.lower())
    dropped = ("nvidia", "geforce", "gpu", "generation", "edition")
    return "-".join(word for word in words if word not in dropped) or "gpu"
