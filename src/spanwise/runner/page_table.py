"""The table of every running sequence's pages, which attention reads."""

from typing import NamedTuple

import numpy as np

from spanwise.core.step import NULL_BLOCK, Run
from spanwise.kernels.dtypes import Array

SPARE_BLOCKS = 16
SPARE_SEQUENCES = 8


class _Region(NamedTuple):
    blocks: tuple[int, ...]
    """The block table whose pages it holds."""
    offset: int
    room: int
    """In blocks."""


class PageTable:
    """All sequences' pages in one flat array.

    A sequence's pages keep their place from step to step, so a step writes, and a GPU is sent, only what changed. The
    runner is not told when a sequence ends, so the table starts afresh once most of it is out of use.
    """

    def __init__(self, groups: list[int], pages_per_block: int) -> None:
        """`groups` are the cache groups that have pages."""
        self._groups, self._block_pages = groups, np.arange(pages_per_block, dtype=np.int32)
        self._clear()

    def place(self, runs: tuple[Run, ...]) -> tuple[dict[int, list[int]], Array]:
        """Updates the table for a step. Returns where each run's pages start in each group, and the table."""
        if self._abandoned > self._end // 2 or len(self._regions[0]) > 2 * len(runs) + SPARE_SEQUENCES:
            self._clear()
        offsets: dict[int, list[int]] = {}
        for group, regions in self._regions.items():
            offsets[group] = own = []
            for run in runs:
                region, blocks = regions.get(run.sequence_id), run.block_tables[group]
                if region is None or region.blocks != blocks:
                    region = regions[run.sequence_id] = self._write(blocks, region)
                own.append(region.offset)
        return offsets, self._pages[: self._end]

    def _clear(self) -> None:
        self._regions: dict[int, dict[int, _Region]] = {group: {} for group in self._groups}
        self._pages: Array = np.zeros(0, np.int32)
        self._end = self._abandoned = 0

    def _write(self, blocks: tuple[int, ...], old: _Region | None) -> _Region:
        pages = len(self._block_pages)
        if old is None or len(blocks) > old.room:
            self._abandoned += 0 if old is None else old.room * pages
            old = _Region((), self._end, len(blocks) + len(blocks) // 8 + SPARE_BLOCKS)
            self._end += old.room * pages
            if self._end > len(self._pages):
                self._pages = np.concatenate([self._pages, np.zeros(self._end, np.int32)])
        if pages == 1 and blocks[:-1] == old.blocks:  # as it grows while decoding
            self._pages[old.offset + len(old.blocks)] = blocks[-1] - NULL_BLOCK
        else:
            firsts = (np.array(blocks, np.int32) - NULL_BLOCK) * pages
            self._pages[old.offset : old.offset + len(blocks) * pages] = (firsts[:, None] + self._block_pages).ravel()
        return _Region(blocks, old.offset, old.room)
