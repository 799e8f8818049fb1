"""Which numbers of ranks a model and a machine allow."""

from dataclasses import replace

import torch

from spanwise.config import ModelShape
from spanwise.core.errors import InvalidInputError, unsupported
from spanwise.options import EngineArgs
from spanwise.utils import machine

FIELD = "tensor_parallel_size"


def check_split(args: EngineArgs, shape: ModelShape) -> None:
    if (size := args.tensor_parallel_size) == 1:
        return
    if not shape.query_heads:
        raise unsupported(f"{FIELD} above 1 for {args.model}", "only native decoders are split, so run replicas of it")
    if size not in (sizes := _sizes(shape)):
        heads = f"{shape.query_heads} query heads and {shape.kv_heads} KV heads"
        raise InvalidInputError(f"{FIELD}={size} does not divide {args.model}'s {heads}: use one of {sizes}.", FIELD)


def check_devices(args: EngineArgs, shape: ModelShape, count: int, kind: str) -> None:
    if args.tensor_parallel_size > count:
        sizes = [size for size in _sizes(shape) if size <= max(1, count)]
        message = f"{FIELD}={args.tensor_parallel_size} is more than the {kind} at hand ({count}): use one of {sizes}."
        raise InvalidInputError(message, FIELD)


def rank_shape(shape: ModelShape, size: int) -> ModelShape:
    """With the KV heads that one of `size` ranks holds."""
    return replace(shape, kv_heads=max(1, shape.kv_heads // size))


def local_devices(device: torch.device) -> tuple[int, str]:
    return (torch.cuda.device_count(), "GPUs") if device.type == "cuda" else (machine.core_count(), "cores")


def _sizes(shape: ModelShape) -> list[int]:
    queries, keys = shape.query_heads, shape.kv_heads
    return [size for size in range(1, queries + 1) if queries % size == 0 and (keys % size == 0 or size % keys == 0)]
