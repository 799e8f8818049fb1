"""What GGUF calls each family's tensors, and how its converter changed them."""

from typing import NamedTuple


class Layout(NamedTuple):
    """The tables go from a module's name in Transformers to its name in the file."""

    outer: dict[str, str]
    layers: str
    """What comes before a layer's number in Transformers. In the file it is `blk`."""
    inner: dict[str, str]
    pairs_adjacent: bool = False
    """Whether the rows of queries and keys were reordered, so that those which rotate together are neighbours."""
    grouped_qkv: bool = False
    """Whether the family's fused matrix has each KV head's queries, key and value together."""
    norm_offset: float = 0
    """What was added to the norms' weights."""
    transposed: bool = False
    """Whether the family has its layers' matrices as `[inputs, outputs]`."""


QKV = ("attn_q", "attn_k", "attn_v")

DECODER = Layout(
    {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output", "score": "cls.output"},
    "model.layers",
    {
        **{"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"},
        **{"self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v"},
        **{"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm", "self_attn.o_proj": "attn_output"},
        **{"mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down"},
        **{"mlp.gate": "ffn_gate_inp", "mlp.experts.gate_proj": "ffn_gate_exps"},
        **{"mlp.experts.up_proj": "ffn_up_exps", "mlp.experts.down_proj": "ffn_down_exps"},
    },
)
LLAMA = DECODER._replace(pairs_adjacent=True)
PHI3 = DECODER._replace(inner=DECODER.inner | {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"})
GEMMA3 = DECODER._replace(
    inner={
        **DECODER.inner,
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    },
    norm_offset=1,
)
FEED_FORWARD = {"feed_forward.w1": "ffn_gate", "feed_forward.w3": "ffn_up", "feed_forward.w2": "ffn_down"}
LFM2 = Layout(
    DECODER.outer | {"model.embedding_norm": "token_embd_norm"},
    "model.layers",
    {
        **{"operator_norm": "attn_norm", "ffn_norm": "ffn_norm", "self_attn.out_proj": "attn_output"},
        **{"self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v"},
        **{"self_attn.q_layernorm": "attn_q_norm", "self_attn.k_layernorm": "attn_k_norm"},
        **{f"conv.{name}": f"shortconv.{name}" for name in ("in_proj", "conv", "out_proj")},
        **FEED_FORWARD,
    },
)
INTERNLM2 = Layout(
    {"model.tok_embeddings": "token_embd", "model.norm": "output_norm", "output": "output"},
    "model.layers",
    {
        **{"attention_norm": "attn_norm", "attention.wqkv": "attn_qkv", "attention.wo": "attn_output"},
        **{"ffn_norm": "ffn_norm", **FEED_FORWARD},
    },
    pairs_adjacent=True,
    grouped_qkv=True,
)
CHATGLM = Layout(
    {
        "transformer.embedding.word_embeddings": "token_embd",
        "transformer.encoder.final_layernorm": "output_norm",
        "transformer.output_layer": "output",
    },
    "transformer.encoder.layers",
    {
        **{"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"},
        **{"self_attention.query_key_value": "attn_qkv", "self_attention.dense": "attn_output"},
        **{"mlp.dense_h_to_4h": "ffn_up", "mlp.dense_4h_to_h": "ffn_down"},
    },
)
GPT2 = Layout(
    {
        **{"transformer.wte": "token_embd", "transformer.wpe": "position_embd"},
        **{"transformer.ln_f": "output_norm", "lm_head": "output"},
    },
    "transformer.h",
    {
        **{"ln_1": "attn_norm", "attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output"},
        **{"ln_2": "ffn_norm", "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"},
    },
    transposed=True,
)
BERT = Layout(
    {
        **{"embeddings.word_embeddings": "token_embd", "embeddings.position_embeddings": "position_embd"},
        **{"embeddings.token_type_embeddings": "token_types", "embeddings.LayerNorm": "token_embd_norm"},
        **{"pooler.dense": "cls", "classifier": "cls.output"},
    },
    "encoder.layer",
    {
        **{"attention.self.query": "attn_q", "attention.self.key": "attn_k", "attention.self.value": "attn_v"},
        **{"attention.output.dense": "attn_output", "attention.output.LayerNorm": "attn_output_norm"},
        **{"intermediate.dense": "ffn_up", "output.dense": "ffn_down", "output.LayerNorm": "layer_output_norm"},
    },
)
DISTILBERT = Layout(
    BERT.outer | {"pre_classifier": "cls"},
    "transformer.layer",
    {
        **{"attention.q_lin": "attn_q", "attention.k_lin": "attn_k", "attention.v_lin": "attn_v"},
        **{"attention.out_lin": "attn_output", "sa_layer_norm": "attn_output_norm"},
        **{"ffn.lin1": "ffn_up", "ffn.lin2": "ffn_down", "output_layer_norm": "layer_output_norm"},
    },
)
