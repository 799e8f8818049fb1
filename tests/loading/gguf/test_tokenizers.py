"""Tokenizers from GGUF metadata, against SentencePiece and Transformers."""

import random
from pathlib import Path

import pytest
import tokenizers
import transformers
from sentencepiece import sentencepiece_model_pb2
from transformers.convert_slow_tokenizer import TikTokenConverter

from spanwise.engine.detokenizer import Detokenizer
from spanwise.prompts.tokenizers.gguf import GgufTokenizer
from spanwise.prompts.tokenizers.splitting import SPLITTINGS
from tests.prompts.test_sentencepiece import texts, train
from tests.support.gguf_files import prefixed, vocabulary_of
from tests.support.tiny import SMOL

WORDS = "The keeper's I'LL camelCase HTTPServer 1234567 3.14 / ?! 太阳 🌊 é e\u0301 नमस्ते"
PARTS = [*WORDS.split(), " ", "  ", "\n", "\r\n"]
TEXTS = ["".join(random.Random(seed).choices(PARTS, k=10)) for seed in range(200)]


def build(keys, architecture="llama"):
    metadata = {key: value for key, value in keys.items() if value is not None}
    return GgufTokenizer(Path("model.gguf"), metadata | {"general.architecture": architecture})


def keys_of(pieces, **own):
    saved = sentencepiece_model_pb2.ModelProto.FromString(pieces.serialized_model_proto())
    keys = {
        "model": "llama" if saved.trainer_spec.model_type == 2 else "t5",
        "tokens": [piece.piece for piece in saved.pieces],
        "scores": [piece.score for piece in saved.pieces],
        "token_type": [piece.type for piece in saved.pieces],
        "add_space_prefix": saved.normalizer_spec.add_dummy_prefix,
        "remove_extra_whitespaces": saved.normalizer_spec.remove_extra_whitespaces,
        "precompiled_charsmap": list(saved.normalizer_spec.precompiled_charsmap),
    }
    return keys | own


def test_a_real_byte_level_vocabulary():
    smol = transformers.PreTrainedTokenizerFast.from_pretrained(SMOL)  # its own class would drop the digits' split
    own = build(vocabulary_of(smol, "smollm", len(smol)))
    for text in [*TEXTS, "a<|im_end|> b"]:
        assert own.encode(text) == (ids := smol.encode(text))
        assert own.decode(ids, skip_special_tokens=True) == smol.decode(ids, skip_special_tokens=True)


def splitter(pattern):
    return tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")


@pytest.mark.parametrize(
    ("pre", "reference"),
    [
        ("gpt-2", lambda: transformers.GPT2Tokenizer().backend_tokenizer.pre_tokenizer),
        ("qwen2", lambda: transformers.Qwen2Tokenizer().backend_tokenizer.pre_tokenizer),
        ("qwen35", lambda: transformers.Qwen3_5Tokenizer().backend_tokenizer.pre_tokenizer),
        ("llama-bpe", lambda: splitter(TikTokenConverter().pattern)),
    ],
)
def test_patterns_split_where_those_of_transformers_do(pre, reference):
    own, reference = SPLITTINGS[pre].pre_tokenizer(), reference()
    for text in TEXTS:
        assert [place for _, place in own.pre_tokenize_str(text)] == [
            place for _, place in reference.pre_tokenize_str(text)
        ]


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-4o", ["camel", "Case's", " ", "123", "4", "?/\n"]),
        ("tekken", ["camel", "Case", "'s", " ", *"1234", "?/\n"]),
    ],
)
def test_patterns_that_split_at_capitals(pre, words):
    places = SPLITTINGS[pre].pre_tokenizer().pre_tokenize_str(text := "".join(words))
    assert [text[start:stop] for _, (start, stop) in places] == words


def test_a_patterns_defaults_yield_to_the_file():
    keys = {
        "model": "gpt2",
        "tokens": ["<s>", "a", "b", "ab", "Ã", "©", "e", "Ì", "ģ"],
        "merges": [],
        "bos_token_id": 0,
    }

    def ids(text, **own):
        return build(prefixed(keys | own)).encode(text)

    assert ids("ab", pre="llama-bpe") == [0, 3]
    assert ids("ab", pre="llama-bpe", add_bos_token=False, add_eos_token=True, eos_token_id=0) == [3, 0]
    assert ids("ab", pre="dbrx") == [1, 2]
    assert ids("e\u0301", pre="qwen2") == [4, 5]
    assert ids("e\u0301", pre="qwen2", **{"normalizer.nfc": False}) == [6, 7, 8]


