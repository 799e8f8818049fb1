"""What a served model can do, as its card in /v1/models tells clients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, cast

from spanwise.engine.input_processor import InputProcessor
from spanwise.loading.pooler import Pooler

if TYPE_CHECKING:
    from spanwise.models.vision.prithvi import Prithvi


@dataclass(frozen=True)
class Abilities:
    tasks: tuple[str, ...]
    """"generate" and the pooling tasks, beginning with the one that the model was made for."""
    inputs: tuple[str, ...]
    """Which of "text", "image" and "scene" it reads."""
    max_model_len: int
    max_logprobs: int
    hidden_size: int
    num_layers: int
    labels: tuple[str, ...]
    """Those of its classify task, if it has one. A model with one label is a cross-encoder."""
    scene_bands: int
    """How many bands a scene needs, over all its dates, or 0 for a model that reads text."""

    @classmethod
    def of(cls, processor: InputProcessor, pooler: Pooler) -> "Abilities":
        """Reads a loaded model's abilities. `pooler` is the model's own, or an adapter's."""
        tasks = [*(task for task in processor.tasks if task == "generate"), *pooler.tasks]
        inputs = ["text", *["image"] * (processor.parser.image_processor is not None)]
        return cls(
            tuple(dict.fromkeys([_main_task(pooler), *tasks])),
            tuple(inputs) if pooler.model.reads_text else ("scene",),
            processor.parser.max_model_len,
            processor.max_logprobs,
            processor.shape.hidden_size,
            processor.shape.num_layers,
            pooler.recipes["classify"].labels if "classify" in pooler.recipes else (),
            0 if pooler.model.reads_text else _scene_bands(pooler),
        )


class Purpose(NamedTuple):
    """What a request needs of a model."""

    action: str
    """For an error, as in "no model can embed"."""
    preferences: tuple[Callable[[Abilities], bool], ...]
    """Predicates, best match first. The first one that any model meets picks the model."""


def _scene_bands(pooler: Pooler) -> int:
    config = cast("Prithvi", pooler.model).config
    return config.bands * (config.dates or 1)


def _main_task(pooler: Pooler) -> str:
    """A pooler's default is that of /pooling, which is token_embed for any model without a classifier."""
    if pooler.default_task == "token_classify" and "classify" in pooler.tasks:
        return "classify"
    if pooler.default_task != "token_embed" or pooler.late_interaction:
        return pooler.default_task
    return "generate" if pooler.is_chat_model else "embed"
