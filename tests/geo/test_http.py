"""Scenes over HTTP: the same options as in Python, and nothing read from outside the allowed folder."""

import base64
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
from numpy.testing import assert_allclose
from PIL import Image

from tests.support import serving
from tests.support.scenes import COUNTS, PRITHVI, SENTINEL, read_raster, write_raster, write_vrt


@pytest.fixture(scope="module")
def allowed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    for place in ("inside/bands", "outside"):
        for name, values in zip(SENTINEL, COUNTS, strict=True):
            write_raster(folder / place / f"{name}.tif", values)
    return folder / "inside"


@pytest.fixture(scope="module")
def server(allowed):
    with serving.serve(PRITHVI, "--allowed-local-media-path", allowed, "--allowed-output-path", allowed) as server:
        yield server


def encoded(path):
    return base64.b64encode(Path(path).read_bytes()).decode()


def post(server, data, form="b64_json", **fields):
    return server.post("/pooling", data={"data": data, "data_format": form, "tile": 64, **fields})["data"]


def chances(reply):
    return read_raster(io.BytesIO(base64.b64decode(reply["probabilities"])))


def test_options_and_outputs_equal_pythons(server, tmp_path, mapped, prithvi):
    values = COUNTS[::-1] * 2 + 2000
    values[:, :9] = 7
    scene = write_raster(tmp_path / "a.tif", values)
    options = {"scale": 5e-5, "offset": -0.1, "nodata": 7, "bands": SENTINEL[::-1], "dates": ["2024-03-01"]}
    options |= {"bbox": [500100, 4999400, 500600, 5000000], "overlap": 8}
    expected, result = mapped(scene, **options)
    outputs = {"probabilities": True, "preview": True, "polygons": True, "mask_encoding": "classes"}
    reply = post(server, encoded(scene), **options, **outputs, colour="red")
    assert_allclose(chances(reply), expected, atol=1e-5)
    with rasterio.open(io.BytesIO(base64.b64decode(reply["data"]))) as mask:
        assert (mask.nodata, mask.tags()["CLASS_1"]) == (255, "water")
        assert np.array_equal(mask.read(1), np.where(np.isnan(expected[0]), 255, expected.argmax(0)))
    assert Image.open(io.BytesIO(base64.b64decode(reply["preview"]))).size == (50, 60)
    assert (reply["summary"], reply["classes"]) == (result.summary, [vars(own) for own in result.classes])
    assert reply["warnings"] == ["The field 'colour' in data is unknown, and was ignored."]

    data = {"data": encoded(scene), "data_format": "b64_json", "tile": 64, **outputs}
    assert server.post("/pooling", data=data, **options)["data"]["probabilities"] == reply["probabilities"]
    saved = post(server, encoded(scene), **options, **outputs, out_data_format="path")
    assert json.loads(Path(saved["polygons"]).read_text()) == reply["polygons"]
    (offline,) = prithvi.encode(data | options)
    assert (offline.outputs.data, offline.outputs.polygons) == (reply["data"], reply["polygons"])


def test_a_scene_of_several_files(server, allowed, tmp_path, plain):
    files = {f"{name}.tif": encoded(allowed / "bands" / f"{name}.tif") for name in SENTINEL}
    vrt = write_vrt(allowed / "stack.vrt", [f"bands/{name}" for name in sorted(files)])
    tagged = write_raster(allowed / "tagged.tif", COUNTS + 1000)
    bands = "".join(f'<PAMRasterBand band="{at}"><Offset>-1000</Offset></PAMRasterBand>' for at in range(1, 7))
    (allowed / "tagged.tif.aux.xml").write_text(f"<PAMDataset>{bands}</PAMDataset>")
    for at, name in enumerate(files):
        (allowed / name).symlink_to(shutil.copy(allowed / "bands" / name, allowed / f"blob{at}"))
    for data, form in (
        (sorted(files), "path"),
        (files, "b64_json"),
        (files | {"all.vrt": encoded(write_vrt(tmp_path / "all.vrt", files))}, "b64_json"),
        ({"bands.zip": encoded(shutil.make_archive(tmp_path / "bands", "zip", allowed / "bands"))}, "b64_json"),
        ("bands", "path"),
        ([f"bands/{name}" for name in files], "path"),
        (str(vrt), "path"),
        (str(tagged), "path"),
    ):
        assert_allclose(chances(post(server, data, form, probabilities=True)), plain(), atol=2e-4)


