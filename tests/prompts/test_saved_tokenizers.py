"""Tokenizers as they are saved, against AutoTokenizer on the same folder."""

import functools
import json

import pytest
import tokenizers
import transformers
from tokenizers import models, normalizers, pre_tokenizers

from spanwise.core.errors import CheckpointError
from spanwise.prompts.tokenizers.tokenizer import Tokenizer
from tests.prompts.test_sentencepiece import train
from tests.support import tiny

TEXTS = ["The keeper's  1234 e\u0301 太阳 .\n\n", " the book", "a<x> b <y>c</s> The<|endoftext|>[SEP]<X> <mask> [MASK]"]
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "The", "the", "keep", "##er", "é", "e", "太", "太阳", "."]
SIZE = 325  # of the byte-level vocabulary


def write(folder, **files):
    for stem, content in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))


@functools.cache
def byte_level():
    saved = json.loads(tiny.byte_level_tokenizer().to_str())
    vocabulary = saved["model"]["vocab"]
    for token in ("<|endoftext|>", "<|padding|>", "<pad>", "<mask>", "12"):
        vocabulary[token] = len(vocabulary)
    while len(vocabulary) < SIZE:
        vocabulary[f"<{len(vocabulary)}>"] = len(vocabulary)
    saved["model"]["merges"].append(["1", "2"])
    return json.dumps(saved)


def save_merges(folder):
    tokenizers.Tokenizer.from_str(byte_level()).model.save(str(folder))


def save_whole(folder):
    (folder / "tokenizer.json").write_text(byte_level())


def assert_same(folder):
    tokenizer, reference = Tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert tokenizer.special_tokens_map == reference.special_tokens_map
    assert (len(tokenizer), tokenizer.model_max_length) == (len(reference), reference.model_max_length)
    for text in TEXTS:
        ids = reference.encode(text)
        assert tokenizer.encode(text) == ids, text
        cut = {"truncation": True, "max_length": 4}
        assert tokenizer.encode(text, **cut) == reference.encode(text, **cut)
        assert tokenizer.decode(ids, skip_special_tokens=True) == reference.decode(ids, skip_special_tokens=True)
    return tokenizer, reference


ADDED = {SIZE: {"content": "<x>", "special": True, "rstrip": True}, SIZE + 1: {"content": "<y>", "lstrip": True}}
SIDE_FILES = {
    "listed": {"tokenizer_config": {"added_tokens_decoder": ADDED}},
    "reflagged": {"tokenizer_config": {"added_tokens_decoder": {2: {"content": "</s>", "rstrip": True}}}},
    "older": {"added_tokens": {"<y>": SIZE + 1, "<x>": SIZE}, "special_tokens_map": {"eos_token": "<x>"}},
    "the map wins": {
        "tokenizer_config": {"eos_token": "</s>"},
        "special_tokens_map": {"eos_token": {"content": "<x>"}, "additional_special_tokens": ["<y>"]},
    },
    "the list replaces the older files": {
        "tokenizer_config": {"added_tokens_decoder": {}, "eos_token": "</s>"},
        "special_tokens_map": {"eos_token": "<x>"},
        "added_tokens": {"<y>": SIZE},
    },
    "unnamed": {"tokenizer_config": {"extra_special_tokens": ["<y>", "<x>"]}},
    "named": {"tokenizer_config": {"extra_special_tokens": {"opening": "<x>"}, "image_token": "<y>"}},
    "split": {"tokenizer_config": {"split_special_tokens": True, "added_tokens_decoder": ADDED}},
    "from the left": {"tokenizer_config": {"truncation_side": "left", "max_len": 9}},
    "framed": {"tokenizer_config": {"bos_token": "<s>", "add_bos_token": True, "add_eos_token": True}},
    "spaced": {"tokenizer_config": {"add_prefix_space": True}},
}


