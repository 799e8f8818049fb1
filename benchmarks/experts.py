"""Times a mixture of experts beside llama.cpp, on the same GGUF files of random weights.

The layers have Qwen3-30B-A3B's shape: 128 experts of 768, of which a token takes 8. There are only two of them and the
vocabulary is smaller, so that the files take 0.8 GB in Q4_0 and 2.8 GB in BF16.
"""

import numpy as np
from random_gguf import RandomWriter, parse_arguments, race

from spanwise.bench.workloads import SAFE_VOCABULARY

LAYERS, HIDDEN, HEADS, KV_HEADS, HEAD_DIM = 2, 2048, 32, 4, 128
EXPERTS, CHOSEN, EXPERT_WIDTH = 128, 8, 768
WEIGHT_SPREAD = 0.005  # beside embeddings of 1, so a token's own embedding steers the routers, which then choose evenly

MATRICES = {
    "attn_q": (HEADS * HEAD_DIM, HIDDEN),
    "attn_k": (KV_HEADS * HEAD_DIM, HIDDEN),
    "attn_v": (KV_HEADS * HEAD_DIM, HIDDEN),
    "attn_output": (HIDDEN, HEADS * HEAD_DIM),
    "ffn_gate_exps": (EXPERTS, EXPERT_WIDTH, HIDDEN),
    "ffn_up_exps": (EXPERTS, EXPERT_WIDTH, HIDDEN),
    "ffn_down_exps": (EXPERTS, HIDDEN, EXPERT_WIDTH),
}
NORMS = {"attn_norm": HIDDEN, "attn_q_norm": HEAD_DIM, "attn_k_norm": HEAD_DIM, "ffn_norm": HIDDEN}


def add_settings(writer: RandomWriter) -> None:
    writer.add_block_count(LAYERS)
    writer.add_context_length(40960)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(CHOSEN * EXPERT_WIDTH)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_DIM)
    writer.add_value_length(HEAD_DIM)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(CHOSEN)
    writer.add_expert_feed_forward_length(EXPERT_WIDTH)
    writer.add_vocab_size(SAFE_VOCABULARY)


def fill(writer: RandomWriter) -> None:
    add_settings(writer)
    writer.add_matrix("token_embd", (SAFE_VOCABULARY, HIDDEN), spread=1)
    for layer in range(LAYERS):
        for name, shape in MATRICES.items():
            writer.add_matrix(f"blk.{layer}.{name}", shape, WEIGHT_SPREAD)
        for name, width in NORMS.items():
            writer.add_norm(f"blk.{layer}.{name}", width)
        router = np.linalg.qr(writer.draw.standard_normal((HIDDEN, EXPERTS)))[0].T  # orthonormal, so none is favoured
        writer.add_tensor(f"blk.{layer}.ffn_gate_inp.weight", np.ascontiguousarray(router, np.float32))
    writer.add_norm("output_norm", HIDDEN)
    writer.add_matrix("output", (SAFE_VOCABULARY, HIDDEN), WEIGHT_SPREAD)


if __name__ == "__main__":
    race(parse_arguments(__doc__, ["single", "prefill"], ["Q4_0", "BF16"]), "qwen3moe", fill, [{}])
