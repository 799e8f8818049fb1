"""Parses every form of prompt into spans, and enforces the limits on its length."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from numbers import Number
from typing import TYPE_CHECKING, Any

import numpy as np

from spanwise import inputs
from spanwise.core.errors import InvalidInputError
from spanwise.core.span import Prompt, Span, Tokens
from spanwise.lora.adapter import Adapter
from spanwise.prompts import truncation
from spanwise.prompts.batches import Pair
from spanwise.prompts.chat.conversation import Conversation, RenderedChat
from spanwise.prompts.chat.messages import IMAGE_PARTS
from spanwise.prompts.media import embeddings
from spanwise.prompts.media.sources import Sources
from spanwise.prompts.tokenizers import long_texts
from spanwise.prompts.tokenizers.tokenizer import LiteralText, Tokenizer
from spanwise.sampling_params import checked_truncation
from spanwise.utils import checks, float_arrays, preparation
from spanwise.utils.lazy_imports import is_image, is_tensor

if TYPE_CHECKING:
    from spanwise.prompts.media.image_processor import ImageProcessor

OPTIONS = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side", "padding", "truncation", "max_length")
TRUNCATES = (True, "longest_first")
BYTES_PER_ID = 32


@dataclass(frozen=True)
class TokenizeOptions:
    """How to tokenise and truncate a prompt."""

    add_special_tokens: bool | None = None
    """By default, True for text and False for a conversation, whose template adds its own special tokens."""
    truncate_prompt_tokens: int | None = None
    truncation_side: str = "left"
    keeps_frame: bool = False
    """Whether truncation keeps the special tokens at both ends, such as [CLS] and [SEP], which pooling reads."""
    adapter: Adapter | None = None
    max_length: float = math.inf
    """Tokenising stops once a text exceeds this many tokens. The text is then truncated, or else refused."""

    @property
    def soft_prompt_length(self) -> int:
        return len(self.adapter.soft_prompt or ()) if self.adapter else 0

    @classmethod
    def from_options(
        cls, options: Mapping[str, Any], truncate_prompt_tokens: int | None = None, side: str = "left"
    ) -> "TokenizeOptions":
        """Reads `tokenization_kwargs`. The other arguments are defaults, for what it leaves out."""
        if not isinstance(options, Mapping):
            raise checks.invalid("tokenization_kwargs", "a dictionary", options)
        for name in options:
            checks.choice("tokenization_kwargs", name, OPTIONS)
        checks.choice("padding", options.get("padding"), (None, False, "do_not_pad"))
        length = checks.optional_integer("max_length", options.get("max_length"), 1)
        cuts = checks.choice("truncation", options.get("truncation"), (None, False, "do_not_truncate", *TRUNCATES))
        if cuts in TRUNCATES:
            truncate_prompt_tokens = length or -1
        elif length is not None:
            raise InvalidInputError("max_length in tokenization_kwargs needs truncation=True.", "max_length")
        return cls(
            checks.choice("add_special_tokens", options.get("add_special_tokens"), (None, True, False)),
            checked_truncation(options.get("truncate_prompt_tokens")) or truncate_prompt_tokens,
            checks.choice("truncation_side", options.get("truncation_side") or side, ("left", "right")),
        )


def split_prompts(prompts: Any) -> list[Any]:
    """Takes one prompt or a sequence of them, and returns a list of prompts."""
    if isinstance(prompts, np.ndarray) and prompts.dtype.kind in "UOT":  # strings, or other objects
        prompts = prompts.tolist()
    if isinstance(prompts, np.ndarray) or is_tensor(prompts):
        is_batch = prompts.ndim == (3 if float_arrays.holds_floats(prompts) else 2)
        return list(prompts) if is_batch else [prompts]
    if isinstance(prompts, str | Mapping):
        return [prompts]
    if hasattr(prompts, "columns"):  # iterating over a table gives its columns' names
        raise checks.refusal("prompts", "prompts is a whole table", 'pass one column of it, such as table["text"]')
    items = checks.items("prompts", prompts, "prompts, or one prompt")
    return [items] if items and isinstance(items[0], Number) else items


@dataclass(frozen=True)
class PromptParser:
    """Turns text, token ids, embeddings, images and conversations into a `Prompt`. Any thread may use it."""

    model: str
    tokenizer: Tokenizer | None
    vocab_size: int
    hidden_size: int
    max_model_len: int
    takes_embeddings: bool = True
    image_processor: "ImageProcessor | None" = None
    sources: Sources = Sources()  # noqa: RUF009  (it is frozen)
    no_images_reason: str | None = None
    """Why a model whose family takes images was loaded without its tower."""

    def require_tokenizer(self, field: str, remedy: str = "send token ids or embeddings") -> Tokenizer:
        """Returns the tokenizer, or raises an error that says that `field` needs one and suggests `remedy`."""
        if self.tokenizer is None:
            raise InvalidInputError(
                f"{field} needs a tokenizer, and {self.model} was loaded with skip_tokenizer_init "
                f"(--skip-tokenizer-init): {remedy}, or load it with its tokenizer.",
                field,
            )
        return self.tokenizer

    def parse(self, prompt: Any, options: TokenizeOptions, max_tokens: int | None) -> Prompt:
        """Parses a prompt, and checks that it fits the context with room for one token, unless `max_tokens` is 0."""
        most = self.max_model_len - (max_tokens != 0)
        parsed = self.read_truncated(prompt, replace(options, max_length=most), max_tokens)
        if not len(parsed):
            raise InvalidInputError("The prompt is empty: send at least one token or embedding.", "prompt")
        if options.adapter and options.adapter.soft_prompt:
            parsed = replace(parsed, spans=(options.adapter.soft_prompt, *parsed.spans))
        if len(parsed) > most:
            raise self._too_long(len(parsed), most)
        return parsed

    def kept_length(self, options: TokenizeOptions, max_tokens: int | None) -> int | None:
        """The number of positions that `truncate_prompt_tokens` keeps, or None if it is not set."""
        keep = checks.optional_integer("truncate_prompt_tokens", options.truncate_prompt_tokens, -1, self.max_model_len)
        if keep == -1:
            room = self.max_model_len - options.soft_prompt_length
            # A max_tokens that would leave nothing of the prompt is only an upper bound.
            keep = max(1, room - (1 if max_tokens is None or max_tokens >= room else max_tokens))
        return keep

    def read_truncated(self, prompt: Any, options: TokenizeOptions, max_tokens: int | None) -> Prompt:
        """Parses a prompt or a `Pair`, and applies `truncate_prompt_tokens`."""
        keep = self.kept_length(options, max_tokens)
        options = options if keep is None else replace(options, max_length=keep)
        if isinstance(prompt, Pair):
            return self._pair(prompt, options, keep)
        whole = self.read(prompt, options)
        if keep is None or keep >= len(whole):
            return whole
        frame = self.tokenizer.frame if self.tokenizer and options.keeps_frame else ([], [])
        return truncation.truncated(whole, keep, options.truncation_side, *frame)

    def _pair(self, pair: Pair, options: TokenizeOptions, keep: int | None) -> Prompt:
        """Joins a cross-encoder's two texts with the tokenizer's separators, in at most `keep` positions."""
        layout = self.require_tokenizer("A pair", "join the token ids yourself and call classify").pair_frame
        if options.add_special_tokens is False:
            layout = [(token, segment) for token, segment in layout if token is None]
        options = replace(options, add_special_tokens=False)
        sides = [self.read(side, options) for side in (pair.first, pair.second)]
        if keep is not None:
            if (keep - len(layout)) % 2 and min(map(len, sides)) > keep:  # the odd token goes to the longer whole text
                sides = [self.read(side, replace(options, max_length=math.inf)) for side in (pair.first, pair.second)]
            sides = truncation.truncated_pair(sides, max(0, keep - len(layout) + 2), options.truncation_side)
        texts = iter(sides)
        spans = [
            replace(span, token_type=segment)  # type: ignore[type-var]
            for token, segment in layout
            for span in (next(texts).spans if token is None else [self._tokens("prompt", [token])])
        ]
        return Prompt(tuple(spans), cache_salt=sides[0].cache_salt)

    def render(self, conversation: Conversation) -> RenderedChat:
        """Applies the chat template. The result is a prompt too."""
        if self.no_images_reason and _has_image(conversation.messages):
            raise self._without_tower("messages")
        return conversation.render(self.require_tokenizer("messages"), self._placeholder, self.sources)

    def read(self, prompt: Any, options: TokenizeOptions) -> Prompt:
        """Parses a prompt without truncating it or checking it against the context length."""
        if isinstance(prompt, Prompt):
            return prompt
        add_special_tokens = options.add_special_tokens
        if not isinstance(prompt, Mapping):
            key = "prompt" if isinstance(prompt, str | Conversation | RenderedChat) else "prompt_token_ids"
            prompt = {"prompt_embeds" if float_arrays.holds_floats(prompt) else key: prompt}
        form = {key: value for key, value in prompt.items() if value is not None}
        if unknown := [key for key in form if key not in inputs.KEYS]:
            raise checks.refusal(
                "prompt",
                f"prompt has the unknown key {checks.shown(unknown[0])}",
                f"use {', '.join(sorted(inputs.KEYS))}",
            )
        text, images = form.get("prompt"), self._images(form.get("multi_modal_data"))
        content = form.keys() & {"parts", "prompt_embeds", "prompt_token_ids", "prompt_is_token_ids"}
        if images and not content and isinstance(text, str) and str(self._placeholder) not in text:
            text = Conversation([{"role": "user", "content": [*map(_image_part, images), text]}])
        if isinstance(text := self.render(text) if isinstance(text, Conversation) else text, RenderedChat):
            parts, images = text.parts, text.images
            spans = self._parts(parts, bool(add_special_tokens), _for_images(images, options))
            text = form["prompt"] if isinstance(form["prompt"], str) else self._written(parts)
        elif not content and text is not None:
            spans = [self._text(text, add_special_tokens is not False and text != "", _for_images(images, options))]
        elif content == {"prompt_token_ids"}:
            spans = [self._tokens("prompt_token_ids", form["prompt_token_ids"])]
        elif content == {"prompt_embeds"}:
            spans = [embeddings.vectors("prompt_embeds", self._rows("prompt_embeds", form["prompt_embeds"]))]
        elif content == {"prompt_embeds", "prompt_token_ids", "prompt_is_token_ids"}:
            spans = self._mixed(form["prompt_embeds"], form["prompt_token_ids"], form["prompt_is_token_ids"])
        elif content == {"parts"} and text is None:
            parts = checks.items("parts", form["parts"], "strings, token id lists and tensors")
            own = self._images({"image": [part for part in parts if is_image(part)]})
            if own and images:
                raise checks.refusal(
                    "parts", "Both parts and multi_modal_data hold images", "put them all in one of the two"
                )
            images += own
            parts = [self._placeholder if is_image(part) else part for part in parts]
            spans = self._parts(parts, add_special_tokens is not False, _for_images(images, options))
        else:
            raise InvalidInputError(
                f"A prompt with the keys {sorted(form)} cannot be read: send one of prompt, prompt_token_ids, "
                "prompt_embeds and parts, or prompt_embeds with both prompt_token_ids and prompt_is_token_ids.",
                "prompt",
            )
        salt = form.get("cache_salt")
        if self.image_processor:
            mm_kwargs = form.get("mm_processor_kwargs", {})
            # Plain text with a placeholder has lost its image. A conversation or token ids may just quote one.
            if images or (isinstance(form.get("prompt"), str) and not content):
                spans = self.image_processor.place(spans, images, mm_kwargs, salt, self.max_model_len, options.adapter)
            else:
                self.image_processor.format_with(mm_kwargs)
        return Prompt(
            tuple(span for span in spans if len(span)),
            None if text is None else checks.text("prompt", text),
            None if salt is None else checks.text("cache_salt", salt),
        )

    @property
    def _placeholder(self) -> str | None:
        return self.image_processor.placeholder if self.image_processor else None

    def _images(self, data: Any) -> list[Any]:
        """The images in `multi_modal_data`. Any other modality is refused."""
        if not isinstance(data, Mapping | None):
            raise checks.invalid("multi_modal_data", 'a dictionary with "image"', type(data))
        given = {
            kind: value if isinstance(value, list | tuple) else [value]
            for kind, value in (data or {}).items()
            if value is not None
        }
        for kind in (kind for kind, values in given.items() if values):
            if kind == "image" and self.no_images_reason:
                raise self._without_tower("multi_modal_data")
            if kind != "image" or self.image_processor is None:
                remedy = "its frames as images" if kind == "video" and self.image_processor else "text or embeddings"
                raise checks.refusal(
                    "multi_modal_data", f"{self.model} takes no {kind}, which multi_modal_data holds", f"send {remedy}"
                )
        return list(given.get("image", ()))

    def _without_tower(self, field: str) -> InvalidInputError:
        return InvalidInputError(f"{self.model} takes no images, as {self.no_images_reason}.", field)

    def _written(self, parts: list[Any]) -> str:
        """The text of a rendered chat, without its embeddings."""
        decode = self.require_tokenizer("messages").decode
        return "".join(
            part if isinstance(part, str) else decode(part) for part in parts if isinstance(part, str | list)
        )

    def _too_long(self, length: int | str, most: float) -> InvalidInputError:
        return InvalidInputError(
            # Clients match the first sentence, which is OpenAI's.
            f"This model's maximum context length is {self.max_model_len} tokens. The prompt is too long: it has "
            f"{length} tokens, and max_model_len is {self.max_model_len}, which leaves room for {most}. Shorten it, "
            "set truncate_prompt_tokens, or raise max_model_len.",
            "prompt",
        )

    def _text(self, text: Any, add_special_tokens: bool, options: TokenizeOptions, before: int = 0) -> Tokens:
        """Tokenises text. `before` is the number of positions that the prompt's earlier parts take."""
        tokenizer, may_cut = self.require_tokenizer("prompt"), options.truncate_prompt_tokens is not None
        encode: long_texts.Encode = partial(tokenizer.encode, add_special_tokens=add_special_tokens)
        encode = tokenizer.encode_literal if isinstance(text, LiteralText) else encode
        most, from_end = options.max_length - (0 if may_cut else before), may_cut and options.truncation_side == "left"
        measure = long_texts.measured(tokenizer.checked_text(text), encode, most, from_end)
        if not may_cut and (measure.is_over or most < 0):
            raise self._too_long(f"over {options.max_length}", options.max_length)
        ids = long_texts.encoded(measure, encode)
        preparation.hold(len(ids) * BYTES_PER_ID, "prompt")
        return self._tokens("prompt", ids)

    def _tokens(self, field: str, ids: Any) -> Tokens:
        return Tokens(tuple(checks.token_ids(field, ids, self.vocab_size)))

    def _rows(self, field: str, value: Any) -> float_arrays.Floats:
        """Checks prompt embeddings, and returns them as `[tokens, hidden size]` with no copy."""
        if not self.takes_embeddings:
            raise InvalidInputError(f"{field} is turned off on this engine: set enable_prompt_embeds.", field)
        rows = embeddings.shaped_rows(field, value, self.hidden_size)
        if len(rows) > self.max_model_len and embeddings.is_broadcast(rows):
            raise self._too_long(len(rows), self.max_model_len)  # an expanded view can be of any size, so never copy it
        return rows

    def _parts(self, parts: list[Any], add_special_tokens: bool, options: TokenizeOptions) -> list[Span]:
        """Makes a span of each part: a text, a list of token ids, or embeddings."""
        spans, length = list[Span](), 0
        for part in parts:
            if isinstance(part, str):
                spans.append(self._text(part, False, options, length))
            elif float_arrays.holds_floats(part):
                spans.append(embeddings.vectors("parts", self._rows("parts", part)))
            else:
                spans.append(self._tokens("parts", part))
            length += len(spans[-1])
        if add_special_tokens and self.tokenizer is not None and any(map(len, spans)):
            # Ids and embeddings are used as given, so only an end that is text gets special tokens.
            opening, closing = self.tokenizer.frame
            spans.insert(0, self._tokens("parts", opening if isinstance(parts[0], str) else []))
            spans.append(self._tokens("parts", closing if isinstance(parts[-1], str) else []))
        return spans

    def _mixed(self, tensor: Any, ids: Any, mask: Any) -> list[Span]:
        """Takes each position from `ids` where `mask` is True, and from `tensor` where it is False."""
        rows = self._rows("prompt_embeds", tensor)
        ids, mask = (
            checks.items("prompt_token_ids", ids, "token ids"),
            checks.items("prompt_is_token_ids", mask, "bools"),
        )
        if not len(rows) == len(ids) == len(mask) or any(flag not in (True, False) for flag in mask):
            raise InvalidInputError(
                "prompt_is_token_ids must hold one bool for each of prompt_embeds' rows and prompt_token_ids: "
                f"their lengths are {len(mask)}, {len(rows)} and {len(ids)}.",
                "prompt_is_token_ids",
            )
        spans: list[Span] = []
        stop = 0
        for from_ids, group in groupby(mask):
            start, stop = stop, stop + len(list(group))
            if from_ids:
                spans.append(self._tokens("prompt_token_ids", ids[start:stop]))
            else:
                spans.append(embeddings.vectors("prompt_embeds", rows[start:stop]))
        return spans


def _has_image(messages: Any) -> bool:
    """Whether a conversation, which is not checked yet, has a part that is an image."""
    contents = (
        own.get("content") for own in checks.items("messages", messages, "messages") if isinstance(own, Mapping)
    )
    parts = (part for content in contents if isinstance(content, list | tuple) for part in content)
    return any(isinstance(part, Mapping) and str(part.get("type")) in IMAGE_PARTS for part in parts)


def _image_part(image: Any) -> dict[str, Any]:
    """The chat content part for an image, or for its precomputed embeddings."""
    kind = "image_embeds" if isinstance(image, Mapping) or float_arrays.holds_floats(image) else "image"
    return {"type": kind, kind: image}


def _for_images(images: list[Any], options: TokenizeOptions) -> TokenizeOptions:
    """Has a text with image placeholders tokenised whole before it is truncated, so that no image is silently lost."""
    return replace(options, max_length=math.inf) if images and options.truncate_prompt_tokens else options
