"""What PEFT saves beside plain LoRA, against PEFT: whole modules, embeddings and heads, DoRA and biases."""

import copy
import gc
import shutil
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from spanwise import BeamSearchParams, LoRARequest
from spanwise.utils import machine
from tests.support import tiny
from tests.support.adapters import save_trained
from tests.support.tiny import greedy, load, prompt_scores, random_ids, reference_scores, run, seeded, tokens, trace

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = random_ids(20)
TABLES = ["embed_tokens", "lm_head"]
SAVES_TABLES = {"saving": {"save_embedding_layers": True}}
KINDS = {
    "both tables": {"modules_to_save": TABLES},
    "dora": {"target_modules": ["k_proj", "o_proj", "gate_proj", "down_proj", *TABLES], "use_dora": True},
    "norms and an mlp": {"modules_to_save": ["input_layernorm", "norm", "1.mlp"], "target_modules": ["q_proj"]},
    "biases": {"bias": "all", "lora_bias": True, "target_modules": ["o_proj", "up_proj", "lm_head"]},
    "tokens": {"trainable_token_indices": IDS[2:5]},
    "plain": {"init_lora_weights": "mica"},
    "dora on a saved module": {"use_dora": True, "target_modules": ["up_proj"], "modules_to_save": ["gate_proj"]},
}
TYINGS = {
    "embeddings alone": {"modules_to_save": ["embed_tokens"], **SAVES_TABLES},
    "head alone": {"modules_to_save": ["lm_head"]},
    "saved and tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "lora on embeddings": {"target_modules": ["embed_tokens"]},
    "lora tied": {"target_modules": ["lm_head"], "ensure_weight_tying": True},
    "tokens of each": {"trainable_token_indices": {"embed_tokens": IDS[:2], "lm_head": IDS[3:6]}},
    "tokens of the head": {"trainable_token_indices": {"lm_head": IDS[3:6]}},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A tied model with biases: its folder, and Transformers' own."""
    folder = tmp_path_factory.mktemp("tied")
    return folder, tiny.save_model(folder, tie_word_embeddings=True, attention_bias=True, mlp_bias=True)


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    return [(None, base[1]), *(save_trained(base[1], tmp_path_factory.mktemp("peft"), **own) for own in KINDS.values())]


def start(folder, **options):
    return load(folder, skip_tokenizer_init=True, **options)


def generate(llm, requests, params):
    return llm.generate([IDS] * len(requests), params, lora_request=requests, use_tqdm=False)


def assert_equal_peft(llm, adapters):
    requests, models = zip(*adapters, strict=True)
    for result, model in zip(generate(llm, requests, greedy(3, prompt_logprobs=0)), models, strict=True):
        assert prompt_scores(result) == pytest.approx(reference_scores(model, IDS), abs=5e-4)
        assert tokens(result) == tiny.reference_logits(model, IDS + tokens(result))[-4:-1].argmax(-1).tolist()


@pytest.mark.parametrize("kernels", ["", "portable"])
def test_a_batch_of_every_kind_equals_peft(base, adapters, kernels, monkeypatch):
    monkeypatch.setenv("SPANWISE_KERNELS", kernels)
    assert_equal_peft(start(base[0]), adapters)


@pytest.mark.slow
def test_ranks_take_every_kind(base, adapters):
    with start(base[0], tensor_parallel_size=2) as llm:
        assert_equal_peft(llm, adapters)


@pytest.mark.native
@pytest.mark.parametrize(
    "options",
    [
        {"max_num_batched_tokens": 50},
        pytest.param({"dtype": "bfloat16"}, marks=pytest.mark.slow),
        {"dtype": "auto", "quantization": "int4"},
    ],
    ids=str,
)
def test_each_result_is_what_it_is_alone(base, adapters, options):
    requests, params = [request for request, _ in adapters], seeded(4, logprobs=1, prompt_logprobs=1)
    together = generate(start(base[0], **options), requests * 2, params)
    alone = [trace(run(start(base[0], **options), IDS, params, lora_request=own)) for own in requests]
    assert list(map(trace, together)) == alone * 2


@pytest.mark.native
def test_drafts_and_beams_use_the_adapters_head(base, adapters):
    requests, llm = [request for request, _ in adapters], start(base[0])
    drafting = start(base[0], speculative_config={"method": "self"})
    expected = generate(llm, requests, greedy(6, logprobs=1))
    for request, result in zip(requests, expected, strict=True):
        drafting._engine.speculator.proposer._costs.clear()  # with none measured, it always tries a draft
        assert trace(run(drafting, IDS, greedy(6, logprobs=1), lora_request=request)) == trace(result)
    request, model = adapters[2]
    (found,) = llm.beam_search([{"prompt_token_ids": IDS}], BeamSearchParams(2, 3), lora_request=request)
    for beam in found.sequences:
        assert beam.cum_logprob == pytest.approx(sum(reference_scores(model, beam.tokens)[len(IDS) :]), abs=1e-3)


def test_tied_tables_part_or_stay_as_in_peft(base, tmp_path):
    folder, model = base
    adapters = [save_trained(model, tmp_path / name, **own) for name, own in TYINGS.items()]
    edited = copy.deepcopy(model)  # as when new tokens' rows are set before training
    edited.lm_head.weight[IDS[:4]] += 0.3
    adapters.append(save_trained(edited, tmp_path / "edited", target_modules=["lm_head"]))
    assert_equal_peft(start(folder), adapters)


@pytest.mark.slow
def test_an_untied_head_keeps_its_own_rows(llm, reference, tmp_path):
    kinds = [KINDS["tokens"], KINDS["dora"], TYINGS["embeddings alone"]]
    assert_equal_peft(llm, [save_trained(reference, tmp_path / str(at), **own) for at, own in enumerate(kinds)])


@pytest.mark.parametrize(
    ("family", "config", "targets", "saved"),
    [
        ("GPT2", {}, ["c_fc", "c_proj", "wpe"], ["c_attn", "ln_f"]),
        ("Gemma3Text", {"head_dim": 8}, ["gate_proj", "embed_tokens"], ["q_norm"]),
        pytest.param("Phi3", {}, ["gate_up_proj", "o_proj"], ["qkv_proj"], marks=pytest.mark.slow),
        pytest.param("Mixtral", {"num_local_experts": 3}, ["q_proj"], ["gate"], marks=pytest.mark.slow),
        pytest.param("Gemma2", {"head_dim": 8}, ["up_proj", "lm_head"], ["norm"], marks=pytest.mark.slow),
    ],
    ids=["transposed", "scaled embeddings", "fused", "router", "fallback"],
)
def test_other_layouts_equal_peft(tmp_path, family, config, targets, saved):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**tiny.CONFIG | config, pad_token_id=0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(tmp_path)
    adapter = save_trained(model, tmp_path / "peft", target_modules=targets, modules_to_save=saved, use_dora=True)
    assert_equal_peft(start(tmp_path), [adapter, (None, model.requires_grad_(False))])


def test_an_unchanged_copy_of_the_tables_is_not_kept(llm, reference, tmp_path):
    bare, copied = (save_trained(reference, tmp_path / str(len(own)), **own)[0] for own in ({}, SAVES_TABLES))
    adapter = llm._engine.input_processor.adapters.load(copied)
    assert adapter.embedding is adapter.head is None
    run(llm, IDS, greedy(1), lora_request=bare)
    assert run(llm, IDS, greedy(1), lora_request=copied).num_cached_tokens == 16


@pytest.mark.slow
def test_a_variant_shares_the_matrices_that_it_leaves_and_goes_with_its_adapter(base, adapters):
    request, llm = adapters[3][0], start(base[0])
    run(llm, IDS, greedy(1), lora_request=request)
    store, runner = llm._engine.input_processor.adapters, llm._engine.runner
    variant = runner._tiles._variants.of(store.load(request).layers).loaded
    pairs = zip(variant.registry.matrices, runner.loaded.registry.matrices, strict=True)
    assert sum(own.matrix is not twin.matrix for own, twin in pairs) == 2  # one layer's two feed-forward matmuls
    model, variant = weakref.ref(variant.model), None
    store._known.clear()
    gc.collect()
    assert model() is None


@pytest.mark.parametrize("size", [tiny.VOCABULARY + 3, tiny.VOCABULARY - 3])
def test_a_resized_vocabulary_is_refused_by_name(llm, reference, tmp_path, size):
    model = copy.deepcopy(reference)
    model.resize_token_embeddings(size, mean_resizing=False)
    with pytest.raises(ValueError, match=f"resized vocabulary .{size} tokens"):
        run(llm, IDS, greedy(), lora_request=save_trained(model, tmp_path, **SAVES_TABLES)[0])


@pytest.mark.parametrize("name", ["stray", "model.embed_tokens.stray", "model.norm.bias", "model.norm.lora_E"])
def test_a_tensor_that_the_model_lacks_is_refused_by_name(base, adapters, tmp_path, name):
    weights = shutil.copytree(adapters[6][0].lora_path, tmp_path / "peft") / "adapter_model.safetensors"
    save_file(load_file(weights) | {f"base_model.model.{name}": torch.ones(tiny.WIDTH)}, weights)
    with pytest.raises(ValueError, match=name):
        run(start(base[0]), IDS, greedy(), lora_request=LoRARequest("stray", 1, weights.parent))


def test_an_adapter_that_memory_cannot_hold_is_refused(base, adapters, monkeypatch):
    llm = start(base[0])
    monkeypatch.setattr(machine, "available_memory", lambda: 1000)
    for request, _ in adapters[1:4]:
        with pytest.raises(ValueError, match="of memory is available"):
            run(llm, IDS, greedy(), lora_request=request)
