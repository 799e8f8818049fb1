"""The caller's side of the tensor-parallel workers."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
from cachetools import LRUCache

from spanwise.cache.capacity import GpuRoom, plan_capacity
from spanwise.config import Capacity, ModelShape
from spanwise.core.errors import EngineStoppedError
from spanwise.core.step import Tap
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import FLOAT32, Array
from spanwise.loading.gguf.locating import absolute_name
from spanwise.loading.loader import LoadedModel
from spanwise.loading.model_config import WholeConfig
from spanwise.options import EngineArgs
from spanwise.runner.distributed.exchange import SharedRows
from spanwise.runner.distributed.processes import Processes
from spanwise.runner.distributed.ray_actors import Actors
from spanwise.runner.distributed.worker import SENT_ADAPTERS, Rows, WorkerInput
from spanwise.runner.inputs import BatchInputs
from spanwise.utils.logs import logger

WATCH_SECONDS = 0.5


class Launcher(Protocol):
    """Starts the ranks and carries calls to them: `Processes`, or Ray's `Actors`."""

    def listen(self) -> tuple[str, int]:
        """Tells each rank its own address, and returns the host and port of rank 0's rendezvous."""

    def call(self, method: str, *arguments: Any) -> list[Any]:
        """Calls a method of every `Worker`. It raises as soon as one fails, with `EngineStoppedError` if one died."""

    def check(self) -> None:
        """Raises `EngineStoppedError` if a rank has died."""

    def interrupt(self, stalled_only: bool = False) -> None:
        """Kills the ranks, or those known to have stalled, so that a call ends. Any thread may do so at any time."""

    def close(self) -> None: ...


class WorkerGroup:
    """Runs forward passes on the ranks. A failure or an interrupt leaves them out of step, so it ends them all.

    One thread at a time uses the launcher: Ray must not be shut down under a call.
    """

    def __init__(self, loaded: LoadedModel, args: EngineArgs, gpu_bytes: int, draft: ModelShape | None) -> None:
        """`gpu_bytes` is what the caller holds of a GPU."""
        kind = Actors if args.ranks_are_actors else Processes
        self._launcher: Launcher = kind(args, loaded)
        self.failure: str | None = None
        self._closed, self._lock, self._kernels = threading.Event(), threading.RLock(), loaded.kernels
        self._close = weakref.finalize(self, _close, self._launcher, self._closed, self._lock, os.getpid())
        self._owner = os.getpid()
        self._sent: LRUCache[bytes, bytes] = LRUCache(SENT_ADAPTERS)
        self._copies: list[tuple[int, int]] = []
        with self._closing_on_failure():
            rooms = self._launcher.call("load", _for_ranks(args, loaded), self._launcher.listen())
            gpus = [room for room in rooms if room is not None]
            self.capacity = (
                _plan_for_gpus(args, loaded, gpus, gpu_bytes, draft) if gpus else plan_capacity(args, loaded.shape)
            )
            self.cache_bytes: int = sum(self._launcher.call("allocate", self.capacity))
            self._shared = self._share(loaded.shape.hidden_size) if _can_share(args, loaded) else None
        watched = weakref.ref(self), self._closed
        threading.Thread(target=_watch, args=watched, name="spanwise-ranks", daemon=True).start()

    def close(self) -> None:
        """Ends the ranks, and returns once they are gone, even if another thread began to end them."""
        with self._lock:
            self._close()

    def interrupt(self) -> None:
        if not self._closed.is_set():
            self._launcher.interrupt()

    def check(self) -> None:
        """Ends all the ranks if one has died or stalled."""
        self._launcher.interrupt(stalled_only=True)
        if self._lock.acquire(blocking=False):  # or a call is under way, and will notice
            try:
                if not self._closed.is_set():
                    self._launcher.check()
            except Exception as error:
                logger.error("%s", error)
                self._fail(error)
            finally:
                self._lock.release()

    def copy(self, copies: tuple[tuple[int, int], ...]) -> None:
        """Queues block copies, which the workers make before the next pass."""
        self._copies += copies

    def __call__(self, embeddings: Buffer, inputs: BatchInputs, taps: tuple[Tap, ...]) -> list[Buffer]:
        """As `ForwardCache`."""
        with self._calling():
            # It reads and writes this list as each worker does its own, so that both forget the same adapters.
            named = [self._sent.get(adapter.digest, adapter) for adapter in inputs.adapters]
            self._sent.update({adapter.digest: adapter.digest for adapter in inputs.adapters})
            rows, copies, self._copies = self._send(embeddings), self._copies, []
            work = WorkerInput(rows, inputs.columns, inputs.page_table, named, copies, taps, inputs.edits)
            return [self._receive(result) for result in self._launcher.call("run", work)[0]]

    def attention(self, variant: bytes | None, layer: int, rows: range, length: int) -> Array:
        """As `VariantForwards.attention`, with all the ranks' heads."""
        return np.concatenate(self.call("attention", variant, layer, rows, length), axis=1)

    def free_cache(self) -> None:
        self._copies = []
        self.call("free_cache")

    def call(self, method: str, *arguments: Any) -> list[Any]:
        """Calls a method of every `Worker`."""
        with self._calling():
            return self._launcher.call(method, *arguments)

    def _share(self, width: int) -> SharedRows | None:
        """GPU memory that rank 0 maps too, or None if the driver cannot share it."""
        shared = SharedRows(self._kernels.as_tensor(self._kernels.zeros((self.capacity.max_rows * width,), FLOAT32)))
        with suppress(RuntimeError):
            handle = shared.handle()
            if all(self._launcher.call("share", handle)):
                return shared
        logger.warning("The driver cannot share GPU memory between processes, so each step's rows go through the host.")
        return None

    def _send(self, rows: Buffer) -> Rows:
        if self._shared is not None and self._shared.fits(tensor := self._kernels.as_tensor(rows)):
            return self._shared.write(tensor)
        return self._kernels.download(rows)

    def _receive(self, rows: Rows) -> Buffer:
        if isinstance(rows, tuple):
            return self._kernels.upload(cast(SharedRows, self._shared).read(rows).clone())
        return self._kernels.upload(rows)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """Holds the lock for a call to the ranks. Any error ends them, and becomes an `EngineStoppedError`."""
        if os.getpid() != self._owner:
            raise EngineStoppedError("The ranks belong to the process that this was forked from: load the model here.")
        try:
            with self._lock, self._closing_on_failure():
                if self._closed.is_set():
                    raise EngineStoppedError("The ranks were stopped: load the model again.")
                yield
        except Exception as error:
            raise EngineStoppedError(self.failure) from error

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._fail(error)
            raise

    def _fail(self, error: BaseException) -> None:
        other = f"The ranks were stopped by {type(error).__name__}: {str(error) or 'load the model again.'}"
        self.failure = self.failure or (str(error) if isinstance(error, EngineStoppedError) else other)
        self.close()