def test_added_tokens_match_whole_and_only_control_ones_are_hidden():
    tokens, kinds = ["a", "<", "<|end|>", "<think>", "[PAD4]"], [1, 1, 3, 4, 5]
    own = build(prefixed({"model": "gpt2", "pre": "qwen2", "tokens": tokens, "token_type": kinds, "merges": []}))
    assert own.encode("<<think>a<|end|>") == [1, 3, 0, 2]
    assert own.decode([3, 0, 2, 4], skip_special_tokens=True) == "<think>a"
    assert Detokenizer(own).control_ids() == {"<|end|>": 2, "<think>": 3}


@pytest.mark.parametrize("kind", ["llama", "gemma", "unigram with bytes"])
def test_sentencepiece_vocabularies(tmp_path, kind):
    keys = keys_of(reference := train(tmp_path, kind))
    pieces = zip(keys["tokens"], keys["token_type"], strict=True)
    keys["tokens"] = [text.replace("▁", " ") if own == 4 else text for text, own in pieces]  # as the converter does
    own = build(prefixed(keys))
    for text in texts():
        assert own.encode(text, add_special_tokens=False) == (ids := reference.encode(text))
        assert own.decode(ids) == reference.decode(ids)
    assert own.frame == (([], [1]) if "unigram" in kind else ([1], []))


def test_with_no_scores_the_ids_order_the_merges(tmp_path):
    keys = keys_of(reference := train(tmp_path, "llama"))
    own = build(prefixed(keys | {"scores": [-1000.0] * len(keys["tokens"])}))
    assert [own.encode(text)[1:] for text in texts()] == reference.encode(texts())


def test_the_space_after_a_special_token(tmp_path):
    keys = keys_of(train(tmp_path, "llama"))

    def spelt(text, architecture="llama", **own):
        return "".join(build(prefixed(keys | own), architecture).tokenize(text))

    schemes = ({}, *({"metaspace.prepend_scheme": scheme} for scheme in ("first", "never")))
    assert [spelt("the</s>the", **own) for own in schemes] == ["▁the</s>▁the", "▁the</s>the", "the</s>the"]
    assert spelt("</s>\nthe") == "</s>▁<0x0A>the"
    phi3 = build(prefixed(keys), "phi3")
    assert phi3.encode("</s>\nthe") == phi3.encode("</s>the")


def test_merges_over_spaced_text():
    keys = {"model": "gemma4", "tokens": ["<unk>", "<bos>", "<0x62>", "▁", "a", "▁a"], "token_type": [2, 3, 6, 1, 1, 1]}
    own = build(prefixed(keys | {"merges": ["▁ a"], "bos_token_id": 1}))
    assert (own.encode("a ab"), own.decode([5, 2])) == ([1, 4, 5, 2], " ab")


def test_a_unigram_encoder_frames_pairs_as_roberta_does(tmp_path):
    keys = keys_of(reference := train(tmp_path, "unigram"), bos_token_id=1, eos_token_id=2)
    own = build(prefixed(keys), "bert")
    for text in (text for text in texts() if "<b>" not in text):
        assert own.encode(text) == [1, *reference.encode(text), 2]
    assert own.pair_frame == [(1, 0), (None, 0), (2, 0), (2, 0), (None, 0), (2, 0)]


@pytest.mark.parametrize("lower_case", [True, False])
def test_word_pieces(lower_case):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "The", "keep", "##er", "'", "s", "e", "é", "太", "#"]
    reference = transformers.BertTokenizer({piece: id for id, piece in enumerate(pieces)}, do_lower_case=lower_case)
    tokens = pieces[:5] + [piece[2:] if piece.startswith("##") else f"▁{piece}" for piece in pieces[5:]]
    keys = {"model": "bert", "tokens": tokens, "token_type": [3] * 5 + [1] * 10}
    own = build(prefixed(keys | {"normalizer.lowercase": None if lower_case else False}), "bert")
    for text in [*TEXTS, "The keeper's é ## [MASK]"]:
        assert own.encode(text) == reference.encode(text)
    assert own.pair_frame == [(2, 0), (None, 0), (3, 0), (None, 1), (3, 1)]
