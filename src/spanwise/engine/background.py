"""Runs an engine on a thread of its own, and streams its outputs to event loops."""

import asyncio
import contextlib
import queue
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar

import torch

from spanwise.core.engine_args import EngineArgs
from spanwise.core.errors import EngineStoppedError, InvalidInputError
from spanwise.core.logs import logger
from spanwise.core.outputs import Output
from spanwise.engine.engine import Engine
from spanwise.engine.request import Request

T = TypeVar("T")


class OutputStream:
    """The outputs of some requests, in the order made. It belongs to the event loop that made it."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.loop = asyncio.get_running_loop()
        self.unfinished = {request.id for request in requests}
        self._cumulative = {r.id for r in requests if r.is_cumulative}
        self._items: deque[Output | Exception] = deque()
        self._arrived = asyncio.Event()

    def put(self, item: Output | Exception) -> None:
        last = self._items[-1] if self._items else None
        if last is not None and not isinstance(item, Exception) and not isinstance(last, Exception):
            is_outdated = last.request_id == item.request_id and item.request_id in self._cumulative
            if is_outdated:  # or a slow reader would pile up ever longer copies
                self._items.pop()
        self._items.append(item)
        self._arrived.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if not self.unfinished:
            raise StopAsyncIteration
        while not self._items:
            self._arrived.clear()
            await self._arrived.wait()
        if isinstance(item := self._items.popleft(), Exception):
            raise item
        if item.finished:
            self.unfinished.discard(item.request_id)
        return item


class BackgroundEngine:
    """Only its thread touches the scheduler. Others send it commands, which run between steps."""

    def __init__(self, args: EngineArgs) -> None:
        self.engine = Engine(args)
        self._commands: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._streams: dict[str, OutputStream] = {}
        self._ending: str | None = None
        """Why it stopped, once it has."""
        self._accepting = threading.Lock()
        self._thread = threading.Thread(target=self._work, name="spanwise-engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self.stop_cause is None and self._thread.is_alive()

    @property
    def stop_cause(self) -> str | None:
        """A rank may die while the engine is idle."""
        return self.engine.runner.failure or self._ending

    def submit(self, requests: Sequence[Request]) -> OutputStream:
        stream = OutputStream(requests)
        self._ask(lambda: self._add(requests, stream))
        return stream

    def release(self, stream: OutputStream) -> None:
        """Stops the work that a stream's reader no longer wants."""
        if ids := list(stream.unfinished):
            self._commands.put(lambda: self.abort([id for id in ids if self._streams.get(id) is stream]))

    def call(self, command: Callable[[], T]) -> "asyncio.Future[T]":
        done: Future[T] = Future()
        done.set_running_or_notify_cancel()  # it runs even if its caller stops waiting
        self._ask(lambda: done.set_result(command()))
        return asyncio.wrap_future(done)

    def abort(self, request_ids: list[str]) -> None:
        """A command: it must run on the engine's thread."""
        self._deliver([output for id in request_ids if (output := self.engine.abort(id))])

    def stop(self) -> None:
        self._commands.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _ask(self, command: Callable[[], object]) -> None:
        with self._accepting:
            if self._ending is not None:
                raise EngineStoppedError(self._ending)
            self._commands.put(command)

    def _work(self) -> None:
        ending = self._serve()
        with self._accepting:
            self._ending = ending
        try:
            while not self._commands.empty():  # their senders are waiting
                if (command := self._commands.get()) is not None:
                    command()
        finally:
            self._fail_all(EngineStoppedError, ending)
            self.engine.close()

    def _serve(self) -> str:
        """Runs commands and steps until it must stop, and says why."""
        while True:
            try:
                while not (self.engine.requests and self._commands.empty()):
                    if (command := self._commands.get()) is None:
                        return "The engine was shut down."
                    command()
                    del command  # or an idle engine would keep its last request alive
                self._deliver(self.engine.step())
            except (EngineStoppedError, torch.AcceleratorError) as error:  # a fault on a GPU spoils all later work
                logger.error("The engine has stopped: %s", error)
                return str(error)
            except BaseException as error:  # such as a panic in a compiled library
                logger.exception("A step failed, and with it every open request.")
                self.engine.reset()
                self._fail_all(RuntimeError, f"A step of the engine failed: {type(error).__name__}: {error}")

    def _add(self, requests: Sequence[Request], stream: OutputStream) -> None:
        try:
            self.engine.add(*requests)
        except InvalidInputError as error:
            _send([(stream, error)])
        finally:
            self._streams |= {each.id: stream for each in requests if self.engine.requests.get(each.id) is each}

    def _deliver(self, outputs: list[Output]) -> None:
        items = [(self._streams[output.request_id], output) for output in outputs]
        for output in outputs:
            if output.finished:
                del self._streams[output.request_id]
        if orphans := _send(list(items)):
            self.abort([id for id, stream in self._streams.items() if stream.loop in orphans])

    def _fail_all(self, kind: type[Exception], message: str) -> None:
        _send([(stream, kind(message)) for stream in set(self._streams.values())])
        self._streams.clear()


def _send(items: list[tuple[OutputStream, Output | Exception]]) -> set[asyncio.AbstractEventLoop]:
    """Wakes each event loop once, and gives those that have closed."""
    by_loop = defaultdict(list)
    for stream, item in items:
        by_loop[stream.loop].append((stream, item))
    for loop, own in by_loop.items():
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(_put_all, own)
    return {loop for loop in by_loop if loop.is_closed()}


def _put_all(items: list[tuple[OutputStream, Output | Exception]]) -> None:
    for stream, item in items:
        stream.put(item)