def _can_share(args: EngineArgs, loaded: LoadedModel) -> bool:
    """Whether rank 0 can map the caller's GPU memory. Ray's actors may be on other machines."""
    return loaded.kernels.on_gpu and not args.ranks_are_actors


def _for_ranks(args: EngineArgs, loaded: LoadedModel) -> EngineArgs:
    """The ranks' options: with absolute paths, and none of the caller's functions or files but the checkpoint."""
    return replace(
        args,
        model=absolute_name(args.model),
        download_dir=args.download_dir and str(Path(args.download_dir).expanduser().absolute()),
        hf_overrides=WholeConfig(loaded.config),
        skip_tokenizer_init=True,
        generation_config="auto",
        speculative_config=None,
        compilation_config=None,
        logits_processors=None,
    )


def _plan_for_gpus(
    args: EngineArgs, loaded: LoadedModel, gpus: list[GpuRoom], gpu_bytes: int, draft: ModelShape | None
) -> Capacity:
    """Plans for the fullest GPU. The caller may share any of them, so each is left room for what the caller holds."""
    allowed, free = min(gpu.allowed for gpu in gpus) - gpu_bytes, min(gpu.free for gpu in gpus)
    on_host = not loaded.kernels.on_gpu
    return plan_capacity(args, loaded.shape, GpuRoom(allowed, free, on_host), None if on_host else draft)


def _close(launcher: Launcher, closed: threading.Event, lock: "threading.RLock", owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave its parent's ranks alone
        with lock:
            closed.set()
            launcher.close()


def _watch(reference: "weakref.ref[WorkerGroup]", closed: threading.Event) -> None:
    """Notices a death while the engine is idle, and a stall at any time."""
    while not closed.wait(WATCH_SECONDS) and (group := reference()) is not None:
        group.check()
        del group  # or it could never be collected
