"""The kernels that carry a state along a sequence, in plain PyTorch, one position at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from spanwise.kernels.interface import DeltaNetSpec, DeltaNetWeights, RecurrentState

Place = tuple[Tensor, Tensor]
"""An index into a state's memory, which gives `[heads, a head's size]`."""


def causal_conv(x: Tensor, weight: Tensor, state: RecurrentState) -> Tensor:
    memory, outputs, window, size = state.memory.array, [], x[:0], weight[1:].numel()
    for row, (read, write) in zip(x, _places(state, 1), strict=True):
        window = torch.cat([window[1:] if read is None else memory[read][0, :size].view_as(weight[1:]), row[None]])
        outputs.append((window * weight).sum(0))
        if write is not None:
            memory[(*write, slice(size))] = window[1:].flatten()
    return torch.stack(outputs)


def gated_delta_net(
    qkvz: Tensor, gates: Tensor, spec: DeltaNetSpec, weights: DeltaNetWeights, state: RecurrentState
) -> Tensor:
    heads, widths = spec.num_key_heads, [spec.key_dim, spec.key_dim, spec.group * spec.value_dim]

    def by_head(channels: Tensor) -> Tensor:
        """`[rows, key heads, head_channels]`."""
        parts = channels.split([heads * width for width in widths], 1)
        return torch.cat([part.unflatten(1, (heads, -1)) for part in parts], 2)

    inputs, conv_weight = by_head(qkvz[:, : heads * spec.head_channels]), by_head(weights.conv_weight.array)
    b, a = gates.chunk(2, dim=1)
    decays = (-weights.decay_rates.array * functional.softplus(a + weights.dt_bias.array)).exp()
    betas, decays = (each.view(len(qkvz), heads, spec.group, 1, 1) for each in (b.sigmoid(), decays))
    sizes = [(spec.conv_size - 1) * spec.head_channels, spec.group * spec.key_dim * spec.value_dim]
    memory, outputs, window, matrices = state.memory.array[:, :, : sum(sizes)], [], inputs[:0], inputs[:0]
    for row, beta, decay, (read, write) in zip(inputs, betas, decays, _places(state, heads), strict=True):
        if read is not None:
            window, matrices = memory[read].split(sizes, 1)
            window = window.unflatten(1, (-1, spec.head_channels)).transpose(0, 1)
            matrices = matrices.unflatten(1, (spec.group, spec.key_dim, spec.value_dim))
        window = torch.cat([window, row[None]])
        query, key, value = functional.silu((window * conv_weight).sum(0)).split(widths, 1)
        query, key = ((own * (own.square().sum(1, True) + 1e-6).rsqrt())[:, None, None] for own in (query, key))
        window, matrices = window[1:], matrices * decay
        matrices = matrices + key.mT * beta * (value.view(heads, spec.group, 1, -1) - key @ matrices)
        outputs.append((query * spec.key_dim**-0.5 @ matrices).view(-1, spec.value_dim))
        if write is not None:
            memory[write] = torch.cat([window.transpose(0, 1).flatten(1), matrices.flatten(1)], 1)
    normed = functional.rms_norm(torch.stack(outputs), [spec.value_dim], weights.norm.array, spec.epsilon)
    return normed.flatten(1) * functional.silu(qkvz[:, heads * spec.head_channels :])


def _places(state: RecurrentState, heads: int) -> Iterator[tuple[Place | None, Place | None]]:
    """For each row, the state that it starts from and the one that it leaves, where it has them."""
    table, heads_a_block = state.page_table.array, state.memory.array.shape[1]
    places = torch.arange(heads, device=table.device) + state.first_head

    def place(offset: int) -> Place | None:
        return None if offset < 0 else (table[offset + places // heads_a_block], places % heads_a_block)

    return zip(
        *(map(place, offsets.array.tolist()) for offsets in (state.read_offsets, state.write_offsets)), strict=True
    )
