"""Says which tokens and characters of a document each of its late chunks stands for."""

from spanwise.outputs import LateChunk, LateChunkingMetadata
from spanwise.prompts.tokenizers.offsets import Piece


def describe_chunks(length: int, size: int, pieces: list[Piece | None] | None, added: int) -> LateChunkingMetadata:
    """The ranges of each chunk of `size` tokens. The text of `pieces` has `added` characters before the document."""
    chunks = []
    for start in range(0, length, size):
        stop = min(start + size, length)
        own = [piece for piece in (pieces or [])[start:stop] if piece and piece.end > max(piece.start, added)]
        chunks.append(LateChunk((start, stop), (max(0, own[0].start - added), own[-1].end - added) if own else None))
    return LateChunkingMetadata(size, length, chunks)
