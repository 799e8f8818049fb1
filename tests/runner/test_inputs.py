"""The columns that spans give a forward pass."""

from types import SimpleNamespace

import numpy as np

from spanwise.config import ModelShape
from spanwise.core.sequence import Sequence
from spanwise.core.span import Encoded, Prompt, Tile, Tokens
from spanwise.core.step import Run
from spanwise.runner.inputs import batch_inputs


def test_a_span_gives_its_positions_and_how_far_its_rows_attend_wherever_a_run_starts():
    grid = np.array([[0, row, column] for row in range(2) for column in range(3)], np.int32)
    image = Encoded(Tile(b""), range(6), grid, is_bidirectional=True)
    sequence = Sequence(Prompt((Tokens((7, 7)), image, Tokens((7,)))), [], output_ids=[7])
    runs = [Run(0, tuple(sequence.cut(at, 10)), at, 10 - at, (), sequence.positions(at, 10)) for at in (0, 4)]
    memory = SimpleNamespace(addresses=lambda runs, lengths: ({}, None))
    columns = batch_inputs(runs, memory, ModelShape(8, 8, (), 99, position_axes=3)).columns
    for name, expected in {
        "positions": [0, 1, 2, 2, 2, 2, 2, 2, 5, 6],
        "heights": [0, 1, 2, 2, 2, 3, 3, 3, 5, 6],
        "widths": [0, 1, 2, 3, 4, 2, 3, 4, 5, 6],
        "context_lens": [1, 2, 8, 8, 8, 8, 8, 8, 9, 10],
    }.items():
        assert columns[name].tolist() == expected + expected[4:]
