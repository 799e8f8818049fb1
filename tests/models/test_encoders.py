"""MPNet, ModernBERT, Nomic BERT and EmbeddingGemma, against Transformers and sentence-transformers."""

import json
import math

import pytest
import sentence_transformers
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers.sentence_transformer import modules
from torch.nn.functional import cosine_similarity, gelu, normalize
from torch.testing import assert_close
from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

from spanwise import PoolingParams
from spanwise.kernels.selection import select_kernels
from spanwise.layers.weights import Weights
from spanwise.loading.checkpoint import DummyCheckpoint
from spanwise.models.encoders import mpnet
from spanwise.models.registry import family_of
from tests.support import tiny
from tests.support.adapters import save_trained
from tests.support.encoders import (
    CLOSE,
    FAMILIES,
    HEADS,
    NOMIC,
    PROMPTS,
    assert_equals_reference,
    encode,
    reference_states,
    save,
    start,
)
from tests.support.families import edit_config, parameter_counts
from tests.support.tiny import STORY, load, random_ids

slow = pytest.mark.slow
TEXTS = ["A flood closed the road.", "Ünïcode and 漢字 [MASK] <mask>", "", "The RIVER rose.  \n" * 40]
NOMIC_ROTARY = {"rope_type": "default", "rope_theta": 300.0}


def vectors(results):
    return torch.tensor([result.outputs.embedding for result in results])


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))


def heads_of(family):
    return ("none", "sequence") if family == "gemma3_text" else HEADS


@pytest.mark.parametrize(
    ("family", "head", "kernels"),
    [
        pytest.param(family, head, kernels, marks=[slow] * (head != "sequence" or kernels != ""))
        for family in FAMILIES
        for head in heads_of(family)
        for kernels in ("", "portable")
    ],
)
def test_each_family_and_head_equals_the_reference(tmp_path, monkeypatch, family, head, kernels):
    monkeypatch.setenv("SPANWISE_KERNELS", kernels)
    model, llm = save(tmp_path, family, head), start(tmp_path, max_num_batched_tokens=80)
    assert_equals_reference(llm, model, head)
    with pytest.raises(ValueError, match="cannot generate"):
        llm.generate(PROMPTS[0])


def test_mpnets_buckets():
    offsets = torch.arange(-600, 601)
    assert mpnet._buckets(offsets.numpy()).tolist() == MPNetEncoder.relative_position_bucket(offsets).tolist()


def test_modernberts_published_config_with_every_option(tmp_path):
    biases = dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True)
    options = {"classifier_pooling": "mean", "classifier_activation": "silu", "hidden_activation": "silu"}
    model = save(tmp_path, "modernbert", "sequence", global_attn_every_n_layers=2, **biases, **options)
    edit_config(tmp_path, "layer_types", "rope_parameters", global_rope_theta=900, local_rope_theta=50)
    assert_equals_reference(start(tmp_path), model, "sequence")


@slow
def test_modernberts_scaling_is_for_both_kinds_of_layer(tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 80}
    model = save(tmp_path, "modernbert", rope_scaling=scaling)
    assert_equals_reference(start(tmp_path), model)
    edit_config(tmp_path, "rope_parameters", global_rope_theta=900, local_rope_theta=50, rope_scaling=scaling)
    assert_equals_reference(start(tmp_path), model)


@pytest.mark.parametrize("window", [20, pytest.param(21, marks=slow)])
def test_embedding_gemmas_published_config(tmp_path, window):
    save(tmp_path, "gemma3_text")
    edit_config(tmp_path, "rope_parameters", rope_theta=900.0, rope_local_base_freq=50.0, sliding_window=window)
    assert_equals_reference(start(tmp_path), transformers.AutoModel.from_pretrained(tmp_path).requires_grad_(False))


@pytest.mark.parametrize(
    ("function", "activation"),
    [("swiglu", "silu"), pytest.param("geglu", "gelu", marks=slow), pytest.param("glu", "sigmoid", marks=slow)],
)
def test_nomics_own_config(tmp_path, function, activation):
    model = save(tmp_path, "nomic_bert", rope_parameters=NOMIC_ROTARY, hidden_act=activation)
    assert "encoder.layers.0.attn.Wqkv.weight" in load_file(tmp_path / "model.safetensors")
    write_config(tmp_path, NOMIC | {"activation_function": function})
    assert_equals_reference(start(tmp_path), model)


def test_nomic_under_transformers_names(tmp_path):
    model = save(tmp_path, "nomic_bert", "token", original_format=False, head_dim=24)
    assert_equals_reference(start(tmp_path), model, "token")


