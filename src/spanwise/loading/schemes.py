"""What a `quantization_config` says, and which reader takes a checkpoint that is already quantised."""

from typing import Any

from spanwise.core.errors import InvalidInputError, unsupported
from spanwise.layers.weights import Source
from spanwise.loading.checkpoint import Checkpoint
from spanwise.loading.fp8 import Block, Fp8Checkpoint
from spanwise.loading.gptq_awq import IntegerScheme, QuantisedCheckpoint
from spanwise.loading.mxfp4 import Mxfp4Checkpoint
from spanwise.options import QUANTISED_BITS, EngineArgs
from spanwise.utils import checks
from spanwise.utils.config_fields import section, text_config

METHODS = ("gptq", "awq", "fp8", "fbgemm_fp8", "mxfp4", "compressed-tensors")
COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "mxfp8-quantized", "naive-quantized", "mixed-precision"),
)


class Scheme:
    """A `quantization_config`, checked before any weight is fetched.

    Its lists of modules that were left alone are not needed, as each tensor shows how it is stored.
    """

    def __init__(self, config: Any) -> None:
        if not isinstance(config, dict):
            raise checks.invalid("quantization_config", "a JSON object", config)
        method = str(config.get("quant_method")).lower()
        self.method = checks.choice("quantization_config's quant_method", method, METHODS)
        for name in ("kv_cache_scheme", "transform_config"):
            if config.get(name):
                raise unsupported(name, "use a checkpoint in which only the weights and activations are quantised")
        self._integers = IntegerScheme(method, config) if method in ("gptq", "awq") else None
        self._fp8_blocks: list[Block] | None = None
        if method == "compressed-tensors":
            self._read_groups(config)
        elif method.endswith("fp8"):
            checks.choice("FP8's fmt", config.get("fmt") or "e4m3", ["e4m3"])
            self._fp8_blocks = _blocks(config, "weight_block_size")

    @property
    def has_integers(self) -> bool:
        """Whether it has integer weights, which cannot be quantised again as they load."""
        return self._integers is not None

    @property
    def bits(self) -> list[int]:
        """The widths that its weights may have, the usual one first."""
        return self._integers.bits if self._integers else [4 if self.method == "mxfp4" else 8]

    def check_asked(self, asked: str | None) -> None:
        """Refuses a `quantization` option that contradicts the checkpoint."""
        if asked is None or (asked in QUANTISED_BITS and not self.has_integers):
            return
        if asked.removesuffix("_marlin") != self.method and not (asked == "fp8" and self._fp8_blocks is not None):
            message = (
                f"quantization is {asked!r}, and the checkpoint is already quantised by {self.method}: leave it out."
            )
            raise InvalidInputError(message, "quantization")

    def open(self, checkpoint: Checkpoint) -> Source:
        if self.method == "mxfp4":
            return Mxfp4Checkpoint(checkpoint)
        rest = QuantisedCheckpoint(checkpoint, self._integers) if self._integers else checkpoint
        return rest if self._fp8_blocks is None else Fp8Checkpoint(checkpoint, self._fp8_blocks, rest)

    def _read_groups(self, config: dict[str, Any]) -> None:
        """Reads compressed-tensors' `config_groups`, which may mix integers and FP8."""
        checks.choice("compressed-tensors' format", config.get("format"), COMPRESSED_FORMATS)
        checks.choice("sparsity_config's format", section(config, "sparsity_config").get("format", "dense"), ["dense"])
        groups = section(config, "config_groups")
        by_type: dict[str, list[dict[str, Any]]] = {"int": [], "float": []}
        for name in groups:
            weights = section(section(groups, name), "weights")
            by_type[checks.choice("The weights' type", weights.get("type", "int"), by_type)].append(weights)
        if by_type["float"]:
            self._fp8_blocks = [block for weights in by_type["float"] for block in _compressed_blocks(weights)]
        if by_type["int"] or not by_type["float"]:
            self._integers = IntegerScheme(self.method, config, by_type["int"])


def _compressed_blocks(weights: dict[str, Any]) -> list[Block]:
    checks.choice("num_bits of float weights", weights.get("num_bits", 8), [8])
    checks.choice("symmetric of float weights", weights.get("symmetric", True), [True])
    if weights.get("actorder") in (True, "group", "dynamic"):
        raise unsupported("actorder on float weights", "use a checkpoint whose groups are runs of inputs")
    strategy = weights.get("strategy") or ("group" if weights.get("group_size") else "tensor")
    if checks.choice("The weights' strategy", strategy, ("tensor", "channel", "block", "group")) == "group":
        return [(1, checks.size(weights, "group_size"))]
    return _blocks(weights, "block_structure")


def _blocks(config: dict[str, Any], name: str) -> list[Block]:
    """A list of the one FP8 block shape in the field `name`, or an empty one."""
    if (sizes := config.get(name)) is None:
        return []
    if not isinstance(sizes, list | tuple) or len(sizes) != 2:
        raise checks.invalid(name, "a list of two sizes", sizes)
    return [(checks.integer(name, sizes[0], 1), checks.integer(name, sizes[1], 1))]


def scheme_of(config: dict[str, Any]) -> Scheme | None:
    """The checkpoint's quantisation, if any. As in Transformers, a multimodal model may have it in its text config."""
    saved = config.get("quantization_config") or text_config(config).get("quantization_config")
    return Scheme(saved) if saved else None


def check_quantization(args: EngineArgs, scheme: Scheme | None) -> None:
    if scheme is not None:
        scheme.check_asked(args.quantization)
    elif args.quantization and not args.bits:
        message = (
            f'quantization is {args.quantization!r}, and {args.model} is not such a checkpoint: use "int8" or "int4".'
        )
        raise InvalidInputError(message, "quantization")


def as_quantised(checkpoint: Checkpoint, config: dict[str, Any]) -> Source:
    """The checkpoint's tensors, with each quantised matrix under the name of its weight."""
    return scheme.open(checkpoint) if (scheme := scheme_of(config)) else checkpoint
