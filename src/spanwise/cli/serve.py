"""Serve a model over OpenAI's and vLLM's HTTP interface."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from spanwise.cli.options import add_engine_flags, add_fields, engine_options, field_names, given
from spanwise.core.errors import InvalidInputError
from spanwise.options import EngineArgs
from spanwise.server.options import ServerArgs, keys_in_environment

USAGE = "MODEL [options]"
HELP = {
    "host": "the address to listen on (default: 127.0.0.1, this machine only)",
    "port": "default: 8000",
    "root_path": "the path prefix that a proxy puts in front",
    "served_model_name": "the names that requests call the model by",
    "api_key": "keys that requests must bear (default: $SPANWISE_API_KEY or $VLLM_API_KEY)",
    "allowed_origins": "for CORS (default: *)",
    "allowed_methods": "for CORS (default: *)",
    "allowed_headers": "for CORS (default: *)",
    "allow_credentials": "for CORS",
    "ssl_certfile": "serve HTTPS with this certificate",
    "ssl_keyfile": "its private key",
    "ssl_ca_certs": "the authorities of client certificates",
    "ssl_cert_reqs": "client certificates: 0 none, 1 optional, 2 required",
    "logits_processors": "name=module:factory, for requests to pick by name",
    "allowed_local_media_path": "a folder that requests may read images and scenes from",
    "allowed_media_domains": "hosts that requests may have images and scenes fetched from",
    "allowed_output_path": "a folder that requests may have masks written to",
    "trust_request_chat_template": "let requests bring a chat template",
    "tool_call_parser": "hermes, llama3_json or mistral (default: chosen from the chat template)",
    "enable_auto_tool_choice": "let the model decide whether to call a tool (default: on)",
    "reasoning_parser": "qwen3 or deepseek_r1 if the model always thinks, or none to leave <think> in the content",
    "lora_modules": "name=path, for requests to pick as their model",
    "allow_runtime_lora_updating": "let requests load and unload adapters (or $VLLM_ALLOW_RUNTIME_LORA_UPDATING=1)",
    "enable_prompt_tokens_details": "report cached tokens in usage",
    "enable_tokenizer_info_endpoint": "serve /tokenizer_info, so that lm-evaluation-harness needs no tokenizer",
    "max_queued_requests": "answer 503 once this many prompts are open (default: 2048)",
    "max_body_bytes": "default: 256M",
    "max_stop_strings": "in one request (default: 4)",
    "client_timeout": "seconds that a client may stall while it sends a request or reads a reply (default: 30)",
    "shutdown_timeout": "seconds that open requests get after SIGTERM (default: 30)",
    "enable_log_requests": "log each request, with its prompt",
    "enable_log_outputs": "log each response too",
    "max_log_len": "cut logged text and token ids to this length",
    "disable_uvicorn_access_log": "log no line for each HTTP request",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a YAML file of these options; flags win over it")
    add_fields(parser, "server", ServerArgs, field_names(ServerArgs), HELP)
    add_engine_flags(parser, but=field_names(ServerArgs))


def run(options: argparse.Namespace) -> None:
    if options.config:
        saved = _read_config(Path(options.config))
        if options.model or options.named_model:
            saved.pop("model")
        options = argparse.Namespace(
            **vars(options) | {k: v for k, v in saved.items() if getattr(options, k, None) is None}
        )
    server = given(options, field_names(ServerArgs))
    if "api_key" not in server:
        server["api_key"] = keys_in_environment()
    if os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true"):
        server.setdefault("allow_runtime_lora_updating", True)
    for name in {"allowed_origins", "allowed_methods", "allowed_headers"} & server.keys():
        server[name] = _unwrapped(name, server[name])
    engine = {name: value for name, value in engine_options(options).items() if name != "logits_processors"}
    engine_args, server_args = EngineArgs(**engine), ServerArgs(**server)

    # Pillow clears a new image with the GIL held, which stalls every stream. Blocks this large are mapped, not cleared.
    os.environ.setdefault("PILLOW_BLOCK_SIZE", "64m")
    from spanwise.server.run import serve

    serve(engine_args, server_args)


def _unwrapped(name: str, values: list[str]) -> list[str]:
    """vLLM takes these as one JSON list."""
    try:
        return [str(item) for value in values for item in (json.loads(value) if value.startswith("[") else [value])]
    except json.JSONDecodeError as error:
        raise InvalidInputError(f"{name} is not a JSON list: {error}.", name) from None


def _read_config(path: Path) -> dict[str, Any]:
    """Each entry is read as the flag of its name."""
    from spanwise.cli.config_file import read_flags

    parser = argparse.ArgumentParser(prog=f"spanwise serve: {path}", usage=argparse.SUPPRESS, allow_abbrev=False)
    add_arguments(parser)
    return vars(parser.parse_args(read_flags(path, parser)))
