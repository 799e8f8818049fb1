"""Launches the server under uvicorn, and shuts it down gracefully on a signal."""

import asyncio
import contextlib
import errno
import functools
import gc
import logging
import os
import signal
import socket
import ssl
import stat
import threading
from collections.abc import Iterator
from pathlib import Path

import uvicorn

from spanwise.core.errors import InvalidInputError
from spanwise.options import EngineArgs
from spanwise.server.app import build_app
from spanwise.server.http.connections import Acceptor
from spanwise.server.http.middleware import load_middleware
from spanwise.server.options import ModelOptions, ServerArgs
from spanwise.server.playground import pages as playground
from spanwise.server.processors import ProcessorRegistry
from spanwise.server.registry import ModelRegistry, start_models
from spanwise.utils.logs import logger

SECONDS_FOR_LAST_ERRORS, SECONDS_TO_EXIT = 3, 5  # after --shutdown-timeout


class _DrainingServer(uvicorn.Server):
    """Lets open requests finish for `--shutdown-timeout`, then stops the engines, so that the rest get an error."""

    def __init__(self, config: uvicorn.Config, registry: ModelRegistry, listener: socket.socket) -> None:
        super().__init__(config)
        self._registry, self._listener = registry, listener
        self._acceptor = Acceptor(self, registry.args, registry.admission)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._accepting = asyncio.create_task(self._acceptor.accept(self._listener))
        self._sweeping = asyncio.create_task(self._acceptor.sweep())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = self._registry.args.shutdown_timeout
        last_resort = threading.Timer(seconds + SECONDS_TO_EXIT, _exit_now)
        last_resort.daemon = True
        last_resort.start()
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        asyncio.get_running_loop().call_later(seconds, self._stop_engines)
        await super().shutdown([self._listener])
        self._stop_engines()

    def _stop_engines(self) -> None:
        self._registry.admission.refuse_unqueued()
        self._registry.shutdown()


def _exit_now() -> None:
    logger.warning("Some thread has not ended within --shutdown-timeout, so the server exits without it.")
    os._exit(0)


def serve(engine_args: EngineArgs, args: ServerArgs, *others: ModelOptions) -> None:
    """Serves a model, and any `others`, until a signal stops the server. `args` has the server-wide options.

    What can fail quickly (logits processors, middleware, certificates and the port) is tried before a model loads.
    """
    processors = ProcessorRegistry(args.logits_processors)
    _check_certificates(args)
    for path in args.middleware:
        load_middleware(path)
    with (
        _bind_path(args.uds) if args.uds else _bind(args) as listener,
        start_models([(engine_args, args), *others], processors) as registry,
    ):
        config = uvicorn.Config(
            build_app(registry),
            log_level=args.uvicorn_log_level,
            access_log=not args.disable_uvicorn_access_log,
            timeout_graceful_shutdown=args.shutdown_timeout + SECONDS_FOR_LAST_ERRORS,
            ws="none",
            ssl_certfile=args.ssl_certfile,
            ssl_keyfile=args.ssl_keyfile,
            ssl_ca_certs=args.ssl_ca_certs,
            ssl_cert_reqs=args.ssl_cert_reqs,
            ssl_ciphers=args.ssl_ciphers,
        )
        logging.getLogger("uvicorn.access").addFilter(playground.should_log_access)
        logging.getLogger("uvicorn.access").addFilter(functools.partial(_is_logged, args))
        gc.freeze()  # or each full collection would walk every object made at start-up, and stall streaming
        server = _DrainingServer(config, registry, listener)
        # Uvicorn drains, then raises the signal again for the previous handler. This one makes the exit status 0.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        listener.listen(config.backlog)
        logger.info("Serving on %s", _address(listener, args))
        server.run()


def _address(listener: socket.socket, args: ServerArgs) -> str:
    if args.uds:
        return f"unix:{args.uds}"
    host, port = listener.getsockname()[:2]
    return f"{'https' if args.ssl_certfile else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def _is_logged(args: ServerArgs, access: logging.LogRecord) -> bool:
    match access.args:
        case (_, _, str(target), _, _) if args.disable_access_log_for_endpoints:
            path = target.partition("?")[0].removeprefix(args.root_path.rstrip("/"))
            return path not in map(str.strip, args.disable_access_log_for_endpoints.split(","))
    return True


def _bind(args: ServerArgs) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in args.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((args.host, args.port))
    except OSError as error:
        listener.close()
        message = f"Cannot listen on {args.host}:{args.port} ({error.strerror}): choose another --host or --port."
        raise InvalidInputError(message, "port") from None
    return listener


@contextlib.contextmanager
def _bind_path(path: str) -> Iterator[socket.socket]:
    """Binds a Unix socket, and removes it afterwards. One that a killed server left behind is replaced."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            if _is_abandoned(path):
                os.unlink(path)
            listener.bind(path)
            listener.listen()  # at once, or another server would take it for abandoned while the model loads
        except OSError as error:
            raise InvalidInputError(f"Cannot listen on {path} ({error}): choose another --uds.", "uds") from None
        try:
            yield listener
        finally:
            if _is_abandoned(path) or listener.fileno() >= 0:  # a successor may have bound it during the drain
                Path(path).unlink(missing_ok=True)


def _is_abandoned(path: str) -> bool:
    if not os.path.exists(path) or not stat.S_ISSOCK(os.stat(path).st_mode):
        return False
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(path) == errno.ECONNREFUSED


def _check_certificates(args: ServerArgs) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.set_ciphers(args.ssl_ciphers or "DEFAULT")
    except ssl.SSLError:
        raise InvalidInputError("--ssl-ciphers names no cipher: see `openssl ciphers`.", "ssl_ciphers") from None
    try:
        if args.ssl_certfile:
            context.load_cert_chain(args.ssl_certfile, args.ssl_keyfile)
        if args.ssl_ca_certs:
            context.load_verify_locations(args.ssl_ca_certs)
    except OSError as error:
        message = f"--ssl-certfile, --ssl-keyfile or --ssl-ca-certs cannot be loaded ({error}): check the PEM files."
        raise InvalidInputError(message, "ssl_certfile") from None
