"""How many engines to run, and what each one reserves."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from spanwise.core.errors import InvalidInputError
from spanwise.options import EngineArgs
from spanwise.utils import checks
from spanwise.utils.ray_cluster import require_ray


@dataclass(frozen=True)
class Replicas:
    engine_args: EngineArgs
    num_replicas: int
    num_cpus: int
    """For each rank, as is `num_gpus`."""
    num_gpus: float

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """`options` holds this class's fields and the engine's."""
        require_ray()
        engine: dict[str, Any] = {"seed": None, **options}  # with one seed, every replica would draw the same samples
        count = checks.integer("num_replicas", engine.pop("num_replicas", 1), 1)
        cpus = checks.integer("num_cpus", engine.pop("num_cpus", 1), 1, 256)
        device = engine.get("device", "auto")
        gpus = checks.number("num_gpus", engine.pop("num_gpus", int(device == "cuda")), 0, 1)
        if device == ("cpu" if gpus else "cuda"):
            raise InvalidInputError(f"device={device!r} does not go with num_gpus={gpus:g}: leave one out.", "num_gpus")
        if device == "auto":  # or a replica would take a GPU that Ray has given to another
            engine["device"] = "cuda" if gpus else "cpu"
        if unknown := sorted(engine.keys() - {field.name for field in fields(EngineArgs)}):
            raise InvalidInputError(f"There is no option {unknown[0]!r}: see docs/ray.md.", unknown[0])
        args = EngineArgs(engine.pop("model", None), **engine)
        if 0 < gpus < 1 and args.tensor_parallel_size > 1:
            raise checks.invalid("num_gpus", "0 or 1, as each rank needs a whole GPU", gpus)
        return cls(args, count, cpus, gpus)

    @property
    def total_cpus(self) -> int:
        return self.num_replicas * self.engine_args.tensor_parallel_size * self.num_cpus

    @property
    def resources(self) -> dict[str, Any]:
        """Of one replica's actor. Ranks that are actors reserve their own, which may be on other nodes."""
        args = self.engine_args
        ranks = 0 if args.ranks_are_actors else args.tensor_parallel_size
        return {"num_cpus": self.num_cpus * ranks, "num_gpus": self.num_gpus * ranks}

    def take_threads(self) -> None:
        """Called in a replica. Ranks that are its children divide these threads, and actors each take as many."""
        os.environ["SPANWISE_NUM_THREADS"] = str(self.resources["num_cpus"] or self.num_cpus)
