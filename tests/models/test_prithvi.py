"""Prithvi against terratorch's saved output, and against the same network in plain PyTorch."""

import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from spanwise import LLM
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.kernels.reference.backend import ReferenceKernels
from spanwise.layers.weights import Weights
from spanwise.models.vision.prithvi import Prithvi
from tests.support.plain_prithvi import FULL_SIZE, PlainPrithvi
from tests.support.scenes import CONFIG, PRITHVI, plain_model

CASE = load_file(PRITHVI / "case.safetensors")
PIXELS, PLACE = CASE["pixel_values_small"].repeat_interleave(8, 1).repeat_interleave(8, 2), CASE["location_coords"]
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(scope="module")
def prithvi():
    return LLM(PRITHVI)


def logits(llm, *tiles):
    return [
        result.outputs.data for result in llm.encode([{"multi_modal_data": tile} for tile in tiles], use_tqdm=False)
    ]


@pytest.mark.parametrize("kernels", ["", "portable"])
def test_both_implementations_equal_terratorch(monkeypatch, kernels):
    monkeypatch.setenv("SPANWISE_KERNELS", kernels)
    prompt = {
        "prompt_token_ids": [1],
        "multi_modal_data": {"image": {"pixel_values": PIXELS, "location_coords": PLACE}},
    }
    (result,) = LLM(PRITHVI, dtype="float16", skip_tokenizer_init=True).encode(prompt, pooling_task="plugin")
    assert result.outputs.data.shape == (1, 2, 512, 512)
    for output in (result.outputs.data, plain_model()(PIXELS[None].float(), PLACE.float())):
        assert_close(output[..., ::7, ::7], CASE["logits_every_7th"], **CLOSE)


def test_the_newer_layout(tmp_path, prithvi):
    args = dict(CONFIG["pretrained_cfg"]["model_args"], decoder_scale_modules=None)
    args["necks"] = [*args["necks"], {"name": "LearnedInterpolateToPyramidal"}]
    config = {"architectures": ["Terratorch"], "pretrained_cfg": {"model": {"init_args": {"model_args": args}}}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    renamed = {
        name.replace("decoder.fpn1", "neck.2.fpn1")
        .replace("decoder.fpn2", "neck.2.fpn2")
        .replace("encoder.", "encoder._timm_module."): tensor
        for name, tensor in torch.load(PRITHVI / "weights.pt")["state_dict"].items()
    }
    torch.save({"state_dict": renamed, "epoch": 3}, tmp_path / "Tuned.pt")
    tile = {"pixel_values": PIXELS[:, :64, :64]}
    assert_close(logits(LLM(tmp_path, model_impl="terratorch"), tile), logits(prithvi, tile), atol=0, rtol=0)


def test_any_size_is_padded_and_cropped_back(prithvi):
    tiles = [torch.randn(1, 6, *size) for size in ((45, 70), (32, 32), (224, 97))]
    assert_close(logits(prithvi, *({"pixel_values": tile} for tile in tiles)), list(map(plain_model(), tiles)), **CLOSE)
    assert logits(prithvi, {"pixel_values": torch.ones(6, 1, 3)})[0].shape == (1, 2, 1, 3)


@pytest.mark.native
def test_tiles_are_bit_identical_in_any_batch(prithvi, monkeypatch):
    tiles = [{"pixel_values": torch.randn(6, side, 300), "location_coords": PLACE} for side in (512, 40, 300)]
    together = logits(prithvi, *tiles)
    monkeypatch.setenv("SPANWISE_NUM_THREADS", "3")
    threads = torch.get_num_threads()
    try:
        assert_close(logits(LLM(PRITHVI, max_num_batched_tokens=1), *tiles), together, atol=0, rtol=0)
    finally:
        torch.set_num_threads(threads)


def test_the_full_size_has_the_published_parameters():
    with torch.device("meta"):
        plain = PlainPrithvi(FULL_SIZE)
    assert (len(plain.state_dict()), sum(parameter.numel() for parameter in plain.parameters())) == (381, 318_968_580)

    class Source(dict):
        def find(self, name, shape):
            self[name.removeprefix("model.")] = shape
            return LazyTensor.of(np.broadcast_to(np.float32(0), shape))

    Prithvi(FULL_SIZE, Weights(ReferenceKernels(1), asked := Source()))
    unused = ("num_batches_tracked", "pos_embed")
    assert asked == {name: tensor.shape for name, tensor in plain.state_dict().items() if not name.endswith(unused)}


@pytest.mark.parametrize(
    ("prompt", "named"),
    [
        ("text", "no tokenizer"),
        ([1], "named tensors"),
        ({"parts": ["text"], "multi_modal_data": {"pixel_values": PIXELS}}, "no tokenizer"),
        ({"prompt": "text", "multi_modal_data": {"pixel_values": PIXELS}}, "no tokenizer"),
        ({"multi_modal_data": {"location_coords": PLACE}}, "pixel_values is missing"),
        ({"multi_modal_data": {"pixel_values": PIXELS, "time": PLACE}}, "'time'"),
        ({"multi_modal_data": {"pixel_values": PIXELS[:5]}}, "6 bands"),
        ({"multi_modal_data": {"pixel_values": PIXELS[0]}}, "6 bands"),
        ({"multi_modal_data": {"pixel_values": PIXELS.long()}}, "floats"),
        ({"multi_modal_data": {"pixel_values": PIXELS * math.nan}}, "NaN"),
        ({"multi_modal_data": {"pixel_values": PIXELS, "location_coords": PLACE.T}}, "location_coords"),
        ({"multi_modal_data": {"pixel_values": torch.zeros(1).expand(6, 10**5, 10**5)}}, "too large"),
    ],
)
def test_bad_tensors(prithvi, prompt, named):
    with pytest.raises(ValueError, match=named):
        prithvi.encode(prompt)
