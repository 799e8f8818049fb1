"""The HTTP server's options. The engine's are in `spanwise.options`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from spanwise.compat import server_flags
from spanwise.core.errors import InvalidInputError, unsupported
from spanwise.options import EngineArgs
from spanwise.utils import checks
from spanwise.utils.declarations import check_options, dictionary, option, options_of
from spanwise.utils.logs import logger

_USE_PROXY = "Ray's proxy takes the connections, so set it in Serve's http_options"
_USE_LOGGING_CONFIG = "set Serve's logging_config"
_HELD_BY_REPLICAS = "a replica holds its model for as long as it runs, so leave it out"
_THINK = {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}


def _check_effort_map(name: str, value: Any) -> None:
    if not isinstance(value, dict) or not all(isinstance(effort, str) for effort in value.values()):
        remedy = 'write a JSON object that maps one effort to another, as in {"medium": "low"}'
        raise checks.refusal(name, f"{name} is {checks.shown(value)}", remedy)


@dataclass(frozen=True, kw_only=True)
class ServerArgs:
    """The flags of `spanwise serve` that are not the engine's. See docs/server.md."""

    # Where it listens, and who may call it.
    host: str = option(
        "127.0.0.1", "the address to listen on; 0.0.0.0 serves other machines", serve_only=True, ray_remedy=_USE_PROXY
    )
    port: int = option(8000, "the port to listen on", low=0, high=65535, serve_only=True, ray_remedy=_USE_PROXY)
    uds: str | None = option(
        None, "listen on this Unix socket, in place of a host and port", serve_only=True, ray_remedy=_USE_PROXY
    )
    root_path: str = option("", "the path prefix that a proxy puts in front", serve_only=True, ray_remedy=_USE_PROXY)
    served_model_name: list[str] = option([], "the names that requests may call the model by")
    api_key: list[str] = option(
        [],
        "keys of which a request must bear one; if unset, $SPANWISE_API_KEY or $VLLM_API_KEY",
        check=checks.strings,
        serve_only=True,
    )

    allowed_origins: list[str] = option(["*"], "the origins that CORS allows", serve_only=True)
    allowed_methods: list[str] = option(["*"], "the methods that CORS allows", serve_only=True)
    allowed_headers: list[str] = option(["*"], "the headers that CORS allows", serve_only=True)
    allow_credentials: bool = option(False, "let CORS requests carry credentials", serve_only=True)
    ssl_certfile: str | None = option(None, "serve HTTPS with this certificate", serve_only=True, ray_remedy=_USE_PROXY)
    ssl_keyfile: str | None = option(None, "the certificate's private key", serve_only=True, ray_remedy=_USE_PROXY)
    ssl_ca_certs: str | None = option(
        None, "the authorities that sign client certificates", serve_only=True, ray_remedy=_USE_PROXY
    )
    ssl_cert_reqs: int = option(
        0, "client certificates: 0 none, 1 optional, 2 required", low=0, high=2, serve_only=True, ray_remedy=_USE_PROXY
    )
    ssl_ciphers: str | None = option(
        None, "OpenSSL's list of ciphers for TLS 1.2", serve_only=True, ray_remedy=_USE_PROXY
    )
    middleware: list[str] = option(
        [], "ASGI middleware as module.name: a class, or an async function of (request, call_next)", serve_only=True
    )
    enable_request_id_headers: bool = option(False, "give each response an X-Request-Id header", serve_only=True)
    disable_fastapi_docs: bool = option(False, "serve no /docs and no /openapi.json", serve_only=True)

    # What requests may do, and how replies are written.
    logits_processors: list[str] = option([], "name=module:factory, for requests to pick by name")
    allowed_local_media_path: str = option("", "a folder that requests may read images and scenes from")
    allowed_media_domains: list[str] = option([], "hosts that images and scenes may be fetched from")
    allowed_output_path: str = option("", "a folder that requests may have masks written to")
    trust_request_chat_template: bool = option(False, "let a request bring its own chat template")
    default_chat_template_kwargs: dict[str, Any] = option(
        {}, "chat template variables, which a request's own override", check=dictionary
    )
    reasoning_effort_map: dict[str, Any] = option(
        {}, "replace a request's reasoning effort with one that the chat template knows", check=_check_effort_map
    )
    tool_call_parser: str | None = option(
        None,
        "the format of the model's tool calls; if unset, it is chosen from the chat template",
        choices=(
            *("hermes", "llama3_json", "mistral", "qwen3_coder", "qwen3_xml", "seed_oss"),
            *("glm45", "glm47", "lfm2", "gemma4", "openai"),
        ),
    )
    enable_auto_tool_choice: bool = option(True, "let the model decide whether to call a tool")
    exclude_tools_when_tool_choice_none: bool = option(False, "leave out of the prompt tools that may not be called")
    reasoning_parser: str | None = option(
        None,
        "name one if the model always thinks, or none to leave the reasoning in the content",
        choices=("qwen3", "deepseek_r1", "glm45", "mistral", "seed_oss", "gemma4", "openai_gptoss", "none"),
    )
    lora_modules: list[str] = option([], "LoRA adapters as name=path, for requests to pick as their model")
    allow_runtime_lora_updating: bool = option(
        False,
        "let requests load and unload adapters, as $VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 does",
        serve_only=True,
        ray_remedy="a request would reach one replica only, so list the adapters in lora_modules",
    )
    enable_control_routes: bool = option(
        False,
        "serve the routes that replace weights, sleep, pause and reset the prefix cache; it needs --api-key",
        serve_only=True,
        ray_remedy="a request would reach one replica only, so deploy the new weights as a checkpoint",
    )
    truncate_pooling_inputs: bool = option(
        False, "truncate a text to embed, classify or score that is too long, unless its request says otherwise"
    )
    max_embed_len: int | None = option(
        None, "embed a text of up to this many tokens, as the mean of chunks that fit the context", low=1
    )
    response_role: str = option("assistant", "the role of a chat's reply")
    return_tokens_as_token_ids: bool = option(False, "name tokens by id in logprobs, unless a request says otherwise")
    enable_prompt_tokens_details: bool = option(False, "report cached tokens in usage")
    enable_force_include_usage: bool = option(False, "report usage in every chunk of every stream")
    enable_per_request_metrics: bool = option(False, "report a completion's timings in its response")
    enable_tokenizer_info_endpoint: bool = option(
        False, "serve /tokenizer_info, so that lm-evaluation-harness needs no tokenizer", serve_only=True
    )

    # When the model is in memory.
    load_on_demand: bool = option(
        False,
        "check the model at start-up, but keep it out of memory until a request needs it",
        serve_only=True,
        ray_remedy=_HELD_BY_REPLICAS,
    )
    unload_after_idle: float | None = option(
        None,
        "seconds with no request after which the model leaves memory, until one needs it",
        above=0,
        serve_only=True,
        ray_remedy=_HELD_BY_REPLICAS,
    )

    # Limits.
    max_queued_requests: int = option(2048, "answer 503 once this many prompts are open", low=1, serve_only=True)
    max_body_bytes: int = option(256 << 20, "the size of the largest request body", low=1)
    max_stop_strings: int = option(4, "the most stop strings in one request", low=1)
    client_timeout: int = option(
        30, "seconds that a client may stall while it sends a request or reads a reply", low=1, serve_only=True
    )
    sse_keep_alive_interval: int = option(
        5, "seconds after which a silent stream gets a keep-alive; 0 for never", low=0
    )
    shutdown_timeout: int = option(30, "seconds that open requests get after SIGTERM", low=0, serve_only=True)

    # Logging.
    enable_log_requests: bool = option(False, "log each request, with its prompt")
    enable_log_outputs: bool = option(False, "log each response too")
    max_log_len: int | None = option(None, "cut logged text and token ids to this length", low=0)
    disable_uvicorn_access_log: bool = option(
        False, "log no line for each HTTP request", serve_only=True, ray_remedy=_USE_LOGGING_CONFIG
    )
    disable_access_log_for_endpoints: str = option(
        "", "log no line for these paths, as in /health,/metrics", serve_only=True, ray_remedy=_USE_LOGGING_CONFIG
    )
    uvicorn_log_level: str = option(
        "info",
        "the level of uvicorn's own log",
        choices=("trace", "debug", "info", "warning", "error", "critical"),
        serve_only=True,
        ray_remedy=_USE_LOGGING_CONFIG,
    )

    # Accepted so that vLLM's commands run. None of them can change a result here.
    disable_log_requests: bool = False
    chat_template_content_format: str = option("auto", choices=("auto", "string", "openai"))
    disable_frontend_multiprocessing: bool = False
    reasoning_config: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        check_options(self, ServerArgs)
        if self.enable_log_outputs and not self.enable_log_requests:
            raise checks.refusal("enable_log_outputs", "--enable-log-outputs needs --enable-log-requests", "pass both")
        if self.enable_control_routes and not self.api_key:
            message = "--enable-control-routes lets a client replace the model, so it needs --api-key."
            raise InvalidInputError(message, "enable_control_routes")
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs or self.ssl_ciphers):
            raise InvalidInputError("The TLS flags need --ssl-certfile.", "ssl_certfile")
        if self.reasoning_config and (
            self.reasoning_config != _THINK or self.reasoning_parser not in ("qwen3", "deepseek_r1", "glm45")
        ):
            raise unsupported("reasoning_config", "the markers are those of --reasoning-parser, so leave it out")


