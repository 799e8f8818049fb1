"""Builds a loaded model a second time, in int4, to be its own draft."""

from dataclasses import replace

from spanwise.core.errors import InvalidInputError
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.layers.linear import Linear
from spanwise.layers.weights import Source, Weights
from spanwise.loading.loader import LoadedModel
from spanwise.loading.packing import pack_all
from spanwise.options import EngineArgs
from spanwise.utils.logs import logger

BITS = 4
LARGEST_SHARE = 0.75  # of a matrix's bytes: a draft that reads more cannot repay its passes


class _AsFloats:
    """Presents a quantised checkpoint's tensors as their values, so that they can be rounded anew."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __contains__(self, name: str) -> bool:
        return name in self._source

    def find(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        tensor = self._source.find(name, shape)
        return tensor.widened() if tensor.blocks or tensor.integers else tensor


def check_copyable(args: EngineArgs) -> None:
    """Refuses what the options alone rule out, before any weight is read."""
    if args.tensor_parallel_size > 1:
        raise _refusal("it cannot reach the KV cache of tensor-parallel ranks", "leave tensor_parallel_size out")
    if args.bits == BITS:
        raise _refusal(f"quantization is already {args.quantization!r}", "leave that out")


def load_int4_copy(args: EngineArgs, target: LoadedModel) -> LoadedModel:
    """The copy shares the target's kernels and tokenizer, and those matrices that int4 would not shrink."""
    kernels, held_before = target.kernels, target.kernels.gpu_bytes_held()
    weights = Weights(kernels, _AsFloats(target.source), bits=BITS)
    weights.registry.source = weights.source
    try:
        model = type(target.model)(target.config, weights)
    except InvalidInputError as error:
        if error.field != "quantization":
            raise
        raise _refusal(f"the Transformers fallback cannot quantise all of {args.model}") from error
    pairs = list(zip(weights.registry.matrices, target.registry.matrices, strict=True))
    if not _shrinks(pairs, weights.registry.head):
        raise _refusal(f"{args.model} is already about as small", "load it in 8 or 16 bits")

    for own, original in pairs:
        if not own.use or own.format.size >= original.format.size:  # the copy never runs a tower
            own.share(original)
    rounded = [own for own, _ in pairs if not own.is_packed]
    name, remedy = f"The int4 copy of {args.model}", 'use more memory, or the speculative method "ngram"'
    pack_all(name, rounded, BITS, kernels, [], may_quantise=False, remedy=remedy)
    weights.registry.finish_packing()
    target.source.close()
    logger.info("%s takes %.2f GiB.", name, sum(own.format.size for own in rounded) / 2**30)
    taken = max(0, kernels.gpu_bytes_held() - held_before)
    return replace(target, model=model, registry=weights.registry, lora=weights.lora, gpu_bytes=taken)


def _shrinks(pairs: list[tuple[Linear, Linear]], head: Linear | None) -> bool:
    """Whether the copy is worth having. Each pair is one of its matrices and the target's.

    Most of the layers' weights must shrink, since a 4-bit checkpoint may keep some matrices wider. But a token reads
    few of its experts, so where there are any, it is enough that the bytes which it reads shrink.
    """
    layers = [(own, original) for own, original in pairs if own.use and own.rounds_to(BITS)]
    shrunk = sum(own.count for own, original in layers if own.format.size <= LARGEST_SHARE * original.format.size)
    if 2 * shrunk > sum(own.count for own, _ in layers):
        return True
    read = layers + [pair for pair in pairs if pair[0] is head]
    before = sum(own.use * original.format.size for own, original in read)
    after = sum(own.use * min(own.format.size, original.format.size) for own, original in read)
    return any(own.use < 1 for own, _ in layers) and after <= LARGEST_SHARE * before


def _refusal(cause: str, remedy: str = "name a draft model") -> InvalidInputError:
    message = f'The speculative method "self" drafts with an int4 copy, and {cause}: {remedy}, or use "ngram".'
    return InvalidInputError(message, "speculative_config")
