"""Receives a request's body within the limits on size, memory and time."""

import asyncio
import contextlib
from typing import Any

from starlette.requests import Request

from spanwise.server.http import limits
from spanwise.server.http.errors import ApiError
from spanwise.server.options import ServerArgs
from spanwise.utils.budget import Claim

READ_AHEAD = 4 << 20
"""How many bytes of a body are claimed before they are read.

A body that waits for room therefore stays in the kernel's buffers, and many uploads cannot fill the budget with their
first few bytes each.
"""
EXPECTED_GROWTH = 4  # the factor by which a body's memory grows as it is parsed and decoded
POLL_SECONDS = 1
CONTENTION_FACTOR = 6  # how much sooner a silent client is dropped while others wait for memory


async def receive_body(request: Request, args: ServerArgs, claim: Claim) -> bytearray:
    """Receives a body, and claims its memory as it arrives, so that a large upload that stalls early holds little.

    The client has `client_timeout` seconds of credit, which silence uses up and bytes earn back.
    """
    declared, clock = declared_length(request), asyncio.get_running_loop().time
    _check_size(declared, args)
    data, credit, has_more = bytearray(), float(args.client_timeout), True
    claim.expected = EXPECTED_GROWTH * (declared or args.max_body_bytes)
    while has_more:
        await claim.resize(min(declared, len(data) + READ_AHEAD) if declared else len(data))
        began, message = clock(), dict[str, Any](more_body=True)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                message = dict(await request.receive())
        if message.get("type") == "http.disconnect":
            raise ApiError(400, "The body was cut off: send it again.")
        chunk, has_more = message.get("body", b""), message.get("more_body", False)
        _check_size(len(data) + len(chunk), args)
        data += chunk
        spent = min(clock() - began, POLL_SECONDS) * (CONTENTION_FACTOR if claim.budget.waiting else 1)
        credit = min(args.client_timeout, credit - spent + len(chunk) / limits.MIN_BYTES_PER_SECOND)
        if has_more and credit <= 0:
            raise ApiError(408, "The body stalled, or came too slowly for --client-timeout: send it again.", "body")
    claim.expected = 0
    await claim.resize(len(data))
    return data


def declared_length(request: Request) -> int:
    return int(request.headers.get("content-length", 0))


def _check_size(size: int, args: ServerArgs) -> None:
    if size > args.max_body_bytes:
        raise ApiError(400, f"The body is larger than --max-body-bytes ({args.max_body_bytes}): send less.", "body")
