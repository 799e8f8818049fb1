"""What completion and chat completion responses share: the envelope, usage, logprobs and tensors."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from spanwise.engine.detokenizer import Detokenizer
from spanwise.engine.generation_request import GenerationRequest
from spanwise.engine.logprobs import PackedLogprobs
from spanwise.outputs import CompletionOutput, Logprob, RequestOutput
from spanwise.prompts.media.wire import npy_chunks
from spanwise.server.http.json_writer import Deferred, Json, Shared, array, base64_json, items, tensor_json
from spanwise.server.openai.protocol import GenerationBody, StreamOptions
from spanwise.server.openai.serving_engine import EngineResponse
from spanwise.server.service import Service

LOGPROB_FLOOR = -9999.0


def clamped_logprob(logprob: float) -> float:
    """Clamps a logprob to a finite range, because JSON has no infinity."""
    return min(logprob, -LOGPROB_FLOOR) if logprob > LOGPROB_FLOOR else LOGPROB_FLOOR


def top_entries(entry: dict[int, Logprob], top: int) -> dict[int, Logprob]:
    """Keeps a position's chosen token and its `top` most likely ones, from an entry that may hold more."""
    pairs = enumerate(entry.items())
    return {token: value for at, (token, value) in pairs if at == 0 or top == -1 or (value.rank or 0) <= top}


def unpacked(entry: Any, detokenizer: Detokenizer | None) -> dict[int, Logprob]:
    """Expands one position's `PackedLogprobs`, which is how the server's requests store logprobs."""
    return cast(PackedLogprobs, entry).unpack(detokenizer)


def logprobs_json(entries: list[Any], detokenizer: Detokenizer | None, top: int = -1) -> Deferred:
    def position(entry: Any) -> Json:
        return {
            str(token): {
                "logprob": clamped_logprob(value.logprob),
                "rank": value.rank,
                "decoded_token": value.decoded_token,
            }
            for token, value in top_entries(unpacked(entry, detokenizer), top).items()
        }

    return array(items(entry and position(entry) for entry in entries))


def position_json(entry: Any, detokenizer: Detokenizer | None, as_ids: bool, top: int | None) -> Json:
    """A generated token's logprob in the chat APIs' form, with the first `top` (or all) of those that it has."""
    tokens: list[Json] = [
        {
            "token": f"token_id:{token}" if as_ids or value.decoded_token is None else value.decoded_token,
            "logprob": clamped_logprob(value.logprob),
            "bytes": None if detokenizer is None else list(detokenizer.bytes_of(token)),
        }
        for token, value in unpacked(entry, detokenizer).items()
    ]
    return tokens[0] | {"top_logprobs": tokens[:top]}


def encoded_tensor(values: NDArray[np.float32] | None, encoding_format: str) -> Any:
    """A tensor as a JSON value: nested lists, or base64 of a .npy file."""
    if values is None:
        return None
    return base64_json(npy_chunks(values)) if encoding_format == "base64" else tensor_json(values)