ModelOptions = tuple[EngineArgs, ServerArgs]
"""All the options of one served model."""

SERVER_WIDE = frozenset(
    {name for name, declared in options_of(ServerArgs).items() if declared.serve_only}
    - {"load_on_demand", "unload_after_idle"}
    | {"logits_processors", "max_body_bytes", "request_memory_bytes", *server_flags.OPTIONS}
)
"""The options that a server has once, however many models it serves."""
OF_ONE_MODEL = frozenset({"served_model_name", "lora_modules", "tokenizer", "mmproj", "revision", "tokenizer_revision"})
"""The options that cannot be a default for several models."""


def split_options(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits a server's options into those for its engine (with any unknown names) and those for `ServerArgs`.

    An option that both declare goes to both, except `logits_processors`: the server registers them by name.
    """
    values = server_flags.translated(values)
    server = {name: value for name, value in values.items() if name in options_of(ServerArgs)}
    shared = options_of(EngineArgs).keys() - {"logits_processors"}
    return {name: value for name, value in values.items() if name in shared or name not in server}, server


def keys_in_environment() -> list[str]:
    """The API key in the environment, for a server that is given no `api_key`.

    An empty variable usually means that the secret behind it is missing, so it is reported and never passed over.
    """
    found = {name: os.environ[name] for name in ("SPANWISE_API_KEY", "VLLM_API_KEY") if name in os.environ}
    keys = [key for key in found.values() if key.strip()][:1]
    if not keys and "SPANWISE_API_KEY" in found:
        message = "SPANWISE_API_KEY is set but empty, and the server would be open to all: give it a key, or unset it."
        raise InvalidInputError(message, "api_key")
    for name in (name for name, key in found.items() if not key.strip()):
        logger.warning("%s is set but empty, so %s.", name, "it is ignored" if keys else "the server asks for no key")
    return keys
