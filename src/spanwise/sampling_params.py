"""`SamplingParams` and `BeamSearchParams`: how to generate from a prompt, and what to report."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from enum import Enum
from typing import Any, Literal, Self

from spanwise.compat.keywords import takes_vllm_keywords
from spanwise.core.errors import InvalidInputError, unsupported
from spanwise.steering import Steering, checked_steering
from spanwise.structured_outputs import GuidedDecodingParams, StructuredOutputsParams, checked_structure
from spanwise.utils import checks

__all__ = [
    "BeamSearchParams",
    "GuidedDecodingParams",
    "LogitsProcessor",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
]

MAX_SAMPLES = 16384
MAX_BEAMS = 128  # each step sorts twice the square of this many candidates
MAX_LOGPROB_IDS = 128
MAX_LAYERS = 256
MAX_LATENT_TOP_K = 1024
MAX_GUIDANCE_SCALE = 1e4
LARGEST_FLOAT32 = 3.4e38

LogitsProcessor = Callable[..., Any]


class RequestOutputKind(Enum):
    """Whether each streamed output holds everything so far or only what is new, or there is only the final one."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(kw_only=True, repr=False)
class _UnsupportedParams:
    """vLLM's fields that Spanwise lacks. Each is accepted at its default, and otherwise refused by name."""

    flat_logprobs: bool = False
    repetition_detection: Any = None
    prompt_logprob_token_ids: Any = None
    prompt_logprob_start: int | None = None
    watermarking: Any = None
    trace_decode_token_ids: Any = None
    routed_experts_prompt_start: int | None = None


def unsupported_defaults() -> dict[str, Any]:
    return {field.name: field.default for field in fields(_UnsupportedParams)}


