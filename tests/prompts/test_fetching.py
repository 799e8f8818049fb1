"""The fetcher's guards, against loopback mocks."""

import time

import aiohttp
import pytest

from spanwise.prompts.media import fetching
from spanwise.prompts.media.sources import read_url
from tests.server.test_server_pooling import mock_site


def test_an_allowed_name_may_not_lead_to_a_private_address(monkeypatch):
    resolve = aiohttp.ThreadedResolver.resolve
    monkeypatch.setattr(aiohttp.ThreadedResolver, "resolve", lambda self, _, *rest: resolve(self, "127.0.0.1", *rest))
    with mock_site("127.0.0.1", lambda path: (200, "", b"data")) as (url, visits):
        named = url.replace("127.0.0.1", "media.test")
        with pytest.raises(ValueError, match="private address"):
            read_url(named, ["media.test"], 100, "image_url")
        assert not visits
        assert read_url(named, ["media.test", "127.0.0.1"], 100, "image_url") == b"data"


@pytest.mark.parametrize(
    ("answer", "seconds", "named"),
    [
        (lambda path: (200, "", b"x" * 101), 60, "larger than 100"),
        (lambda path: (302, "/again", b""), 60, "redirects too often"),
        (lambda path: time.sleep(1) or (200, "", b""), 0.05, "TimeoutError"),
    ],
)
def test_size_redirects_and_time_are_capped(monkeypatch, answer, seconds, named):
    monkeypatch.setattr(fetching, "MAX_SECONDS", seconds)
    with mock_site("127.0.0.1", answer) as (url, _), pytest.raises(ValueError, match=named):
        read_url(url, ["127.0.0.1"], 100, "image_url")
