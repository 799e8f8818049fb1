"""Which reader takes a checkpoint that is already quantised."""

from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.layers.weights import Source
from spanwise.loading.checkpoint import Checkpoint
from spanwise.loading.gptq_awq import QuantisedCheckpoint, Scheme
from spanwise.options import EngineArgs


def scheme_of(config: dict[str, Any]) -> Scheme | None:
    return Scheme(config["quantization_config"]) if config.get("quantization_config") else None


def check_quantization(args: EngineArgs, scheme: Scheme | None) -> None:
    if scheme is not None:
        scheme.check_asked(args.quantization)
    elif args.quantization and not args.bits:
        message = (
            f'quantization is {args.quantization!r}, and {args.model} is not such a checkpoint: use "int8" or "int4".'
        )
        raise InvalidInputError(message, "quantization")


def as_quantised(checkpoint: Checkpoint, config: dict[str, Any]) -> Source:
    """Its tensors, with each quantised matrix under the name of its weight."""
    return QuantisedCheckpoint(checkpoint, scheme) if (scheme := scheme_of(config)) else checkpoint