def test_nomics_scaling_starts_beyond_its_trained_positions(tmp_path):
    scaling = NOMIC_ROTARY | {"rope_type": "dynamic", "factor": 2.0}
    model = save(tmp_path, "nomic_bert", rope_parameters=scaling, max_position_embeddings=128)
    model.embeddings.token_type_ids = torch.zeros(1, 300, dtype=torch.long)
    write_config(tmp_path, NOMIC | {"rotary_scaling_factor": 2})
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 512}')
    llm = start(tmp_path)
    assert_close(encode(llm, PROMPTS[:3]), reference_states(model, PROMPTS[:3]), **CLOSE)
    with pytest.raises(ValueError, match="maximum context length is 128"):
        encode(llm, PROMPTS[3:])
    assert_close(encode(start(tmp_path, max_model_len=300), PROMPTS[3:]), reference_states(model, PROMPTS[3:]), **CLOSE)


class PlainExperts(torch.nn.Module):
    """Those of nomic-embed-text-v2-moe, which Transformers lacks."""

    def __init__(self, normalises):
        super().__init__()
        self.router, self.bias, self.normalises = torch.randn(4, 64), torch.randn(64), normalises
        self.w1, self.w2 = torch.randn(2, 4, 96, 64) * 0.1

    def forward(self, x):
        shares, chosen = (x @ self.router.T).softmax(-1).topk(2)
        shares = shares / shares.sum(-1, keepdim=True) if self.normalises else shares
        inner = gelu(torch.einsum("btw,btkiw->btki", x, self.w1[chosen]))
        return torch.einsum("btk,btki,btkiw->btw", shares, inner, self.w2[chosen]) + self.bias


@pytest.mark.parametrize("normalises", [False, pytest.param(True, marks=slow)])
def test_nomics_experts_and_biases(tmp_path, normalises):
    model = save(tmp_path, "nomic_bert", rope_parameters=NOMIC_ROTARY)
    tensors = {name: own for name, own in load_file(tmp_path / "model.safetensors").items() if ".mlp." not in name}
    for index, layer in enumerate(model.layers):
        biases = torch.randn(4, 64)
        for linear, bias in zip(layer.self_attn.children(), biases, strict=False):
            linear.bias = torch.nn.Parameter(bias, requires_grad=False)
        tensors[f"encoder.layers.{index}.attn.Wqkv.bias"] = biases[:3].flatten().clone()
        tensors[f"encoder.layers.{index}.attn.out_proj.bias"] = biases[3].clone()
    dense = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.GELU(), torch.nn.Linear(96, 64))
    model.layers[0].mlp, model.layers[1].mlp = dense.requires_grad_(False), (experts := PlainExperts(normalises))
    for name, linear in (("fc1", dense[0]), ("fc2", dense[2])):
        tensors |= {f"encoder.layers.0.mlp.{name}.{role}": own for role, own in linear.state_dict().items()}
    own = {"router.layer.weight": experts.router, "experts.bias": experts.bias}
    own |= {"experts.mlp.w1": experts.w1.flatten(0, 1).clone(), "experts.mlp.w2": experts.w2.flatten(0, 1).clone()}
    save_file(tensors | {f"encoder.layers.1.mlp.{name}": own[name] for name in own}, tmp_path / "model.safetensors")
    config = dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), True) | {"activation_function": "gelu"}
    config |= {"moe_every_n_layers": 2, "num_experts": 4, "moe_top_k": 2, "moe_normalize_expert_weights": normalises}
    write_config(tmp_path, NOMIC | config)
    assert_close(encode(start(tmp_path), PROMPTS[:3]), reference_states(model, PROMPTS[:3]), **CLOSE)
    rounded = encode(start(tmp_path, quantization="int8"), PROMPTS[2:3])[0]
    assert cosine_similarity(rounded, reference_states(model, PROMPTS[2:3])[0]).median() > 0.999


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("mpnet", "relative_attention_num_buckets", 64),
        ("modernbert", "classifier_pooling", "max"),
        ("modernbert", "is_causal", True),
        ("modernbert", "layer_types", ["chunked_attention"] * 22),
        *(("nomic_bert", field, True) for field in ("prenorm", "causal", "rotary_emb_interleaved", "mlp_fc1_bias")),
        ("nomic_bert", "rotary_emb_scale_base", 512),
        ("nomic_bert", "rotary_emb_fraction", 0),
        ("nomic_bert", "activation_function", "relu"),
        ("nomic_bert", "num_shared_experts", 1),
        ("gemma3_text", "hidden_activation", "mish"),
    ],
)
def test_a_field_that_is_not_honoured_is_refused_by_name(tmp_path, family, field, value):
    config = transformers.AutoConfig.for_model(family, use_bidirectional_attention=True).to_dict()
    name = transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[family]].__name__
    write_config(tmp_path, config | {"architectures": [name], field: value})
    with pytest.raises(ValueError, match=f"config.json, .*{field}"):
        start(tmp_path)


