"""Saved prompts and settings, language models as rerankers, and entities, against the libraries that define them."""

import json
import shutil

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules
from torch.testing import assert_close

from spanwise import PoolingParams
from tests.loading.test_adapter_classifiers import save_classifier
from tests.readouts.test_pooling import CLOSE, save, vectors
from tests.support import tiny
from tests.support.tiny import STORY, load

PROMPTS = {"query": "The weather: ", "document": "a book: "}
TEXTS = ["The keeper", "", STORY * 3]
QUERY, DOCUMENTS = "each night", ["The keeper climbed", "", STORY * 9]
PAIRS = [(QUERY, document) for document in DOCUMENTS]
SCORE_TEMPLATE = (
    "{% macro of(role) %}{{ messages | selectattr('role', 'eq', role) | map(attribute='content') | join }}"
    "{% endmacro %}<s>{{ of('system') }}|{{ of('query') }}|{{ of('document') }}</s> the weather:"
)
NAMED = {"architectures": ["LlamaForSequenceClassification"], "classifier_from_token": ["n", "y"]}
WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "the", "keep", "##er", "climb", "##ed", "stair", "##s", "."]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    save(path := tmp_path_factory.mktemp("encoder"))
    inputs = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
    tiny.save_tokenizer(path, tiny.byte_level_tokenizer(), pad_token="<unk>", chat_template=None, **inputs)
    return path


def decoder(folder, path, template):
    shutil.copytree(folder, path)
    (path / "chat_template.jinja").unlink()
    tiny.save_tokenizer(path, tiny.byte_level_tokenizer(), pad_token="<unk>", chat_template=template)
    return str(path)


def saved(reference, path):
    reference.save(str(path), create_model_card=False)
    return load(path)


def embedder(base, pooling, *after, transformer=None, **settings):
    first = modules.Transformer(str(base), max_seq_length=40, **transformer or {})
    return SentenceTransformer(modules=[first, pooling, *after], device="cpu", prompts=PROMPTS, **settings)


def scores(llm, *pair, **options):
    return [result.outputs.score for result in llm.score(*pair, use_tqdm=False, **options)]


