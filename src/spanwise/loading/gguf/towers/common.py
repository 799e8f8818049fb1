"""The settings that towers share."""

from spanwise.loading.gguf.layout import Config
from spanwise.loading.gguf.settings import Settings

MAX_SIDE = 1 << 14
"""The longest side of an image or a patch, in pixels."""
LAYERS = "v.blk"
EPSILON = "attention.layer_norm_epsilon"


def statistics(settings: Settings) -> Config:
    """The image processor's means and deviations."""
    return {name: settings.get(name, [0.5] * 3) for name in ("image_mean", "image_std")}
