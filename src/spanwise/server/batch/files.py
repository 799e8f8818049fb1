"""Reads a batch file a line at a time, and keeps the file of its results so that a run can be resumed."""

import codecs
import contextlib
import fcntl
import hashlib
import io
import json
import os
import re
import sqlite3
import sys
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from pydantic_core import from_json

from spanwise.core.errors import InvalidInputError
from spanwise.server.http.errors import encode_json
from spanwise.server.http.json_reader import parse_json
from spanwise.utils import checks

PIECE = 16 << 20  # bytes read at a time, since one result may be too long to hold in memory
RESULT_OPENING = re.compile(rb'\{"id":"(batch_req_[0-9a-f]{32})"')

UNDECODABLE = "\udcff"  # no decoder makes a lone surrogate, so it can stand for bytes that are not text
codecs.register_error("spanwise.mark", lambda error: (UNDECODABLE, error.end))


@dataclass
class Line:
    """One request of a batch file. If it is invalid, `problem` says why."""

    number: int
    model: str
    digest: bytes
    """A hash of the model's name and of every request up to this one, whatever the file's encoding."""
    custom_id: str | None = None
    url: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None

    @property
    def id(self) -> str:
        return f"batch_req_{self.digest[:16].hex()}"


def count_lines(path: Path, max_characters: int) -> int | None:
    """Counts a file's requests. Returns None for a pipe, which can be read only once."""
    return sum(1 for _ in _texts(path, max_characters)) if path.is_file() else None


def read_lines(
    path: Path, names: Sequence[str], first_id: str | None, max_characters: int
) -> Generator[Line, None, None]:
    """Yields a batch file's requests.

    `names` are spellings of the model's name. The one that reproduces `first_id`, the id of an earlier run's first
    result, is used if there is one, and otherwise the first.
    """
    chains = {name: hashlib.sha256(name.encode(errors="replace")) for name in names}
    # A temporary database spills to disk, so memory does not grow with the number of ids.
    with contextlib.closing(sqlite3.connect("", check_same_thread=False)) as seen:
        seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")
        for number, text in _texts(path, max_characters):
            for chain in chains.values():
                chain.update(b"\n" + (text or "").encode(errors="replace"))
            candidates = [Line(number, name, chain.digest()) for name, chain in chains.items()]
            line = next((each for each in candidates if each.id == first_id), candidates[0])
            chains = {line.model: chains[line.model]}
            try:
                fields = _fields(text)
                line.custom_id = _unique_id(seen, fields.get("custom_id"), number)
                line.url, line.body = _request(fields)
            except InvalidInputError as error:
                line.problem = str(error)
            yield line


def _texts(path: Path, max_characters: int) -> Iterator[tuple[int, str | None]]:
    """Yields the number and text of each line that is not blank. The text is None if it is too long."""
    try:
        with path.open("rb") as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "spanwise.mark") as file:
            for number, text in enumerate(iter(lambda: file.readline(max_characters + 1), ""), 1):
                if len(text.removesuffix("\n")) > max_characters:
                    while text and not text.endswith("\n"):
                        text = file.readline(1 << 20)
                    yield number, None
                elif text := text.removeprefix("\ufeff").strip():  # concatenated files keep their byte-order marks
                    yield number, text
    except (OSError, UnicodeError) as error:
        raise InvalidInputError(f"{path} cannot be read ({error}): name a file of JSON lines.", "input_file") from None


def _fields(text: str | None) -> dict[str, Any]:
    if text is None:
        raise InvalidInputError("The line is longer than --max-body-bytes: raise that, or send less.")
    if UNDECODABLE in text:
        raise InvalidInputError("The line holds bytes that are not text: save the file as UTF-8.")
    try:
        fields = parse_json(text.encode())
    except InvalidInputError:
        raise
    except ValueError as error:
        reason = str(error).replace("line 1 ", "")
        raise InvalidInputError(
            f"The line is not valid JSON ({reason}): write one whole request on each line."
        ) from None
    if not isinstance(fields, dict):
        raise InvalidInputError("The line is not a JSON object: write one request on each, with no list around them.")
    return fields