def check_embeddings(llm, expected, texts=TEXTS, **options):
    assert_close(vectors(llm.embed(texts, truncate_prompt_tokens=-1, **options)), torch.tensor(expected), **CLOSE)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_saved_prompts(encoder, tmp_path, include_prompt):
    pooling = modules.Pooling(36, ("cls", "mean", "weightedmean", "lasttoken"), include_prompt)
    lengths = {"query_length": 30}
    reference = embedder(encoder, pooling, modules.Dropout(), transformer=lengths, default_prompt_name="query")
    llm = saved(reference, tmp_path)
    check_embeddings(llm, reference.encode(TEXTS))
    check_embeddings(llm, reference.encode(TEXTS), [PROMPTS["query"] + text for text in TEXTS])
    check_embeddings(llm, reference.encode(TEXTS, prompt=""), prompt_name="")
    check_embeddings(llm, reference.encode_document(TEXTS), pooling_params=PoolingParams(prompt_name="document"))
    check_embeddings(llm, reference.encode_query(TEXTS), input_type="search_query")
    check_embeddings(llm, reference.encode(TEXTS, prompt=""), input_type="clustering")
    for prompt, options in [("a", {"prompt_name": "x"}), ("a", {"input_type": "x"}), ([5], {"prompt_name": "query"})]:
        with pytest.raises(ValueError, match=next(iter(options))):
            llm.embed(prompt, **options)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_default_prompt_goes_before_what_is_embedded_and_not_before_an_adapters_pairs(encoder, tmp_path):
    llm = saved(embedder(encoder, modules.Pooling(36), default_prompt_name="query"), tmp_path)
    request, *_ = save_classifier(tmp_path, tmp_path / "adapter", "SEQ_CLS", 1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert llm.score("a", "b", lora_request=request)[0].prompt_token_ids == tokenizer("a", "b").input_ids
    (result,) = llm.embed({"prompt": "a", "multi_modal_data": {}}, lora_request=request)
    assert result.prompt_token_ids == tokenizer(PROMPTS["query"] + "a").input_ids


@pytest.mark.parametrize("similarity", ["cosine", "dot", "euclidean", "manhattan"])
def test_a_saved_width_and_similarity(encoder, tmp_path, similarity):
    settings = {"truncate_dim": 9, "similarity_fn_name": similarity}
    reference = embedder(encoder, modules.Pooling(36), modules.Normalize(), **settings)
    llm = saved(reference, tmp_path)
    check_embeddings(llm, reference.encode(TEXTS))
    expected = reference.similarity(reference.encode_query(QUERY), reference.encode_document(TEXTS[:2]))
    assert scores(llm, QUERY, TEXTS[:2], prompt_name="query") == pytest.approx(expected[0].tolist(), abs=1e-4)


def test_an_embedder_that_writes_texts_with_its_chat_template(folder, tmp_path):
    base, variables = decoder(folder, tmp_path / "base", tiny.TEMPLATE), {"add_generation_prompt": True}
    transformer = {"processing_kwargs": {"chat_template": variables}}
    reference = embedder(base, modules.Pooling(tiny.WIDTH, "lasttoken"), transformer=transformer)
    llm = saved(reference, tmp_path / "saved")
    check_embeddings(llm, reference.encode(TEXTS))
    check_embeddings(llm, reference.encode(TEXTS, prompt_name="query"), prompt_name="query")


def test_tokenizer_settings_and_an_empty_text_with_no_tokens(encoder, tmp_path):
    transformer = {
        "processing_kwargs": {"text": {"add_special_tokens": False, "max_length": 12}},
        "processor_kwargs": {"truncation_side": "left"},
    }
    reference = embedder(encoder, modules.Pooling(36), modules.Dense(36, 5), transformer=transformer)
    check_embeddings(saved(reference, tmp_path), reference.encode(TEXTS))


def test_other_saved_settings_are_refused_by_name(encoder, tmp_path):
    embedder(encoder, modules.Pooling(36), modules.Dense(36, 5)).save(str(tmp_path), create_model_card=False)
    transformer = "sentence_bert_config.json"
    for name, change, named in [
        (transformer, {"transformer_task": "fill-mask"}, "transformer_task"),
        (transformer, {"config_args": {"num_hidden_layers": 1}}, "num_hidden_layers"),
        (transformer, {"tokenizer_args": {"do_lower_case": True}}, "do_lower_case"),
        (transformer, {"processing_kwargs": {"text": {"padding": "max_length"}}}, "padding"),
        (transformer, {"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "pooler_output"),
        ("config_sentence_transformers.json", {"default_prompt_name": "absent"}, "default_prompt_name"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
    ]:
        original = (tmp_path / name).read_text()
        (tmp_path / name).write_text(json.dumps(json.loads(original) | change))
        with pytest.raises(ValueError, match=named):
            load(tmp_path)
        (tmp_path / name).write_text(original)


def test_a_cross_encoder_made_of_pooling_and_dense_modules(encoder, tmp_path):
    parts = [modules.Transformer(str(encoder)), modules.Pooling(36), modules.Dense(36, 1, module_output_name="scores")]
    reference = CrossEncoder(modules=parts, device="cpu", prompts=PROMPTS, default_prompt_name="query")
    llm = saved(reference, tmp_path)
    assert scores(llm, QUERY, DOCUMENTS[:2]) == pytest.approx(reference.predict(PAIRS[:2]).tolist(), abs=1e-4)
    with pytest.raises(ValueError, match="instruction"):
        llm.score("a", "b", instruction="Judge.")
    with pytest.raises(ValueError, match=r"Document 1: This model's maximum context length is 320 tokens"):
        llm.score("a", ["b", STORY * 40])


@pytest.mark.parametrize(("template", "false"), [(SCORE_TEMPLATE, 41), (None, None)], ids=["template", "plain"])
def test_a_logit_score_module(folder, tmp_path, template, false):
    base = decoder(folder, tmp_path / "base", template)
    parts = [modules.Transformer(base, transformer_task="text-generation", max_seq_length=60), LogitScore(40, false)]
    settings = {"prompts": PROMPTS, "default_prompt_name": "query", "activation_fn": torch.nn.Identity()}
    reference = CrossEncoder(modules=parts, device="cpu", **settings)
    llm = saved(reference, tmp_path / "saved")

    def check(pairs, documents, given, **options):
        expected = reference.predict(pairs, batch_size=1, **given).tolist()
        assert scores(llm, QUERY, documents, truncate_prompt_tokens=-1, **options) == pytest.approx(expected, abs=1e-4)

    check(PAIRS, DOCUMENTS, {})
    check(PAIRS, DOCUMENTS, {"prompt_name": "document"}, prompt_name="document")
    check([(QUERY, "The keeper")], STORY, {}, max_tokens_per_doc=len(llm.get_tokenizer().tokenize("The keeper")))
    check(PAIRS[:1], [llm.embed_tokens(DOCUMENTS[0], add_special_tokens=False)], {})
    if template:
        check(PAIRS, DOCUMENTS, {"prompt": "Judge."}, instruction="Judge.")


def test_classifier_from_token(folder, reference, tokenizer, tmp_path):
    def logits(text, add_special_tokens=True):
        ids = tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return reference(torch.tensor([ids])).logits[0, -1, tokenizer.convert_tokens_to_ids(["n", "y"])]

    def chance(*text):
        return pytest.approx([float(logits(*text).softmax(0)[1])], abs=1e-4)

    llm = load(folder, hf_overrides=NAMED | {"method": "from_2_way_softmax"})
    assert scores(llm, "The kee", "per") == chance("The keeper")
    cut = PoolingParams(extra_kwargs={"max_tokens_per_query": 1})
    assert scores(llm, "a book", "b", pooling_params=cut) == chance("ab")
    template = "{{ instruction }}:{{ messages[0].content }}/{{ messages[1].content }}"
    assert scores(llm, "a", "b", chat_template=template, instruction="Judge") == chance("Judge:a/b")
    with pytest.raises(ValueError, match="leaves out the message whose role is 'document'"):
        llm.score("a", "b", chat_template="{{ messages[0].content }}")
    own = load(decoder(folder, tmp_path / "own", SCORE_TEMPLATE), hf_overrides=NAMED)
    assert scores(own, "a", "b") == chance("<s>|a|b</s> the weather:", False)

    (result,) = load(folder, hf_overrides=NAMED | {"method": "no_post_processing"}).classify(STORY)
    assert result.outputs.probs == pytest.approx(logits(STORY).softmax(0).tolist(), abs=1e-4)
    for change in ({"method": "other"}, {"classifier_from_token": ["n", "no such token"]}):
        with pytest.raises(ValueError, match=next(iter(change))):
            load(folder, hf_overrides=NAMED | change)


def test_scoring_with_a_chat_model_warns(folder, tmp_path, caplog):
    llm = load(shutil.copytree(folder, tmp_path / "chat"))
    llm.score("a", "b")
    assert "cosine of its hidden states" in caplog.text
    with pytest.raises(ValueError, match="Document 0: This model's maximum"):
        llm.score("a", [STORY * 80, "b"])


def check_entities(llm, pipeline, texts):
    for strategy in ("none", "simple", "first", "average", "max"):
        results = llm.encode(texts, aggregation_strategy=strategy, truncate_prompt_tokens=-1, use_tqdm=False)
        for text, result in zip(texts, results, strict=True):
            expected = pipeline(text, aggregation_strategy=strategy)
            assert expected
            assert result.outputs.entities == [e | {"score": pytest.approx(e["score"], abs=1e-4)} for e in expected]


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
@pytest.mark.parametrize("pieces", ["words", "bytes"])
def test_entities_equal_the_pipelines(tmp_path, pieces):
    labels = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    reference = save(tmp_path, "bert", "token", id2label=dict(enumerate(labels)))
    if pieces == "words":
        words = transformers.BertTokenizer({word: at for at, word in enumerate(WORDS)}, model_max_length=320)
        words.save_pretrained(tmp_path)
    else:
        words = tiny.save_tokenizer(tmp_path, tiny.byte_level_tokenizer(), model_max_length=320)
    llm, text = load(tmp_path), "The keepers climbed  太 the stairs. Ünknown keeper"
    pipeline = transformers.pipeline("token-classification", reference, tokenizer=words, device="cpu")
    check_entities(llm, pipeline, [text, text * 30])

    encoding = words(text, return_offsets_mapping=True)
    plain, raw = (llm.encode(text, PoolingParams(use_activation=each))[0].outputs for each in (True, False))
    assert plain.labels == [labels[at] for at in reference(torch.tensor([encoding.input_ids])).logits[0].argmax(1)]
    assert [each or (0, 0) for each in plain.offsets] == encoding.offset_mapping
    assert [each["score"] for each in raw.entities] == pytest.approx([each["score"] for each in plain.entities])
    (ids,) = llm.encode(encoding.input_ids)
    assert (ids.outputs.labels, ids.outputs.entities) == (plain.labels, None)
    left = {"truncate_prompt_tokens": 6, "truncation_side": "left"}
    (ending,) = llm.encode(text * 999, tokenization_kwargs=left)
    assert max(end for _, end in filter(None, ending.outputs.offsets)) == 999 * len(text)


@pytest.mark.slow
def test_a_real_token_classifier():
    name = "dslim/bert-base-NER"
    texts = ["Wolfgang Schäuble flew from São Paulo to Ouagadougou for the UNHCR.", "Ada met Bob in 東京, Japan. " * 70]
    check_entities(load(name), transformers.pipeline("token-classification", name, device="cpu"), texts)
