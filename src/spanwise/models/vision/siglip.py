"""SigLIP's vision encoder, on which SmolVLM's and Gemma 3's towers are built."""

import functools
from typing import Any

from spanwise.kernels.dtypes import FLOAT32, Array
from spanwise.kernels.interface import AttentionSpec
from spanwise.layers.convolution import PatchConv
from spanwise.layers.linear import activation_of
from spanwise.layers.mlp import Mlp
from spanwise.layers.norm import LayerNorm
from spanwise.layers.weights import Weights
from spanwise.models.vision.strips import StripAttention, VitLayer
from spanwise.models.vision.tower import Stages, patches_of, scratch_kv
from spanwise.utils import checks


class SiglipConfig:
    def __init__(self, vision: dict[str, Any]) -> None:
        size = functools.partial(checks.size, vision)
        self.width, self.inner = size("hidden_size", 768), size("intermediate_size", 3072)
        self.layers, heads = size("num_hidden_layers", 12), size("num_attention_heads", 12)
        self.side, self.patch = size("image_size", 224), size("patch_size", 16)
        self.grid = self.side // self.patch
        self.heads = AttentionSpec(heads, heads, self.width // heads, (self.width // heads) ** -0.5)
        self.epsilon = checks.number("layer_norm_eps", vision.get("layer_norm_eps", 1e-6), 0, 1)
        self.activation = activation_of(vision, "hidden_act", "gelu_pytorch_tanh")


class SiglipLayer(VitLayer):
    def __init__(self, config: SiglipConfig, weights: Weights) -> None:
        width, names = config.width, ("q_proj", "k_proj", "v_proj", "out_proj")
        super().__init__(weights.kernels, width, 2 * width * config.inner)
        self.attention_norm = LayerNorm(weights.under("layer_norm1"), width, config.epsilon)
        self.attention = StripAttention(weights.under("self_attn"), names, width, config.heads, bias=True)
        self.mlp_norm = LayerNorm(weights.under("layer_norm2"), width, config.epsilon)
        self.mlp = Mlp(weights.under("mlp"), ("fc1", "fc2"), width, config.inner, config.activation, bias=True)


class Siglip:
    def __init__(self, config: SiglipConfig, weights: Weights, preprocessor: dict[str, Any]) -> None:
        self._config, self._kernels, self._registry = config, weights.kernels, weights.registry
        self._statistics = preprocessor.get("image_mean", 0.5), preprocessor.get("image_std", 0.5)
        width, patch = config.width, config.patch
        self.patches = PatchConv(weights.under("embeddings.patch_embedding"), width, 3, patch, patch)
        self.positions = weights.buffer("embeddings.position_embedding.weight", config.grid**2, width)
        self.layers = [SiglipLayer(config, weights.under(f"encoder.layers.{at}")) for at in range(config.layers)]
        self.norm = LayerNorm(weights.under("post_layernorm"), width, config.epsilon)

    def encode(self, pixels: Array) -> Stages:
        """From uint8 `[side, side, 3]` to `[patches, width]`."""
        config, kernels = self._config, self._kernels
        x = self.patches(kernels.upload(patches_of(pixels, config.patch, *self._statistics)), residual=self.positions)
        kv = scratch_kv(len(x), config.heads, kernels, self._registry)
        queries = kernels.zeros((len(x), config.heads.num_heads * config.heads.head_dim), FLOAT32)
        for layer in self.layers:
            yield from layer(x, None, kv, queries)
        return self.norm(x)
