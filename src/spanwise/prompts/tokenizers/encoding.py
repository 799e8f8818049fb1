"""What calling a tokenizer gives: rows of ids, padded and made into tensors as Transformers does."""

from typing import Any, Self

import numpy as np

from spanwise.core.errors import InvalidInputError
from spanwise.utils import checks
from spanwise.utils.lazy_imports import torch


class Encoding(dict[str, Any]):
    """`input_ids` and `attention_mask`, by key or by attribute."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def to(self, device: Any) -> Self:
        self.update({name: value.to(device) for name, value in self.items()})
        return self


def padded(rows: list[list[Any]], value: Any, length: int, side: str) -> list[list[Any]]:
    is_left = checks.choice("padding_side", side, ("left", "right")) == "left"
    fillers = ([value] * (length - len(row)) for row in rows)
    return [filler + row if is_left else row + filler for row, filler in zip(rows, fillers, strict=True)]


def as_tensor(rows: list[list[Any]], kind: str) -> Any:
    if len(set(map(len, rows))) > 1:
        raise InvalidInputError("Texts of different lengths cannot form one tensor: pass padding=True.", "padding")
    if checks.choice("return_tensors", kind, ("pt", "np")) == "pt":
        return torch.tensor(rows, dtype=torch.int64)
    return np.array(rows, np.int64)
