"""Sends a crowded server good and bad requests from many clients, and checks that it comes through unchanged.

    python benchmarks/soak.py

It builds a tiny model and starts its own servers on loopback. docs/reliability.md has the method.
"""

import argparse
import asyncio
import contextlib
import hashlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import ChainMap, Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import aiohttp
import psutil
import soak_mix
from tqdm import tqdm

BLOCKS = 32  # one context takes 24
SPECULATION = {"method": "ngram", "prompt_lookup_min": 1, "disable_by_batch_size": 256}
MAX_GROWTH_MIB = 16
CLIENT_TIMEOUT = 12
LONE_SERVERS = 2
SECONDS_FOR_A_REPLY, SECONDS_TO_SETTLE = 600, 30
HABITS = {"good": 70, "slow reader": 4, "disconnect": 9, "malformed": 8, "raising processor": 4, "oversized": 3}
HABITS |= {"stall": 1, "silent host": 1}
RARE = {"many samples", "many prompts", "large reply", "large body"}  # or they would take most of the time
VARYING = {"id", "created", "created_at", "completed_at", "call_id"}


class Server(NamedTuple):
    port: int
    process: subprocess.Popen[bytes]
    log: Path


@dataclass
class Report:
    sent: Counter[str] = field(default_factory=Counter)
    queue_full: int = 0
    server_errors: list[str] = field(default_factory=list)
    wrong_statuses: list[str] = field(default_factory=list)
    compared: int = 0
    differing: list[str] = field(default_factory=list)
    preemptions: float = 0
    generated: float = 0
    still_held: float = 0
    """Open requests and fetches, plus what is in use of the cache and of the memory budget."""
    waited_for_memory: int = 0
    """The most requests seen waiting at once."""
    resident_mib: list[float] = field(default_factory=list)
    """After each request."""
    seconds: float = 0

    def quarters_mib(self) -> list[float]:
        size = len(self.resident_mib) // 4
        return [statistics.median(self.resident_mib[at * size : (at + 1) * size]) for at in range(4)]

    def failures(self) -> list[str]:
        growth = self.quarters_mib()[3] - self.quarters_mib()[1]
        checks = {
            f"{len(self.server_errors)} server errors: {self.server_errors[:5]}": self.server_errors,
            f"{len(self.wrong_statuses)} wrong statuses: {self.wrong_statuses[:5]}": self.wrong_statuses,
            f"{len(self.differing)} replies differ from their lone runs: {self.differing[:5]}": self.differing,
            "Requests or blocks are still held.": self.still_held,
            f"Memory grew by {growth:.1f} MiB.": growth > MAX_GROWTH_MIB,
            "Nothing was preempted, so the run proves little.": not self.preemptions,
        }
        return [message for message, failed in checks.items() if failed]

    def __str__(self) -> str:
        figures = {
            "Requests": f"{self.sent.total()} in {self.seconds:.0f} s",
            **{f"  {kind}": count for kind, count in sorted(self.sent.items())},
            "Tokens generated": f"{self.generated:.0f}",
            "Preemptions": f"{self.preemptions:.0f}",
            "Most waiting for memory": self.waited_for_memory,
            "503 for a full queue": self.queue_full,
            "Other server errors": len(self.server_errors),
            "Bit-equal to the lone run": f"{self.compared - len(self.differing)} of {self.compared}",
            "Held at the end": f"{self.still_held:g}",
            "Resident MiB, by quarter": ", ".join(f"{size:.1f}" for size in self.quarters_mib()),
        }
        return "\n".join(f"{name:28}{value}" for name, value in figures.items())


@contextlib.contextmanager
def serve(folder: Path, *flags: str, **variables: str) -> Iterator[Server]:
    command = [sys.executable, "-m", "spanwise", "serve", *soak_mix.server_flags(folder), *flags]
    with tempfile.NamedTemporaryFile(dir=folder, suffix=".log", delete=False) as output:
        log = Path(output.name)
        command += ["--port=0", "--disable-uvicorn-access-log"]
        process = subprocess.Popen(
            command, stdout=output, stderr=output, cwd=Path(__file__).parent, env=os.environ | variables
        )
    try:
        while not (found := re.search(r"Serving on \S+:(\d+)\n", log.read_text())):
            if process.poll() is not None:
                raise RuntimeError(f"The server did not start:\n{log.read_text()}")
            time.sleep(0.05)
        yield Server(int(found[1]), process, log)
    finally:
        process.kill()
        process.wait()


def joined(first: Any, second: Any) -> Any:
    """Two chunks of one choice as one, since where a stream is cut depends on the load."""
    if isinstance(first, dict) and isinstance(second, dict):
        return {key: joined(first.get(key), second.get(key)) for key in first | second}
    if first is None or second is None or isinstance(first, int):
        return second if first is None else first
    return first + second