class ChoicesResponse(EngineResponse[GenerationRequest]):
    """A response with a list of `choices`: `n` for each prompt."""

    response_object: str
    chunk_object: str

    def __init__(
        self, service: Service, response_id: str, body: GenerationBody, requests: list[GenerationRequest]
    ) -> None:
        super().__init__(service, requests, body.stream)
        self.fields = body
        self._envelope = {
            "id": response_id,
            "created": int(time.time()),
            "model": service.adapters.served_name(body.model),
        }
        self._options = body.stream_options or StreamOptions()
        if service.args.enable_force_include_usage:
            self._options = StreamOptions(include_usage=True, continuous_usage_stats=True)
        as_ids = body.return_tokens_as_token_ids
        self._tokens_as_ids = service.args.return_tokens_as_token_ids if as_ids is None else as_ids
        self._generated: dict[int, int] = {}
        self._prompt_scores: dict[GenerationRequest, Shared] = {}
        self.detokenizer = service.input_processor.detokenizer

    @abstractmethod
    def content(self, request: GenerationRequest, output: CompletionOutput, index: int, is_first: bool) -> Json:
        """The fields of a choice that are particular to the route.

        `is_first` is True in a response that is not streamed, and in the first chunk of a streamed choice.
        """

    def opening_chunks(self, request: GenerationRequest, index: int) -> Iterable[Json]:
        """The chunks that come before a streamed choice's first text."""
        return ()

    def prompt_fields(self, request: GenerationRequest, uses: int = 1) -> Json:
        """The `prompt_logprobs` and `prompt_token_ids` fields. `uses` is how often the response repeats them."""
        top, scores, shared = self.fields.prompt_logprobs, request.prompt_logprobs, self._prompt_scores
        if top is not None and scores is not None and request not in shared:
            shared[request] = Shared(logprobs_json(scores, self.detokenizer, top).pieces, uses)
        return {
            "prompt_logprobs": Deferred(shared[request]) if request in shared else None,
            "prompt_token_ids": request.prompt.token_ids if self.fields.return_token_ids else None,
        }

    def token_text(self, token: int, decoded: str | None) -> str:
        return f"token_id:{token}" if self._tokens_as_ids or decoded is None else decoded

    def full_body(self, results: list[RequestOutput]) -> Json:
        choices = array(items(self._choice(at, output) for at, each in enumerate(results) for output in each.outputs))
        usage = self._usage(self.requests, sum(len(output.token_ids) for each in results for output in each.outputs))
        return {**self._envelope, "object": self.response_object, "choices": choices, "usage": usage, **self._metrics()}

    def is_light(self, prompt_index: int, result: RequestOutput) -> bool:
        fields, first = self.fields, prompt_index * self.requests[prompt_index].params.n
        repeats_prompt = fields.echo or fields.return_token_ids or fields.prompt_logprobs is not None
        if repeats_prompt and any(first + output.index not in self._generated for output in result.outputs):
            return False
        return super().is_light(prompt_index, result)

    def events(self, prompt_index: int, result: RequestOutput) -> Iterator[Json]:
        request = self.requests[prompt_index]
        for output in result.outputs:
            index = prompt_index * request.params.n + output.index
            if index not in self._generated:
                yield from (self._chunk(request, 0) | opening for opening in self.opening_chunks(request, index))
            choice = self._choice(prompt_index, output)
            yield self._chunk(request, self._generated[index]) | {"choices": [choice]}

    def last_events(self) -> list[Json]:
        usage = self._usage(self.requests, sum(self._generated.values()))
        last = {**self._envelope, "object": self.chunk_object, "choices": [], "usage": usage, **self._metrics()}
        return [last] if self._options.include_usage else []

    def _choice(self, prompt_index: int, output: CompletionOutput) -> Json:
        request = self.requests[prompt_index]
        index = prompt_index * request.params.n + output.index
        choice = {"index": index, **self.content(request, output, index, index not in self._generated)}
        self._generated[index] = self._generated.get(index, 0) + len(output.token_ids)
        choice.update(finish_reason=choice.get("finish_reason", output.finish_reason), stop_reason=output.stop_reason)
        if self.fields.return_token_ids or self.service.parser.tokenizer is None:
            choice["token_ids"] = output.token_ids
        for name, values in ("hidden_states", output.hidden_states_array), ("attentions", output.attentions_array):
            if values is not None:
                choice[name] = encoded_tensor(values, self.fields.encoding_format)
        return choice

    def _chunk(self, request: GenerationRequest, generated: int) -> Json:
        chunk = {**self._envelope, "object": self.chunk_object}
        if self._options.include_usage:
            chunk["usage"] = self._usage([request], generated) if self._options.continuous_usage_stats else None
        return chunk

    def _metrics(self) -> Json:
        """The timings of a finished response. With several choices they would be no one's, and so are left out."""
        request, *others = self.requests
        if not self.service.args.enable_per_request_metrics or others or request.params.n > 1:
            return {}
        times, tokens = request.metrics, request.generated
        scheduled = times.first_scheduled_time or times.arrival_time
        metrics = {"queue_time_ms": 1000 * (scheduled - times.arrival_time)}
        if (first := times.first_token_time) and (last := times.last_token_time):
            metrics |= {
                "time_to_first_token_ms": 1000 * (first - scheduled),
                "generation_time_ms": 1000 * (last - first),
            }
            metrics |= {"mean_itl_ms": 1000 * (last - first) / (tokens - 1)} if tokens > 1 else {}
            metrics |= {"tokens_per_second": tokens / (last - scheduled)} if last > scheduled else {}
        return {"metrics": metrics}

    def _usage(self, requests: list[GenerationRequest], generated: int) -> Json:
        prompt = sum(len(request.prompt) for request in requests)
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        if self.service.args.enable_prompt_tokens_details:
            usage["prompt_tokens_details"] = {"cached_tokens": sum(request.num_cached_tokens for request in requests)}
        return usage
