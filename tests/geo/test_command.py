"""`spanwise segment` on one file, against the same network in plain PyTorch."""

import json
import logging
import math

import numpy as np
import pytest
import rasterio
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS

from spanwise.cli.main import main
from spanwise.geo.tiling import stretches
from tests.support.scenes import CONFIG, PRITHVI, expected_chances, reflectances, write_scene


@given(side=st.integers(1, 300), tile=st.integers(32, 90), overlap=st.integers(0, 31))
def test_tiles_cover_each_pixel_once_and_mirror_the_edge(side, tile, overlap):
    parts, mirrored = stretches(side, tile, overlap), np.pad(np.arange(side), (0, tile), mode="reflect")
    assert np.concatenate([part.pixels(tile, side)[part.kept] for part in parts]).tolist() == list(range(side))
    assert all(np.array_equal(part.pixels(tile, side), mirrored[part.start : part.start + tile]) for part in parts)


def segment(scene, mask, *flags):
    return main(["segment", str(PRITHVI), str(scene), str(mask), "--tile", "64", *map(str, flags)])


@pytest.mark.parametrize(
    ("saving", "flags"),
    [
        ({}, []),
        ({"bands": [1, 2, 3, 8, 11, 12], "count": 13, "dtype": "int16", "nodata": -9999, "compress": "deflate"}, []),
        (
            {
                "bands": [1, 2, 3, 8, 10, 11],
                "count": 12,
                "nodata": 0,
                "tiled": True,
                "blockxsize": 16,
                "blockysize": 16,
            },
            [],
        ),
        ({"dtype": "float32", "scale": 1, "nodata": math.nan, "interleave": "band"}, []),
        ({"dtype": "float64", "scale": 1, "nodata": 1e20}, []),
        ({"bands": [7, 6, 5, 2, 1, 0], "count": 8, "shift": 1000}, ["--bands", "7,6,5,2,1,0", "--offset", "-0.1"]),
        ({"scale": 20000, "nodata": 7, "declares": False}, ["--scale", "5e-5", "--nodata", "7"]),
    ],
    ids=str,
)
def test_scenes_as_people_save_them(tmp_path, caplog, saving, flags):
    values, gaps = reflectances(150, 100), np.zeros((150, 100), bool)
    gaps[:64, :70] = gaps[100, 90] = "nodata" in saving
    source = write_scene(tmp_path / "scene.tif", values, gaps, **saving)
    with caplog.at_level(logging.INFO):
        assert (
            segment(source, tmp_path / "mask.tif", "--preview", tmp_path / "view.png", *flags, "--probabilities") == 0
        )
    assert "6 tiles" in caplog.text
    assert "longitude 3.006, latitude 45.147" in caplog.text

    expected = expected_chances(values, gaps, tile=64)
    with rasterio.open(source) as scene, rasterio.open(tmp_path / "mask.tif") as mask:
        assert (mask.crs, mask.transform, mask.nodata, mask.dtypes) == (scene.crs, scene.transform, 255, ("uint8",))
        classes = mask.read(1)
    with rasterio.open(tmp_path / "mask.probabilities.tif") as file:
        np.testing.assert_allclose(chances := file.read(), np.where(gaps, np.nan, expected), atol=1e-4)
    assert np.array_equal(classes, np.where(gaps, 255, chances.argmax(0)))
    assert np.array_equal(np.array(Image.open(tmp_path / "view.png")).sum(2) == 0, gaps)


def test_overlapping_tiles_keep_their_middles(tmp_path):
    values, gaps = reflectances(64, 112), np.zeros((64, 112), bool)
    source = write_scene(tmp_path / "scene.tif", values, gaps, crs=None)
    assert segment(source, tmp_path / "mask.tif", "--overlap", "16", "--probabilities", tmp_path / "p.tif") == 0
    left, right = (expected_chances(values[:, :, at : at + 64], gaps[:, :64], 64, place=None) for at in (0, 48))
    with rasterio.open(tmp_path / "p.tif") as file:
        np.testing.assert_allclose(file.read(), np.concatenate([left[..., :56], right[..., 8:]], 2), atol=1e-4)


def test_a_crs_kept_beside_the_file_comes_along_and_an_older_masks_does_not(tmp_path):
    values, gaps = reflectances(9, 9), np.zeros((9, 9), bool)
    for name, crs in (("rare.tif", "+proj=eqearth"), ("usual.tif", "EPSG:32631")):
        assert segment(write_scene(tmp_path / name, values, gaps, crs=crs), tmp_path / "mask.tif") == 0
        with rasterio.open(tmp_path / name) as scene, rasterio.open(tmp_path / "mask.tif") as mask:
            assert mask.crs == scene.crs is not None
    assert not list(tmp_path.glob(".*"))