@pytest.mark.native
@pytest.mark.parametrize(
    ("family", "options"),
    [
        pytest.param(family, options, marks=[slow] * (family != "modernbert" or bool(options)))
        for family in FAMILIES
        for options in ({}, {"dtype": "bfloat16"}, {"quantization": "int8"})
    ],
    ids=str,
)
def test_results_are_bit_identical(tmp_path, monkeypatch, family, options):
    model = save(tmp_path, family, "sequence")
    llm = start(tmp_path, enforce_eager=True, **options)
    alone = {task: [encode(llm, [ids], task)[0] for ids in PROMPTS] for task in ("classify", "token_embed")}
    assert cosine_similarity(alone["token_embed"][3], reference_states(model)[3]).min() > 0.995
    for threads, budget in ((1, 1000), (3, 7)):
        monkeypatch.setenv("SPANWISE_NUM_THREADS", str(threads))
        llm = start(tmp_path, max_num_batched_tokens=budget, **options)
        for task, expected in alone.items():
            assert_close(encode(llm, PROMPTS * 2, task), expected * 2, atol=0, rtol=0)


@pytest.mark.native
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "head", "dora"),
    [
        pytest.param(family, head, dora, marks=[slow] * ((family, head, dora) != ("modernbert", "sequence", False)))
        for family in FAMILIES
        for head in ("none", "sequence")
        for dora in (False, True)
    ],
)
def test_an_adapter_shares_a_batch_with_the_model(tmp_path, family, head, dora):
    model = save(tmp_path, family, head)
    kind = "SEQ_CLS" if head == "sequence" else None
    adapter, tuned = save_trained(model, tmp_path / "own", target_modules="all-linear", task_type=kind, use_dora=dora)
    task, ids = "classify" if kind else "token_embed", torch.tensor(PROMPTS[2:3])
    expected = [tuned(ids)[0][0], model(ids)[0][0]]
    assert not torch.allclose(*expected, atol=0.02)
    assert_close(encode(start(tmp_path), PROMPTS[2:3] * 2, task, lora_request=[adapter, None]), expected, **CLOSE)


@pytest.mark.native
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_on_parts_of_nomics_fused_matrix(tmp_path):
    model = save(tmp_path, "nomic_bert")
    options = {"target_modules": ["q_proj", "v_proj", "up_proj"], "modules_to_save": ["post_mlp_layernorm"]}
    adapter, tuned = save_trained(model, tmp_path / "own", use_dora=True, **options)
    found = encode(start(tmp_path), PROMPTS[2:3], lora_request=adapter)
    assert_close(found, reference_states(tuned, PROMPTS[2:3]), **CLOSE)


@slow
@pytest.mark.native
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", ["mpnet", "modernbert", "nomic_bert"])
def test_an_adapter_brings_a_classifier_to_a_masked_lm(tmp_path, family):
    save(tmp_path, family, "masked", classifier_pooling="mean")
    options = {"task_type": "SEQ_CLS", "target_modules": "all-linear"}
    options |= {"modules_to_save": ["pooler"]} if family == "nomic_bert" else {}
    adapter, tuned = save_trained(HEADS["sequence"].from_pretrained(tmp_path), tmp_path / "own", **options)
    (found,) = encode(start(tmp_path), PROMPTS[2:3], "classify", lora_request=adapter)
    assert_close(found, tuned(torch.tensor(PROMPTS[2:3])).logits[0], **CLOSE)


@pytest.mark.parametrize("family", ["modernbert", *(pytest.param(own, marks=slow) for own in ("mpnet", "nomic_bert"))])
def test_a_cross_encoder_scores_pairs(tmp_path, family):
    save(tmp_path, family, "sequence", num_labels=1, classifier_pooling="mean")
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", ".", *dict.fromkeys(STORY.lower().strip(". ").split())]
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(tmp_path)
    query, documents = "the keeper wrote", ["each night", STORY * 3]
    expected = sentence_transformers.CrossEncoder(str(tmp_path), device="cpu").predict([(query, d) for d in documents])
    found = [result.outputs.score for result in load(tmp_path).score(query, documents, use_tqdm=False)]
    assert found == pytest.approx(expected.tolist(), abs=1e-4)


