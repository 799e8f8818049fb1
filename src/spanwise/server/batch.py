"""Runs a batch file through the server's routes, with no socket."""

import asyncio
import contextlib
import hashlib
import itertools
import sys
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json
from starlette.requests import Request
from starlette.types import Message
from tqdm import tqdm

from spanwise.core import checks
from spanwise.core.engine_args import EngineArgs
from spanwise.core.errors import EngineStoppedError, InvalidInputError
from spanwise.core.logs import logger
from spanwise.core.server_args import ServerArgs
from spanwise.prompts.parser import split_prompts
from spanwise.server.app import prepare_reply
from spanwise.server.batch_files import Line, ResultsFile, count_lines, read_lines
from spanwise.server.errors import ApiError, encode_json
from spanwise.server.processors import ProcessorRegistry
from spanwise.server.routes import ROUTES
from spanwise.server.run import start_service
from spanwise.server.service import Service

MOST_PARSING = 4  # lines, and no more than limits.BUFFERED_BODIES
MOST_WAITING = 64  # prompts that the engine has no room for yet: enough to fill any step that frees up
MOST_HELD_BYTES = 64 << 20  # of results that wait for an earlier line
SECONDS_BETWEEN_LOOKS = 0.05
LINE_BREAKS = {character.encode(): rb"\u%04x" % ord(character) for character in "\x85\u2028\u2029"}
"""JSON lets these stand in a string, but `str.splitlines` and editors end a line at them."""


def run_batch(engine_args: EngineArgs, args: ServerArgs, source: Path, destination: Path) -> int:
    """Gives the number of lines that failed, in this run and those that it resumes."""
    if not source.exists() or source.is_dir():
        raise InvalidInputError(f"{source} is not a file: name a local file of JSON lines.", "input_file")
    if source.is_file() and destination.exists() and source.samefile(destination):
        raise InvalidInputError(f"{destination} is the input: name another output file.", "output_file")
    processors, total = ProcessorRegistry(args.logits_processors), count_lines(source, args.max_body_bytes)
    reader = read_lines(source, next(iter(args.served_model_name), engine_args.model), args.max_body_bytes)
    with contextlib.closing(reader), contextlib.closing(ResultsFile(destination)) as results:
        try:
            lines = itertools.chain(results.resume(reader), reader)
            if (first := next(lines, None)) is not None:
                seed = engine_args.seed
                if results.written:
                    logger.info("Resuming after the %d results in %s.", results.written, destination)
                    # Or what the engine seeds would repeat the samples at the start of the file.
                    engine_args = replace(engine_args, seed=None if seed is None else (seed + results.written) % 2**64)
                with (
                    start_service(engine_args, replace(args, max_queued_requests=sys.maxsize), processors) as service,
                    _progress(total, results.written) as progress,
                ):
                    asyncio.run(_Batch(service, results, progress, seed).run(itertools.chain([first], lines)))
            elif not results.written:
                raise InvalidInputError(f"{source} holds no requests: write one on each line.", "input_file")
            results.sync()
        except BrokenPipeError:
            raise
        except (OSError, EngineStoppedError) as error:
            message = f"Stopped after {results.written} results ({error}): put that right, and run again to resume."
            raise InvalidInputError(message, "output_file") from None
    logger.info("%s holds %d results, of which %d are errors.", destination, results.written, results.failed)
    return results.failed


def _progress(total: int | None, done: int) -> "tqdm[Any]":
    return tqdm(total=total, initial=done, unit="line", mininterval=0.1 if sys.stderr.isatty() else 10)


class _Result(NamedTuple):
    text: bytes
    failed: bool


