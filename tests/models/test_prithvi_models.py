"""Prithvi's backbones, decoders and configs, against what terratorch gave for the same tiny random weights."""

import copy
import json
import math
import re

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file
from torch.nn import functional
from torch.testing import assert_close

from spanwise import LLM, PoolingParams
from spanwise.core.errors import CheckpointError
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.kernels.reference.backend import ReferenceKernels
from spanwise.layers.weights import Weights
from spanwise.models.vision.prithvi import Prithvi
from spanwise.models.vision.prithvi_config import PrithviConfig
from tests.support import hub, serving
from tests.support.prithvi_models import (
    BANDS,
    BROAD_BANDS,
    CASES,
    CONFIGS,
    FIXTURES,
    FULL_SIZES,
    PYRAMID,
    RESHAPE,
    SELECT,
    STRIDE,
    drawn,
    fingerprint,
    full_size,
    tiny_prithvi,
)

OUTPUTS = load_file(FIXTURES / "outputs.safetensors")
FLOODS = FIXTURES.parent / "prithvi-tiny"
CLOSE, SAME = {"atol": 1e-4, "rtol": 0}, {"atol": 0, "rtol": 0}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: tiny_prithvi(tmp_path_factory.mktemp(kind), kind) for kind in CONFIGS}


@pytest.fixture(scope="module")
def models(folders):
    return {kind: LLM(folder) for kind, folder in folders.items()}


def run(llm, tiles, task=None, params=None):
    prompts = [{"multi_modal_data": tile} for tile in tiles]
    return [result.outputs.data for result in llm.encode(prompts, params, pooling_task=task, use_tqdm=False)]


def as_json(kind, data=None, task=None, **args):
    """A kind's config in vLLM's layout, with another `data` section, and these changes to its task and model_args."""
    if kind == "floods":
        config = json.loads((FLOODS / "config.json").read_text())
        own = config["pretrained_cfg"]["task_args"], config["pretrained_cfg"]["model_args"]
    else:
        config = {"architectures": ["Terratorch"], "pretrained_cfg": copy.deepcopy(CONFIGS[kind])}
        own = (settings := config["pretrained_cfg"]["model"]["init_args"]), settings["model_args"]
    own[0].update(task or {})
    own[1].update(args)
    config["pretrained_cfg"] |= {} if data is None else {"data": data}
    return config


def module(name, **args):
    return {"class_path": f"terratorch.datamodules.{name}", "init_args": args}


def generic(**args):
    return module("GenericNonGeoSegmentationDataModule", **args)


@pytest.mark.parametrize("kind", CONFIGS)
def test_outputs_equal_terratorchs(models, kind):
    for name, expected in (
        saved := {name: own for name, own in OUTPUTS.items() if name.startswith(f"{kind}.")}
    ).items():
        _, at, output = name.split(".")
        tile = CASES[kind][int(at)]
        if output == "logits":
            (logits,) = run(models[kind], [tile])
            assert logits.shape[2:] == tile["pixel_values"].shape[-2:]
            assert_close(logits[..., ::STRIDE, ::STRIDE], expected, **CLOSE)
        else:
            assert_close(run(models[kind], [tile], "token_embed"), [expected], **CLOSE)
            assert_close(run(models[kind], [tile], "embed"), [expected[1:].mean(0)], **CLOSE)
    assert len(saved) >= len(CASES[kind])


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "backbone"), FULL_SIZES)
def test_full_sizes_read_the_tensors_that_terratorch_has(kind, backbone):
    class Source(dict):
        def find(self, name, shape):
            self[name.removeprefix("model.")] = shape
            return LazyTensor.of(np.broadcast_to(np.float32(0), shape))

    config = {"architectures": ["Terratorch"], "pretrained_cfg": {"model_args": full_size(kind, backbone)}}
    Prithvi(config, Weights(ReferenceKernels(1), asked := Source()))
    assert fingerprint(asked) == json.loads((FIXTURES / "full_sizes.json").read_text())[f"{kind} {backbone}"]


