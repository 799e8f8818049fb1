"""The contract between a model family and the runner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

import numpy as np

from spanwise.config import ModelShape
from spanwise.core.span import Span, Tile
from spanwise.core.step import Tap
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import Array
from spanwise.layers.context import ForwardContext
from spanwise.layers.linear import Embedding, Linear, LMHead
from spanwise.layers.weights import Weights
from spanwise.models import tying
from spanwise.models.vision.tower import ImageFormat, Tower
from spanwise.utils import checks
from spanwise.utils.logs import logger

HEADS = {
    "ForCausalLM": "language",
    "LMHeadModel": "language",
    "ForSequenceClassification": "sequence",
    "ForTokenClassification": "token",
    "Model": "none",
    "ForMaskedLM": "none",
    "ForPreTraining": "none",
}
"""The kind of head that an architecture has, by the ending of its name."""


class ComputeLogits(Protocol):
    def __call__(self, x: Buffer, *, out: Buffer | None = None) -> Buffer:
        """From final hidden states to `[rows, vocabulary]` logits."""


@dataclass(frozen=True)
class Classifier:
    """A classification head: `layers` take hidden states to a score for each label."""

    layers: list[Linear]
    labels: list[str]
    pooling: str | None
    """How a sequence's hidden states are pooled, if it classifies sequences."""
    per_token: bool
    """Whether it can also classify each token."""


@dataclass(frozen=True)
class Segmenter:
    """A segmentation head, which reads the activations of several layers."""

    taps: tuple[Tap, ...]
    decode: Callable[[Tile, list[Buffer]], Array]
    """From a tile and its activations at `taps` to class logits, `[1, classes, height, width]`."""
    logits_per_position: int
    """The most logits that `decode` gives for each position of the prompt."""


class ExtraInputs:
    """Further inputs for each position, which follow its embedding in a row of `context.embeddings`.

    A tower may give rows that have them already. For all other rows they are zeros, unless a subclass says otherwise.
    """

    def __init__(self, width: int) -> None:
        self.width = width

    def of_tokens(self, ids: list[int]) -> Array:
        """float32 `[len(ids), width]`."""
        return np.zeros((len(ids), self.width), np.float32)

    def of_embeddings(self, rows: Array) -> Array:
        """float32 `[len(rows), width]`, for embeddings that a caller gave."""
        return np.zeros((len(rows), self.width), np.float32)

    def of_images(self, count: int) -> Array:
        """float32 `[count, width]`, for the rows that a tower gave."""
        return np.zeros((count, self.width), np.float32)


