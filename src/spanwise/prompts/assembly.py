"""Builds the kind of prompt parser that a model needs."""

from dataclasses import replace
from functools import partial

from spanwise.config import ModelShape
from spanwise.models.model import Model
from spanwise.models.vision.tower import TensorTower
from spanwise.options import EngineArgs
from spanwise.prompts.media.sources import Sources
from spanwise.prompts.media.tensor_parser import TensorParser
from spanwise.prompts.parser import PromptParser
from spanwise.prompts.tokenizers.tokenizer import Tokenizer

MAX_CHARACTERS_PER_TOKEN = 64


def build_parser(
    args: EngineArgs,
    model: Model,
    shape: ModelShape,
    tokenizer: Tokenizer | None,
    max_model_len: int,
    no_images_reason: str | None,
) -> PromptParser:
    """A parser for text and embeddings, for those and images, or for named tensors alone."""
    if tokenizer is not None:
        tokenizer.max_characters = max(tokenizer.max_characters, MAX_CHARACTERS_PER_TOKEN * max_model_len)
    sizes = shape.vocab_size, shape.hidden_size, max_model_len
    sources = Sources(args.allowed_local_media_path, args.allowed_media_domains)
    plain = PromptParser(args.model, tokenizer, *sizes, args.enable_prompt_embeds, sources=sources)
    if isinstance(model.tower, TensorTower):
        return TensorParser(**vars(plain), measure=model.tower.measure, takes_media=args.enable_mm_embeds)
    if model.images is None or model.tower is None:
        return replace(plain, no_images_reason=model.no_images_reason or no_images_reason)
    from spanwise.prompts.media.image_processor import ImageProcessor  # which needs Pillow

    needed_tokenizer = partial(plain.require_tokenizer, "image")
    return replace(
        plain, image_processor=ImageProcessor(model.images, args, shape.hidden_size, needed_tokenizer, sources)
    )
