"""Tiny Prithvi checkpoints in the published layouts, with weights from a seed in the shapes that terratorch gave."""

import json
import math
import zlib
from pathlib import Path

import numpy as np
import torch
import yaml

FIXTURES = Path(__file__).parents[1] / "data" / "prithvi-models"
BANDS = ["BLUE", "GREEN", "RED", "NIR_NARROW", "SWIR_1", "SWIR_2"]
BROAD_BANDS = ["BLUE", "GREEN", "RED", "NIR_BROAD", "SWIR_1", "SWIR_2"]
TINY = {"embed_dim": 32, "depth": 5, "num_heads": 2}
SELECT, RESHAPE = {"name": "SelectIndices", "indices": [0, 2, 3, 4]}, {"name": "ReshapeTokensToImage"}
PYRAMID = {"name": "LearnedInterpolateToPyramidal"}


def bare(name, patch):
    saved = {
        **TINY,
        **{"img_size": 224, "num_frames": 4, "patch_size": [1, patch, patch], "in_chans": 6, "mlp_ratio": 4},
        **{"decoder_embed_dim": 16, "decoder_depth": 1, "decoder_num_heads": 2, "mask_ratio": 0.75},
        "coords_encoding": ["time", "location"] if name.endswith("_tl") else [],
        "coords_scale_learn": name.endswith("_tl"),
        "bands": ["B02", "B03", "B04", "B05", "B06", "B07"],
        "mean": [1087.0, 1342.0, 1433.0, 2734.0, 1958.0, 1363.0],
        "std": [2248.0, 2179.0, 2178.0, 1850.0, 1242.0, 1049.0],
    }
    return {"architecture": name, "num_features": TINY["embed_dim"], "pretrained_cfg": saved}


def tuned(backbone, args, module, data, **task):
    sizes = {f"backbone_{name}": size for name, size in TINY.items()}
    args = {"backbone": backbone, "backbone_pretrained": False, "backbone_bands": BANDS, **sizes, **args}
    task = {"model_factory": "EncoderDecoderFactory", "model_args": args, **task}
    return {
        "model": {"class_path": "terratorch.tasks.SemanticSegmentationTask", "init_args": task},
        "data": {"class_path": module, "init_args": data},
    }


UPERNET = {"decoder": "UperNetDecoder", "decoder_channels": 16, "rescale": True, "head_dropout": 0.1}
UNET = {"decoder": "UNetDecoder", "decoder_channels": [32, 24, 16, 8]}
CONFIGS = {
    "backbone": bare("prithvi_eo_v2_300_tl", 16),
    "backbone_600": bare("prithvi_eo_v2_600", 14),
    "burn_scars": tuned(
        "prithvi_eo_v2_300",
        {**UNET, "necks": [SELECT, RESHAPE, PYRAMID], "num_classes": 2},
        "GenericNonGeoSegmentationDataModule",
        {
            "output_bands": BANDS,
            "means": [0.0333, 0.057, 0.0589, 0.2323, 0.1973, 0.1194],
            "stds": [0.0227, 0.0268, 0.04, 0.0779, 0.0871, 0.0724],
        },
        class_names=["Not burned", "Burn scar"],
    ),
    "crops": tuned(
        "prithvi_eo_v2_300_tl",
        {
            **UPERNET,
            "backbone_num_frames": 3,
            "necks": [SELECT, RESHAPE | {"effective_time_dim": 3}],
            "num_classes": 13,
        },
        "MultiTemporalCropClassificationDataModule",
        {"bands": BANDS},
    ),
    "landslides": tuned(
        "prithvi_eo_v2_600",
        {
            **UPERNET,
            "backbone_bands": BROAD_BANDS,
            "head_channel_list": [12, 8],
            "necks": [SELECT, RESHAPE],
            "num_classes": 2,
        },
        "Landslide4SenseNonGeoDataModule",
        {
            "bands": BROAD_BANDS,
            "test_transform": [{"class_path": "albumentations.Resize", "init_args": {"height": 224, "width": 224}}],
        },
    ),
    # The other settings that are read, all at once.
    "custom": tuned(
        "prithvi_eo_v2_600_tl",
        {
            **UNET,
            "backbone_bands": [0, 1, 2, 3],
            "backbone_num_frames": 2,
            "backbone_img_size": 112,
            "backbone_mlp_ratio": 2,
            "backbone_coords_encoding": ["time"],
            "backbone_out_indices": [0, 1, 3, -1],
            "necks": [RESHAPE | {"effective_time_dim": 2}, SELECT | {"indices": [1, 0, 2, -1]}, PYRAMID],
            "head_kwargs": {"channel_list": [6]},
            "num_classes": 3,
        },
        "GenericNonGeoSegmentationDataModule",
        {},
    ),
}


