"""A checkpoint's tokenizer, with the methods of a Transformers tokenizer that scripts commonly use."""

from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from tokenizers import models

from spanwise.core.errors import InvalidInputError
from spanwise.prompts.chat.template import NO_TEMPLATE, Templates, saved_templates
from spanwise.prompts.tokenizers.encoding import as_tensor
from spanwise.prompts.tokenizers.files import load_backend
from spanwise.prompts.tokenizers.settings import NO_LIMIT, named_tokens, read_settings
from spanwise.prompts.tokenizers.transformers_methods import TransformersMethods
from spanwise.utils import checks

LONG_TEXT = 2048
CLEANED_UP = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
"""What loses its spaces under `clean_up_tokenization_spaces`."""


class LiteralText(str):
    """Text in which the spelling of a special token is tokenised as ordinary text."""


class Tokenizer(TransformersMethods):
    """Wraps a `tokenizers.Tokenizer`. No call changes its settings, so threads may share it."""

    max_characters = 1 << 22
    """The limit on the length of a prompt's text, and on that of a conversation with its tools."""

    def __init__(
        self, folder: Path, chat_template: str | None = None, model_type: str = "", lower_case: bool = False
    ) -> None:
        config = read_settings(folder)
        backend = self._load(folder, config, model_type, lower_case)
        self._adopt(folder, backend, config, chat_template or saved_templates(folder, config))

    def _adopt(self, path: Path, backend: Any, config: dict[str, Any], templates: Templates) -> None:
        """Sets every attribute, from a loaded `tokenizers.Tokenizer` and the settings of tokenizer_config.json."""
        self.name_or_path, self._backend, self.chat_template = str(path), backend, templates
        self.response_template: dict[str, Any] | None = config.get("response_template")
        """How the checkpoint says that its replies are parsed, in Transformers' format."""
        self.saved_class: str | None = config.get("tokenizer_class")
        self.model_max_length: int = config.get("model_max_length") or NO_LIMIT
        self.truncation_side: str = config.get("truncation_side") or "right"
        self.padding_side = config.get("padding_side") or "right"
        self._has_token_types = "token_type_ids" in (config.get("model_input_names") or ["token_type_ids"])
        self._cleans_up = bool(config.get("clean_up_tokenization_spaces"))
        self._may_clean_up = not isinstance(backend.model, models.BPE) or bool(
            config.get("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output")
        )
        self.special_tokens_map = named_tokens(config)
        self.bos_token, self.bos_token_id = self._special("bos_token")
        self.eos_token, self.eos_token_id = self._special("eos_token")
        self.unk_token, self.unk_token_id = self._special("unk_token")
        self.sep_token, self.sep_token_id = self._special("sep_token")
        self.cls_token, self.cls_token_id = self._special("cls_token")
        self.mask_token, self.mask_token_id = self._special("mask_token")
        self._pad = self._special("pad_token")
        self.all_special_ids = [id for id, token in self._backend.get_added_tokens_decoder().items() if token.special]

    def __len__(self) -> int:
        return int(self._backend.get_vocab_size(with_added_tokens=True))

    @property
    def vocab_size(self) -> int:
        return int(self._backend.get_vocab_size(with_added_tokens=False))

    @property
    def all_special_tokens(self) -> list[str]:
        return [self._backend.id_to_token(id) for id in self.all_special_ids]

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that `encode` puts before and after a text."""
        encoding = self._backend.encode("a")
        own = [index for index, added in enumerate(encoding.special_tokens_mask) if not added] or [len(encoding.ids)]
        return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]

    @cached_property
    def pair_frame(self) -> list[tuple[int | None, int]]:
        """The layout of a text pair, as (special token id, token type id). An id of None stands for each text."""
        encoding, layout = self._backend.encode("a", "b"), list[tuple[int | None, int]]()
        previous = None
        for token, segment, text in zip(encoding.ids, encoding.type_ids, encoding.sequence_ids, strict=True):
            if text is None or text != previous:
                layout.append((token if text is None else None, segment if self._has_token_types else 0))
            previous = text
        return layout

    def encode(
        self,
        text: str,
        add_special_tokens: bool = True,
        return_tensors: str | None = None,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        **padding: Any,
    ) -> Any:
        """Tokenises one text. As in Transformers, a `max_length` alone truncates."""
        if padding:
            options = {"truncation": truncation, "max_length": max_length, **padding}
            return self(text, add_special_tokens, return_tensors, **options).input_ids
        truncation = max_length is not None if truncation is None else truncation
        if len(checks.text("prompt", text)) < LONG_TEXT:
            ids = self._backend.encode(text, add_special_tokens=add_special_tokens).ids
        else:  # only the batch form releases the GIL
            ids = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        if truncation and truncation != "do_not_truncate" and len(ids) > (most := max_length or self.model_max_length):
            opening, closing = self.frame if add_special_tokens else ([], [])
            if self.truncation_side == "left":
                ids = opening + ids[len(ids) - max(0, most - len(opening)) :]
            else:
                ids = ids[: max(0, most - len(closing))] + closing
        return ids if return_tensors is None else as_tensor([ids], return_tensors)

    def split_text(self, text: str, ids: list[int]) -> list[str] | None:
        """Cuts a text into the part that each of its token ids came from, or gives None if they are not its ids.

        A token that was put around the text has an empty part. A character of several tokens goes to the last of them.
        """
        encoding = self._backend.encode_batch([text], add_special_tokens=False)[0]
        opening, closing = ([], []) if len(encoding) == len(ids) else self.frame
        if not len(encoding) or [*opening, *encoding.ids, *closing] != ids:
            return None
        cuts = (min(end, start) for (_, end), (start, _) in pairwise(encoding.offsets))
        parts = [text[start:end] for start, end in pairwise([0, *accumulate(cuts, max), len(text)])]
        return [""] * len(opening) + parts + [""] * len(closing)

    def decode(
        self,
        token_ids: Any,
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
        spaces_between_special_tokens: bool = True,
    ) -> str:
        """Decodes token ids. It skips ids that the tokenizer lacks, and the None that stands for an embedding.

        As with Transformers' fast tokenizers, `spaces_between_special_tokens` changes nothing.
        """
        ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        known = [ids] if isinstance(ids, int) else [id for id in ids if id is not None]
        if len(known) >= LONG_TEXT:
            text = str(self._backend.decode_batch([known], skip_special_tokens=skip_special_tokens)[0])
        else:
            text = str(self._backend.decode(known, skip_special_tokens=skip_special_tokens))
        cleans_up = self._cleans_up if clean_up_tokenization_spaces is None else clean_up_tokenization_spaces
        for spaced in CLEANED_UP if cleans_up and self._may_clean_up else ():
            text = text.replace(spaced, spaced.strip())
        return text

    def apply_chat_template(
        self,
        conversation: list[Any],
        tools: list[dict[str, Any]] | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = False,
        return_tensors: str | None = None,
        padding: bool | str = False,
        truncation: bool = False,
        max_length: int | None = None,
        tokenizer_kwargs: dict[str, Any] | None = None,
        **variables: Any,
    ) -> Any:
        """Renders one conversation or a list of them, as text or as token ids."""
        if not (chat_template or self.chat_template):
            turns = [(message["role"], [message["content"]]) for message in conversation]
            parts = self.built_in_chat(turns, add_generation_prompt)
            ids = [id for part in parts for id in (self.encode_literal(part) if isinstance(part, str) else part)]
            return (
                (ids if return_tensors is None else as_tensor([ids], return_tensors)) if tokenize else self.decode(ids)
            )
        from spanwise.prompts.chat.renderer import ChatTemplate  # Jinja is slow to import

        template = ChatTemplate.choose(self.chat_template, chat_template, bool(tools))
        many = bool(conversation) and isinstance(conversation[0], list)
        variables = {**self.special_tokens_map, "documents": None, **variables, "tools": tools}
        texts = [
            template.render(messages, add_generation_prompt, continue_final_message, variables)
            for messages in (conversation if many else [conversation])
        ]
        rendered = texts if many else texts[0]
        if not tokenize:
            return rendered
        options = {"padding": padding, "truncation": truncation, "max_length": max_length, **(tokenizer_kwargs or {})}
        encoding = self(rendered, False, return_tensors, **options)
        return encoding if return_dict else encoding.input_ids

    def built_in_chat(self, turns: list[tuple[str, list[Any]]], add_generation_prompt: bool) -> list[Any]:
        """Renders a chat for a model whose format is not a template, and returns the prompt's parts.

        Each turn is a role and its content: text, tensors, and None for each image.
        """
        raise InvalidInputError(NO_TEMPLATE, "chat_template")

    def checked_text(self, text: Any) -> str:
        if isinstance(text, str) and len(text) > self.max_characters:
            raise InvalidInputError(
                f"The prompt is too long: it has over {self.max_characters} characters. Shorten it.", "prompt"
            )
        return checks.text("prompt", text)

    def encode_literal(self, text: str) -> list[int]:
        """Tokenises a `LiteralText`. Only a subclass whose `built_in_chat` returns those implements this."""
        raise NotImplementedError

    def _load(self, folder: Path, config: dict[str, Any], model_type: str, lower_case: bool) -> Any:
        return load_backend(folder, config, model_type, lower_case)

    def _special(self, name: str) -> tuple[str | None, int | None]:
        token = self.special_tokens_map.get(name)
        return token, None if token is None else self._backend.token_to_id(token)
