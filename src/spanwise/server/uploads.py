"""Receives a request's body within the limits on size, memory and time."""

import asyncio

from starlette.requests import ClientDisconnect, Request

from spanwise.core.budget import Claim
from spanwise.core.server_args import ServerArgs
from spanwise.server import limits
from spanwise.server.errors import ApiError

READ_AHEAD = 256 << 10  # claimed before it is read, so that a body that waits for room stays in the kernel's buffers


async def receive_body(request: Request, args: ServerArgs, claim: Claim) -> bytearray:
    """Only what has arrived is claimed, so an upload that stalls holds little. It must also keep up a least speed."""
    declared, clock = int(request.headers.get("content-length", 0)), asyncio.get_running_loop().time
    _check_size(declared, args)
    data, chunks, credit = bytearray(), request.stream(), float(args.client_timeout)
    claim.expected = declared
    try:
        while True:
            await claim.resize(min(declared, len(data) + READ_AHEAD) if declared else len(data))
            began = clock()
            async with asyncio.timeout(credit):
                if (chunk := await anext(chunks, None)) is None:
                    break
            _check_size(len(data) + len(chunk), args)
            data += chunk
            credit = min(args.client_timeout, credit - (clock() - began) + len(chunk) / limits.LEAST_BYTES_A_SECOND)
    except ClientDisconnect:
        raise ApiError(400, "The body was cut off.") from None
    except TimeoutError:
        message = f"The body stalled, or came too slowly, for {args.client_timeout} seconds (--client-timeout)."
        raise ApiError(408, message, "body") from None
    claim.expected = 0
    await claim.resize(len(data))
    return data


def _check_size(size: int, args: ServerArgs) -> None:
    if size > args.max_body_bytes:
        raise ApiError(400, f"The body is larger than --max-body-bytes ({args.max_body_bytes}): send less.", "body")
