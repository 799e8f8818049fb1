"""Prithvi with UperNet in ordinary PyTorch modules, under the checkpoint's names: an oracle, and a peer to time."""

from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional

FULL_SIZE = {
    "architectures": ["PrithviGeoSpatialMAE"],
    "pretrained_cfg": {
        "model_args": {
            "backbone": "prithvi_eo_v2_300_tl",
            "decoder": "UperNetDecoder",
            "decoder_channels": 256,
            "decoder_scale_modules": True,
            "num_classes": 2,
            "necks": [{"name": "SelectIndices", "indices": [5, 11, 17, 23]}, {"name": "ReshapeTokensToImage"}],
        }
    },
}


def holder(**parts):
    module = nn.Module()
    for name, part in parts.items():
        setattr(module, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)
    return module


def unit(inputs, outputs, size):
    conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, norm=nn.BatchNorm2d(outputs), relu=nn.ReLU(inplace=True)))


def resize(x, like):
    return functional.interpolate(x, like.shape[2:], mode="bilinear", align_corners=True)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm1, self.norm2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = holder(qkv=nn.Linear(width, 3 * width), proj=nn.Linear(width, width))
        self.mlp = holder(fc1=nn.Linear(width, 4 * width), fc2=nn.Linear(4 * width, width))

    def forward(self, x):
        qkv = self.attn.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.attn.proj(functional.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2))
        return x + self.mlp.fc2(functional.gelu(self.mlp.fc1(self.norm2(x))))


class PlainPrithvi(nn.Module):
    def __init__(self, config):
        super().__init__()
        args = config["pretrained_cfg"]["model_args"]
        width, channels = args.get("backbone_embed_dim", 1024), args["decoder_channels"]
        self.indices = args["necks"][0]["indices"]
        self.encoder = holder(
            cls_token=torch.zeros(1, 1, width),
            patch_embed=holder(proj=nn.Conv3d(6, width, (1, 16, 16), (1, 16, 16))),
            temporal_embed_enc=holder(scale=torch.ones(1)),
            location_embed_enc=holder(scale=torch.ones(1)),
            blocks=nn.ModuleList(
                Block(width, args.get("backbone_num_heads", 16)) for _ in range(args.get("backbone_depth", 24))
            ),
            norm=nn.LayerNorm(width),
        )
        self.encoder.register_buffer("pos_embed", torch.zeros(1, 197, width))
        self.decoder = holder(
            fpn1=nn.Sequential(
                nn.ConvTranspose2d(width, width // 2, 2, 2),
                nn.BatchNorm2d(width // 2),
                nn.GELU(),
                nn.ConvTranspose2d(width // 2, width // 4, 2, 2),
            ),
            fpn2=nn.Sequential(nn.ConvTranspose2d(width, width // 2, 2, 2)),
            psp_modules=nn.ModuleList(
                nn.Sequential(nn.AdaptiveAvgPool2d(n), unit(width, channels, 1)) for n in (1, 2, 3, 6)
            ),
            bottleneck=unit(width + 4 * channels, channels, 3),
            lateral_convs=nn.ModuleList(unit(width // share, channels, 1) for share in (4, 2, 1)),
            fpn_convs=nn.ModuleList(unit(channels, channels, 3) for _ in range(3)),
            fpn_bottleneck=unit(4 * channels, channels, 3),
        )
        self.head = holder(
            head=nn.Sequential(nn.Identity(), nn.Identity(), nn.Conv2d(channels, args["num_classes"], 1))
        )

    def forward(self, pixels, location=None):
        height, width = pixels.shape[2:]
        down, across = -height % 32, -width % 32
        pixels = functional.pad(
            pixels, (across // 2, across - across // 2, down // 2, down - down // 2), mode="reflect"
        )
        logits = self.head.head(self.decode(self.encode(pixels, location)))
        logits = functional.interpolate(logits, pixels.shape[2:], mode="bilinear")
        return logits[..., down // 2 : down // 2 + height, across // 2 : across // 2 + width]

    def encode(self, pixels, location):
        encoder = self.encoder
        x = encoder.patch_embed.proj(pixels[:, :, None])[:, :, 0]
        table = encoder.pos_embed[:, 1:].unflatten(1, (14, 14)).permute(0, 3, 1, 2)
        grid, x = x.shape[2:], x + functional.interpolate(table, x.shape[2:], mode="bicubic", align_corners=True)
        x = x.flatten(2).transpose(1, 2)
        if location is not None:
            angles = location.reshape(2, 1) * 10000 ** -(torch.arange(x.shape[2] // 4) / (x.shape[2] // 4))
            x = x + encoder.location_embed_enc.scale * torch.cat([angles.sin(), angles.cos()], 1).flatten()
        x, states = torch.cat([encoder.cls_token, x], 1), []
        for block in encoder.blocks:
            states.append(x := block(x))
        states[-1] = encoder.norm(x)
        return [states[index][:, 1:].transpose(1, 2).unflatten(2, grid) for index in self.indices]

    def decode(self, maps):
        decoder, coarse = self.decoder, functional.max_pool2d(maps[3], 2)
        context = [resize(module(coarse), coarse) for module in decoder.psp_modules]
        above = decoder.bottleneck(torch.cat([coarse, *context], 1))
        outputs, finer = [above], [decoder.fpn1(maps[0]), decoder.fpn2(maps[1]), maps[2]]
        for at in (2, 1, 0):
            above = decoder.lateral_convs[at](finer[at]) + resize(above, finer[at])
            outputs.insert(0, decoder.fpn_convs[at](above))
        return decoder.fpn_bottleneck(torch.cat([resize(output, outputs[0]) for output in outputs], 1))
