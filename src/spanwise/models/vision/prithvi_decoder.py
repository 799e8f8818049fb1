"""From four of Prithvi's layers to class logits: terratorch's necks, a decoder and its segmentation head."""

from collections.abc import Callable
from itertools import pairwise

from torch import Tensor
from torch.nn import functional

from spanwise.core.span import Tile
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import Array
from spanwise.layers.convolution import PatchConv
from spanwise.layers.map_convolution import ConvRelu, ConvTranspose2x, on_map
from spanwise.layers.weights import Weights
from spanwise.models.vision.prithvi_config import LEVELS, DecoderConfig, PrithviConfig
from spanwise.models.vision.unet import UNet
from spanwise.models.vision.upernet import UperNet


class FeaturePyramid:
    """Scales four `[height, width, channels]` maps of one size by 4, 2, 1 and 1/2."""

    def __init__(self, weights: Weights, width: int) -> None:
        self.widths = [width // 4, width // 2, width, width]
        self.quadruple = (
            ConvTranspose2x(weights.under("fpn1.0"), width, width // 2, norm=weights.under("fpn1.1")),
            ConvTranspose2x(weights.under("fpn1.3"), width // 2, width // 4),
        )
        self.double = ConvTranspose2x(weights.under("fpn2.0"), width, width // 2)

    def __call__(self, maps: list[Tensor]) -> list[Tensor]:
        finest = self.quadruple[1](self.quadruple[0](maps[0]))
        return [finest, self.double(maps[1]), maps[2], on_map(functional.max_pool2d, maps[3], 2)]


class PrithviDecoder:
    def __init__(self, config: PrithviConfig, decoder: DecoderConfig, weights: Weights) -> None:
        self._config, self._kernels = config, weights.kernels
        self._kernels.share_threads_with_torch()
        width = config.width * (config.dates or 1)  # a patch's dates lie side by side
        # terratorch moved the pyramid from the decoder to a neck, and a config may be newer than its weights.
        holder = weights.holding("fpn1.0.weight", decoder.pyramid or "decoder", "decoder", "neck.2")
        self.pyramid = FeaturePyramid(holder, width) if decoder.pyramid or holder.has("fpn1.0.weight") else None
        widths = self.pyramid.widths if self.pyramid else [width] * LEVELS
        self.decoder: Callable[[list[Tensor]], Tensor] = (
            UperNet(weights.under("decoder"), widths, *decoder.channels)
            if decoder.name == "UperNetDecoder"
            else UNet(weights.under("decoder.decoder"), widths, decoder.channels)
        )
        head, channels = weights.under("head.head"), [decoder.channels[-1], *decoder.head_channels]
        self.head = [ConvRelu(head.under(f"0.{at}.0"), *sizes, 3) for at, sizes in enumerate(pairwise(channels))]
        self.classifier = PatchConv(head.under("2"), config.classes, channels[-1], 1, 1)

    def __call__(self, tile: Tile, states: list[Buffer]) -> Array:
        """From four layers' `[1 + dates × rows × columns, width]` to `[1, classes, height, width]`."""
        config, kernels = self._config, self._kernels
        height, width = tile.inputs()["pixel_values"].shape[-2:]
        rows, columns = config.patches_along(height), config.patches_along(width)
        by_date = (kernels.as_tensor(layer)[1:].unflatten(0, (-1, rows, columns)) for layer in states)
        maps = [own.permute(1, 2, 0, 3).flatten(2) for own in by_date]
        x = self.decoder(self.pyramid(maps) if self.pyramid else maps)
        for layer in self.head:
            x = layer(x)
        logits = kernels.as_tensor(self.classifier(kernels.upload(x.flatten(0, 1)))).view(*x.shape[:2], -1)
        padded = rows * config.patch, columns * config.patch
        full = functional.interpolate(logits.permute(2, 0, 1)[None].contiguous(), padded, mode="bilinear")
        full = full.narrow(2, config.margins(height)[0], height).narrow(3, config.margins(width)[0], width)
        return full.contiguous().cpu().numpy()
