"""The least time that a workload could take on this machine."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest.mock import patch

from spanwise.bench.ceilings import CODES, Ceilings
from spanwise.bench.workloads import Workload
from spanwise.kernels.cpu.packing import PackedMatrix
from spanwise.kernels.cpu.program import DTYPE_CODES
from spanwise.kernels.interface import PAGE, Batch
from spanwise.kernels.memory import lazy_pages
from spanwise.loading.capacity import cache_dtype
from spanwise.loading.loader import LoadedModel
from spanwise.options import EngineArgs


class Cost(NamedTuple):
    """In seconds at the ceilings."""

    reading: float
    multiplying: float


@dataclass(frozen=True)
class Roofline:
    """Each pass takes the longer of its reading and its multiplying. Nothing else costs anything."""

    layers: Cost
    """To read their weights, and to multiply a row by them."""
    head: Cost
    attended: Cost
    """To read one position's keys and values, and for one row to attend to it."""

    @classmethod
    def of(cls, loaded: LoadedModel, args: EngineArgs, ceilings: Ceilings) -> "Roofline":
        """Watches one row go through the model, so that it needs to know no family."""
        kernels, model, shape, dtype = loaded.kernels, loaded.model, loaded.shape, cache_dtype(args, loaded.shape)
        rates = {CODES[name]: rate for name, rate in ceilings.operations_per_second.items() if not args.exact}
        float32 = ceilings.operations_per_second["float32"]

        def cost(matrices: list[PackedMatrix]) -> Cost:
            multiplying = sum(2 * own.outputs * own.depth / rates.get(own.code, float32) for own in matrices)
            return Cost(sum(own.bytes for own in matrices) / ceilings.bytes_per_second, multiplying)

        def watch(name: str) -> Any:
            return patch.object(kernels, name, wraps=getattr(kernels, name))

        pages = lazy_pages(1, shape.layers, shape.kv_heads, shape.head_dim, dtype, kernels.device)
        batch = kernels.batch([[int(name == "visible")] for name in Batch._fields])
        with watch("linear") as plain, watch("grouped_matmul") as chosen, watch("attention") as attention:
            *_, final = model.states(model.embedding.lookup([0]), batch, list(pages.unbind(1)))
        with watch("linear") as head:
            model.head(final)
        used = [call.args[1] for call in plain.call_args_list]
        used += [own for call in chosen.call_args_list for own in call.args[1][: call.args[2].numel()]]
        width = sum(call.args[2].queries * call.args[2].dim for call in attention.call_args_list)
        reading = math.prod(pages.shape) / PAGE * dtype.itemsize / ceilings.bytes_per_second
        attended = Cost(reading, 4 * width / rates.get(DTYPE_CODES[dtype], float32))
        return cls(cost(used), cost([call.args[1] for call in head.call_args_list]), attended)

    def step(self, rows: int, logits: int, attended: int, held: int) -> float:
        """A pass whose rows attend to `attended` positions between them, of which `held` are distinct."""
        reading = self.layers.reading + self.head.reading + held * self.attended.reading
        products = rows * self.layers.multiplying + logits * self.head.multiplying
        return max(reading, products + attended * self.attended.multiplying)

    def seconds(self, workload: Workload) -> float:
        """With the prompts in one pass, a shared prefix computed once, and then all requests decoding together."""
        trie: dict[tuple[int, int], int] = {}
        attended = 0
        for prompt in workload.prompts:
            node = -1
            for length, token in enumerate(prompt, 1):
                attended += length * ((node, token) not in trie)
                node = trie.setdefault((node, token), len(trie))
        total = self.step(len(trie), len(trie) if workload.scored else len(workload.prompts), attended, 0)
        shared = len(trie) / sum(map(len, workload.prompts))
        for made in range(1, max(workload.counts)):
            lengths = [
                len(prompt) for prompt, count in zip(workload.prompts, workload.counts, strict=True) if count > made
            ]
            rows, held = len(lengths), int(sum(lengths) * shared)
            total += self.step(rows, rows, sum(lengths) + rows * made, held + rows * made)
        return total
