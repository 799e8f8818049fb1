"""The UperNet decoder: from four `[height, width, channels]` maps, finest first, to one of the finest's size."""

import torch
from torch import Tensor
from torch.nn import functional

from spanwise.layers.map_convolution import ConvRelu, on_map
from spanwise.layers.weights import Weights

POOL_SIZES = (1, 2, 3, 6)


class UperNet:
    """Pyramid pooling on the coarsest map, a top-down feature pyramid, and a fusion of all its levels."""

    def __init__(self, weights: Weights, widths: list[int], channels: int) -> None:
        def unit(name: str, inputs: int, size: int) -> ConvRelu:
            return ConvRelu(weights.under(f"{name}.conv"), inputs, channels, size, weights.under(f"{name}.norm"))

        self.pooled = [unit(f"psp_modules.{at}.1", widths[3], 1) for at in range(4)]
        self.bottleneck = unit("bottleneck", widths[3] + 4 * channels, 3)
        self.laterals = [unit(f"lateral_convs.{at}", widths[at], 1) for at in range(3)]
        self.smoothers = [unit(f"fpn_convs.{at}", channels, 3) for at in range(3)]
        self.fusion = unit("fpn_bottleneck", 4 * channels, 3)

    def __call__(self, maps: list[Tensor]) -> Tensor:
        *finer, coarse = maps
        pools = (on_map(functional.adaptive_avg_pool2d, coarse, size) for size in POOL_SIZES)
        context = [_resized(unit(pool), coarse) for unit, pool in zip(self.pooled, pools, strict=True)]
        levels = [lateral(level) for lateral, level in zip(self.laterals, finer, strict=True)]
        levels.append(self.bottleneck(torch.cat([coarse, *context], dim=2)))
        for at in (2, 1, 0):
            levels[at] = levels[at] + _resized(levels[at + 1], levels[at])
        levels[:3] = [smoother(level) for smoother, level in zip(self.smoothers, levels, strict=False)]
        return self.fusion(torch.cat([levels[0], *(_resized(level, levels[0]) for level in levels[1:])], dim=2))


def _resized(x: Tensor, like: Tensor) -> Tensor:
    return on_map(functional.interpolate, x, like.shape[:2], mode="bilinear", align_corners=True)
