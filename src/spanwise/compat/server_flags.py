"""vLLM's server flags that `ServerArgs` does not declare: each is translated, has no effect, or is refused."""

from collections.abc import Mapping
from typing import Any

from spanwise.core.errors import InvalidInputError, unsupported
from spanwise.utils import checks
from spanwise.utils.declarations import Option

DEFAULT_EMBED_LENGTH = 1 << 20

NO_EFFECT = {
    # Always on.
    **dict.fromkeys(("enable_server_load_tracking", "enable_offline_docs", "enable_reasoning"), bool),
    # How the work is divided and logged.
    **{"api_server_count": int, "max_inflight": int, "output_tmp_dir": str, "enable_flash_late_interaction": bool},
    **dict.fromkeys(("enable_log_deltas", "log_error_stack"), bool),
    # Details of what is refused, below or in a request, or of what does not exist here.
    **{"trust_request_mm_kwargs": bool, "cohere_is_reasoning_model": bool, "cohere_format": str},
    **{"data_parallel_supervisor_port": int, "dp_supervisor_probe_failure_threshold": int},
    **dict.fromkeys(("dp_supervisor_probe_interval_s", "dp_supervisor_probe_timeout_s"), float),
}

_HTTP_ONLY, _FIXED_HEADERS = "use the HTTP routes", "a request's URL and headers may always take 64 KiB"
_BUILT_IN = "choose one of the built-in parsers, or parse the reply in the client"
REFUSED: dict[str, tuple[Any, tuple[Any, ...], str]] = {
    "headless": (bool, (), "use tensor_parallel_size, with Ray across machines, or replicas"),
    "grpc": (bool, (), _HTTP_ONLY),
    "grpc_port": (int, (), _HTTP_ONLY),
    "enable_scale_out": (bool, (), "call /tokenize, then /v1/completions with the ids and return_token_ids"),
    "return_sampling_mask": (bool, (), "only LLM and AsyncLLM give the masks, so use those"),
    "enable_ssl_refresh": (bool, (), "restart the server when its certificate changes, or end TLS at a proxy"),
    "h11_max_incomplete_event_size": (int, (4 << 20,), _FIXED_HEADERS),
    "h11_max_header_count": (int, (256,), _FIXED_HEADERS),
    "tool_parser_plugin": (str, (), _BUILT_IN),
    "reasoning_parser_plugin": (str, (), _BUILT_IN),
    "tool_server": (str, (), "the server runs no tools, so run them in the client"),
    "tool_strict_level": (str, ("auto",), 'send "strict": true with each tool whose schema must hold'),
    "anthropic_disabled_thinking_effort": (str, ("auto",), "disabled thinking always sets enable_thinking to false"),
    "fingerprint_mode": (str, ("none",), "responses have no system_fingerprint, so ask /version"),
    "fingerprint_value": (str, (), "responses have no system_fingerprint, so ask /version"),
    "max_num_queued_tokens": (int, (), "bound the queue with --max-queued-requests and --request-memory-bytes"),
    "enable_metrics": (bool, (), "a batch shows its progress on standard error, and only a server has /metrics"),
}
"""Each flag's type, the values beside empty ones at which it asks for nothing, and what to do instead."""

_ALIASES = {"max_num_queued_reqs": "max_queued_requests"}
_TYPES = NO_EFFECT | {name: kind for name, (kind, _, _) in REFUSED.items()} | dict.fromkeys(_ALIASES, int)
OPTIONS = {
    name: Option(name, kind, short_flag="-asc" if name == "api_server_count" else None) for name, kind in _TYPES.items()
}

UNUSED_BY_A_BATCH = {
    **{"host": str, "port": int, "url": str, "enable_tokenizer_info_endpoint": bool, "shutdown_timeout": int},
    **dict.fromkeys(("max_num_queued_reqs", "max_num_queued_tokens"), int),
}
"""What `vllm run-batch` takes for its metrics' port, or shares with a server and ignores."""


def translated(given: Mapping[str, Any]) -> dict[str, Any]:
    """Turns a server's options into those that `ServerArgs` declares, or refuses them."""
    own = {name: value for name, value in given.items() if name not in OPTIONS}
    for name, (_, harmless, remedy) in REFUSED.items():
        if given.get(name) and given[name] not in harmless:
            raise unsupported(name, remedy)
    if given.get("api_server_count") == 0:  # which is --headless
        raise unsupported("api_server_count of 0", REFUSED["headless"][2])
    for alias, name in _ALIASES.items():
        if given.get(alias) is not None and own.setdefault(name, given[alias]) != given[alias]:
            raise InvalidInputError(f"{alias} is another name for {name}: set one of them.", alias)
    for name in ("pooler_config", "override_pooler_config"):
        if isinstance(own.get(name), dict):
            _move_chunking(own, name)
    if isinstance(structure := own.get("structured_outputs_config"), dict) and structure.get("reasoning_parser"):
        own["structured_outputs_config"] = structure = dict(structure)
        if own.setdefault("reasoning_parser", parser := structure.pop("reasoning_parser")) != parser:
            raise checks.refusal(
                "reasoning_parser", "reasoning_parser differs from the one in structured_outputs_config", "set only one"
            )
    return own


def _move_chunking(options: dict[str, Any], name: str) -> None:
    """vLLM keeps the server's chunking of long texts in the pooler's config."""
    options[name] = pooler = dict(options[name])
    is_chunked, length = pooler.pop("enable_chunked_processing", False), pooler.pop("max_embed_len", None)
    if length is not None and not is_chunked:
        raise checks.refusal(name, f"max_embed_len in {name} needs enable_chunked_processing", "set both, or neither")
    if is_chunked:
        options.setdefault("max_embed_len", DEFAULT_EMBED_LENGTH if length is None else length)
