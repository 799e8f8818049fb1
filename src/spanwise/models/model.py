"""What the runner needs of a model family."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from torch import Tensor

from spanwise.config import ModelShape
from spanwise.core.span import Media, Span
from spanwise.kernels.interface import Batch
from spanwise.layers.linear import Embedding, Linear, OutputLayer
from spanwise.layers.weights import Weights
from spanwise.models.vision.tower import ImageFormat, Tower
from spanwise.utils import checks

HEADS = {
    "ForCausalLM": "language",
    "LMHeadModel": "language",
    "ForSequenceClassification": "sequence",
    "ForTokenClassification": "token",
    "Model": "none",
    "ForMaskedLM": "none",
    "ForPreTraining": "none",
}
"""By the ending of an architecture's name."""


class Head(Protocol):
    def __call__(self, x: Tensor, *, out: Tensor | None = None) -> Tensor:
        """From final states to logits."""


@dataclass(frozen=True)
class Classifier:
    layers: list[Linear]
    labels: list[str]
    pooling: str | None
    """The position that stands for the sequence, if it classifies sequences."""
    per_token: bool


class Model(ABC):
    embedding: Embedding
    """Only in a model that reads text."""
    head: Head
    """Only in a model that generates."""
    classifier: Classifier | None = None
    images: ImageFormat | None = None
    tower: Tower
    """Only in a model that has `images`."""

    reads_text: ClassVar[bool] = True
    recordable: ClassVar[bool] = True
    """Whether `states` computes through layers and kernels alone, so that it may be recorded and replayed."""
    map_layers: tuple[int, ...] = ()
    """For a model that reads an image and draws a map of it, the layers that `draw_map` takes."""

    @abstractmethod
    def __init__(self, config: dict[str, Any], weights: Weights) -> None: ...

    @classmethod
    @abstractmethod
    def shape(cls, config: dict[str, Any]) -> ModelShape:
        """Reads and checks config.json, before any weight is fetched."""

    @abstractmethod
    def states(self, x: Tensor, batch: Batch, caches: list[Tensor]) -> Iterator[Tensor]:
        """Yields each layer's input and then the final states, as Transformers numbers them."""

    def add_decoder_head(self, config: dict[str, Any], weights: Weights, shape: ModelShape, tied: bool) -> None:
        """Whichever the architecture names: an output layer, a classifier or none."""
        kind, width = head_of(config), shape.hidden_size
        if kind == "language":
            self.head = self.embedding if tied else OutputLayer(weights, "lm_head", shape.vocab_size, width)
        elif kind != "none":
            labels, name = labels_of(config), "classifier" if weights.has("classifier.weight") else "score"
            score = Linear(weights, width, {name: len(labels)}, bias=weights.has(f"{name}.bias"))
            self.classifier = Classifier([score], labels, "lasttoken" if kind == "sequence" else None, True)

    def check_span(self, span: Span) -> None:  # noqa: B027  (most models take any)
        """Refuses, before it is queued, a span that this model has no embedding for."""

    def measure_media(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        """Checks named tensors by their shapes, and gives the positions that they take."""
        raise NotImplementedError

    def embed_media(self, media: Media) -> Tensor:
        raise NotImplementedError

    def draw_map(self, media: Media, states: list[Tensor]) -> Tensor:
        raise NotImplementedError


def head_of(config: dict[str, Any]) -> str:
    name = (config.get("architectures") or ["ForCausalLM"])[0]
    if name == "ChatGLMModel":  # despite its name, it has the output layer
        return "language"
    return next((kind for ending, kind in HEADS.items() if name.endswith(ending)), "language")


def labels_of(config: dict[str, Any]) -> list[str]:
    names = config.get("id2label") or {}
    count = len(names) or checks.size(config, "num_labels", 2)
    return [str(names.get(str(index), names.get(index, f"LABEL_{index}"))) for index in range(count)]
