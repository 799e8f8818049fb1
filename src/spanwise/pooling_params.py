"""`PoolingParams` and `PoolerConfig`: how to turn a prompt's hidden states into an embedding or a classification."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from spanwise.compat.keywords import takes_vllm_keywords
from spanwise.core.errors import InvalidInputError
from spanwise.sampling_params import checked_layers, checked_truncation
from spanwise.steering import Steering, checked_steering
from spanwise.utils import checks

TASKS = ("embed", "classify", "token_embed", "token_classify", "plugin")
POOLING_TYPES = {"CLS": "cls", "LAST": "lasttoken", "MEAN": "mean", "MAX": "max", "ALL": "all"}
AGGREGATIONS = ("none", "simple", "first", "average", "max")


@dataclass(frozen=True, kw_only=True)
class ScoreOptions:
    """How a query and a document are cut and joined. These are the keys of `PoolingParams.extra_kwargs`."""

    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None
    """Each keeps that many tokens from the start of its text. Zero means no limit."""
    instruction: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        checks.optional_integer("max_tokens_per_query", self.max_tokens_per_query, 0)
        checks.optional_integer("max_tokens_per_doc", self.max_tokens_per_doc, 0)
        _check_texts(self, "instruction", "chat_template")
        if not isinstance(self.chat_template_kwargs, Mapping | None):
            raise checks.invalid("chat_template_kwargs", "a dictionary", self.chat_template_kwargs)


SCORE_OPTIONS = tuple(option.name for option in fields(ScoreOptions))


@dataclass
class LateChunkingParams:
    chunk_size: int
    """How many positions each vector is the mean of, special tokens included."""


@takes_vllm_keywords
@dataclass(kw_only=True)
class PoolingParams:
    task: str | None = None
    use_activation: bool | None = None
    """Whether to normalise an embedding, or turn logits into probabilities. The default is the checkpoint's."""
    dimensions: int | None = None
    """The length to which a Matryoshka model's embeddings are shortened."""
    truncate_prompt_tokens: int | None = None
    skip_reading_prefix_cache: bool | None = None
    prompt_name: str | None = None
    """The sentence-transformers prompt to put before the text, in place of the default one. "" means none."""
    input_type: str | None = None
    """What the text is, such as "query" or "document". It picks the checkpoint's prompt for that, if there is one."""
    aggregation_strategy: str | None = None
    """How classified tokens are merged into entities, as in Transformers' pipeline. The default is "simple"."""
    extra_kwargs: Mapping[str, Any] | None = field(default=None, repr=False)
    """The fields of `ScoreOptions`, for scoring."""
    hidden_layers: list[int] | None = None
    """The layers whose inputs fill `.outputs.hidden_states`. One past the last gives the final hidden states."""
    steering: list[Steering] | None = None
    late_chunking_params: LateChunkingParams | None = None
    """For `token_embed`: one vector for each chunk of a document, which the model reads whole."""

    def __post_init__(self) -> None:
        checks.choice("task", self.task, (None, *TASKS))
        checks.choice("use_activation", self.use_activation, (None, True, False))
        checks.optional_integer("dimensions", self.dimensions, 1)
        checked_truncation(self.truncate_prompt_tokens)
        checks.choice("aggregation_strategy", self.aggregation_strategy, (None, *AGGREGATIONS))
        _check_texts(self, "prompt_name", "input_type")
        self.hidden_layers = checked_layers("hidden_layers", self.hidden_layers)
        self.steering = checked_steering(self.steering)
        if (chunking := self.late_chunking_params) is not None:
            if not isinstance(chunking, LateChunkingParams):
                raise checks.invalid("late_chunking_params", "a LateChunkingParams", chunking)
            checks.integer("chunk_size", chunking.chunk_size, 1, 2**63 - 1)
        if self.prompt_name is not None and self.input_type is not None:
            raise InvalidInputError("prompt_name and input_type both pick a prompt: send one.", "prompt_name")
        if not isinstance(self.extra_kwargs, Mapping | None):
            raise checks.invalid("extra_kwargs", "a dictionary", self.extra_kwargs)
        for name in self.extra_kwargs or ():
            checks.choice("extra_kwargs", name, SCORE_OPTIONS)

    @classmethod
    def of(cls, given: Any, **keywords: Any) -> "PoolingParams":
        """A validated copy of a `pooling_params` argument, in which the `keywords` that are not None are set.

        Those that are fields of `ScoreOptions` go into `extra_kwargs`.
        """
        if not isinstance(params := cls() if given is None else given, PoolingParams):
            raise checks.invalid("pooling_params", "a PoolingParams", params)
        changes = {name: value for name, value in keywords.items() if value is not None}
        if extra := {name: changes.pop(name) for name in SCORE_OPTIONS if name in changes}:
            changes["extra_kwargs"] = {**(params.extra_kwargs or {}), **extra}
        return replace(params, **changes)

    def for_task(self, task: str | None) -> Self:
        """A validated copy that names `task`. Raises if these parameters name a different task."""
        if task and self.task and task != self.task:
            raise checks.refusal(
                "task", f"pooling_params has the task {self.task!r}, and this is {task!r}", "leave its task out"
            )
        return replace(self, task=task or self.task)


@takes_vllm_keywords
@dataclass(frozen=True, kw_only=True)
class PoolerConfig:
    """Overrides the pooling that a checkpoint declares."""

    task: str | None = None
    pooling_type: str | None = None
    use_activation: bool | None = None
    seq_pooling_type: str | None = None
    """Another name for `pooling_type`."""
    tok_pooling_type: str | None = None
    """Token tasks always give every position, so this can only be "ALL"."""

    def __post_init__(self) -> None:
        checks.choice("tok_pooling_type", self.tok_pooling_type, (None, "ALL"))
        if self.seq_pooling_type is not None:
            checks.choice("pooling_type", self.pooling_type, (None, self.seq_pooling_type))
            object.__setattr__(self, "pooling_type", self.seq_pooling_type)
        checks.choice("pooler_config's task", self.task, (None, *TASKS))
        checks.choice("pooling_type", self.pooling_type, (None, *POOLING_TYPES))
        checks.choice("use_activation", self.use_activation, (None, True, False))


def _check_texts(options: object, *names: str) -> None:
    for name in names:
        if (value := getattr(options, name)) is not None:
            checks.text(name, value)