def drawn(name, *shape):
    """Normal numbers that depend on the name alone. NumPy never changes this generator's stream."""
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)).float()


def weight(name, shape):
    """A random tensor of a size that keeps activations near 1. Batch norms get statistics far from 0 and 1."""
    values = drawn(name, *shape) if shape else torch.tensor(0)
    if name.endswith(("running_var", ".scale")) or (len(shape) == 1 and name.endswith("weight")):
        return (0.3 * values).exp()
    return values * (1.2 / math.sqrt(math.prod(shape[1:])) if name.endswith("weight") else 0.3)


def tiny_prithvi(folder, kind):
    """Writes a checkpoint of one of the kinds in `CONFIGS`, with the files that its publishers give."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    shapes = json.loads((FIXTURES / "shapes.json").read_text())[kind]
    tensors = {name: weight(name, shape) for name, shape in shapes.items()}
    if kind.startswith("backbone"):
        (folder / "config.json").write_text(json.dumps(CONFIGS[kind]))
        torch.save(tensors, folder / "Prithvi_EO_V2.pt")
    else:
        config, weights = ("burn_scars_config.yaml", "a.pt") if kind == "burn_scars" else ("config.yaml", "last.ckpt")
        (folder / config).write_text(yaml.safe_dump(CONFIGS[kind]))
        torch.save(
            {"state_dict": {f"model.{name}": own for name, own in tensors.items()}, "epoch": 3}, folder / weights
        )
    return folder


def _tile(name, *shape, dates=0, place=False):
    tile = {"pixel_values": drawn(name, *shape)}
    if dates:
        tile["temporal_coords"] = torch.tensor([[[2021.0 + at // 2, 40 + 97 * at] for at in range(dates)]])
    return tile | ({"location_coords": torch.tensor([[45.1, -93.4]])} if place else {})


CASES = {
    "backbone": [
        _tile("a", 1, 6, 4, 48, 32, dates=4, place=True),
        _tile("b", 1, 6, 1, 224, 224),
        _tile("c", 1, 6, 2, 16, 80, dates=2),
    ],
    "backbone_600": [_tile("d", 1, 6, 3, 42, 70)],
    "burn_scars": [_tile("e", 1, 6, 128, 128), _tile("f", 1, 6, 45, 70)],
    "crops": [_tile("g", 1, 6, 3, 64, 64, dates=3, place=True), _tile("h", 1, 6, 3, 40, 20)],
    "landslides": [_tile("i", 1, 6, 224, 224), _tile("j", 1, 6, 50, 75)],
    "custom": [_tile("k", 1, 4, 2, 60, 50, dates=2)],
}
"""The inputs whose outputs are saved. Of logits, every `STRIDE`th row and column is kept."""
STRIDE = 5


def full_size(kind, backbone):
    """The model_args of a published recipe on this backbone."""
    args = CONFIGS[kind]["model"]["init_args"]["model_args"]
    args = {name: value for name, value in args.items() if name.removeprefix("backbone_") not in TINY}
    depth = 32 if "600" in backbone else 24 if "300" in backbone else 12
    select = SELECT | {"indices": [depth // 4 * at - 1 for at in (1, 2, 3, 4)]}
    args |= {"backbone": backbone, "necks": [select, *args["necks"][1:]]}
    args |= {"decoder_channels": [512, 256, 128, 64] if kind == "burn_scars" else 256}
    return args | ({"head_channel_list": [128, 64]} if kind == "landslides" else {})


FULL_SIZES = [
    ("burn_scars", "prithvi_eo_v2_300"),
    ("burn_scars", "prithvi_eo_v2_tiny_tl"),
    ("burn_scars", "prithvi_eo_v2_100_tl"),
    ("crops", "prithvi_eo_v2_300_tl"),
    ("crops", "prithvi_eo_v2_600_tl"),
    ("landslides", "prithvi_eo_v2_600"),
]


def fingerprint(shapes):
    """A count and a checksum of the names and shapes of the tensors that inference reads."""
    read = {name: list(own) for name, own in shapes.items() if not name.endswith(("num_batches_tracked", "pos_embed"))}
    return {
        "numbers": sum(map(math.prod, read.values())),
        "crc32": zlib.crc32(json.dumps(read, sort_keys=True).encode()),
    }
