"""Finds a Ray cluster, or starts a private one that talks to nothing beyond this machine."""

import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

from spanwise.core.errors import InvalidInputError

_PRIVATE_ENVIRONMENT = {
    # Despite its name, it holds on Linux too. Left on, Ray finds its address by a socket towards a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}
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
    did. Enter from a thread that outlives the session: on Linux, Ray's processes die with the thread that starts them.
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
        for name, value in _PRIVATE_ENVIRONMENT.items():
            stack.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))  # read when Ray was imported
        # With the dashboard and statistics both off, this process would still ask the clouds' metadata addresses which
        # cloud it is in, and do nothing else. No setting stops it.
        stack.enter_context(patch("ray._private.node.Node.start_api_server"))
        parent = os.environ.get("RAY_TMPDIR", "/tmp")  # short, since it goes into the paths of sockets
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray-", dir=parent, ignore_cleanup_errors=True))
        options = {"object_store_memory": 1 << 30, **options}
        stack.enter_context(_connected("local", include_dashboard=False, _temp_dir=folder, **options))
        yield


@contextmanager
def _connected(address: str, **options: Any) -> Iterator[None]:
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, **options)
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray has put its own in the place of the caller's
        yield
    finally:
        ray.shutdown(wait_for_processes=True)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
