"""Ollama's tags. The head of ollama.toml says what each field means."""

import re
from typing import NamedTuple

from precadvisor.catalog.facts.checkpoints import Scheme, gguf_scheme, schemes
from precadvisor.core.errors import BadInput
from precadvisor.core.resources import DATABASE, read_toml
from precadvisor.core.units import join_words, quote

_TAG = re.compile(r"([a-z][\w.-]{0,60})(?::([\w.-]{1,80}))?", re.ASCII | re.IGNORECASE)
_QUANTISATION = re.compile(r"(?:^|-)(i?q([1-8])_\w+|q([1-8])|fp16|f16|bf16|qat)$")
_SPELLINGS = {"FP16": "F16", "QAT": "Q4_0", "Q4": "Q4_0", "Q8": "Q8_0"}
_SCALE_BITS = 0.7  # What a block's scales add for each weight, in a scheme that we have no row for.


class OllamaTag(NamedTuple):
    """What one of Ollama's tags holds."""

    model: str  # A name in models.toml.
    scheme: Scheme


def find_tag(text: str) -> OllamaTag | None:
    """Look up the model and quantisation behind an Ollama tag, such as "llama3.1:8b".

    Return None for an unknown model family. An unknown size raises `BadInput`.
    """
    if not (found := _TAG.fullmatch(text.strip().lower())):
        return None
    families = read_toml(DATABASE / "ollama.toml")["family"]
    if not (family := next((each for each in families if found[1] in each["names"]), None)):
        return None
    tag = found[2] or "latest"
    sizes = [size for size in family["sizes"] if f"{tag}-".startswith(f"{size}-")]
    size = (
        max(sizes, key=len) if sizes else None if re.match(r"[\d.x]+[bm]|medium", tag) else family["latest"]
    )
    if size not in family["sizes"]:
        raise BadInput(
            f"of {quote(found[1])} we know only the sizes {join_words(family['sizes'])}; give its GGUF file, "
            "whose path `ollama show --modelfile` prints"
        )
    name, bits = family.get("schemes", {}).get(size) or family.get("scheme", "Q4_K_M"), 0.0
    if named := _QUANTISATION.search(tag):
        name, bits = named[1].upper(), int(named[2] or named[3] or 0) + _SCALE_BITS
    name = _SPELLINGS.get(name, name)
    listed = next((scheme.bits for scheme in schemes() if scheme.name == name), None)
    return OllamaTag(family["sizes"][size], gguf_scheme(name, listed or bits)._replace(bits=listed or bits))
