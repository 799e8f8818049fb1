"""Prithvi as vLLM's examples call it."""

import base64

import numpy as np
import pytest
import torch

from spanwise import LLM, InvalidInputError
from tests.support.scenes import PRITHVI, expected_chances, reflectances, write_scene

rasterio = pytest.importorskip("rasterio")


@pytest.fixture(scope="module")
def prithvi():
    return LLM(PRITHVI, skip_tokenizer_init=True, io_processor_plugin="terratorch_segmentation", dtype="float32")


@pytest.mark.parametrize("form", ["path", "url", "b64_json"])
def test_a_scene_goes_in_and_its_mask_comes_out(prithvi, tmp_path, form):
    values, gaps = reflectances(40, 50), np.eye(40, 50, dtype=bool)
    path = write_scene(tmp_path / "scene.tif", values, gaps, nodata=0)
    data = {"path": str(path), "url": path.as_uri(), "b64_json": base64.b64encode(path.read_bytes()).decode()}[form]
    fields = {"data": data, "data_format": form, "image_format": "tiff"}
    torch.set_default_dtype(torch.float16)  # as the example does
    try:
        prompts = [{"data": fields}, fields | {"out_data_format": "path", "out_path": str(tmp_path)}]
        inline, saved = (result.outputs.data for result in prithvi.encode(prompts, pooling_task="plugin"))
    finally:
        torch.set_default_dtype(torch.float32)
    with open(saved, "rb") as file, rasterio.open(saved) as mask:
        assert file.read() == base64.b64decode(inline)
        expected = np.where(gaps, 0, 255 * (expected_chances(values, gaps, 512).argmax(0) > 0))
        assert (mask.read(1) == expected).mean() > 0.999


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"data": "a"}, "data_format is not valid"),
        ({"data": "a", "data_format": "b64_json"}, "is not base64"),
        ({"data": "absent.tif", "data_format": "path"}, "is not a file"),
        ({"data": "a", "data_format": "path", "scales": 2}, "unknown field 'scales'"),
    ],
)
def test_a_bad_scene_is_refused(prithvi, fields, cause):
    with pytest.raises(InvalidInputError, match=cause):
        prithvi.encode(fields, pooling_task="plugin")


def test_a_location_of_none_is_no_location(prithvi):
    tile = {"pixel_values": torch.randn(6, 32, 32)}
    prompts = [
        {"prompt_token_ids": [1], "multi_modal_data": {"image": own}}
        for own in (tile, tile | {"location_coords": None})
    ]
    assert torch.equal(*(result.outputs.data for result in prithvi.encode(prompts, use_tqdm=False)))
