"""vLLM's functions that load and inspect a tokenizer apart from an engine."""

import functools
import os
from importlib import import_module
from typing import Any

from spanwise.prompts.chat.template import chosen_source
from spanwise.utils import checks

TokenizerLike = Any


def get_tokenizer(
    tokenizer_name: str | os.PathLike[str],
    *arguments: Any,
    tokenizer_mode: str = "auto",
    download_dir: str | None = None,
    runner_type: str = "generate",
    **options: Any,
) -> TokenizerLike:
    """Loads Transformers' own tokenizer, since callers go on to change it and hand it to Transformers."""
    checks.choice("tokenizer_mode", tokenizer_mode, ("auto", "hf", "slow"))
    try:
        loader = import_module("transformers").AutoTokenizer
    except ModuleNotFoundError as error:
        raise ImportError("get_tokenizer needs Transformers: pip install it, or call llm.get_tokenizer().") from error
    defaults = {"cache_dir": download_dir, "truncation_side": "right" if runner_type == "pooling" else "left"}
    return loader.from_pretrained(tokenizer_name, *arguments, **defaults | options)


cached_get_tokenizer = functools.lru_cache(get_tokenizer)


def resolve_chat_template(
    tokenizer: TokenizerLike, chat_template: str | None, tools: list[Any] | None, *, model_config: Any = None
) -> str | None:
    """The source of the template that a chat would be rendered with."""
    return chosen_source(tokenizer.chat_template, chat_template, bool(tools))
