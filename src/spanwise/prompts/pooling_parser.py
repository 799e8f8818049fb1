"""Parses prompts for pooling: adds the checkpoint's saved prompt, and joins a query and a document."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.core.span import Prompt, Tokens
from spanwise.lora.adapter import Adapter
from spanwise.pooling_params import PoolingParams, ScoreOptions
from spanwise.prompts import truncation
from spanwise.prompts.batches import Pair, Side
from spanwise.prompts.chat.conversation import Conversation, check_variable_names
from spanwise.prompts.chat.template import chosen_source
from spanwise.prompts.parser import PromptParser, TokenizeOptions
from spanwise.prompts.sentence_format import SentenceFormat, role_of
from spanwise.prompts.sentence_template import SentenceTemplate, names_pair_roles
from spanwise.prompts.tokenizers import offsets
from spanwise.utils import checks
from spanwise.utils.logs import warn_once

JOINED = "{% for message in messages %}{{ message.content }}{% endfor %}"
TEMPLATE_OPTIONS = ("instruction", "chat_template", "chat_template_kwargs")
NO_TEMPLATE_WARNING = (
    "%r was trained to score pairs that are written with a template, and has none: pass it as chat_template, unless "
    "the texts already hold it."
)


@dataclass(frozen=True)
class PoolingParser:
    """Writes pooling prompts as the checkpoint's `format` says, and has `parser` make spans of them."""

    parser: PromptParser
    format: SentenceFormat

    def options(self, given: Mapping[str, Any], params: PoolingParams, adapter: Adapter | None) -> TokenizeOptions:
        """Reads `tokenization_kwargs`, with the checkpoint's settings for what it leaves out."""
        options = TokenizeOptions.from_options(given, params.truncate_prompt_tokens, self.format.truncation_side)
        if options.add_special_tokens is None:
            options = replace(options, add_special_tokens=self.format.add_special_tokens)
        return replace(options, keeps_frame=True, adapter=adapter)

    def parse(self, prompt: Any, task: str, params: PoolingParams, options: TokenizeOptions) -> tuple[Prompt, int]:
        """Returns the prompt, and the first of its positions that an embedding takes in."""
        scoring, start = ScoreOptions(**params.extra_kwargs or {}), 0
        if isinstance(prompt, Pair):
            prompt = self._pair(prompt, self.format.prompt_for(params), scoring, options)
        elif isinstance(prompt, Side):
            _refuse_given(scoring, TEMPLATE_OPTIONS, "is for a cross-encoder, and this model compares embeddings")
            most = scoring.max_tokens_per_query if prompt.is_query else scoring.max_tokens_per_doc
            if params.prompt_name == "query":
                params = replace(params, prompt_name=None, input_type="query" if prompt.is_query else "document")
            prompt, start = self._sentence(self._cut(prompt.prompt, most, options), params, options)
        else:
            _refuse_given(scoring, tuple(vars(scoring)), "is only for scoring")
            if task.endswith("embed"):
                prompt, start = self._sentence(prompt, params, options)
            else:
                _refuse_given(params, ("prompt_name", "input_type"), "is only for embedding and scoring")
        if length := self.format.lengths.get(role_of(params.input_type) or ""):
            room = self.parser.kept_length(options, 0) or self.parser.max_model_len
            options = replace(options, truncate_prompt_tokens=min(length, room))
        if _text_of(prompt) == "":  # the parser gives an empty text no special tokens, as it is a mistake to generate
            prompt, is_blank = self._empty(prompt, task, options)
            start = 1 if is_blank else start
        return self.parser.parse(prompt, options, max_tokens=0), start and start + options.soft_prompt_length

    def pieces(self, prompt: Any, parsed: Prompt, options: TokenizeOptions) -> list[offsets.Piece | None] | None:
        """The piece of text at each position of `parsed`, or None if the prompt was not plain text."""
        if (text := _text_of(prompt)) is None:
            return None
        tokenizer, from_end = self.parser.require_tokenizer("prompt"), options.truncation_side == "left"
        opening, closing = map(len, ([], []) if options.add_special_tokens is False else tokenizer.frame)
        before = opening + options.soft_prompt_length
        own = offsets.pieces_of(tokenizer, text, max(0, len(parsed) - before - closing), from_end)
        return [*[None] * before, *own, *[None] * closing][: len(parsed)]

    def sentence_pieces(
        self, prompt: Any, parsed: Prompt, options: TokenizeOptions
    ) -> tuple[list[offsets.Piece | None] | None, int]:
        """Returns the `pieces` of a text to embed, and how many characters a saved prompt put before it."""
        text, written = _text_of(prompt), parsed.text
        if not (text and written and written.endswith(text)) or self.format.message_format:
            return None, 0
        return self.pieces(written, parsed, options), len(written) - len(text)

    def _sentence(self, prompt: Any, params: PoolingParams, options: TokenizeOptions) -> tuple[Any, int]:
        """Writes a text to embed as sentence-transformers does. Token ids and embeddings are used as given."""
        prefix = self.format.prompt_for(params)
        if isinstance(prompt, Mapping) and isinstance(conversation := prompt.get("prompt"), Conversation):
            return {**prompt, "prompt": _with_system(conversation, prefix)}, 0
        if (text := _text_of(prompt)) is None:
            if prefix and (params.prompt_name or params.input_type):
                message = "A saved prompt goes only before text: send text, or leave out prompt_name and input_type."
                raise InvalidInputError(message, "prompt_name" if params.prompt_name else "input_type")
            return prompt, 0
        text = text.removeprefix(prefix)
        if self.format.message_format:
            role = role_of(params.input_type)
            template = self._template(self._saved_source(), {"task": role} if role else {}, prefix, False, options)
            return replace(template.prompt({"user": text}, options), cache_salt=_salt_of(prompt)), 0
        is_left_out = prefix and not self.format.pools_prompt
        return _with_text(prompt, prefix + text), self._prefix_length(prefix, options) if is_left_out else 0

    def _prefix_length(self, prefix: str, options: TokenizeOptions) -> int:
        """The positions that a saved prompt takes, with the special tokens before it."""
        tokenizer = self.parser.require_tokenizer("prompt")
        ids = tokenizer.encode(prefix, add_special_tokens=options.add_special_tokens is not False)
        return len(ids) - any(token in tokenizer.all_special_ids for token in ids[-1:])

    def _empty(self, prompt: Any, task: str, options: TokenizeOptions) -> tuple[Prompt, bool]:
        """Returns the prompt of an empty text, and whether it has no special tokens to embed.

        In that case the prompt is a stand-in token, which is left out of the pooling.
        """
        tokenizer = self.parser.require_tokenizer("prompt")
        ids = tokenizer.encode("", add_special_tokens=options.add_special_tokens is not False)
        is_blank = not ids and task == "embed"
        ids = [tokenizer.pad_token_id or 0] if is_blank else ids
        return Prompt((Tokens(tuple(ids)),), "", _salt_of(prompt)), is_blank

    def _pair(self, pair: Pair, prefix: str, scoring: ScoreOptions, options: TokenizeOptions) -> Pair | Prompt:
        """Writes a pair with its score template. With none, the `Pair` may be left for the tokenizer's separators."""
        query = self._cut(pair.first, scoring.max_tokens_per_query, options)
        document = self._cut(pair.second, scoring.max_tokens_per_doc, options)
        if (text := _text_of(query)) is not None:
            query = _with_text(query, text.removeprefix(prefix))
        if not (source := self._pair_source(scoring.chat_template)):
            _refuse_given(
                scoring,
                TEMPLATE_OPTIONS,
                f"needs a score template, which {self.parser.model} lacks",
                "pass one as chat_template",
            )
            if self.format.expects_template:
                warn_once(NO_TEMPLATE_WARNING, self.parser.model)
            if self.format.separates_pairs:
                query = query if (text := _text_of(query)) is None else _with_text(query, prefix + text)
                return Pair(query, document)
        variables = dict(scoring.chat_template_kwargs or {})
        instruction = variables.pop("instruction", scoring.instruction)
        # vLLM adds special tokens around a template that it is given. One that a checkpoint has writes its own.
        is_foreign = not source or bool(scoring.chat_template or self.format.template_is_given)
        is_framed = is_foreign and not self.format.message_format
        template = self._template(source or JOINED, variables, prefix, is_framed, options)
        contents = {"query": self._content(query, options), "document": self._content(document, options)}
        if instruction is not None:
            template = template.with_instruction(checks.text("instruction", instruction), list(contents))
        return replace(template.prompt(contents, options), cache_salt=_salt_of(pair.first))

    def _pair_source(self, requested: str | None) -> str:
        """The source of the template that writes a pair. It is empty if there is none."""
        source = self._saved_source(requested)
        is_declared = requested or self.format.template_is_given or self.format.message_format
        return source if is_declared or (not self.format.has_modules and names_pair_roles(source)) else ""

    def _saved_source(self, requested: str | None = None) -> str:
        tokenizer = self.parser.tokenizer
        return chosen_source(tokenizer.chat_template if tokenizer else None, requested, with_tools=False)

    def _template(
        self, source: str, variables: Mapping[str, Any], system: str, is_framed: bool, options: TokenizeOptions
    ) -> SentenceTemplate:
        check_variable_names(set(variables) - {"add_generation_prompt"})
        is_framed = is_framed if options.add_special_tokens is None else options.add_special_tokens
        variables = {**self.format.template_variables, **variables}
        is_structured = self.format.message_format == "structured"
        return SentenceTemplate(self.parser, source, variables, is_structured, is_framed, system)

    def _content(self, side: Any, options: TokenizeOptions) -> str | Prompt:
        """A query or a document as its text, or parsed if it is more than text."""
        text = _text_of(side)
        return self.parser.read(side, replace(options, add_special_tokens=False)) if text is None else text

    def _cut(self, side: Any, most: int | None, options: TokenizeOptions) -> Any:
        """Keeps the first `most` tokens of a query or a document."""
        if not most:
            return side
        if isinstance(content := self._content(side, options), Prompt):
            return content if len(content) <= most else truncation.truncated(content, most, "right")
        # Past twice the context, the text is refused or truncated whatever this limit is.
        most = min(most, 2 * self.parser.max_model_len) if options.truncation_side == "right" else most
        return _with_text(side, offsets.first_tokens(self.parser.require_tokenizer("prompt"), content, most))


def _text_of(prompt: Any) -> str | None:
    """The text of a prompt that is text alone."""
    if isinstance(prompt, Mapping):
        given = {key for key, value in prompt.items() if (value if isinstance(value, Mapping) else value is not None)}
        prompt = prompt.get("prompt") if given <= {"prompt", "cache_salt"} else None
    return prompt if isinstance(prompt, str) else None


def _with_text(prompt: Any, text: str) -> Any:
    return {**prompt, "prompt": text} if isinstance(prompt, Mapping) else text


def _salt_of(prompt: Any) -> str | None:
    salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
    return None if salt is None else checks.text("cache_salt", salt)


def _with_system(conversation: Conversation, text: str) -> Conversation:
    system, messages = {"role": "system", "content": text}, checks.items("messages", conversation.messages, "messages")
    return replace(conversation, messages=[system, *messages]) if text and messages[:1] != [system] else conversation


def _refuse_given(options: object, names: tuple[str, ...], problem: str, remedy: str = "leave it out") -> None:
    if given := [name for name in names if getattr(options, name)]:
        raise checks.refusal(given[0], f"{given[0]} {problem}", remedy)
