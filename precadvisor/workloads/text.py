"""The user's own text, on which a language model's quality is judged."""

import os

from precadvisor.core.errors import BadInput
from precadvisor.core.reading import read_text
from precadvisor.workloads.sample import Operand, Sample

TEXT = "a text"  # In place of an argument's name.
LARGEST_BYTES = 64 * 2**20
_KEPT_BYTES = 100_000  # More than any trial judges. Tokenising the rest would only take time.
_LEAST_CHARACTERS = 3000  # About 512 tokens, and a margin.


def read_text_sample(given: object) -> Sample | None:
    """Read a text file as a sample. Return None unless `given` is one path that is not a NumPy file's."""
    from precadvisor.artifacts.files import open_file

    path = given[0] if isinstance(given, list | tuple) and len(given) == 1 else given
    if not isinstance(path, str | os.PathLike) or os.fsdecode(path).lower().endswith((".npy", ".npz")):
        return None
    import hashlib

    import numpy as np

    with open_file(path) as stream:
        text = read_text(stream, LARGEST_BYTES, "a text").strip()
        if len(text.encode()) < _LEAST_CHARACTERS:
            raise BadInput(f"it is too short to judge by; give at least {_LEAST_CHARACTERS:,} characters")
    data = text[:_KEPT_BYTES].encode()
    digest = hashlib.sha256(data).hexdigest()[:24]
    return (Operand(np.frombuffer(data, np.uint8), (len(data),), False, 1, digest, TEXT),)
