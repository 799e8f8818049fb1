"""Tiny checkpoints in MXFP4 and FP8, each with the model in Transformers that it stands for."""

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from spanwise.loading.loader import load_model
from spanwise.options import EngineArgs
from tests.support import families
from tests.support.tiny import greedy, run, trace

GPT_OSS = {
    **{"head_dim": 32, "sliding_window": families.WINDOW, "max_position_embeddings": 131072},
    **{"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 96},
}
NOT_CONVERTED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def save_gpt_oss(folder, **config):
    """Transformers starts with sinks, biases and activations that are too small to show a mistake."""
    model = families.save(folder, "gpt_oss", **GPT_OSS | config)
    for name, parameter in model.named_parameters():
        if name.endswith(("sinks", "gate_up_proj_bias")):
            parameter.normal_(0, 4)
        elif name.endswith(("gate_up_proj", "down_proj_bias")):
            parameter.normal_(0, 0.3)
        elif name.endswith("down_proj"):
            parameter.normal_(0, 0.01)
    model.save_pretrained(folder)
    return model


def save_mxfp4(folder, kept=None, **config):
    """With random blocks for experts, but for those whose names hold `kept`. Transformers gives their values."""
    model, path = save_gpt_oss(folder, **config), folder / "model.safetensors"
    tensors = load_file(path)
    for name, stack in model.named_parameters():
        if stack.dim() == 3 and not (kept and kept in name):
            count, inputs, outputs = tensors.pop(name).shape
            grid, lowest = (count, outputs, inputs // 32), 122 if "gate_up" in name else 117
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*grid, 16), dtype=torch.uint8)
            scales = tensors[f"{name}_scales"] = torch.randint(lowest, lowest + 3, grid, dtype=torch.uint8)
            stack.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    save_file(tensors, path, {"format": "pt"})
    families.edit_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": NOT_CONVERTED})
    return model


def to_fp8(weights, block, scale_dtype):
    """Gives e4m3 values, their blocks' scales, and the products. No two scales are alike, unless they are bytes."""
    rows, columns = (size or whole for size, whole in zip(block, weights.shape[-2:], strict=True))
    grid = *weights.shape[:-2], -(-weights.shape[-2] // rows), -(-weights.shape[-1] // columns)
    scales = weights.abs().max() / 448 * 2 ** (1 + 3 * torch.rand(grid))
    if scale_dtype.itemsize == 1:
        stored = (scales.log2().ceil() + 127).to(torch.uint8)
        scales, stored = 2.0 ** (stored.float() - 127), stored.view(scale_dtype)
    else:
        scales = (stored := scales.to(scale_dtype)).float()
    each = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    each = each[..., : weights.shape[-2], : weights.shape[-1]]
    values = (weights / each).to(torch.float8_e4m3fn)
    return values, stored, values.float() * each


def convert_to_fp8(folder, config, block, suffix="_scale_inv", scale_dtype=torch.float32, shaped=None, kept=()):
    """Rewrites a checkpoint's projections in FP8, but for those whose names hold one of `kept`.

    A `block` has 0 for a whole side, and `shaped` reshapes the scales. Gives the model of the weights' exact values.
    """
    tensors, packed = load_file(path := folder / "model.safetensors"), {}
    for name, weights in tensors.items():
        packed[name] = weights
        if "proj" in name and "bias" not in name and weights.dim() in (2, 3) and not any(own in name for own in kept):
            packed[name], scales, tensors[name] = to_fp8(weights, block, scale_dtype)
            packed[name + suffix] = shaped(scales) if shaped else scales
    save_file(tensors, path, {"format": "pt"})
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").requires_grad_(False)
    path.unlink()  # the model may have it mapped
    save_file(packed, path, {"format": "pt"})
    families.edit_config(folder, quantization_config=config)
    return model


def packed_matrices(folder, part, **options):
    """The matmuls that hold the checkpoint's tensors whose names have this `part`."""
    entries = load_model(EngineArgs(str(folder), skip_tokenizer_init=True, **options)).registry.entries
    return list(dict.fromkeys(entry.destination for name in entries if part in name for entry in entries[name]))


def weights_of(matrix):
    rows = list(range(sum(outputs for outputs, _ in matrix.part_shapes)))
    return matrix.kernels.as_tensor(matrix.kernels.lookup(matrix.matrix, rows))


def assert_drafts_for_itself(folder):
    params, accepted = greedy(24, logprobs=0), []
    llm = families.start(folder, speculative_config={"method": "self", "num_speculative_tokens": 3})
    llm._engine.stat_logger.speculated = lambda drafted, right: accepted.append(right)
    assert trace(run(llm, families.IDS, params)) == trace(run(families.start(folder), families.IDS, params))
    assert sum(accepted)
