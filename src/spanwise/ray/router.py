"""A Ray Serve request router that routes by prefix. Ray keeps the queue, the loads and the live replicas."""

import asyncio
from collections import Counter
from typing import Any

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from spanwise.ray.prefixes import PrefixIndex


class PrefixRouter(RequestRouter):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._index = PrefixIndex()
        self._unsent: dict[asyncio.Future[Any], str] = {}
        """The replica of each request that is routed but not yet sent, which Ray's own loads do not count."""

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        by_name = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        unsent, sent = Counter(self._unsent.values()), self.replica_queue_len_cache
        loads = {name: unsent[name] + (sent.get(replica.replica_id) or 0) for name, replica in by_name.items()}
        ordered = self._index.order_replicas(
            pending_request.kwargs.get("prefixes", []) if pending_request else [], loads
        )
        if pending_request:
            pending_request.routing_context.should_backoff = True  # otherwise Ray spins while every replica is full
            if pending_request.future not in self._unsent:
                pending_request.future.add_done_callback(self._unsent.pop)
            self._unsent[pending_request.future] = ordered[0]
        return [[by_name[name]] for name in ordered]
