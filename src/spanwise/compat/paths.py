"""The table of vLLM's import paths. They are served under `spanwise`, and with `spanwise.as_vllm` under `vllm`."""


def _from(module: str, names: str) -> dict[str, str]:
    """The exports of `module` with these space-separated names. `theirs=ours` exports `ours` as `theirs`."""
    pairs = (name.partition("=") for name in names.split())
    return {theirs: f"spanwise.{module}:{ours or theirs}" for theirs, _, ours in pairs}


COMMANDS = {
    "entrypoints.cli.main": [],
    "entrypoints.openai.api_server": ["serve"],
    "entrypoints.launchers.api_server.entry": ["serve"],
    "entrypoints.openai.run_batch": ["run-batch"],
    "entrypoints.launchers.run_batch": ["run-batch"],
}
"""The paths that `python -m` runs, and the arguments of `spanwise` that each stands for. They export its `main`."""

_REQUEST_LOGGER = _from("engine.request_logger", "RequestLogger")
_LLM_ENGINE = _from("compat.llm_engine", "LLMEngine")
_TOKENIZERS = _from("compat.tokenizers", "TokenizerLike cached_get_tokenizer get_tokenizer")
_CHAT_UTILS = _from("prompts.chat.template", "load_chat_template=template_source")
_CLEANUP = "destroy_distributed_environment=release_memory destroy_model_parallel=release_memory"

EXPORTS = {
    "engine.arg_utils": _from("options", "AsyncEngineArgs EngineArgs"),
    "engine.async_llm_engine": _from("async_llm", "AsyncLLM AsyncLLMEngine=AsyncLLM"),
    "engine.llm_engine": _LLM_ENGINE,
    "v1.engine.async_llm": _from("async_llm", "AsyncLLM"),
    "v1.engine.llm_engine": _LLM_ENGINE,
    "v1.engine.exceptions": _from("core.errors", "EngineDeadError=EngineStoppedError"),
    "v1.metrics.reader": _from("compat.metrics", "Counter Gauge Histogram Metric Vector"),
    "v1.sample.logits_processor": _from(
        "compat.logits_processors",
        "AdapterLogitsProcessor BatchUpdate LogitsProcessor MoveDirectionality RequestLogitsProcessor",
    ),
    "v1.sample.logits_processor.builtin": _from("compat.logits_processors", "process_dict_updates"),
    "entrypoints.llm": _from("llm", "LLM"),
    **dict.fromkeys(COMMANDS, _from("cli.main", "main")),
    "entrypoints.logger": _REQUEST_LOGGER,
    "entrypoints.serve.utils.request_logger": _REQUEST_LOGGER,
    "entrypoints.chat_utils": _CHAT_UTILS,
    "entrypoints.pooling.utils": _from("compat.serial", "MetadataItem build_metadata_items decode_pooling_output"),
    "exceptions": _from(
        "core.errors",
        "VLLMError=SpanwiseError VLLMClientError=InvalidInputError VLLMValidationError=InvalidInputError "
        "VLLMServerError=EngineStoppedError",
    ),
    "tokenizers": _TOKENIZERS,
    "transformers_utils.tokenizer": _TOKENIZERS,
    "transformers_utils.repo_utils": {"hf_api": "huggingface_hub:HfApi"},
    "renderers.hf": _from("compat.tokenizers", "resolve_chat_template"),
    "renderers.chat_utils": _CHAT_UTILS,
    "assets.image": _from("compat.images", "ImageAsset"),
    "assets.video": _from("compat.images", "VideoAsset"),
    "multimodal.utils": _from("compat.images", "encode_image_base64 encode_image_url fetch_image"),
    "multimodal.image": _from("compat.images", "convert_image_mode"),
    "utils.argparse_utils": _from("compat.arguments", "FlexibleArgumentParser"),
    "utils.network_utils": _from("compat.helpers", "get_ip get_open_port"),
    "utils.print_utils": _from("compat.helpers", "print_embeddings"),
    "utils.serial_utils": _from("compat.serial", "EMBED_DTYPES ENDIANNESS binary2tensor tensor2base64"),
    "logger": {"init_logger": "logging:getLogger"},
    "platforms": _from("compat.platform", "current_platform"),
    "tasks": _from("compat.helpers", "PoolingTask"),
    "usage.usage_lib": _from("compat.helpers", "UsageContext"),
    "version": _from("compat.version", "__version__=VERSION __version_tuple__=VERSION_TUPLE"),
    "distributed": _from("compat.helpers", f"cleanup_dist_env_and_memory=release_memory {_CLEANUP}"),
    "distributed.parallel_state": _from("compat.helpers", _CLEANUP),
    "distributed.weight_transfer.base": _from("compat.weight_transfer", "ParamMeta=Refused WeightSource=Refused"),
    "distributed.weight_transfer.clients": _from("compat.weight_transfer", "HTTPVLLMWeightSyncClient=Refused"),
    "distributed.weight_transfer.nccl_common": _from("compat.weight_transfer", "trainer_init=Refused"),
    "distributed.weight_transfer.nccl_engine": _from(
        "compat.weight_transfer", "NCCLTrainerInitInfo=Refused NCCLTrainerWeightTransferEngine=Refused"
    ),
    "distributed.weight_transfer.packed_tensor": _from(
        "compat.weight_transfer", "packed_nccl_broadcast_producer=Refused"
    ),
}
"""For each path, the names that it exports and where each is defined, as `module:name`."""

MIRRORED = {
    **{path: {} for path in ("beam_search", "inputs", "logprobs", "lora", "lora.request", "outputs", "engine")},
    **{path: {} for path in ("pooling_params", "sampling_params")},
    "config": _from("compat.configs", "ModelConfig StructuredOutputsConfig VllmConfig"),
    "utils": _from("compat.helpers", "get_ip get_open_port random_uuid")
    | _from("compat.arguments", "FlexibleArgumentParser"),
}
"""Spanwise's own modules that vLLM has too, each with the further names that it has under `vllm`."""

PACKAGES = {path.rsplit(".", depth)[0] for path in EXPORTS | MIRRORED for depth in range(1, path.count(".") + 1)}
"""The paths that have others below them."""

TYPED = [
    *("engine.arg_utils", "engine.async_llm_engine", "v1.engine.async_llm", "entrypoints.openai.api_server"),
    *("entrypoints.logger", "entrypoints.serve.utils.request_logger", "exceptions", "utils.argparse_utils"),
]
"""The paths that have a `.pyi` stub, since type checkers run no importer. It holds exactly `exports_source`."""


def exports_source(exports: dict[str, str]) -> str:
    """The Python source that defines a path's names."""
    targets = {name: target.split(":") for name, target in exports.items()}
    imports = "".join(f"from {module} import {own} as {name}\n" for name, (module, own) in targets.items())
    names = ", ".join(f'"{name}"' for name in targets)
    return f"# An import path of vLLM's, from the table in spanwise/compat/paths.py.\n{imports}\n__all__ = [{names}]\n"
