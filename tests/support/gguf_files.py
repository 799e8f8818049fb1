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
IN_TOWER = re.compile("visual|vision|audio|multi_modal_projector|connector")
GEMMA4_FIELDS = {
    **{"attention.sliding_window": "sliding_window", "attention.shared_kv_layers": "num_kv_shared_layers"},
    **{"expert_count": "num_experts", "expert_used_count": "top_k_experts"},
    "expert_feed_forward_length": "moe_intermediate_size",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "final_logit_softcapping": "final_logit_softcapping",
}
TOWER_FIELDS = {
    **{"block_count": ("depth", "num_hidden_layers"), "attention.head_count": ("num_heads", "num_attention_heads")},
    **{"embedding_length": ("hidden_size",), "feed_forward_length": ("intermediate_size",)},
    **{"patch_size": ("patch_size",), "image_size": ("image_size",)},
}
TOWER_RENAMINGS = {  # to the names that the `gguf` package maps, or else to those in the file
    "qwen3": {
        r"^model\.": "",
        r".*merger\.norm": "v.post_ln",
        r".*merger\.linear_fc1": "mm.0",
        r".*merger\.linear_fc2": "mm.2",
    },
    "gemma": {
        r"model\.vision_tower\.encoder(?=.*(linear|put_m|_layernorm|[qk]_norm))": "vision_model.model",
        r"\.linear\.": ".",
        r"model\.vision_tower(?=\.(embeddings|encoder|post))": "vision_tower.vision_model",
        r"model\.(?=multi)": "",
        r"(?<=projection)_weight|(?<=_table)$": ".weight",
    },
}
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
    config = model.config.get_text_config()
    rotary = getattr(config, "rope_parameters", None) or {}
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", None),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": vars(config).get("num_key_value_heads"),
        "attention.key_length": vars(config).get("head_dim"),
        "attention.layer_norm_rms_epsilon": getattr(config, "rms_norm_eps", None),
        "rope.freq_base": rotary.get("full_attention", rotary).get("rope_theta"),
    }
    return {"general.architecture": architecture} | {
        f"{architecture}.{key}": value for key, value in (settings | (own or {})).items()
    }


def tensors_of(model, architecture, kind_of=lambda name: TYPE.F32, fuse=()):
    """`kind_of` gives a matrix's type by its name in the file. The model is left with the rounded values."""
    names, config = gguf.get_tensor_name_map(ARCHITECTURES[architecture], 100), model.config.get_text_config()
    tensors = {}
    for name, values in _parts(model):
        own = _name_in_file(names, name)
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


def _name_in_file(names, name):
    if match := re.search(r"(\d+)\.router\.(per_expert_)?scale", name):
        return f"blk.{match[1]}.ffn_{'down_exps' if match[2] else 'gate_inp'}.scale"
    if match := re.search(r"(\d+)\.experts\.(\w+)_proj", name):
        return f"blk.{match[1]}.ffn_{match[2]}_exps.weight"
    forms = name, name.partition(".")[2], name.replace("language_model.", "").replace("text_model.", "")
    return next(filter(None, (names.get_name(own, try_suffixes=(".weight", ".bias")) for own in forms)))


def _parts(model):
    """Its text model's parameters, with the experts' gate and up projections apart."""
    scalars = [(f"{name}.weight", values) for name, values in model.named_buffers() if name.endswith("layer_scalar")]
    for name, values in *model.named_parameters(), *scalars:
        if IN_TOWER.search(name):
            continue
        if name.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate_proj", "up_proj"), values.chunk(2, dim=1), strict=True):
                yield name.replace("gate_up_proj", f"{part}.weight"), half
        elif name.endswith("dt_bias"):
            yield name.replace("dt_bias", "dt_proj.bias"), values
        elif re.fullmatch(r"classifier\.\w+", name):
            yield name.replace(".", ".out_proj."), values
        elif not re.search(r"pooler\.", name):
            yield (f"{name}.weight" if name.endswith("experts.down_proj") else name), values


def gemma4_of(model, kind_of=lambda name: TYPE.F32, fuse=()):
    """The metadata and the tensors of Gemma 4's text model, whose layers differ."""
    config = model.config.get_text_config()
    layers = model.get_decoder().layers
    slides = [kind == "sliding_attention" for kind in config.layer_types]
    dims = {"_swa": layers[0].self_attn.head_dim, "": layers[-1].self_attn.head_dim}
    names = "attention.key_length", "attention.value_length", "rope.dimension_count"
    saved = config.to_dict()
    own = {
        **{name + ending: dim for name in names for ending, dim in dims.items()},
        "attention.head_count_kv": [config.num_attention_heads // own.self_attn.num_key_value_groups for own in layers],
        "feed_forward_length": [own.mlp.up_proj.out_features for own in layers],
        "attention.sliding_window_pattern": slides,
        "rope.freq_base_swa": config.rope_parameters["sliding_attention"]["rope_theta"],
        **{key: saved.get(field) for key, field in GEMMA4_FIELDS.items()},
    }
    turning = dims[""] // 8
    divisors = {"rope_freqs.weight": np.float32([1] * turning + [1e30] * 3 * turning)}
    metadata = settings_of(model, "gemma4", own) | prefixed({"padding_token_id": config.pad_token_id})
    return metadata, tensors_of(model, "gemma4", kind_of, fuse) | divisors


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


def write_mmproj(path, model, kind, settings, tensors=None):
    """`settings` add to the tower's sizes. `tensors` replace its own."""
    vision = model.config.vision_config.to_dict()
    keys = {key: next((vision[name] for name in names if name in vision), 0) for key, names in TOWER_FIELDS.items()}
    keys |= {"projection_dim": model.config.text_config.hidden_size} | settings
    metadata = {
        "general.architecture": "clip",
        "clip.has_vision_encoder": True,
        f"clip.{'vision.' * ('4' in kind)}projector_type": kind,
    }
    metadata |= {f"clip.vision.{key}": value for key, value in keys.items()}
    return write(path, metadata, dict(_tower_tensors(model)) | (tensors or {}))


def _tower_tensors(model):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 10)
    suffixes = ".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max"
    for name, tensor in model.state_dict().items():
        values = np.atleast_1d(tensor.numpy())
        if "audio" in name or not IN_TOWER.search(name):
            continue
        if name.endswith("patch_embed.proj.weight"):
            yield from {"v.patch_embd.weight": values[:, :, 0], "v.patch_embd.weight.1": values[:, :, 1]}.items()
            continue
        if name.endswith("input_proj.weight"):
            side = model.config.vision_config.patch_size
            values = values.reshape(-1, side, side, 3).transpose(0, 3, 1, 2)
        if match := re.search(r"deepstack_merger_list\.(\d)\.(?:linear_)?(.+)", name):
            layer = model.config.vision_config.deepstack_visual_indexes[int(match[1])]
            name = f"v.deepstack.{layer}.{match[2]}"
        for pattern, replacement in TOWER_RENAMINGS[model.config.model_type[:5]].items():
            name = re.sub(pattern, replacement, name)
        yield names.get_name(name, suffixes) or name, values + 1 if "soft_emb_norm" in name else values