def read_reply(status: int, data: bytes) -> tuple[int, Any]:
    """An error in a stream counts as its status."""

    def parsed(text: bytes) -> Any:
        return json.loads(text, object_hook=lambda fields: {k: v for k, v in fields.items() if k not in VARYING})

    if not data.startswith((b"data: ", b":")):  # a stream that waited begins with a keep-alive comment
        return status, parsed(data)
    choices: dict[int, Any] = {}
    for event in map(parsed, re.findall(rb"^data: (\{.*)$", data, re.MULTILINE)):
        if "error" in event:
            return event["error"]["code"], event
        for choice in event["choices"]:
            choices[choice["index"]] = joined(choices.get(choice["index"]), choice)
    return (status, choices) if data.endswith(b"data: [DONE]\n\n") else (500, "The stream did not end.")


class Clients:
    """Request n is made from the seed and n alone, so it can be sent again without being kept."""

    def __init__(self, server: Server, seed: int, report: Report) -> None:
        self._server, self._seed, self._report = server, seed, report
        self._process = psutil.Process(server.process.pid)
        self.digests: dict[int, bytes] = {}
        self._stalls: list[asyncio.Task[None]] = []
        self._silent_port = self._fetches = 0

    def request(self, number: int) -> tuple[str, str, bytes]:
        random = Random(f"{self._seed} {number}")
        kinds = {name: share for name, share in HABITS.items() if name != "good"}
        weights = {name: 1 if name in RARE else 5 for name in soak_mix.GOOD}
        kinds |= {name: HABITS["good"] * weight / sum(weights.values()) for name, weight in weights.items()}
        # Even a short run has every kind.
        kind = list(kinds)[number] if number < len(kinds) else random.choices(list(kinds), list(kinds.values()))[0]
        if kind == "malformed":
            return kind, *soak_mix.malformed(random)
        makers = soak_mix.GOOD | {
            "slow reader": soak_mix.long_stream,
            "raising processor": soak_mix.failing,
            "oversized": soak_mix.oversized,
            "silent host": lambda r: soak_mix.chat(
                r, messages=soak_mix.seeing(f"http://127.0.0.1:{self._silent_port}")
            ),
        }
        route, body = makers.get(kind, random.choice(list(soak_mix.GOOD.values())))(random)
        return kind, route, json.dumps(body).encode()

    async def run(self, numbers: list[int], clients: int, impatient: bool = False) -> None:
        async def client() -> None:
            for number in remaining:
                await self._send(session, number, impatient)
                self._report.resident_mib.append(self._process.memory_info().rss / 2**20)

        remaining, report = iter(tqdm(numbers, leave=False, mininterval=5)), self._report
        async with self._session() as session, await asyncio.start_server(self._say_nothing, "127.0.0.1", 0) as host:
            self._silent_port = host.sockets[0].getsockname()[1]
            crowd = asyncio.gather(*(client() for _ in range(clients)))
            while (await asyncio.wait([crowd], timeout=0.5))[1]:
                waiting = (await self._counts(session))["num_requests_waiting_for_memory"]
                report.waited_for_memory = max(report.waited_for_memory, int(waiting))
            await asyncio.gather(crowd, *self._stalls)
            await self._settle(session)

    async def _counts(self, session: aiohttp.ClientSession) -> dict[str, float]:
        lines = re.findall(r"^vllm:(\w+)\{.*\} (\S+)$", await (await session.get("/metrics")).text(), re.M)
        return {name: float(value) for name, value in lines}

    async def _settle(self, session: aiohttp.ClientSession) -> None:
        """Waits for the work of clients that left to end, and reads the server's own counts."""
        deadline, report = time.monotonic() + SECONDS_TO_SETTLE, self._report
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "request_memory_bytes")
        while True:
            counts = await self._counts(session)
            report.still_held = sum(counts[name] for name in gauges) + self._fetches
            if not report.still_held or time.monotonic() > deadline:
                break
            await asyncio.sleep(0.1)
        report.preemptions, report.generated = counts["num_preemptions_total"], counts["generation_tokens_total"]
        log = self._server.log.read_text()
        report.server_errors += [line for line in re.findall(r"^ERROR.*", log, re.M) if "asked to fail" not in line]

    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            f"http://127.0.0.1:{self._server.port}",
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # shorter than the server's
            headers={"Content-Type": "application/json"},
            timeout=aiohttp.ClientTimeout(SECONDS_FOR_A_REPLY),
            read_bufsize=4096,
        )

    async def _send(self, session: aiohttp.ClientSession, number: int, impatient: bool) -> None:
        (kind, route, data), report, random = self.request(number), self._report, Random(number)
        report.sent[kind] += 1
        if kind in ("disconnect", "silent host"):
            moments = ["sending", "waiting", "reading"] if kind == "disconnect" else ["waiting"]
            return await self._hang_up(route, data, random.choice(moments), random)
        if kind == "stall":
            self._stalls = [task for task in self._stalls if not task.done()]
            return self._stalls.append(asyncio.create_task(self._stall(number, route, data, random)))
        name, deadline = f"#{number} ({kind})", time.monotonic() + SECONDS_FOR_A_REPLY
        while True:
            try:
                async with session.post(route, data=data) as response:
                    received = bytearray()
                    async for chunk in response.content.iter_chunked(4096):
                        received += chunk
                        await asyncio.sleep(0.05 if kind == "slow reader" and not impatient else 0)
                status, reply = read_reply(response.status, bytes(received))
            except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                status, reply = 500, repr(error)
            if status != 503 or "queue is full" not in str(reply) or time.monotonic() > deadline:
                break
            report.queue_full += 1
            await asyncio.sleep(random.uniform(0.1, 1))

        if status != (400 if kind in ("malformed", "raising processor", "oversized") else 200):
            (report.server_errors if status >= 500 else report.wrong_statuses).append(
                f"{name}: {status} {reply!s:.200}"
            )
        elif status == 200:
            self.digests[number] = hashlib.sha256(json.dumps(reply, sort_keys=True).encode()).digest()

    async def _hang_up(self, route: str, data: bytes, moment: str, random: Random) -> None:
        """While sending, while waiting, or at the first bytes of the reply."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self._server.port)
        writer.write(head_for(route, data) + (data[:-9] if moment == "sending" else data))
        if moment == "reading":
            await asyncio.wait_for(reader.readuntil(b"{"), SECONDS_FOR_A_REPLY)
        else:
            await asyncio.sleep(random.uniform(0, 0.2))
        writer.transport.abort()

    async def _stall(self, number: int, route: str, data: bytes, random: Random) -> None:
        """Falls silent before, in or after the headers. The server must close the connection, with a 408 for a body."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self._server.port)
        head = head_for(route, data)
        writer.write(sent := random.choice([b"", head[:30], head + data[:-9]]))
        try:
            status = (await asyncio.wait_for(reader.read(), SECONDS_FOR_A_REPLY))[9:12]
        except (TimeoutError, ConnectionError) as error:
            status = repr(error).encode()
        if status not in ((b"408", b"503") if len(sent) > 30 else (b"",)):
            self._report.wrong_statuses.append(f"#{number} (stall): {status!r}")
        writer.transport.abort()

    async def _say_nothing(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """An image's host. The server must hang up on it when its own client has."""
        self._fetches += 1
        with contextlib.suppress(ConnectionError):
            await reader.read()
        self._fetches -= 1
        writer.transport.abort()


def head_for(route: str, data: bytes) -> bytes:
    fields = f"Host: soak\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
    return f"POST {route} HTTP/1.1\r\n{fields}\r\n\r\n".encode()


def lone_digests(folder: Path, seed: int, numbers: list[int]) -> dict[int, bytes]:
    flags = ["--no-enable-prefix-caching", "--kv-cache-memory-bytes=64M"]
    with serve(folder, *flags, SPANWISE_NUM_THREADS="1") as server:
        lone = Clients(server, seed, Report())
        asyncio.run(lone.run(numbers, 1, impatient=True))
    return lone.digests


def soak(requests: int, clients: int, seed: int) -> Report:
    report = Report()
    with tempfile.TemporaryDirectory(prefix="spanwise-soak-") as scratch:
        soak_mix.save_model(folder := Path(scratch))
        crowded = [f"--num-gpu-blocks-override={BLOCKS}", "--max-num-batched-tokens=96"]
        crowded += ["--speculative-config", json.dumps(SPECULATION), "--max-num-seqs=48"]
        crowded += ["--request-memory-bytes=48M", f"--client-timeout={CLIENT_TIMEOUT}"]
        with serve(folder, *crowded, f"--max-queued-requests={clients * 7 // 8}", SOAK_SLOW_MASKS="1") as server:
            crowd, started = Clients(server, seed, report), time.monotonic()
            asyncio.run(crowd.run(list(range(requests)), clients))
            report.seconds = time.monotonic() - started
        with ThreadPoolExecutor(LONE_SERVERS) as pool:
            shares = [sorted(crowd.digests)[first::LONE_SERVERS] for first in range(LONE_SERVERS)]
            lone = ChainMap(*pool.map(lambda numbers: lone_digests(folder, seed, numbers), shares))
    report.compared = len(crowd.digests)
    differing = sorted(number for number, digest in crowd.digests.items() if lone.get(number) != digest)
    report.differing = [f"#{number} ({crowd.request(number)[0]})" for number in differing]
    return report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not 4 <= options.clients <= options.requests:
        parser.error("it takes at least 4 clients, and a request for each")
    report = soak(options.requests, options.clients, options.seed)
    print(report, *(report.failures() or ["Every check passed."]), sep="\n")
    return bool(report.failures())


if __name__ == "__main__":
    sys.exit(main())
