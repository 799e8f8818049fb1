"""GLM-4, GLM-4V and CogAgent. The decoder is a Llama once its tensors are renamed, split and reordered."""

import functools
import re
from typing import Any

import torch

from spanwise.core import checks
from spanwise.core.errors import unsupported
from spanwise.kernels.stored import Stored
from spanwise.layers.rotary import RotaryConfig
from spanwise.layers.weights import Weights
from spanwise.models.eva import Eva, EvaConfig, StretchedImage
from spanwise.models.llama import Llama, LlamaConfig

SETTLED = {
    "rmsnorm": True,
    "post_layer_norm": True,
    "add_bias_linear": False,
    "apply_residual_connection_post_layernorm": False,
}
RENAMED = {
    "model.embed_tokens": "embedding.word_embeddings",
    "lm_head": "output_layer",
    "model.norm": "encoder.final_layernorm",
    "model.layers": "encoder.layers",
    "self_attn.o_proj": "self_attention.dense",
    "mlp.down_proj": "mlp.dense_4h_to_h",
}


class AsLlama:
    """A ChatGLM checkpoint, seen under Llama's names.

    The kernels turn dimension d of a head against d + dim / 2. GLM turns only the first half of
    a head, so queries and keys are reordered alike, which changes no score, to put its pairs
    there. The dimensions that it leaves alone get a frequency of 0.
    """

    def __init__(self, config: dict[str, Any], llama: LlamaConfig, weights: Weights) -> None:
        self._weights, self._heads, self._inner = weights.under("transformer"), llama.heads, llama.inner_width
        self._has_bias = config.get("add_qkv_bias", False)
        turned, still = torch.arange(llama.heads.dim).chunk(2)
        firsts, seconds = (turned[::2], turned[1::2]) if config.get("original_rope", True) else turned.chunk(2)
        self._order = torch.cat([firsts, still.chunk(2)[0], seconds, still.chunk(2)[1]])

    def __contains__(self, name: str) -> bool:
        return False

    def find(self, name: str, shape: tuple[int, ...]) -> Stored:
        if name.endswith("o_proj.bias") or (name.endswith("bias") and not self._has_bias):
            return Stored(shape, torch.float32, lambda: torch.zeros(shape, dtype=torch.float32))
        for old, new in RENAMED.items():
            name = name.replace(old, new)
        heads = self._heads
        if match := re.search(r"self_attn\.([qkv])_proj", name):
            sizes = [heads.queries * heads.dim, heads.keys * heads.dim, heads.keys * heads.dim]
            part = self._part(
                name.replace(match[0], "self_attention.query_key_value"), shape, sizes, "qkv".index(match[1])
            )
            if match[1] == "v":
                return part
            return part.rows(torch.arange(shape[0]).view(-1, heads.dim)[:, self._order].flatten())
        if match := re.search(r"(gate|up)_proj", name):
            return self._part(name.replace(match[0], "dense_h_to_4h"), shape, [self._inner] * 2, match[1] == "up")
        return self._weights.get(name, *shape)

    def _part(self, name: str, shape: tuple[int, ...], sizes: list[int], index: int) -> Stored:
        return self._weights.get(name, sum(sizes), *shape[1:]).rows(slice(sum(sizes[:index]), sum(sizes[: index + 1])))


class ChatGlm(Llama):
    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        llama = self.settings(config)
        super().__init__(config, weights.seen_through(AsLlama(config, llama, weights)))
        if config.get("vision_config"):
            self.images, self.tower = StretchedImage(config), Eva(config, weights.unsplit().under("transformer.vision"))

    @classmethod
    def settings(cls, config: dict[str, Any]) -> LlamaConfig:
        for name, value in SETTLED.items():
            if config.get(name, value) != value:
                raise unsupported(f"{name}={config[name]}", "use a GLM-4 checkpoint")
        if config.get("vision_config"):
            EvaConfig(config)
        size = functools.partial(checks.size, config)
        heads, dim = size("num_attention_heads"), size("kv_channels")
        if dim % 4:
            raise checks.invalid("kv_channels", "a multiple of 4", dim)
        llama = LlamaConfig(
            {
                "vocab_size": size("padded_vocab_size"),
                "hidden_size": size("hidden_size"),
                "intermediate_size": size("ffn_hidden_size"),
                "num_hidden_layers": size("num_layers"),
                "num_attention_heads": heads,
                "num_key_value_heads": size("multi_query_group_num") if config.get("multi_query_attention") else heads,
                "head_dim": dim,
                "max_position_embeddings": size("seq_length"),
                "rms_norm_eps": config.get("layernorm_epsilon", 1e-5),
                "attention_bias": True,
            }
        )
        turning = RotaryConfig.read({"rope_theta": 10000 * config.get("rope_ratio", 1)}, dim // 2).frequencies
        llama.rotary = RotaryConfig(torch.cat([turning, torch.zeros_like(turning)]))
        return llama
