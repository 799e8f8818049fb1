"""Fetches the URLs that requests name, only from the hosts that the operator allowed."""

import asyncio
import io
import ipaddress
import socket
from urllib.parse import urljoin

import aiohttp
from aiohttp.abc import ResolveResult
from yarl import URL

from spanwise.core.errors import InvalidInputError
from spanwise.utils import checks
from spanwise.utils.budget import Claim

MAX_REDIRECTS, MAX_SECONDS = 5, 120
MAX_URL_CHARACTERS = 1 << 16


class _Resolver(aiohttp.ThreadedResolver):
    """Refuses a host name that resolves to a private address, unless that address is allowed too."""

    def __init__(self, allowed: set[str]) -> None:
        super().__init__()
        self._allowed = allowed

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        def permitted(address: str) -> bool:
            parsed = ipaddress.ip_address(address)
            return parsed.is_global or address in self._allowed or (host == "localhost" and parsed.is_loopback)

        if not (found := [entry for entry in await super().resolve(host, port, family) if permitted(entry["host"])]):
            raise InvalidInputError(f"{host} has a private address: add that to --allowed-media-domains too.", "url")
        return found


async def fetch(url: str, domains: list[str], max_bytes: int, field: str, claim: Claim | None = None) -> bytes:
    """Downloads up to `max_bytes` from a host in `domains`, and adds the bytes to `claim` as they arrive."""
    if len(url) > MAX_URL_CHARACTERS:
        raise InvalidInputError(f"{field} has over {MAX_URL_CHARACTERS} characters: send a shorter URL.", field)
    allowed = {domain.lower() for domain in domains}
    try:
        connector = aiohttp.TCPConnector(resolver=_Resolver(allowed))
        async with (
            asyncio.timeout(MAX_SECONDS) as deadline,
            aiohttp.ClientSession(
                connector=connector, auto_decompress=False, timeout=aiohttp.ClientTimeout()
            ) as session,
        ):
            for _ in range(1 + MAX_REDIRECTS):
                target = URL(url)  # the very object that is checked is the one that is fetched
                if target.scheme not in ("http", "https") or target.raw_host not in allowed:
                    raise checks.refusal(
                        field,
                        f"{field} names a URL whose host is not in --allowed-media-domains",
                        "add the host there, or send the data itself",
                    )
                async with session.get(target, allow_redirects=False, headers={"Accept-Encoding": "identity"}) as reply:
                    if reply.status in (301, 302, 303, 307, 308):
                        url = urljoin(url, reply.headers.get("Location", ""))
                        continue
                    if reply.status != 200:
                        raise ValueError(f"it answered {reply.status}")
                    return await _read(reply, max_bytes, field, claim, deadline)
        raise ValueError("it redirects too often")
    except InvalidInputError:
        raise
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        cause = str(error) if type(error) is ValueError else type(error).__name__
        raise InvalidInputError(
            f"The URL in {field} cannot be fetched: {cause}. Check it, or send the data itself.", field
        ) from None


async def _read(
    reply: aiohttp.ClientResponse, max_bytes: int, field: str, claim: Claim | None, deadline: asyncio.Timeout
) -> bytes:
    data, clock = io.BytesIO(), asyncio.get_running_loop().time
    async for chunk in reply.content.iter_any():
        if data.tell() + len(chunk) > max_bytes:
            raise ValueError(f"it is larger than {max_bytes} bytes")
        if claim is not None and not claim.try_resize(claim.size + len(chunk), field):
            left = (deadline.when() or 0) - clock()
            deadline.reschedule(None)  # a wait for memory is not the host's fault
            await claim.resize(claim.size + len(chunk), field)
            deadline.reschedule(clock() + left)
        data.write(chunk)
    return data.getvalue()