@pytest.mark.parametrize("case", SIDE_FILES)
@pytest.mark.parametrize(
    ("save", "name"),
    [(save_whole, "TokenizersBackend"), (save_whole, "GPT2Tokenizer"), (save_merges, "Qwen2TokenizerFast")],
)
def test_side_files_count_as_in_transformers(tmp_path, save, name, case):
    save(tmp_path)
    files = SIDE_FILES[case]
    settings = {"tokenizer_class": name} | files.get("tokenizer_config", {})
    if name == "GPT2Tokenizer" and "added_tokens_decoder" in settings:  # such a list is whole
        own = {id: {"content": text, "special": True} for id, text in enumerate(("<unk>", "<s>", "</s>"))}
        settings["added_tokens_decoder"] = own | settings["added_tokens_decoder"]
    write(tmp_path, **files | {"tokenizer_config": settings})
    assert_same(tmp_path)


@pytest.mark.parametrize("model_type", ["gpt2", "opt", "qwen2", "qwen3", "gpt_neox", "roberta"])
def test_the_model_type_says_how_vocabulary_and_merges_are_read(tmp_path, model_type):
    save_merges(tmp_path)
    write(tmp_path, config={"model_type": model_type})
    assert_same(tmp_path)


@pytest.mark.parametrize("name", ["CodeGen", "Cohere", "Bart"])
def test_the_class_says_how_vocabulary_and_merges_are_read(tmp_path, name):
    save_merges(tmp_path)
    tokens = dict.fromkeys(("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token"), "</s>")
    write(tmp_path, tokenizer_config={"tokenizer_class": f"{name}Tokenizer", "mask_token": "<mask>", **tokens})
    assert_same(tmp_path)


def test_a_reserved_token_may_be_renamed_in_the_list(tmp_path):
    backend = tokenizers.Tokenizer.from_str(byte_level())
    backend.add_special_tokens(["<reserved>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    listed = {id: token.__getstate__() for id, token in backend.get_added_tokens_decoder().items()} | ADDED
    write(tmp_path, tokenizer_config={"tokenizer_class": "GPT2Tokenizer", "added_tokens_decoder": listed})
    assert assert_same(tmp_path)[0].encode("<x>") == [SIZE]


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_lower_case": False, "tokenize_chinese_chars": False},
        {"strip_accents": False, "truncation_side": "left", "clean_up_tokenization_spaces": True},
        {"cls_token": "[MASK]", "sep_token": ".", "unk_token": "[PAD]", "extra_special_tokens": ["<x>"]},
        {"added_tokens_decoder": {len(PIECES): {"content": "<x>"}}},
        {"model_input_names": ["input_ids", "attention_mask"]},
    ],
    ids=str,
)
def test_word_pieces_follow_their_settings(tmp_path, whole, settings):
    if whole:
        ids = {piece: id for id, piece in enumerate(PIECES)}
        saved = transformers.BertTokenizer(ids, unk_token=settings.get("unk_token", "[UNK]"), cls_token="[MASK]")
        saved.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    else:
        (tmp_path / "vocab.txt").write_text("\n".join(PIECES) + "\n")
    write(tmp_path, config={"model_type": "bert"}, tokenizer_config=settings)
    tokenizer, reference = assert_same(tmp_path)
    pair = reference("the", "the")
    assert [segment for _, segment in tokenizer.pair_frame] == pair.get("token_type_ids", [0] * 5)


@pytest.mark.parametrize("model_type", ["llama", "phi3", "mistral"])
@pytest.mark.parametrize("has_prefix", [True, False])
def test_llamas_spacing_applies_only_where_transformers_believes_the_class(tmp_path, model_type, has_prefix):
    tiny.sentencepiece_tokenizer().save(str(tmp_path / "tokenizer.json"))
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_prefix_space": has_prefix, **tokens}
    write(tmp_path, config={"model_type": model_type}, tokenizer_config=settings)
    assert_same(tmp_path)


def test_xlm_roberta_loads_from_its_sentencepiece_model(tmp_path):
    train(tmp_path, "unigram with bytes")
    (tmp_path / "tokenizer.model").rename(tmp_path / "sentencepiece.bpe.model")
    write(tmp_path, config={"model_type": "xlm-roberta"})
    assert_same(tmp_path)