@dataclass(kw_only=True, repr=False)
class SamplingParams(_UnsupportedParams):
    """vLLM's sampling parameters, with per-request processors and hidden states. See docs/generation.md."""

    n: int = 1
    best_of: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None

    use_beam_search: bool = False
    length_penalty: float = 1.0
    length_norm: Literal["total", "output"] = "total"
    """The length that normalises a beam's logprob.

    "total" counts the prompt and the output, without a final end-of-sequence token. "output" counts the output alone.
    """
    early_stopping: bool | Literal["never"] = False

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    logits_processors: list[LogitsProcessor] | None = None
    extra_args: dict[str, Any] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None
    """Deprecated alias of `structured_outputs`, to which its value is moved."""

    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    reasoning_markers: dict[str, str] | None = None
    """Maps a marker such as "<think>" to its closing. If the output opens with one, `stop` applies only after that.

    The key "" means that the prompt has opened the reasoning.
    """
    thinking_token_budget: int | None = None
    """The most tokens of reasoning, after which its closing marker is forced. -1 is no limit."""

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    hidden_states: Literal["last", "all"] | None = None
    hidden_layers: list[int] | None = None
    attention_layers: list[int] | None = None
    """The layers whose attention probabilities fill `CompletionOutput.attentions`."""
    attention_last: int | None = None
    """Keeps only this many of the maps' last rows."""

    steering: list[Steering] | None = None
    latent_steps: int | None = None
    """How many positions come between the prompt and the first token. With a callable `latent_input`, the most."""
    latent_input: Literal["hidden", "soft"] | Callable[..., Any] = "hidden"
    """A latent step's input: the last final hidden state, a mix of likely tokens, or `f(state, logits)` until None."""
    latent_top_k: int = 10
    """How many tokens "soft" mixes."""
    guidance_scale: float | None = None
    """Classifier-free guidance: above 1, the output is pushed away from what would follow `negative_prompt`."""
    negative_prompt: Any = None
    """Any prompt, or a list of chat messages. The default is the prompt's last position alone."""

    detokenize: bool = True
    skip_special_tokens: bool = True
    keep_special_token_ids: list[int] | None = None
    """Special tokens that stay in the text in spite of `skip_special_tokens`."""
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    truncate_prompt_tokens: int | None = None
    skip_reading_prefix_cache: bool | None = None
    stream_interval: int | None = None
    skip_clone: bool = False
    """This and `stream_interval` are accepted and ignored, as neither changes a result."""

    def __post_init__(self) -> None:
        for name, default in unsupported_defaults().items():
            if getattr(self, name) not in (None, default):
                raise unsupported(name)
        self._check_sampling()
        self._check_beam_search()
        self._check_logit_edits()
        self._check_structure()
        self._check_stops()
        self._check_outputs()
        self._check_interventions()

    @property
    def width(self) -> int:
        """The number of beams or samples from which the `n` outputs are chosen."""
        return self.best_of or self.n

    @property
    def samples(self) -> int:
        """The number of sequences that start from the prompt. A beam search starts with one."""
        return 1 if self.use_beam_search else self.width

    @property
    def is_ranked(self) -> bool:
        """Whether the outputs are chosen only at the end (beams or `best_of`), so that they cannot be streamed."""
        return self.use_beam_search or self.width > self.n

    @property
    def is_guided(self) -> bool:
        return self.guidance_scale not in (None, 1)

    @property
    def __struct_fields__(self) -> tuple[str, ...]:
        """The fields' names, where libraries that copy vLLM's class look for them."""
        return tuple(field.name for field in fields(self))

    @classmethod
    def from_optional(cls, **values: Any) -> Self:
        """Builds parameters from keywords in which None means the default."""
        return cls(**{name: value for name, value in values.items() if value is not None or name == "max_tokens"})

    def clone(self) -> Self:
        """A validated copy. It shares only callables, edits, `negative_prompt` and the values of `extra_args`."""
        return replace(self)

    def __repr__(self) -> str:
        changed = (field.name for field in fields(self) if _is_set(getattr(self, field.name), field.default))
        return f"SamplingParams({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    def _check_sampling(self) -> None:
        self.n = checks.integer("n", self.n, 1, MAX_SAMPLES)
        self.best_of = checks.optional_integer("best_of", self.best_of, self.n, MAX_SAMPLES)
        self.temperature = checks.number("temperature", self.temperature, 0, 2)
        self.top_p = checks.number("top_p", self.top_p, 0, 1, above_low=True)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        self.seed = checks.optional_integer("seed", self.seed, -(2**63), 2**64 - 1)
        if self.seed == -1:
            self.seed = None
        if self.temperature == 0:
            self.top_p, self.top_k, self.min_p = 1.0, 0, 0.0

    def _check_beam_search(self) -> None:
        self.use_beam_search = bool(checks.choice("use_beam_search", self.use_beam_search, (None, True, False)))
        self.length_penalty = checks.number("length_penalty", self.length_penalty, -16, 16)
        checks.choice("length_norm", self.length_norm, ("total", "output"))
        if checks.choice("early_stopping", self.early_stopping, (None, True, False, "never")) != "never":
            self.early_stopping = bool(self.early_stopping)
        counted = "n" if self.width == self.n else "best_of"
        if self.use_beam_search:
            checks.integer(counted, self.width, 1, MAX_BEAMS)
            if self.temperature != 0:
                raise checks.refusal(
                    "temperature",
                    f"temperature is {self.temperature:g}, and beam search does not sample",
                    "set it to 0",
                )
            return
        if self.temperature == 0 and self.width > 1:
            message = f"{counted} must be 1 at temperature 0, not {self.width}: raise the temperature, or use beams."
            raise InvalidInputError(message, counted)
        for name in ("length_penalty", "length_norm", "early_stopping"):
            if getattr(self, name) != getattr(SamplingParams, name):
                raise InvalidInputError(f"{name} applies only to beams: set use_beam_search, or leave it out.", name)

    def _check_logit_edits(self) -> None:
        self.presence_penalty = checks.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = checks.number(
            "repetition_penalty", self.repetition_penalty, 0, LARGEST_FLOAT32, above_low=True
        )
        if self.logit_bias is not None:
            self.logit_bias = _checked_bias(self.logit_bias)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = checks.token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise checks.refusal(
                    "allowed_token_ids",
                    "allowed_token_ids is empty, which allows no token",
                    "list some, or leave it out",
                )
        self.bad_words = [] if self.bad_words is None else checks.strings("bad_words", self.bad_words)
        if self.logits_processors is not None:
            self.logits_processors = checks.items("logits_processors", self.logits_processors, "callables")
            for processor in self.logits_processors:
                if isinstance(processor, type) or not callable(processor):
                    raise checks.invalid("logits_processors", "functions or callable instances", processor)
        if self.extra_args is not None:
            if not isinstance(self.extra_args, Mapping):
                raise checks.invalid("extra_args", "a dictionary", self.extra_args)
            self.extra_args = dict(self.extra_args)

    def _check_structure(self) -> None:
        if self.structured_outputs is not None:
            if self.guided_decoding is not None:
                raise InvalidInputError("Pass structured_outputs or guided_decoding, not both.", "guided_decoding")
            self.structured_outputs = checked_structure("structured_outputs", self.structured_outputs)
        elif self.guided_decoding is not None:
            given, self.guided_decoding = self.guided_decoding, None
            self.structured_outputs = checked_structure("guided_decoding", given)

    def _check_stops(self) -> None:
        self.max_tokens = checks.optional_integer("max_tokens", self.max_tokens, 0)
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise checks.refusal(
                "min_tokens",
                f"min_tokens ({checks.shown(self.min_tokens)}) is above max_tokens ({checks.shown(self.max_tokens)})",
                "lower it, or raise max_tokens",
            )
        self.stop = [] if self.stop is None else checks.strings("stop", self.stop)
        if self.stop and not self.detokenize:
            raise InvalidInputError("stop strings need detokenize=True: set it, or use stop_token_ids.", "stop")
        if (markers := self.reasoning_markers) is not None:
            if not isinstance(markers, Mapping):
                raise checks.invalid("reasoning_markers", "a dictionary from opening to closing marker", markers)
            closings = checks.strings("reasoning_markers", list(markers.values()))
            openings = [checks.text("reasoning_markers", opening) for opening in markers]
            self.reasoning_markers = dict(zip(openings, closings, strict=True))
        self.thinking_token_budget = checks.optional_integer("thinking_token_budget", self.thinking_token_budget, -1)
        stop_ids = self.stop_token_ids
        self.stop_token_ids = [] if stop_ids is None else checks.token_ids("stop_token_ids", stop_ids)

    def _check_outputs(self) -> None:
        for name in ("logprobs", "prompt_logprobs"):
            value = getattr(self, name)
            setattr(self, name, checks.optional_integer(name, 1 if value is True else value, -1))
        if self.logprob_token_ids is not None:
            self.logprob_token_ids = checks.token_ids("logprob_token_ids", self.logprob_token_ids)
            if len(self.logprob_token_ids) > MAX_LOGPROB_IDS:
                raise checks.refusal(
                    "logprob_token_ids",
                    f"logprob_token_ids holds {len(self.logprob_token_ids)} ids",
                    f"send at most {MAX_LOGPROB_IDS}",
                )
        checks.choice("hidden_states", self.hidden_states, (None, "last", "all"))
        if self.hidden_layers is not None:
            self.hidden_layers = checks.items("hidden_layers", self.hidden_layers, "layer numbers")
            if not self.hidden_layers or self.hidden_states is None:
                message = 'hidden_layers needs at least one layer, and hidden_states="last" or "all".'
                raise InvalidInputError(message, "hidden_layers")
        self.attention_layers = checked_layers("attention_layers", self.attention_layers)
        self.attention_last = checks.optional_integer("attention_last", self.attention_last, 1)
        if self.attention_last is not None and self.attention_layers is None:
            raise InvalidInputError(
                "attention_last needs attention_layers: set them, or leave it out.", "attention_last"
            )
        if self.keep_special_token_ids is not None:
            self.keep_special_token_ids = checks.token_ids("keep_special_token_ids", self.keep_special_token_ids)
        checks.choice("output_kind", self.output_kind, list(RequestOutputKind))
        self.truncate_prompt_tokens = checked_truncation(self.truncate_prompt_tokens)

    def _check_interventions(self) -> None:
        self.steering = checked_steering(self.steering)
        self.latent_steps = checks.optional_integer("latent_steps", self.latent_steps, 0)
        self.latent_top_k = checks.integer("latent_top_k", self.latent_top_k, 1, MAX_LATENT_TOP_K)
        if not callable(self.latent_input) or isinstance(self.latent_input, type):
            if not isinstance(self.latent_input, str) or self.latent_input not in ("hidden", "soft"):
                raise checks.invalid("latent_input", '"hidden", "soft" or a function', self.latent_input)
            if self.latent_input == "soft" and self.latent_steps is None:
                raise InvalidInputError('latent_input="soft" needs latent_steps: say how many.', "latent_steps")
        if self.latent_top_k != SamplingParams.latent_top_k and self.latent_input != "soft":
            raise checks.refusal(
                "latent_top_k", 'latent_top_k applies only to latent_input="soft"', "set that, or leave it out"
            )
        if (scale := self.guidance_scale) is not None:
            self.guidance_scale = checks.number("guidance_scale", scale, -MAX_GUIDANCE_SCALE, MAX_GUIDANCE_SCALE)
        elif self.negative_prompt is not None:
            raise InvalidInputError("negative_prompt needs guidance_scale: set it, or leave it out.", "guidance_scale")


