"""The dictionaries that a prompt may be."""

from typing import Any, NotRequired, TypedDict

from PIL.Image import Image
from torch import Tensor


class _Options(TypedDict, total=False):
    cache_salt: str
    multi_modal_data: dict[str, Any]
    multi_modal_uuids: dict[str, Any]
    mm_processor_kwargs: dict[str, Any]


class TextPrompt(_Options):
    prompt: str


class TokensPrompt(_Options):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]


class EmbedsPrompt(_Options):
    """With `prompt_is_token_ids`, True takes a position from the ids and False from the tensor."""

    prompt_embeds: Tensor
    prompt_token_ids: NotRequired[list[int]]
    prompt_is_token_ids: NotRequired[list[bool]]
    prompt: NotRequired[str]


class PartsPrompt(_Options):
    parts: list[str | list[int] | Tensor | Image]


PromptType = str | list[int] | Tensor | TextPrompt | TokensPrompt | EmbedsPrompt | PartsPrompt
KEYS = frozenset(EmbedsPrompt.__annotations__ | PartsPrompt.__annotations__)
