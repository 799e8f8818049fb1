"""vLLM's engine options that `EngineArgs` does not declare: each is translated, has no effect, or is refused."""

import difflib
from collections.abc import Collection
from typing import Any

from spanwise.core.errors import InvalidInputError, unsupported
from spanwise.utils.declarations import Option
from spanwise.utils.logs import logger

_SHORT_FLAGS = {
    **{"nnodes": "-n", "node_rank": "-r", "enable_expert_parallel": "-ep", "attention_config": "-ac"},
    **{"decode_context_parallel_size": "-dcp", "prefill_context_parallel_size": "-pcp", "diffusion_config": "-dc"},
    **{"data_parallel_rank": "-dpn", "data_parallel_start_rank": "-dpr", "data_parallel_size_local": "-dpl"},
    **{"data_parallel_address": "-dpa", "data_parallel_rpc_port": "-dpp", "data_parallel_backend": "-dpb"},
    **{"data_parallel_hybrid_lb": "-dph", "data_parallel_external_lb": "-dpe", "optimization_level": "-O"},
    "data_parallel_multi_port_external_lb": "-dpm",
}


def _options(values: str = "", switches: str = "", lists: str = "") -> dict[str, Option]:
    """Builds options from space-separated names, whose flags take one value, none, or several."""
    kinds = {Any: values, bool: switches, list[str]: lists}
    found = ((name, kind) for kind, names in kinds.items() for name in names.split())
    return {name: Option(name, kind, short_flag=_SHORT_FLAGS.get(name)) for name, kind in found}


NO_EFFECT = {
    # How files are loaded. No checkpoint's own code is ever run.
    **_options(
        "safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size code_revision "
        "max_parallel_loading_workers pt_load_map_location model_loader_extra_config tokenizer_pool_size "
        "tokenizer_pool_type tokenizer_pool_extra_config renderer_num_workers",
        "use_tqdm_on_load allow_deprecated_quantization enable_ep_weight_filter fail_on_environ_validation",
        "ignore_patterns",
    ),
    # Which kernels run, and how they are compiled.
    **_options(
        "max_cudagraph_capture_size max_context_len_to_capture ir_op_priority moe_backend linear_backend kernel_config "
        "sparse_indexer_topk_backend attention_backend attention_config mm_encoder_attn_backend gdn_prefill_backend "
        "kda_prefill_backend kda_decode_backend mamba_backend mamba_ssu_algorithm replayssm_buffer_len "
        "performance_mode optimization_level additional_config",
        "enable_flashinfer_autotune monokernel disable_cascade_attn use_replayssm use_fp64_gumbel "
        "specialize_active_lora kv_sharing_fast_prefill swa_bounded_replay guided_decoding_disable_fallback "
        "guided_decoding_disable_additional_properties",
        "cudagraph_capture_sizes cuda_graph_sizes",
    ),
    # Scheduling, which never changes a result here.
    **_options(
        "max_num_scheduled_tokens long_prefill_token_threshold max_num_active_seqs prefill_schedule_interval watermark "
        "max_num_queued_reqs max_num_queued_tokens max_num_partial_prefills max_long_partial_prefills stream_interval "
        "num_scheduler_steps num_lookahead_slots scheduler_delay_factor preemption_mode ubatch_size shutdown_timeout "
        "dbo_decode_token_threshold dbo_prefill_token_threshold",
        "long_prefill_token_threshold_adaptive disable_chunked_mm_input scheduler_reserve_full_isl enable_dbo "
        "multi_step_stream_outputs disable_async_output_proc use_v2_block_manager engine_use_ray",
    ),
    # Caches, and where memory lies. Recurrent states are always float32.
    **_options(
        "prefix_caching_hash_algo prefix_cache_retention_interval prefix_match_unit mamba_block_size mamba_cache_mode "
        "mamba_cache_dtype mamba_ssm_cache_dtype mamba_cache_philox_rounds mamba_config kv_offloading_size "
        "kv_offloading_backend offload_backend offload_group_size offload_num_in_group offload_prefetch_step "
        "sleep_mode_backend mm_processor_cache_gb mm_processor_cache_type mm_hasher_algorithm mm_tensor_ipc "
        "mm_shm_cache_max_object_size_mb mm_processor_device mm_ipc_gpu_memory_gb",
        "disable_hybrid_kv_cache_manager enable_mamba_shared_prefix_checkpoint enable_mamba_cache_stochastic_rounding "
        "enable_extensible_kv_cache enable_cumem_allocator sleep_mode_offload_cudagraph enable_nccl_comm_suspend "
        "enable_shm_tensor_arena skip_mm_profiling mm_device_do_normalize disable_mm_preprocessor_cache numa_bind",
        "cpu_offload_params offload_params numa_bind_nodes numa_bind_cpus",
    ),
    # Details of parallelism, whose sizes are refused below.
    **_options(
        "master_addr master_port distributed_timeout_seconds cpu_distributed_timeout_seconds dcp_comm_backend "
        "dcp_kv_cache_interleave_size cp_kv_cache_interleave_size data_parallel_address data_parallel_rpc_port "
        "data_parallel_backend dp_sync_interval all2all_backend elastic_ep_max_dp_size eplb_config mm_encoder_tp_mode "
        "expert_placement_strategy _api_process_count _api_process_rank fault_tolerance_config watchdog_config "
        "speculative_draft_tensor_parallel_size",
        "dcp_q_replicate enable_hc_sp enable_expert_parallel enable_batch_sharded_sampling enable_eplb "
        "disable_nccl_for_dp_synchronization ray_workers_use_nsight",
    ),
    # Permissions for what is always allowed, and details of what is refused where it is used.
    **_options(
        "max_lora_cls_labels lora_extra_vocab_size max_prompt_adapters max_prompt_adapter_token video_pruning_rate "
        "video_pruning_method mm_encoder_fp8_scale_save_margin",
        "enable_tower_connector_lora enable_mixed_moe_lora_format enable_prompt_adapter interleave_mm_strings",
    ),
    # vLLM's own logs and metrics.
    **_options(
        "show_hidden_metrics_for_version kv_cache_metrics_sample custom_histogram_buckets jit_monitor_mode log_level "
        "logging_config log_config_file",
        "aggregate_engine_logging kv_cache_metrics cudagraph_metrics enable_layerwise_nvtx_tracing enable_mfu_metrics "
        "enable_logging_iteration_details jit_monitor_verbose enable_mm_processor_stats disable_log_requests "
        "enable_log_requests",
    ),
}