class _GuidedDecoding:
    """A new value of `guided_decoding` drops the earlier one, which has moved to `structured_outputs`."""

    def __set__(self, params: SamplingParams, value: StructuredOutputsParams | None) -> None:
        is_new = value is not None and "guided_decoding" in vars(params)
        if is_new and isinstance(params.structured_outputs, GuidedDecodingParams):
            params.structured_outputs = None
        vars(params)["guided_decoding"] = value


SamplingParams.guided_decoding = _GuidedDecoding()  # type: ignore[assignment]


@takes_vllm_keywords
@dataclass
class BeamSearchParams:
    """The parameters of `LLM.beam_search`."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    _: KW_ONLY
    structured_outputs: StructuredOutputsParams | None = None
    allowed_token_ids: list[int] | None = None
    skip_special_tokens: bool = False

    def __post_init__(self) -> None:
        self.as_sampling_params()

    def as_sampling_params(self) -> SamplingParams:
        """The parameters with which `generate` runs the same search."""
        return SamplingParams(
            use_beam_search=True,
            n=checks.integer("beam_width", self.beam_width, 1, MAX_BEAMS),
            length_norm="output",
            early_stopping="never",
            **{name: value for name, value in vars(self).items() if name != "beam_width"},
        )


def list_sizes(params: SamplingParams) -> dict[str, int]:
    """The lengths of the list fields that can be long. Each prompt's request gets its own copy of these."""
    sizes = {name: len(getattr(params, name) or ()) for name in ("allowed_token_ids", "stop_token_ids", "logit_bias")}
    return sizes | {"bad_words": sum(map(len, params.bad_words or ()))}


