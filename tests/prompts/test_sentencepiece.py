"""A `tokenizer.model` alone, against the sentencepiece library."""

import io
import json
import random

import pytest
import sentencepiece
import transformers
from hypothesis import given
from hypothesis import strategies as st

from spanwise.prompts.tokenizers.merges import merges_by_score
from spanwise.prompts.tokenizers.tokenizer import Tokenizer
from tests.support.tiny import STORY, TEMPLATE, greedy, load

VERBATIM = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "byte_fallback": True}
KINDS = {
    "llama": VERBATIM | {"model_type": "bpe", "vocab_size": 320, "allow_whitespace_only_pieces": True},
    "gemma": VERBATIM
    | {"model_type": "bpe", "vocab_size": 320, "add_dummy_prefix": False}
    | {"user_defined_symbols": ["<b>", "\n", "\n\n", "▁▁", "[UNUSED_0]"]},
    "bpe": {"model_type": "bpe", "vocab_size": 70, "user_defined_symbols": ["<b>"]},
    "unigram": {"model_type": "unigram", "vocab_size": 50, "user_defined_symbols": ["<b>"]},
    "unigram with bytes": VERBATIM | {"model_type": "unigram", "vocab_size": 305},
}
PARTS = [*STORY.split(), " ", " ", "   ", "\n", "\t", "<b>", "太阳", "🌊", "ﬁ", "１2", "é", "x<0x41>"]


def train(folder, kind, **config):
    model, lines = io.BytesIO(), [STORY, "    the  weather in 太阳 12 <0x4>", STORY.title()] * 3
    options = {"hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1} | KINDS[kind]
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=model, **options)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def texts(count=300):
    chance = random.Random(0)
    return ["".join(chance.choices(PARTS, k=chance.randrange(12))) for _ in range(count)]


@pytest.mark.parametrize("kind", KINDS)
def test_ids_and_text_equal_the_library(tmp_path, kind):
    reference, tokenizer = train(tmp_path, kind), Tokenizer(tmp_path)
    assert len(tokenizer) == reference.vocab_size()
    for text in texts():
        ids = reference.encode(text)
        assert tokenizer.encode(text) == [reference.bos_id(), *ids], text
        if reference.unk_id() not in ids:
            assert tokenizer.decode([reference.bos_id(), *ids], skip_special_tokens=True) == reference.decode(ids)


@pytest.mark.parametrize("legacy", [False, True])
def test_llama_spaces_its_text_as_transformers_does(tmp_path, legacy):
    train(tmp_path, "llama", tokenizer_class="LlamaTokenizer", legacy=legacy, add_bos_token=True)
    reference, tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path), Tokenizer(tmp_path)
    for text in ["The keeper</s>the book <s> a", *texts(30)]:
        assert tokenizer.encode(text, False) == reference.encode(text, add_special_tokens=False)


def test_added_tokens_keep_their_ids(tmp_path):
    reference = train(tmp_path, "gemma")
    unused, size = reference.piece_to_id("[UNUSED_0]"), reference.vocab_size()
    added = {unused: {"content": "<|im_end|>", "special": True}, size: {"content": "<tool>", "rstrip": True}}
    train(tmp_path, "gemma", added_tokens_decoder=added, add_bos_token=False, add_eos_token=True, pad_token="<pad>")
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<pad>": size + 1}))
    tokenizer, the = Tokenizer(tmp_path), reference.encode("the")
    ids = tokenizer.encode("the<|im_end|><tool>  the<pad>")
    assert ids == [*the, unused, size, *the, size + 1, reference.eos_id()]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "the<tool>the"
    assert (tokenizer.eos_token, tokenizer.pad_token_id) == ("</s>", size + 1)


def test_a_chat_has_one_bos(folder, tmp_path):
    reference = train(tmp_path, "gemma", chat_template=TEMPLATE)
    (result,) = load(folder, tokenizer=tmp_path).chat([{"role": "user", "content": "the"}], greedy(1), use_tqdm=False)
    assert result.prompt_token_ids == [1, *reference.encode("[user] the"), 2, *reference.encode("[assistant] ")]


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_cut_off_model_is_named(tmp_path, kept):
    data = train(tmp_path, "llama").serialized_model_proto()
    (tmp_path / "tokenizer.model").write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(ValueError, match=r"tokenizer\.model is cut off"):
        Tokenizer(tmp_path)


@given(st.dictionaries(st.text("a\0🌊", max_size=4), st.integers(-3, 0)))
def test_every_split_of_a_piece_is_a_merge(scores):
    splits = [(piece[:at], piece[at:]) for piece in scores for at in range(1, len(piece))]
    merges = [pair for pair in splits if set(pair) <= scores.keys()]
    assert merges_by_score(scores) == sorted(merges, key=lambda pair: (-scores["".join(pair)], -len(pair[0])))
