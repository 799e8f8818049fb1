"""Runs a batch file through the server's routes, with no socket."""

import asyncio
import contextlib
import hashlib
import itertools
import math
import os
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from pydantic_core import to_json
from starlette.types import Message
from tqdm import tqdm

from spanwise.core.errors import EngineStoppedError, InvalidInputError
from spanwise.options import EngineArgs
from spanwise.prompts.parser import split_prompts
from spanwise.server.batch.files import Line, ResultsFile, count_lines, read_lines
from spanwise.server.http.errors import ApiError, encode_json
from spanwise.server.http.handler import RequestHandler
from spanwise.server.options import ServerArgs
from spanwise.server.processors import ProcessorRegistry
from spanwise.server.registry import ModelRegistry, start_models
from spanwise.server.routes import ROUTES
from spanwise.utils import checks
from spanwise.utils.logs import logger

T = TypeVar("T")

MAX_PARSING = 4  # lines
MAX_WAITING = 64  # prompts waiting in the engine's queue: enough to fill any room that a step frees
MAX_HELD_BYTES = 64 << 20  # of results that wait for an earlier line
MAX_RESULT_BYTES_IN_MEMORY = 1 << 20  # a longer one waits in the temporary folder
POLL_SECONDS = 0.05
LINE_BREAKS = {character.encode(): rb"\u%04x" % ord(character) for character in "\x85\u2028\u2029"}
"""Characters that JSON allows in a string, but at which `str.splitlines` and editors end a line."""


def run_batch(
    engine_args: EngineArgs, args: ServerArgs, source: Path, destination: Path, overwrite: bool = False
) -> int:
    """Answers each line of `source`. Returns the number that failed, including those of the runs that it resumes."""
    if not source.exists() or source.is_dir():
        raise InvalidInputError(f"{source} is not a file: name a local file of JSON lines.", "input_file")
    if source.is_file() and destination.exists() and source.samefile(destination):
        raise InvalidInputError(f"{destination} is the input: name another output file.", "output_file")
    processors, total = ProcessorRegistry(args.logits_processors), count_lines(source, args.max_body_bytes)
    names = args.served_model_name[:1] or _spellings(engine_args.model)
    with contextlib.closing(ResultsFile(destination, overwrite)) as results:
        reader = read_lines(source, names, results.first_id(), args.max_body_bytes)
        try:
            lines = itertools.chain(results.resume(reader), reader)
            if (first := next(lines, None)) is not None:
                seed, served = engine_args.seed, args.served_model_name or list(dict.fromkeys([first.model, *names]))
                if results.written:
                    logger.info("Resuming after the %d results in %s.", results.written, destination)
                    # With the original seed, the engine would repeat the samples from the start of the file.
                    engine_args = replace(engine_args, seed=None if seed is None else (seed + results.written) % 2**64)
                # No client waits on a batch, so its queue is never full, and a slow step is no reason to stop.
                engine_args = replace(engine_args, step_timeout=engine_args.step_timeout or math.inf)
                args = replace(args, max_queued_requests=sys.maxsize, served_model_name=served)
                with start_models([(engine_args, args)], processors) as registry, _progress(total, results) as progress:
                    batch = _Batch(registry, results, progress, seed)
                    asyncio.run(batch.run(itertools.chain([first], lines), may_pause=not source.is_file()))
            elif not results.written:
                raise InvalidInputError(f"{source} holds no requests: write one on each line.", "input_file")
            results.sync()
        except BrokenPipeError:
            raise
        except (OSError, EngineStoppedError) as error:
            message = f"Stopped after {results.written} results ({error}): put that right, and run again to resume."
            raise InvalidInputError(message, "output_file") from None
        finally:
            with contextlib.suppress(ValueError):  # another thread is still in it, waiting for a pipe
                reader.close()
    logger.info("%s holds %d results, of which %d are errors.", destination, results.written, results.failed)
    return results.failed


def _spellings(model: str) -> list[str]:
    """The paths by which an earlier run may have named the same model folder or file."""
    if not os.path.exists(model):
        return [model]
    paths = os.path.normpath(model), (relative := os.path.relpath(model)), f"./{relative}", os.path.abspath(model)
    return list(dict.fromkeys([model, *(path + ending for path in paths for ending in ("", "/"))]))


def _progress(total: int | None, results: ResultsFile) -> "tqdm[Any]":
    """The progress bar. It is off if the results go to standard error too, as it would corrupt their lines."""
    interval = 0.1 if sys.stderr.isatty() else 10
    return tqdm(
        total=total, initial=results.written, unit="line", mininterval=interval, disable=results.is_standard_error
    )


