"""Finds the padding in a model's arguments, so that the outputs there are not judged."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from precadvisor.arrays.values import spec_of, to_numpy

# For each known argument, whether it is true at padding. transformers and torch.nn disagree.
_INPUT_MASKS = {
    "attention_mask": False,
    "input_mask": False,
    "key_padding_mask": True,
    "src_key_padding_mask": True,
}
_DECODER_MASKS = {"decoder_attention_mask": False, "tgt_key_padding_mask": True}
_DECODER_ARGUMENTS = {"decoder_input_ids", "decoder_inputs_embeds", "tgt", *_DECODER_MASKS}


def token_masks(arguments: Iterable[tuple[str | None, object]]) -> list[NDArray[np.bool_]]:
    """Return a boolean batch × tokens array for each padding mask of a model, true at the real tokens."""
    named = {name: value for name, value in arguments if value is not None}
    # A decoder's outputs follow its own tokens, and not the encoder's.
    known = _DECODER_MASKS if _DECODER_ARGUMENTS & named.keys() else _INPUT_MASKS
    masks = []
    for name, marks_padding in known.items():
        if not spec_of(named.get(name)):
            continue
        values = to_numpy(named[name])
        is_additive = (values < 0).any()  # It is added to the scores, and is very negative at padding.
        real = values == 0 if marks_padding or is_additive else values != 0
        if real.ndim == 2 and real.any():
            masks.append(real)
    return masks
