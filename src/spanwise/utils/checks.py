"""Validates values from callers. Each check returns the value as a plain Python type, or raises `InvalidInputError`."""

import math
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, TypeVar

from spanwise.core.errors import InvalidInputError

T = TypeVar("T")


class OutOfVocabularyError(InvalidInputError):
    """A token id that is negative, or too large for the model."""


def invalid(field: str, expected: str, value: Any) -> InvalidInputError:
    """The error that says "`field` must be `expected`, not `value`".

    It is for a value of the wrong type or range, where `expected` is a few words. For anything else, use `refusal`.
    """
    return InvalidInputError(f"{field} must be {expected}, not {shown(value)}.", field)


def refusal(field: str, problem: str, remedy: str) -> InvalidInputError:
    """The error that says what is wrong, and then what to do."""
    return InvalidInputError(f"{problem}: {remedy}.", field)


def shown(value: Any) -> str:
    """A caller's value, shortened for a message."""
    return "a huge integer" if isinstance(value, int) and value.bit_length() > 256 else reprlib.repr(value)


def quoted(value: Any) -> str:
    """A value from a file, as it may stand in a message: of bounded length, and with control characters escaped."""
    if not isinstance(value, str):
        return reprlib.repr(value)
    return repr(value if len(value) <= 200 else value[:200] + "...")


def integer(field: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise invalid(field, f"an integer from {low}" + (" up" if high == math.inf else f" to {high}"), value)
    return int(value)


def optional_integer(field: str, value: Any, low: int, high: float = math.inf) -> int | None:
    return None if value is None else integer(field, value, low, high)


def size(config: Mapping[str, Any], name: str, default: int | None = None) -> int:
    """Reads a positive integer from a model's config."""
    return integer(name, default if config.get(name) is None else config[name], 1)


def number(field: str, value: Any, low: float, high: float, *, above_low: bool = False) -> float:
    is_real = isinstance(value, Real) and not isinstance(value, bool)
    if not is_real or not low <= value <= high or (above_low and value == low):
        start, to, unbounded = ("above", "and at most", "") if above_low else ("from", "to", " up")
        end = unbounded if high == math.inf else f" {to} {high:g}"
        raise invalid(field, f"a number {start} {low:g}{end}", value)
    return float(value)


def choice(field: str, value: T, options: Collection[Any]) -> T:
    if not any(value == option for option in options):
        if not options:
            raise refusal(field, f"{field} is {shown(value)}, and no value is allowed here", "leave it out")
        raise invalid(field, "one of " * (len(options) > 1) + ", ".join(map(repr, options)), value)
    return value


def items(field: str, value: Any, expected: str) -> list[Any]:
    """Returns the items of a list, tuple, set, array or tensor. `expected` describes them in the error."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise invalid(field, f"a list of {expected}", value)
    return list(value)


def member_items(field: str, member: str, value: Any, expected: str) -> list[Any]:
    """As `items`, for a `member` of an object within `field`."""
    try:
        return items(field, value, expected)
    except InvalidInputError:
        raise refusal(field, f"In {field}, {member} is {shown(value)}", f"send a list of {expected}") from None


def text(field: str, value: Any) -> str:
    if not isinstance(value, str):
        raise invalid(field, "a string", value)
    try:
        if not value.isascii():
            value.encode()
    except UnicodeEncodeError as error:
        message = f"{field} holds a lone surrogate at character {error.start}: pass valid Unicode."
        raise InvalidInputError(message, field) from None
    return value


def characters(field: str, value: Any, most: int, skip: Callable[[Any], bool] = lambda _: False) -> int:
    """Estimates the length as text of nested lists and dictionaries, and raises as soon as it exceeds `most`."""
    count, pending = 0, [value]
    while pending:
        if isinstance(item := pending.pop(), str):
            count += len(item)
        elif isinstance(item, list | tuple | dict) and not skip(item):
            count += len(item)
            if count <= most:
                pending += [*item, *item.values()] if isinstance(item, dict) else item
        if count > most:
            raise InvalidInputError(f"{field} is too long: it takes over {most} characters. Send less.", field)
    return count


def strings(field: str, value: Any) -> list[str]:
    """Accepts one non-empty string or a list of them, and returns a list."""
    values = [text(field, item) for item in ([value] if isinstance(value, str) else items(field, value, "strings"))]
    if "" in values:
        raise InvalidInputError(f"{field} holds an empty string: remove it.", field)
    return values


def token_ids(field: str, value: Any, vocab_size: int | None = None) -> list[int]:
    ids = items(field, value, "token ids")
    for index, token in enumerate(ids):
        if type(token) is not int:
            if isinstance(token, bool) or not isinstance(token, Integral):
                raise refusal(field, f"{field} holds {shown(token)}, which is not a token id", "send integers")
            ids[index] = token = int(token)
        if token < 0 or (vocab_size is not None and token >= vocab_size):
            last = "up" if vocab_size is None else f"to {vocab_size - 1}"
            problem = f"{field} holds the token id {shown(token)}, which is not in the vocabulary"
            raise OutOfVocabularyError(f"{problem}: use token ids from 0 {last}.", field)
    return ids