@pytest.mark.native
@pytest.mark.parametrize("kind", ["backbone", "burn_scars", "crops", "landslides"])
def test_results_are_bit_identical_in_any_batch(models, folders, kind):
    alone = LLM(folders[kind], max_num_batched_tokens=1)
    for task in (None, "embed"):
        assert_close(run(alone, CASES[kind], task), run(models[kind], CASES[kind], task), **SAME)


def test_the_backbone_takes_every_spelling_of_its_shapes(models):
    pixels, time = drawn("pixels", 6, 1, 32, 48), torch.tensor([[2020.0, 45]])
    tiles = [
        {"pixel_values": own, "temporal_coords": when}
        for own in (pixels, pixels[None], pixels[:, 0], pixels[None, :, 0])
        for when in (time, time[None].numpy())
    ]
    first, *others = run(models["backbone"], tiles)
    assert first.shape == (1 + 2 * 3, 32)
    assert_close(others, [first] * 7, **SAME)


def test_the_backbone_mirrors_out_to_whole_patches(models):
    pixels = drawn("pixels", 6, 2, 25, 41)
    padded = functional.pad(pixels, (0, 1, 1, 2), mode="reflect")
    assert_close(*run(models["backbone_600"], [{"pixel_values": pixels}, {"pixel_values": padded}]), **SAME)


def test_embeddings_are_normalised_or_the_class_token_on_request(models, folders):
    tiles, tokens = CASES["backbone"][:1], OUTPUTS["backbone.0.tokens"]
    (result,) = models["backbone"].embed({"multi_modal_data": tiles[0]})
    assert_close(torch.tensor(result.outputs.embedding), tokens[1:].mean(0), **CLOSE)
    unit = run(models["backbone"], tiles, "token_embed", PoolingParams(use_activation=True))
    assert_close(unit, [functional.normalize(tokens)], **CLOSE)
    by_class_token = LLM(folders["backbone"], pooler_config={"pooling_type": "CLS", "task": "embed"})
    assert_close(run(by_class_token, tiles), [tokens[0]], **CLOSE)
    with pytest.raises(ValueError, match="cannot do the task 'plugin': use one of embed, token_embed"):
        run(models["backbone"], tiles, "plugin")


def test_embeddings_over_http(folders):
    tile, tokens = CASES["backbone"][0], OUTPUTS["backbone.0.tokens"]
    tensors = {name: serving.wire(own) for name, own in tile.items()}
    tensors["temporal_coords"] = tile["temporal_coords"].int().tolist()
    messages = [{"role": "user", "content": [{"type": "image_embeds", "image_embeds": tensors}]}]
    with serving.serve(folders["backbone"]) as server:
        (each,), (mean,) = (server.post(route, messages=messages)["data"] for route in ("/pooling", "/v1/embeddings"))
        assert server.send("/v1/embeddings", input="text").status_code == 400
    assert_close(torch.tensor(each["data"]), tokens, **CLOSE)
    assert_close(torch.tensor(mean["embedding"]), tokens[1:].mean(0), **CLOSE)


@pytest.mark.parametrize(
    ("kind", "shapes", "named"),
    [
        ("crops", {"pixel_values": (6, 32, 32)}, "[6, 3, height, width], with 6 bands and 3 dates, not [6, 32, 32]"),
        ("crops", {"pixel_values": (3, 6, 32, 32)}, "6 bands and 3 dates"),
        (
            "crops",
            {"pixel_values": (6, 3, 32, 32), "temporal_coords": (1, 2)},
            "temporal_coords must be of shape [3, 2]",
        ),
        ("burn_scars", {"pixel_values": (6, 2, 32, 32)}, "6 bands and 1 date,"),
        ("burn_scars", {"pixel_values": (6, 32, 32), "temporal_coords": (1, 2)}, "named 'temporal_coords'"),
        ("custom", {"pixel_values": (4, 2, 32, 32), "location_coords": (1, 2)}, "named 'location_coords'"),
        ("backbone", {"pixel_values": (6, 0, 32, 32)}, "[6, dates, height, width]"),
        ("backbone", {"pixel_values": (2, 6, 1, 32, 32)}, "6 bands"),
        ("backbone", {"pixel_values": ()}, "6 bands"),
        ("backbone", {"pixel_values": (6, 21, 224, 224)}, "4117 positions"),
    ],
)
def test_bad_shapes(models, kind, shapes, named):
    with pytest.raises(ValueError, match=re.escape(named)):
        run(models[kind], [{name: torch.zeros(()).expand(shape) for name, shape in shapes.items()}])


