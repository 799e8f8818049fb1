"""Declares an option once, as a dataclass field with its type, default, bounds and help.

    max_num_seqs: int | None = option(None, "the most sequences that run in one step", low=1)

Validation (`check_options`), the command-line flags, the YAML config file and Ray's settings all read that line.
"""

import copy
import functools
import math
import os
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, TypedDict, TypeVar, Unpack, cast

from spanwise.utils import checks

T = TypeVar("T")


class _Rules(TypedDict, total=False):
    """The keywords of `option`. `Option` describes them."""

    low: float
    above: float
    high: float
    also: int
    choices: tuple[Any, ...]
    check: Callable[[str, Any], object]
    is_path: bool
    short_flag: str
    has_flag: bool
    serve_only: bool
    ray_remedy: str


@dataclass(frozen=True)
class Option:
    """One declared option. None is a valid value exactly where `annotation` allows it."""

    name: str = ""
    annotation: Any = Any
    default: Any = None
    help: str | None = None
    """Shown by --help, which adds the bounds and the default. Without it the flag works, but is not listed."""

    low: float | None = None
    """The least value of a number."""
    above: float | None = None
    """An exclusive lower bound of a float, in place of `low`."""
    high: float = math.inf
    also: int | None = None
    """A special value that is accepted outside the bounds."""
    choices: tuple[Any, ...] = ()
    check: Callable[[str, Any], object] | None = None
    """Any other rule: a function of the name and the value that raises `InvalidInputError`."""
    is_path: bool = False
    """Whether an `os.PathLike` is accepted, and stored as a string."""

    short_flag: str | None = None
    has_flag: bool = True
    serve_only: bool = False
    """Whether it concerns a listening server, so that `spanwise run-batch` has no such flag."""
    ray_remedy: str | None = None
    """If set, Ray Serve refuses the option, and this says what to do instead."""

    @functools.cached_property
    def classes(self) -> tuple[Any, ...]:
        """The annotation's alternatives without their parameters: `list[str] | None` gives `(list, NoneType)`."""
        is_union = typing.get_origin(self.annotation) in (types.UnionType, typing.Union)
        alternatives = typing.get_args(self.annotation) if is_union else (self.annotation,)
        return tuple(typing.get_origin(alternative) or alternative for alternative in alternatives)

    def validate(self, value: Any) -> None:
        """Raises `InvalidInputError`, with this option's name as its `field`, if the value breaks a declared rule."""
        optional = types.NoneType in self.classes
        if (value is None and optional) or (self.also is not None and value == self.also):
            return
        if self.choices:
            checks.choice(self.name, value, (None, *self.choices) if optional else self.choices)
        if self.above is not None:
            checks.number(self.name, value, self.above, self.high, above_low=True)
        elif self.low is not None and int in self.classes:
            checks.integer(self.name, value, int(self.low), self.high)
        elif self.low is not None:
            checks.number(self.name, value, self.low, self.high)
        if self.check:
            self.check(self.name, value)


def option(default: T, help: str | None = None, **rules: Unpack[_Rules]) -> T:
    """Declares a dataclass field. A list or dictionary as the default is copied for each instance."""
    metadata = {"option": Option(default=default, help=help, **rules)}
    if isinstance(default, list | dict):
        return cast(T, field(default_factory=functools.partial(copy.copy, default), metadata=metadata))
    return field(default=default, metadata=metadata)


@functools.cache
def options_of(owner: type) -> Mapping[str, Option]:
    """A dataclass's options by name, in order. A field declared without `option` has a type, but no rules or help."""
    annotations, found = typing.get_type_hints(owner), {}
    for each in fields(owner):
        declared = each.metadata.get("option") or Option(default=None if each.default is MISSING else each.default)
        found[each.name] = replace(declared, name=each.name, annotation=annotations[each.name])
    return found


def check_options(instance: object, owner: type) -> None:
    """Validates an instance against the options that `owner` declares. Call it from `__post_init__`."""
    for name, declared in options_of(owner).items():
        value = getattr(instance, name)
        if declared.is_path and isinstance(value, os.PathLike):
            object.__setattr__(instance, name, value := os.fspath(value))
        declared.validate(value)


def dictionary(name: str, value: Any) -> None:
    """A `check` for options that hold a dictionary."""
    if not isinstance(value, dict):
        raise checks.invalid(name, "a dictionary (a JSON object)", value)
