"""Carries outputs from the engine's thread to a task that may read them slowly."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Self

from spanwise.engine.request import Request
from spanwise.outputs import CompletionOutput, Output, RequestOutput
from spanwise.utils.deferred_tensors import deferred_tensor

# Unread outputs allowed beyond one for each request. Further deltas are merged, as each takes about a kilobyte.
MAX_UNREAD_OUTPUTS = 64


class OutputStream:
    """An asynchronous iterator over the outputs of a group of requests. It belongs to the event loop that made it."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.loop = asyncio.get_running_loop()
        self.unfinished = {request.id for request in requests}
        self.on_finished: Callable[[], None] = lambda: None
        """Called when a request's last output arrives, whether or not anyone is reading."""
        self._cumulative = {request.id for request in requests if request.is_cumulative}
        self._items: deque[Output | Exception] = deque()
        self._unread: dict[str, tuple[RequestOutput, dict[int, CompletionOutput]]] = {}
        """For each request whose newest output is unread: that output, and its completions by index."""
        self._arrived = asyncio.Event()

    def put(self, item: Output | Exception) -> None:
        """Adds an output, or an error for the reader to raise. It must run on the stream's event loop."""
        if not (isinstance(item, RequestOutput) and self._merge(item)):
            self._items.append(item)
            self._arrived.set()
        if isinstance(item, Exception) or item.finished:
            self.on_finished()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if not self.unfinished:
            raise StopAsyncIteration
        if self._items:
            await asyncio.sleep(0)  # a backlog must not monopolise the event loop
        while not self._items:
            self._arrived.clear()
            await self._arrived.wait()
        if isinstance(item := self._items.popleft(), Exception):
            raise item
        if item.request_id in self._unread and self._unread[item.request_id][0] is item:
            del self._unread[item.request_id]
        if item.finished:
            self.unfinished.discard(item.request_id)
        return item

    def _merge(self, new: RequestOutput) -> bool:
        """Merges `new` into its request's unread output, and returns whether it did.

        A cumulative output always replaces the unread one. Deltas are merged only if the reader is far behind.
        """
        is_cumulative = new.request_id in self._cumulative
        is_behind = len(self._items) >= MAX_UNREAD_OUTPUTS + len(self.unfinished)
        if new.request_id not in self._unread or not (is_cumulative or is_behind):
            self._unread[new.request_id] = new, {} if is_cumulative else {each.index: each for each in new.outputs}
            return False
        old, choices = self._unread[new.request_id]
        if is_cumulative:
            vars(old).update(vars(new))
            return True
        old.finished, old.metrics = new.finished, new.metrics
        for delta in new.outputs:
            if (choice := choices.setdefault(delta.index, delta)) is delta:
                old.outputs.append(delta)
            else:
                _extend(choice, delta)
        return True


def _extend(choice: CompletionOutput, delta: CompletionOutput) -> None:
    choice.text += delta.text
    choice.token_ids += delta.token_ids
    if choice.logprobs is not None:
        choice.logprobs += delta.logprobs or []
    if (states := delta.hidden_states_array) is not None:
        choice.hidden_states = deferred_tensor(states)
    if (maps := delta.attentions_array) is not None:
        choice.attentions = deferred_tensor(maps)
    if choice.sampling_mask is not None and delta.sampling_mask is not None:
        choice.sampling_mask.token_ids += delta.sampling_mask.token_ids
    choice.cumulative_logprob = delta.cumulative_logprob
    choice.finish_reason, choice.stop_reason = delta.finish_reason, delta.stop_reason
