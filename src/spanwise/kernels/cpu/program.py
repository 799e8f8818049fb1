"""A list of native calls, laid out as csrc/program.cpp reads it."""

import struct
from array import array
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

CALL_WORDS = 16
DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}

Argument = Tensor | np.ndarray | torch.dtype | int | float | None


class Kernel(IntEnum):
    LINEAR = 0
    NORM = 1
    ROTARY_ANGLES = 2
    ATTENTION = 3
    SAMPLE = 4
    SCORE = 5
    READ_MEMORY = 6
    MULTIPLY_ADDS = 7
    LOOKUP = 8
    ADD_ROWS = 9


class Program:
    def __init__(self) -> None:
        self.words = array("q")
        self.storages: dict[int, torch.UntypedStorage | np.ndarray] = {}
        """The memory behind each word that is an address, which this keeps alive."""

    def __len__(self) -> int:
        return len(self.words) // CALL_WORDS

    def add(self, kernel: Kernel, rows: int, *arguments: Argument) -> None:
        """Appends a call. The arguments are the fields of the kernel's struct in csrc/kernels.h."""
        words = self.words
        words.extend((kernel, rows))
        for argument in arguments:
            if isinstance(argument, Tensor):
                self.storages[len(words)] = argument.untyped_storage()
                words.append(argument.data_ptr())
            elif isinstance(argument, np.ndarray):
                self.storages[len(words)] = argument
                words.append(argument.ctypes.data)
            elif isinstance(argument, float):
                words.frombytes(struct.pack("d", argument))
            elif isinstance(argument, torch.dtype):
                words.append(DTYPE_CODES[argument])
            else:
                words.append(argument or 0)
        words.extend([0] * (-len(words) % CALL_WORDS))
