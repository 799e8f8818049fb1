"""The vision towers of mmproj files. Each reader gives what its tower adds to a model's config, and a `Layout`."""

from collections.abc import Callable
from typing import NamedTuple

from spanwise.loading.gguf.layout import Config, Layout
from spanwise.loading.gguf.settings import Settings
from spanwise.loading.gguf.towers import gemma4, qwen, siglip


class TowerKind(NamedTuple):
    read: Callable[[Settings, Settings, Config], tuple[Config, Layout]]
    """From the tower's settings, and the text model's settings and config."""
    architectures: tuple[str, ...]
    """The GGUF architectures of the text models that it may belong to."""
    token: str | None = None
    """A token that their vocabulary must have, if most models of the architecture take no images."""
    body: str = "model."
    """The prefix under which its family then looks for the text model."""


TOWERS = {
    "qwen3vl_merger": TowerKind(qwen.read_qwen, tuple(qwen.STEMS)),
    "gemma3": TowerKind(siglip.read_gemma3, ("gemma3",)),
    "gemma4v": TowerKind(gemma4.read_tower, ("gemma4",)),
    "gemma4uv": TowerKind(gemma4.read_unified, ("gemma4",)),
    "idefics3": TowerKind(siglip.read_idefics3, ("llama",), "<fake_token_around_image>", "model.text_model."),
}
"""By `projector_type`."""