def test_a_location_that_the_config_asks_for_is_taken_by_a_backbone_without_one(models, folders):
    inputs = {"data": {"pixel_values": {"shape": [6, 256, 256]}, "location_coords": {"shape": [1, 2]}}}
    overrides = {"pretrained_cfg": CONFIGS["burn_scars"] | {"input": inputs}}
    tiles = CASES["burn_scars"][1:]
    located = [tiles[0] | {"location_coords": torch.ones(1, 2)}]
    assert_close(
        run(LLM(folders["burn_scars"], hf_overrides=overrides), located), run(models["burn_scars"], tiles), **SAME
    )
    assert PrithviConfig(overrides).tile == 256


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("floods", (BANDS, 1, 16, 512, None, 0.30902815, 0.11798815, 1, "land", True)),
        ("backbone", (BANDS, None, 16, 224, None, 2734, 1850, 10000, None, True)),
        ("backbone_600", (BANDS, None, 14, 224, None, 2734, 1850, 10000, None, False)),
        ("burn_scars", (BANDS, 1, 16, 512, None, 0.2323, 0.0779, 1, "Not burned", False)),
        ("crops", (BANDS, 3, 16, 224, None, 2968.881459, 896.601013, 10000, "Natural Vegetation", True)),
        ("landslides", (BROAD_BANDS, 1, 14, 128, (224, 224), 0.0802, 0.8491, None, "no landslide", False)),
    ],
)
def test_what_the_published_configs_tell(kind, expected):
    config = PrithviConfig(CONFIGS[kind] if kind.startswith("backbone") else as_json(kind))
    sizes = list(config.band_names), config.dates, config.patch, config.tile, config.resize
    statistics = config.means[3], config.deviations[3], config.reflectance_unit
    assert (*sizes, *statistics, next(iter(config.class_names), None), config.located) == expected
    assert (len(config.class_names), config.dated) == (config.classes, config.located)
    assert config.positions(config.dates or 4, config.tile, config.tile) <= config.shape.default_positions


@pytest.mark.parametrize(
    "config",
    [
        as_json("floods", backbone="prithvi_eo_v2_300"),
        as_json("floods", num_classes=3),
        as_json("floods", backbone_bands=BROAD_BANDS),
        as_json("floods", head_channel_list=[8]),
        as_json("floods", task={"class_names": ["Not burned", "Burn scar"]}),
        as_json("floods", generic()),
        as_json("floods", generic(means="means.txt", stds="stds.txt")),
        as_json("floods", generic(means=[0.1] * 6)),
        as_json("floods", module("FireScarsNonGeoDataModule", bands=BROAD_BANDS)),
        as_json("burn_scars", {}),
        as_json("custom"),
    ],
)
def test_statistics_are_never_guessed_and_may_be_supplied(config):
    unknown = PrithviConfig(config)
    assert (unknown.means, unknown.deviations) == (None, None)
    given = PrithviConfig(config | {"means": [900] * unknown.bands, "stds": [400] * unknown.bands})
    assert (given.means[0], given.deviations[-1], given.reflectance_unit) == (900, 400, 10000)
    assert given.statistics_source == "from hf_overrides"


