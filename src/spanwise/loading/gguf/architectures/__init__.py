"""A module for each group of architectures: its readers give the config that Transformers saves, and a `Layout`."""

import importlib
from collections.abc import Callable

from spanwise.loading.gguf.layout import Config, Layout
from spanwise.loading.gguf.settings import Settings

ARCHITECTURES = {
    "llama": "llama.read_llama",
    "qwen2": "qwen.read_qwen2",
    "qwen3": "qwen.read_qwen3",
    "qwen3moe": "qwen.read_qwen3_moe",
    "qwen3vl": "qwen.read_qwen3_vl",
    "qwen3vlmoe": "qwen.read_qwen3_vl_moe",
    "qwen3next": "qwen3_5.read_qwen3_next",
    "qwen35": "qwen3_5.read_qwen3_5",
    "qwen35moe": "qwen3_5.read_qwen3_5_moe",
    "gemma3": "gemma3.read_gemma3",
    "gemma4": "gemma4.read_gemma4",
    "gpt-oss": "gpt_oss.read_gpt_oss",
    "phi3": "llama.read_phi3",
    "lfm2": "lfm2.read_lfm2",
    "internlm2": "llama.read_internlm2",
    "chatglm": "chatglm.read_chatglm",
    "gpt2": "gpt2.read_gpt2",
    "bert": "bert.read_bert",
    "modern-bert": "encoders.read_modern_bert",
    "nomic-bert": "encoders.read_nomic_bert",
    "gemma-embedding": "encoders.read_gemma_embedding",
}
"""Readers, by `general.architecture`."""


def read_architecture(name: str, settings: Settings) -> tuple[Config, Layout]:
    module, _, function = ARCHITECTURES[name].partition(".")
    read: Callable[[Settings], tuple[Config, Layout]] = getattr(
        importlib.import_module(f"{__name__}.{module}"), function
    )
    return read(settings)
