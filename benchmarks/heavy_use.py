"""Sends the heaviest requests that the limits allow, and measures what they cost everyone else.

    python benchmarks/heavy_use.py [CASE ...]

Each case runs beside a stream and a /health probe, on a server that it starts on loopback. The last case for each model
sends all of them at once. docs/reliability.md has the method.
"""

import argparse
import asyncio
import base64
import contextlib
import io
import json
import multiprocessing
import random
import re
import resource
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import numpy as np
from PIL import Image
from safetensors.numpy import save

TEXT_MODEL, VISION_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
WEIGHTS_MIB = {TEXT_MODEL: 257, VISION_MODEL: 489}
WIDTH, CACHE_MIB = 576, 384
COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
LINE = "The keeper climbed the stairs each night and wrote the weather in a book. "
HEADERS = {"Content-Type": "application/json"}


class Case(NamedTuple):
    body: Callable[[], Any]
    route: str = COMPLETE
    clients: int = 1
    seconds: float = 60
    """After which its clients hang up."""
    stalls: bool = False
    """Whether they never send the last byte."""
    before: Callable[[], Any] | None = None
    """A body that is answered first, to fill the prefix cache."""


def ids(count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(3, 32000), k=count)


def endless(**fields: Any) -> dict[str, Any]:
    return {"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True} | fields


def embeddings(kind: str) -> dict[str, Any]:
    rows, file = np.zeros((80_000, WIDTH), np.float32), io.BytesIO()
    np.save(file, rows) if kind == "npy" else file.write(save({"rows": rows}))
    return {"prompt_embeds": base64.b64encode(file.getvalue()).decode(), "truncate_prompt_tokens": 64}


def seeing(url: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


def picture(mode: str, size: tuple[int, int], kind: str, **options: Any) -> dict[str, Any]:
    Image.new(mode, size).save(file := io.BytesIO(), kind, **options)
    return seeing(f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}")


def text_cases() -> dict[str, Case]:
    def distinct() -> dict[str, Any]:
        return {"prompt": [ids(512, seed) for seed in range(16)], "max_tokens": 0}

    ambiguous = {"grammar": "start: e\ne: e e | /[a-z ]/"}
    dry = {"logits_processors": [{"name": "dry", "kwargs": {"sequence_breakers": []}}], "logit_bias": {"7": 100}}
    return {
        "prompt scores × 512": Case(lambda: {"prompt": LINE * 130, "max_tokens": 1, "prompt_logprobs": 20, "n": 512}),
        "prompt scores × 256": Case(lambda: {"prompt": LINE * 130, "max_tokens": 1, "prompt_logprobs": 20, "n": 256}),
        "hidden states": Case(lambda: {"prompt": ids(900), "max_tokens": 1, "hidden_states": "all", "n": 128}),
        "cached scores": Case(lambda: distinct() | {"prompt_logprobs": 20}, before=distinct),
        "long texts": Case(lambda: {"prompt": "漢字 " * 1_390_000}, clients=8),
        "tokenize": Case(lambda: {"prompt": (LINE * 60_000)[:4_000_000]}, "/tokenize"),
        "base64 .npy": Case(lambda: embeddings("npy"), clients=2),
        "base64 safetensors": Case(lambda: embeddings("safetensors")),
        "JSON floats": Case(lambda: {"prompt_embeds": [[0.25] * WIDTH] * 20_000, "truncate_prompt_tokens": 64}),
        "JSON lists": Case(lambda: {"prompt": "Hi", "unknown": [[]] * 8_000_000}),
        "bad list items": Case(lambda: {"prompt": "Hi", "guided_choice": [1] * 8_000_000}),
        "stalled uploads": Case(lambda: {"prompt": "a" * (250 << 20)}, clients=4, seconds=15, stalls=True),
        "2,000 uploads": Case(lambda: {"prompt": "a" * (2 << 20)}, clients=2000, seconds=15, stalls=True),
        "256 samples": Case(lambda: endless(n=256), seconds=20),
        "16,384 samples": Case(lambda: endless(prompt=ids(2000), n=16384, max_tokens=16, logprobs=20), seconds=25),
        "1,024 prompts": Case(lambda: {"prompt": [ids(4000, seed) for seed in range(1024)]}, seconds=25),
        "128 beams": Case(lambda: endless(use_beam_search=True, n=128, max_tokens=200, logprobs=20), seconds=20),
        "long context": Case(lambda: endless(prompt=ids(7900), n=256, max_tokens=200), seconds=70),
        "ambiguous grammar": Case(lambda: endless(structured_outputs=ambiguous, n=8), seconds=25),
        "slow processor": Case(lambda: endless(prompt=[7] * 3000, n=256, **dry), seconds=25),
        "U+FFFD": Case(lambda: {"prompt": "\ufffd" * 2600, "max_tokens": 0, "echo": True, "logprobs": 0}),
    }


def vision_cases(silent_port: int) -> dict[str, Case]:
    return {
        "thin image": Case(lambda: picture("1", (60_000_000, 1), "PNG"), CHAT),
        "8192² PNG": Case(lambda: picture("RGBA", (8192, 8192), "PNG"), CHAT, clients=4, seconds=25),
        "8192² JPEG": Case(lambda: picture("RGB", (8192, 8192), "JPEG", progressive=True), CHAT, seconds=15),
        "7000² WebP": Case(lambda: picture("RGBA", (7000, 7000), "WEBP", lossless=True, method=0), CHAT, seconds=15),
        "photographs": Case(lambda: picture("RGB", (4000, 3000), "JPEG"), CHAT, clients=200, seconds=25),
        "silent host": Case(lambda: seeing(f"http://127.0.0.1:{silent_port}/a.png"), CHAT, clients=64, seconds=10),
    }


@contextlib.contextmanager
def serve(model: str) -> Iterator[tuple[int, int]]:
    """Gives its port and its process."""
    flags = ["--port=0", f"--kv-cache-memory-bytes={CACHE_MIB}M", "--allowed-media-domains=127.0.0.1"]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([sys.executable, "-m", "spanwise", "serve", model, *flags], stdout=log, stderr=log)
        try:
            while not (found := re.search(r"Serving on \S+:(\d+)\n", text := Path(log.name).read_text())):
                if process.poll() is not None:
                    raise RuntimeError(f"The server did not start:\n{text}")
                time.sleep(0.1)
            yield int(found[1]), process.pid
            print(*re.findall(r"^ERROR.*", Path(log.name).read_text(), re.MULTILINE), sep="\n")
        finally:
            process.kill()


def session_for(port: int) -> aiohttp.ClientSession:
    connector, timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout()
    return aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector, headers=HEADERS, timeout=timeout)


def watch(port: int, link: Connection) -> None:
    """In a process of its own, so that the heavy clients' work is not taken for the server's."""
    worst = {"health": 0.0, "stream": 0.0}

    async def probe(session: aiohttp.ClientSession) -> None:
        while not link.poll():
            began = time.monotonic()
            (await session.get("/health")).raise_for_status()
            worst["health"] = max(worst["health"], time.monotonic() - began)
            await asyncio.sleep(0.02)

    async def stream(session: aiohttp.ClientSession) -> None:
        last = None
        while not link.poll():
            async with session.post(COMPLETE, json=endless(stream=True, max_tokens=1000)) as reply:
                reply.raise_for_status()
                async for _ in reply.content.iter_any():
                    if last is None:
                        link.send("streaming")
                    worst["stream"] = max(worst["stream"], time.monotonic() - (last or time.monotonic()))
                    last = time.monotonic()
                    if link.poll():
                        break

    async def both() -> None:
        async with session_for(port) as session:
            await asyncio.gather(probe(session), stream(session))

    asyncio.run(both())
    link.send(worst)


async def send(port: int, cases: list[tuple[Case, bytes]]) -> Counter[str]:
    """Gives how the clients fared."""

    async def client(case: Case, data: bytes) -> str:
        head = f"POST {case.route} HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
        with contextlib.suppress(TimeoutError), socket.socket() as link:
            link.setblocking(False)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)  # the kernel's TCP memory is the server's too
            link.setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            )  # leaving drops what is unsent
            async with asyncio.timeout(case.seconds):
                await loop.sock_connect(link, ("127.0.0.1", port))
                with contextlib.suppress(ConnectionError):  # it may be refused before it has all been sent
                    await loop.sock_sendall(link, head.encode())
                    await loop.sock_sendall(link, memoryview(data)[: len(data) - case.stalls])
                status = (await loop.sock_recv(link, 12))[9:].decode()
                with contextlib.suppress(ConnectionError):
                    while await loop.sock_recv(link, 1 << 20):
                        pass
                return status or "dropped"
        return "left"

    loop = asyncio.get_running_loop()
    return Counter(await asyncio.gather(*(client(case, data) for case, data in cases for _ in range(case.clients))))


