"""Prefix-aware routing: finds the requests that share a prompt prefix, with no tokenizer, and picks their replica."""

import hashlib
import random
from collections.abc import Mapping

from cachetools import LRUCache
from pydantic_core import from_json, to_json

READ_BYTES = 256 << 10
SHORTEST_PREFIX = 128  # bytes, or some 30 tokens: a shorter match is not worth a longer queue
REMEMBERED_PREFIXES = 1 << 18
LOAD_FACTOR = 1.25
SEPARATING_FIELDS = ("model", "cache_salt")
PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt_embeds", "prompt", "query", "text_1")


def prefixes(body: bytes) -> list[bytes]:
    """Hashes of ever longer prefixes of a request body's prompt, each at least an eighth longer than the last."""
    try:
        fields = from_json(body[:READ_BYTES], allow_partial="trailing-strings")
    except ValueError:
        return []
    if not isinstance(fields, dict):
        return []
    digest = hashlib.blake2b(to_json([fields.get(name) for name in SEPARATING_FIELDS]), digest_size=8)
    text = b"".join(to_json(fields[name]) for name in PROMPT_FIELDS if fields.get(name))
    found, start = [], 0
    while (end := start + max(SHORTEST_PREFIX, start // 8)) <= len(text):
        digest.update(text[start:end])
        found.append(digest.digest())
        start = end
    return found


class PrefixIndex:
    """Remembers where prefixes were sent, which is the best guess at where they are cached."""

    def __init__(self) -> None:
        self._holders: LRUCache[bytes, tuple[str, ...]] = LRUCache(REMEMBERED_PREFIXES)

    def order_replicas(self, digests: list[bytes], loads: Mapping[str, int]) -> list[str]:
        """Orders replicas from best to worst by prefix match and open requests, and notes that the first gets this one.

        The longest match wins, unless that replica is well above the mean load. So a popular prefix spills over to
        others, which from then on match it as well. Once most replicas match, all count as matching.
        """
        matched: dict[str, int] = {}
        for depth, digest in enumerate(digests, 1):
            holders = loads.keys() & self._holders.get(digest, ())
            # Spilling alone would stop once the holders are within the limit, and leave the last replicas idle.
            matched |= dict.fromkeys(loads if 2 * len(holders) > len(loads) else holders, depth)
        limit = LOAD_FACTOR * sum(loads.values()) / len(loads) + 1
        # Every front shuffles alike for a prefix, so they all start it on one of the same two replicas.
        seed = digests[0] if digests else random.randbytes(8)
        shuffled = sorted(loads, key=lambda name: hashlib.blake2b(seed + name.encode()).digest())
        homes = matched.keys() | shuffled[:2]
        ordered = sorted(
            shuffled, key=lambda name: (loads[name] > limit, -matched.get(name, 0), name not in homes, loads[name])
        )
        for digest in digests:
            others = (name for name in self._holders.get(digest, ()) if name in loads and name != ordered[0])
            self._holders[digest] = (ordered[0], *others)
        return ordered
