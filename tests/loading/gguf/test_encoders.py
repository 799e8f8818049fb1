"""ModernBERT, Nomic BERT and EmbeddingGemma from GGUF: against Transformers, and llama.cpp through its converter."""

import pytest
import sentence_transformers
import torch
import transformers
from sentence_transformers.sentence_transformer import modules
from torch.nn.functional import cosine_similarity
from torch.testing import assert_close

from tests.support import llama_cpp, tiny
from tests.support.encoders import CLOSE, NOMIC, PROMPTS, assert_equals_reference, encode, reference_states, save, start
from tests.support.families import edit_config
from tests.support.gguf_files import settings_of, tensors_of, write

IDS = [id % 300 for id in PROMPTS[3]]  # the converter cuts Gemma's table to its tokenizer


def test_a_modernbert_reranker(tmp_path):
    model = save(tmp_path, "modernbert", "sequence", classifier_pooling="cls", global_attn_every_n_layers=2)
    own = {"attention.sliding_window": 20, "attention.sliding_window_pattern": 2, "rope.freq_base_swa": 50.0}
    own |= {"attention.layer_norm_rms_epsilon": 1e-3, "classifier.pooling_type": 2}
    path = write(tmp_path / "model.gguf", settings_of(model, "modern-bert", own), tensors_of(model, "modern-bert"))
    assert_equals_reference(start(path), model, "sequence")


def test_embedding_gemma_with_and_without_its_dense_layers(tmp_path, caplog):
    model = save(tmp_path, "gemma3_text")
    own = {"attention.sliding_window": 20, "attention.sliding_window_pattern": 2, "pooling_type": 1}
    tensors = {
        name: (values + name.endswith("norm.weight"), kind)
        for name, (values, kind) in tensors_of(model, "gemma-embedding").items()
    }
    start(write(tmp_path / "bare.gguf", settings_of(model, "gemma-embedding", own), tensors))
    assert "no Dense layers" in caplog.text
    up, down = torch.randn(96, 64) * 0.1, torch.randn(64, 96) * 0.1
    own |= {"dense_2_feat_in": 64, "dense_2_feat_out": 96, "dense_3_feat_in": 96, "dense_3_feat_out": 64}
    tensors |= {"dense_2.weight": up.numpy(), "dense_3.weight": down.numpy()}
    llm = start(write(tmp_path / "model.gguf", settings_of(model, "gemma-embedding", own), tensors))
    expected = [down @ up @ states.mean(0) for states in reference_states(model)]
    assert_close(encode(llm, PROMPTS, "embed"), expected, **CLOSE)


def assert_blocks_keep_their_values(path):
    small = llama_cpp.quantise(path, "Q8_0")
    assert_close(encode(start(small), [IDS]), encode(start(llama_cpp.quantise(small, "F32")), [IDS]), **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize(("head", "pooling"), [("none", "cls"), ("sequence", "cls"), ("sequence", "mean")])
def test_modernbert_through_the_converter(tmp_path, head, pooling):
    model = save(tmp_path, "modernbert", head, classifier_pooling=pooling, layer_norm_eps=1e-3)
    llm = start(path := llama_cpp.convert(tmp_path, tmp_path / "gguf/model.gguf", pre="modern-bert"))
    assert_equals_reference(llm, model, head)
    assert_close(encode(llm, [IDS])[0], llama_cpp.embeddings(path, IDS), atol=1e-2, rtol=0)  # its GELU is a table
    assert_blocks_keep_their_values(path)


@pytest.mark.slow
def test_nomic_bert_through_the_converter(tmp_path):
    model = save(tmp_path, "nomic_bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "keep", "##er"]
    words += [f"word{index}" for index in range(len(words), tiny.VOCABULARY)]
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(words)})
    tokenizer.save_pretrained(tmp_path)
    published = NOMIC | {"vocab_size": tiny.VOCABULARY, "rotary_emb_base": 1000, "causal": False}
    published |= {"n_positions": 8192, "max_trained_positions": 2048, "rotary_emb_interleaved": False}
    edit_config(tmp_path, "id2label", "label2id", **published)
    llm = tiny.load(path := llama_cpp.convert(tmp_path, tmp_path / "gguf/model.gguf", pre="bert-bge"))
    assert_equals_reference(llm, model)
    assert_close(encode(llm, [IDS])[0], llama_cpp.embeddings(path, IDS), **CLOSE)
    assert llm.get_tokenizer().encode("The keeper sang") == tokenizer.encode("The keeper sang")
    assert_blocks_keep_their_values(path)


@pytest.mark.slow
def test_embedding_gemma_through_the_converter(tmp_path):
    save(tmp_path / "base", "gemma3_text", num_hidden_layers=7, layer_types=None, vocab_size=320)
    tiny.save_tokenizer(tmp_path / "base", tiny.byte_level_tokenizer(), pad_token="<unk>", chat_template=None)
    dense = [modules.Dense(*sizes, False, torch.nn.Identity()) for sizes in ((64, 96), (96, 64))]
    parts = [modules.Transformer(str(tmp_path / "base")), modules.Pooling(64), *dense, modules.Normalize()]
    sentence_transformers.SentenceTransformer(modules=parts, device="cpu").save(str(saved := tmp_path / "saved"))
    path = llama_cpp.convert(saved, tmp_path / "model.gguf", "--sentence-transformers-dense-modules")
    (found,) = encode(start(path), [IDS], "embed")
    assert_close(found, encode(start(saved), [IDS], "embed")[0], **CLOSE)
    assert_close(found, llama_cpp.embeddings(path, IDS, pooled=True), atol=1e-3, rtol=0)
    assert_blocks_keep_their_values(path)


@pytest.mark.slow
def test_the_real_modernbert_through_the_converter(tmp_path):
    llama_cpp.source()  # skips before the download
    tokenizer = transformers.AutoTokenizer.from_pretrained(name := "answerdotai/ModernBERT-base")
    tokenizer.save_pretrained(tmp_path)
    transformers.AutoModel.from_pretrained(name).save_pretrained(tmp_path)  # the converter takes no masked LM head
    llm = tiny.load(path := llama_cpp.convert(tmp_path, tmp_path / "gguf/model.gguf", pre="modern-bert"))
    for text in ("Paris is the [MASK] of France.", "Cafe\u0301   and 漢字\n\n|||IP_ADDRESS|||", tiny.STORY * 12):
        assert llm.get_tokenizer().encode(text) == (ids := tokenizer.encode(text))
        assert cosine_similarity(encode(llm, [ids])[0], llama_cpp.embeddings(path, ids)).min() > 0.999
    assert [id for id, _ in llm.get_tokenizer().pair_frame if id] == tokenizer([""], [""]).input_ids[0]
