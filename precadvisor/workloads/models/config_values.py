"""The numbers in a config.json, under whichever names its family gives them."""

from collections.abc import Mapping
from typing import Any

from precadvisor.catalog.facts.models import config_terms
from precadvisor.core.errors import BadInput, UnknownArchitecture
from precadvisor.core.units import join_words, quote

Config = Mapping[str, Any]
LARGEST_SIZE = 2**31


def whole_number(value: object, key: str) -> int:
    """Parse a positive whole number, also from 768.0 or "768", which converters can leave."""
    try:
        number = float(value) if isinstance(value, int | float | str) else 0
    except (ValueError, OverflowError):
        number = 0
    if isinstance(value, bool) or not (1 <= number <= LARGEST_SIZE and number == int(number)):
        raise BadInput(f"{key} must be a whole number from 1 to 2^31, not {quote(value)}")
    return int(number)


def key_for(config: Config, term: str) -> str | None:
    """Return the key that this config uses for a term such as "width", or None if it sets none."""
    return next((key for key in config_terms().keys[term] if config.get(key) not in (None, 0, "0")), None)


def value_of(config: Config, term: str) -> Any:
    """Return the config's value for a term, under whichever key it uses, or None."""
    return config[key] if (key := key_for(config, term)) else None


def size(config: Config, term: str, default: int | None = None, layer: int = 0) -> int:
    """Return a size from the config, or `default`. If the config lists one per layer, return `layer`'s."""
    if (key := key_for(config, term)) is None:
        if default is None:
            keys = join_words(config_terms().keys[term][:3], "or")
            raise UnknownArchitecture(f"it gives no {keys}, so the model's size is unknown")
        return default
    value = config[key]
    if default is not None and value in (-1, "auto"):
        return default
    if isinstance(value, list) and value and term not in ("width", "depth"):
        value = value[layer % len(value)]
        if value in (None, 0):
            return default or 0
    return whole_number(value, key)


def text_part(config: Config) -> Config:
    """Return the language model's part of a config, with its family's defaults filled in."""
    if isinstance(inner := value_of(config, "text"), Mapping):
        keys = (*config_terms().shared_keys, *config_terms().keys["quantisation"])
        shared = {key: config[key] for key in keys if key in config}
        config = {**shared, **{key: value for key, value in inner.items() if value is not None}}
    return {**config_terms().defaults.get(str(config.get("model_type")).lower(), {}), **config}
