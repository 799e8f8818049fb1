"""Writes Transformers' models and tokenizers as GGUF files, with the `gguf` package's writer and names."""

import json
import re

import gguf
import numpy as np
import torch

from spanwise.layers.linear import Linear
from tests.support import tiny

TYPE = gguf.GGMLQuantizationType
ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
ADJACENT_PAIRS = ("llama", "internlm2")
OFFSET_NORMS = ("gemma3", "qwen35", "qwen35moe", "qwen3next")
FUSIONS = {
    "attn_qkv": (("attn_q", "attn_k", "attn_v"), 0),
    "ffn_gate_up_exps": (("ffn_gate_exps", "ffn_up_exps"), 1),
    "attn_qkv_gate": (("attn_qkv", "attn_gate"), 0),
    "ssm_beta_alpha": (("ssm_beta", "ssm_alpha"), 0),
}


def write(path, metadata, tensors=None, **options):
    """A tensor is an array, or its bytes and their type. A key whose value is None is left out."""
    metadata = dict(metadata)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", "llama"), **options)
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def settings_of(model, architecture, own=None):
    """The keys that the converter writes for every architecture, and `own`."""
    config = model.config
    rotary = getattr(config, "rope_parameters", None) or {}
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", None),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": getattr(config, "num_key_value_heads", None),
        "attention.key_length": getattr(config, "head_dim", None),
        "attention.layer_norm_rms_epsilon": getattr(config, "rms_norm_eps", None),
        "rope.freq_base": rotary.get("full_attention", rotary).get("rope_theta"),
    }
    return {"general.architecture": architecture} | {
        f"{architecture}.{key}": value for key, value in (settings | (own or {})).items()
    }


def tensors_of(model, architecture, kind_of=lambda name: TYPE.F32, fuse=()):
    """`kind_of` gives a matrix's type by its name in the file. The model is left with the rounded values."""
    names, config = gguf.get_tensor_name_map(ARCHITECTURES[architecture], 100), model.config
    tensors = {}
    for name, values in _parts(model):
        own = names.get_name(name, try_suffixes=(".weight", ".bias")) or names.get_name(
            name.partition(".")[2], try_suffixes=(".weight", ".bias")
        )
        if architecture == "gpt2" and re.search(r"\.c_\w+\.weight", name):
            values = values.T
        is_matrix = values.ndim > 1 and not re.search("gate_inp|position|types|conv.conv|conv1d", own)
        data = gguf.quantize(values.contiguous().numpy(), kind := kind_of(own) if is_matrix else TYPE.F32)
        values.copy_(torch.from_numpy(gguf.dequantize(data, kind).astype(np.float32)))
        if architecture in ADJACENT_PAIRS and (match := re.search(r"attn_([qk])\.", own)):
            heads = config.num_attention_heads if match[1] == "q" else config.num_key_value_heads
            data = data.reshape(heads, 2, -1, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        if architecture in OFFSET_NORMS and own.endswith("norm.weight") and "ssm" not in own:
            data = data + 1
        if own.endswith("ssm_a"):
            data = -np.exp(data)
        tensors[own] = data.squeeze().copy() if data.size > 1 else data.copy(), kind
    for fused in fuse:
        parts, axis = FUSIONS[fused]
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            arrays, kinds = zip(*(tensors.pop(name.replace(parts[0], part)) for part in parts), strict=True)
            tensors[name.replace(parts[0], fused)] = np.concatenate(arrays, axis), kinds[0]
    return tensors


def _parts(model):
    """Its parameters, with the experts' gate and up projections apart."""
    for name, values in model.named_parameters():
        if name.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate_proj", "up_proj"), values.chunk(2, dim=1), strict=True):
                yield name.replace("gate_up_proj", f"{part}.weight"), half
        elif name.endswith("dt_bias"):
            yield name.replace("dt_bias", "dt_proj.bias"), values
        elif re.fullmatch(r"classifier\.\w+", name):
            yield name.replace(".", ".out_proj."), values
        elif not re.search(r"pooler\.", name):
            yield (f"{name}.weight" if name.endswith("experts.down_proj") else name), values


def note_blocks(monkeypatch):
    """A list that comes to say, of each matrix that is packed, whether it kept its blocks. It leaves out routers."""
    kept, pack = [], Linear.pack

    def note_and_pack(matrix):
        kept.extend(part.blocks is not None for part in matrix._parts if min(part.shape) > 5)
        pack(matrix)

    monkeypatch.setattr(Linear, "pack", note_and_pack)
    return kept


def vocabulary_of(tokenizer, pre="gpt-2", size=tiny.VOCABULARY):
    """A byte-level tokenizer's keys, padded to `size`."""
    added, count = tokenizer.added_tokens_decoder, len(tokenizer)
    kinds = [1 if id not in added else 3 if added[id].special else 4 for id in range(count)]
    keys = {
        "model": "gpt2",
        "pre": pre,
        "tokens": tokenizer.convert_ids_to_tokens(range(count)) + [f"[PAD{id}]" for id in range(count, size)],
        "token_type": kinds + [5] * (size - count),
        "merges": [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "add_bos_token": tokenizer.encode("")[:1] == [tokenizer.bos_token_id],
    }
    return prefixed(keys) | {"tokenizer.chat_template": tokenizer.chat_template}


def prefixed(keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def write_llama(path, model, tokenizer, metadata=None, tensors=None, **options):
    """`metadata` and `tensors` replace its own, or remove them with None."""
    own = settings_of(model, "llama") | vocabulary_of(tokenizer) | (metadata or {})
    arrays = tensors_of(model, "llama") | (tensors or {})
    return write(path, own, {name: array for name, array in arrays.items() if array is not None}, **options)
