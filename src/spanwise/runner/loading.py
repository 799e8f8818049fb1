"""From a model's name to its weights on the kernels, its tokenizer and its defaults."""

from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from spanwise.core.config import ModelShape
from spanwise.core.engine_args import EngineArgs
from spanwise.core.errors import CheckpointError, InvalidInputError
from spanwise.core.files import read_json
from spanwise.kernels.interface import Kernels
from spanwise.kernels.selection import select_kernels
from spanwise.layers.tuning import Tuning
from spanwise.layers.weights import Weights
from spanwise.models.model import Model
from spanwise.models.registry import family_of
from spanwise.prompts.chat_template import template_source
from spanwise.prompts.glm_tokenizer import GlmTokenizer
from spanwise.prompts.tokenizer import Tokenizer
from spanwise.runner.adapters import AdapterStore
from spanwise.runner.capacity import context_length
from spanwise.runner.checkpoint import Checkpoint, DummyCheckpoint
from spanwise.runner.hub import TOKENIZER_FILES, VOCABULARY_FILES, ModelFiles
from spanwise.runner.pooler import Pooler, build_pooler
from spanwise.runner.sentence_modules import SentenceModules

SAMPLING_DEFAULTS = (
    *("temperature", "top_p", "top_k", "min_p", "skip_special_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


@dataclass(frozen=True)
class GenerationConfig:
    eos_ids: tuple[int, ...]
    defaults: dict[str, Any]
    """Keywords of `SamplingParams`."""


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    pooler: Pooler
    shape: ModelShape
    kernels: Kernels[Any]
    tokenizer: Tokenizer | None
    generation: GenerationConfig
    tuning: Tuning
    adapters: AdapterStore


def load_model(args: EngineArgs) -> LoadedModel:
    """Everything that can be refused cheaply is checked before the weights are fetched."""
    kernels = select_kernels(may_round=not args.exact, device=args.device)
    files = ModelFiles(args.model, args.revision, args.download_dir, args.hf_token)
    folder = files.fetch(["config.json", "generation_config.json", "preprocessor_config.json", *SentenceModules.FILES])
    config = _read_config(folder, args)
    config.setdefault("preprocessor_config", read_json(folder / "preprocessor_config.json"))
    config["max_model_len"] = None if args.max_model_len == -1 else args.max_model_len  # some scalings depend on it
    family = family_of(config, args.model_impl)
    try:
        shape = family.shape(config)
    except InvalidInputError as error:
        raise CheckpointError(f"{args.model} cannot be run. In its config.json, {error}") from error
    context_length(args, shape)
    generation = _read_generation_config(folder, config, args)
    modules = SentenceModules(files, folder)
    tokenizer = None
    if family.reads_text and not args.skip_tokenizer_init:
        tokenizer = _load_tokenizer(files, args, config.get("model_type", ""), modules.lower_case)
    if limit := modules.sentence_limit(tokenizer):
        shape = replace(shape, default_positions=min(limit, shape.max_positions))

    def weights(subfolder: str = "") -> Weights:
        is_dummy = args.load_format == "dummy"
        source = DummyCheckpoint(config) if is_dummy else Checkpoint(files, args.load_format, subfolder)
        return Weights(kernels, source, bits=args.bits)

    model = family(config, root := weights())
    pooler = build_pooler(model, shape, config, args, modules, weights)
    adapters = AdapterStore(args, shape, root.tuning.targets)
    return LoadedModel(model, pooler, shape, kernels, tokenizer, generation, root.tuning, adapters)


class _EditableConfig(SimpleNamespace):
    """What a function in `hf_overrides` gets, in place of Transformers' config."""

    def update(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)


def _read_config(folder: Path, args: EngineArgs) -> dict[str, Any]:
    if not (config := read_json(folder / "config.json")):
        raise CheckpointError(f"{args.model} has no config.json: name a checkpoint in Transformers' format.")
    if not callable(args.hf_overrides):
        return config | (args.hf_overrides or {})
    editable = _EditableConfig(**config)
    return vars(args.hf_overrides(editable) or editable)


def _load_tokenizer(model_files: ModelFiles, args: EngineArgs, model_type: str, lower_case: bool) -> Tokenizer:
    files = model_files
    if args.tokenizer not in (None, args.model) or args.tokenizer_revision:
        files = ModelFiles(args.tokenizer or args.model, args.tokenizer_revision, args.download_dir, args.hf_token)
    kind = GlmTokenizer if model_type == "chatglm" else Tokenizer
    folder = files.fetch(TOKENIZER_FILES)
    if not (folder / "tokenizer.json").exists() or kind is GlmTokenizer:
        files.fetch(VOCABULARY_FILES)
    return kind(folder, template_source(args.chat_template), model_type, lower_case)


def _read_generation_config(folder: Path, config: dict[str, Any], args: EngineArgs) -> GenerationConfig:
    if args.generation_config not in ("auto", "vllm"):
        folder = Path(args.generation_config)
        if not (folder / "generation_config.json").exists():
            message = f'generation_config must be "auto", "vllm" or a folder with generation_config.json, not {folder}.'
            raise InvalidInputError(message, "generation_config")
    saved, overrides = read_json(folder / "generation_config.json"), args.override_generation_config or {}
    eos = ({"eos_token_id": config.get("eos_token_id")} | saved | overrides)["eos_token_id"]
    settings = ({} if args.generation_config == "vllm" else saved) | overrides
    defaults = {name: settings.get(name) for name in SAMPLING_DEFAULTS} | {"max_tokens": settings.get("max_new_tokens")}
    return GenerationConfig(
        eos_ids=(eos,) if isinstance(eos, int) else tuple(eos or ()),
        defaults={name: value for name, value in defaults.items() if value is not None},
    )
