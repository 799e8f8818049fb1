"""EmbeddingGemma: Gemma 3's text model, attending both ways."""

import copy
from dataclasses import replace
from typing import Any

from spanwise.config import ModelShape
from spanwise.layers.weights import Weights
from spanwise.models.text.gemma3 import Gemma3, GemmaConfig
from spanwise.models.text.llama import DecoderLayer


class EmbeddingGemma(Gemma3):
    @classmethod
    def settings(cls, config: dict[str, Any]) -> GemmaConfig:
        """Its `sliding_window` is centred on a position, which sees half of that many on each side."""
        llama = super().settings(config | {"use_bidirectional_attention": False, "is_causal": True})
        llama.windows = [window and window // 2 + 1 for window in llama.windows]
        return llama

    @classmethod
    def shape(cls, config: dict[str, Any]) -> ModelShape:
        return replace(super().shape(config), causal=False, num_heads=0)

    def make_layer(self, weights: Weights, index: int) -> DecoderLayer:
        if window := self.config.windows[index]:
            self.config = copy.copy(self.config)
            self.config.heads = replace(self.config.heads, lookahead=window - 1)
        return super().make_layer(weights, index)
