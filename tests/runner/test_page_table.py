"""The table of pages that lasts from step to step."""

import random

import numpy as np
import pytest

from spanwise.core.step import NULL_BLOCK, Run
from spanwise.runner.page_table import PageTable


def runs_of(tables):
    return tuple(Run(number, (), 0, 1, (tuple(blocks),), ()) for number, blocks in tables.items())


@pytest.mark.parametrize("pages", [1, 3])
def test_every_sequence_finds_its_pages_and_the_table_stays_small(pages):
    draw, table, tables = random.Random(0), PageTable([0], pages), {}
    for step in range(2000):
        tables[step] = draw.choices(range(99), k=draw.randint(1, 9))
        for blocks in tables.values():  # most grow, and some are rewound or copied on write
            blocks[len(blocks) - draw.choice([0] * 9 + [1, 2]) :] = draw.choices(range(99), k=draw.randint(1, 2))
        tables = {number: blocks for number, blocks in tables.items() if number == step or draw.random() < 0.9}
        offsets, found = table.place(runs_of(tables))
        for offset, blocks in zip(offsets[0], tables.values(), strict=True):
            expected = [(block - NULL_BLOCK) * pages + page for block in blocks for page in range(pages)]
            assert found[offset : offset + len(expected)].tolist() == expected
        assert len(found) < 4000 * pages


def test_a_new_block_changes_one_entry():
    table, tables = PageTable([0], 1), {0: [4, 5], 1: [6]}
    before = table.place(runs_of(tables))[1].copy()
    tables[0].append(7)
    assert np.count_nonzero(table.place(runs_of(tables))[1] != before) == 1