class _Batch:
    """Reads ahead only as far as keeps the engine full, and writes results in the order of their lines."""

    def __init__(self, service: Service, results: ResultsFile, progress: "tqdm[Any]", seed: int | None) -> None:
        self._service, self._results, self._progress, self._seed = service, results, progress, seed
        self._unwritten: deque[asyncio.Task[_Result]] = deque()
        self._parsing = self._held_bytes = 0
        self._changed = asyncio.Event()

    async def run(self, lines: Iterable[Line]) -> None:
        for line in lines:
            self._unwritten.append(task := asyncio.create_task(self._answer(line)))
            task.add_done_callback(lambda _: self._changed.set())
            await asyncio.sleep(0)  # it starts, and counts itself
            self._write_finished()
            while self._unwritten and self._is_full():
                await self._wait()
        while self._unwritten:
            await self._wait()

    def _is_full(self) -> bool:
        waiting = self._service.open_requests - self._service.metrics.running()
        return self._parsing >= MOST_PARSING or waiting >= MOST_WAITING or self._held_bytes >= MOST_HELD_BYTES

    async def _wait(self) -> None:
        with contextlib.suppress(TimeoutError):  # the engine does not announce that it has taken up a prompt
            async with asyncio.timeout(SECONDS_BETWEEN_LOOKS):
                await self._changed.wait()
        self._changed.clear()
        self._write_finished()

    def _write_finished(self) -> None:
        while self._unwritten and self._unwritten[0].done():
            result = self._unwritten.popleft().result()
            self._results.append(*result)
            self._held_bytes -= len(result.text)

    async def _answer(self, line: Line) -> _Result:
        response, error = b"null", None
        if line.problem is not None:
            error = {"code": "invalid_line", "message": line.problem, "line": line.number}
        else:
            status, body = await self._call(line)
            response = b'{"status_code":%d,"request_id":"%s","body":%s}' % (status, line.id.encode(), body)
            if status != 200:
                error = {"code": "request_failed", "message": from_json(body)["error"]["message"], "line": line.number}
        if error is not None:
            shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(error["message"]))
            self._progress.write(f"Line {line.number}: {shown}", sys.stderr)
        fields = map(encode_json, (line.id, line.custom_id, error))
        text = b'{"id":%s,"custom_id":%s,"response":%s,"error":%s}' % (next(fields), next(fields), response, *fields)
        for character, escape in LINE_BREAKS.items():
            text = text.replace(character, escape)
        self._held_bytes += len(text)
        self._progress.update()
        return _Result(text, error is not None)

    async def _call(self, line: Line) -> tuple[int, bytes]:
        """The status and body that the server would answer with."""
        scope = {"type": "http", "method": "POST", "headers": [(b"content-type", b"application/json")]}
        incoming, sent = asyncio.Queue[Message](), list[Message]()

        async def send(message: Message) -> None:
            sent.append(message)

        try:
            self._parsing += 1
            try:
                route = ROUTES[checks.choice("url", line.url, ROUTES)]
                incoming.put_nowait({"type": "http.request", "body": to_json(self._seeded(line))})
                line.body = {}
                reply = await prepare_reply(self._service, route, Request(scope, incoming.get))
            finally:
                self._parsing -= 1
                self._changed.set()
            await reply(scope, incoming.get, send)
            if not dict(sent[0]["headers"])[b"content-type"].startswith(b"application/json"):
                raise InvalidInputError(
                    "A batch holds JSON: ask for encoding_format float or base64.", "encoding_format"
                )
            return sent[0]["status"], b"".join(message.get("body", b"") for message in sent)
        except Exception as error:
            if (refusal := ApiError.of(error)).status == 503:  # no fault of the line's, so it is left for the next run
                raise EngineStoppedError(str(refusal)) from error
            if refusal.status == 500:
                logger.exception("Line %d failed.", line.number)
            return refusal.status, encode_json(refusal.body())

    def _seeded(self, line: Line) -> dict[str, Any]:
        """A seed of the line's own makes its result the same however the run is timed or resumed."""
        body, prompt = line.body, line.body.get("prompt")
        several = body.get("prompt_embeds") is not None or (isinstance(prompt, list) and len(split_prompts(prompt)) > 1)
        if self._seed is None or body.get("seed") is not None or several:  # equal prompts would sample alike
            return body
        return body | {"seed": int.from_bytes(hashlib.sha256(f"{self._seed} {line.custom_id}".encode()).digest()[:7])}
