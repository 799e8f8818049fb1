"""How long a context, how large a step and how many blocks an engine gets."""

from typing import NamedTuple

from spanwise.cache.layout import CacheLayout
from spanwise.cache.specs import PAGE, Full, Recurrent, Window
from spanwise.config import Capacity, ModelShape
from spanwise.core.errors import InvalidInputError
from spanwise.options import EngineArgs
from spanwise.utils import machine
from spanwise.utils.logs import logger

DEFAULT_CACHE_BYTES = 4 << 30
DEFAULT_TOKEN_BUDGET = 256  # matmuls are at full speed well below this, and larger steps stall streams
ENCODER_TOKEN_BUDGET = 512  # more, and a step's activations outgrow the CPU's caches
GPU_TOKEN_BUDGET, GPU_ENCODER_TOKEN_BUDGET = 2048, 8192
DEFAULT_SEQUENCES = 256
KV_ITEMSIZES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1}
GPU_WORKING_BYTES = 1 << 30  # for graphs, towers and adapters
GPU_WORKING_STATES = 32  # a row's activations, in hidden states
GPU_WORKING_LOGITS = 5  # a row of logits, with the copies and keys that sampling and scoring make
MAX_GPU_TOKENS = 1 << 23  # a tiny model would get millions of blocks, each an entry for the scheduler


class GpuRoom(NamedTuple):
    """A GPU's memory in bytes, once the weights are there."""

    allowed: int
    """What is left of the engine's share."""
    free: int
    states_on_host: bool = False
    """Whether final hidden states are kept in this machine's memory, by a caller whose ranks have the GPUs."""

    @classmethod
    def of(cls, args: EngineArgs, free: int, total: int, weight_bytes: int) -> "GpuRoom":
        return cls(min(free, int(total * args.gpu_memory_utilization) - weight_bytes), free)


