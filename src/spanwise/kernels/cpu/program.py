"""A list of native calls, laid out as csrc/program.cpp reads it."""

import struct
from array import array
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

CALL_WORDS = 28
DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
INTEGER_CODES = {8: 3, 4: 4}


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
    ROUTE = 10
    BLEND = 11
    LOW_RANK = 12


class Words:
    """The fields of a struct in csrc/kernels.h, or some of them."""

    def __init__(self, *arguments: "Argument") -> None:
        self.words = array("q")
        self.storages: dict[int, torch.UntypedStorage | np.ndarray] = {}
        """The memory behind each word that is an address, which this keeps alive."""
        self.extend(arguments)

    def extend(self, arguments: tuple["Argument", ...]) -> None:
        words = self.words
        for argument in arguments:
            if argument is None or isinstance(argument, int):
                words.append(argument or 0)
            elif isinstance(argument, Tensor):
                self.storages[len(words)] = argument.untyped_storage()
                words.append(argument.data_ptr())
            elif isinstance(argument, np.ndarray):
                self.storages[len(words)] = argument
                words.append(argument.ctypes.data)
            elif isinstance(argument, Words):
                self.storages.update({len(words) + at: kept for at, kept in argument.storages.items()})
                words.extend(argument.words)
            elif isinstance(argument, float):
                words.frombytes(struct.pack("d", argument))
            else:
                words.append(DTYPE_CODES[argument])


Argument = Words | Tensor | np.ndarray | torch.dtype | int | float | None


class Program(Words):
    def __len__(self) -> int:
        return len(self.words) // CALL_WORDS

    def add(self, kernel: Kernel, rows: int, *arguments: Argument) -> None:
        """Appends a call. The arguments are the fields of the kernel's struct, and those left out are 0."""
        self.extend((kernel, rows, *arguments))
        self.words.frombytes(bytes(-len(self.words) % CALL_WORDS * 8))
