"""The items of a batch, and what an error calls each."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from spanwise.core.errors import InvalidInputError


@dataclass(frozen=True)
class Pair:
    """Two prompts that a cross-encoder reads as one."""

    first: Any
    second: Any
    name: str = "Pair"


@dataclass(frozen=True)
class Side:
    """A query or a document that is embedded by itself, to be compared with the other."""

    prompt: Any
    is_query: bool
    name: str


def item_name(prompt: Any, kind: str, index: int) -> str:
    return prompt.name if isinstance(prompt, Pair | Side) else f"{kind} {index}"


@contextmanager
def naming_item(name: str, count: int) -> Iterator[None]:
    """Puts an item's name before the message of any `InvalidInputError`, if the batch has other items."""
    try:
        yield
    except InvalidInputError as error:
        raise InvalidInputError(f"{name}: {error}", error.field) if count > 1 else error from None
