"""Derives BPE merges from a vocabulary that has only scores."""

import hashlib

import numpy as np
from numpy.typing import NDArray


def merges_by_score(scores: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece merges the neighbours that make the best-scoring piece, so every split of a piece is a merge.

    A large vocabulary has millions of splits, which would take seconds to try one at a time.
    """
    if not (pieces := [piece for piece in scores if piece]):
        return []
    lengths = np.fromiter(map(len, pieces), np.int64)
    characters = np.frombuffer("".join(pieces).encode("utf-32-le"), np.uint32)
    before = _prefixes(characters, lengths)
    after = _prefixes(characters[::-1], lengths[::-1])[::-1]  # numbered from the last piece
    whole = np.repeat(np.arange(len(pieces)), lengths)
    (splits,) = np.nonzero((before[:-1] >= 0) & (after[1:] >= 0) & (whole[:-1] == whole[1:]))
    left, right = before[splits], len(pieces) - 1 - after[splits + 1]
    score = np.fromiter(map(scores.__getitem__, pieces), np.float64)[whole[splits]]
    order, texts = np.lexsort((-lengths[left], -score)), np.array(pieces, object)
    return list(zip(texts[left[order]], texts[right[order]], strict=True))


def _prefixes(characters: NDArray[np.uint32], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each character of pieces laid end to end, the piece that spells its own up to there, or -1.

    Texts are compared by a 64-bit hash: the sum of their characters, each times a random number for its place.
    """
    starts = np.repeat((ends := lengths.cumsum()) - lengths, lengths)
    factors = np.frombuffer(hashlib.shake_128().digest(8 * int(lengths.max())), np.uint64)
    terms = (characters.astype(np.uint64) + 1) * factors[np.arange(len(characters)) - starts]
    sums = terms.cumsum()
    hashes = sums - (sums - terms)[starts]
    order = hashes[ends - 1].argsort()
    known = hashes[ends - 1][order]
    # A search in order stays within the cache.
    places, found = hashes.argsort(), np.empty(len(hashes), np.int64)
    found[places] = np.searchsorted(known[:-1], hashes[places])
    return np.where(known[found] == hashes, order[found], -1)
