"""Edits the residual stream of a Transformers model, through hooks on its layers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from spanwise.kernels.buffer import Buffer
from spanwise.kernels.interface import Kernels
from spanwise.layers.context import ForwardContext


def layers_of(body: nn.Module, count: int) -> list[nn.Module]:
    """The model's `count` decoder layers, or an empty list if they are not in one `ModuleList`."""
    return next((list(own) for own in body.modules() if isinstance(own, nn.ModuleList) and len(own) == count), [])


def final_norm_of(body: nn.Module, final: Tensor, outputs: dict[nn.Module, Any]) -> nn.Module | None:
    """The child of `body` that is a norm and gave the `final` hidden states. `outputs` are its children's."""
    norms = (own for own in body.children() if "norm" in type(own).__name__.lower())
    return next((own for own in norms if own in outputs and outputs[own].flatten().equal(final.flatten())), None)


@contextmanager
def tapping(layers: list[nn.Module], kernels: Kernels[Any], context: ForwardContext) -> Iterator[None]:
    """Takes each layer's input, and the last one's output, through the context."""

    def through(tap: Callable[[Buffer], Buffer], x: Tensor) -> Tensor:
        return kernels.as_tensor(tap(kernels.upload(x[:, 0].clone())))[:, None].clone()

    def before(index: int, module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        tap = partial(context.tap, "residual", index)
        if arguments:
            return (through(tap, arguments[0]), *arguments[1:]), keywords
        return arguments, keywords | {"hidden_states": through(tap, keywords["hidden_states"])}

    def after(module: nn.Module, arguments: tuple[Any, ...], output: Any) -> Any:
        if isinstance(output, Tensor):
            return through(context.before_norm, output)
        return through(context.before_norm, output[0]), *output[1:]

    with ExitStack() as hooks:
        for index, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_pre_hook(partial(before, index), with_kwargs=True))
        hooks.enter_context(layers[-1].register_forward_hook(after))
        yield
