"""The mask's format, its areas and its polygons."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.features
import rasterio.warp
import torch

from spanwise import InvalidInputError
from spanwise.cli.main import main
from spanwise.geo import polygons
from spanwise.geo.grid import Grid
from tests.support.scenes import COUNTS, PRITHVI, expected_chances, write_raster


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The tiny model finds water everywhere. This copy finds it in half of `COUNTS`."""
    folder, saved = tmp_path_factory.mktemp("even"), torch.load(PRITHVI / "weights.pt")
    land, water = np.log(expected_chances(COUNTS / 10000, np.zeros((64, 64), bool), 64))
    saved["state_dict"]["model.head.head.2.bias"][1] -= float(np.median(water - land))
    torch.save(saved, folder / "weights.pt")
    return Path(shutil.copy(PRITHVI / "config.json", folder)).parent


def test_the_mask_is_a_cog_with_names_colours_and_areas(tmp_path, capsys, model):
    values = np.zeros((6, 600, 1100), np.uint16)
    values[:, :64, :64] = COUNTS
    scene = write_raster(tmp_path / "scene.tif", values, corner=(-5000, 5000000), crs="+proj=tmerc +lon_0=-70")
    flags = ["--tile", "128", "--bbox", "-71,45,-69,46", "--polygons", "--preview"]
    for _ in range(2):  # each output may replace its like
        assert main(["segment", "--model", str(model), str(scene), str(tmp_path / "mask.tif"), *flags]) == 0
    assert {path.name for path in tmp_path.iterdir()} == {"scene.tif", "mask.tif", "mask.geojson", "mask.png"}
    with rasterio.open(tmp_path / "mask.tif") as mask:
        water, tags = int((mask.read(1) == 1).sum()), mask.tags()
        assert (mask.tags(ns="IMAGE_STRUCTURE")["LAYOUT"], mask.overviews(1), mask.nodata) == ("COG", [2, 4], 255)
        assert (tags["CLASS_0"], tags["CLASS_1"], mask.colormap(1)[1]) == ("land", "water", (0, 110, 255, 255))
        assert set(np.unique(mask.read(1, out_shape=(150, 275)))) <= {0, 1, 255}
    outlined = [
        own["properties"]["square_km"] for own in json.loads((tmp_path / "mask.geojson").read_text())["features"]
    ]
    assert [float(tags["CLASS_1_SQUARE_KM"]), sum(outlined)] == pytest.approx([water * 1e-4] * 2)
    assert 1000 < water < 3000
    assert capsys.readouterr().out.split()[-5:] == [
        "1",
        "water",
        f"{water:,}",
        f"{water / 4096:.1%}",
        f"{water / 1e4:.4f}",
    ]


@pytest.mark.parametrize(
    ("crs", "side", "corner", "square_km"),
    [
        ("EPSG:4326", 1 / 64, (10, 60.5), 111.412 * 55.800),  # the tabled lengths of a degree at 60 degrees north
        ("EPSG:3857", 10, (0, 8399738 + 320), 0.64**2 * 0.25 * (111.412 * 55.8) / (111.3195**2 / 2)),
        ("EPSG:2263", 10, (1e6, 2e5), (640 * 0.3048006e-3) ** 2),  # in feet
        (None, 10, (0, 0), None),
    ],
)
def test_areas_are_those_on_the_ground(tmp_path, mapped, crs, side, corner, square_km):
    classes = mapped(write_raster(tmp_path / "a.tif", COUNTS, side, corner, crs=crs))[1].classes
    assert sum(own.pixels for own in classes) == 64 * 64
    if square_km is None:
        assert [own.square_km for own in classes] == [None, None]
    else:
        assert sum(own.square_km for own in classes) == pytest.approx(square_km, rel=1e-4)


@pytest.mark.parametrize("window", [1024, 16])
def test_polygons_are_the_masks_whole_regions(tmp_path, monkeypatch, window):
    monkeypatch.setattr(polygons, "WINDOW_SIDE", window)
    noise, path = np.random.default_rng(0).choice([0, 1, 255], (50, 40), p=[0.3, 0.6, 0.1]), tmp_path / "water.geojson"
    drafts = (
        write_raster(tmp_path / name, own.astype(np.uint8)) for name, own in (("mask.tif", noise), ("b", 0 * noise))
    )
    with rasterio.open(next(drafts)) as mask, rasterio.open(next(drafts), "r+") as seams:
        polygons.write_polygons(path, mask, seams, Grid.of(mask), {1: "water"})
    features = json.loads(path.read_text())["features"]
    with rasterio.open(tmp_path / "mask.tif") as mask:
        water = mask.read(1) == 1
        shapes = rasterio.warp.transform_geom("EPSG:4326", mask.crs, [feature["geometry"] for feature in features])
        assert np.array_equal(rasterio.features.rasterize(shapes, water.shape, transform=mask.transform), water)
    assert len(features) == len(list(rasterio.features.shapes(water.astype(np.uint8), water))) > 3
    assert sum(own["properties"]["square_km"] for own in features) == pytest.approx(water.sum() * 1e-4)
    for feature in features:
        for at, ring in enumerate(feature["geometry"]["coordinates"]):
            x, y = (np.array(ring) - ring[0]).T
            assert math.copysign(1, x[:-1] @ y[1:] - x[1:] @ y[:-1]) == (-1 if at else 1)


def test_polygons_are_cut_at_the_antimeridian_and_need_a_crs(tmp_path, prithvi):
    options = {"tile": 64, "polygons": tmp_path / "water.geojson", "use_tqdm": False}
    scene = write_raster(tmp_path / "a.tif", COUNTS, 1000, (800000, 100000), crs="EPSG:32660")
    prithvi.segment(scene, tmp_path / "mask.tif", **options)
    kinds = {own["geometry"]["type"] for own in json.loads(options["polygons"].read_text())["features"]}
    assert kinds == {"MultiPolygon"}
    with pytest.raises(InvalidInputError, match="no CRS"):
        prithvi.segment(write_raster(tmp_path / "b.tif", COUNTS, crs=None), tmp_path / "mask.tif", **options)
