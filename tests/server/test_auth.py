import asyncio

import pytest
from starlette.responses import Response

from spanwise.server.http.auth import AuthenticationMiddleware


def status(path, headers):
    sent = []

    async def send(message):
        sent.append(message)

    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
    scope = {"type": "http", "method": "POST", "path": path, "headers": pairs}
    asyncio.run(AuthenticationMiddleware(Response(), ["first", "second"])(scope, None, send))
    return sent[0]["status"]


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"authorization": "Bearer first"}, 200),
        ({"x-api-key": "second"}, 200),
        ({"x-api-key": "first", "authorization": "Bearer another"}, 200),
        ({"x-api-key": "another", "authorization": "bearer second"}, 200),
        ({"x-api-key": "another"}, 401),
        ({"x-api-key": "Bearer first"}, 401),
        ({"x-api-key": ""}, 401),
        ({"authorization": "Basic first"}, 401),
        ({}, 401),
    ],
)
def test_the_key_comes_in_either_header(headers, expected):
    assert status("/v1/messages", headers) == expected
