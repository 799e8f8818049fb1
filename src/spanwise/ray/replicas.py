"""How many engines to run, and what each one reserves."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from spanwise.core.errors import InvalidInputError
from spanwise.options import EngineArgs
from spanwise.utils import checks
from spanwise.utils.declarations import option, options_of
from spanwise.utils.ray_cluster import require_ray


@dataclass(frozen=True)
class Replicas:
    """A set of identical engines, for a Ray Data stage or the Ray Serve application. See docs/ray.md."""

    engine_args: EngineArgs
    num_replicas: int = option(1, "the number of engines", low=1)
    num_cpus: int = option(1, "cores for each tensor-parallel rank", low=1, high=256)
    num_gpus: float = option(0, "GPUs for each tensor-parallel rank; 1 by default with device='cuda'", low=0, high=1)

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Validates `options`, which holds this class's options and those of `EngineArgs`."""
        require_ray()
        engine: dict[str, Any] = {"seed": None, **options}  # with one seed, every replica would draw the same samples
        if (device := engine.get("device", "auto")) == "cuda":
            engine.setdefault("num_gpus", 1)
        own = {}
        for name, declared in options_of(Replicas).items():
            if name != "engine_args":
                declared.validate(value := engine.pop(name, declared.default))
                own[name] = declared.annotation(value)  # Ray takes no NumPy numbers
        gpus = own["num_gpus"]
        if device == ("cpu" if gpus else "cuda"):
            raise InvalidInputError(f"device={device!r} does not go with num_gpus={gpus:g}: leave one out.", "num_gpus")
        if device == "auto":  # otherwise a replica could take a GPU that Ray has given to another
            engine["device"] = "cuda" if gpus else "cpu"
        if unknown := sorted(engine.keys() - options_of(EngineArgs).keys()):
            raise InvalidInputError(f"There is no option {unknown[0]!r}: see docs/ray.md.", unknown[0])
        args = EngineArgs(engine.pop("model", None), **engine)
        if 0 < gpus < 1 and args.tensor_parallel_size > 1:
            raise checks.refusal(
                "num_gpus", f"num_gpus is {gpus:g}, and each rank needs a whole GPU", "set it to 0 or 1"
            )
        return cls(args, **own)

    @property
    def total_cpus(self) -> int:
        return self.num_replicas * self.engine_args.tensor_parallel_size * self.num_cpus

    @property
    def resources(self) -> dict[str, Any]:
        """What one replica's actor reserves. Ranks that are Ray actors reserve their own, perhaps on other nodes."""
        args = self.engine_args
        ranks = 0 if args.ranks_are_actors else args.tensor_parallel_size
        return {"num_cpus": self.num_cpus * ranks, "num_gpus": self.num_gpus * ranks}

    def set_thread_count(self) -> None:
        """Sets this replica's threads. Ranks that are child processes divide them; Ray actors each get this many."""
        os.environ["SPANWISE_NUM_THREADS"] = str(self.resources["num_cpus"] or self.num_cpus)
