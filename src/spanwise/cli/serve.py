"""Serve a model over OpenAI's and vLLM's HTTP interface."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from spanwise.cli.flags import add_engine_flags, add_flags, add_vllm_engine_flags, engine_options, given
from spanwise.compat import server_flags
from spanwise.core.errors import InvalidInputError
from spanwise.options import EngineArgs
from spanwise.server.options import ServerArgs, keys_in_environment, split_options
from spanwise.utils.declarations import options_of

USAGE = "MODEL [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a YAML file of these options; flags win over it")
    add_flags(parser, "server", options_of(ServerArgs).values())
    add_flags(parser, "vLLM's server", server_flags.OPTIONS.values())
    add_engine_flags(parser, exclude=options_of(ServerArgs))
    add_vllm_engine_flags(parser)


def run(options: argparse.Namespace) -> None:
    if options.config:
        saved = _read_config(Path(options.config))
        if options.model or options.named_model:
            saved.pop("model")
        options = argparse.Namespace(
            **vars(options) | {k: v for k, v in saved.items() if getattr(options, k, None) is None}
        )
    own = given(options, {*options_of(ServerArgs), *server_flags.OPTIONS})
    engine, server = split_options(engine_options(options) | own)
    if "api_key" not in server:
        server["api_key"] = keys_in_environment()
    if os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true"):
        server.setdefault("allow_runtime_lora_updating", True)
    for name in {"allowed_origins", "allowed_methods", "allowed_headers"} & server.keys():
        server[name] = _unwrapped(name, server[name])
    engine_args, server_args = EngineArgs(**engine), ServerArgs(**server)

    # Pillow clears a new image with the GIL held, which stalls every stream. Blocks this large are mapped, not cleared.
    os.environ.setdefault("PILLOW_BLOCK_SIZE", "64m")
    from spanwise.server.run import serve

    serve(engine_args, server_args)


def _unwrapped(name: str, values: list[str]) -> list[str]:
    """Flattens the values of a CORS flag, which vLLM takes as one JSON list."""
    try:
        return [str(item) for value in values for item in (json.loads(value) if value.startswith("[") else [value])]
    except json.JSONDecodeError as error:
        raise InvalidInputError(f"{name} is not a JSON list: {error}.", name) from None


def _read_config(path: Path) -> dict[str, Any]:
    """Parses a YAML config file, in which each entry is read as the flag of the same name."""
    from spanwise.cli.config_file import read_flags

    parser = argparse.ArgumentParser(prog=f"spanwise serve: {path}", usage=argparse.SUPPRESS, allow_abbrev=False)
    add_arguments(parser)
    return vars(parser.parse_args(read_flags(path, parser)))