def _on_pipe(work: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
    """Runs blocking I/O on a daemon thread, so that the run goes on while a pipe pauses, and Ctrl-C can end it."""
    done: Future[T] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            done.set_result(work(*arguments))
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(done)


class _Result(NamedTuple):
    line: IO[bytes]
    size: int
    log_message: str | None
    """What to log, if the request failed."""


class _Batch:
    """Reads ahead only as far as keeps the engine full, and writes results in the order of their lines."""

    def __init__(self, registry: ModelRegistry, results: ResultsFile, progress: "tqdm[Any]", seed: int | None) -> None:
        self._registry, self._results, self._progress, self._seed = registry, results, progress, seed
        self._llm = registry.models[0].llm
        self._unwritten: deque[asyncio.Task[_Result]] = deque()
        self._parsing: set[int] = set()
        self._held_bytes = 0
        self._changed = asyncio.Event()

    async def run(self, lines: Iterator[Line], may_pause: bool) -> None:
        while (line := await self._next_from_pipe(lines) if may_pause else next(lines, None)) is not None:
            self._unwritten.append(task := asyncio.create_task(self._answer(line)))
            task.add_done_callback(lambda _: self._changed.set())
            await asyncio.sleep(0)  # lets the task start, so that it counts as being parsed
            await self._write_finished()
            while self._unwritten and self._is_full():
                await self._wait()
        while self._unwritten:
            await self._wait()

    async def _next_from_pipe(self, lines: Iterator[Line]) -> Line | None:
        reading = _on_pipe(lambda: next(lines, None))
        reading.add_done_callback(lambda _: self._changed.set())
        while not reading.done():
            await self._wait()
        return reading.result()

    def _is_full(self) -> bool:
        waiting = self._registry.admission.open_requests - self._llm.get_stats().num_running_reqs
        return len(self._parsing) >= MAX_PARSING or waiting >= MAX_WAITING or self._held_bytes >= MAX_HELD_BYTES

    async def _wait(self) -> None:
        with contextlib.suppress(TimeoutError):  # poll, as the engine does not announce that it has scheduled a prompt
            async with asyncio.timeout(POLL_SECONDS):
                await self._changed.wait()
        self._changed.clear()
        await self._write_finished()

    async def _write_finished(self) -> None:
        while self._unwritten and self._unwritten[0].done():
            line, size, log_message = self._unwritten.popleft().result()
            if self._results.is_regular:
                self._results.append(line, log_message is not None)
            else:
                await _on_pipe(self._results.append, line, log_message is not None)
            if log_message is not None:  # only between results, as both may go to one pipe
                self._progress.write("".join(c if c.isprintable() else ascii(c)[1:-1] for c in log_message), sys.stderr)
            line.close()
            self._held_bytes -= size

    async def _answer(self, line: Line) -> _Result:
        result = tempfile.SpooledTemporaryFile(MAX_RESULT_BYTES_IN_MEMORY)  # noqa: SIM115  (closed once it is written)

        def write(text: bytes) -> None:
            for character, escape in LINE_BREAKS.items():
                text = text.replace(character, escape)
            result.write(text)

        def begin(status: int) -> None:
            result.seek(0)
            result.truncate()
            write(opening + b'{"status_code":%d,"request_id":"%s","body":' % (status, line.id.encode()))

        opening, error = encode_json({"id": line.id, "custom_id": line.custom_id})[:-1] + b',"response":', None
        if line.problem is not None:
            error = {"code": "invalid_line", "message": line.problem, "line": line.number}
            write(opening + b"null")
        else:
            begin(200)
            if refusal := await self._respond(line, write):
                error = {"code": "request_failed", "message": refusal.body()["error"]["message"], "line": line.number}
                begin(refusal.status)
                write(encode_json(refusal.body()))
            write(b"}")
        write(b',"error":%s}\n' % encode_json(error))
        self._held_bytes += (size := result.tell())
        self._progress.update()
        return _Result(result, size, None if error is None else f"Line {line.number}: {error['message']}")

    async def _respond(self, line: Line, write: Callable[[bytes], None]) -> ApiError | None:
        """Writes the body that the server would respond with, or returns the error that it would send."""
        scope = {"type": "http", "method": "POST", "headers": [(b"content-type", b"application/json")]}
        incoming = asyncio.Queue[Message]()

        async def send(message: Message) -> None:
            if "headers" in message and not dict(message["headers"])[b"content-type"].startswith(b"application/json"):
                remedy = "ask for encoding_format float or base64"
                raise InvalidInputError(f"A batch holds JSON: {remedy}.", "encoding_format")
            try:
                write(message.get("body", b""))
            except OSError as error:
                raise ApiError(503, f"{error}, in the temporary folder") from None

        def prepared() -> None:
            self._parsing.discard(line.number)
            self._changed.set()

        try:
            self._parsing.add(line.number)
            route = ROUTES[checks.choice("url", line.url, ROUTES)]
            incoming.put_nowait({"type": "http.request", "body": to_json(self._seeded(line))})
            line.body = {}
            await RequestHandler(self._registry, route, prepared)(scope, incoming.get, send)
        except Exception as error:
            # The line is not at fault, so it is left for the next run.
            if (refusal := ApiError.of(error)).status == 503:
                raise EngineStoppedError(str(refusal)) from error
            if refusal.status == 500:
                logger.exception("Line %d failed.", line.number)
            return refusal
        finally:
            prepared()
        return None

    def _seeded(self, line: Line) -> dict[str, Any]:
        """The line's body with its own seed, so that its result is the same however the run is timed or resumed."""
        body, prompt = line.body, line.body.get("prompt")
        several = body.get("prompt_embeds") is not None or (isinstance(prompt, list) and len(split_prompts(prompt)) > 1)
        if self._seed is None or body.get("seed") is not None or several:  # equal prompts would sample alike
            return body
        return body | {"seed": int.from_bytes(hashlib.sha256(f"{self._seed} {line.custom_id}".encode()).digest()[:7])}
