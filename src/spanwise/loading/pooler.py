"""The pooling tasks that a checkpoint can do, and how."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, cast

from spanwise.compat.keywords import KEYWORDS, own_keywords
from spanwise.config import ModelShape
from spanwise.core.errors import CheckpointError, InvalidInputError
from spanwise.layers.weights import Weights
from spanwise.loading.sentence_transformers import SentenceModules
from spanwise.loading.token_head import declared_tokens, token_recipe
from spanwise.models.model import Model, Segmenter, labels_of
from spanwise.models.registry import is_embedding_gemma
from spanwise.models.vision.tower import TensorTower
from spanwise.options import EngineArgs
from spanwise.pooling_params import POOLING_TYPES, PoolerConfig, PoolingParams
from spanwise.prompts.sentence_format import SentenceFormat
from spanwise.prompts.tokenizers.tokenizer import Tokenizer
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
    """A model's pooling tasks. `readout` makes the readout for a request's task."""

    name: str
    model: Model
    default_task: str
    recipes: dict[str, Recipe] = field(default_factory=dict)
    dimensions: range | list[int] = range(0)
    """The lengths that a Matryoshka model's embeddings may be cut to."""
    late_interaction: bool = False
    """Whether pairs are scored token by token."""
    similarity: str = "cosine"
    """How a pair's two embeddings are compared."""
    is_chat_model: bool = False
    """Whether it generates text, and nothing in the checkpoint says that it was trained to embed."""
    format: SentenceFormat = field(default_factory=SentenceFormat)

    @property
    def tasks(self) -> list[str]:
        return [*self.recipes, *(SEGMENTATION_TASKS if self.model.segmenter else ())]

    def readout(self, params: PoolingParams) -> TensorReadout:
        if (task := params.task or self.default_task) not in self.tasks:
            raise InvalidInputError(
                f"{self.name} cannot do the task {task!r}: use one of {', '.join(self.tasks)}.", "task"
            )
        if params.dimensions is not None:
            self._check_dimensions(params.dimensions, task)
        if (recipe := self.recipes.get(task)) is None:
            return Segmentation(cast(Segmenter, self.model.segmenter))
        activates = recipe.activates_by_default if params.use_activation is None else params.use_activation
        return Pooling(recipe, activates, params.dimensions)

    def _check_dimensions(self, asked: int, task: str) -> None:
        if not (allowed := self.dimensions) or not task.endswith("embed"):
            cause = f"the task is {task!r}" if allowed else f"{self.name} is not one"
            problem = f"dimensions shortens only the embeddings of a Matryoshka model, and {cause}"
            raise checks.refusal("dimensions", problem, "leave it out")
        if asked not in allowed:
            expected = f"one of {allowed}" if isinstance(allowed, list) else f"at most {len(allowed)}"
            raise checks.invalid("dimensions", expected, asked)


