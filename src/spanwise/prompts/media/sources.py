"""Reads the files and URLs that requests name. Both are refused unless the operator has allowed them."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from spanwise.core.errors import InvalidInputError
from spanwise.prompts.media.base64_text import decode_base64
from spanwise.utils import checks, preparation


@dataclass(frozen=True)
class Sources:
    """The folder and the hosts that a prompt's media may come from."""

    local_path: str = ""
    domains: list[str] | None = None

    def read(self, url: str, max_bytes: int, field: str) -> bytes:
        """Reads a data:, file:, http: or https: URL."""
        if url.startswith("data:"):
            return _read_data_url(url, field)
        if url.startswith("file://"):
            return read_file(confined(url, self.local_path, "--allowed-local-media-path", field), max_bytes, field)
        if not url[:8].lower().startswith(("http://", "https://")):
            raise checks.invalid(field, "a data:, http:, https: or file: URL", url)
        return read_url(url, self.domains or [], max_bytes, field)


def _read_data_url(url: str, field: str) -> bytes:
    start = url.find(",") + 1
    try:
        if not url.endswith(";base64,", 0, start):
            raise ValueError("it is not marked ;base64")
        return decode_base64(field, url, start)
    except InvalidInputError:
        raise
    except ValueError as error:
        raise checks.refusal(
            field, f"{field} is not a valid data URL ({error})", "write it as data:TYPE;base64,DATA"
        ) from None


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
    raise checks.refusal(
        field,
        f"{field} names a file that is missing, unreadable or over {max_bytes} bytes",
        "check the path and the size",
    )


def read_url(url: str, domains: list[str], max_bytes: int, field: str) -> bytes:
    """Fetches a URL. On a server no thread waits for the fetch, and it is cancelled if the client disconnects."""
    import asyncio  # these three are slow to import
    from concurrent.futures import ThreadPoolExecutor

    from spanwise.prompts.media.fetching import fetch

    def blocking() -> bytes:
        with ThreadPoolExecutor(1) as thread:  # the caller's thread may be running an event loop, as in a notebook
            return thread.submit(asyncio.run, fetch(url, domains, max_bytes, field)).result()

    return preparation.awaited(url, blocking, lambda claim: fetch(url, domains, max_bytes, field, claim))
