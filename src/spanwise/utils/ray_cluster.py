"""Finds a Ray cluster, or starts a private one that talks to nothing beyond this machine."""

import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.utils.logs import logger

_PRIVATE_ENVIRONMENT = {
    # Despite its name, this applies on Linux too. If on, Ray finds its address with a socket to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}
_LONGER_TIMEOUTS = {
    # Ray's own limits, of 5 to 100 seconds, are too short for a busy machine. A value that the caller has set wins.
    "RAY_gcs_server_port_wait_time_s": "120",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
}
TRIES_TO_START = 3  # no setting lengthens the time that Ray gives a node to start
_lock = threading.Lock()
_users = 0
_connection = ExitStack()


def require_ray() -> None:
    if not find_spec("ray"):
        raise InvalidInputError("Ray is not installed: run pip install '.[ray]' in Spanwise's folder.")


@contextmanager
def ray_session(**options: Any) -> Iterator[Any]:
    """Yields the `ray` module, connected to the cluster at hand: this process's, or the one at `RAY_ADDRESS`.

    With neither, it starts one on loopback, with `options` for `ray.init`. Sessions may nest or overlap: the last one
    to end disconnects, or stops the cluster, if the first one connected or started it.
    """
    global _users
    require_ray()
    import ray

    with _lock:
        if not ray.is_initialized():
            _connection.close()  # left open if ray.shutdown() was called during a session
            address = os.environ.get("RAY_ADDRESS") or "local"
            _connection.enter_context(_private_cluster(options) if address == "local" else _connected(address))
        _users += 1
    try:
        yield ray
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _connection.close()


@contextmanager
def _private_cluster(options: dict[str, Any]) -> Iterator[None]:
    """Starts a cluster that listens on loopback only and contacts nothing else, and stops it afterwards."""
    from ray._private import ray_constants
    from ray._private.node import Node

    with ExitStack() as stack:
        timeouts = {name: value for name, value in _LONGER_TIMEOUTS.items() if name not in os.environ}
        for name, value in (timeouts | _PRIVATE_ENVIRONMENT).items():
            stack.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        # Ray read RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER into this constant when it was imported.
        stack.enter_context(_replaced(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # With the dashboard and statistics both off, the process that this method starts would still ask the clouds'
        # metadata addresses which cloud it is in, and do nothing else. No setting stops it.
        stack.enter_context(_replaced(Node, "start_api_server", lambda *args, **keywords: None))
        parent = os.environ.get("RAY_TMPDIR", "/tmp")  # short, since it goes into the paths of sockets
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray-", dir=parent, ignore_cleanup_errors=True))
        options = {"object_store_memory": 1 << 30, **options, "include_dashboard": False, "_temp_dir": folder}
        for tries_left in reversed(range(TRIES_TO_START)):
            try:
                stack.enter_context(_connected("local", **options))
                break
            except BaseException as error:
                _end_children_using(folder)
                if not (tries_left and isinstance(error, Exception) and "timed out" in str(error).lower()):
                    raise
                logger.warning("Ray was too slow to start, as it can be on a busy machine: trying again.")
        yield


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Replaces an attribute for a while. If Ray no longer has it, this raises, so no cluster starts unguarded."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _end_children_using(folder: str) -> None:
    """Kills the child processes that name this folder. Ray leaves them behind when a start fails or is interrupted."""
    import psutil

    ended = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if any(folder in word for word in child.cmdline()):
                child.kill()
                ended.append(child)
    psutil.wait_procs(ended, timeout=5)


@contextmanager
def _connected(address: str, **options: Any) -> Iterator[None]:
    """Calls `ray.init` and later `ray.shutdown`, and keeps the caller's SIGTERM handler."""
    import ray

    handler, ended = signal.getsignal(signal.SIGTERM), threading.Event()
    try:
        if threading.current_thread() is threading.main_thread():
            ray.init(address, **options)
            if handler is not None:
                signal.signal(signal.SIGTERM, handler)  # ray.init replaced it
        else:
            _run_on_lasting_thread(lambda: ray.init(address, **options), ended)
        yield
    finally:
        ray.shutdown(wait_for_processes=True)
        ended.set()


def _run_on_lasting_thread(work: Callable[[], object], ended: threading.Event) -> None:
    """Runs `work` on a thread that lives until `ended`: on Linux, Ray's processes die with their starting thread."""
    done: Future[object] = Future()

    def run() -> None:
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)
        ended.wait()

    threading.Thread(target=run, name="spanwise-ray", daemon=True).start()
    done.result()


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
