"""Records a forward pass once, so that each step is one native call with the GIL released."""

import weakref
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from spanwise.kernels.cpu.program import CALL_WORDS, Program


class Recording:
    """A program over stand-in inputs of the most rows, and the arena that holds its activations."""

    def __init__(self, inputs: list[Tensor]) -> None:
        self.program = Program()
        self._inputs = inputs
        self._spare: defaultdict[int, list[Tensor]] = defaultdict(list)
        self._uses: list[np.ndarray] = []

    def buffer(self, rows: int, width: int) -> Tensor:
        """Room for an activation. Once the model drops the tensor, a later call gets the same memory."""
        spare = self._spare[width]
        memory = spare.pop() if spare else torch.empty(rows, width, dtype=torch.float32)
        tensor = memory.view(rows, width)
        weakref.finalize(tensor, spare.append, memory).atexit = False
        return tensor

    def finish(self) -> None:
        addresses = list(self.program.storages)
        self._uses = [
            np.array([at for at in addresses if self.program.words[at] == tensor.data_ptr()], np.intp)
            for tensor in self._inputs
        ]

    def bind(self, inputs: list[Tensor]) -> Program:
        """The program, pointed at these inputs and cut to their rows."""
        words = np.frombuffer(self.program.words, np.int64)
        words[1::CALL_WORDS] = inputs[0].shape[0]
        for uses, tensor in zip(self._uses, inputs, strict=True):
            words[uses] = tensor.data_ptr()
        return self.program
