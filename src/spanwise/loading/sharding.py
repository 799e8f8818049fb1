"""Which numbers of ranks a model and a machine allow."""

from spanwise.cache.specs import Recurrent
from spanwise.config import ModelShape
from spanwise.core.errors import InvalidInputError, unsupported
from spanwise.options import EngineArgs

FIELD = "tensor_parallel_size"


def check_split(args: EngineArgs, shape: ModelShape) -> None:
    """Refuses a `tensor_parallel_size` that the model cannot be split by."""
    if (size := args.tensor_parallel_size) == 1:
        return
    if not shape.num_heads:
        raise unsupported(f"{FIELD} above 1 for {args.model}", "only native decoders are split, so run replicas of it")
    if size not in (sizes := _sizes(shape)):
        heads = f"{shape.num_heads} query heads and {max(_kv_heads(shape), default=0)} KV heads"
        raise InvalidInputError(f"{FIELD}={size} does not divide {args.model}'s {heads}: use one of {sizes}.", FIELD)


def check_devices(args: EngineArgs, shape: ModelShape, count: int, kind: str) -> None:
    if args.tensor_parallel_size > count:
        sizes = [size for size in _sizes(shape) if size <= max(1, count)]
        message = (
            f"{FIELD}={args.tensor_parallel_size} is more than the {kind} available ({count}): use one of {sizes}."
        )
        raise InvalidInputError(message, FIELD)


def _kv_heads(shape: ModelShape) -> set[int]:
    return {spec.num_kv_heads for spec in shape.attention_specs}


def _sizes(shape: ModelShape) -> list[int]:
    """The valid tensor-parallel sizes.

    Query heads, and recurrent heads or channels, must divide evenly. KV heads may also be replicated.
    """
    recurrent = (spec for spec in shape.layer_specs if isinstance(spec, Recurrent))
    split = {shape.num_heads, *(spec.num_heads or spec.shape[-1] for spec in recurrent)}
    return [
        size
        for size in range(1, shape.num_heads + 1)
        if all(count % size == 0 for count in split)
        and all(heads % size == 0 or size % heads == 0 for heads in _kv_heads(shape))
    ]
