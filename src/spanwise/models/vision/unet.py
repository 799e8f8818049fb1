"""The UNet decoder: from four `[height, width, channels]` maps, finest first, to one of the finest's size."""

import torch
from torch import Tensor
from torch.nn import functional

from spanwise.layers.map_convolution import ConvRelu, on_map
from spanwise.layers.weights import Weights


class UNet:
    """Each block enlarges the map so far and joins the next finer one to it. The last has none left to join."""

    def __init__(self, weights: Weights, widths: list[int], channels: tuple[int, ...]) -> None:
        def unit(name: str, inputs: int, outputs: int) -> ConvRelu:
            return ConvRelu(weights.under(f"{name}.0"), inputs, outputs, 3, weights.under(f"{name}.1"))

        carried, joined = [widths[-1], *channels[:-1]], [*reversed(widths[:-1]), 0]
        self.blocks = [
            (
                unit(f"blocks.{at}.conv1", carried[at] + joined[at], outputs),
                unit(f"blocks.{at}.conv2", outputs, outputs),
            )
            for at, outputs in enumerate(channels)
        ]

    def __call__(self, maps: list[Tensor]) -> Tensor:
        *finer, x = maps
        for first, second in self.blocks:
            if finer:
                skip = finer.pop()
                x = torch.cat([on_map(functional.interpolate, x, skip.shape[:2], mode="nearest"), skip], dim=2)
            x = second(first(x))
        return x
