"""The least time that a workload could take on this machine."""

from dataclasses import dataclass
from typing import NamedTuple

from spanwise.bench.ceilings import Ceilings
from spanwise.bench.workloads import Workload
from spanwise.cache.capacity import kv_dtype
from spanwise.cache.specs import PAGE, Recurrent
from spanwise.kernels.dtypes import KV_TYPES
from spanwise.layers.linear import Linear, LMHead
from spanwise.loading.loader import LoadedModel
from spanwise.options import EngineArgs


class Cost(NamedTuple):
    """The seconds of memory reads and of arithmetic, at the machine's ceilings."""

    reading: float
    multiplying: float


@dataclass(frozen=True)
class Roofline:
    """Each pass takes the longer of its reading and its multiplying. Nothing else costs anything."""

    layers: Cost
    """The cost of reading the layers' weights, and of multiplying one row by them."""
    head: Cost
    attended: Cost
    """The cost of reading one position's keys and values, and of one row attending to it."""
    state: float
    """The seconds to read one sequence's recurrent state, and to write the next."""

    @classmethod
    def of(cls, loaded: LoadedModel, args: EngineArgs, ceilings: Ceilings) -> "Roofline":
        """Counts from the weight registry and the layers' declared state, so that it needs to know no family."""
        shape, dtype, bandwidth = loaded.shape, kv_dtype(args, loaded.shape), ceilings.bytes_per_second
        rates = {} if args.exact else ceilings.operations_per_second
        float32 = ceilings.operations_per_second["float32"]

        def cost(matrices: list[Linear]) -> Cost:
            reading = sum(own.use * own.format.size for own in matrices) / bandwidth
            return Cost(
                reading, sum(2 * own.use * own.count / rates.get(own.format.arithmetic, float32) for own in matrices)
            )

        matrices = loaded.registry.matrices
        tables: list[Linear] = [own for own in matrices if isinstance(own, LMHead)]
        head = [own for own in tables if own is not loaded.model.embedding] or tables
        attending = shape.attention_specs
        reading = sum(spec.block_bytes(PAGE, KV_TYPES[dtype].itemsize) for spec in attending) / PAGE / bandwidth
        width = sum((shape.num_heads * spec.head_dim or shape.hidden_size) for spec in attending)
        attended = Cost(reading, 4 * width / rates.get("bfloat16" if dtype == "int8" else dtype, float32))
        states = sum(spec.heads_in(1) * spec.head_bytes for spec in shape.layer_specs if isinstance(spec, Recurrent))
        return cls(cost([own for own in matrices if own not in tables]), cost(head), attended, 2 * states / bandwidth)

    def step(self, rows: int, logits: int, attended: int, held: int, sequences: int) -> float:
        """The seconds of a pass whose rows attend to `attended` positions in all, of which `held` are distinct."""
        reading = self.layers.reading + self.head.reading + held * self.attended.reading + sequences * self.state
        matmuls = rows * self.layers.multiplying + logits * self.head.multiplying
        return max(reading, matmuls + attended * self.attended.multiplying)

    def seconds(self, workload: Workload) -> float:
        """A workload's least time: one prefill pass that computes shared prefixes once, then batched decoding."""
        trie: dict[tuple[int, int], int] = {}
        attended = 0
        for prompt in workload.prompts:
            node = -1
            for length, token in enumerate(prompt, 1):
                attended += length * ((node, token) not in trie)
                node = trie.setdefault((node, token), len(trie))
        total = self.step(
            len(trie), len(trie) if workload.scored else len(workload.prompts), attended, 0, len(workload.prompts)
        )
        shared = len(trie) / sum(map(len, workload.prompts))
        for made in range(1, max(workload.counts)):
            lengths = [
                len(prompt) for prompt, count in zip(workload.prompts, workload.counts, strict=True) if count > made
            ]
            rows, held = len(lengths), int(sum(lengths) * shared)
            total += self.step(rows, rows, sum(lengths) + rows * made, held + rows * made, rows)
        return total
