"""Records a forward pass once, so that each step is one native call with the GIL released."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from spanwise.kernels.buffer import Buffer, RecordedBuffer
from spanwise.kernels.cpu.program import CALL_WORDS, Program, Schema, address_of
from spanwise.kernels.dtypes import FLOAT32, Array, DType
from spanwise.kernels.memory import aligned_empty


@dataclass
class _Segment:
    """The calls up to the end of the pass, or up to an exchange."""

    program: Program
    exchange: tuple[Array, Callable[[Buffer], None]] | None = None
    uses: list[tuple[int, Array]] = field(default_factory=list)
    """For each input that it reads: the input's index, and the words that hold its address."""


class Recording:
    """A forward pass as native calls over placeholder inputs of `max_rows`, with an arena for its activations."""

    def __init__(self, schema: Schema, inputs: list[Buffer]) -> None:
        self._schema, self._segments, self._inputs = schema, [_Segment(Program(schema))], inputs
        self._spare: defaultdict[int, list[Array]] = defaultdict(list)

    @property
    def program(self) -> Program:
        return self._segments[-1].program

    def buffer(self, rows: int, width: int, dtype: DType) -> Buffer:
        """Room for an activation of 4-byte values. Once the model drops it, a later call gets the same memory."""
        spare = self._spare[width]
        memory = spare.pop() if spare else aligned_empty((rows, width), FLOAT32)
        buffer = RecordedBuffer(memory.view(dtype))
        weakref.finalize(buffer, spare.append, memory).atexit = False
        return buffer

    def exchange(self, x: Buffer, edit: Callable[[Buffer], None]) -> None:
        """Ends a segment, after which each replay calls `edit` on `x`."""
        self._segments[-1].exchange = x.array, edit
        self._segments.append(_Segment(Program(self._schema)))

    def finish(self) -> None:
        """Finds the words that point to each placeholder input, for `replay` to patch."""
        for segment in self._segments:
            uses = defaultdict(list)
            for word, target in segment.program.targets.items():
                uses[id(target)].append(word)
            found = ((index, uses.get(id(buffer.array))) for index, buffer in enumerate(self._inputs))
            segment.uses = [(index, np.array(words)) for index, words in found if words]

    def replay(self, inputs: list[Buffer], run: Callable[[Program], None]) -> None:
        """Runs the program, pointed at these inputs and cut to their rows."""
        rows = len(inputs[0])
        for segment in self._segments:
            words = np.frombuffer(segment.program.words, np.int64)
            words[1::CALL_WORDS] = rows
            for index, uses in segment.uses:
                words[uses] = address_of(inputs[index].array)
            run(segment.program)
            if segment.exchange is not None:
                x, edit = segment.exchange
                edit(Buffer(x[:rows]))