def _unique_id(seen: sqlite3.Connection, custom_id: Any, number: int) -> str:
    """Validates a line's `custom_id`, and records it so that no later line can reuse it."""
    if not isinstance(custom_id, str) or not custom_id:
        raise checks.refusal("custom_id", "custom_id is missing, empty or not a string", "give each line its own")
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
    """The output file. Result n answers request n and carries its digest, so resuming needs no other record."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        """With `overwrite`, the file is emptied only once there is a first result to write."""
        self.path, self.written, self.failed = path, 0, 0
        self.is_regular = path.is_file() or not path.exists()
        self._resumes, self._overwrites = self.is_regular and not overwrite, self.is_regular and overwrite
        try:
            self._file = path.open("ab", buffering=0)
        except OSError as error:
            message = f"{path} cannot be written ({error.strerror}): name another output file."
            raise InvalidInputError(message, "output_file") from None
        try:
            if self.is_regular and self.is_standard_error:
                message = f"{path} is also standard error, and the log would spoil the results: send that elsewhere."
                raise InvalidInputError(message, "output_file")
            if self.is_regular:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise InvalidInputError(f"Another run is writing {path}: wait for it, or stop it.", "output_file") from None
        except InvalidInputError:
            self.close()
            raise

    @property
    def is_standard_error(self) -> bool:
        """Whether standard error goes to this same file."""
        with contextlib.suppress(OSError):
            return os.path.sameopenfile(self._file.fileno(), sys.stderr.fileno())
        return False

    def first_id(self) -> str | None:
        """The id of the first result that an earlier run wrote, or None if this run starts afresh."""
        if not self._resumes:
            return None
        with self.path.open("rb") as file:
            found = RESULT_OPENING.match(file.read(64))
        return found[1].decode() if found else None

    def resume(self, lines: Iterator[Line]) -> Iterator[Line]:
        """Consumes the lines that already have results. Returns the line whose result was cut off, if there is one."""
        if not self._resumes:
            return iter(())
        with self.path.open("rb") as file:
            for start, first_piece, tail, is_blank in _result_lines(file):
                line = next(lines, None)
                opening = encode_json({"id": line.id})[:-1] if line else b""
                # After a power cut, a file may end in zeros.
                is_begun = opening.startswith(first_piece.rstrip(b"\0")) and is_blank
                if line is None or not (first_piece.startswith(opening) or is_begun):
                    raise self._mismatch_error(line)
                if not tail.endswith(b"\n"):
                    self._file.truncate(start)
                    return iter([line])
                try:
                    self._count(_has_failed(first_piece, tail))
                except (ValueError, KeyError):
                    raise self._mismatch_error(line) from None
        return iter(())

    def append(self, result: IO[bytes], failed: bool) -> None:
        """Appends a result. `result` is a file that holds one whole line."""
        if self._overwrites and not self.written:
            self._file.truncate(0)
        result.seek(0)
        while rest := memoryview(result.read(PIECE)):
            while rest:
                rest = rest[self._file.write(rest) :]
        self._count(failed)

    def sync(self) -> None:
        if self.is_regular:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _count(self, failed: bool) -> None:
        self.written += 1
        self.failed += failed

    def _mismatch_error(self, line: Line | None) -> InvalidInputError:
        request = f"line {line.number} of the input" if line else "any line of the input"
        return InvalidInputError(
            f"Line {self.written + 1} of {self.path} does not answer {request}, so that file was written for another "
            "input or model, or was edited: name another output file, or pass --overwrite.",
            "output_file",
        )


def _result_lines(file: IO[bytes]) -> Iterator[tuple[int, bytes, bytes, bool]]:
    """Yields each line's offset, its first piece, its last bytes, and whether its later pieces are all zeros."""
    while first_piece := file.readline(PIECE):
        start, tail, is_blank = file.tell() - len(first_piece), first_piece, True
        while not tail.endswith(b"\n") and (piece := file.readline(PIECE)):
            tail, is_blank = tail[-64:] + piece, is_blank and not piece.strip(b"\0")
        yield start, first_piece, tail, is_blank


def _has_failed(first_piece: bytes, tail: bytes) -> bool:
    """Whether a result is an error. A short one is parsed, which also finds damage. A long one is judged by its end."""
    if first_piece.endswith(b"\n"):
        return from_json(first_piece)["error"] is not None
    return not tail.rstrip().endswith(b'"error":null}')