def test_control_points_with_no_crs_come_along(tmp_path):
    points = [GroundControlPoint(row, column, column * 10, -row * 10) for row, column in ((0, 0), (0, 9), (9, 0))]
    with rasterio.open(tmp_path / "scene.tif", "w", "GTiff", 9, 9, 6, CRS(), dtype="uint16", gcps=points) as file:
        file.write(np.full((6, 9, 9), 900, np.uint16))
    assert segment(tmp_path / "scene.tif", tmp_path / "mask.tif") == 0
    with rasterio.open(tmp_path / "mask.tif") as mask:
        assert [(point.x, point.y) for point in mask.gcps[0]] == [(0, 0), (90, 0), (0, -90)]


def test_a_thin_scene_counts_as_its_whole_tiles(prithvi, tmp_path):
    source = write_scene(tmp_path / "thin.tif", reflectances(1, 2000), np.zeros((1, 2000), bool))
    with pytest.raises(ValueError, match="too large"):
        prithvi.segment(source, tmp_path / "mask.tif", max_pixels=512 * 512)


def test_tiles_are_resized_where_the_checkpoint_says_so(tmp_path):
    resize = {"class_path": "albumentations.Resize", "init_args": {"height": 32, "width": 32}}
    saved = CONFIG["pretrained_cfg"] | {"data": {"init_args": {"test_transform": [resize]}}}
    values, gaps = reflectances(32, 32), np.zeros((64, 64), bool)
    source = write_scene(tmp_path / "scene.tif", values.repeat(2, 1).repeat(2, 2), gaps, crs=None)
    flags = ["--hf-overrides", json.dumps({"pretrained_cfg": saved}), "--probabilities", tmp_path / "p.tif"]
    assert segment(source, tmp_path / "mask.tif", *flags) == 0
    expected = expected_chances(values, gaps[:32, :32], 32, place=None).repeat(2, 1).repeat(2, 2)
    with rasterio.open(tmp_path / "p.tif") as file:
        np.testing.assert_allclose(file.read(), expected, atol=1e-4)


def test_only_earlier_outputs_are_replaced_unless_asked(tmp_path, capsys):
    values, gaps, mask = reflectances(70, 70), np.zeros((70, 70), bool), tmp_path / "mask.tif"
    scene, other = (write_scene(tmp_path / name, values, gaps) for name in ("a.tif", "b.tif"))
    labels, photograph = write_scene(tmp_path / "labels.tif", values[:1], gaps, bands=[0], count=1), tmp_path / "c.png"
    Image.new("RGB", (9, 9)).save(photograph)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for outputs in ([other], [labels], [mask, "--preview", photograph], [mask, "--probabilities", other]):
        assert segment(scene, *outputs) == 1
        assert "--overwrite" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

    outputs = [other, "--preview", photograph, "--probabilities"]
    assert segment(scene, *outputs, "--overwrite") == segment(scene, *outputs) == 0
    assert other.read_bytes() != before[other]


def test_a_failure_is_named_and_harms_no_file(tmp_path, capsys):
    values, gaps, mask = reflectances(200, 70), np.zeros((200, 70), bool), tmp_path / "mask.tif"
    good, narrow = (
        write_scene(tmp_path / "good.tif", values, gaps),
        write_scene(tmp_path / "7.tif", values, gaps, count=7),
    )
    (tmp_path / "cut.tif").write_bytes(good.read_bytes()[:120_000])
    (tmp_path / "text.tif").write_text("<html>Please sign in to download this.</html>")
    mask.write_text("an earlier result")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for scene, output, flags, named in (
        (
            tmp_path / "cut.tif",
            mask,
            ["--scale", "1e-4", "--probabilities"],
            "'cut.tif' cannot be read as a whole GeoTIFF",
        ),
        (tmp_path / "text.tif", mask, [], "GeoTIFF"),
        (tmp_path / "absent.tif", mask, [], "not a file"),
        (narrow, mask, [], "7 bands"),
        (good, mask, ["--bands", "1,2,3,4,5,6"], "from 0 to 5"),
        (good, mask, ["--overlap", "64"], "overlap"),
        (good, mask, ["--tile", "2048"], "too large"),
        (good, mask, ["--tile", "300000"], "too large"),
        (good, mask, ["--preview", tmp_path / "no" / "view.png"], "cannot be written"),
        (good, good, [], "also the scene"),
    ):
        assert segment(scene, output, "--overwrite", *flags) == 1
        assert named in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
