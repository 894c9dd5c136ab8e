"""Makes the short hashes that serve as keys in the cache."""

import json

try:  # hashlib gives this same function, but first loads OpenSSL, which a stored answer would notice.
    from _blake2 import blake2b
except ImportError:
    from hashlib import blake2b


def digest(*values: object) -> str:
    """Return a hash of JSON values, as 24 hexadecimal digits."""
    return blake2b(json.dumps(values, sort_keys=True).encode(), digest_size=12).hexdigest()
