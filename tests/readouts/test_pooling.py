"""Embeddings, classification and scoring, against Transformers and sentence-transformers."""

import asyncio
import json
import shutil

import pytest
import sentence_transformers
import torch
import transformers
from sentence_transformers.sentence_transformer import modules
from torch.nn.functional import normalize
from torch.testing import assert_close

from spanwise import AsyncEngineArgs, AsyncLLM, PoolerConfig, PoolingParams
from spanwise.engine.late_chunking import describe_chunks
from spanwise.pooling_params import LateChunkingParams
from spanwise.prompts.tokenizers.offsets import Piece
from tests.support import tiny
from tests.support.tiny import STORY, greedy, load, random_ids, run

PROMPTS = [random_ids(length, seed=length) for length in (1, 9, 70, 300)]
TEXTS = ["A flood closed the road.", "Ünïcode and 漢字 [MASK]", "The RIVER rose. " * 40]
MINILM, CROSS_ENCODER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
KINDS = {
    "Model": transformers.AutoModel,
    "sequence": transformers.AutoModelForSequenceClassification,
    "token": transformers.AutoModelForTokenClassification,
    "masked": transformers.AutoModelForMaskedLM,
}


def save(folder, family="bert", kind="Model", **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": tiny.VOCABULARY, "hidden_size": 36, "num_hidden_layers": 2, "num_attention_heads": 3}
    sizes |= {"hidden_dim" if family == "distilbert" else "intermediate_size": 50, "max_position_embeddings": 320}
    config = transformers.AutoConfig.for_model(family, **sizes, pad_token_id=1, initializer_range=0.2, **options)
    model = KINDS[kind].from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder)
    return model


def data(llm, prompts, task, **options):
    return [result.outputs.data for result in llm.encode(prompts, PoolingParams(task=task, **options), use_tqdm=False)]


def vectors(results):
    return torch.tensor([result.outputs.embedding for result in results])


@pytest.mark.parametrize("kernels", ["", "portable"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "distilbert", "llama"])
def test_each_family_and_head_equals_the_reference(tmp_path, monkeypatch, family, kind, kernels):
    monkeypatch.setenv("SPANWISE_KERNELS", kernels)
    reference = save(tmp_path, family, "Model" if (family, kind) == ("llama", "masked") else kind, num_labels=3)
    llm = load(tmp_path, skip_tokenizer_init=True, max_num_batched_tokens=80)
    states = [reference.base_model(torch.tensor([ids]))[0][0] for ids in PROMPTS]
    assert_close(data(llm, PROMPTS, "token_embed", use_activation=False), states, **CLOSE)
    pooled = torch.stack([rows[-1 if family == "llama" else 0] for rows in states])
    assert_close(vectors(llm.embed([llm.embed_tokens(ids) for ids in PROMPTS])), normalize(pooled), **CLOSE)
    if kind in ("sequence", "token"):
        task = "classify" if kind == "sequence" else "token_classify"
        logits = [reference(torch.tensor([ids])).logits[0] for ids in PROMPTS]
        assert_close(data(llm, PROMPTS, task, use_activation=False), logits, **CLOSE)
        assert_close(data(llm, PROMPTS, task), [values.softmax(-1) for values in logits], **CLOSE)
    with pytest.raises(ValueError, match="cannot generate"):
        llm.generate(PROMPTS[0])


@pytest.mark.native
@pytest.mark.parametrize(("family", "dtype"), [("bert", "auto"), ("bert", "bfloat16"), ("llama", "auto")])
def test_results_are_bit_identical(tmp_path, monkeypatch, family, dtype):
    save(tmp_path, family, "sequence")
    options = {"skip_tokenizer_init": True, "pooler_config": {"pooling_type": "MEAN"}, "dtype": dtype}
    llm = load(tmp_path, enable_prefix_caching=False, enforce_eager=True, **options)
    alone = {task: [data(llm, [ids], task)[0] for ids in PROMPTS] for task in ("embed", "classify", "token_embed")}
    for threads, budget in ((1, 1000), (3, 7)):
        monkeypatch.setenv("SPANWISE_NUM_THREADS", str(threads))
        llm = load(tmp_path, max_num_batched_tokens=budget, **options)
        for task, expected in alone.items():
            assert_close(data(llm, PROMPTS * 2, task), expected * 2, atol=0, rtol=0)


def test_a_generative_model_embeds_from_its_prefix_cache(llm, reference):
    run(llm, PROMPTS[2], greedy())
    (result,) = llm.embed(PROMPTS[2])
    assert result.num_cached_tokens == 64
    assert_close(vectors([result]), normalize(reference.model(torch.tensor([PROMPTS[2]]))[0][:, -1]), **CLOSE)


