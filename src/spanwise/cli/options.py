"""Turns the fields of a dataclass into flags, so that no option is declared twice."""

import argparse
import dataclasses
import json
import types
import typing
from collections.abc import Callable, Collection
from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.options import EngineArgs
from spanwise.sampling_params import SamplingParams

EXAMPLE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

HELP = {
    "tokenizer": "another Hub name or folder to take the tokenizer from",
    "revision": "a branch, tag or commit on the Hub",
    "download_dir": "where downloads are cached",
    "hf_overrides": "a JSON object of config.json fields to replace",
    "load_format": "auto, safetensors, pt, or dummy for random weights",
    "skip_tokenizer_init": "load no tokenizer, and take token ids and embeddings only",
    "chat_template": "a Jinja template, or a file that holds one",
    "dtype": "auto, or float32 for float32 throughout",
    "quantization": "int8 or int4, to round the weights while they load",
    "device": "auto, cpu or cuda",
    "tensor_parallel_size": "split the layers over this many GPUs, or shares of the cores",
    "distributed_executor_backend": "mp for this machine, or ray for a cluster",
    "gpu_memory_utilization": "the share of a GPU's memory to use",
    "speculative_config": 'as in {"method": "ngram"} or {"model": "a/smaller-one"}',
    "model_impl": "auto, or transformers to force the fallback",
    "kv_cache_dtype": "auto, float16, bfloat16 or float32",
    "seed": "seeds the requests that have no seed",
    "max_model_len": "the longest context, in tokens",
    "max_num_seqs": "sequences served in one step",
    "max_num_batched_tokens": "positions computed in one step",
    "kv_cache_memory_bytes": "the size of the cache",
    "request_memory_bytes": "a server's budget for inputs and replies; one request may take 70%% (default: 1280M)",
    "step_timeout": "seconds after which a step counts as stuck (default: 20, and more for a large step)",
    "enable_prefix_caching": "reuse computed prefixes",
    "enforce_eager": "call kernels one by one, which changes no result",
    "generation_config": "auto, vllm to ignore the checkpoint's sampling defaults, or a folder",
    "max_logprobs": "the most alternatives reported for a position, or -1 for no cap",
    "logprobs_mode": "raw_logprobs, processed_logprobs, raw_logits or processed_logits",
    "limit_mm_per_prompt": 'as in {"image": 4}',
    "mm_processor_kwargs": "a JSON object of the model's image options",
    "pooler_config": "a JSON object with pooling_type, use_activation or task",
    "temperature": "0 for the likeliest token, up to 2",
    "top_p": "keep the likeliest tokens up to this probability",
    "top_k": "keep this many tokens",
    "min_p": "drop tokens less likely than this share of the best",
    "max_tokens": "the most tokens to generate",
    "repetition_penalty": "above 1, discourages tokens already seen",
    "stop": "end at this string; may be repeated",
    "ignore_eos": "go on past the end-of-sequence token",
}
"""Flags without an entry work, and are left out of --help."""

SAMPLING_FLAGS = (
    *("temperature", "top_p", "top_k", "min_p", "max_tokens", "min_tokens", "stop", "ignore_eos"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
SHORT_FLAGS = {"tensor_parallel_size": ["-tp"], "pipeline_parallel_size": ["-pp"], "data_parallel_size": ["-dp"]}
SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def integer(text: str) -> int:
    """Also takes 8k for 8,000 and 8K for 8,192, likewise m and g, and auto for -1."""
    if text == "auto":
        return -1
    return int(float(text[:-1]) * SUFFIXES[text[-1]]) if text[-1:] in SUFFIXES else int(text)


def add_fields(
    parser: argparse.ArgumentParser, title: str, kind: type, names: Collection[str], helps: dict[str, str] = HELP
) -> None:
    """Adds flags that are absent from the parsed options unless they were given."""
    group, hints = parser.add_argument_group(title), typing.get_type_hints(kind)
    for name in names:
        hint = hints[name]
        alternatives = typing.get_args(hint) if typing.get_origin(hint) in (types.UnionType, typing.Union) else [hint]
        kinds = [typing.get_origin(alternative) or alternative for alternative in alternatives]
        settings: dict[str, Any] = {"default": argparse.SUPPRESS, "help": helps.get(name, argparse.SUPPRESS)}
        if kinds[0] is bool:
            settings["action"] = argparse.BooleanOptionalAction
        elif list in kinds:
            settings.update(action="extend", nargs="+" if kinds[0] is list else 1, metavar="TEXT")
        else:
            readers: dict[Any, tuple[Callable[[str], Any], str]] = {
                int: (integer, "N"),
                float: (float, "X"),
                str: (str, "TEXT"),
            }
            settings["type"], settings["metavar"] = readers.get(kinds[0], (json.loads, "JSON"))
        group.add_argument("--" + name.replace("_", "-"), *SHORT_FLAGS.get(name, ()), **settings)


def field_names(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def add_engine_flags(parser: argparse.ArgumentParser, but: Collection[str] = ()) -> None:
    """The model may come first, or as --model."""
    parser.add_argument("named_model", nargs="?", metavar="MODEL", help="a Hub name or a folder")
    parser.add_argument("-m", "--model", help="the same, as a flag")
    names = [name for name in field_names(EngineArgs)[1:] if name not in but]
    add_fields(parser, "engine (every keyword of LLM is a flag)", EngineArgs, names)


def given(options: argparse.Namespace, names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if name in names}


def sampling_options(options: argparse.Namespace, **defaults: Any) -> dict[str, Any]:
    """Keywords of SamplingParams, checked now so that a bad one need not wait for the model to load."""
    keywords = defaults | given(options, SAMPLING_FLAGS)
    SamplingParams(**keywords)
    return keywords


def engine_options(options: argparse.Namespace) -> dict[str, Any]:
    models = {options.named_model, options.model} - {None}
    if len(models) != 1:
        raise InvalidInputError(f"Name one model, such as {EXAMPLE_MODEL}.", "model")
    return given(options, field_names(EngineArgs)) | {"model": models.pop()}


def with_dashes(arguments: list[str]) -> list[str]:
    """Underscores and dashes are interchangeable in a flag's name."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    split = [argument.partition("=") for argument in arguments[:end]]
    flags = [(name.replace("_", "-") if name.startswith("--") else name) + sign + value for name, sign, value in split]
    return flags + arguments[end:]
