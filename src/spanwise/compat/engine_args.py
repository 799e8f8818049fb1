"""Lets `EngineArgs` be used as vLLM's is: with all of its keywords, from a parser, and by assignment."""

import functools
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Self, TypeVar

from spanwise.compat.remedies import WithRemedies

if TYPE_CHECKING:
    import argparse

T = TypeVar("T", bound=type[Any])
P = TypeVar("P", bound="argparse.ArgumentParser")


class FromCommandLine(WithRemedies):
    """A base of `EngineArgs`, with vLLM's methods for argparse."""

    @classmethod
    def add_cli_args(cls, parser: P, async_args_only: bool = False) -> P:
        """Adds vLLM's engine flags to a script's parser. `async_args_only` leaves out those of `EngineArgs`."""
        from spanwise.compat.arguments import add_vllm_flags

        add_vllm_flags(parser, cls, async_args_only)
        return parser

    @classmethod
    def from_cli_args(cls, args: "argparse.Namespace") -> Self:
        """Takes the engine's options from a namespace, which may hold a script's own too."""
        from spanwise.compat.arguments import engine_keywords

        return cls(**engine_keywords(args, cls))


def takes_vllm_options(kind: T) -> T:
    """Makes a frozen dataclass take vLLM's other options, and allow assignment, which checks the new value."""
    initialise, declared = kind.__init__, {field.name for field in fields(kind)}

    @functools.wraps(initialise)
    def construct(self: Any, *arguments: Any, **options: Any) -> None:
        if not options.keys() <= declared:
            from spanwise.compat.options import translated

            options = translated(options, declared)
        initialise(self, *arguments, **options)

    def assign(self: Any, name: str, value: Any) -> None:
        if name not in declared and type(self) is not kind:  # a subclass's own attribute
            return object.__setattr__(self, name, value)
        vars(self).update(vars(kind(**{own: getattr(self, own) for own in declared} | {name: value})))

    kind.__init__, kind.__setattr__ = construct, assign  # type: ignore[assignment]
    return kind
