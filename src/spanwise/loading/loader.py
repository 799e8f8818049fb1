"""From a model's name to its weights on the kernels, its tokenizer and its defaults."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from spanwise.cache.capacity import context_length
from spanwise.config import ModelShape
from spanwise.core.errors import CheckpointError, InvalidInputError
from spanwise.kernels.dtypes import FLOAT_TYPES, name_of
from spanwise.kernels.interface import Kernels
from spanwise.kernels.selection import select_kernels
from spanwise.layers.lora import LoRAContext
from spanwise.layers.shard import Shard
from spanwise.layers.weight_registry import WeightRegistry
from spanwise.layers.weights import Source, Weights
from spanwise.loading.adapter_folder import check_not_adapter
from spanwise.loading.checkpoint import Checkpoint, DummyCheckpoint
from spanwise.loading.generation_config import GenerationConfig, read_generation_config
from spanwise.loading.gguf.container import open_gguf
from spanwise.loading.gguf.locating import absolute_name, find_gguf, holds_only_gguf, names_gguf
from spanwise.loading.gguf.model import MMPROJ_FIELD, GgufModel
from spanwise.loading.hub import SIDE_FILES, TOKENIZER_FILES, VOCABULARY_FILES, ModelFiles
from spanwise.loading.live_source import LiveSource
from spanwise.loading.model_config import CONFIG_FILES, YAML_FILES, read_config
from spanwise.loading.packing import pack_all
from spanwise.loading.peft import AdapterStore
from spanwise.loading.pooler import Pooler, build_pooler
from spanwise.loading.schemes import as_quantised, check_quantization, scheme_of
from spanwise.loading.sentence_transformers import SentenceModules
from spanwise.loading.sharding import check_split
from spanwise.loading.token_head import with_lm_head
from spanwise.models.model import Model
from spanwise.models.registry import family_of
from spanwise.options import EngineArgs
from spanwise.prompts.chat.template import template_source
from spanwise.prompts.tokenizers.gguf import GgufTokenizer
from spanwise.prompts.tokenizers.glm import GlmTokenizer
from spanwise.prompts.tokenizers.tokenizer import Tokenizer
from spanwise.utils.logs import logger


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    config: dict[str, Any]
    pooler: Pooler
    shape: ModelShape
    kernels: Kernels[Any]
    tokenizer: Tokenizer | None
    generation: GenerationConfig
    registry: WeightRegistry
    lora: LoRAContext
    adapters: AdapterStore
    gpu_bytes: int
    """The GPU memory that loading took."""
    source: LiveSource


def load_model(args: EngineArgs, shard: Shard | None = None) -> LoadedModel:
    """Loads a model. Everything that can be refused cheaply is checked before the weights are fetched.

    Under tensor parallelism, a rank gives its `shard` and holds only that. The engine's process gives none, and holds
    the matrices that are not split.
    """
    kernels = select_kernels(not args.exact, args.device, prefer_bfloat16=args.dtype == "bfloat16")
    held_before = kernels.gpu_bytes_held()
    files = ModelFiles(args.model, args.revision, args.download_dir, args.hf_token)
    saved = _locate(files, args, args.hf_overrides if shard and isinstance(args.hf_overrides, dict) else None)
    gguf = saved if isinstance(saved, GgufModel) else None
    if isinstance(saved, Path):
        check_not_adapter(files, saved)
    config = read_config(saved, args)
    if gguf:
        gguf.check_options(args, config)
    family = family_of(config, args.model_impl)
    try:
        shape = family.shape(config)
        scheme = scheme_of(config)
    except InvalidInputError as error:
        place = "the config that its metadata gives" if gguf else "its config.json"
        if isinstance(saved, Path) and not (saved / "config.json").exists():
            place = "its YAML config"
        raise CheckpointError(f"{args.model} cannot be run. In {place}, {error}") from error
    if not gguf:
        check_quantization(args, scheme)
    context_length(args, shape)
    check_split(args, shape)
    generation = read_generation_config(saved, config, args)
    modules = saved.modules if isinstance(saved, GgufModel) else SentenceModules().read(files, saved)
    tokenizer = None
    if family.reads_text and not args.skip_tokenizer_init:
        tokenizer = _load_tokenizer(files, gguf, args, config.get("model_type", ""), modules.settings.lower_case)
    if limit := modules.sentence_limit(tokenizer):
        shape = replace(shape, default_positions=min(limit, shape.default_positions or shape.max_positions))

    def weights(subfolder: str = "") -> Weights:
        bits = args.bits or (scheme.bits[0] if scheme and args.load_format == "dummy" else None)
        return Weights(kernels, _open(files, saved, args.load_format, config, subfolder), bits=bits)

    root = weights()
    if args.tensor_parallel_size > 1:  # the engine lists a rank's matrices, to know its adapters' shapes
        root = replace(root, shard=shard or Shard(0, args.tensor_parallel_size, lambda sums: None))
    config = with_lm_head(config, root)
    source = LiveSource(root.source, partial(_reopen, replace(args, model=absolute_name(args.model)), config))
    root = replace(root, source=source)
    root.registry.source = source
    model = family(config, root)
    if gguf and shard is None and args.load_format != "dummy":
        gguf.check_all_read(args)
    if generation.unapplied and model.lm_head is not None and shard is None:
        message = "As in vLLM, these generation settings of %s are not applied: %s."
        logger.warning(message, args.model, ", ".join(generation.unapplied))
    is_quantised = (scheme is not None and scheme.has_integers) or (gguf is not None and gguf.is_quantised)
    _pack(args, root, is_rank=shard is not None, may_quantise=not is_quantised)
    registry = root.registry
    dtype = kernels.attention_dtype(FLOAT_TYPES[shape.kv_dtype], registry.arithmetic)
    shape = replace(model.loaded_shape(shape), kv_dtype=name_of(dtype))
    pooler = build_pooler(model, shape, config, args, modules, weights, tokenizer)
    adapters, taken = AdapterStore(args, shape, registry), max(0, kernels.gpu_bytes_held() - held_before)
    source.close()
    return LoadedModel(
        model, config, pooler, shape, kernels, tokenizer, generation, registry, root.lora, adapters, taken, source
    )


def _reopen(args: EngineArgs, config: dict[str, Any]) -> Source:
    """Opens the checkpoint again, after `load_model` has closed it."""
    files = ModelFiles(args.model, args.revision, args.download_dir, args.hf_token)
    return _open(files, _locate(files, args, config), args.load_format, config)


def _pack(args: EngineArgs, weights: Weights, is_rank: bool, may_quantise: bool) -> None:
    """A rank packs its shards. The engine packs the rest, and counts the shards that will share its memory."""
    kernels, registry = weights.kernels, weights.registry
    own = [matrix for matrix in registry.matrices if matrix.is_shard == is_rank]
    shares_memory = not (is_rank or kernels.on_gpu or args.ranks_are_actors)
    others = [matrix for matrix in registry.matrices if matrix.is_shard and shares_memory] * args.tensor_parallel_size
    pack_all(args.model, own, weights.bits, kernels, others, may_quantise)
    registry.finish_packing()


def _open(
    files: ModelFiles, saved: Path | GgufModel, load_format: str, config: dict[str, Any], subfolder: str = ""
) -> Source:
    if load_format == "dummy":
        return DummyCheckpoint(config)
    if isinstance(saved, GgufModel):
        return saved.checkpoint
    checkpoint = Checkpoint(files, load_format, subfolder, None if subfolder else config.get("transformers_weights"))
    return as_quantised(checkpoint, config)


def _locate(files: ModelFiles, args: EngineArgs, loaded_config: dict[str, Any] | None) -> Path | GgufModel:
    """The folder that holds the config of a checkpoint in Transformers' format, or else a GGUF model.

    `loaded_config` is given if the model was loaded before, so that it gets the same mmproj file.
    """
    load_format = args.load_format
    if load_format != "gguf" and not names_gguf(files.name):
        folder = files.fetch([*CONFIG_FILES, *SentenceModules.FILES])
        if load_format != "auto" or not holds_only_gguf(files):
            if args.mmproj is not None:
                message = f"mmproj is for a GGUF model, and {files.name} is not one: leave it out."
                raise InvalidInputError(message, "mmproj")
            return folder if (folder / "config.json").exists() else files.fetch(list(YAML_FILES))
    if load_format not in ("auto", "gguf", "dummy"):
        message = f"load_format is {load_format!r}, and {files.name} names a GGUF file: leave it out."
        raise InvalidInputError(message, "load_format")
    gguf = GgufModel(find_gguf(files))
    if loaded_config is None:
        gguf.pair(files, args)
    elif MMPROJ_FIELD in loaded_config:
        gguf.add_projector(files, loaded_config[MMPROJ_FIELD])
    return gguf


def _load_tokenizer(
    files: ModelFiles, gguf: GgufModel | None, args: EngineArgs, model_type: str, lower_case: bool
) -> Tokenizer:
    file = gguf.file if gguf else None
    if args.tokenizer not in (None, args.model) or args.tokenizer_revision:
        files = ModelFiles(args.tokenizer or args.model, args.tokenizer_revision, args.download_dir, args.hf_token)
        in_gguf = names_gguf(files.name) or (gguf is not None and files.name == args.model)
        file = open_gguf(find_gguf(files)) if in_gguf else None
    if file:
        return GgufTokenizer(file.path, file.metadata, template_source(args.chat_template))
    kind = GlmTokenizer if model_type == "chatglm" else Tokenizer
    folder = files.fetch(TOKENIZER_FILES)
    if not (folder / "tokenizer.json").exists() or kind is GlmTokenizer:
        files.fetch(VOCABULARY_FILES)
    files.fetch_if_online(SIDE_FILES)
    return kind(folder, template_source(args.chat_template), model_type, lower_case)