def test_a_reward_head_scores_every_position(tmp_path):
    reference = save(tmp_path, "llama", "sequence", num_labels=1)
    llm = load(tmp_path, skip_tokenizer_init=True, pooler_config=PoolerConfig(use_activation=False))
    for ids, result in zip(PROMPTS, llm.reward(PROMPTS), strict=True):
        assert_close(result.outputs.data, reference.score(reference.model(torch.tensor([ids]))[0][0]), **CLOSE)


def test_many_labels_may_hold_at_once(tmp_path):
    reference = save(tmp_path, "bert", "sequence", num_labels=3, problem_type="multi_label_classification")
    (result,) = load(tmp_path, skip_tokenizer_init=True).classify(PROMPTS[1])
    assert result.outputs.probs == pytest.approx(
        reference(torch.tensor([PROMPTS[1]])).logits[0].sigmoid().tolist(), abs=1e-4
    )


@pytest.mark.parametrize(
    ("mode", "after"),
    [
        ("cls", []),
        ("lasttoken", ["normalize"]),
        (("max", "weightedmean", "mean_sqrt_len_tokens"), ["dense", "normalize"]),
        ("mean", ["dense"]),
    ],
    ids=str,
)
def test_a_sentence_transformers_checkpoint_keeps_its_own_settings(tmp_path, mode, after):
    save(tmp_path / "base")
    tiny.save_tokenizer(tmp_path / "base", tiny.byte_level_tokenizer(), pad_token="<unk>", chat_template=None)
    pooling = modules.Pooling(36, pooling_mode=mode)
    extras = {"dense": modules.Dense(pooling.get_embedding_dimension(), 10), "normalize": modules.Normalize()}
    parts = [modules.Transformer(str(tmp_path / "base"), max_seq_length=20), pooling, *(extras[name] for name in after)]
    reference = sentence_transformers.SentenceTransformer(modules=parts, device="cpu")
    reference.save(str(tmp_path / "saved"), create_model_card=False)
    llm, texts = load(tmp_path / "saved"), ["The keeper", STORY * 3]
    expected = reference.encode(texts, convert_to_tensor=True)
    assert_close(vectors(llm.embed(texts, truncate_prompt_tokens=-1)), expected, **CLOSE)
    with pytest.raises(ValueError, match="maximum context length is 20 tokens"):
        llm.embed(texts)

    listing = tmp_path / "saved" / "modules.json"
    listing.write_text(json.dumps([*json.loads(listing.read_text()), {"type": "their.Module", "path": ""}]))
    with pytest.raises(ValueError, match=r"their\.Module"):
        load(tmp_path / "saved")


@pytest.mark.parametrize("name", [MINILM, "intfloat/e5-small-v2"])
def test_real_embedders(name):
    reference, llm = sentence_transformers.SentenceTransformer(name, device="cpu"), load(name)
    texts = [*TEXTS, "river " * 600]
    expected = reference.encode(texts, convert_to_tensor=True)
    assert_close(vectors(llm.embed(texts, truncate_prompt_tokens=-1)), expected, **CLOSE)
    assert [r.outputs.score for r in llm.score(TEXTS[0], TEXTS, priority=[2, 1, 0])] == pytest.approx(
        (expected[:3] @ expected[0]).tolist(), abs=1e-4
    )


def test_only_bfloat16_rounds_a_float32_encoder_and_it_stays_close():
    engines = [load(MINILM, dtype=dtype) for dtype in ("float32", "auto", "bfloat16")]
    exact, default, rounded = (vectors(llm.embed(TEXTS)) for llm in engines)
    assert torch.equal(default, exact)
    assert torch.equal(rounded, exact) != engines[2]._engine.runner.loaded.kernels.all_bfloat16
    assert torch.cosine_similarity(rounded, exact).min() > 0.9999


def test_a_real_cross_encoder_on_text_embeddings_and_long_pairs():
    reference, llm = sentence_transformers.CrossEncoder(CROSS_ENCODER, device="cpu"), load(CROSS_ENCODER)
    pairs = [("Why is the road closed?", text) for text in TEXTS] + [("a " * 400, "b " * 300), ("a " * 9, "b " * 600)]
    expected = reference.predict(pairs).tolist()
    queries, documents = map(list, zip(*pairs, strict=True))
    documents[0] = llm.embed_tokens(documents[0], add_special_tokens=False)
    assert [r.outputs.score for r in llm.score(queries, documents, truncate_prompt_tokens=-1)] == pytest.approx(
        expected, abs=1e-3
    )
    with pytest.raises(ValueError, match="2 queries"):
        llm.score(queries[:2], documents)


