"""`PoolingParams` and `PoolerConfig`: how to turn a prompt's hidden states into an embedding or a classification."""

from dataclasses import dataclass, replace
from typing import Self

from spanwise.core.errors import InvalidInputError
from spanwise.sampling_params import checked_truncation
from spanwise.utils import checks

TASKS = ("embed", "classify", "token_embed", "token_classify", "plugin")
POOLING_TYPES = {"CLS": "cls", "LAST": "lasttoken", "MEAN": "mean", "MAX": "max", "ALL": "all"}


@dataclass(kw_only=True)
class PoolingParams:
    task: str | None = None
    use_activation: bool | None = None
    """Whether to normalise an embedding, or turn logits into probabilities. The default is the checkpoint's."""
    dimensions: int | None = None
    """The length to which a Matryoshka model's embeddings are shortened."""
    truncate_prompt_tokens: int | None = None
    skip_reading_prefix_cache: bool | None = None

    def __post_init__(self) -> None:
        checks.choice("task", self.task, (None, *TASKS))
        checks.choice("use_activation", self.use_activation, (None, True, False))
        checks.optional_integer("dimensions", self.dimensions, 1)
        checked_truncation(self.truncate_prompt_tokens)

    def for_task(self, task: str | None) -> Self:
        """A validated copy that names `task`. Raises if these parameters name a different task."""
        if task and self.task and task != self.task:
            raise InvalidInputError(f"pooling_params has the task {self.task!r}, and this is {task!r}.", "task")
        return replace(self, task=task or self.task)


@dataclass(frozen=True, kw_only=True)
class PoolerConfig:
    """Overrides the pooling that a checkpoint declares."""

    task: str | None = None
    pooling_type: str | None = None
    use_activation: bool | None = None

    def __post_init__(self) -> None:
        checks.choice("pooler_config's task", self.task, (None, *TASKS))
        checks.choice("pooling_type", self.pooling_type, (None, *POOLING_TYPES))
        checks.choice("use_activation", self.use_activation, (None, True, False))