def kv_dtype(args: EngineArgs, shape: ModelShape) -> str:
    """The name of the dtype that keys and values are kept in."""
    if args.kv_cache_dtype != "auto":
        return args.kv_cache_dtype
    return "float32" if args.exact else shape.kv_dtype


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
    """Plans for the CPU, or for a `gpu`, which is left room for as many tokens of a `draft` model."""
    asked_length = context_length(args, shape)
    length = asked_length or shape.default_positions or shape.max_positions
    sequences = args.max_num_seqs or DEFAULT_SEQUENCES
    if not shape.causal:
        budget = args.max_num_batched_tokens or (GPU_ENCODER_TOKEN_BUDGET if gpu else ENCODER_TOKEN_BUDGET)
        return Capacity(length, 0, CacheLayout((), PAGE), budget, sequences, prefix_caching=False)

    asked_size = args.block_size or PAGE
    block_size = asked_size + -asked_size % PAGE
    if block_size != asked_size:
        logger.warning("block_size=%d is rounded up to %d, which changes no result.", asked_size, block_size)
    budget = args.max_num_batched_tokens or (GPU_TOKEN_BUDGET if gpu else DEFAULT_TOKEN_BUDGET)
    uncut = min(shape.max_bidirectional_rows, length)
    chunk = max(budget, uncut)  # the most positions of one sequence in a step
    available = machine.available_memory() if gpu is None else gpu.free

    def plan_with(layout: CacheLayout) -> _Plan:
        block_bytes, context = _block_bytes(layout, args, gpu), layout.blocks_for(length, chunk)
        if args.num_gpu_blocks_override:  # which counts positions, whatever the number of groups
            tokens = args.num_gpu_blocks_override * asked_size
            limit, blocks = "num_gpu_blocks_override", layout.blocks_for(tokens, tokens)
        elif args.kv_cache_memory_bytes:
            limit, blocks = "kv_cache_memory_bytes", args.kv_cache_memory_bytes // block_bytes
        elif gpu is None:
            wanted = max(min(DEFAULT_CACHE_BYTES, available // 4) // block_bytes, context)
            limit, blocks = "the memory available", min(wanted, available * 3 // 4 // block_bytes)
        else:
            floats = (budget + uncut) * GPU_WORKING_STATES * shape.hidden_size
            floats += sequences * GPU_WORKING_LOGITS * shape.vocab_size
            limit, blocks = _gpu_blocks(args, layout, gpu, gpu.allowed - GPU_WORKING_BYTES - 4 * floats, draft)
            blocks = min(blocks, max(MAX_GPU_TOKENS // block_size, context))
        return _Plan(layout, blocks, block_bytes, limit, layout.tokens_in(blocks, chunk))

    # A window that is not much shorter than the context frees too little to make up for its groups' padding.
    plans = [plan_with(_layout(args, shape, block_size, frees)) for frees in (False, True)]
    plan = min(
        plans, key=lambda own: (-min(own.tokens, length), own.layout.blocks_for(length, chunk) * own.block_bytes)
    )
    if (size := plan.blocks * plan.block_bytes) > available:
        message = f"{plan.limit} asks for {size >> 20} MiB, and {available >> 20} MiB is available: lower it."
        raise InvalidInputError(message, plan.limit)
    if plan.tokens < length:
        shortfall = f"The cache holds {plan.tokens} tokens, limited by {plan.limit}, and one context has {length}"
        if asked_length or not plan.tokens:
            raise InvalidInputError(f"{shortfall}: give it more, or lower max_model_len.", "max_model_len")
        logger.warning("%s: max_model_len is %d.", shortfall, plan.tokens)
    return Capacity(
        max_model_len=min(length, plan.tokens),
        blocks=plan.blocks,
        layout=plan.layout,
        max_num_batched_tokens=min(budget, plan.tokens),
        max_num_seqs=sequences,
        prefix_caching=args.enable_prefix_caching is not False,
        attention_break_even=6 * shape.hidden_size,  # a layer has about 12 H² weights, and attends with 2 H a position
        max_bidirectional_rows=min(uncut, plan.tokens),
    )


def cache_bytes(args: EngineArgs, capacity: Capacity) -> tuple[int, int]:
    """The size of a planned cache, as `kv_cache_memory_bytes` counts it on a CPU, and of one context in it."""
    if not capacity.blocks:
        return 0, 0
    chunk = max(capacity.max_num_batched_tokens, capacity.max_bidirectional_rows)
    context = min(capacity.blocks, capacity.layout.blocks_for(capacity.max_model_len, chunk))
    block_bytes = _block_bytes(capacity.layout, args, None)
    return capacity.blocks * block_bytes, context * block_bytes


class _Plan(NamedTuple):
    layout: CacheLayout
    blocks: int
    block_bytes: int
    limit: str
    """What set the number of blocks."""
    tokens: int
    """The longest sequence that they hold."""


def _layout(args: EngineArgs, shape: ModelShape, block_size: int, frees_windows: bool = True) -> CacheLayout:
    specs = [
        Full(spec.num_kv_heads, spec.head_dim) if isinstance(spec, Window) and not frees_windows else spec
        for spec in shape.layer_specs
    ]
    return CacheLayout.of(specs, block_size, KV_ITEMSIZES[kv_dtype(args, shape)], shape.hidden_size)


def _block_bytes(layout: CacheLayout, args: EngineArgs, gpu: GpuRoom | None) -> int:
    """The bytes of one block: on all CPU ranks together, or on one GPU, plus the caller's hidden states."""
    if (ranks := args.tensor_parallel_size) == 1:
        return layout.block_bytes
    return layout.for_rank(ranks).block_bytes * (1 if gpu else ranks) + layout.without_layers().block_bytes


def _gpu_blocks(
    args: EngineArgs, layout: CacheLayout, gpu: GpuRoom, allowed: int, draft: ModelShape | None
) -> tuple[str, int]:
    """What limits the blocks on a GPU, and their number."""
    block_bytes = _block_bytes(layout, args, gpu)
    if draft is not None:
        own = _layout(args, draft, layout.block_size)
        block_bytes += own.block_bytes * sum(not isinstance(spec, Recurrent) for spec, _ in own.groups)
    blocks = max(0, allowed) // block_bytes
    if (
        gpu.states_on_host
        and (fitting := machine.available_memory() // 2 // layout.without_layers().block_bytes) < blocks
    ):
        return "the caller's memory", fitting
    return f"gpu_memory_utilization={args.gpu_memory_utilization} with {gpu.free >> 20} MiB free on the GPU", blocks
