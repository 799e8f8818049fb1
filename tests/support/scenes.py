"""Synthetic scenes, and what the plain network makes of them."""

import functools
import json
from pathlib import Path

import numpy as np
import rasterio
import torch

from tests.support.plain_prithvi import PlainPrithvi

PRITHVI = Path(__file__).parents[1] / "data" / "prithvi-tiny"
CONFIG = json.loads((PRITHVI / "config.json").read_text())
MEANS = np.array([0.1412956, 0.13795798, 0.12353792, 0.30902815, 0.2044958, 0.11912015])[:, None, None]
DEVIATIONS = np.array([0.07406382, 0.07370365, 0.08692279, 0.11798815, 0.09772074, 0.07659938])[:, None, None]
CENTRE = (3.006, 45.147)  # of UTM 31N's (500500, 4999250), well within float16's rounding
SENTINEL = ["B02", "B03", "B04", "B8A", "B11", "B12"]
COUNTS = np.random.default_rng(1).integers(100, 5000, (6, 32, 32), np.uint16).repeat(2, 1).repeat(2, 2)
"""Reflectance times 10,000, in pixels of 10 m that are the same at 20 m."""


@functools.cache
def plain_model():
    model = PlainPrithvi(CONFIG).eval().requires_grad_(False)
    saved = torch.load(PRITHVI / "weights.pt")["state_dict"]
    model.load_state_dict({name.removeprefix("model."): tensor for name, tensor in saved.items()})
    return model


def reflectances(height, width):
    return np.random.default_rng(0).integers(100, 5000, (6, height, width)) / 10000


def write_scene(path, values, gaps, bands=range(6), count=6, scale=10000, shift=0, declares=True, **profile):
    profile = {"dtype": "uint16", "crs": "EPSG:32631", "nodata": None} | profile
    stored = np.full((count, *gaps.shape), 0.5 * scale)
    stored[list(bands)] = values if scale == 1 else (values * scale).round() + shift
    stored[:, gaps] = profile["nodata"] if declares else profile.pop("nodata")
    size = {"count": count, "height": gaps.shape[0], "width": gaps.shape[1]}
    with rasterio.open(
        path, "w", "GTiff", transform=rasterio.Affine(10, 0, 500000, 0, -10, 5000000), **size, **profile
    ) as file:
        file.write(stored.astype(profile["dtype"]))
    return path


def write_raster(path, values, metres=10, corner=(500000, 5000000), tags=None, band_tags=None, **settings):
    """Writes `[bands, h, w]` or `[h, w]` as it is. `settings` are keywords of `rasterio.open`, or attributes."""
    values = values[None] if values.ndim == 2 else values
    attributes = {name: settings.pop(name) for name in ("descriptions", "scales", "offsets") if name in settings}
    transform = rasterio.Affine(metres, 0, corner[0], 0, -metres, corner[1])
    profile = {"driver": "GTiff", "crs": "EPSG:32631", "transform": transform, "dtype": values.dtype} | settings
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, "w", count=len(values), height=values.shape[1], width=values.shape[2], **profile) as file:
        file.write(values)
        file.update_tags(**tags or {})
        for index, own in enumerate(band_tags or (), 1):
            file.update_tags(index, **own)
        for name, value in attributes.items():
            setattr(file, name, value)
    return path


def write_vrt(path, sources, side=64):
    """As `gdalbuildvrt -separate` writes it, with a band for each file."""
    place = f'xOff="0" yOff="0" xSize="{side}" ySize="{side}"'
    bands = (
        f'<VRTRasterBand dataType="UInt16" band="{band}"><ComplexSource><SourceFilename relativeToVRT="1">{source}'
        f"</SourceFilename><SourceBand>1</SourceBand><SrcRect {place}/><DstRect {place}/></ComplexSource>"
        "</VRTRasterBand>"
        for band, source in enumerate(sources, 1)
    )
    head = f'<VRTDataset rasterXSize="{side}" rasterYSize="{side}"><SRS>EPSG:32631</SRS>'
    path.write_text(f"{head}<GeoTransform>500000, 10, 0, 5000000, 0, -10</GeoTransform>{''.join(bands)}</VRTDataset>")
    return path


def read_raster(path):
    with rasterio.open(path) as file:
        return file.read()


def expected_chances(values, gaps, tile, place=CENTRE):
    height, width = gaps.shape
    pixels = np.pad((values - MEANS) / DEVIATIONS * ~gaps, [(0, 0), (0, -height % tile), (0, -width % tile)], "reflect")
    location = place and torch.tensor([place]).half().float()
    rows = [
        torch.cat([plain_model()(part, location) for part in strip.split(tile, 3)], 3)
        for strip in torch.from_numpy(pixels)[None].float().split(tile, 2)
    ]
    return torch.cat(rows, 2)[0, :, :height, :width].softmax(0).numpy()
