"""Decodes tensors from requests. They are data only: sizes are checked first, and no object is built."""

import io
import json
import math
import pickle
import pickletools
import zipfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from spanwise.core.errors import InvalidInputError
from spanwise.prompts.media.base64_text import decode_base64
from spanwise.utils import preparation

PIECE = 1 << 18  # bytes or numbers at a time, so that no one call stalls the other threads
MAX_DIMENSIONS = 6
MAX_PICKLE_BYTES = 2048  # one tensor's description takes about 200
MAX_ARCHIVE_ENTRIES = 32
MAX_HEADER_BYTES = 1 << 20
FORMATS = "base64 of torch.save, .npy or safetensors bytes that hold one dense float tensor, or a JSON list of numbers"

STORAGES = {"Float": torch.float32, "Half": torch.float16, "BFloat16": torch.bfloat16, "Double": torch.float64}
EIGHT_BIT = {"float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2}
SAFETENSORS_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
SAFETENSORS_DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
OPCODES = frozenset(
    {"PROTO", "FRAME", "STOP", "MARK", "GLOBAL", "STACK_GLOBAL", "REDUCE", "BINPERSID", "BINPUT", "BINGET", "MEMOIZE"}
    | {"BININT", "BININT1", "BININT2", "LONG1", "BINUNICODE", "SHORT_BINUNICODE", "NEWTRUE", "NEWFALSE", "NONE"}
    | {"TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "EMPTY_TUPLE"}
)


def decode_tensor(field: str, value: Any) -> Tensor:
    try:
        if isinstance(value, list):
            return _from_list(field, value)
        if not isinstance(value, str):
            raise ValueError(f"it is a JSON {type(value).__name__}")
        data = decode_base64(field, value, strict=True)  # its claim then passes to the tensor, which is no larger
        with preparation.scratch(len(data), field):
            if data.startswith(b"PK"):
                return _from_torch_archive(data)
            return _from_npy(data) if data.startswith(b"\x93NUMPY") else _from_safetensors(data)
    except InvalidInputError:
        raise
    except Exception as error:  # four parsers of untrusted bytes, each with errors of its own
        raise InvalidInputError(f"{field} cannot be read ({str(error)[:200]}): send {FORMATS}.", field) from None


def split_tensors(value: Any) -> list[Any]:
    """One encoded `[T, H]` tensor or a list of them, as a list."""
    first = value[0] if isinstance(value, list) and value else None
    many = value == [] or isinstance(first, str) or (isinstance(first, list) and first and isinstance(first[0], list))
    return list(value) if many else [value]


def npy_pieces(tensor: Tensor) -> Iterator[bytes]:
    """The bytes of its .npy file."""
    values, header = np.ascontiguousarray(tensor.numpy()), io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(values))
    yield header.getvalue()
    yield from (values.reshape(-1)[at : at + PIECE].tobytes() for at in range(0, values.size, PIECE))


def _from_list(field: str, value: list[Any]) -> Tensor:
    shape, rows = [len(value)], [value]
    while rows[0] and isinstance(rows[0][0], list):
        rows = [item for row in rows for item in row]
        if set(map(type, rows)) != {list} or len(set(map(len, rows))) > 1 or len(shape) == MAX_DIMENSIONS:
            raise ValueError("its rows differ in length, or nest too deep")
        shape.append(len(rows[0]))
    preparation.hold(8 * math.prod(shape), field)
    numbers = np.empty((len(rows), shape[-1]), np.float64)
    for row, target in zip(rows, numbers, strict=True):
        for at in range(0, len(row), PIECE):
            if not set(map(type, piece := row[at : at + PIECE])) <= {int, float}:
                raise ValueError("it holds something other than numbers")
            target[at : at + PIECE] = piece
    return torch.from_numpy(numbers.reshape(shape))


def _from_npy(data: bytes) -> Tensor:
    file = io.BytesIO(data)
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, column_major, dtype = read_header(file)
    if dtype.kind != "f" or math.prod(shape) * dtype.itemsize != len(data) - file.tell():
        raise ValueError("its values are not floats, or do not fill its shape")
    values = np.frombuffer(data, dtype, offset=file.tell()).reshape(shape, order="F" if column_major else "C")
    return torch.from_numpy(values.astype(dtype.newbyteorder("=")))


def _from_safetensors(data: bytes) -> Tensor:
    """The library would copy the values with the GIL held, which stalls every stream if they are many."""
    start = 8 + int.from_bytes(data[:8], "little")
    if data[8:9] != b"{" or start > MAX_HEADER_BYTES:
        raise ValueError("it is in none of the formats")
    if len(entries := [entry for name, entry in json.loads(data[8:start]).items() if name != "__metadata__"]) != 1:
        raise ValueError(f"it holds {len(entries)} tensors")
    dtype, shape, offsets = (entries[0][key] for key in ("dtype", "shape", "data_offsets"))
    if dtype not in SAFETENSORS_DTYPES or offsets != [0, len(data) - start] or min(shape, default=0) < 0:
        raise ValueError("its values are not floats, or do not fill its shape")
    return (
        torch.from_numpy(np.frombuffer(data, np.uint8, offset=start).copy()).view(SAFETENSORS_DTYPES[dtype]).view(shape)
    )


class _View(NamedTuple):
    storage: tuple[torch.dtype, str]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Describer(pickle.Unpickler):
    """Reads a tensor's description. Every name in the pickle maps to an inert stand-in, or is refused."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name.endswith("Storage") and name.removesuffix("Storage") in STORAGES:
            return STORAGES[name.removesuffix("Storage")]
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: _View(storage, offset, shape, strides)
        if (module, name) == ("torch.storage", "UntypedStorage") or (module == "torch" and name in EIGHT_BIT):
            return EIGHT_BIT.get(name)
        if (module, name) == ("torch._utils", "_rebuild_tensor_v3"):  # these name their dtype apart from the storage
            return lambda storage, *layout: _View((layout[5], storage[1]), *layout[:3])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda view, *_: view
        if (module, name) == ("collections", "OrderedDict"):  # the empty table of autograd hooks
            return lambda: None
        raise ValueError(f"it holds {module}.{name}")

    def persistent_load(self, pid: Any) -> Any:
        return pid[1], pid[2]


def _from_torch_archive(data: bytes) -> Tensor:
    if sum(data.count(b"PK\x01\x02", at, at + PIECE + 3) for at in range(0, len(data), PIECE)) > MAX_ARCHIVE_ENTRIES:
        raise ValueError("the archive has too many entries")
    archive = zipfile.ZipFile(io.BytesIO(data))
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if any(entry.compress_type != zipfile.ZIP_STORED or entry.file_size > len(data) for entry in entries.values()):
        raise ValueError("the archive is compressed")
    if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
        raise ValueError("the archive is big-endian")
    description = archive.read(entries["data.pkl"])
    if len(description) > MAX_PICKLE_BYTES or any(op.name not in OPCODES for op, *_ in pickletools.genops(description)):
        raise ValueError("it holds more than a plain tensor")
    if not isinstance(view := _Describer(io.BytesIO(description)).load(), _View):
        raise ValueError("it holds no tensor")

    dtype, key = view.storage
    values = bytearray()
    with archive.open(entries[f"data/{key}"]) as file:
        while piece := file.read(PIECE):
            values += piece
    storage = torch.frombuffer(values, dtype=dtype) if values else torch.empty(0, dtype=dtype)
    tensor = storage.as_strided(view.shape, view.strides, view.offset)  # refuses a view that leaves its storage
    if math.prod(tensor.shape) > len(storage):
        raise ValueError("its shape is larger than its data")
    return tensor
