"""/v1/completions."""

from collections.abc import Iterator
from typing import Any

from spanwise.core import checks
from spanwise.core.errors import InvalidInputError
from spanwise.core.outputs import CompletionOutput, Logprob
from spanwise.core.spans import Prompt
from spanwise.engine.detokenizer import TextStream
from spanwise.engine.generation import GenerationRequest
from spanwise.prompts.parser import split_prompts
from spanwise.prompts.wire import decode_tensor, split_tensors
from spanwise.server import limits
from spanwise.server.choices import ChoicesReply, finite, narrowed
from spanwise.server.constraints import constraint_of
from spanwise.server.replies import Json
from spanwise.server.schemas import CompletionBody
from spanwise.server.service import Service

DEFAULT_MAX_TOKENS = 16

Position = tuple[int, str | None, dict[int, Logprob] | None]
"""A token, its text, and its scores if it has any."""


def prompts_of(
    service: Service, field: str, prompt: Any, embeds: Any, most: int = limits.MOST_PROMPTS
) -> list[dict[str, Any]]:
    """A body's prompts, embeddings first. An empty prompt beside embeddings is ignored."""
    vocab_size = service.parser.vocab_size if service.intake.pooler.model.reads_text else None
    tensors = [] if embeds is None else split_tensors(embeds)
    if prompt is not None and not isinstance(prompt, str | list):
        raise checks.invalid(field, "a string, strings, token ids or lists of token ids", prompt)
    others = [] if prompt is None or (tensors and prompt in ("", [""])) else split_prompts(prompt)
    if not 1 <= (count := len(tensors) + len(others)) <= most:
        message = f"{field} and prompt_embeds hold {count} prompts: send from 1 to {most}."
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
    return service.parser.tokenizer.decode(prompt.token_ids) if service.parser.tokenizer else ""


def complete(service: Service, reply_id: str, body: CompletionBody) -> "CompletionReply":
    checks.optional_integer("prompt_logprobs", body.prompt_logprobs, -1)
    tops = [top for top in (body.prompt_logprobs, body.logprobs if body.echo else None) if top is not None]
    requests = service.generation_requests(
        reply_id,
        prompts_of(service, "prompt", body.prompt, body.prompt_embeds),
        body,
        constraint_of(body),
        max_tokens=max_tokens_of(service, body),
        logprobs=body.logprobs,
        prompt_logprobs=-1 if -1 in tops else max(tops, default=None),
    )
    return CompletionReply(service, reply_id, body, requests)


class CompletionReply(ChoicesReply):
    whole_object = chunk_object = "text_completion"
    fields: CompletionBody

    def __init__(
        self, service: Service, reply_id: str, body: CompletionBody, requests: list[GenerationRequest]
    ) -> None:
        super().__init__(service, reply_id, body, requests)
        self._offsets: dict[int, int] = {}

    def content(self, request: GenerationRequest, output: CompletionOutput, index: int, is_first: bool) -> Json:
        echoes = self.fields.echo and is_first
        text = echo_text(self.service, request.first.prompt) + output.text if echoes else output.text
        content: Json = {"text": text, "logprobs": None}
        if output.logprobs is not None:
            pairs = zip(output.token_ids, output.logprobs, strict=True)
            generated: list[Position] = [(token, entry[token].decoded_token, entry) for token, entry in pairs]
            content["logprobs"] = self._logprobs([*self._echoed(request), *generated] if echoes else generated, index)
        return content | self.prompt_fields(request) if is_first else content

    def _echoed(self, request: GenerationRequest) -> Iterator[Position]:
        """The prompt's tokens. Positions from embeddings have none, and are left out."""
        detokenizer, ids = self.service.intake.detokenizer, request.first.prompt.token_ids
        stream = detokenizer and TextStream(detokenizer, continues=False)
        for token, entry in zip(ids, request.prompt_logprobs or [None] * len(ids), strict=True):
            if token is not None:
                yield token, stream and stream.add(token), entry and narrowed(entry, self.fields.logprobs or 0)

    def _logprobs(self, positions: list[Position], index: int) -> Json:
        tokens, offsets = [self.token_text(token, text) for token, text, _ in positions], []
        for text in tokens:
            offsets.append(self._offsets.get(index, 0))
            self._offsets[index] = offsets[-1] + len(text)
        return {
            "tokens": tokens,
            "token_logprobs": [entry and finite(entry[token].logprob) for token, _, entry in positions],
            "top_logprobs": [entry and self._by_text(entry) for _, _, entry in positions],
            "text_offset": offsets,
        }

    def _by_text(self, entry: dict[int, Logprob]) -> dict[str, float]:
        found: dict[str, float] = {}
        for token, value in entry.items():
            text = self.token_text(token, value.decoded_token)
            found[f"token_id:{token}" if text in found else text] = finite(value.logprob)  # two may print alike
        return found