def checked_truncation(value: Any) -> int | None:
    """Validates `truncate_prompt_tokens`: None, a positive count, or -1 for the most that fits."""
    count = checks.optional_integer("truncate_prompt_tokens", value, -1)
    if count == 0:
        raise checks.invalid("truncate_prompt_tokens", "at least 1, or -1 for the most that fits", 0)
    return count


def checked_layers(field: str, value: Any) -> list[int] | None:
    """Validates None, or a list of layers. Their numbers are checked against the model later."""
    layers = None if value is None else checks.items(field, value, "layer numbers")
    if layers is not None and not 1 <= len(layers) <= MAX_LAYERS:
        raise checks.refusal(field, f"{field} lists {len(layers)} layers", f"list from 1 to {MAX_LAYERS}")
    return layers


def _is_set(value: Any, default: Any) -> bool:
    return hasattr(value, "shape") or value not in (default, [])


def _checked_bias(bias: Any) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise checks.invalid("logit_bias", "a dictionary from token id to number", bias)
    # JSON has only string keys.
    keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key for key in bias]
    values = [
        value if value == -math.inf else checks.number("logit_bias", value, -LARGEST_FLOAT32, LARGEST_FLOAT32)
        for value in bias.values()
    ]
    return dict(zip(checks.token_ids("logit_bias", keys), values, strict=True))
