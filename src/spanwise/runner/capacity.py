"""How long a context, how large a step and how many blocks an engine gets."""

import math

import torch

from spanwise.core import machine
from spanwise.core.config import Capacity, ModelShape
from spanwise.core.engine_args import EngineArgs
from spanwise.core.errors import InvalidInputError
from spanwise.core.logs import logger
from spanwise.kernels.interface import PAGE
from spanwise.kernels.memory import CPU, gpu_room, page_bytes
from spanwise.kernels.selection import select_device

DEFAULT_CACHE_BYTES = 4 << 30
DEFAULT_TOKEN_BUDGET = 256  # products are at full speed well below this, and larger steps stall streams
ENCODER_TOKEN_BUDGET = 512  # more, and a step's activations outgrow the CPU's caches
GPU_TOKEN_BUDGET, GPU_ENCODER_TOKEN_BUDGET = 2048, 8192
DEFAULT_SEQUENCES = 256
GPU_WORKING_BYTES = 1 << 30  # for logits, graphs and towers
GPU_WORKING_STATES = 32  # a row's activations, in hidden states
MOST_GPU_TOKENS = 1 << 23  # a tiny model would get millions of blocks, each an entry for the scheduler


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


def plan_capacity(args: EngineArgs, shape: ModelShape) -> Capacity:
    """On a GPU, call it once the weights are there."""
    asked_length, device = context_length(args, shape), select_device(args.device)
    length = asked_length or shape.default_positions or shape.max_positions
    sequences = args.max_num_seqs or DEFAULT_SEQUENCES
    if not shape.causal:
        budget = args.max_num_batched_tokens or max(
            ENCODER_TOKEN_BUDGET if device == CPU else GPU_ENCODER_TOKEN_BUDGET, length
        )
        return Capacity(length, 0, PAGE, budget, sequences, prefix_caching=False)

    asked_size = args.block_size or PAGE
    block_size = asked_size + -asked_size % PAGE
    if block_size != asked_size:
        logger.warning("block_size=%d is rounded up to %d, which changes no result.", asked_size, block_size)
    page = page_bytes(shape.layers, shape.kv_heads, shape.head_dim, cache_dtype(args, shape))
    block_bytes = page * block_size // PAGE + block_size * shape.hidden_size * 4

    budget = args.max_num_batched_tokens or (DEFAULT_TOKEN_BUDGET if device == CPU else GPU_TOKEN_BUDGET)
    if device == CPU:
        available = machine.available_memory()
        wanted = max(min(DEFAULT_CACHE_BYTES, available // 4) // block_bytes, math.ceil(length / block_size))
        limit, blocks = "the memory available", min(wanted, available * 3 // 4 // block_bytes)
    else:
        available, allowed = gpu_room(device, args.gpu_memory_utilization)
        allowed -= GPU_WORKING_BYTES + budget * GPU_WORKING_STATES * shape.hidden_size * 4
        wanted = math.ceil(max(MOST_GPU_TOKENS, length) / block_size)
        limit = f"gpu_memory_utilization={args.gpu_memory_utilization} with {available >> 20} MiB free on the GPU"
        blocks = min(wanted, max(0, allowed) // block_bytes)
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
        token_budget=min(budget, tokens),
        max_sequences=sequences,
        prefix_caching=args.enable_prefix_caching is not False,
    )
