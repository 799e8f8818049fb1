"""Lists of native calls, laid out by the schema that the library makes from csrc/declarations.h."""

import ctypes
import struct
from array import array
from typing import Any

import numpy as np

from spanwise.kernels.buffer import Buffer

CALL_WORDS = 40  # of `Call` in csrc/program.cpp
POINTEES = {"float*": np.float32, "double*": np.float64, "int32_t*": np.int32, "int64_t*": np.int64}
_DOUBLE, _WORD = struct.Struct("d"), struct.Struct("q")


class Words:
    """The memory of one or more C structs, each of whose fields is an 8-byte word."""

    def __init__(self, count: int = 0) -> None:
        self.words = array("q", bytes(8 * count))
        self.targets: dict[int, np.ndarray | Words] = {}
        """By word index, the object that each pointer refers to, which is thus kept alive."""

    @staticmethod
    def joined(parts: list["Words"]) -> "Words":
        """An array of structs."""
        whole = Words()
        for part in parts:
            whole.targets.update({len(whole.words) + word: target for word, target in part.targets.items()})
            whole.words += part.words
        return whole

    def write(self, at: int, other: "Words") -> None:
        """Copies another struct into this memory, from word `at` on."""
        self.words[at : at + len(other.words)] = other.words
        for word in range(len(other.words)):
            self.targets.pop(at + word, None)
        self.targets.update({at + word: target for word, target in other.targets.items()})


class Schema:
    """The layout of a library's enums, structs and kernel arguments, so that fields can be filled by name."""

    def __init__(self, text: str) -> None:
        self.kernels: dict[str, int] = {}
        self.sizes: dict[str, int] = {}
        self._enums: dict[str, dict[str, int]] = {}
        self._fields: dict[str, dict[str, tuple[int, str]]] = {}
        for line in text.splitlines():
            kind, name, body = line.split(" ", 2)
            if kind == "enum":
                self._enums[name] = {member.strip().lower(): at for at, member in enumerate(body.split(","))}
                continue
            self._fields[name], self.sizes[name] = {}, 0
            for declaration in body.replace("const ", "").split(";")[:-1]:
                type_name, *fields = declaration.replace(",", " ").split()
                for field in fields:
                    self._fields[name][field] = self.sizes[name], type_name
                    self.sizes[name] += self.sizes.get(type_name, 1)
            if kind == "kernel":
                self.kernels[name] = len(self.kernels)

    def struct(self, name: str, **values: Any) -> Words:
        self.fill(made := Words(self.sizes[name]), 0, name, values)
        return made

    def fill(self, into: Words, start: int, name: str, values: dict[str, Any]) -> None:
        """Writes the fields of the struct `name` from word `start` on. A value of None is skipped."""
        fields, words = self._fields[name], into.words
        for field, value in values.items():
            offset, type_name = fields[field]
            if value is None:
                continue
            if type_name == "int64_t":
                words[start + offset] = value
            elif type_name[-1] == "*":
                into.targets[start + offset] = target = value.array if isinstance(value, Buffer) else value
                words[start + offset] = _address(target, type_name)
            elif type_name == "double":
                (words[start + offset],) = _WORD.unpack(_DOUBLE.pack(value))
            elif type_name in self._enums:
                words[start + offset] = self._enums[type_name][value]
            else:
                words[start + offset : start + offset + len(value.words)] = value.words
                into.targets.update({start + offset + word: target for word, target in value.targets.items()})


class Program(Words):
    """A list of kernel calls, which the library runs in one native call."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self._schema = schema

    def __len__(self) -> int:
        return len(self.words) // CALL_WORDS

    def add(self, kernel: str, fields: dict[str, Any]) -> None:
        """Appends a call. The fields that are left out are zero."""
        start = len(self.words)
        self.words.frombytes(bytes(8 * CALL_WORDS))
        self.words[start] = self._schema.kernels[kernel]
        self._schema.fill(self, start + 1, kernel, fields)


def _address(target: np.ndarray | Words, type_name: str) -> int:
    if isinstance(target, Words):
        return target.words.buffer_info()[0]
    if type_name in POINTEES and target.dtype.type is not POINTEES[type_name]:
        raise TypeError(f"A kernel's {type_name} cannot point to {target.dtype} values.")
    return address_of(target)


def address_of(values: np.ndarray) -> int:
    """The address of an array's data."""
    if values.flags.carray and values.size:  # five times as fast, which counts in every step
        return ctypes.addressof(ctypes.c_char.from_buffer(values))  # type: ignore[arg-type]
    return values.ctypes.data
