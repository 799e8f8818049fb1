"""EmbeddingGemma: Gemma 3's text model, attending both ways."""

from dataclasses import replace
from typing import Any

from spanwise.config import ModelShape
from spanwise.models.text.gemma3 import Gemma3, GemmaConfig


class EmbeddingGemma(Gemma3):
    @classmethod
    def settings(cls, config: dict[str, Any]) -> GemmaConfig:
        """The config's `sliding_window` is centred on a position, which sees half of that many on each side."""
        llama = super().settings(config | {"use_bidirectional_attention": False, "is_causal": True})
        llama.windows, llama.windows_look_ahead = [window and window // 2 + 1 for window in llama.windows], True
        return llama

    @classmethod
    def shape(cls, config: dict[str, Any]) -> ModelShape:
        return replace(super().shape(config), causal=False, num_heads=0)