@pytest.mark.parametrize(
    ("data", "mean", "unit"),
    [
        (generic(means=[0.2] * 6, stds=[1] * 6, constant_scale=1e-4), 0.2, 1),
        (generic(means=[2000] * 6, stds=[1] * 6), 2000, 10000),
        (generic(means=[2] * 6, stds=[1] * 6, constant_scale=1e-3), 2, 10),
        (generic(means=[-6] * 6, stds=[1] * 6, constant_scale=0.5), -12, None),
        (generic(means=[110] * 6, stds=[1] * 6), 110, None),
        (module("Sen1Floods11NonGeoDataModule", bands=BANDS[::-1]), 0.11912015, 1),
        (module("Sen1Floods11NonGeoDataModule", bands=BANDS, means=[0.2] * 6, stds=[1] * 6), 0.2, 1),
        (module("FireScarsNonGeoDataModule"), 0.033349706741586264, 1),
    ],
)
def test_the_units_of_the_statistics(data, mean, unit):
    config = PrithviConfig(as_json("floods", data))
    assert (config.means[0], config.reflectance_unit) == (mean, unit)


def test_the_bands_are_those_that_the_data_module_fed():
    """The publishers' burn-scar recipe calls the fourth band NIR_BROAD, and trains on NIR_NARROW."""
    config = PrithviConfig(as_json("floods", module("FireScarsNonGeoDataModule"), backbone_bands=BROAD_BANDS))
    assert list(config.band_names) == BANDS
    unnamed = PrithviConfig(as_json("custom"))
    assert (unnamed.bands, unnamed.band_names, unnamed.class_names[2], unnamed.tile) == (4, None, "class 2", 112)


def composed(*steps):
    return {"class_path": "albumentations.Compose", "init_args": {"transforms": list(steps)}}


RESIZE = {"class_path": "albumentations.Resize", "init_args": {"height": 64, "width": 96}}
TO_TENSOR = {"class_path": "ToTensorV2"}


@pytest.mark.parametrize("transform", [[RESIZE, TO_TENSOR], composed(RESIZE, TO_TENSOR), [composed(RESIZE), TO_TENSOR]])
def test_a_resize_is_found_in_a_list_or_a_compose(transform):
    config = PrithviConfig(as_json("floods", generic(test_transform=transform)))
    assert (config.resize, config.tile) == ((64, 96), 64)


def test_the_default_length_holds_a_tile_of_many_dates():
    config = PrithviConfig(
        as_json("crops", backbone_num_frames=24, necks=[SELECT, RESHAPE | {"effective_time_dim": 24}])
    )
    assert config.shape.default_positions == 1 + 24 * 14 * 14


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (as_json("burn_scars", backbone="terramind_v1_base", backbone_modalities=["S2"]), "backbone must be one of"),
        (as_json("burn_scars", decoder="FCNDecoder"), "decoder must be one of"),
        (as_json("burn_scars", decoder_attention_type="scse"), "'decoder_attention_type' in model_args"),
        (as_json("burn_scars", decoder_kwargs={"use_batchnorm": False}), "decoder_use_batchnorm=False"),
        (as_json("burn_scars", decoder_channels=256), "decoder_channels"),
        (as_json("burn_scars", decoder_scale_modules=True), "decoder_scale_modules"),
        (as_json("burn_scars", peft_config={"method": "LORA"}), "'peft_config'"),
        (as_json("burn_scars", backbone_vpt=True), "backbone_vpt=True"),
        (as_json("burn_scars", backbone_padding="constant"), "backbone_padding='constant'"),
        (as_json("burn_scars", backbone_patch_size=[2, 16, 16]), "backbone_patch_size"),
        (as_json("burn_scars", backbone_num_heads=5), "backbone_embed_dim"),
        (as_json("burn_scars", rescale=False), "rescale=False"),
        (as_json("burn_scars", necks=[SELECT, {"name": "InterpolateToPyramidal"}]), "not 'InterpolateToPyramidal'"),
        (as_json("burn_scars", necks=[SELECT, PYRAMID, RESHAPE]), "last"),
        (as_json("burn_scars", necks=[SELECT, RESHAPE | {"remove_cls_token": False}]), "remove_cls_token=False"),
        (as_json("burn_scars", necks=[SELECT | {"indices": [0, 1, 2, 5]}]), "indices"),
        (as_json("burn_scars", necks=[RESHAPE]), "four blocks"),
        (as_json("burn_scars", necks=["SelectIndices"]), "necks must be a dictionary"),
        (as_json("burn_scars", task={"class_names": ["one"]}), "class_names"),
        (as_json("burn_scars", task={"model_factory": "PrithviModelFactory"}), "model_factory"),
        (as_json("floods", task={"task": "PixelwiseRegressionTask"}), "not 'PixelwiseRegressionTask'"),
        (as_json("crops", decoder_pool_scales=[1, 2]), "decoder_pool_scales"),
        (as_json("crops", decoder_align_corners=False), "decoder_align_corners"),
        (as_json("crops", necks=[SELECT, RESHAPE]), "effective_time_dim is 1, and backbone_num_frames is 3"),
        (as_json("crops") | {"means": [1] * 5, "stds": [1] * 5}, "means must be a list of 6"),
        (as_json("crops") | {"means": [1] * 6}, "stds must be a list of 6"),
        (as_json("crops") | {"means": [1] * 6, "stds": [0] * 6}, "stds must be above 0"),
        (as_json("crops") | {"means": [math.nan] * 6, "stds": [1] * 6}, "means must be a number"),
        (CONFIGS["backbone"] | {"architecture": "prithvi_eo_v1_100"}, "architecture must be one of"),
    ],
)
def test_unsupported_settings_are_refused_by_name(tmp_path, config, named):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=re.escape(named)):
        LLM(tmp_path)


