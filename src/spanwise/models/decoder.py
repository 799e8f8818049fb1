"""What the runner needs of a model family."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from spanwise.core.config import ModelShape
from spanwise.kernels.interface import Batch
from spanwise.layers.linear import Embedding, Linear
from spanwise.layers.weights import Weights


class Decoder(ABC):
    embedding: Embedding
    head: Linear

    @abstractmethod
    def __init__(self, config: dict[str, Any], weights: Weights) -> None: ...

    @staticmethod
    @abstractmethod
    def shape(config: dict[str, Any]) -> ModelShape:
        """Reads and checks config.json, before any weight is fetched."""

    @abstractmethod
    def states(self, x: Tensor, batch: Batch, caches: list[Tensor]) -> Iterator[Tensor]:
        """Yields each layer's input and then the final normed states, as Transformers numbers them.

        It may be recorded and replayed, so it computes through layers and kernels alone.
        """