def measure(name: str, cases: list[Case], model: str, port: int, process: int) -> None:
    bodies = [(case, json.dumps(case.body(), ensure_ascii=False).encode()) for case in cases]
    asyncio.run(send(port, [(case, json.dumps(case.before()).encode()) for case in cases if case.before]))
    Path(f"/proc/{process}/clear_refs").write_text("5")  # resets its peak
    near, far = multiprocessing.Pipe()
    (watcher := multiprocessing.get_context("spawn").Process(target=watch, args=(port, far))).start()
    far.close()
    near.recv()
    outcomes = asyncio.run(send(port, bodies))
    time.sleep(2)  # for the clean-up after those who left
    near.send("stop")
    worst = near.recv()
    watcher.join()
    peak = int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[0]) >> 10
    fared = ", ".join(f"{count} × {outcome}" for outcome, count in sorted(outcomes.items()))
    figures = f"{peak - WEIGHTS_MIB[model]} | {worst['health'] * 1e3:.0f} | {worst['stream'] * 1e3:.0f}"
    print(f"| {name} | {fared} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help="parts of the names of those to run (default: all)")
    wanted = parser.parse_args().cases or [""]
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print("| Case | Replies | Peak MiB above the weights | /health, ms | Stream's wait, ms |\n|---|---|---|---|---|")
    with socket.create_server(("127.0.0.1", 0), backlog=256) as silent:
        for model, cases in ((TEXT_MODEL, text_cases()), (VISION_MODEL, vision_cases(silent.getsockname()[1]))):
            runs = {name: [case] for name, case in cases.items()}
            runs[f"all of those, on {model.partition('/')[2]}"] = list(cases.values())
            if chosen := [name for name in runs if any(part in name for part in wanted)]:
                with serve(model) as (port, process):
                    for name in chosen:
                        measure(name, runs[name], model, port, process)


if __name__ == "__main__":
    main()
