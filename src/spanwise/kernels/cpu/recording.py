"""Records a forward pass once, so that each step is one native call with the GIL released."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from spanwise.kernels.cpu.program import CALL_WORDS, Program


@dataclass
class _Stretch:
    """The calls up to the end of the pass, or up to an exchange."""

    program: Program = field(default_factory=Program)
    exchange: tuple[Tensor, Callable[[Tensor], None]] | None = None
    uses: list[tuple[int, np.ndarray]] = field(default_factory=list)
    """For each input that it reads, the words that hold its address."""


class Recording:
    """A program over stand-in inputs of the most rows, and the arena that holds its activations."""

    def __init__(self, inputs: list[Tensor]) -> None:
        self._stretches, self._inputs = [_Stretch()], inputs
        self._spare: defaultdict[int, list[Tensor]] = defaultdict(list)

    @property
    def program(self) -> Program:
        return self._stretches[-1].program

    def buffer(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """Room for an activation. Once the model drops the tensor, a later call gets the same memory."""
        spare = self._spare[width]
        memory = spare.pop() if spare else torch.empty(rows, width, dtype=torch.float32)
        tensor = memory.view(dtype)
        weakref.finalize(tensor, spare.append, memory).atexit = False
        return tensor

    def exchange(self, x: Tensor, edit: Callable[[Tensor], None]) -> None:
        self._stretches[-1].exchange = x.detach(), edit  # another object, which does not keep the buffer taken
        self._stretches.append(_Stretch())

    def finish(self) -> None:
        for stretch in self._stretches:
            addresses = np.array(list(stretch.program.storages), np.intp)
            words = np.array(stretch.program.words)[addresses]
            uses = (addresses[words == tensor.data_ptr()] for tensor in self._inputs)
            stretch.uses = [(index, found) for index, found in enumerate(uses) if len(found)]

    def replay(self, inputs: list[Tensor], run: Callable[[Program], None]) -> None:
        """Runs the program, pointed at these inputs and cut to their rows."""
        rows = inputs[0].shape[0]
        for stretch in self._stretches:
            words = np.frombuffer(stretch.program.words, np.int64)
            words[1::CALL_WORDS] = rows
            for index, uses in stretch.uses:
                words[uses] = inputs[index].data_ptr()
            run(stretch.program)
            if stretch.exchange is not None:
                x, edit = stretch.exchange
                edit(x[:rows])
