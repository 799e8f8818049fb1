"""A load generator for any server with OpenAI's streaming completions."""

import asyncio
import json
import random
import time
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import aiohttp
from tqdm import tqdm

from spanwise.core.errors import InvalidInputError

PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Load:
    """Where to send requests, and how fast."""

    base_url: str
    endpoint: str
    model: str | None
    api_key: str | None
    rate: float
    """Requests a second, at Poisson intervals. Infinity sends all at once."""
    concurrency: int | None
    seed: int
    ignore_eos: bool


@dataclass
class Timing:
    """One request's timing: when it was sent, and when each chunk with a token arrived, in seconds."""

    sent: float
    chunks: list[float] = field(default_factory=list)
    usage: dict[str, int] = field(default_factory=dict)
    error: str | None = None


async def run_load(load: Load, prompts: list[Any], counts: list[int]) -> dict[str, Any]:
    """Streams `counts[i]` tokens for each prompt, and reports throughput and percentiles of latency."""
    headers = {"Authorization": f"Bearer {load.api_key}"} if load.api_key else {}
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=3600)
    async with aiohttp.ClientSession(
        headers=headers, timeout=timeout, connector=aiohttp.TCPConnector(limit=0)
    ) as session:
        model = load.model or await _first_model(session, load.base_url)
        slots, gaps = asyncio.Semaphore(load.concurrency or len(prompts)), random.Random(load.seed)

        async def send(prompt: Any, count: int) -> Timing:
            async with slots:
                timing = await _stream(session, load, _body(load, model, prompt, count))
            bar.update()
            return timing

        with tqdm(total=len(prompts), unit="request", disable=None) as bar:
            began, tasks = time.perf_counter(), list[asyncio.Task[Timing]]()
            for prompt, count in zip(prompts, counts, strict=True):
                await asyncio.sleep(gaps.expovariate(load.rate) if tasks else 0)
                tasks.append(asyncio.create_task(send(prompt, count)))
            timings = await asyncio.gather(*tasks)
            return _summary(timings, time.perf_counter() - began)


async def _first_model(session: aiohttp.ClientSession, base_url: str) -> str:
    try:
        async with session.get(f"{base_url}/v1/models", raise_for_status=True) as reply:
            return str((await reply.json())["data"][0]["id"])
    except (aiohttp.ClientError, LookupError, ValueError, TimeoutError) as error:
        message = f"{base_url} lists no model ({error}): check --base-url and --api-key, or pass --model."
        raise InvalidInputError(message, "base_url") from None


def _body(load: Load, model: str, prompt: Any, count: int) -> dict[str, Any]:
    content = {"messages": [{"role": "user", "content": prompt}]} if "chat" in load.endpoint else {"prompt": prompt}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    extension = {"ignore_eos": True} if load.ignore_eos else {}
    return {"model": model, "max_tokens": count, "temperature": 0, **content, **streaming, **extension}


async def _stream(session: aiohttp.ClientSession, load: Load, body: dict[str, Any]) -> Timing:
    timing = Timing(time.perf_counter())
    try:
        async with session.post(load.base_url + load.endpoint, json=body) as reply:
            if reply.status != 200:
                raise ValueError(f"HTTP {reply.status}: {(await reply.text())[:300]}")
            async for line in reply.content:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    event = json.loads(data)
                    if "error" in event:
                        raise ValueError(str(event["error"])[:300])
                    timing.usage = event.get("usage") or timing.usage
                    if any(map(_holds_token, event.get("choices") or ())):
                        timing.chunks.append(time.perf_counter())
        if not timing.chunks:
            raise ValueError("the reply streamed no token")
    except (aiohttp.ClientError, ValueError, TimeoutError) as error:
        timing.error = str(error) or type(error).__name__
    return timing


def _holds_token(choice: dict[str, Any]) -> bool:
    """Whether a streamed choice carries a token, unlike a chat's opening chunk, which has only the role."""
    delta = choice.get("delta") or {}
    return "text" in choice or bool(delta.get("content")) or ("content" in delta and "role" not in delta)


def _summary(timings: list[Timing], seconds: float) -> dict[str, Any]:
    good = [timing for timing in timings if timing.error is None]
    tokens = sum(timing.usage.get("completion_tokens", len(timing.chunks)) for timing in good)
    samples = {
        "time_to_first_token_ms": [timing.chunks[0] - timing.sent for timing in good],
        "time_between_tokens_ms": [later - earlier for timing in good for earlier, later in pairwise(timing.chunks)],
        "request_latency_ms": [timing.chunks[-1] - timing.sent for timing in good],
    }
    return {
        "completed": len(good),
        "failed": len(timings) - len(good),
        "seconds": seconds,
        "requests_per_second": len(good) / seconds,
        "output_tokens_per_second": tokens / seconds,
        "prompt_tokens_per_second": sum(timing.usage.get("prompt_tokens", 0) for timing in good) / seconds,
        **{name: _percentiles(values) for name, values in samples.items() if values},
        "first_error": next((timing.error for timing in timings if timing.error), None),
    }


def _percentiles(seconds: list[float]) -> dict[str, float]:
    import numpy as np  # only after the run: its threads spin as they start, on cores that the server may be using

    found = {f"p{level}": 1000 * float(np.percentile(seconds, level)) for level in PERCENTILES}
    return found | {"max": 1000 * max(seconds)}
