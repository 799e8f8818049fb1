"""The pool of KV cache blocks: their reference counts, and the prefix cache's index of them by digest."""

from collections import OrderedDict


class BlockPool:
    """A block is in one of three states: held by sequences, free but still findable by its digest, or blank."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently released first
        self._blank: list[int] = []
        self._untouched = 0  # blocks from here on were never used, so they have no memory behind them

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.size - self.held

    def holders(self, block: int) -> int:
        """A block's reference count."""
        return self._holders.get(block, 0)

    def allocate(self) -> int:
        """Takes a free block, and evicts a cached one only if no other is left. The caller checks `free` first."""
        if self._blank:
            block = self._blank.pop()
        elif self._untouched < self.size:
            block = self._untouched
            self._untouched += 1
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[self._digest_of.pop(block)]
        self._holders[block] = 1
        return block

    def retain(self, blocks: list[int]) -> None:
        for block in blocks:
            self._evictable.pop(block, None)
            self._holders[block] = self.holders(block) + 1

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # a tail is useless without its head, so it is evicted first
            self._holders[block] -= 1
            if self._holders[block] == 0:
                del self._holders[block]
                if block in self._digest_of:
                    self._evictable[block] = None
                else:
                    self._blank.append(block)

    def find(self, digest: bytes) -> int | None:
        return self._block_of.get(digest)

    def take(self, digests: list[bytes]) -> list[int]:
        """Retains the blocks with these digests, all of which are findable."""
        self.retain(blocks := [self._block_of[digest] for digest in digests])
        return blocks

    def publish(self, block: int, digest: bytes) -> None:
        """Makes a full block findable, unless one with the same content already is."""
        if digest not in self._block_of:
            self._block_of[digest] = block
            self._digest_of[block] = digest

    def unpublish(self, block: int) -> None:
        """Makes a held block unfindable, as part of it will be written anew."""
        if (digest := self._digest_of.pop(block, None)) is not None:
            del self._block_of[digest]

    def forget(self) -> None:
        """Resets the prefix cache: no block is findable any more. Sequences keep those that they hold."""
        self._blank.extend(self._evictable)
        self._evictable.clear()
        self._block_of.clear()
        self._digest_of.clear()
