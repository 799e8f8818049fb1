"""Ranks as Ray actors, anywhere in a cluster."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from spanwise.core.errors import CheckpointError, EngineStoppedError, InvalidInputError
from spanwise.loading.loader import LoadedModel
from spanwise.loading.sharding import FIELD, check_devices
from spanwise.options import EngineArgs
from spanwise.runner.distributed.worker import Worker
from spanwise.utils.ray_cluster import ray_session

SECONDS_TO_PLACE = 60


class RayWorker(Worker):
    def start(self, threads: int, kernels: str | None) -> tuple[str, int]:
        import ray

        os.environ["SPANWISE_NUM_THREADS"] = str(threads)
        if kernels:
            os.environ["SPANWISE_KERNELS"] = kernels
        return self.listen(ray.util.get_node_ip_address())


class Actors:
    """A `Launcher` of Ray actors. Each gets one GPU, the only one that it sees, or an equal share of the free cores."""

    def __init__(self, args: EngineArgs, loaded: LoadedModel) -> None:
        with ExitStack() as stack:
            self._ray = ray = stack.enter_context(ray_session())
            size, needs = args.tensor_parallel_size, self._needs(args, loaded)
            self._threads = int(needs["CPU"])
            group = ray.util.placement_group([needs] * size, "PACK")
            stack.callback(self._release, ray.util.remove_placement_group, group)
            if not group.wait(SECONDS_TO_PLACE):
                message = f"The Ray cluster has no room for {size} ranks of {needs}: free some, or lower {FIELD}."
                raise InvalidInputError(message, FIELD)
            kind = ray.remote(num_cpus=needs["CPU"], num_gpus=needs.get("GPU", 0))(RayWorker)
            place = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
            self._actors = [kind.options(scheduling_strategy=place(group, at)).remote(at, size) for at in range(size)]
            for actor in self._actors:
                stack.callback(self._release, ray.kill, actor)
            self._pings: list[Any] = []
            self._held = stack.pop_all()

    def listen(self) -> tuple[str, int]:
        rendezvous: tuple[str, int] = self.call("start", self._threads, os.environ.get("SPANWISE_KERNELS"))[0]
        return rendezvous

    def call(self, method: str, *arguments: Any) -> list[Any]:
        self._check_cluster()
        results = waiting = [getattr(actor, method).remote(*arguments) for actor in self._actors]
        while waiting:  # the others may wait for ever on one that failed
            ready, waiting = self._ray.wait(waiting)
            self._result(results.index(ready[0]), ready[0])
        return list(self._ray.get(results))

    def check(self) -> None:
        self._check_cluster()
        self._pings = self._pings or [actor.__ray_ready__.remote() for actor in self._actors]
        ready, waiting = self._ray.wait(self._pings, num_returns=len(self._pings), timeout=0)
        for ping in ready:
            self._result(self._pings.index(ping), ping)
        self._pings = self._pings if waiting else []

    def interrupt(self, stalled_only: bool = False) -> None:
        for actor in () if stalled_only else self._actors:  # on another machine, a stall looks like a slow step
            self._release(self._ray.kill, actor)

    def close(self) -> None:
        self._held.close()

    def _check_cluster(self) -> None:
        """After `ray.shutdown()`, as at exit, any call to Ray would start a new cluster, and not a private one."""
        if not self._ray.is_initialized():
            raise EngineStoppedError("Ray was shut down under the ranks, so the engine has stopped: start it again.")

    def _release(self, release: Callable[[Any], None], held: Any) -> None:
        with suppress(EngineStoppedError, self._ray.exceptions.RayError):  # the cluster may be gone
            self._check_cluster()
            release(held)

    def _result(self, rank: int, reference: Any) -> None:
        try:
            self._ray.get(reference)
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InvalidInputError | CheckpointError):
                raise error.cause from None
            raise RuntimeError(f"rank {rank} failed with {type(error.cause).__name__}: {error.cause}") from error
        except self._ray.exceptions.RayError as error:
            raise EngineStoppedError(f"Rank {rank} died, so the engine has stopped: start it again.") from error

    def _needs(self, args: EngineArgs, loaded: LoadedModel) -> dict[str, float]:
        """The Ray resources that each rank asks for."""
        size, total = args.tensor_parallel_size, self._ray.cluster_resources()
        if args.device == "cuda" or (args.device == "auto" and total.get("GPU")):
            check_devices(args, loaded.shape, int(total.get("GPU", 0)), "GPUs")
            return {"CPU": 1, "GPU": 1}
        nodes = [int(node["Resources"].get("CPU", 0)) for node in self._ray.nodes() if node["Alive"]]
        check_devices(args, loaded.shape, sum(nodes), "cores")
        most = int(os.environ.get("SPANWISE_NUM_THREADS") or self._ray.available_resources().get("CPU", 0) // size)
        return {"CPU": next((n for n in range(most, 1, -1) if sum(cores // n for cores in nodes) >= size), 1)}
