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


def expected_chances(values, gaps, tile, place=CENTRE):
    height, width = gaps.shape
    pixels = np.pad((values - MEANS) / DEVIATIONS * ~gaps, [(0, 0), (0, -height % tile), (0, -width % tile)], "reflect")
    location = place and torch.tensor([place]).half().float()
    rows = [
        torch.cat([plain_model()(part, location) for part in strip.split(tile, 3)], 3)
        for strip in torch.from_numpy(pixels)[None].float().split(tile, 2)
    ]
    return torch.cat(rows, 2)[0, :, :height, :width].softmax(0).numpy()
