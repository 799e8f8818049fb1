"""Runs an engine on a thread of its own, and streams its outputs to event loops."""

import asyncio
import contextlib
import math
import queue
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from spanwise.core.errors import EngineStoppedError, InvalidInputError
from spanwise.engine.engine import Engine
from spanwise.engine.output_stream import OutputStream
from spanwise.engine.request import Request
from spanwise.engine.stats import SchedulerStats
from spanwise.engine.turns import Turns
from spanwise.options import EngineArgs
from spanwise.outputs import Output
from spanwise.utils.lazy_imports import is_gpu_fault
from spanwise.utils.logs import logger

T = TypeVar("T")
SHUT_DOWN = "The engine was shut down."


class BackgroundEngine:
    """An `Engine` and the thread that steps it. Other threads send commands, which that thread runs between steps."""

    def __init__(self, args: EngineArgs, turns: Turns | None = None) -> None:
        self.engine, self._turns = Engine(args), turns
        self._commands: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._streams: dict[str, OutputStream] = {}
        self._ending: str | None = None
        """Why the engine stopped, once it has."""
        self._awaited: weakref.WeakSet[OutputStream | Future[Any]] = weakref.WeakSet()
        """Every stream and future that a caller may be waiting on, including those of commands not yet run."""
        self._accepting = threading.Lock()
        self._thread = threading.Thread(target=self._work, name="spanwise-engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self.stop_cause is None and self._thread.is_alive()

    @property
    def stop_cause(self) -> str | None:
        """Why the engine has stopped, or None. A tensor-parallel rank may die even while the engine is idle."""
        return self.engine.runner.failure or self._ending

    def stats(self) -> SchedulerStats:
        """Reads the scheduler without waiting for the current step, so the figures may be a step apart."""
        return self.engine.stats()

    def submit(self, requests: Sequence[Request]) -> OutputStream:
        """Queues the requests as one scheduling group, and returns the stream of their outputs."""
        stream = OutputStream(requests)
        self._send_command(lambda: self._add(requests, stream), stream)
        return stream

    def release(self, stream: OutputStream) -> None:
        """Aborts a stream's unfinished requests, whose reader has gone."""
        if ids := list(stream.unfinished):
            self._commands.put(lambda: self.abort([id for id in ids if self._streams.get(id) is stream]))

    def call(self, command: Callable[[], T], may_refuse: bool = False) -> "asyncio.Future[T]":
        """Runs `command` on the engine's thread between steps, and returns a future of its result.

        With `may_refuse`, the command has no timeout, and its exception fails only its caller: open requests go on.
        """
        done: Future[T] = Future()
        done.set_running_or_notify_cancel()  # the command runs even if its caller stops waiting

        def run() -> None:
            try:
                if may_refuse:
                    self.engine.watchdog.lift_timeout()
                _settle(done.set_result, command())
            except BaseException as error:
                if may_refuse and isinstance(error, Exception) and not _is_fatal(error):
                    return _settle(done.set_exception, error)
                _settle(done.set_exception, RuntimeError(_failure(error)))
                raise

        self._send_command(run, done)
        return asyncio.wrap_future(done)

    def abort(self, request_ids: list[str]) -> None:
        """Aborts requests and delivers their last outputs. It must run on the engine's thread, as a command."""
        self._deliver([output for id in request_ids if (output := self.engine.abort(id))])

    def pause(self, mode: str) -> None:
        """Pauses the engine, as a command on its thread. Requests that a pause already holds are not aborted."""
        if mode == "abort":
            self.abort(self.engine.started_ids())
        elif mode == "wait" and self.engine.started_ids():
            self.engine.weights.require()  # or they could never finish
        self.engine.pause(freezes=mode == "keep")

    def stop(self, seconds: float = math.inf) -> None:
        """Stops the thread after the current step.

        If that step is stuck, or takes over `seconds`, this fails the waiting callers itself and returns.
        """
        self._commands.put(None)
        if threading.current_thread() is self._thread:
            return
        deadline = time.monotonic() + seconds
        while self._thread.is_alive() and time.monotonic() < deadline and not self.engine.watchdog.stall_message:
            self._thread.join(0.05)
        if self._thread.is_alive():
            self._end(SHUT_DOWN)
            self._fail_awaited(SHUT_DOWN)
            self.engine.runner.interrupt()

    def _send_command(self, command: Callable[[], object], answer: OutputStream | Future[Any]) -> None:
        with self._accepting:
            if self._ending is not None:
                raise EngineStoppedError(self._ending)
            self._awaited.add(answer)
            self._commands.put(command)

    def _work(self) -> None:
        ending = self._serve()
        self._end(ending)
        try:
            while not self._commands.empty():  # the callers that sent them are waiting
                if (command := self._commands.get()) is not None:
                    command()
        finally:
            self._fail_awaited(ending)
            self._streams.clear()
            self.engine.close()

    def _end(self, cause: str) -> None:
        with self._accepting:
            self._ending = self._ending or cause

    def _serve(self) -> str:
        """Runs commands and steps until the engine must stop, and returns the reason."""
        while True:
            try:
                while not (self._commands.empty() and self.engine.has_work):
                    if (command := self._commands.get()) is None:
                        return SHUT_DOWN
                    with self.engine.watchdog:
                        command()
                    del command  # or an idle engine would keep its last request alive
                self._deliver(self._step())
            except BaseException as error:  # a panic in a compiled library is not an `Exception`
                if _is_fatal(error):
                    logger.error("The engine has stopped: %s", error)
                    return str(error)
                logger.exception("A step failed, and with it every open request.")
                self.engine.reset()
                _send([(stream, RuntimeError(_failure(error))) for stream in set(self._streams.values())])
                self._streams.clear()

    def _step(self) -> list[Output]:
        with contextlib.nullcontext() if self._turns is None else self._turns.take(self.engine.watchdog):
            return self.engine.step()

    def _add(self, requests: Sequence[Request], stream: OutputStream) -> None:
        try:
            self.engine.add(*requests)
        except InvalidInputError as error:
            _send([(stream, error)])
        except BaseException as error:
            _send([(stream, RuntimeError(_failure(error)))])
            raise
        finally:
            self._streams |= {each.id: stream for each in requests if self.engine.requests.get(each.id) is each}

    def _deliver(self, outputs: list[Output]) -> None:
        items = [(self._streams[output.request_id], output) for output in outputs]
        for output in outputs:
            if output.finished:
                del self._streams[output.request_id]
        if orphans := _send(list(items)):
            self.abort([id for id, stream in self._streams.items() if stream.loop in orphans])

    def _fail_awaited(self, cause: str) -> None:
        with self._accepting:
            awaited = list(self._awaited)
        _send([(each, EngineStoppedError(cause)) for each in awaited if isinstance(each, OutputStream)])
        for future in (each for each in awaited if isinstance(each, Future)):
            _settle(future.set_exception, EngineStoppedError(cause))


def _is_fatal(error: BaseException) -> bool:
    return isinstance(error, EngineStoppedError) or is_gpu_fault(error)  # a GPU fault spoils all later work


def _failure(error: BaseException) -> str:
    return f"A step of the engine failed: {type(error).__name__}: {error}"


def _settle(setter: Callable[[Any], None], outcome: Any) -> None:
    with contextlib.suppress(InvalidStateError):  # a shutdown and the engine's thread may both answer
        setter(outcome)


def _send(items: list[tuple[OutputStream, Output | Exception]]) -> set[asyncio.AbstractEventLoop]:
    """Passes items to their streams, waking each event loop once. Returns the event loops that have closed."""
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
