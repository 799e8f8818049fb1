"""Reads a batch file a line at a time, and keeps the file of its results so that a run can be resumed."""

import codecs
import contextlib
import fcntl
import hashlib
import io
import json
import os
import sqlite3
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from spanwise.core import checks
from spanwise.core.errors import InvalidInputError
from spanwise.server.errors import encode_json

UNDECODABLE = "\udcff"  # no decoder makes a lone surrogate, so it can stand for bytes that are not text
codecs.register_error("spanwise.mark", lambda error: (UNDECODABLE, error.end))


@dataclass
class Line:
    number: int
    digest: bytes
    """Of the model's name and the requests up to this one, however the file was saved."""
    custom_id: str | None = None
    url: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None

    @property
    def id(self) -> str:
        return f"batch_req_{self.digest[:16].hex()}"


def count_lines(path: Path, most_characters: int) -> int | None:
    """None for a pipe, which can be read only once."""
    return sum(1 for _ in _texts(path, most_characters)) if path.is_file() else None


def read_lines(path: Path, model: str, most_characters: int) -> Generator[Line, None, None]:
    chain = hashlib.sha256(model.encode(errors="replace"))
    with contextlib.closing(sqlite3.connect("")) as seen:  # it spills to disk, however many ids there are
        seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")
        for number, text in _texts(path, most_characters):
            chain.update(b"\n" + (text or "").encode(errors="replace"))
            line = Line(number, chain.digest())
            try:
                fields = _fields(text)
                line.custom_id = _claim(seen, fields.get("custom_id"), number)
                line.url, line.body = _request(fields)
            except InvalidInputError as error:
                line.problem = str(error)
            yield line


def _texts(path: Path, most_characters: int) -> Iterator[tuple[int, str | None]]:
    """Each line that is not blank, with its number. One that is too long is None."""
    try:
        with path.open("rb") as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "spanwise.mark") as file:
            for number, text in enumerate(iter(lambda: file.readline(most_characters + 1), ""), 1):
                if len(text.removesuffix("\n")) > most_characters:
                    while text and not text.endswith("\n"):
                        text = file.readline(1 << 20)
                    yield number, None
                elif text := text.removeprefix("\ufeff").strip():  # files that were joined keep their marks
                    yield number, text
    except (OSError, UnicodeError) as error:
        raise InvalidInputError(f"{path} cannot be read ({error}): name a file of JSON lines.", "input_file") from None


def _fields(text: str | None) -> dict[str, Any]:
    if text is None:
        raise InvalidInputError("It is longer than --max-body-bytes: raise that, or send less.")
    if UNDECODABLE in text:
        raise InvalidInputError("It holds bytes that are not text: save the file as UTF-8.")
    try:
        fields = from_json(text)
    except ValueError as error:
        reason = str(error).replace("line 1 ", "")
        raise InvalidInputError(f"It is not valid JSON ({reason}): write one whole request on each line.") from None
    if not isinstance(fields, dict):
        raise InvalidInputError("It is not a JSON object: write one request on each line, with no list around them.")
    return fields


def _claim(seen: sqlite3.Connection, custom_id: Any, number: int) -> str:
    if not isinstance(custom_id, str) or not custom_id:
        raise checks.invalid("custom_id", "a string that no other line has", custom_id)
    try:
        if seen.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (custom_id, number)).rowcount:
            return custom_id
        (first,) = seen.execute("SELECT line FROM ids WHERE id = ?", (custom_id,)).fetchone()
    except sqlite3.OperationalError as error:
        raise OSError(f"{error}, in the temporary folder") from None
    raise InvalidInputError(f"custom_id {custom_id[:200]!r} is taken by line {first}: give each line its own.")


def _request(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if str(fields.get("method") or "POST").upper() != "POST":
        raise checks.invalid("method", '"POST"', fields["method"])
    url, body = checks.text("url", fields.get("url")), fields.get("body")
    if not isinstance(body, dict):
        raise checks.invalid("body", "a JSON object", body)
    if body.get("stream"):
        raise InvalidInputError("A batch cannot stream: leave stream out, or set it to false.")
    return url, body


class ResultsFile:
    """Result n answers request n and bears its digest, so the file is the only record that resuming needs."""

    def __init__(self, path: Path) -> None:
        self.path, self.written, self.failed = path, 0, 0
        self._resumable = path.is_file() or not path.exists()
        try:
            self._file = path.open("ab", buffering=0)
        except OSError as error:
            message = f"{path} cannot be written ({error.strerror}): name another output file."
            raise InvalidInputError(message, "output_file") from None
        try:
            if self._resumable:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise InvalidInputError(f"Another run is writing {path}: wait for it, or stop it.", "output_file") from None

    def resume(self, lines: Iterator[Line]) -> Iterator[Line]:
        """Passes over the lines that have results, and gives back the one whose result was cut off, if any."""
        if not self._resumable:
            return iter(())
        with self.path.open("rb") as file:
            for text in file:
                line = next(lines, None)
                opening = encode_json({"id": line.id})[:-1] if line else b""
                found = text[: len(opening)].rstrip(b"\0")  # a power cut leaves zeros
                if line is None or not opening.startswith(found):
                    raise self._foreign(line)
                if not text.endswith(b"\n"):
                    self._file.truncate(file.tell() - len(text))
                    return iter([line])
                try:
                    self._count(from_json(text)["error"] is not None)
                except (ValueError, KeyError):
                    raise self._foreign(line) from None
        return iter(())

    def append(self, result: bytes, failed: bool) -> None:
        rest = memoryview(result + b"\n")
        while rest:
            rest = rest[self._file.write(rest) :]
        self._count(failed)

    def sync(self) -> None:
        if self._resumable:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _count(self, failed: bool) -> None:
        self.written += 1
        self.failed += failed

    def _foreign(self, line: Line | None) -> InvalidInputError:
        request = f"line {line.number} of the input" if line else "any line of the input"
        return InvalidInputError(
            f"Line {self.written + 1} of {self.path} does not answer {request}, so that file was written for another "
            "input or model, or was edited: delete it, or name another output file.",
            "output_file",
        )
