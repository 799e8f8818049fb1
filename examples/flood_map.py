"""Runs Prithvi on one tile: python flood_map.py [MODEL]

With no model it uses the tests' tiny one, whose weights are random. For whole scenes, use `spanwise segment`.
"""

import sys
from pathlib import Path

import torch

from spanwise import LLM

llm = LLM(sys.argv[1] if sys.argv[1:] else Path(__file__).parent.parent / "tests" / "data" / "prithvi-tiny")
tile = {
    "pixel_values": torch.randn(6, 512, 512),  # six bands of reflectance, each normalised to mean 0 and variance 1
    "location_coords": torch.tensor([[-0.8, 38.1]]),
}
(result,) = llm.encode({"multi_modal_data": tile})
water = result.outputs.data[0].argmax(0) == 1
print(f"Logits of shape {list(result.outputs.data.shape)}; {water.float().mean():.0%} of the tile is water")
