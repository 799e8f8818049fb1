"""/v1/completions."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple, cast

from spanwise.core.errors import InvalidInputError
from spanwise.core.span import Prompt
from spanwise.engine.detokenizer import TextStream
from spanwise.engine.generation_request import GenerationRequest
from spanwise.engine.logprobs import PackedLogprobs
from spanwise.outputs import CompletionOutput, Logprob
from spanwise.prompts.media.wire import decode_tensor, split_tensors
from spanwise.prompts.parser import split_prompts
from spanwise.server.http import limits
from spanwise.server.http.json_writer import Json, Shared, array, items, scalar_items
from spanwise.server.openai.choices import ChoicesResponse, clamped_logprob, top_entries, unpacked
from spanwise.server.openai.protocol import CompletionBody
from spanwise.server.openai.request_builder import generation_requests
from spanwise.server.openai.response_format import constraint_of
from spanwise.server.service import Service
from spanwise.utils import checks

DEFAULT_MAX_TOKENS = 16


def prompts_of(service: Service, field: str, prompt: Any, embeds: Any) -> list[dict[str, Any]]:
    """Lists a body's prompts, with those in `embeds` first. An empty prompt beside embeddings is ignored."""
    vocab_size = service.parser.vocab_size if service.input_processor.pooler.model.reads_text else None
    tensors = [] if embeds is None else split_tensors(embeds)
    if prompt is not None and not isinstance(prompt, str | list):
        raise checks.invalid(field, "a string, strings, token ids or lists of token ids", prompt)
    others = [] if prompt is None or (tensors and prompt in ("", [""])) else split_prompts(prompt)
    if not 1 <= (count := len(tensors) + len(others)) <= limits.MAX_PROMPTS:
        message = f"{field} and prompt_embeds hold {count} prompts: send from 1 to {limits.MAX_PROMPTS}."
        raise InvalidInputError(message, field)
    return [{"prompt_embeds": decode_tensor("prompt_embeds", tensor)} for tensor in tensors] + [
        {"prompt": other}
        if isinstance(other, str)
        else {"prompt_token_ids": checks.token_ids(field, other, vocab_size)}
        for other in others
    ]


def max_tokens_of(service: Service, body: CompletionBody) -> int:
    return min(DEFAULT_MAX_TOKENS, service.parser.max_model_len) if body.max_tokens is None else body.max_tokens


def echo_text(service: Service, prompt: Prompt) -> str:
    if prompt.text is not None and not prompt.truncated:
        return prompt.text
    detokenizer = service.input_processor.detokenizer
    return detokenizer.text(prompt.token_ids) if detokenizer else ""


def complete(service: Service, response_id: str, body: CompletionBody) -> "CompletionResponse":
    checks.optional_integer("prompt_logprobs", body.prompt_logprobs, -1)
    tops = [top for top in (body.prompt_logprobs, body.logprobs if body.echo else None) if top is not None]
    requests = generation_requests(
        service,
        response_id,
        prompts_of(service, "prompt", body.prompt, body.prompt_embeds),
        body,
        constraint_of(body),
        max_tokens=max_tokens_of(service, body),
        logprobs=body.logprobs,
        prompt_logprobs=-1 if -1 in tops else max(tops, default=None),
    )
    return CompletionResponse(service, response_id, body, requests)


class _Echo(NamedTuple):
    """The prompt's text and logprobs, with which each of its choices begins when `echo` is set."""

    text: str
    logprobs: dict[str, Shared]
    length: int
    """The length of its tokens' text, where the completion's `text_offset` starts."""


class CompletionResponse(ChoicesResponse):
    response_object = chunk_object = "text_completion"
    fields: CompletionBody

    def __init__(
        self, service: Service, response_id: str, body: CompletionBody, requests: list[GenerationRequest]
    ) -> None:
        super().__init__(service, response_id, body, requests)
        self._offsets: dict[int, int] = {}
        self._echoes: dict[GenerationRequest, _Echo] = {}

    def content(self, request: GenerationRequest, output: CompletionOutput, index: int, is_first: bool) -> Json:
        echo = self._echo(request) if self.fields.echo and is_first else _Echo("", {}, 0)
        content: Json = {"text": echo.text + output.text, "logprobs": None}
        if output.logprobs is not None:
            texts = [cast(PackedLogprobs, entry).text for entry in output.logprobs]
            start = self._offsets.get(index, echo.length)
            runs, self._offsets[index] = self._logprobs(output.token_ids, texts, output.logprobs, start)
            content["logprobs"] = {name: array(echo.logprobs.get(name, ()), run) for name, run in runs.items()}
        return content | self.prompt_fields(request, request.params.n) if is_first else content

    def _echo(self, request: GenerationRequest) -> _Echo:
        """Builds a prompt's echo once. Positions that came from embeddings have no token, and are left out."""
        if request not in self._echoes:
            params, prompt, runs, length = request.params, request.prompt, dict[str, Iterator[bytes]](), 0
            text = echo_text(self.service, prompt)
            if params.logprobs is not None or params.logprob_token_ids:
                pairs = zip(prompt.token_ids, request.prompt_logprobs or [None] * len(prompt), strict=True)
                ids = [token for token in prompt.token_ids if token is not None]
                entries = [entry for token, entry in pairs if token is not None]
                texts = self._echoed_tokens(text, ids)
                runs, length = self._logprobs(ids, texts, entries, 0, self.fields.logprobs or 0)
            shared = {name: Shared(run, params.n) for name, run in runs.items()}
            self._echoes[request] = _Echo(text, shared, length)
        return self._echoes[request]

    def _echoed_tokens(self, text: str, ids: list[int]) -> list[str | None]:
        """The text of each of a prompt's tokens, such that they join to its echoed `text`."""
        if self.detokenizer is None or not ids:
            return [None] * len(ids)
        stream, tokenizer = TextStream(self.detokenizer, continues=False), self.service.parser.tokenizer
        decoded = [stream.add(token) for token in ids]
        decoded[-1] += stream.flush()
        if tokenizer is None or "".join(decoded) == text:
            return list(decoded)
        # Tokenising added a BOS or a space, or normalised the text.
        return list(tokenizer.split_text(text, ids) or decoded)

    def _logprobs(
        self, ids: list[int], texts: list[str | None], entries: list[Any], start: int, top: int = -1
    ) -> tuple[dict[str, Iterator[bytes]], int]:
        """Encodes these positions' items for each list in `logprobs`. Also returns the offset where their text ends."""
        tokens = list(map(self.token_text, ids, texts))
        *offsets, end = accumulate(map(len, tokens), initial=start)
        tops = (
            entry and self._by_text(top_entries(unpacked(entry, self.detokenizer), top), own)
            for entry, own in zip(entries, tokens, strict=True)
        )
        runs = {
            "tokens": scalar_items(tokens),
            "token_logprobs": scalar_items([entry and clamped_logprob(entry.logprob) for entry in entries]),
            "top_logprobs": items(tops),
            "text_offset": scalar_items(offsets),
        }
        return runs, end

    def _by_text(self, entry: dict[int, Logprob], own: str) -> dict[str, float]:
        """A position's logprobs by token text. The first token is the chosen one, spelt `own` as in `tokens`."""
        found: dict[str, float] = {}
        for token, value in entry.items():
            text = self.token_text(token, value.decoded_token) if found else own
            key = f"token_id:{token}" if text in found else text  # two ids may have the same text
            found[key] = clamped_logprob(value.logprob)
        return found
