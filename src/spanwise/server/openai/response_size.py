"""Estimates a response's peak memory and its length as JSON before its requests are queued, and claims the memory."""

from collections import Counter
from typing import cast

from spanwise.config import ModelShape
from spanwise.core.errors import InvalidInputError
from spanwise.engine.generation_request import GenerationRequest
from spanwise.engine.inspection import attention_values
from spanwise.engine.request import PoolingRequest
from spanwise.readouts.latent import LatentSteps
from spanwise.readouts.pooling import Pooling, Segmentation
from spanwise.readouts.sampling import FORKS_PER_STEP, Sampler
from spanwise.sampling_params import SamplingParams
from spanwise.server.http import limits
from spanwise.server.openai.protocol import GenerationBody
from spanwise.utils import preparation

# Bytes of memory.
CHOICE = 3 << 10
TOKEN = 64  # a token's id and text, in the sequence and in the output
POSITION, PACKED_SCORE = 200, 12  # a position's logprobs, and each token among them
UNPACKED_SCORE = 100  # a token's logprob, during the step that computes it
TENSOR = 700  # a tensor's overhead

# Bytes of JSON.
SCORE_TEXT, ID_TEXT, FLOAT_TEXT = 80, 7, 19


class _Size:
    """Bytes of memory and of JSON, by the field that asks for them, so that a refusal can name the largest."""

    def __init__(self) -> None:
        self.memory, self.text = Counter[str](), Counter[str]()

    def check(self, max_text: int) -> None:
        if (length := self.text.total()) > max_text:
            field = self.text.most_common(1)[0][0]
            raise InvalidInputError(
                f"{field} would make the response about {length >> 20} MiB long, and the limit is "
                f"{max_text >> 20} MiB: ask for less, or raise --request-memory-bytes.",
                field,
            )

    def claim(self, max_text: int) -> None:
        self.check(max_text)
        preparation.hold(self.memory.total(), self.memory.most_common(1)[0][0])


def generation_size(requests: list[GenerationRequest], body: GenerationBody, shape: ModelShape, slots: int) -> _Size:
    """A response's size if every choice ran to its `max_tokens`. `slots` is how many sequences can run at once."""
    size, tensor_values, live = _Size(), Counter[str](), 0
    for request in requests:
        params, prompt, sampler = request.params, request.prompt, Sampler.of(request.first)
        # A beam search holds the live beams, their children, and the best finished beams.
        kept, tokens = params.width * (3 if params.use_beam_search else 1), sampler.plan.max_tokens
        size.memory["n"] += kept * CHOICE
        # One choice's tokens are not counted: they take far less than its KV cache, and seldom reach `max_tokens`.
        size.memory["max_tokens"] += (kept - (request is requests[0])) * tokens * TOKEN
        running = min(kept, 2 * slots + FORKS_PER_STEP - live)
        size.memory["n"] += running * (len(prompt) + (sampler.guide.size if sampler.guide else 0))  # with block tables
        live += running

        if params.logprobs is not None or params.logprob_token_ids:
            scores = 1 + (sampler.plan.top_logprobs or 0) + len(params.logprob_token_ids or ())
            size.memory["logprobs"] += _logprob_bytes(kept * tokens, scores, running)
            size.text["logprobs"] += params.n * tokens * scores * SCORE_TEXT
        _add_prompt_parts(size, request, body, slots * (request is requests[0]))
        steps = tokens + (latent.steps if (latent := request.first.readout(LatentSteps)) else 0)
        for field, (rows, values) in _tensor_sizes(params, shape, len(prompt) + steps).items():
            tensor_values[field] += params.width * values
            size.memory[field] += params.width * 8 * values + kept * min(rows, steps + 1) * TENSOR
            size.text[field] += params.n * values * (FLOAT_TEXT if body.encoding_format == "float" else 6)
    for field, count in tensor_values.items():
        if count > limits.MAX_HIDDEN_VALUES:
            message = f"{field} would hold up to {count} numbers, and the limit is {limits.MAX_HIDDEN_VALUES}"
            remedy = ", or set attention_last" if field == "attention_layers" else ""
            raise InvalidInputError(f"{message}: ask for fewer tokens, layers or samples{remedy}.", field)
    return size


def claim_pooling_memory(requests: list[PoolingRequest], hidden_size: int) -> None:
    states = [len(request.params.hidden_layers or ()) * len(request.prompt) * hidden_size for request in requests]
    if sum(states) > limits.MAX_HIDDEN_VALUES:
        message = f"hidden_layers would give over {limits.MAX_HIDDEN_VALUES} numbers: ask for fewer, or send less."
        raise InvalidInputError(message, "hidden_layers")
    preparation.hold(8 * sum(states), "hidden_layers")
    sizes = [_pooled_values(request) for request in requests]
    if sum(sizes) > limits.MAX_HIDDEN_VALUES:
        message = f"The response would hold over {limits.MAX_HIDDEN_VALUES} numbers: send less input."
        raise InvalidInputError(message, "input")
    preparation.hold(4 * sum(sizes) + 8 * max(sizes), "input")  # prompts are pooled one at a time, through two copies


def _tensor_sizes(params: SamplingParams, shape: ModelShape, positions: int) -> dict[str, tuple[int, int]]:
    """The rows and the numbers in each of a choice's tensors, by the field that asks for it."""
    sizes = {}
    if params.hidden_states is not None:
        rows = positions if params.hidden_states == "all" else 1
        sizes["hidden_states"] = rows, rows * len(params.hidden_layers or [0]) * shape.hidden_size
    if params.attention_layers is not None:
        sizes["attention_layers"] = params.attention_last or positions, attention_values(params, shape, positions)
    return sizes


def _add_prompt_parts(size: _Size, request: GenerationRequest, body: GenerationBody, rows: int) -> None:
    """Adds what each choice repeats of its prompt. That JSON is encoded once, and kept until the last choice."""
    params, prompt, parts = request.params, request.prompt, Counter[str]()
    if params.prompt_logprobs is not None:
        field, scores = "echo" if body.prompt_logprobs is None else "prompt_logprobs", 1 + request.prompt_top
        size.memory[field] += _logprob_bytes(len(prompt), scores, rows)
        parts[field] += len(prompt) * scores * SCORE_TEXT
    size.memory.update(parts if params.n > 1 else {})
    parts["echo"] += len(prompt.text or "") if body.echo else 0
    parts["return_token_ids"] += len(prompt) * ID_TEXT * body.return_token_ids
    size.text.update({field: length * params.n for field, length in parts.items()})


def _logprob_bytes(positions: int, scores: int, rows: int) -> int:
    """The memory for `scores` logprobs at each of `positions`, of which one step computes at most `rows`."""
    return positions * (POSITION + scores * PACKED_SCORE) + min(positions, rows) * scores * UNPACKED_SCORE


def _pooled_values(request: PoolingRequest) -> int:
    if isinstance(request.readout, Segmentation):
        return request.readout.logits_per_position * len(request.prompt)
    recipe = cast(Pooling, request.readout).recipe
    return recipe.width * (len(request.prompt) if recipe.poolings == ("all",) else 1)
