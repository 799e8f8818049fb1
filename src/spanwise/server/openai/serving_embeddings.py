"""/v1/embeddings: a vector for each input, which may be longer than the context, or for each chunk of a text."""

from dataclasses import asdict, replace
from itertools import islice
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from starlette.responses import Response

from spanwise.core.errors import InvalidInputError
from spanwise.outputs import PoolingOutput, PoolingRequestOutput
from spanwise.pooling_params import LateChunkingParams, PoolingParams
from spanwise.prompts.batches import naming_item
from spanwise.prompts.parser import TokenizeOptions
from spanwise.readouts.pooling import POOLER_ACTIVATIONS
from spanwise.server.http import limits
from spanwise.server.http.json_writer import Json
from spanwise.server.openai.pooling_inputs import inputs_of, tokenization_of
from spanwise.server.openai.pooling_protocol import EmbeddingBody
from spanwise.server.openai.serving_pooling import Results, TensorsResponse
from spanwise.server.service import Service
from spanwise.utils import checks, preparation
from spanwise.utils.deferred_tensors import deferred_tensor

BYTES_PER_CHUNK = 600  # for its ranges


def embed(service: Service, response_id: str, body: EmbeddingBody) -> Response:
    task = None if body.task == "embed" else body.task
    if task is not None and body.input_type is not None:
        raise InvalidInputError("task and input_type both pick a prompt: send one.", "task")
    if task is not None:
        checks.choice("task", task, service.input_processor.pooler.format.input_types)
    params = PoolingParams(task="embed", dimensions=body.dimensions, input_type=task or body.input_type)
    prompts, truncates = inputs_of(service, body), tokenization_of(service, body)["truncate_prompt_tokens"] is not None
    if body.late_chunking_params is not None:
        if truncates:
            raise checks.refusal(
                "late_chunking_params",
                "late_chunking_params needs whole texts, and truncation is on",
                'send "truncate": false, and no truncate_prompt_tokens',
            )
        return _LateChunksResponse(service, response_id, body, prompts, params, body.late_chunking_params.chunk_size)
    if service.args.max_embed_len and not truncates:
        chunks = []
        for index, prompt in enumerate(prompts):
            with naming_item(f"Input {index}", len(prompts)):
                chunks.append(_chunks(service, body, prompt, params))
        if any(len(own) > 1 for own in chunks):
            return _LongTextsResponse(service, response_id, body, chunks, params)
    return TensorsResponse(service, response_id, body, prompts, params, "embedding", "embedding")


def _as_embedded(service: Service, body: EmbeddingBody, text: str, params: PoolingParams) -> tuple[str, bool]:
    """A text with the checkpoint's saved prompt before it, and whether special tokens go around that."""
    written = service.input_processor.pooler.format
    prefix = written.prompt_for(PoolingParams.of(params, prompt_name=body.prompt_name))
    is_framed = written.add_special_tokens if body.add_special_tokens is None else body.add_special_tokens
    return prefix + text.removeprefix(prefix), is_framed is not False


def _is_text(service: Service, prompt: Json) -> bool:
    """Whether a prompt is a text that no template is applied to."""
    return isinstance(prompt.get("prompt"), str) and not service.input_processor.pooler.format.message_format


def _chunks(service: Service, body: EmbeddingBody, prompt: Json, params: PoolingParams) -> list[Json]:
    """A prompt's token ids in runs that fit the context. One that fits, or that is not plain text or ids, stays."""
    ids, room, most = prompt.get("prompt_token_ids", ()), service.parser.max_model_len, service.args.max_embed_len or 0
    if _is_text(service, prompt):
        text, is_framed = _as_embedded(service, body, prompt["prompt"], params)
        parser = replace(service.parser, max_model_len=max(most, room))
        ids = parser.parse(text, TokenizeOptions(is_framed), max_tokens=0).token_ids if text else ()
    if len(ids) <= room:
        return [prompt]
    if len(ids) > most:
        raise InvalidInputError(f"input has {len(ids)} tokens, and --max-embed-len is {most}: send less.", "input")
    salt = prompt["cache_salt"]
    return [{"prompt_token_ids": ids[at : at + room], "cache_salt": salt} for at in range(0, len(ids), room)]