class Model(ABC):
    """A family declares its layers' state in `shape`, computes in `forward`, and sets the parts that it has."""

    # What it reads.
    embedding: Embedding | None = None
    extra_inputs: ExtraInputs | None = None
    tower: Tower | None = None
    images: ImageFormat | None = None
    """How images stand in a text prompt. A model with a tower and no text takes named tensors instead."""
    no_images_reason: str | None = None
    """Why it has no tower, though its config describes one, and the remedy."""

    # What it can do, beside giving hidden states: generate, classify and segment.
    lm_head: ComputeLogits | None = None
    classifier: Classifier | None = None
    segmenter: Segmenter | None = None

    takes_steering: bool = True
    """Whether `forward` goes on with what its taps return."""
    reads_text: ClassVar[bool] = True
    """Whether it needs a tokenizer, which is loaded before the weights."""
    recordable: ClassVar[bool] = True
    """Whether `forward` computes through kernels alone, so that it may be recorded and replayed."""

    @abstractmethod
    def __init__(self, config: dict[str, Any], weights: Weights) -> None: ...

    @classmethod
    @abstractmethod
    def shape(cls, config: dict[str, Any]) -> ModelShape:
        """Reads and checks config.json, before any weight is fetched."""

    def loaded_shape(self, shape: ModelShape) -> ModelShape:
        """The model's final shape, with what is known only once it is loaded."""
        rows = self.images.max_bidirectional_rows if self.images and self.tower else 0
        return replace(shape, max_bidirectional_rows=rows)

    @abstractmethod
    def forward(self, context: ForwardContext) -> Buffer:
        """Gives the final hidden states. Each layer's input goes through `context.tap("residual", layer, x)`.

        The last layer's output goes through `context.before_norm(x)`.
        """

    def normalise(self, x: Buffer) -> Buffer:
        """Applies a decoder's final norm to `[rows, hidden size]` states."""
        raise checks.refusal("norm", "This model has no final norm", "leave norm out")

    def add_embedding_and_head(
        self,
        config: dict[str, Any],
        weights: Weights,
        body: Weights,
        name: str,
        shape: ModelShape,
        tied: bool,
        scale: float = 1,
    ) -> None:
        """Adds a decoder's embedding table, which is `name` under `body`, and its head, as the checkpoint has them."""
        table, size = f"{body.prefix}{name}.weight", (shape.vocab_size, shape.hidden_size)
        generates = head_of(config) == "language"
        is_headless = generates and not tied and tying.lacks_head(weights, table)
        if tied:
            body, tied = tying.with_table(body, table), not generates or tying.stays_tied(weights, table, size)
        self.embedding = Embedding(body, name, *size, tied, scale)
        if not is_headless:
            self.add_decoder_head(config, weights, shape, tied)

    def finds_tower(self, weights: Weights, markers: Iterable[str], *modules: str) -> bool:
        """Whether the checkpoint has a vision tower, as one of the tensors `markers` shows.

        Some fine-tunes keep only their tower's config. Its `modules` are then noted as unused.
        """
        is_dummy = not any(map(weights.has, weights.registry.shapes))  # dummy weights claim to have no tensor
        if is_dummy or any(map(weights.has, markers)):
            return True
        logger.info("The checkpoint has no vision tower: images are not taken.")
        self.no_images_reason = "its checkpoint was saved without the vision tower: use one that has it"
        weights.registry.unused += modules
        return False

    def add_tower(
        self, config: dict[str, Any], weights: Weights, make: Callable[[Weights], Tower], *modules: str
    ) -> None:
        """Adds a vision tower, unless the engine takes no images. `modules` are the checkpoint's names for it."""
        if config.get("skip_tower"):
            weights.registry.unused += modules
            self.no_images_reason = "limit_mm_per_prompt allows 0 or language_model_only is set: leave that out"
        else:
            self.tower = make(weights.for_tower())

    def add_decoder_head(self, config: dict[str, Any], weights: Weights, shape: ModelShape, tied: bool) -> None:
        """Adds the head that the architecture names: an LM head, a classifier or none."""
        kind, width = head_of(config), shape.hidden_size
        if kind == "language":
            self.lm_head = self.embedding if tied else LMHead(weights, "lm_head", shape.vocab_size, width)
        elif kind != "none":
            self.classifier = self.make_classifier(weights, kind, labels_of(config), width)

    def make_classifier(self, weights: Weights, kind: str, labels: list[str], width: int) -> Classifier:
        """The family's "sequence" or "token" classifier, from a checkpoint's weights or an adapter's."""
        name = "classifier" if weights.has("classifier.weight") else "score"
        score = Linear(weights, width, {name: len(labels)}, bias=weights.has(f"{name}.bias"))
        return Classifier([score], labels, "lasttoken" if kind == "sequence" else None, True)

    def check_span(self, span: Span) -> None:  # noqa: B027  (most models take any)
        """Refuses, before it is queued, a span that this model has no embedding for."""


def head_of(config: dict[str, Any]) -> str:
    """The kind of head that the config's architecture has: "language", "sequence", "token" or "none"."""
    name = (config.get("architectures") or ["ForCausalLM"])[0]
    if name == "ChatGLMModel":  # despite its name, it has the LM head
        return "language"
    return next((kind for ending, kind in HEADS.items() if name.endswith(ending)), "language")


def labels_of(config: dict[str, Any]) -> list[str]:
    """A classifier's label names, from `id2label` or else numbered."""
    names = config.get("id2label") or {}
    count = len(names) or checks.size(config, "num_labels", 2)
    return [str(names.get(str(index), names.get(index, f"LABEL_{index}"))) for index in range(count)]