_REFUSALS = {
    "use tensor_parallel_size, with Ray across machines, or replicas": _options(
        "nnodes node_rank prefill_context_parallel_size decode_context_parallel_size data_parallel_rank "
        "data_parallel_start_rank data_parallel_size_local",
        "data_parallel_hybrid_lb data_parallel_external_lb data_parallel_multi_port_external_lb enable_elastic_ep",
    ),
    "choose GPUs with CUDA_VISIBLE_DEVICES": _options(lists="device_ids"),
    "name a checkpoint in Transformers' format or a GGUF file, and change its config with hf_overrides": _options(
        "model_weights hf_config_path config_format model_class_overrides", "disable_sliding_window"
    ),
    "see quantization and kv_cache_dtype, which apply to every layer": _options(
        "quantization_config quantization_param_path mm_encoder_attn_dtype mm_encoder_fp8_scale_path "
        "mm_encoder_fp8_scale_save_path",
        "calculate_kv_scales",
        "kv_cache_dtype_skip_layers",
    ),
    "pass a lora_request with each request, and all of its modules apply": _options(
        "default_mm_loras long_lora_scaling_factors", "enable_moe_shared_loras", "lora_target_modules"
    ),
    "call chat with parse=True, which takes the format from the checkpoint": _options(
        "reasoning_parser reasoning_parser_plugin reasoning_config", "enable_reasoning"
    ),
    "call load_weights, and send the tensors again after sleep(level=2)": _options(
        "weight_transfer_config", lists="sleep_preserve_parameter_names"
    ),
    "ask for hidden_states or attention_layers in SamplingParams": _options(
        "aux_output_config", "enable_return_routed_experts"
    ),
    "each engine keeps its caches to itself, and computes whole requests": _options(
        "kv_transfer_config kv_events_config ec_transfer_config ec_manager_config", "mm_encoder_only"
    ),
    "the scheduler and the workers cannot be replaced or extended": _options(
        "scheduler_cls worker_cls worker_extension_cls"
    ),
    "read the metrics, or profile the process with py-spy or torch.profiler": _options(
        "profiler_config otlp_traces_endpoint per_request_spec_decode_metrics", lists="collect_detailed_traces"
    ),
    "use a logits processor": _options("watermark_config logits_processor_pattern", "enable_trace_replay"),
    "use skip_tokenizer_init": _options(switches="tokens_only"),
    "prepare the images as you want them, and pass those": _options("media_io_kwargs"),
    "no model that needs it runs here": _options("diffusion_config engram_config"),
    "a failed engine stops, so have its supervisor restart it": _options(switches="enable_fault_tolerance"),
}
REMEDIES = {name: remedy for remedy, options in _REFUSALS.items() for name in options}