def test_a_scenes_embedding(server, allowed, prithvi):
    data = {"data": str(allowed / "bands"), "data_format": "path", "tile": 64}
    reply = server.post("/pooling", data=data, task="token_embed")["data"]
    assert_allclose(reply["embedding"], prithvi.embed(data)[0].outputs.embedding, atol=1e-5)
    assert_allclose(
        read_raster(io.BytesIO(base64.b64decode(reply["data"]))).mean((1, 2)), reply["embedding"], atol=1e-5
    )


def test_no_file_leads_outside_the_allowed_folder(server, allowed, tmp_path):
    outside, names = allowed.parent / "outside", [f"{name}.tif" for name in SENTINEL]
    leaving = write_vrt(allowed / "leaving.vrt", [f"../outside/{name}" for name in names]).read_text()
    staying = write_vrt(allowed / "staying.vrt", [f"bands/{name}" for name in names]).read_text()
    texts = {
        "lower.vrt": leaving.replace("SourceFilename", "sourcefilename"),
        "attribute.vrt": staying.replace("<ComplexSource>", f'<ComplexSource sourceFilename="{outside}/B02.tif">'),
        "raw.vrt": staying.replace('band="1"', 'band="1" subClass="VRTRawRasterBand"'),
        "prefixed.vrt": staying.replace('"1">bands', f'"0">GTIFF_DIR:1:{outside}'),
        "disguised.tif": leaving,
        "masked.tif.msk": leaving,
        "described.tif.aux.xml": (
            f'<PAMDataset><Metadata domain="OVERVIEWS"><MDI key="OVERVIEW_FILE">{outside}/B02.tif</MDI></Metadata>'
            "</PAMDataset>"
        ),
    }
    for name, text in texts.items():
        (allowed / name).write_text(text)
    write_vrt(allowed / "nested.vrt", ["disguised.tif"] * 6)
    for name in ("masked.tif", "described.tif", "linked.tif", "pointing.tif"):
        write_raster(allowed / name, COUNTS)
    with rasterio.open(allowed / "pointing.tif", "r+") as file:
        file.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=str(outside / "B02.tif"))
    (outside / "secret.xml").write_text("<PAMDataset/>")
    (allowed / "linked.tif.aux.xml").symlink_to(outside / "secret.xml")
    (allowed / "links").mkdir()
    for name in names:
        (allowed / "links" / name).symlink_to(outside / name)
    absolute = write_vrt(tmp_path / "absolute.vrt", [allowed / "bands" / name for name in names])
    for data, form, named in (
        *(
            (name, "path", "may use")
            for name in ("leaving.vrt", "prefixed.vrt", "disguised.tif", "linked.tif", "links")
        ),
        *((name, "path", "does not allow") for name in ("lower.vrt", "attribute.vrt", "raw.vrt")),
        *((name, "path", "for its overviews") for name in ("described.tif", "pointing.tif")),
        *((name, "path", "cannot be read") for name in ("nested.vrt", "masked.tif")),
        (encoded(absolute), "b64_json", "may use"),
        ({"../a.tif": encoded(allowed / "masked.tif")}, "b64_json", "not a plain file name"),
    ):
        reply = server.send("/pooling", data={"data": data, "data_format": form})
        assert (reply.status_code, named in reply.text) == (400, True), (data, reply.text)
        assert str(outside) not in reply.text
