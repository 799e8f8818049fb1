"""Reads the GGUF container: typed metadata, and where each tensor lies.

The `gguf` package's reader makes an array of every string, which takes seconds on a vocabulary.
"""

import functools
import itertools
import math
import mmap
import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from spanwise.core.errors import CheckpointError
from spanwise.kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from spanwise.kernels.formats.blocks import BLOCK_TYPES, BlockType
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.loading.mapped_file import MappedFile
from spanwise.utils.checks import quoted

MAGIC = b"GGUF"
PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
"""In the name of one part of a split file."""
MAX_HEADER_BYTES, MAX_ENTRIES, MAX_ITEMS = 128 << 20, 1 << 16, 1 << 22
"""Limits on all that comes before the tensors' data, on its keys and on its tensors, and on all its arrays' items."""

NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
TYPES: dict[int, DType | BlockType] = {0: FLOAT32, 1: FLOAT16, 30: BFLOAT16, **BLOCK_TYPES}
REFUSED_TYPES = {
    **{9: "Q8_1", 15: "Q8_K", 19: "IQ1_S", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M"},
    **{31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 34: "TQ1_0", 35: "TQ2_0"},
    **{40: "NVFP4", 41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3"},
}


@dataclass(frozen=True)
class StoredTensor:
    file: MappedFile
    start: int
    shape: tuple[int, ...]
    """Outermost first, as in NumPy."""
    type: DType | BlockType

    @property
    def row_bytes(self) -> int:
        if isinstance(self.type, BlockType):
            return self.shape[-1] // self.type.weights * self.type.bytes
        return self.shape[-1] * self.type.itemsize

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape[:-1]) * self.row_bytes

    def lazy(self, shape: tuple[int, ...], part: int = 0) -> LazyTensor:
        """The tensor in this `shape`, or that `part` of a stack of such. Quantised blocks must make a matrix."""
        start = self.start + part * math.prod(shape) * self.row_bytes // self.shape[-1]
        if not isinstance(self.type, BlockType):
            return LazyTensor(shape, self.type, functools.partial(self.file.map, start, shape, self.type))
        read = functools.partial(self.file.map, start, (shape[0], self.row_bytes), np.dtype(np.uint8))
        return LazyTensor.of_blocks(self.type, (shape[0], shape[1]), read)


@dataclass(frozen=True)
class GgufFile:
    path: Path
    metadata: dict[str, Any]
    """Numbers, strings, and lists of either."""
    tensors: dict[str, StoredTensor]


def is_gguf(path: Path) -> bool:
    """Judges by the file's name, or else by its first bytes."""
    if path.suffix.lower() == ".gguf":
        return not path.is_dir()
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def part_names(name: str) -> list[str]:
    """The names of all parts of the model that a file belongs to, which is usually that file alone."""
    if not (match := PART.search(name)) or not int(match[2]):
        return [name]
    return [PART.sub(f"-{number:05}-of-{match[2]}", name) for number in range(1, int(match[2]) + 1)]


def open_gguf(path: Path) -> GgufFile:
    """Opens a whole file, or all parts of a split one. Every count, length and offset is checked."""
    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) > 1 and (absent := next((own for own in paths if not own.exists()), None)):
        raise CheckpointError(f"{absent} is missing, of {len(paths)} parts: put them all in one folder.")
    parts = [_open_part(own) for own in paths]
    for number, part in enumerate(parts):
        declared = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
        if declared != (number, len(parts)):
            raise CheckpointError(
                f"{part.path} has split.no={quoted(declared[0])} and split.count={quoted(declared[1])}, which its name "
                "contradicts: keep the names that the parts came with, such as model-00001-of-00003.gguf."
            )
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    count = sum(len(part.tensors) for part in parts)
    if len(tensors) != count or any(part.metadata.get("split.tensors.count", count) != count for part in parts):
        raise CheckpointError(f"The parts of {paths[0]} do not hold each tensor once: check that they belong together.")
    return GgufFile(paths[0], parts[0].metadata, tensors)


def _open_part(path: Path) -> GgufFile:
    try:
        if path.exists() and not path.is_file():  # opening a pipe would wait for ever
            raise CheckpointError(f"{path} is not a regular file, which GGUF needs: save it to one.")
        with path.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise _DamageError("it does not start with GGUF")
            size = os.fstat(file.fileno()).st_size
            with mmap.mmap(file.fileno(), min(size, MAX_HEADER_BYTES), access=mmap.ACCESS_READ) as memory:
                return _Header(path, memory).read(MappedFile(file), size)
    except _DamageError as error:
        raise CheckpointError(f"The GGUF file {path} is cut off or damaged ({error}): download it again.") from None
    except OSError as error:
        raise CheckpointError(f"The GGUF file {path} cannot be read ({error.strerror}): check the path.") from error


