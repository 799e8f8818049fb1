"""UperNet: four layers of a vision transformer in, a map of class logits out. Maps are `[height, width, channels]`."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from spanwise.layers.convolution import PatchConv
from spanwise.layers.map_convolution import ConvNormRelu, ConvTranspose2x
from spanwise.layers.weights import Weights

POOL_SIZES = (1, 2, 3, 6)


class UperNet:
    def __init__(self, weights: Weights, width: int, channels: int, classes: int) -> None:
        self._kernels = weights.kernels
        self._kernels.share_threads_with_torch()
        decoder, pyramid = weights.under("decoder"), weights.holding("fpn1.0.weight", "decoder", "neck.2")
        self.quadruple = (
            ConvTranspose2x(pyramid.under("fpn1.0"), width, width // 2, norm=pyramid.under("fpn1.1")),
            ConvTranspose2x(pyramid.under("fpn1.3"), width // 2, width // 4),
        )
        self.double = ConvTranspose2x(pyramid.under("fpn2.0"), width, width // 2)
        self.pooled = [ConvNormRelu(decoder.under(f"psp_modules.{at}.1"), width, channels, 1) for at in range(4)]
        self.bottleneck = ConvNormRelu(decoder.under("bottleneck"), width + 4 * channels, channels, 3)
        self.laterals = [
            ConvNormRelu(decoder.under(f"lateral_convs.{at}"), width >> (2 - at), channels, 1) for at in range(3)
        ]
        self.smoothers = [ConvNormRelu(decoder.under(f"fpn_convs.{at}"), channels, channels, 3) for at in range(3)]
        self.fusion = ConvNormRelu(decoder.under("fpn_bottleneck"), 4 * channels, channels, 3)
        self.head = PatchConv(weights.under("head.head.2"), classes, channels, 1, 1)

    def __call__(self, maps: list[Tensor]) -> Tensor:
        """Gives logits at four times the maps' size."""
        finer = [self.quadruple[1](self.quadruple[0](maps[0])), self.double(maps[1]), maps[2]]
        coarse = _apply(functional.max_pool2d, maps[3], 2)
        pools = (_apply(functional.adaptive_avg_pool2d, coarse, size) for size in POOL_SIZES)
        context = [_resized(unit(pool), coarse) for unit, pool in zip(self.pooled, pools, strict=True)]
        levels = [lateral(level) for lateral, level in zip(self.laterals, finer, strict=True)]
        levels.append(self.bottleneck(torch.cat([coarse, *context], dim=2)))
        for at in (2, 1, 0):
            levels[at] = levels[at] + _resized(levels[at + 1], levels[at])
        levels[:3] = [smoother(level) for smoother, level in zip(self.smoothers, levels, strict=False)]
        fused = self.fusion(torch.cat([levels[0], *(_resized(level, levels[0]) for level in levels[1:])], dim=2))
        return self._kernels.as_tensor(self.head(self._kernels.upload(fused.flatten(0, 1)))).view(*fused.shape[:2], -1)


def _apply(operation: Callable[..., Tensor], x: Tensor, *arguments: object, **options: object) -> Tensor:
    return operation(x.contiguous()[None].permute(0, 3, 1, 2), *arguments, **options)[0].permute(1, 2, 0)


def _resized(x: Tensor, like: Tensor) -> Tensor:
    return _apply(functional.interpolate, x, like.shape[:2], mode="bilinear", align_corners=True)
