"""Reads prompts for a model that takes named tensors and no text."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.core.span import Encoded, Prompt, Tile
from spanwise.prompts.chat.conversation import Conversation, image_tensors
from spanwise.prompts.parser import PromptParser, TokenizeOptions
from spanwise.prompts.tokenizers.tokenizer import Tokenizer
from spanwise.utils import checks
from spanwise.utils.float_arrays import as_tensor, finite_copy


@dataclass(frozen=True, kw_only=True)
class TensorParser(PromptParser):
    """`measure` checks the tensors' shapes and gives the positions that they take, as the tower's method does."""

    measure: Callable[[Mapping[str, tuple[int, ...]]], int]
    takes_media: bool

    def require_tokenizer(self, field: str, remedy: str = "") -> Tokenizer:
        raise self._no_text(field)

    def read(self, prompt: Any, options: TokenizeOptions) -> Prompt:
        """Makes one span of the tensors. vLLM needs a stand-in `prompt_token_ids` beside them, so that is ignored."""
        form = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
        text, named = form.get("prompt"), form.get("multi_modal_data")
        if isinstance(text, Conversation):
            named, text = image_tensors(text.messages), None
        unread = form.keys() - {"prompt", "prompt_token_ids", "multi_modal_data", "cache_salt"}
        if unread or named is None or not isinstance(text, str | None) or text:
            raise self._no_text("prompt")
        if not self.takes_media:
            raise InvalidInputError("Tensors are turned off on this engine: set enable_mm_embeds.", "image_embeds")
        named = named["image"] if isinstance(named, Mapping) and named.keys() == {"image"} else named
        if not isinstance(named, Mapping):
            raise checks.invalid("multi_modal_data", "a dictionary of named tensors, with pixel_values", type(named))

        tensors = {name: as_tensor(str(name)[:100], value) for name, value in named.items() if value is not None}
        length = self.measure({name: tuple(tensor.shape) for name, tensor in tensors.items()})
        if length > self.max_model_len:
            message = f"The image is too large: it takes {length} positions, and max_model_len is {self.max_model_len}"
            raise InvalidInputError(f"{message}. Send smaller tiles, or raise max_model_len.", "pixel_values")
        tile = Tile.of_tensors({name: finite_copy(name, tensor) for name, tensor in tensors.items()})
        return Prompt((Encoded(tile, range(length), is_whole=True),))

    def _no_text(self, field: str) -> InvalidInputError:
        return InvalidInputError(
            f"{self.model} has no tokenizer (as with --skip-tokenizer-init), and reads no text or tokens: send named "
            "tensors such as pixel_values, in multi_modal_data or an image_embeds part.",
            field,
        )
