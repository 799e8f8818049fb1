"""Times a hybrid beside llama.cpp, on the same GGUF files of random weights in the shape of Qwen3.5-0.8B.

It then counts what each turn of an agent's conversation computes.
"""

import random
from pathlib import Path

import numpy as np
import psutil
from random_gguf import RandomWriter, model_file, parse_arguments, race

from spanwise import LLM, SamplingParams

VOCABULARY, LAYERS, HIDDEN, MLP_WIDTH, ATTENTION_INTERVAL = 248320, 24, 1024, 3584, 4
HEADS, KV_HEADS, HEAD_DIM, ROTARY_DIM = 8, 2, 256, 64
DELTA_HEADS, DELTA_DIM, CONV_SIZE = 16, 128, 4
DELTA_WIDTH, WEIGHT_SPREAD = DELTA_HEADS * DELTA_DIM, 0.02

MLP = {"ffn_gate": (MLP_WIDTH, HIDDEN), "ffn_up": (MLP_WIDTH, HIDDEN), "ffn_down": (HIDDEN, MLP_WIDTH)}
ATTENTION = {
    "attn_q": (2 * HEADS * HEAD_DIM, HIDDEN),
    "attn_k": (KV_HEADS * HEAD_DIM, HIDDEN),
    "attn_v": (KV_HEADS * HEAD_DIM, HIDDEN),
    "attn_output": (HIDDEN, HEADS * HEAD_DIM),
}
DELTA_NET = {  # fused, as llama.cpp's converter writes them
    "attn_qkv_gate": (4 * DELTA_WIDTH, HIDDEN),
    "ssm_beta_alpha": (2 * DELTA_HEADS, HIDDEN),
    "ssm_out": (HIDDEN, DELTA_WIDTH),
}

PEER_SETTINGS = [{"kv_unified": True, "flash_attn_type": is_on} for is_on in (0, 1)]

TURNS, TURNS_A_TASK, CACHE_BYTES = 10, 3, 512 << 20
SYSTEM_TOKENS, MESSAGE_TOKENS, REASONING_TOKENS, ANSWER_TOKENS = 1500, 150, 40, 20


def add_settings(writer: RandomWriter) -> None:
    writer.add_vocab_size(VOCABULARY)
    writer.add_block_count(LAYERS)
    writer.add_context_length(262144)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(MLP_WIDTH)
    writer.add_full_attention_interval(ATTENTION_INTERVAL)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_DIM)
    writer.add_value_length(HEAD_DIM)
    writer.add_rope_dimension_count(ROTARY_DIM)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_rope_freq_base(1e7)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_ssm_conv_kernel(CONV_SIZE)
    writer.add_ssm_state_size(DELTA_DIM)
    writer.add_ssm_group_count(DELTA_HEADS)
    writer.add_ssm_time_step_rank(DELTA_HEADS)
    writer.add_ssm_inner_size(DELTA_WIDTH)


def fill(writer: RandomWriter) -> None:
    add_settings(writer)
    writer.add_matrix("token_embd", (VOCABULARY, HIDDEN), WEIGHT_SPREAD)
    for layer in range(LAYERS):
        block, attends = f"blk.{layer}", (layer + 1) % ATTENTION_INTERVAL == 0
        norms = {"attn_q_norm": HEAD_DIM, "attn_k_norm": HEAD_DIM} if attends else {"ssm_norm": DELTA_DIM}
        for name, shape in (MLP | (ATTENTION if attends else DELTA_NET)).items():
            writer.add_matrix(f"{block}.{name}", shape, WEIGHT_SPREAD)
        for name, width in (norms | {"attn_norm": HIDDEN, "post_attention_norm": HIDDEN}).items():
            writer.add_norm(f"{block}.{name}", width)
        if not attends:
            conv = writer.draw.standard_normal((3 * DELTA_WIDTH, CONV_SIZE), np.float32)
            writer.add_tensor(f"{block}.ssm_conv1d.weight", conv)
            writer.add_tensor(f"{block}.ssm_a", -writer.draw.random(DELTA_HEADS, np.float32))
            writer.add_tensor(f"{block}.ssm_dt.bias", np.zeros(DELTA_HEADS, np.float32))
    writer.add_norm("output_norm", HIDDEN)


def converse(path: Path) -> None:
    """As in Qwen's template, a reply's reasoning is kept through its tool calls and dropped at the next task."""
    tokens = random.Random(0)

    def draw(count: int) -> list[int]:
        return tokens.choices(range(VOCABULARY), k=count)

    llm = LLM(path, skip_tokenizer_init=True, max_model_len=8192, kv_cache_memory_bytes=CACHE_BYTES)
    params = SamplingParams(temperature=0, max_tokens=REASONING_TOKENS + ANSWER_TOKENS, ignore_eos=True)
    llm.generate({"prompt_token_ids": draw(256)}, params, use_tqdm=False)
    resident = psutil.Process().memory_info().rss
    header, opening = draw(3), draw(2)
    shown = without_reasoning = draw(SYSTEM_TOKENS)
    seen: list[int] = []
    print("\n| Turn | Prompt | New tokens | Computed |\n|---|---|---|---|")
    for turn in range(TURNS):
        message = draw(MESSAGE_TOKENS) + header
        without_reasoning = without_reasoning + message
        prompt = (shown + message if turn % TURNS_A_TASK else without_reasoning) + opening
        (result,) = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
        new = len(prompt) - next((at for at, token in enumerate(seen) if token != prompt[at]), len(seen))
        print(f"| {turn + 1} | {len(prompt)} | {new} | {len(prompt) - (result.num_cached_tokens or 0)} |")
        reply = list(result.outputs[0].token_ids)
        seen = shown = prompt + reply
        without_reasoning = without_reasoning + reply[REASONING_TOKENS:]
    grown = psutil.Process().memory_info().rss - resident
    print(f"\nThe process grew by {grown >> 20} MiB, with a cache of {CACHE_BYTES >> 20} MiB.")


if __name__ == "__main__":
    args = parse_arguments(__doc__, ["single", "prefill", "batch"], ["Q4_K_M", "Q8_0", "BF16"])
    race(args, "qwen35", fill, PEER_SETTINGS)
    converse(model_file(args, args.types[0], "qwen35", fill))
