"""A model in a GGUF file: its config, tensors, pooling and sampling defaults."""

from pathlib import Path
from typing import Any

from spanwise.core.errors import CheckpointError, InvalidInputError
from spanwise.kernels.formats.blocks import BlockType
from spanwise.loading.gguf.architectures import ARCHITECTURES, read_architecture
from spanwise.loading.gguf.checkpoint import GgufCheckpoint
from spanwise.loading.gguf.container import open_gguf
from spanwise.loading.gguf.settings import Settings
from spanwise.loading.sentence_transformers import SentenceModules
from spanwise.options import EngineArgs
from spanwise.prompts.tokenizers.gguf_vocabulary import Vocabulary
from spanwise.sampling_params import SamplingParams
from spanwise.utils.checks import quoted
from spanwise.utils.logs import logger

UNREAD = "unread_gguf_keys"
"""The field of the config that lists them, so that `hf_overrides` can clear it."""
POOLINGS: dict[int, tuple[str, ...]] = {0: (), 1: ("mean",), 2: ("cls",), 3: ("lasttoken",), 4: ()}
"""By `pooling_type`. The last is that of a classifier, which pools as its family does."""
SAMPLING = {
    f"general.sampling.{key}": name
    for key, name in {
        **{"temp": "temperature", "penalty_repeat": "repetition_penalty"},
        **{"top_k": "top_k", "top_p": "top_p", "min_p": "min_p"},
    }.items()
}
BUNDLED_TOWERS = ("v.", "mm.", "a.")
"""Ollama's files hold their towers, under names of their own. Those are not read."""
OTHER_KINDS = {
    "mmproj": "a multimodal projector",
    "clip": "a multimodal projector",
    "adapter": "an adapter",
    "imatrix": "an importance matrix",
}
"""By `general.type` or `general.architecture`."""


class GgufModel:
    def __init__(self, path: Path) -> None:
        self.file = file = open_gguf(path)
        kind, architecture = (str(file.metadata.get(f"general.{key}")) for key in ("type", "architecture"))
        if other := OTHER_KINDS.get(kind) or OTHER_KINDS.get(architecture):
            raise CheckpointError(f"{path} holds {other}, not a model: name the GGUF file of the model that it is for.")
        if architecture not in ARCHITECTURES:
            raise CheckpointError(
                f"{path} has the architecture {quoted(architecture)}, which is not supported in GGUF: use one of "
                f"{', '.join(ARCHITECTURES)}, or the checkpoint that it was converted from."
            )
        settings = Settings(file, architecture)
        try:
            self.config, layout = read_architecture(architecture, settings)
            self.checkpoint = GgufCheckpoint(file, layout, settings)
            poolings = POOLINGS[settings.choice("pooling_type", 0, POOLINGS)]
            self.config["eos_token_id"] = Vocabulary(file.metadata).end_ids()
        except InvalidInputError as error:
            raise self._invalid(error) from error
        self.config[UNREAD] = settings.unread()
        self.modules = SentenceModules(poolings, normalises=True, dense=layout.dense)

    @property
    def is_quantised(self) -> bool:
        return any(isinstance(tensor.type, BlockType) for tensor in self.file.tensors.values())

    def check_options(self, args: EngineArgs, config: dict[str, Any]) -> None:
        """`config` is its own, once it is overridden."""
        path = self.file.path
        if args.model_impl == "transformers":
            message = f"The Transformers fallback cannot run the GGUF file {path}: leave model_impl out."
            raise InvalidInputError(message, "model_impl")
        if args.quantization not in (None, "gguf") and (self.is_quantised or not args.bits):
            state = "already quantised" if self.is_quantised else "a GGUF file"
            message = (
                f"quantization is {args.quantization!r}, and {path} is {state}: leave it out, or pass "
                '"int8" or "int4" with a file in F32, F16 or BF16.'
            )
            raise InvalidInputError(message, "quantization")
        if config.get(UNREAD):
            raise CheckpointError(
                f"{path} sets {_listed(self.config[UNREAD])}, which is not supported and may change its results: use "
                f'the checkpoint that it was converted from, or pass hf_overrides={{"{UNREAD}": None}} to ignore that.'
            )

    def check_all_read(self, args: EngineArgs) -> None:
        """Once the model is built. `hf_overrides` may leave parts of it out on purpose."""
        if unread := [name for name in self.checkpoint.unread() if not name.startswith(BUNDLED_TOWERS)]:
            problem = f"{self.file.path} has the tensor {_listed(unread)}, which its family does not use"
            if not args.hf_overrides:
                raise CheckpointError(f"{problem}: use the checkpoint that it was converted from.")
            logger.warning("%s.", problem)

    def sampling_defaults(self) -> dict[str, Any]:
        """As in generation_config.json."""
        metadata = self.file.metadata
        defaults = {name: metadata[key] for key, name in SAMPLING.items() if key in metadata}
        try:
            SamplingParams(**defaults)
        except InvalidInputError as error:
            raise self._invalid(error) from error
        others = (key for key in metadata if key.startswith(("general.sampling.", "tokenizer.ggml.suppress_tokens")))
        if ignored := [key for key in others if key not in SAMPLING and metadata[key]]:
            logger.warning("%s sets %s, which sampling does not apply.", self.file.path, _listed(ignored))
        return defaults

    def _invalid(self, error: InvalidInputError) -> CheckpointError:
        return CheckpointError(f"{self.file.path} cannot be run. In its metadata, {error}")


def _listed(names: list[str], most: int = 4) -> str:
    return ", ".join(map(quoted, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")
