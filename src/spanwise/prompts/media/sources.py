"""Reads the files and URLs that requests name. Both are refused unless the operator has allowed them."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote

from spanwise.core.errors import InvalidInputError
from spanwise.utils import preparation


def confined(path: str, root: str, flag: str, field: str) -> Path:
    """Resolves a path's symbolic links, and raises unless it lies under `root`, which the operator set with `flag`."""
    path = unquote(path.removeprefix("file://")) if path.startswith("file://") else path
    with contextlib.suppress(OSError, RuntimeError, ValueError):  # a loop of links, a NUL, a name too long
        folder = Path(root).resolve()
        if root and (resolved := (folder / path).resolve()).is_relative_to(folder):
            return resolved
    raise InvalidInputError(f"{field} names a path that the server may not use: it must lie under {flag}.", field)


def read_file(path: Path, max_bytes: int, field: str) -> bytes:
    try:
        if path.is_file() and (size := path.stat().st_size) <= max_bytes:
            preparation.hold(size, field)
            return path.read_bytes()
    except OSError:
        pass
    raise InvalidInputError(f"{field} must name a readable file of at most {max_bytes} bytes.", field)


def read_url(url: str, domains: list[str], max_bytes: int, field: str) -> bytes:
    """Fetches a URL. On a server no thread waits for the fetch, and it is cancelled if the client disconnects."""
    from spanwise.prompts.media.fetching import fetch  # its HTTP client is slow to import

    def blocking() -> bytes:
        with ThreadPoolExecutor(1) as thread:  # the caller's thread may be running an event loop, as in a notebook
            return thread.submit(asyncio.run, fetch(url, domains, max_bytes, field)).result()

    return preparation.awaited(url, blocking, lambda claim: fetch(url, domains, max_bytes, field, claim))
