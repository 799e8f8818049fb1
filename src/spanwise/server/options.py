"""The options of a server, beside its engine's."""

import os
from dataclasses import dataclass, field
from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.utils import checks
from spanwise.utils.logs import logger


@dataclass(frozen=True, kw_only=True)
class ServerArgs:
    """See docs/server.md."""

    host: str = "127.0.0.1"
    port: int = 8000
    root_path: str = ""
    served_model_name: list[str] = field(default_factory=list)
    api_key: list[str] = field(default_factory=list)

    allowed_origins: list[str] = field(default_factory=lambda: ["*"])
    allowed_methods: list[str] = field(default_factory=lambda: ["*"])
    allowed_headers: list[str] = field(default_factory=lambda: ["*"])
    allow_credentials: bool = False
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0

    logits_processors: list[str] = field(default_factory=list)
    allowed_local_media_path: str = ""
    allowed_media_domains: list[str] = field(default_factory=list)
    allowed_output_path: str = ""
    trust_request_chat_template: bool = False
    default_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    tool_call_parser: str | None = None
    enable_auto_tool_choice: bool = True
    reasoning_parser: str | None = None
    lora_modules: list[str] = field(default_factory=list)
    allow_runtime_lora_updating: bool = False
    response_role: str = "assistant"
    return_tokens_as_token_ids: bool = False
    enable_prompt_tokens_details: bool = False
    enable_tokenizer_info_endpoint: bool = False

    max_queued_requests: int = 2048
    max_body_bytes: int = 256 << 20
    max_stop_strings: int = 4
    client_timeout: int = 30
    shutdown_timeout: int = 30

    enable_log_requests: bool = False
    enable_log_outputs: bool = False
    max_log_len: int | None = None
    disable_uvicorn_access_log: bool = False
    uvicorn_log_level: str = "info"

    # Accepted so that vLLM's commands run. None of them can change a result here.
    disable_log_requests: bool = False
    chat_template_content_format: str = "auto"
    disable_frontend_multiprocessing: bool = False

    def __post_init__(self) -> None:
        checks.choice("chat_template_content_format", self.chat_template_content_format, ("auto", "string"))
        if not isinstance(self.default_chat_template_kwargs, dict):
            raise checks.invalid("default_chat_template_kwargs", "a JSON object", self.default_chat_template_kwargs)
        checks.choice("tool_call_parser", self.tool_call_parser, (None, "hermes", "llama3_json", "mistral"))
        checks.choice("reasoning_parser", self.reasoning_parser, (None, "qwen3", "deepseek_r1", "none"))
        checks.integer("port", self.port, 0, 65535)
        checks.integer("max_queued_requests", self.max_queued_requests, 1)
        checks.integer("max_body_bytes", self.max_body_bytes, 1)
        checks.integer("max_stop_strings", self.max_stop_strings, 1)
        checks.integer("client_timeout", self.client_timeout, 1)
        checks.integer("shutdown_timeout", self.shutdown_timeout, 0)
        checks.integer("ssl_cert_reqs", self.ssl_cert_reqs, 0, 2)
        checks.optional_integer("max_log_len", self.max_log_len, 0)
        checks.choice("uvicorn_log_level", self.uvicorn_log_level, ("debug", "info", "warning", "error", "critical"))
        checks.strings("api_key", self.api_key)
        if self.enable_log_outputs and not self.enable_log_requests:
            raise InvalidInputError("--enable-log-outputs needs --enable-log-requests.", "enable_log_outputs")
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs):
            raise InvalidInputError("The TLS flags need --ssl-certfile.", "ssl_certfile")


def keys_in_environment() -> list[str]:
    """For a server that is given no `api_key`. A variable is empty when the secret behind it is missing."""
    found = {name: os.environ[name] for name in ("SPANWISE_API_KEY", "VLLM_API_KEY") if name in os.environ}
    keys = [key for key in found.values() if key.strip()][:1]
    if not keys and "SPANWISE_API_KEY" in found:
        message = "SPANWISE_API_KEY is set but empty, and the server would be open to all: give it a key, or unset it."
        raise InvalidInputError(message, "api_key")
    for name in (name for name, key in found.items() if not key.strip()):
        logger.warning("%s is set but empty, so %s.", name, "it is ignored" if keys else "the server asks for no key")
    return keys