_HARMLESS: dict[str, list[Any]] = {
    **{name: [1] for name in ("nnodes", "prefill_context_parallel_size", "decode_context_parallel_size")},
    **{"data_parallel_size_local": [1], "config_format": ["auto", "hf"], "worker_cls": ["auto"]},
    "per_request_spec_decode_metrics": ["none"],
}
"""The values, beside empty ones, at which a refused option asks for nothing."""

_FIELDS = {
    "spec_method": ("speculative_config", "method"),
    "spec_model": ("speculative_config", "model"),
    "spec_tokens": ("speculative_config", "num_speculative_tokens"),
    "speculative_model": ("speculative_config", "model"),
    "num_speculative_tokens": ("speculative_config", "num_speculative_tokens"),
    "ngram_prompt_lookup_max": ("speculative_config", "prompt_lookup_max"),
    "ngram_prompt_lookup_min": ("speculative_config", "prompt_lookup_min"),
    "rope_scaling": ("hf_overrides", "rope_scaling"),
    "rope_theta": ("hf_overrides", "rope_theta"),
    "guided_decoding_disable_any_whitespace": ("structured_outputs_config", "disable_any_whitespace"),
}
"""The options that set one field of another: that option, and the field."""

OPTIONS = {
    **NO_EFFECT,
    **{name: option for options in _REFUSALS.values() for name, option in options.items()},
    **_options(" ".join(_FIELDS) + " device_memory_utilization guided_decoding_backend"),
    **_options(switches="worker_use_ray guided_decoding_disable_any_whitespace"),
}


def translated(given: dict[str, Any], declared: Collection[str]) -> dict[str, Any]:
    """Turns keywords that may be any of vLLM's options into the `declared` ones, or refuses them."""
    own = {name: value for name, value in given.items() if name in declared}
    others = {name: value for name, value in given.items() if name not in declared}
    if _is_compact(others.get("guided_decoding_backend")):
        others["guided_decoding_disable_any_whitespace"] = True
    if "speculative_model" in others and others["speculative_model"] is None:  # scripts switch speculation off so
        others = {name: value for name, value in others.items() if not name.startswith(("num_spec", "ngram_prompt"))}
    for name, value in others.items():
        if name not in OPTIONS:
            likely = "".join(f" Did you mean {own}?" for own in difflib.get_close_matches(name, declared, 1))
            raise TypeError(f"{name!r} is not an option of Spanwise's or of vLLM's.{likely}")
        if name in REMEDIES and value and value not in _HARMLESS.get(name, ()):
            raise unsupported(name, REMEDIES[name])
        if name in _FIELDS and value is not None:
            option, field = _FIELDS[name]
            if not isinstance(fields := own.get(option) or {}, dict) or fields.get(field, value) != value:
                raise InvalidInputError(f"{name} is short for {field} in {option}: set it there.", name)
            own[option] = fields | {field: value}
    if others.get("device_memory_utilization") is not None:
        own["gpu_memory_utilization"] = others["device_memory_utilization"]
    if others.get("worker_use_ray") and own.get("tensor_parallel_size", 1) != 1:
        own["distributed_executor_backend"] = own.get("distributed_executor_backend") or "ray"
    if idle := [name for name, value in others.items() if name in NO_EFFECT and value]:
        logger.info("These options of vLLM's have no effect here: %s.", ", ".join(idle))
    return own


def _is_compact(backend: Any) -> bool:
    """Whether a grammar engine, named as in "xgrammar:disable-any-whitespace", writes JSON with no whitespace."""
    name, _, settings = str(backend).partition(":")
    return name == "outlines" or "disable-any-whitespace" in settings
