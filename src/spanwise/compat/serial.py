"""vLLM's helpers with which a client writes tensors for the server, and reads those that it sends."""

import base64
import io
import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

EMBED_DTYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
ENDIANNESS = ("native", "big", "little")


class MetadataItem(NamedTuple):
    """Where one tensor lies in a reply of bytes."""

    index: int  # type: ignore[assignment]
    embed_dtype: str
    endianness: str
    start: int
    end: int
    shape: Sequence[int]


def tensor2base64(x: Tensor) -> str:
    torch.save(x, file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


def binary2tensor(binary: bytes, shape: Sequence[int], embed_dtype: str, endianness: str) -> Tensor:
    dtype = EMBED_DTYPES[embed_dtype]
    values = torch.frombuffer(bytearray(binary), dtype=torch.uint8).view(-1, dtype.itemsize)
    return (values if endianness in ("native", sys.byteorder) else values.flip(1)).view(dtype).view(tuple(shape))


def build_metadata_items(embed_dtype: str, endianness: str, shape: Sequence[int], n_request: int) -> list[MetadataItem]:
    size = math.prod(shape) * EMBED_DTYPES[embed_dtype].itemsize
    return [MetadataItem(at, embed_dtype, endianness, at * size, (at + 1) * size, shape) for at in range(n_request)]


def decode_pooling_output(items: Sequence[MetadataItem], body: bytes) -> list[Tensor]:
    return [
        binary2tensor(body[own.start : own.end], own.shape, own.embed_dtype, own.endianness) for own in sorted(items)
    ]