def test_embedding_gemmas_modules_prompts_and_dimensions(tmp_path):
    save(tmp_path / "base", "gemma3_text")
    tiny.save_tokenizer(tmp_path / "base", tiny.byte_level_tokenizer(), pad_token="<unk>", chat_template=None)
    dense = [modules.Dense(*sizes, False, torch.nn.Identity()) for sizes in ((64, 96), (96, 64))]
    parts = [modules.Transformer(str(tmp_path / "base")), modules.Pooling(64), *dense, modules.Normalize()]
    prompts = {"query": "task: search | ", "document": "title: none | ", "Clustering": "task: group | ", "STS": "as: "}
    reference = sentence_transformers.SentenceTransformer(modules=parts, prompts=prompts, device="cpu")
    reference.save(str(tmp_path / "saved"), create_model_card=False)
    llm, texts = load(tmp_path / "saved"), ["The keeper", STORY * 3]
    for kind, name in {None: None, "query": "query", "clustering": "Clustering", "text-matching": "STS"}.items():
        expected = reference.encode(texts, prompt_name=name, convert_to_tensor=True)
        assert_close(vectors(llm.embed(texts, input_type=kind)), expected, **CLOSE)
        cut = llm.embed(texts, pooling_params=PoolingParams(dimensions=16), input_type=kind)
        assert_close(vectors(cut), normalize(expected[:, :16]), **CLOSE)


@slow
@pytest.mark.parametrize("family", ["modernbert", "nomic_bert", "gemma3_text"])
def test_8192_positions_with_the_default_budgets(tmp_path, family):
    model = save(tmp_path, family, max_position_embeddings=8192)
    model.set_attn_implementation("sdpa")
    prompts = [PROMPTS[1], random_ids(8192), PROMPTS[2]]
    assert_close(encode(start(tmp_path), prompts), reference_states(model, prompts), atol=2e-3, rtol=0)


GEMMA_300M = {
    **{"vocab_size": 262144, "hidden_size": 768, "intermediate_size": 1152, "num_hidden_layers": 24},
    **{"num_attention_heads": 3, "num_key_value_heads": 1, "use_bidirectional_attention": True},
}


@pytest.mark.parametrize(
    ("family", "head", "config", "count"),
    [
        ("mpnet", "sequence", {"max_position_embeddings": 514}, 109_488_002),
        ("modernbert", "none", {}, 149_014_272),
        ("gemma3_text", "none", GEMMA_300M, 302_863_104),
        ("nomic_bert", "none", {}, 136_731_648),
    ],
)
def test_the_published_sizes(family, head, config, count):
    assert parameter_counts(family, HEADS[head], **config) == (count, count)


def test_the_size_of_nomic_embed_text_v2_moe():
    config = NOMIC | {"n_embd": 768, "n_inner": 3072, "n_head": 12, "n_layer": 12, "activation_function": "gelu"}
    config |= {"vocab_size": 250048, "pad_vocab_size_multiple": 64, "type_vocab_size": 1}
    config |= {"moe_every_n_layers": 2, "num_experts": 8, "moe_top_k": 2}
    config |= dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), True)
    weights = Weights(select_kernels(True, "cpu"), DummyCheckpoint(config))
    family_of(config)(config, weights)
    assert round(sum(map(math.prod, weights.registry.shapes.values())) / 1e6) == 475


@slow
def test_the_real_mpnet():
    name, texts = "sentence-transformers/all-mpnet-base-v2", [*TEXTS, "river bank " * 300]
    reference, llm = sentence_transformers.SentenceTransformer(name, device="cpu"), load(name)
    results = llm.embed(texts, truncate_prompt_tokens=-1)
    ids = reference.tokenizer(texts, truncation=True, max_length=384).input_ids
    assert [result.prompt_token_ids for result in results] == ids
    assert_close(vectors(results), reference.encode(texts, convert_to_tensor=True), atol=1e-5, rtol=0)


@slow
def test_the_real_modernbert():
    name = "answerdotai/ModernBERT-base"
    results = load(name).encode(TEXTS, PoolingParams(task="token_embed", use_activation=False), use_tqdm=False)
    prompts = transformers.AutoTokenizer.from_pretrained(name)(TEXTS).input_ids
    assert [result.prompt_token_ids for result in results] == prompts
    expected = reference_states(transformers.AutoModel.from_pretrained(name).requires_grad_(False), prompts)
    assert_close([result.outputs.data for result in results], expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("model_type", ["bert", "mpnet", "nomic_bert"])
@pytest.mark.parametrize("epsilon", [-1, "small"])
def test_a_nonsensical_epsilon_is_refused(model_type, epsilon):
    config = transformers.AutoConfig.for_model(model_type).to_dict() | {"layer_norm_eps": epsilon}
    with pytest.raises(ValueError, match="layer_norm_eps must be a number"):
        family_of(config).shape(config)
