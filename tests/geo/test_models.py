"""Scenes on the other Prithvi models, against the same model on tensors that the test prepares."""

import json

import numpy as np
import pytest
import rasterio
import torch
from numpy.testing import assert_allclose

from spanwise import LLM, InvalidInputError
from tests.support.prithvi_models import CONFIGS, tiny_prithvi
from tests.support.scenes import CONFIG, COUNTS, PRITHVI, SENTINEL, read_raster, write_raster

DAYS = np.stack([COUNTS, COUNTS[:, ::-1], COUNTS[:, :, ::-1]])
DATES, COORDINATES = ["2021-02-28", "2021-06-01", "2022-01-01"], [[2021.0, 59], [2021, 152], [2022, 1]]


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return LLM(tiny_prithvi(tmp_path_factory.mktemp("backbone"), "backbone"))


def on_tensors(llm, days, means, deviations, task=None, **coordinates):
    pixels = (days - np.reshape(means, (6, 1, 1))) / np.reshape(deviations, (6, 1, 1))
    tile = {"pixel_values": torch.from_numpy(pixels).float().transpose(0, 1)[None]}
    tile |= {name: torch.tensor(value) for name, value in coordinates.items()}
    return llm.encode({"multi_modal_data": tile}, pooling_task=task, use_tqdm=False)[0].outputs.data


def test_three_dates_in_each_form_reach_the_crop_model_in_its_units(tmp_path, mapped):
    llm = LLM(tiny_prithvi(tmp_path / "model", "crops"))
    config = llm._engine.input_processor.pooler.model.config
    assert config.means[0] == pytest.approx(494.9, abs=0.1)
    expected = on_tensors(llm, DAYS, config.means, config.deviations, temporal_coords=COORDINATES)[0].softmax(0)
    flat = DAYS.reshape(18, 64, 64)
    labels = [f"{date}_{band}" for band in SENTINEL for date in DATES[::-1]]
    stacks = [
        write_raster(tmp_path / "undated" / f"{name}.tif", own / 1e4, crs=None)
        for name, own in zip("cba", DAYS, strict=True)
    ]
    for date, day in zip(DATES, DAYS, strict=True):
        for name, values in zip(SENTINEL, day, strict=True):
            write_raster(tmp_path / "season" / f"{name}_{date}.tif", values, crs=None)
    for scene, dates in (
        (write_raster(tmp_path / "chip.tif", flat, crs=None), DATES),
        (write_raster(tmp_path / "named.tif", flat, crs=None, descriptions=SENTINEL * 3), DATES),
        (
            write_raster(
                tmp_path / "by_band.tif", DAYS[::-1].swapaxes(0, 1).reshape(flat.shape), crs=None, descriptions=labels
            ),
            None,
        ),
        (stacks, DATES),
        (stacks[::-1], DATES[::-1]),
        (tmp_path / "season", None),
    ):
        chances, result = mapped(scene, llm, dates=dates)
        assert_allclose(chances, expected, atol=2e-4)
    assert [own.name for own in result.classes[:3]] == ["Natural Vegetation", "Forest", "Corn"]
    assert len({own.colour for own in result.classes}) == 13
    with pytest.raises(InvalidInputError, match="has 2 dates, and the model takes 3"):
        mapped(stacks[:2], llm)
    with pytest.raises(InvalidInputError, match="their order is unknown"):
        mapped(tmp_path / "undated", llm, dates=DATES)


def test_a_scenes_patches_and_their_mean(tmp_path, backbone):
    saved = CONFIGS["backbone"]["pretrained_cfg"]
    days = np.concatenate([DAYS[:2], np.zeros_like(DAYS[:2])], 3)[..., :100]  # its second tile has no data
    scenes = [write_raster(tmp_path / f"{date}.tif", day, crs=None) for date, day in zip(DATES, days, strict=False)]
    tokens = on_tensors(backbone, DAYS[:2], saved["mean"], saved["std"], "token_embed", temporal_coords=COORDINATES[:2])
    result = backbone.segment(scenes, tmp_path / "patches.tif", tile=64, use_tqdm=False)
    with rasterio.open(tmp_path / "patches.tif") as file:
        assert (file.count, file.shape, file.res) == (2 * 32, (4, 7), (160, 160))
        patches = file.read()
    assert_allclose(patches[..., :4].reshape(2, 32, 16).swapaxes(1, 2).reshape(32, 32), tokens[1:], atol=1e-4)
    assert np.isnan(patches[..., 4:]).all()
    assert_allclose(result.embedding, tokens[1:].mean(0), atol=1e-5)
    backbone.segment(scenes, tmp_path / "one.tif", tile=64, pooling_task="embed", use_tqdm=False)
    (embedded,) = backbone.embed({"data": scenes, "data_format": "path", "tile": 64})
    assert read_raster(tmp_path / "one.tif").ravel().tolist() == embedded.outputs.embedding == result.embedding


def test_overlapping_tiles_give_each_patch_once(tmp_path, backbone):
    saved, values = CONFIGS["backbone"]["pretrained_cfg"], np.concatenate([COUNTS, COUNTS[..., :32]], 2)
    scene = write_raster(tmp_path / "a.tif", values, crs=None)
    backbone.segment(scene, tmp_path / "patches.tif", tile=64, overlap=32, use_tqdm=False)
    left, right = (
        on_tensors(backbone, values[None, ..., at : at + 64], saved["mean"], saved["std"], "token_embed")[1:].T
        for at in (0, 32)
    )
    expected = np.concatenate([left.reshape(32, 4, 4)[..., :3], right.reshape(32, 4, 4)[..., 1:]], 2)
    assert_allclose(read_raster(tmp_path / "patches.tif"), expected, atol=1e-4)
    for options, message in (({"overlap": 8}, "multiple of 32"), ({"preview": tmp_path / "a.png"}, "needs classes")):
        with pytest.raises(InvalidInputError, match=message):
            backbone.segment(scene, tmp_path / "patches.tif", **options)


def test_a_model_of_other_units_warns_of_reflectance(tmp_path, mapped):
    llm = LLM(tiny_prithvi(tmp_path / "model", "landslides"))
    assert not mapped(write_raster(tmp_path / "own.tif", COUNTS / 2500 - 1), llm)[1].warnings
    for settings in ({}, {"scales": [1e-4] * 6}):
        assert "not reflectance" in mapped(write_raster(tmp_path / "a.tif", COUNTS, **settings), llm)[1].warnings[0]


def test_unknown_statistics_are_refused(tmp_path):
    other = json.loads(json.dumps(CONFIG["pretrained_cfg"])) | {"data": {"class_path": "my.BurnDataModule"}}
    llm = LLM(PRITHVI, hf_overrides={"pretrained_cfg": other})
    with pytest.raises(InvalidInputError, match=r"statistics .* are unknown, as its config gives no means"):
        llm.segment(write_raster(tmp_path / "a.tif", COUNTS), tmp_path / "mask.tif")
