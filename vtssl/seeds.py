"""Every random draw is a function of the run's seed and a position, so there is no generator to save."""

import hashlib


def stable_hash(*parts: object) -> int:
    """A 63-bit hash that, unlike Python's `hash`, is the same in every process."""
    text = "\0".join(map(str, parts)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) >> 1