def test_the_folder_that_a_training_run_leaves(tmp_path, models):
    folder, tiles = tiny_prithvi(tmp_path, "landslides"), CASES["landslides"][1:]
    expected, text = run(models["landslides"], tiles), (folder / "config.yaml").read_text()
    (folder / "checkpoints").mkdir()
    (folder / "last.ckpt").rename(folder / "checkpoints" / "epoch=3.ckpt")
    (folder / "config_deploy.yaml").write_text(text.replace("num_classes: 2", "num_classes: 5"))
    (folder / "hparams.yaml").write_text("model_args: {necks: !!python/tuple [1]}\nmodel: null\n")
    assert_close(run(LLM(folder), tiles), expected, **SAME)

    (folder / "checkpoints" / "epoch=4.ckpt").write_bytes(b"")
    with pytest.raises(CheckpointError, match=re.escape("'checkpoints/epoch=3.ckpt', 'checkpoints/epoch=4.ckpt'")):
        LLM(folder)
    chosen = LLM(folder, hf_overrides={"transformers_weights": "checkpoints/epoch=3.ckpt"})
    assert_close(run(chosen, tiles), expected, **SAME)

    (folder / "hparams.yaml").write_text("model_args: {}\nmodel: null\n")
    (folder / "config.yaml").rename(folder / "tuned.yml")
    with pytest.raises(CheckpointError, match=re.escape("several terratorch configs (config_deploy.yaml, tuned.yml)")):
        LLM(folder)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("model: {init_args: {model_args: [}}", "is not valid YAML"),
        ("model: {init_args: {model_args: !!python/name:len }}", "is not valid YAML"),
        ("model: {init_args: {model_args: {backbone: <prithvi_model>}}}", "In its YAML config, backbone must be"),
        ("steps: [build]", "has no config.json"),
    ],
)
def test_bad_yaml(tmp_path, text, named):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(CheckpointError, match=named):
        LLM(tmp_path)


def test_yaml_and_a_lightning_checkpoint_from_the_hub(tmp_path, monkeypatch, models, folders):
    data = "data: {class_path: Sen1Floods11NonGeoDataModule, init_args: {constant_scale: 1e-4}}\n"
    text = yaml.safe_dump({"model": CONFIGS["crops"]["model"]}) + data  # YAML 1.1 would read 1e-4 as text
    with hub.serving_files(hub.files_of(folders["crops"]) | {"config.yaml": text.encode()}, tmp_path, monkeypatch):
        assert_close(run(LLM(hub.REPOSITORY), CASES["crops"]), run(models["crops"], CASES["crops"]), **SAME)
