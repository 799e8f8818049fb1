"""What to do in place of the members of vLLM's engines that Spanwise lacks."""

from typing import TYPE_CHECKING, Any

_MISSING = {
    "see load_weights, steering and hidden_layers": "collective_rpc apply_model compute_weight_checksums",
    "profile the process with py-spy or torch.profiler": "start_profile stop_profile",
    "use llm_engine.add_request and step": "enqueue enqueue_chat wait_for_completion",
    "call generate or encode": "add_request",
    "pass a lora_request with each request": "add_lora remove_lora list_loras pin_lora",
    "call sleep, and then wake_up with the tag weights": "release_kv_cache_memory",
    "call get_metrics on an LLM, or get_stats on an AsyncLLM": "do_log_stats do_log_stats_with_interval",
    'call pause_generation with mode="wait"': "wait_for_requests_to_drain",
    "make the engine with from_engine_args, and read its model_config or vllm_config": (
        "create_model_config create_engine_config"
    ),
    "call load_weights": (
        "init_weight_transfer_engine shutdown_weight_transfer_engine start_weight_update start_draft_weight_update "
        "update_weights finish_weight_update update_weight_version set_weight_version get_weight_version"
    ),
}
REMEDIES = {name: remedy for remedy, names in _MISSING.items() for name in names.split()}


def missing_member(name: str) -> AttributeError | None:
    """The error for a member that has a remedy."""
    remedy = REMEDIES.get(name)
    return AttributeError(f"vLLM's {name} has no counterpart in Spanwise: {remedy}.") if remedy else None


class WithRemedies:
    """A base class whose `AttributeError` for one of those members says what to do instead."""

    if not TYPE_CHECKING:  # which would then accept any name

        def __getattr__(self, name: str) -> Any:
            if error := missing_member(name):
                raise error
            return object.__getattribute__(self, name)