@pytest.mark.slow
def test_mistrals_pattern_is_mended_on_request(tmp_path):
    vocabulary = {piece: id for id, piece in enumerate(["'", "T", "'T", *map(str, range(100_000))])}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [("'", "T")]))
    steps = [pre_tokenizers.Split("'", "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, config={"model_type": "mistral"}, tokenizer_config={"fix_mistral_regex": True})
    assert Tokenizer(tmp_path).encode("'T") == transformers.AutoTokenizer.from_pretrained(tmp_path).encode("'T") == [2]


def test_templates_see_named_tokens_and_come_from_every_file(tmp_path):
    templates = {"default": "{{ image_token }}{{ eos_token }}", "tool_use": "tools", "rag": "documents"}
    response = {"start_anchor": "[assistant]", "fields": {"content": {}}}
    options = {"chat_template": templates, "extra_special_tokens": {"image_token": "<x>"}}
    tiny.save_tokenizer(tmp_path, tokenizers.Tokenizer.from_str(byte_level()), response_template=response, **options)
    write(tmp_path, chat_template={"chat_template": "a processor's"})
    tokenizer, reference = assert_same(tmp_path)
    assert (tokenizer.chat_template, tokenizer.response_template) == (reference.chat_template, response)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "<x></s>"


def test_a_vision_model_has_its_processors_template(tmp_path):
    save_whole(tmp_path)
    write(tmp_path, config={"vision_config": {"patch_size": 4}}, tokenizer_config={"chat_template": "tokenizer's"})
    assert Tokenizer(tmp_path).chat_template == "tokenizer's"
    (tmp_path / "chat_template.jinja").write_text("file")
    for name in ("chat_template", "processor_config"):
        write(tmp_path, **{name: {"chat_template": name}})
        expected, _ = transformers.ProcessorMixin.get_processor_dict(tmp_path)
        assert Tokenizer(tmp_path).chat_template == expected["chat_template"] == name


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"tokenizer_config": {"do_lower_case": "false"}}, "do_lower_case"),
        ({"tokenizer_config": {"eos_token": 2}}, "eos_token"),
        ({"tokenizer_config": {"added_tokens_decoder": ["<x>"]}}, "added_tokens_decoder"),
        ({"tokenizer_config": {"chat_template": [{"name": "default"}]}}, "chat_template"),
        ({"tokenizer_config": {"model_max_length": float("nan")}}, "model_max_length"),
        ({"special_tokens_map": {"additional_special_tokens": "<x>"}}, "special_tokens_map.json"),
        ({"added_tokens": {"<x>": "7"}}, "added_tokens.json"),
        ({"config": {"tokenizer_class": "CTRLTokenizer"}}, "vocab.json cannot be read .* 'CTRLTokenizer'"),
        ({"vocab": {"a": 0}}, "Line 2 of .*merges.txt"),
    ],
    ids=str,
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, files, named):
    save_merges(tmp_path)
    write(tmp_path, **{"config": {"model_type": "gpt2"}} | files)
    with pytest.raises(CheckpointError, match=named):
        Tokenizer(tmp_path)


def test_what_is_not_applied_is_named(tmp_path, caplog):
    save_whole(tmp_path)
    write(
        tmp_path, tokenizer_config={"sanitize_control_tokens": True, "added_tokens_decoder": {999: {"content": "<x>"}}}
    )
    assert Tokenizer(tmp_path).encode("<x>") == [SIZE]
    assert "sanitize_control_tokens" in caplog.text
    assert "'<x>' is listed with the id 999" in caplog.text


def test_merges_that_are_cut_off_are_named(tmp_path, caplog):
    save_merges(tmp_path)
    write(tmp_path, config={"model_type": "gpt2"})
    Tokenizer(tmp_path)
    assert not caplog.text
    (tmp_path / "merges.txt").write_text("")
    Tokenizer(tmp_path)
    assert "merges.txt may be cut off" in caplog.text


def test_a_text_is_split_among_its_tokens_however_it_was_normalised(tmp_path):
    backend = tokenizers.Tokenizer.from_str(byte_level())
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    tiny.save_tokenizer(tmp_path, backend)
    tokenizer, text = Tokenizer(tmp_path), "A KEEPER🌊</s>"
    assert tokenizer.split_text(text, tokenizer.encode(text)) == ["", "A", " KEEPER", "", "", "", "🌊", "</s>"]
    assert tokenizer.split_text(text, tokenizer.encode("another")) is None
