"""Reads the config of a Prithvi-EO checkpoint: the bare backbone's, or terratorch's for a fine-tuned model."""

import math
from typing import Any, NamedTuple

from spanwise.config import ModelShape
from spanwise.core.errors import unsupported
from spanwise.core.step import Tap
from spanwise.kernels.interface import AttentionSpec
from spanwise.layers.attention import cache_spec
from spanwise.models.vision.prithvi_data import (
    DATA_MODULES,
    FLOODS,
    HLS_BANDS,
    DataModule,
    Settings,
    band_names_of,
    class_of,
    entries,
    section,
    statistics_of,
    transform_size,
)
from spanwise.utils import checks

DEFAULT_SIDE, LONGEST_SIDE = 1024, 2048
PRETRAINING_SIDE, SCENE_TILE = 224, 512
LEVELS = 4  # the blocks whose outputs a decoder takes
LANDSAT_BANDS = ["B02", "B03", "B04", "B05", "B06", "B07"]  # how the bare backbone's config numbers `HLS_BANDS`


class Backbone(NamedTuple):
    width: int
    depth: int
    heads: int
    patch: int


BACKBONES = {
    "prithvi_eo_v2_tiny_tl": Backbone(192, 12, 3, 16),
    "prithvi_eo_v2_100_tl": Backbone(768, 12, 12, 16),
    "prithvi_eo_v2_300": Backbone(1024, 24, 16, 16),
    "prithvi_eo_v2_300_tl": Backbone(1024, 24, 16, 16),
    "prithvi_eo_v2_600": Backbone(1280, 32, 16, 14),
    "prithvi_eo_v2_600_tl": Backbone(1280, 32, 16, 14),
}
DECODERS = ("UperNetDecoder", "UNetDecoder")
PYRAMID = "LearnedInterpolateToPyramidal"
NECKS = {
    "SelectIndices": {"indices"},
    "ReshapeTokensToImage": {"effective_time_dim", "remove_cls_token", "temporal_inputs"},
    PYRAMID: set[str](),
}
"""The supported necks, each with the settings that it may have."""

# Every key of `model_args` must be in one of the next three.
READ = {
    *("backbone", "decoder", "necks", "num_classes", "decoder_channels", "decoder_scale_modules", "head_channel_list"),
    *("backbone_embed_dim", "backbone_depth", "backbone_num_heads", "backbone_patch_size", "backbone_mlp_ratio"),
    *("backbone_img_size", "backbone_bands", "backbone_num_frames", "backbone_coords_encoding", "backbone_out_indices"),
}
WITHOUT_EFFECT = {
    *("backbone_pretrained", "backbone_pretrained_bands", "backbone_ckpt_path", "backbone_in_chans", "aux_decoders"),
    *("backbone_drop_path", "backbone_drop_path_rate", "backbone_coords_scale_learn", "head_dropout"),
}
REQUIRED: dict[str, tuple[Any, ...]] = {
    "rescale": (True,),
    "backbone_padding": ("reflect",),
    "backbone_vpt": (False,),
    "backbone_vit_adapter": (False,),
    "backbone_use_temporal": (False,),
    "backbone_encoder_only": (True,),
    "decoder_pool_scales": ([1, 2, 3, 6], (1, 2, 3, 6)),
    "decoder_align_corners": (True,),
    "decoder_use_batchnorm": (True, "batchnorm"),
    "remove_cls_token": (True,),
    "temporal_inputs": (False,),
}
"""Settings that are supported only at terratorch's default, with its spellings."""


class DecoderConfig(NamedTuple):
    """A fine-tuned model's necks, decoder and head."""

    name: str
    taps: tuple[Tap, ...]
    """The outputs of the four blocks that it reads."""
    channels: tuple[int, ...]
    """UperNet's one width, or that of each of UNet's blocks."""
    pyramid: str | None
    """The module that holds the learned feature pyramid, if there is one."""
    head_channels: tuple[int, ...]


