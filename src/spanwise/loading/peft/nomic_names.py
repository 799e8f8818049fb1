"""Transformers renames Nomic BERT's modules and splits its `Wqkv` as it loads. An adapter keeps those names."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from spanwise.core.errors import unsupported
from spanwise.kernels.dtypes import Array
from spanwise.loading.peft.base_model import BaseModel
from spanwise.loading.peft.config import MERGE
from spanwise.loading.peft.modules import SavedModule
from spanwise.utils.narrow_floats import to_float32

PUBLISHED = {
    r"(?<!encoder\.)\blayers\.": "encoder.layers.",
    r"embeddings\.LayerNorm": "emb_ln",
    r"self_attn\.o_proj": "attn.out_proj",
    **{"up_proj": "fc11", "gate_proj": "fc12", "down_proj": "fc2"},
    **{"post_attention_layernorm": "norm1", "post_mlp_layernorm": "norm2"},
}
SPLIT = re.compile(r"(.*)\.self_attn\.([qkv])_proj")


def with_nomics_names(base: BaseModel, modules: list[SavedModule]) -> list[SavedModule]:
    """An adapter's modules as a published Nomic BERT has them. For any other model they stay as they are."""
    if base.find("emb_ln") is None:
        return modules
    whole, split = list[SavedModule](), defaultdict[str, dict[int, SavedModule]](dict)
    for module in modules:
        name = module.name
        for pattern, published in PUBLISHED.items():
            name = re.sub(pattern, published, name)
        if match := SPLIT.fullmatch(name):
            split[f"{match[1]}.attn.Wqkv"]["qkv".index(match[2])] = module
        else:
            whole.append(replace(module, name=name))
    return whole + [_joined(base, name, parts) for name, parts in split.items()]


def _joined(base: BaseModel, name: str, parts: dict[int, SavedModule]) -> SavedModule:
    """One LoRA on the fused matrix, whose rank is the sum of those on its thirds."""
    outputs, inputs = base.registry.shapes[stored := base.require(name)]
    downs, ups, magnitudes = list[Array](), list[Array](), dict[int, Array]()
    for third, module in parts.items():
        if module.parameters or not module.has_lora or "lora_bias" in module.peft_tensors:
            raise unsupported(f"A change to {module.name} other than LoRA or DoRA", MERGE)
        down, up, *_ = module.update(outputs // 3, inputs, None)
        downs.append(down)
        ups.append(np.pad(up, ((third * len(up), (2 - third) * len(up)), (0, 0))))
        if "magnitude" in module.peft_tensors:
            magnitudes[third] = module.peft_tensors["magnitude"]
    peft_tensors = {"down": np.concatenate(downs), "up": np.concatenate(ups, 1)}
    if magnitudes:  # a third with no DoRA keeps its rows' lengths
        lengths = np.split(np.linalg.norm(to_float32(base.read(stored)), axis=1), 3)
        peft_tensors["magnitude"] = np.concatenate([magnitudes.get(third, own) for third, own in enumerate(lengths)])
    return SavedModule(name, {}, peft_tensors)
