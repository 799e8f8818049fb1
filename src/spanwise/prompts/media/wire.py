"""Decodes the tensors in HTTP requests into NumPy arrays.

The bytes are untrusted, so sizes are checked before anything is allocated, and no pickled object is ever built.
"""

import io
import json
import math
import pickle
import pickletools
import zipfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spanwise.core.errors import InvalidInputError
from spanwise.prompts.media.base64_text import decode_base64
from spanwise.utils import narrow_floats, preparation

CHUNK = 1 << 18  # bytes or numbers handled in one call, so that no call holds the GIL for long
MAX_DIMENSIONS = 6
MAX_PICKLE_BYTES = 2048  # one tensor's description takes about 200
MAX_ARCHIVE_ENTRIES = 32
MAX_HEADER_BYTES = 1 << 20
FORMATS = "base64 of torch.save, .npy or safetensors bytes that hold one dense float tensor, or a JSON list of numbers"

DTYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": narrow_floats.BFLOAT16,
    "F8_E4M3": narrow_floats.FP8_E4M3,
    "F8_E5M2": narrow_floats.FP8_E5M2,
    "I64": np.int64,
    "I32": np.int32,
}
"""The NumPy dtypes, by their names in a safetensors header."""
TORCH_DTYPES = {"DoubleStorage": "F64", "FloatStorage": "F32", "HalfStorage": "F16", "BFloat16Storage": "BF16"}
TORCH_DTYPES |= {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "LongStorage": "I64", "IntStorage": "I32"}
OPCODES = frozenset(
    {"PROTO", "FRAME", "STOP", "MARK", "GLOBAL", "STACK_GLOBAL", "REDUCE", "BINPERSID", "BINPUT", "BINGET", "MEMOIZE"}
    | {"BININT", "BININT1", "BININT2", "LONG1", "BINUNICODE", "SHORT_BINUNICODE", "NEWTRUE", "NEWFALSE", "NONE"}
    | {"TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "EMPTY_TUPLE"}
)


def decode_tensor(field: str, value: Any, may_be_integers: bool = False) -> NDArray[Any]:
    """Decodes one of `FORMATS` into an array of the dtype that was sent. The array may be read-only."""
    try:
        if isinstance(value, list):
            return _from_list(field, value)
        if not isinstance(value, str):
            raise ValueError(f"it is a JSON {type(value).__name__}")
        data = decode_base64(field, value, strict=True)  # the memory claimed for it also covers the array
        with preparation.scratch(len(data), field):
            if data.startswith(b"PK"):
                array = _from_torch_archive(data)
            else:
                array = _from_npy(data) if data.startswith(b"\x93NUMPY") else _from_safetensors(data)
        if array.dtype.kind == "i" and not may_be_integers:
            raise ValueError("its values are not floats")
        return array
    except InvalidInputError:
        raise
    except Exception as error:  # four parsers of untrusted bytes, each with errors of its own
        raise InvalidInputError(f"{field} cannot be read ({str(error)[:200]}): send {FORMATS}.", field) from None


def split_tensors(value: Any) -> list[Any]:
    """Takes one encoded `[tokens, hidden size]` tensor or a list of them, and returns a list."""
    first = value[0] if isinstance(value, list) and value else None
    many = value == [] or isinstance(first, str) or (isinstance(first, list) and first and isinstance(first[0], list))
    return list(value) if many else [value]


def npy_chunks(array: NDArray[Any]) -> Iterator[bytes]:
    """Encodes an array as the bytes of a .npy file."""
    values, header = np.ascontiguousarray(array), io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(values))
    yield header.getvalue()
    yield from (values.reshape(-1)[at : at + CHUNK].tobytes() for at in range(0, values.size, CHUNK))


def _from_list(field: str, value: list[Any]) -> NDArray[Any]:
    shape, rows = [len(value)], [value]
    while rows[0] and isinstance(rows[0][0], list):
        rows = [item for row in rows for item in row]
        if set(map(type, rows)) != {list} or len(set(map(len, rows))) > 1 or len(shape) == MAX_DIMENSIONS:
            raise ValueError("its rows differ in length, or nest too deep")
        shape.append(len(rows[0]))
    preparation.hold(8 * math.prod(shape), field)
    numbers = np.empty((len(rows), shape[-1]), np.float64)
    for row, target in zip(rows, numbers, strict=True):
        for at in range(0, len(row), CHUNK):
            if not set(map(type, chunk := row[at : at + CHUNK])) <= {int, float}:
                raise ValueError("it holds something other than numbers")
            target[at : at + CHUNK] = chunk
    return numbers.reshape(shape)