def test_a_real_classifier_whose_tokenizer_is_a_word_list():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    reference, tokenizer = KINDS["sequence"].from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    llm = load(name)
    for text, result in zip(TEXTS, llm.classify(TEXTS), strict=True):
        assert result.prompt_token_ids == tokenizer.encode(text)
        expected = reference(torch.tensor([result.prompt_token_ids])).logits[0].softmax(0)
        assert result.outputs.probs == pytest.approx(expected.tolist(), abs=1e-4)
    with pytest.raises(ValueError, match="2 labels"):
        llm.score("a", "b")


def test_robertas_older_tokenizer_files_and_its_pairs(tmp_path):
    reference = save(tmp_path, "roberta", "sequence", num_labels=1, type_vocab_size=1)
    tiny.byte_level_tokenizer().model.save(str(tmp_path))
    tokenizer = transformers.RobertaTokenizer.from_pretrained(tmp_path)
    (result,) = load(tmp_path).score("The keeper", " wrote 水")
    assert result.prompt_token_ids == tokenizer("The keeper", " wrote 水").input_ids
    assert result.prompt_token_ids.count(tiny.EOS) == 3
    positions = torch.arange(len(result.prompt_token_ids))[None] + 2  # this vocabulary's <s> is the padding id
    expected = reference(torch.tensor([result.prompt_token_ids]), position_ids=positions).logits.sigmoid()
    assert result.outputs.score == pytest.approx(float(expected), abs=1e-4)


def test_late_interaction_sums_each_query_tokens_best_match(folder):
    llm = load(folder, pooler_config={"task": "token_embed"})
    query, document = data(llm, PROMPTS[1:3], "token_embed")
    assert llm.score(PROMPTS[1], PROMPTS[2])[0].outputs.score == pytest.approx(
        float((query @ document.T).amax(1).sum())
    )


def test_only_a_matryoshka_model_is_shortened(folder, llm):
    whole = data(llm, [STORY], "embed")[0]
    nested = load(folder, hf_overrides={"matryoshka_dimensions": [8, 16]})
    assert_close(data(nested, [STORY], "embed", dimensions=8)[0], normalize(whole[:8], dim=0))
    for engine, size in ((llm, 8), (nested, 9)):
        with pytest.raises(ValueError, match="dimensions"):
            data(engine, [STORY], "embed", dimensions=size)


def test_tasks_that_the_model_lacks_are_refused(llm, folder, tmp_path):
    for refused in (lambda: llm.classify("a"), lambda: llm.reward("a"), lambda: llm.encode("a", pooling_task="plugin")):
        with pytest.raises(ValueError, match="use one of embed, token_embed"):
            refused()
    with pytest.raises(ValueError, match="task"):
        llm.embed("a", pooling_params=PoolingParams(task="classify"))
    with pytest.raises(ValueError, match="pooling_type"):
        load(folder, pooler_config={"pooling_type": "STEP"})
    save(tmp_path)
    with pytest.raises(ValueError, match="position_embedding_type"):
        load(tmp_path, hf_overrides={"position_embedding_type": "relative_key"})


def test_async_encoding_shares_steps_with_generation(folder, llm, tmp_path):
    engine = AsyncLLM(AsyncEngineArgs(shutil.copytree(folder, tmp_path / "model"), dtype="float32"))

    async def main():
        streams = engine.encode(STORY, PoolingParams(task="embed"), "a"), engine.generate(STORY, greedy(1), "b")
        return await asyncio.gather(*map(anext, streams))

    pooled, generated = asyncio.run(main())
    engine.shutdown()
    assert_close(pooled.outputs.data, data(llm, [STORY], "embed")[0])
    assert generated.outputs == run(llm, STORY, greedy(1)).outputs


def test_late_chunks_are_means_of_a_whole_documents_states_and_know_their_text():
    llm, text, reference = (
        load(MINILM),
        "The RIVER rose, and a café flooded.",
        sentence_transformers.SentenceTransformer(MINILM),
    )
    params, states = (
        PoolingParams(late_chunking_params=LateChunkingParams(5)),
        reference.encode(text, output_value="token_embeddings"),
    )
    (result,) = llm.embed(text, pooling_params=params, use_tqdm=False)
    assert_close(result.outputs.data, normalize(torch.stack([rows.mean(0) for rows in states.split(5)])), **CLOSE)
    assert [
        (own.token_range, own.char_range and text[slice(*own.char_range)]) for own in result.late_chunking.chunks
    ] == [
        ((0, 5), "The RIVER rose,"),
        ((5, 10), "and a café flooded."),
        ((10, 11), None),
    ]
    with pytest.raises(ValueError, match="is only for the token_embed task"):
        llm.encode(text, params, pooling_task="embed")


def test_late_chunks_leave_out_a_saved_prompts_characters():
    pieces = [None, *(Piece("", start, end, False) for start, end in [(0, 5), (5, 6), (6, 9), (10, 12)])]
    assert [own.char_range for own in describe_chunks(5, 3, pieces, len("query: ")).chunks] == [None, (0, 5)]
