"""The types that a prompt may have."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ForwardRef, NotRequired, TypedDict

from spanwise.utils.lazy_imports import Image, torch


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
    """Input embeddings, `[tokens, hidden size]`.

    To mix them with tokens, give `prompt_token_ids` and `prompt_is_token_ids` of the same length. A position whose flag
    is True comes from the ids, and one whose flag is False from the embeddings.
    """

    prompt_embeds: "torch.Tensor"
    prompt_token_ids: NotRequired[list[int]]
    prompt_is_token_ids: NotRequired[list[bool]]
    prompt: NotRequired[str]


class PartsPrompt(_Options):
    """Text, token ids, embeddings and images, joined in order."""

    parts: "list[str | list[int] | torch.Tensor | Image.Image]"


if TYPE_CHECKING:
    _Tensor = torch.Tensor
else:
    _Tensor = ForwardRef("torch.Tensor", module=__name__)

PromptType = _Tensor | str | list[int] | TextPrompt | TokensPrompt | EmbedsPrompt | PartsPrompt
Weights = Iterable[tuple[str, Any]] | Mapping[str, Any]
"""Tensors or NumPy arrays, by their names in Transformers."""
KEYS = frozenset(EmbedsPrompt.__annotations__ | PartsPrompt.__annotations__)