class _DamageError(Exception):
    """What is wrong with a file, in words that `_open_part` puts into its message."""


class _Header:
    """Parses all that comes before the tensors' data."""

    def __init__(self, path: Path, memory: mmap.mmap) -> None:
        self._path, self._memory, self._at, self._items = path, memory, len(MAGIC), 0

    def read(self, file: MappedFile, size: int) -> GgufFile:
        if (version := self._number("I")) not in (2, 3):
            found = "big-endian" if version in (2 << 24, 3 << 24) else f"version {version}"
            raise CheckpointError(f"{self._path} is {found} GGUF: use a little-endian file of version 2 or 3.")
        tensor_count, key_count = self._number("Q"), self._number("Q")
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise _DamageError(f"it declares {tensor_count} tensors and {key_count} keys, of at most {MAX_ENTRIES}")
        metadata = {self._strings(1)[0]: self._value(self._number("I")) for _ in range(key_count)}
        records = [self._record() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 4 or alignment & (alignment - 1):
            raise _DamageError(f"general.alignment is {quoted(alignment)}, and must be a power of two from 4")
        data = self._at + -self._at % alignment
        tensors = {name: StoredTensor(file, data + offset, shape, kind) for name, shape, kind, offset in records}
        if (len(tensors), len(metadata)) != (tensor_count, key_count):
            raise _DamageError("it has a key or a tensor twice")
        in_order = sorted(tensors.items(), key=lambda item: item[1].start)
        for (_, before), (name, tensor) in itertools.pairwise(in_order):
            if tensor.start < before.end:
                raise _DamageError(f"the tensor {quoted(name)} overlaps another")
        if any(tensor.start % alignment for tensor in tensors.values()):
            raise _DamageError(f"a tensor does not start at a multiple of {alignment} bytes")
        if in_order and (needed := in_order[-1][1].end) > size:
            raise _DamageError(f"it has {size} bytes, and its tensors need {needed}")
        return GgufFile(self._path, metadata, tensors)

    def _record(self) -> tuple[str, tuple[int, ...], DType | BlockType, int]:
        name, rank = self._strings(1)[0], self._number("I")
        if not 1 <= rank <= 4 or 0 in (shape := self._numbers("Q", rank)[::-1]):
            raise _DamageError(f"the tensor {quoted(name)} must have 1 to 4 dimensions, none of them empty")
        id, offset = self._number("I"), self._number("Q")
        if (kind := TYPES.get(id)) is None:
            known = ", ".join(["F32", "F16", "BF16", *(own.name for own in BLOCK_TYPES.values())])
            raise CheckpointError(
                f"The tensor {quoted(name)} in {self._path} has the type {REFUSED_TYPES.get(id, id)}, which is not "
                f"supported: use a file whose types are among {known}."
            )
        if isinstance(kind, BlockType) and shape[-1] % kind.weights:
            raise _DamageError(f"the rows of {quoted(name)} have {shape[-1]} weights, which fill no {kind.name} blocks")
        return name, shape, kind, offset

    def _value(self, kind: int) -> Any:
        if kind != ARRAY:
            (value,) = self._values(kind, 1)
            return float(str(np.float32(value))) if NUMBERS.get(kind) == "f" else value  # 0.7, and not 0.699999988
        kind, count = self._number("I"), self._number("Q")
        self._items += count
        if self._items > MAX_ITEMS:
            raise _DamageError(f"its arrays declare over {MAX_ITEMS} items")
        return self._values(kind, count)

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind != STRING and kind not in NUMBERS:
            raise _DamageError(f"a value has the type {kind}, where a number or a string must be")
        return self._strings(count) if kind == STRING else list(self._numbers(NUMBERS[kind], count))

    def _number(self, code: str) -> int:
        return int(self._numbers(code, 1)[0])

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        start, layout = self._at, f"<{count}{code}"
        self._move_to(start + struct.calcsize(layout))
        return struct.unpack_from(layout, self._memory, start)

    def _strings(self, count: int) -> list[str]:
        """Most of the time goes here, so the loop does no more than it must."""
        memory, at, end, length_at = self._memory, self._at, len(self._memory), struct.Struct("<Q").unpack_from
        strings = []
        for _ in range(count):
            if (start := at + 8) > end or (at := start + length_at(memory, at)[0]) > end:
                self._move_to(end + 1)
            strings.append(memory[start:at].decode("utf-8", "replace"))
        self._at = at
        return strings

    def _move_to(self, at: int) -> None:
        if at > len(self._memory):
            is_limit = len(self._memory) == MAX_HEADER_BYTES
            raise _DamageError(f"its header runs past {f'{MAX_HEADER_BYTES >> 20} MiB' if is_limit else 'its end'}")
        self._at = at
