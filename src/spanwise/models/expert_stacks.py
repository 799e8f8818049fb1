"""Transformers holds a layer's experts in two stacks, where a checkpoint may keep each expert's matrices apart."""

import itertools
import re
from collections.abc import Callable

STACK = re.compile(r"(.*)\.(\w+)\.experts\.(gate_up_proj|down_proj)")
PARTS = {"gate_up_proj": [("gate_proj", "w1"), ("up_proj", "w3")], "down_proj": [("down_proj", "w2")]}
"""The matrices in one expert's slice of each stack, each by the names that checkpoints give it."""


def stacked_matrices(name: str, find: Callable[[str], str | None]) -> list[str]:
    """The names of the checkpoint's matrices whose rows, end to end, are the stack `name`. Empty if it is no stack.

    `find` gives the checkpoint's name for a module's weight, if it has one.
    """
    if not (stack := STACK.fullmatch(name)):
        return []
    layer, blocks = stack[1], (stack[2], "block_sparse_moe")
    found = (
        next(filter(None, (find(f"{layer}.{block}.experts.{expert}.{own}") for block in blocks for own in names)), None)
        for expert in itertools.count()
        for names in PARTS[stack[3]]
    )
    return list(map(str, itertools.takewhile(bool, found)))
