"""/generate, which completes one prompt and returns the prompt followed by each completion."""

from collections.abc import Callable, Iterator
from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.engine.generation_request import GenerationRequest
from spanwise.outputs import CompletionOutput, RequestOutput
from spanwise.sampling_params import RequestOutputKind
from spanwise.server.http.json_writer import Deferred, Json, array, items, json_pieces
from spanwise.server.openai.choices import encoded_tensor, logprobs_json
from spanwise.server.openai.protocol import GenerateBody
from spanwise.server.openai.request_builder import generation_requests
from spanwise.server.openai.response_format import constraint_of
from spanwise.server.openai.serving_completion import echo_text, max_tokens_of, prompts_of
from spanwise.server.openai.serving_engine import EngineResponse
from spanwise.server.service import Service


def generate(service: Service, response_id: str, body: GenerateBody) -> "GenerateResponse":
    prompts = prompts_of(service, "prompt", body.prompt or body.prompt_token_ids or body.prompt, body.prompt_embeds)
    if len(prompts) > 1 or (body.prompt and body.prompt_token_ids):
        raise InvalidInputError("/generate takes one prompt: send several to /v1/completions.", "prompt")
    requests = generation_requests(
        service,
        response_id,
        prompts,
        body.model_copy(update={"echo": True}),  # for the size estimate: each text begins with the prompt
        constraint_of(body),
        max_tokens=max_tokens_of(service, body),
        logprobs=body.logprobs,
        prompt_logprobs=body.prompt_logprobs,
        output_kind=RequestOutputKind.CUMULATIVE if body.stream else RequestOutputKind.FINAL_ONLY,
    )
    return GenerateResponse(service, body, requests)


class GenerateResponse(EngineResponse[GenerationRequest]):
    """Streams as JSON lines, each of which holds all that has been generated so far."""

    stream_type, closing = b"application/x-ndjson", b""

    def __init__(self, service: Service, body: GenerateBody, requests: list[GenerationRequest]) -> None:
        super().__init__(service, requests, body.stream)
        self._fields = body
        self._opening = echo_text(service, requests[0].prompt)

    def frame(self, event: Json) -> Iterator[bytes]:
        yield from json_pieces(event)
        yield b"\n"

    def keep_alive(self) -> Iterator[bytes]:
        return iter(())  # JSON lines have no comments

    def is_light(self, prompt_index: int, result: RequestOutput) -> bool:
        return False  # each line repeats the prompt

    def events(self, prompt_index: int, result: RequestOutput) -> Iterator[Json]:
        yield self.full_body([result])

    def full_body(self, results: list[RequestOutput]) -> Json:
        (result,), body, detokenizer = results, self._fields, self.service.input_processor.detokenizer

        def each(part: Callable[[CompletionOutput], Any]) -> Deferred:
            return array(items(map(part, result.outputs)))

        content: Json = {"text": each(lambda output: self._opening + output.text)}
        if body.return_token_ids or self.service.parser.tokenizer is None:
            content["token_ids"] = each(lambda output: output.token_ids)
        if result.outputs[0].logprobs is not None:
            content["logprobs"] = each(lambda output: logprobs_json(output.logprobs or [], detokenizer))
        if result.finished and result.prompt_logprobs is not None:
            content["prompt_logprobs"] = logprobs_json(result.prompt_logprobs, detokenizer)
        if result.finished and body.hidden_states:
            content["hidden_states"] = each(
                lambda output: encoded_tensor(output.hidden_states_array, body.encoding_format)
            )
        if result.finished and body.attention_layers:
            content["attentions"] = each(lambda output: encoded_tensor(output.attentions_array, body.encoding_format))
        return content
