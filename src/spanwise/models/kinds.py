"""Tells from a config alone what kind of model it describes, for those that are no plain text decoder."""

import re
from typing import Any

from spanwise.models.model import HEADS

AUDIO_FIELDS = {"num_mel_bins", "conv_dim", "sampling_rate", "audio_config", "feature_projection_input_dim"}
IMAGE_FIELDS = {"num_channels", "image_size", "backbone_config", "backbone"}
RECURRENT_FIELDS = {"state_size", "ssm_cfg", "ssm_state_size", "mamba_d_state", "rescale_every"}
DUAL_ENCODER_NAME = re.compile(r"clip|siglip|DualEncoder", re.IGNORECASE)
ENCODER_NAME = re.compile(r"bert(?!decoder)|ForMaskedLM$|EncoderModel$", re.IGNORECASE)


def kind_of(name: str, config: dict[str, Any]) -> str | None:
    """Words for an error message, such as "an image model", for the architecture `name`.

    Gives None for what may be a text decoder with a usual head.
    """
    body = _body_of(name, config)
    head = re.search(r"For([A-Z]\w+)$", name)
    if head and not name.endswith((*HEADS, "ForConditionalGeneration")) and body in (None, "a text encoder"):
        task = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", head[1]).lower()
        return f"{body or 'a model'} with a head for {task}"
    return body


def _body_of(name: str, config: dict[str, Any]) -> str | None:
    fields = {field for field, value in config.items() if value is not None}
    if "_diffusers_version" in fields:
        return "a diffusion model"
    if {"architecture", "pretrained_cfg"} <= fields:
        return "an image model of timm's"
    if "vision_config" in fields:
        return "an image and text embedding model" if DUAL_ENCODER_NAME.search(name) else "a vision-language model"
    if fields & AUDIO_FIELDS:
        return "a speech or audio model"
    if fields & IMAGE_FIELDS and "vocab_size" not in fields:
        return "an image model"
    if fields & RECURRENT_FIELDS:
        return "a language model with state-space or recurrent layers"
    if config.get("is_encoder_decoder") and not name.endswith("EncoderModel"):
        return "an encoder-decoder model"
    if (ENCODER_NAME.search(name) or "type_vocab_size" in fields) and not config.get("is_decoder"):
        return "a text encoder"
    return None
