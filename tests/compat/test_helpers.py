"""The helpers that vLLM's scripts import, and tokenizers as they use them."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from spanwise.distributed.weight_transfer.base import WeightSource
from spanwise.entrypoints.pooling.utils import build_metadata_items, decode_pooling_output
from spanwise.multimodal.utils import encode_image_url, fetch_image
from spanwise.renderers.hf import resolve_chat_template
from spanwise.tokenizers import get_tokenizer
from spanwise.utils.print_utils import print_embeddings

from spanwise import InvalidInputError
from spanwise.compat import images
from spanwise.exceptions import VLLMError, VLLMValidationError
from spanwise.prompts.media.images import as_shown

TEXTS = ["a", "a longer text than that"]


@pytest.mark.filterwarnings("ignore:`max_length` is ignored")
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "options",
    [
        {"padding": True},
        {"padding": True, "max_length": 3},
        {"padding": "max_length", "max_length": 40, "truncation": True},
        {"padding": "longest", "pad_to_multiple_of": 8, "return_tensors": "np"},
        {"padding": "max_length", "max_length": 6, "truncation": True, "return_tensors": "pt"},
        {"padding": True, "padding_side": "left", "return_token_type_ids": True, "return_attention_mask": False},
    ],
)
def test_padding_equals_transformers(llm, folder, side, options):
    results = []
    for tokenizer in llm.get_tokenizer(), transformers.AutoTokenizer.from_pretrained(folder):
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, side
        results.append(
            {name: (type(own), np.asarray(own).tolist()) for name, own in tokenizer(TEXTS, **options).items()}
        )
    assert results[0] == results[1]


@pytest.mark.parametrize(
    "call",
    [
        lambda own: own(TEXTS[1], max_length=4).input_ids,
        lambda own: own.encode("a", padding="max_length", max_length=6),
        lambda own: dict(own.pad([own(text) for text in TEXTS], pad_to_multiple_of=4)),
        lambda own: dict(own.pad(own("a"), padding="max_length", max_length=6)),
        lambda own: own.pad({"input_ids": [[5], [6, 7]]}, return_tensors="pt").attention_mask.tolist(),
        lambda own: own.convert_ids_to_tokens(own.encode("a"), skip_special_tokens=True),
        lambda own: (own.vocab, own.get_added_vocab(), own.sep_token_id),
        lambda own: own.apply_chat_template(
            [[{"role": "user", "content": text}] for text in TEXTS],
            padding=True,
            return_dict=False,
            tokenizer_kwargs={"padding_side": "left"},
        ),
    ],
)
def test_further_methods_equal_transformers(llm, folder, call):
    ours, theirs = llm.get_tokenizer(), transformers.AutoTokenizer.from_pretrained(folder)
    ours.pad_token = theirs.pad_token = ours.eos_token
    assert call(ours) == call(theirs)


def test_what_the_tokenizer_lacks_points_to_transformers_own(llm):
    tokenizer = llm.get_tokenizer()
    for call in (
        lambda: tokenizer("a", "b"),
        lambda: tokenizer("a", return_offsets_mapping=True),
        lambda: tokenizer.add_tokens,
    ):
        with pytest.raises((AttributeError, InvalidInputError), match="get_tokenizer gives Transformers' own"):
            call()


def test_what_cannot_be_padded_is_explained(llm):
    (tokenizer := llm.get_tokenizer()).pad_token = None
    for options, cause in ({"padding": True}, "no pad_token"), ({"return_tensors": "pt"}, "pass padding=True"):
        with pytest.raises(InvalidInputError, match=cause):
            tokenizer(TEXTS, **options)
    tokenizer.pad_token_id = tokenizer.eos_token_id
    assert tokenizer.pad_token == tokenizer.eos_token
    assert tokenizer(TEXTS, padding=True, return_tensors="pt").to("meta").input_ids.is_meta


def test_a_tokenizer_with_no_engine(llm, folder):
    tokenizer, ours = get_tokenizer(folder, tokenizer_mode="auto", trust_remote_code=False), llm.get_tokenizer()
    assert tokenizer(TEXTS[1]).input_ids == ours.encode(TEXTS[1])
    assert resolve_chat_template(tokenizer, None, None, model_config=llm.model_config) == tokenizer.chat_template


def test_images_lose_their_transparency_to_white():
    image = Image.fromarray(np.array([[[1, 2, 3, 255], [1, 2, 3, 0]]], np.uint8))
    for url in encode_image_url(image), encode_image_url(image, image_mode=None):
        assert np.array(fetch_image(url)).tolist() == [[[1, 2, 3], [255, 255, 255]]]


def test_the_engine_and_the_helper_flatten_a_colour_key_alike():
    image = Image.fromarray(np.array([[[1, 2, 3], [0, 0, 0]]], np.uint8))
    for key in (0, 0, 0), 0:  # Pillow takes both
        image.info["transparency"] = key
        assert np.array(as_shown(image)).tolist() == [[[1, 2, 3], [255, 255, 255]]]
        assert np.array(images.convert_image_mode(image, "RGB", (7, 8, 9))).tolist() == [[[1, 2, 3], [7, 8, 9]]]


def test_a_sample_picture(tmp_path, monkeypatch):
    Image.new("L", (3, 2)).save(tmp_path / "stop sign.jpg")
    monkeypatch.setattr(images, "SAMPLES_URL", tmp_path.as_uri())
    assert np.array(images.ImageAsset("stop sign").pil_image).shape == (2, 3, 3)


@pytest.mark.parametrize(("endianness", "layout"), [("big", ">f2"), ("little", "<f2")])
def test_a_reply_of_bytes_is_read(endianness, layout):
    values, items = np.arange(6).reshape(2, 3), build_metadata_items("float16", endianness, (3,), 2)
    assert torch.stack(decode_pooling_output(items, values.astype(layout).tobytes())).tolist() == values.tolist()


def test_the_rest(capsys):
    print_embeddings([1, 2, 3, 4, 5], "Reward")
    assert capsys.readouterr().out == "Reward: [1, 2, 3, 4, ...] (size=5)\n"
    with pytest.raises(VLLMError, match=r"call llm\.load_weights"):
        type("Source", (WeightSource,), {})()
    assert VLLMValidationError("wrong", parameter="n", value=0).field == "n"
