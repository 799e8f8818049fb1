"""A model in a GGUF file: its config, tensors, pooling and sampling defaults."""

from pathlib import Path
from typing import Any

from spanwise.core.errors import CheckpointError, InvalidInputError
from spanwise.kernels.formats.blocks import BlockType
from spanwise.layers.weights import Source
from spanwise.loading.gguf.architectures import ARCHITECTURES, read_architecture
from spanwise.loading.gguf.checkpoint import GgufCheckpoint
from spanwise.loading.gguf.container import open_gguf
from spanwise.loading.gguf.pairing import Neighbours, find_mmproj
from spanwise.loading.gguf.projector import Projector, towers_for
from spanwise.loading.gguf.settings import Settings
from spanwise.loading.hub import ModelFiles
from spanwise.loading.sentence_transformers import SentenceModules
from spanwise.models.vision.tower import NO_IMAGES, image_limit
from spanwise.options import EngineArgs
from spanwise.sampling_params import SamplingParams
from spanwise.utils.checks import quoted
from spanwise.utils.logs import logger

UNREAD = "unread_gguf_keys"
"""The field of the config that lists the metadata keys which nothing read, so that `hf_overrides` can clear it."""
MMPROJ_FIELD = "gguf_mmproj"
"""The field of the config with the mmproj file's name, by which ranks and adapters find it again."""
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
PROJECTOR = "a multimodal projector"
OTHER_KINDS = {
    "mmproj": PROJECTOR,
    "clip": PROJECTOR,
    "adapter": "an adapter",
    "imatrix": "an importance matrix",
}
"""By `general.type` or `general.architecture`."""


class GgufModel:
    def __init__(self, path: Path) -> None:
        self.file = file = open_gguf(path)
        kind, architecture = (str(file.metadata.get(f"general.{key}")) for key in ("type", "architecture"))
        if other := OTHER_KINDS.get(kind) or OTHER_KINDS.get(architecture):
            remedy = "name the GGUF file of the model that it is for"
            if other == PROJECTOR:
                remedy += ", and this one as mmproj"
            raise CheckpointError(f"{path} holds {other}, not a model: {remedy}.")
        if architecture not in ARCHITECTURES:
            raise CheckpointError(
                f"{path} has the architecture {quoted(architecture)}, which is not supported in GGUF: use one of "
                f"{', '.join(ARCHITECTURES)}, or the checkpoint that it was converted from."
            )
        self._settings = settings = Settings(file, architecture)
        try:
            self.config, layout = read_architecture(architecture, settings)
            self._text = GgufCheckpoint(file, layout, settings)
            poolings = POOLINGS[settings.choice("pooling_type", 0, POOLINGS)]
            self.config["eos_token_id"] = settings.vocabulary.end_ids()
        except InvalidInputError as error:
            raise self._invalid(error) from error
        self.config[UNREAD] = settings.unread()
        self.modules = SentenceModules(poolings, normalises=True, dense=layout.dense)
        self._projector: Projector | None = None

    @property
    def checkpoint(self) -> Source:
        return self._projector or self._text

    def pair(self, files: ModelFiles, args: EngineArgs) -> None:
        """Adds the tower of the mmproj file that `args` names, or else of the one beside the model's `files`."""
        if image_limit(args.limit_mm_per_prompt) == 0:
            return
        if args.mmproj is not None:
            self.add_projector(files, Neighbours(files, self.file.path).named(args.mmproj))
        elif towers_for(self._settings):
            self._pair_with_neighbour(files)

    def add_projector(self, files: ModelFiles, name: str) -> Projector:
        self._projector = own = Projector(find_mmproj(files, name), self._settings, self.config, self._text)
        unread = self.config[UNREAD] + own.settings.unread()
        self.config = self.config | own.config | {MMPROJ_FIELD: name, UNREAD: unread}
        return own

    def _pair_with_neighbour(self, files: ModelFiles) -> None:
        """Adds the mmproj file beside the model. Whatever goes wrong, the model still runs on text."""
        neighbours, remedy = Neighbours(files, self.file.path), "pass mmproj=... to name its own"
        if name := neighbours.own_projector():
            try:
                projector = self.add_projector(files, name)
            except CheckpointError as error:
                reason = f"its mmproj file cannot be used. {str(error).removesuffix('.')}"
            else:
                return self._log_pairing(name, projector)
        elif neighbours.projectors:
            reason = f"nothing in the name of {_listed(neighbours.projectors)} ties it to this model: {remedy}"
        else:
            reason = f"no mmproj file, such as mmproj-F16.gguf, lies beside it: put its own there, or {remedy}"
        self.config[NO_IMAGES] = reason
        if neighbours.projectors:
            logger.warning("%s is loaded for text only, as %s.", self.file.path, reason)

    def _log_pairing(self, name: str, projector: Projector) -> None:
        """Two fine-tunes may have towers of one shape, and only `general.name` then tells them apart."""
        titles = [file.metadata.get("general.name") for file in (self.file, projector.file)]
        if all(titles) and titles[0] != titles[1]:
            message = "%s is titled %s, and takes its vision tower from %s, titled %s: check that they belong together."
            logger.warning(message, self.file.path.name, quoted(titles[0]), name, quoted(titles[1]))
        else:
            logger.info("%s takes its vision tower from %s.", self.file.path.name, name)

    @property
    def is_quantised(self) -> bool:
        return any(isinstance(tensor.type, BlockType) for tensor in self.file.tensors.values())

    def check_options(self, args: EngineArgs, config: dict[str, Any]) -> None:
        """Refuses options that the file rules out, and unread metadata. `config` includes `hf_overrides`."""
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
                f"{path}{' or its mmproj file' if self._projector else ''} sets {_listed(self.config[UNREAD])}, which "
                "is not supported and may change its results: use the checkpoint that it was converted from, or pass "
                f'hf_overrides={{"{UNREAD}": None}} to ignore that.'
            )

    def check_all_read(self, args: EngineArgs) -> None:
        """Refuses tensors that the built model did not read. With `hf_overrides`, which may intend that, it warns."""
        unread = {self.file.path: [name for name in self._text.unread() if not name.startswith(BUNDLED_TOWERS)]}
        if self._projector:
            unread[self._projector.file.path] = self._projector.checkpoint.unread()
        for path in filter(unread.get, unread):
            problem = f"{path} has the tensor {_listed(unread[path])}, which its family does not use"
            if not args.hf_overrides:
                raise CheckpointError(f"{problem}: use the checkpoint that it was converted from.")
            logger.warning("%s.", problem)

    def sampling_defaults(self) -> dict[str, Any]:
        """The file's sampling settings, under the names that generation_config.json gives them."""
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
