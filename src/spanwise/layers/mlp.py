"""Feed-forward branches, plain and as a mixture of experts. A rank holds its share of the inner width."""

from typing import Protocol

from spanwise.kernels.buffer import Buffer
from spanwise.kernels.formats.lazy_tensor import Index
from spanwise.layers.linear import Linear, Projection, RowParallelLinear
from spanwise.layers.weights import Weights


class FeedForward(Protocol):
    def __call__(self, x: Buffer, residual: Buffer | None = None) -> Buffer: ...


class Mlp:
    """A feed-forward block. `names` are the checkpoint's gate projection, if any, and its up and down projections."""

    def __init__(
        self, weights: Weights, names: tuple[str, ...], width: int, inner: int, activation: str, bias: bool = False
    ) -> None:
        share = weights.shard.share(inner) if weights.shard else None
        self._up = _up_projection(Projection, weights, names[:-1], width, inner, activation, bias)
        self._down = RowParallelLinear(weights, names[-1], inner, width, bias, share, after=self._up)

    def __call__(self, x: Buffer, residual: Buffer | None = None) -> Buffer:
        return self._down(self._up(x), residual)


class _ExpertProjection(Linear):
    """An expert's matmul, which is quantised as a `Projection` is but takes no adapters."""

    def _bits(self, asked: int | None) -> int | None:
        return asked


class Experts:
    """A mixture of experts: each row goes through its `top_k` best, weighted by the router's softmax.

    With `normalise`, that is taken over those chosen, and `scales` has a further factor for each expert. `names` are as
    in `Mlp`, under each of `experts`.
    """

    def __init__(
        self,
        router: Linear,
        experts: list[Weights],
        names: tuple[str, ...],
        width: int,
        inner: int,
        activation: str,
        top_k: int,
        normalise: bool,
        bias: bool = False,
        scales: Buffer | None = None,
    ) -> None:
        self._kernels, self._shard = experts[0].kernels, experts[0].shard
        share = self._shard.share(inner) if self._shard else None
        self._router, self._routing = router, (top_k, normalise, scales)
        self._width, self._inner = width, len(range(inner)[share or slice(None)])
        self._ups = [
            _up_projection(_ExpertProjection, own, names[:-1], width, inner, activation, bias) for own in experts
        ]
        bias = bias and not (self._shard and self._shard.rank)
        self._downs = [
            _ExpertProjection(own, inner, {names[-1]: width}, bias, columns=share, after=up)
            for own, up in zip(experts, self._ups, strict=True)
        ]

    def __call__(self, x: Buffer, residual: Buffer | None = None, router_input: Buffer | None = None) -> Buffer:
        kernels, shard = self._kernels, self._shard
        choices, routing_weights = kernels.route(
            self._router(x if router_input is None else router_input), *self._routing
        )
        x = kernels.grouped_matmul(x, [up.matrix for up in self._ups], choices, self._inner)
        x = kernels.grouped_matmul(x, [down.matrix for down in self._downs], choices, self._width, split=True)
        x = kernels.moe_combine(x, routing_weights, None if shard and shard.rank else residual)
        return x if shard is None else kernels.exchange(x, shard.all_reduce)


class WithSharedExpert:
    """Routed experts, plus one that every row goes through, weighted by a `gate` of one output."""

    def __init__(self, routed: Experts, shared: Mlp, gate: Linear) -> None:
        self._routed, self._shared, self._gate = routed, shared, gate

    def __call__(self, x: Buffer, residual: Buffer | None = None) -> Buffer:
        return self._gate.kernels.moe_combine(self._shared(x), self._gate(x), self._routed(x, residual))


def router(
    weights: Weights, name: str, width: int, count: int, bias: bool = False, activation: str = "identity"
) -> Linear:
    """The matmul that scores `count` experts. Every rank holds all of it."""
    return Linear(weights, width, {name: count}, bias, activation, rows=[slice(None)] if weights.shard else None)


def _up_projection(
    kind: type[Linear], weights: Weights, names: tuple[str, ...], width: int, inner: int, activation: str, bias: bool
) -> Linear:
    """This rank's share of the up projection, fused with the gate if there are two `names`."""
    rows: list[Index] | None = [weights.shard.share(inner)] * len(names) if weights.shard else None
    return kind(weights, width, dict.fromkeys(names, inner), bias, activation, len(names) == 2, rows)