def _from_npy(data: bytes) -> NDArray[Any]:
    file = io.BytesIO(data)
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, column_major, dtype = read_header(file)
    if dtype.kind not in "fi" or dtype.itemsize > 8 or math.prod(shape) * dtype.itemsize != len(data) - file.tell():
        raise ValueError("its values are not floats, or do not fill its shape")
    return np.frombuffer(data, dtype, offset=file.tell()).reshape(shape, order="F" if column_major else "C")


def _from_safetensors(data: bytes) -> NDArray[Any]:
    """The safetensors library is not used, because it copies the values with the GIL held and so stalls streaming."""
    start = 8 + int.from_bytes(data[:8], "little")
    if data[8:9] != b"{" or start > MAX_HEADER_BYTES:
        raise ValueError("it is in none of the formats")
    if len(entries := [entry for name, entry in json.loads(data[8:start]).items() if name != "__metadata__"]) != 1:
        raise ValueError(f"it holds {len(entries)} tensors")
    dtype, shape, offsets = (entries[0][key] for key in ("dtype", "shape", "data_offsets"))
    if dtype not in DTYPES or offsets != [0, len(data) - start] or min(shape, default=0) < 0:
        raise ValueError("its values are not floats, or do not fill its shape")
    return np.frombuffer(data, DTYPES[dtype], offset=start).reshape(shape)


class _SavedTensor(NamedTuple):
    """A tensor as `torch.save` describes it. The offset and the strides count elements."""

    dtype: str
    storage_key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _DescriptionUnpickler(pickle.Unpickler):
    """Reads a `_SavedTensor`. Every name in the pickle maps to an inert stand-in, or is refused."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in TORCH_DTYPES:
            return TORCH_DTYPES[name]
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, *layout: _SavedTensor(storage[0], storage[1], *layout[:3])
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return None
        if (module, name) == ("torch._utils", "_rebuild_tensor_v3"):  # this one names its dtype apart from the storage
            return lambda storage, *layout: _SavedTensor(layout[5], storage[1], *layout[:3])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if (module, name) == ("collections", "OrderedDict"):  # the empty table of autograd hooks
            return lambda: None
        raise ValueError(f"it holds {module}.{name}")

    def persistent_load(self, pid: Any) -> Any:
        return pid[1], pid[2]  # the storage's dtype and key


def _from_torch_archive(data: bytes) -> NDArray[Any]:
    if sum(data.count(b"PK\x01\x02", at, at + CHUNK + 3) for at in range(0, len(data), CHUNK)) > MAX_ARCHIVE_ENTRIES:
        raise ValueError("the archive has too many entries")
    archive = zipfile.ZipFile(io.BytesIO(data))
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if any(entry.compress_type != zipfile.ZIP_STORED or entry.file_size > len(data) for entry in entries.values()):
        raise ValueError("the archive is compressed")
    if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
        raise ValueError("the archive is big-endian")
    description = archive.read(entries["data.pkl"])
    if len(description) > MAX_PICKLE_BYTES or any(op.name not in OPCODES for op, *_ in pickletools.genops(description)):
        raise ValueError("it holds more than a plain tensor; of a parameter, save its .data")
    if not isinstance(saved := _DescriptionUnpickler(io.BytesIO(description)).load(), _SavedTensor):
        raise ValueError("it holds no tensor")

    values = bytearray()
    with archive.open(entries[f"data/{saved.storage_key}"]) as file:
        while chunk := file.read(CHUNK):
            values += chunk
    return _strided_view(np.frombuffer(values, DTYPES[saved.dtype]), saved)


def _strided_view(storage: NDArray[Any], saved: _SavedTensor) -> NDArray[Any]:
    """Bounds are checked with Python's integers, which cannot overflow as NumPy's own check could."""
    if any(type(number) is not int or number < 0 for number in (saved.offset, *saved.shape, *saved.strides)):
        raise ValueError("its shape, strides or offset are not non-negative integers")
    last = saved.offset + sum((size - 1) * stride for size, stride in zip(saved.shape, saved.strides, strict=True))
    if 0 in saved.shape:
        return storage[:0].reshape(saved.shape)
    if last >= len(storage) or math.prod(saved.shape) > len(storage):
        raise ValueError("its shape is larger than its data")
    strides = [stride * storage.itemsize for stride in saved.strides]
    return np.ndarray(saved.shape, storage.dtype, storage.view(np.uint8), saved.offset * storage.itemsize, strides)