def _with_rows(results: Results, rows: NDArray[np.float32]) -> PoolingRequestOutput[PoolingOutput]:
    ids = [token for result in results for token in result.prompt_token_ids]
    return PoolingRequestOutput(results[0].request_id, PoolingOutput(deferred_tensor(rows)), ids, 0)


def _normalises(service: Service, body: EmbeddingBody) -> bool:
    by_default = service.input_processor.pooler.recipes["embed"].activates_by_default
    return by_default if body.use_activation is None else body.use_activation


class _LongTextsResponse(TensorsResponse):
    """Embeds each chunk on its own, and gives each input the mean of its chunks, weighted by their lengths."""

    def __init__(
        self, service: Service, response_id: str, body: EmbeddingBody, chunks: list[list[Json]], params: PoolingParams
    ) -> None:
        if body.hidden_layers is not None:
            raise checks.refusal(
                "hidden_layers",
                "hidden_layers cannot be given for an input that is longer than the context",
                "send it in parts",
            )
        if sum(map(len, chunks)) > limits.MAX_POOLED_PROMPTS:
            raise InvalidInputError(f"input makes over {limits.MAX_POOLED_PROMPTS} chunks: send less.", "input")
        self._chunked = {id(prompt) for own in chunks if len(own) > 1 for prompt in own}
        prompts = [prompt for own in chunks for prompt in own]
        super().__init__(service, response_id, body, prompts, params, "embedding", "embedding")
        self._counts, self._normalises = list(map(len, chunks)), _normalises(service, body)
        self.names = [f"Input {index}" for index in range(len(chunks))]

    def params_for(self, prompt: Any, params: PoolingParams) -> PoolingParams:
        """A long text's chunks hold its saved prompt already."""
        return replace(params, prompt_name=None, input_type=None) if id(prompt) in self._chunked else params

    def respond(self, results: Results) -> Response:
        rest = iter(results)
        return super().respond([self._mean(list(islice(rest, count))) for count in self._counts])

    def _mean(self, chunks: Results) -> PoolingRequestOutput[PoolingOutput]:
        if len(chunks) == 1:
            return chunks[0]
        lengths = [len(chunk.prompt_token_ids) for chunk in chunks]
        mean = np.average([chunk.outputs.array for chunk in chunks], 0, lengths)
        return _with_rows(
            chunks, (POOLER_ACTIVATIONS["normalise"](mean) if self._normalises else mean).astype(np.float32)
        )


class _LateChunksResponse(TensorsResponse):
    """Gives a vector for each run of `size` tokens of a text, with where it is in the text."""

    def __init__(
        self,
        service: Service,
        response_id: str,
        body: EmbeddingBody,
        prompts: list[Json],
        params: PoolingParams,
        size: int,
    ) -> None:
        if not all(_is_text(service, prompt) and prompt["prompt"] for prompt in prompts):
            raise checks.refusal(
                "late_chunking_params",
                "late_chunking_params needs texts that are not empty, and a model with no template",
                "send such texts, or leave it out",
            )
        for name in (name for name in ("dimensions", "hidden_layers") if getattr(body, name) is not None):
            raise checks.refusal(name, f"{name} cannot be used with late_chunking_params", "leave one out")
        if body.encoding_format != "float":
            raise checks.refusal(
                "encoding_format", "late_chunking_params gives only floats", 'set encoding_format to "float"'
            )
        body = body.model_copy(update={"use_activation": _normalises(service, body)})
        params = PoolingParams.of(params, task="token_embed", late_chunking_params=LateChunkingParams(size))
        super().__init__(service, response_id, body, prompts, params, "embedding", "embedding")
        preparation.hold(sum(len(each.prompt) // size + 1 for each in self.requests) * BYTES_PER_CHUNK, "input")

    def row_fields(self, index: int) -> Json:
        return {"late_chunking": {"strategy": "fixed_tokens", **asdict(cast(Any, self.requests[index].chunks))}}
