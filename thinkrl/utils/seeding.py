"""Addressed randomness: a seed is a function of what it is for, not of what ran before."""

import hashlib
import json


def derive_seed(*address: object) -> int:
    """Return a 63-bit seed that depends only on `address`, JSON values like `(seed, step)`."""
    digest = hashlib.blake2b(json.dumps(address).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1
