"""The pooling tasks that a checkpoint can do, and how."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, cast

from spanwise.config import ModelShape
from spanwise.core.errors import CheckpointError, InvalidInputError
from spanwise.layers.weights import Weights
from spanwise.loading.sentence_transformers import SentenceModules
from spanwise.models.model import Classifier, Model, Segmenter
from spanwise.options import EngineArgs
from spanwise.pooling_params import POOLING_TYPES, PoolerConfig, PoolingParams
from spanwise.readouts.pooling import Pooling, Recipe, Segmentation, TensorReadout
from spanwise.utils import checks

SEGMENTATION_TASKS = ("plugin", "token_classify")
BY_PROBLEM = {
    "regression": "identity",
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
}


@dataclass(frozen=True)
class Pooler:
    name: str
    model: Model
    default_task: str
    recipes: dict[str, Recipe] = field(default_factory=dict)
    dimensions: range | list[int] = range(0)
    """The lengths that a Matryoshka model's embeddings may be cut to."""
    late_interaction: bool = False
    """Whether pairs are scored token by token."""

    @property
    def tasks(self) -> list[str]:
        return list(self.recipes or SEGMENTATION_TASKS)

    def readout(self, params: PoolingParams) -> TensorReadout:
        if (task := params.task or self.default_task) not in self.tasks:
            raise InvalidInputError(
                f"{self.name} cannot do the task {task!r}: use one of {', '.join(self.tasks)}.", "task"
            )
        if params.dimensions is not None and (params.dimensions not in self.dimensions or not task.endswith("embed")):
            allowed = (
                f"one of {self.dimensions}" if isinstance(self.dimensions, list) else f"at most {len(self.dimensions)}"
            )
            expected = (
                allowed
                if self.dimensions and task.endswith("embed")
                else "left out, but for a Matryoshka model's embeddings"
            )
            raise checks.invalid("dimensions", expected, params.dimensions)
        if (recipe := self.recipes.get(task)) is None:
            return Segmentation(cast(Segmenter, self.model.segmenter))
        finishes = recipe.finishes_by_default if params.use_activation is None else params.use_activation
        return Pooling(recipe, finishes, params.dimensions)


def build_pooler(
    model: Model,
    shape: ModelShape,
    config: dict[str, Any],
    args: EngineArgs,
    modules: SentenceModules,
    weights: Callable[[str], Weights],
) -> Pooler:
    if model.segmenter is not None:
        return Pooler(args.model, model, SEGMENTATION_TASKS[0])
    override = _override(args.pooler_config or args.override_pooler_config)
    forced = POOLING_TYPES[override.pooling_type] if override.pooling_type not in (None, "ALL") else None
    poolings = (forced,) if forced else modules.poolings or ("lasttoken" if shape.causal else "cls",)
    dense, width = modules.dense_layers(len(poolings) * shape.hidden_size, weights)
    embed = Recipe(poolings, dense, width, "normalise", modules.normalises or not modules.poolings)
    per_token = embed if len(poolings) == 1 else replace(embed, layers=[], width=shape.hidden_size)
    recipes = {"embed": embed, "token_embed": replace(per_token, poolings=("all",))}

    default = "token_embed"
    if (classifier := model.classifier) is not None:
        recipe = Recipe(("all",), classifier.layers, len(classifier.labels), _finish(classifier, config, modules))
        if classifier.pooling:
            recipes[default := "classify"] = replace(recipe, poolings=(forced or classifier.pooling,))
        if classifier.per_token:
            recipes[default := "token_classify"] = recipe
    if override.use_activation is not None:
        recipes = {
            task: replace(recipe, finishes_by_default=override.use_activation) for task, recipe in recipes.items()
        }
    dimensions = config.get("matryoshka_dimensions") or range(1, width + 1 if config.get("is_matryoshka") else 1)
    default = checks.choice("pooler_config's task", override.task or default, recipes)
    return Pooler(args.model, model, default, recipes, dimensions, late_interaction=override.task == "token_embed")


def _override(given: Any) -> PoolerConfig:
    if given is None or isinstance(given, PoolerConfig):
        return given or PoolerConfig()
    if not isinstance(given, Mapping):
        raise checks.invalid("pooler_config", "a PoolerConfig or a dictionary", given)
    known = [field.name for field in fields(PoolerConfig)]
    return PoolerConfig(**{checks.choice("pooler_config's keys", key, known): value for key, value in given.items()})


def _finish(classifier: Classifier, config: dict[str, Any], modules: SentenceModules) -> str:
    named = (
        modules.score_activation
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    if named is None:
        is_single = len(classifier.labels) == 1
        finish = BY_PROBLEM.get(config.get("problem_type") or "", "softmax")
        return "sigmoid" if is_single and finish == "softmax" else finish
    if (finish := str(named).rpartition(".")[2].lower()) not in ("identity", "sigmoid", "softmax"):
        raise CheckpointError(f"The activation function {named} is not supported: use Identity, Sigmoid or Softmax.")
    return finish