class PrithviConfig:
    bands: int
    band_names: tuple[str, ...] | None
    dates: int | None
    """The dates in a tile, terratorch's `num_frames`, or None for any number."""
    patch: int
    width: int
    side_unit: int
    """A tile's sides are padded, by reflection, to a multiple of this."""
    longest_side: int = LONGEST_SIDE
    """The longest side of a tile of one date, in pixels."""
    tile: int
    """The default side of a scene's tiles."""
    resize: tuple[int, int] | None
    """The size that a scene's tiles are scaled to, if the checkpoint asks for one."""
    means: tuple[float, ...] | None
    deviations: tuple[float, ...] | None
    statistics_source: str
    """For messages: where `means` came from, such as "of Sen1Floods11", or a clause that says why it is None."""
    reflectance_unit: float | None
    """What a reflectance of 1 is in the units of the statistics. None if stored values go in as they are."""
    classes: int
    """0 for the bare backbone."""
    class_names: tuple[str, ...]
    located: bool
    """Whether the backbone embeds `location_coords`."""
    dated: bool
    """Whether it embeds `temporal_coords`."""
    decoder: DecoderConfig | None

    def __init__(self, config: dict[str, Any]) -> None:
        saved = section(config, "pretrained_cfg")
        if "architecture" in config and not config.get("architectures"):
            self._read_bare(config, saved)
        else:
            self._read_tuned(config, saved)
        self.declared_inputs = tuple(section(saved, "input", "data"))
        """The tensors that vLLM's clients are told to send, whether or not the backbone uses them."""
        one_tile = self.positions(self.dates or 1, *(self.resize or (self.tile, self.tile)))
        most, default = (max(one_tile, self.positions(1, side, side)) for side in (LONGEST_SIDE, DEFAULT_SIDE))
        self.shape = ModelShape(1, self.width, (cache_spec(self.heads),) * self.depth, most, False, default)

    def margins(self, side: int) -> tuple[int, int]:
        """The pixels that are mirrored before and after a side."""
        missing = -side % self.side_unit
        return missing // 2, missing - missing // 2

    def patches_along(self, side: int) -> int:
        return (side + sum(self.margins(side))) // self.patch

    def positions(self, dates: int, height: int, width: int) -> int:
        """How much of `max_model_len` a tile takes."""
        return 1 + dates * self.patches_along(height) * self.patches_along(width)

    def _read_bare(self, config: Settings, saved: Settings) -> None:
        self._read_backbone(checks.choice("architecture", config["architecture"], BACKBONES), saved, "")
        listed = _band_list(saved, "bands") or list(range(checks.size(saved, "in_chans", len(HLS_BANDS))))
        self.bands = len(listed)
        self.band_names = HLS_BANDS if listed == LANDSAT_BANDS else band_names_of({}, None, listed)
        self.dates, self.decoder, self.classes, self.class_names = None, None, 0, ()
        self.side_unit, self.tile, self.resize = self.patch, self.grid * self.patch, None
        self._read_statistics(config, {"means": saved.get("mean"), "stds": saved.get("std")}, None)

    def _read_tuned(self, config: Settings, saved: Settings) -> None:
        task, args = _task_and_model_args(saved)
        self._read_backbone(args["backbone"], args, "backbone_")
        listed = _band_list(args, "backbone_bands") or list(HLS_BANDS)
        self.bands, self.dates = len(listed), checks.size(args, "backbone_num_frames", 1)
        self.decoder, self.classes = _decoder(args, self.depth, self.dates), checks.size(args, "num_classes")
        self.side_unit = 2 * self.patch  # the coarsest level of a pyramid halves the grid of patches

        data, module_name = section(saved, "data", "init_args"), class_of(section(saved, "data"))
        module = DATA_MODULES.get(module_name)
        self.band_names = band_names_of(data, module, listed)
        names = tuple(map(str, checks.items("class_names", task.get("class_names") or (), "names")))
        if names and len(names) != self.classes:
            raise checks.invalid("class_names", f"a list of {self.classes} names, as num_classes says", list(names))
        if not module_name and self._is_flood_model(args["backbone"], names):
            module = FLOODS  # vLLM's first layout has no data section
        self._read_statistics(config, data, module)
        if not names and module and len(module.class_names) == self.classes:
            names = module.class_names
        self.class_names = names or tuple(f"class {at}" for at in range(self.classes))
        self.resize = transform_size(data, "test_transform", "Resize", "RandomResizedCrop")
        self.tile = min(module.tile if module else self._training_side(saved, args), LONGEST_SIDE)

    def _read_backbone(self, name: str, settings: Settings, prefix: str) -> None:
        """Both kinds of config have the same settings, but terratorch's have a prefix."""
        usual = BACKBONES[name]
        self.width = checks.size(settings, f"{prefix}embed_dim", usual.width)
        self.depth = checks.size(settings, f"{prefix}depth", usual.depth)
        heads = checks.size(settings, f"{prefix}num_heads", usual.heads)
        if self.width % math.lcm(16, heads):
            raise checks.invalid(f"{prefix}embed_dim", f"a multiple of 16 and of its {heads} heads", self.width)
        self.heads = AttentionSpec(heads, heads, self.width // heads, (self.width // heads) ** -0.5)
        ratio = checks.number(f"{prefix}mlp_ratio", settings.get(f"{prefix}mlp_ratio") or 4, 1, 64)
        self.mlp_width = int(self.width * ratio)
        self.patch = _side(settings, f"{prefix}patch_size", usual.patch, 1)
        self.grid = _side(settings, f"{prefix}img_size", PRETRAINING_SIDE, self.patch) // self.patch
        """The side of the position table, which is resized to each tile's grid."""
        field = f"{prefix}coords_encoding"
        coordinates = ["time", "location"] * name.endswith("_tl") if settings.get(field) is None else settings[field]
        coordinates = [checks.choice(field, own, ("time", "location")) for own in checks.strings(field, coordinates)]
        self.dated, self.located = "time" in coordinates, "location" in coordinates

    def _read_statistics(self, config: Settings, data: Settings, module: DataModule | None) -> None:
        found = statistics_of(config, data, module, self.band_names, self.bands)
        self.means, self.deviations, self.reflectance_unit, self.statistics_source = found

    def _is_flood_model(self, backbone: str, class_names: tuple[str, ...]) -> bool:
        """Whether a config that names no data module has the shape of the published Sen1Floods11 model."""
        decoder, named = self.decoder, " ".join(class_names).lower()
        return (
            (backbone, self.classes, self.band_names, self.dates) == ("prithvi_eo_v2_300_tl", 2, HLS_BANDS, 1)
            and decoder is not None
            and (decoder.name, decoder.head_channels) == ("UperNetDecoder", ())
            and (not named or "water" in named or "flood" in named)
        )

    def _training_side(self, saved: Settings, args: Settings) -> int:
        """The side of the tiles that the model was trained on, from the first part of the config that tells."""
        if shape := section(saved, "input", "data", "pixel_values").get("shape"):
            return checks.integer("shape", checks.items("shape", shape, "sizes")[-1], 1)
        crop = transform_size(section(saved, "data", "init_args"), "train_transform", "RandomCrop", "CenterCrop")
        if size := self.resize or crop:
            return min(size)
        return self.grid * self.patch if "backbone_img_size" in args or self.dates != 1 else SCENE_TILE


def _task_and_model_args(saved: Settings) -> tuple[Settings, Settings]:
    """The task's settings, and its `model_args`, flattened and without nulls, from either of vLLM's layouts."""
    task = section(saved, "model", "init_args") or section(saved, "task_args")
    if name := class_of(section(saved, "model")) or task.get("task"):
        checks.choice("the task", name, ["SemanticSegmentationTask"])
    if factory := task.get("model_factory"):
        checks.choice("model_factory", factory, ["EncoderDecoderFactory"])
    args = dict(section(saved, "model_args") or section(task, "model_args"))
    for part in ("backbone", "decoder", "head"):
        args |= {f"{part}_{name}": value for name, value in section(args, f"{part}_kwargs").items()}
        args.pop(f"{part}_kwargs", None)
    args = {name: value for name, value in args.items() if value is not None}
    checks.choice("backbone", args.get("backbone"), BACKBONES)  # before its settings, which another's would not fit
    checks.choice("decoder", args.get("decoder"), DECODERS)
    _check_settings(args, READ | WITHOUT_EFFECT | REQUIRED.keys(), "model_args")
    return task, args


def _check_settings(settings: Settings, known: set[str], place: str) -> None:
    for name, value in settings.items():
        if value is not None and name not in known:
            raise unsupported(f"{checks.quoted(name)} in {place}", "use a checkpoint that was trained without it")
        if value is not None and value not in REQUIRED.get(name, [value]):
            raise unsupported(f"{name}={checks.quoted(value)}", f"use a checkpoint in which it is {REQUIRED[name][0]}")


def _decoder(args: Settings, depth: int, dates: int) -> DecoderConfig:
    necks = entries(args, "necks")
    names = [checks.choice("necks", str(neck.get("name")), NECKS) for neck in necks]
    if len(set(names)) != len(names) or PYRAMID in names[:-1]:
        raise checks.refusal("necks", f"necks is {names}", f"list each neck once, with {PYRAMID} last")
    blocks = _chosen(args, "backbone_out_indices", list(range(depth)))
    for name, neck in zip(names, necks, strict=True):
        _check_settings(neck, {"name", *NECKS[name]}, f"the neck {name}")
        blocks = _chosen(neck, "indices", blocks)
        if name == "ReshapeTokensToImage" and (stacked := checks.size(neck, "effective_time_dim", 1)) != dates:
            problem = f"effective_time_dim is {stacked}, and backbone_num_frames is {dates}"
            raise checks.refusal("effective_time_dim", problem, "make them equal")
    if len(blocks) != LEVELS:
        raise checks.invalid("necks", "a SelectIndices of four blocks", blocks)

    pyramid = f"neck.{len(names) - 1}" if PYRAMID in names else None
    if args["decoder"] == "UperNetDecoder":
        channels: tuple[int, ...] = (checks.size(args, "decoder_channels", 256),)
    elif len(channels := _sizes(args, "decoder_channels")) != LEVELS:
        raise checks.invalid("decoder_channels", "a list of four sizes", list(channels))
    if args.get("decoder_scale_modules"):
        if pyramid or args["decoder"] != "UperNetDecoder":
            raise unsupported("decoder_scale_modules", f"it is for UperNetDecoder without {PYRAMID}")
        pyramid = "decoder"
    taps = tuple(Tap("residual", block + 1) for block in blocks)
    return DecoderConfig(args["decoder"], taps, channels, pyramid, _sizes(args, "head_channel_list"))


def _chosen(settings: Settings, name: str, blocks: list[int]) -> list[int]:
    """The blocks at the indices in this setting, or all if it is absent."""
    if settings.get(name) is None:
        return blocks
    indices = checks.items(name, settings[name], "block numbers")
    return [blocks[checks.integer(name, at, -len(blocks), len(blocks) - 1)] for at in indices]


def _sizes(settings: Settings, name: str) -> tuple[int, ...]:
    return tuple(checks.integer(name, size, 1) for size in checks.items(name, settings.get(name) or (), "sizes"))


def _band_list(settings: Settings, name: str) -> list[Any]:
    return checks.items(name, settings.get(name) or (), "bands")


def _side(settings: Settings, name: str, default: int, low: int) -> int:
    """The side of a square, given as one number, as two, or as three of which the first is one date."""
    given = settings.get(name) or default
    side = given[-1] if isinstance(given, list | tuple) else given
    if isinstance(given, list | tuple) and list(given) not in ([side, side], [1, side, side]):
        raise unsupported(f"{name}={checks.quoted(given)}", "use a checkpoint in which it is a square, of one date")
    return checks.integer(name, side, low, LONGEST_SIDE)
