"""How long a context, how large a step and how many blocks an engine gets."""

import math
from typing import NamedTuple

import torch

from spanwise.config import Capacity, ModelShape
from spanwise.core.errors import InvalidInputError
from spanwise.kernels.interface import PAGE
from spanwise.kernels.memory import CPU, gpu_bytes, page_bytes
from spanwise.options import EngineArgs
from spanwise.utils import machine
from spanwise.utils.logs import logger

DEFAULT_CACHE_BYTES = 4 << 30
DEFAULT_TOKEN_BUDGET = 256  # products are at full speed well below this, and larger steps stall streams
ENCODER_TOKEN_BUDGET = 512  # more, and a step's activations outgrow the CPU's caches
GPU_TOKEN_BUDGET, GPU_ENCODER_TOKEN_BUDGET = 2048, 8192
DEFAULT_SEQUENCES = 256
GPU_WORKING_BYTES = 1 << 30  # for graphs, towers and adapters
GPU_WORKING_STATES = 32  # a row's activations, in hidden states
GPU_WORKING_LOGITS = 5  # a row of logits, with the copies and keys that sampling and scoring make
MAX_GPU_TOKENS = 1 << 23  # a tiny model would get millions of blocks, each an entry for the scheduler


class GpuRoom(NamedTuple):
    """In bytes, once the weights are there."""

    allowed: int
    """What is left of the engine's share."""
    free: int
    states_on_host: bool = False
    """Whether final hidden states are kept in this machine's memory, by a caller whose ranks have the GPUs."""


def gpu_room(args: EngineArgs, device: torch.device, weight_bytes: int) -> GpuRoom | None:
    if device == CPU:
        return None
    free, whole = gpu_bytes(device)
    return GpuRoom(min(free, int(whole * args.gpu_memory_utilization) - weight_bytes), free)


def cache_dtype(args: EngineArgs, shape: ModelShape) -> torch.dtype:
    if args.kv_cache_dtype == "auto":
        return torch.float32 if args.exact else torch.bfloat16 if shape.wide_cache else torch.float16
    dtype: torch.dtype = getattr(torch, args.kv_cache_dtype)
    return dtype


def context_length(args: EngineArgs, shape: ModelShape) -> int | None:
    """The `max_model_len` asked for, or None for the most that the model and the cache allow."""
    if args.max_model_len in (None, -1):
        return None
    if args.max_model_len > shape.max_positions:
        raise InvalidInputError(
            f"max_model_len is {args.max_model_len}, and the model has {shape.max_positions} positions: lower it, "
            "or raise max_position_embeddings with hf_overrides.",
            "max_model_len",
        )
    return args.max_model_len


def plan_capacity(
    args: EngineArgs, shape: ModelShape, gpu: GpuRoom | None = None, draft: ModelShape | None = None
) -> Capacity:
    """For the CPU, or for a `gpu`, which is left room for as many blocks of a `draft` model."""
    asked_length = context_length(args, shape)
    length = asked_length or shape.default_positions or shape.max_positions
    sequences = args.max_num_seqs or DEFAULT_SEQUENCES
    if not shape.causal:
        budget = args.max_num_batched_tokens or max(GPU_ENCODER_TOKEN_BUDGET if gpu else ENCODER_TOKEN_BUDGET, length)
        return Capacity(length, 0, PAGE, budget, sequences, prefix_caching=False)

    asked_size = args.block_size or PAGE
    block_size = asked_size + -asked_size % PAGE
    if block_size != asked_size:
        logger.warning("block_size=%d is rounded up to %d, which changes no result.", asked_size, block_size)
    block_bytes = _block_bytes(args, shape, block_size)

    budget = args.max_num_batched_tokens or (GPU_TOKEN_BUDGET if gpu else DEFAULT_TOKEN_BUDGET)
    if gpu is None:
        available = machine.available_memory()
        wanted = max(min(DEFAULT_CACHE_BYTES, available // 4) // block_bytes, math.ceil(length / block_size))
        limit, blocks = "the memory available", min(wanted, available * 3 // 4 // block_bytes)
    else:
        floats = budget * GPU_WORKING_STATES * shape.hidden_size + sequences * GPU_WORKING_LOGITS * shape.vocab_size
        available, allowed = gpu.free, max(0, gpu.allowed - GPU_WORKING_BYTES - 4 * floats)
        wanted = math.ceil(max(MAX_GPU_TOKENS, length) / block_size)
        limit = f"gpu_memory_utilization={args.gpu_memory_utilization} with {available >> 20} MiB free on the GPU"
        blocks = min(wanted, allowed // (block_bytes + (_block_bytes(args, draft, block_size) if draft else 0)))
        if gpu.states_on_host:
            fitting = machine.available_memory() // 2 // (block_size * shape.hidden_size * 4)
            limit, blocks = ("the caller's memory", fitting) if fitting < blocks else (limit, blocks)
    if args.num_gpu_blocks_override:
        limit, blocks = "num_gpu_blocks_override", math.ceil(args.num_gpu_blocks_override * asked_size / block_size)
    elif args.kv_cache_memory_bytes:
        limit, blocks = "kv_cache_memory_bytes", args.kv_cache_memory_bytes // block_bytes
    if blocks * block_bytes > available:
        message = (
            f"{limit} asks for {blocks * block_bytes >> 20} MiB, and {available >> 20} MiB is available: lower it."
        )
        raise InvalidInputError(message, limit)

    if (tokens := blocks * block_size) < length:
        shortfall = f"The cache holds {tokens} tokens, limited by {limit}, and one context has {length}"
        if asked_length or not tokens:
            raise InvalidInputError(f"{shortfall}: give it more, or lower max_model_len.", "max_model_len")
        logger.warning("%s: max_model_len is %d.", shortfall, tokens)
        length = tokens
    return Capacity(
        max_model_len=length,
        blocks=blocks,
        block_size=block_size,
        max_num_batched_tokens=min(budget, tokens),
        max_num_seqs=sequences,
        prefix_caching=args.enable_prefix_caching is not False,
        attention_break_even=6 * shape.hidden_size,  # a layer has about 12 H² weights, and attends with 2 H a position
    )


def _block_bytes(args: EngineArgs, shape: ModelShape, block_size: int) -> int:
    page = page_bytes(shape.layers, shape.kv_heads, shape.head_dim, cache_dtype(args, shape))
    return page * block_size // PAGE + block_size * shape.hidden_size * 4