def build_pooler(
    model: Model,
    shape: ModelShape,
    config: dict[str, Any],
    args: EngineArgs,
    modules: SentenceModules,
    weights: Callable[[str], Weights],
    tokenizer: Tokenizer | None = None,
) -> Pooler:
    """Combines the model's head, its sentence-transformers modules and `pooler_config`.

    `weights` opens the tensors in a subfolder of the checkpoint, for Dense layers.
    """
    override = _override(args.pooler_config or args.override_pooler_config)
    forced = POOLING_TYPES[override.pooling_type] if override.pooling_type not in (None, "ALL") else None
    if isinstance(model.tower, TensorTower):
        return _patch_pooler(args.model, model, shape.hidden_size, override, forced)
    poolings = (forced,) if forced else modules.poolings or ("lasttoken" if shape.causal else "cls",)
    dense, width = modules.dense_layers(len(poolings) * shape.hidden_size, weights)
    embed = Recipe(poolings, dense, width, "normalise", modules.normalises or not modules.poolings)
    per_token = embed if len(poolings) == 1 else replace(embed, layers=[], width=shape.hidden_size)
    recipes = {
        "embed": replace(embed, kept=modules.settings.truncate_dim),
        "token_embed": replace(per_token, poolings=("all",)),
    }
    by_tokens = token_recipe(model, config, modules, tokenizer, shape.vocab_size)
    if by_tokens is not None:
        # A saved activation belongs to the LogitScore module, in whose place classifier_from_token stands.
        saved = None if declared_tokens(config) else modules.settings.score_activation
        recipes["classify"] = replace(by_tokens, activation=_activation(by_tokens.width, config, saved))
    elif modules.gives_scores:
        activation = _activation(width, config, modules.settings.score_activation)
        labels = labels_of({"num_labels": width})
        recipes["classify"] = Recipe(poolings, dense, width, activation, labels=tuple(labels))
    elif (classifier := model.classifier) is not None:
        activation = _activation(len(classifier.labels), config, modules.settings.score_activation)
        recipe = Recipe(
            ("all",), classifier.layers, len(classifier.labels), activation, labels=tuple(classifier.labels)
        )
        if classifier.pooling:
            recipes["classify"] = replace(recipe, poolings=(forced or classifier.pooling,))
        if classifier.per_token:
            recipes["token_classify"] = recipe
    default = list(recipes)[-1]
    if override.use_activation is not None:
        recipes = {
            task: replace(recipe, activates_by_default=override.use_activation) for task, recipe in recipes.items()
        }
    is_matryoshka_model = config.get("is_matryoshka", is_embedding_gemma(config)) or modules.settings.truncate_dim
    return Pooler(
        args.model,
        model,
        checks.choice("pooler_config's task", override.task or default, recipes),
        recipes,
        dimensions=config.get("matryoshka_dimensions") or range(1, width + 1 if is_matryoshka_model else 1),
        late_interaction=override.task == "token_embed",
        similarity=modules.settings.similarity,
        is_chat_model=model.lm_head is not None and not modules.poolings,
        format=replace(
            modules.format,
            template_is_given=args.chat_template is not None,
            separates_pairs=config.get("use_sep_token", not (by_tokens and declared_tokens(config))),
            expects_template=bool(config.get("is_original_qwen3_reranker")),
        ),
    )


def _patch_pooler(name: str, model: Model, width: int, override: PoolerConfig, forced: str | None) -> Pooler:
    """For a vision transformer, whose rows are a class token and patches. Embeddings are normalised only on request."""
    pooling = "patch_mean" if forced is None or forced == "mean" else forced
    embed = Recipe((pooling,), [], width, "normalise", bool(override.use_activation))
    pooler = Pooler(name, model, "token_embed", {"embed": embed, "token_embed": replace(embed, poolings=("all",))})
    default = override.task or (SEGMENTATION_TASKS[0] if model.segmenter else pooler.default_task)
    return replace(pooler, default_task=checks.choice("pooler_config's task", default, pooler.tasks))


def _override(given: Any) -> PoolerConfig:
    if given is None or isinstance(given, PoolerConfig):
        return given or PoolerConfig()
    if not isinstance(given, Mapping):
        raise checks.invalid("pooler_config", "a PoolerConfig or a dictionary", given)
    known, own = [field.name for field in fields(PoolerConfig)], own_keywords(KEYWORDS["PoolerConfig"], dict(given))
    if unknown := [key for key in own if key not in known]:
        problem = f"pooler_config has the unknown key {checks.shown(unknown[0])}"
        raise checks.refusal("pooler_config", problem, f"use only {', '.join(known)}")
    return PoolerConfig(**own)


def _activation(labels: int, config: dict[str, Any], saved: str | None) -> str:
    """A classifier's activation: sentence-transformers' `saved` one, the config's, or that of `problem_type`."""
    named = (
        saved
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    if named is None:
        activation = BY_PROBLEM.get(config.get("problem_type") or "", "softmax")
        return "sigmoid" if labels == 1 and activation == "softmax" else activation
    if (activation := str(named).rpartition(".")[2].lower()) not in ("identity", "sigmoid", "softmax"):
        raise CheckpointError(f"The activation function {named} is not supported: use Identity, Sigmoid or Softmax.")
    return activation
