"""Serve one model or several over OpenAI's and vLLM's HTTP interface."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from spanwise.cli.flags import add_engine_flags, add_flags, add_vllm_engine_flags, engine_options, flag_of, given
from spanwise.compat import server_flags
from spanwise.core.errors import InvalidInputError
from spanwise.options import EngineArgs
from spanwise.server.options import (
    OF_ONE_MODEL,
    SERVER_WIDE,
    ModelOptions,
    ServerArgs,
    keys_in_environment,
    split_options,
)
from spanwise.utils.declarations import options_of

USAGE = "MODEL [MODEL ...] [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", metavar="FILE", help="a YAML file of these options, which may list `models` with options for each"
    )
    add_flags(parser, "server", options_of(ServerArgs).values())
    add_flags(parser, "vLLM's server", server_flags.OPTIONS.values())
    add_engine_flags(parser, exclude=options_of(ServerArgs), several=True)
    add_vllm_engine_flags(parser)


def run(options: argparse.Namespace) -> None:
    first, *others = _read_models(options)

    # Pillow clears a new image with the GIL held, which stalls every stream. Blocks this large are mapped, not cleared.
    os.environ.setdefault("PILLOW_BLOCK_SIZE", "64m")
    from spanwise.server.run import serve

    serve(*first, *others)


def _read_models(options: argparse.Namespace) -> list[ModelOptions]:
    """Each model's options. Those of its own entry win over flags, and flags over the config file's top level."""
    entries = [{"model": name} for name in (options.named_model, *options.more_models)] if options.more_models else []
    if entries and options.model:
        raise InvalidInputError("Models are named both as arguments and with --model: list all as arguments.", "model")
    if options.config:
        saved, listed = _read_config(Path(options.config))
        if listed and (options.model or options.named_model or saved["model"]):
            message = f"A model is named outside the list of models in {options.config}: move it into that list."
            raise InvalidInputError(message, "model")
        if options.model or options.named_model:
            saved.pop("model")
        options = argparse.Namespace(
            **vars(options) | {k: v for k, v in saved.items() if getattr(options, k, None) is None}
        )
        entries = listed or entries
    for name in sorted(OF_ONE_MODEL) if len(entries) > 1 else ():
        if getattr(options, name, None):
            remedy = "set it in that model's entry under `models` in a --config file"
            raise InvalidInputError(f"{flag_of(name)} is for one model, and there are {len(entries)}: {remedy}.", name)
    if not hasattr(options, "api_key"):
        options = argparse.Namespace(**vars(options), api_key=keys_in_environment())
    if not entries:
        return [_model_options(options)]
    models = []
    for entry in entries:
        try:
            models.append(_model_options(argparse.Namespace(**vars(options) | {"named_model": None} | entry)))
        except InvalidInputError as error:
            raise InvalidInputError(f"The model {entry['model']!r} cannot be served. {error}", error.field) from None
    return models


def _model_options(options: argparse.Namespace) -> ModelOptions:
    own = given(options, {*options_of(ServerArgs), *server_flags.OPTIONS})
    engine, server = split_options(engine_options(options) | own)
    if os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true"):
        server.setdefault("allow_runtime_lora_updating", True)
    for name in {"allowed_origins", "allowed_methods", "allowed_headers"} & server.keys():
        server[name] = _unwrapped(name, server[name])
    return EngineArgs(**engine), ServerArgs(**server)


def _unwrapped(name: str, values: list[str]) -> list[str]:
    """Flattens the values of a CORS flag, which vLLM takes as one JSON list."""
    try:
        return [str(item) for value in values for item in (json.loads(value) if value.startswith("[") else [value])]
    except json.JSONDecodeError as error:
        raise InvalidInputError(f"{name} is not a JSON list: {error}.", name) from None


def _read_config(path: Path) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Parses a YAML config file's top level and its `models`. Each key is read as the flag of the same name."""
    from spanwise.cli.config_file import read_flags_and_models

    parser = argparse.ArgumentParser(prog=f"spanwise serve: {path}", usage=argparse.SUPPRESS, allow_abbrev=False)
    add_arguments(parser)
    flags, listed = read_flags_and_models(path, parser)
    saved, entries = vars(parser.parse_args(flags)), []
    for number, own in enumerate(listed, 1):
        parser.prog = f"spanwise serve: {path}: entry {number} of models"
        entry = vars(parser.parse_args(own))
        for name in sorted(SERVER_WIDE & entry.keys()):
            place = f"{flag_of(name)[2:]}, in entry {number} of models in {path}"
            raise InvalidInputError(f"{place}, is for the whole server: move it to the top level.", name)
        entries.append(entry)
    return saved, entries
