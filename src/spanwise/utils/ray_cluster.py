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

import psutil

from spanwise.core.errors import InvalidInputError
from spanwise.utils.logs import logger

_PRIVATE_ENVIRONMENT = {
    # Despite its name, it holds on Linux too. Left on, Ray finds its address by a socket towards a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}
_PATIENT_ENVIRONMENT = {
    # Ray's own limits, of 30 to 100 seconds, are too short for a busy machine. The caller's settings come first.
    "RAY_gcs_server_port_wait_time_s": "120",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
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

    With neither, it starts one on loopback, with `options` for `ray.init`. The last user to leave undoes what the first
    did.
    """
    global _users
    require_ray()
    import ray

    with _lock:
        if not ray.is_initialized():
            _connection.close()  # of a cluster that somebody shut down under its users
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
    from unittest.mock import patch

    with ExitStack() as stack:
        patient = {name: value for name, value in _PATIENT_ENVIRONMENT.items() if name not in os.environ}
        for name, value in (patient | _PRIVATE_ENVIRONMENT).items():
            stack.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))  # read when Ray was imported
        # With the dashboard and statistics both off, this process would still ask the clouds' metadata addresses which
        # cloud it is in, and do nothing else. No setting stops it.
        stack.enter_context(patch("ray._private.node.Node.start_api_server"))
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


def _end_children_using(folder: str) -> None:
    """Ray forgets the processes of a node that failed to start, or was interrupted."""
    ended = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if any(folder in word for word in child.cmdline()):
                child.kill()
                ended.append(child)
    psutil.wait_procs(ended, timeout=5)


@contextmanager
def _connected(address: str, **options: Any) -> Iterator[None]:
    import ray

    handler, ended = signal.getsignal(signal.SIGTERM), threading.Event()
    try:
        if threading.current_thread() is threading.main_thread():
            ray.init(address, **options)
            if handler is not None:
                signal.signal(signal.SIGTERM, handler)  # Ray has put its own in the place of the caller's
        else:
            _run_on_lasting_thread(lambda: ray.init(address, **options), ended)
        yield
    finally:
        ray.shutdown(wait_for_processes=True)
        ended.set()


def _run_on_lasting_thread(work: Callable[[], object], ended: threading.Event) -> None:
    """On Linux, Ray's processes die with the thread that starts them."""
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
