"""Reads a checkpoint's small files."""

import json
from pathlib import Path
from typing import Any

from spanwise.core.errors import CheckpointError


def read_text(path: Path) -> str:
    """A file's text, also as Windows saves it: with a byte-order mark, in UTF-16, or with CRLF."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except (OSError, UnicodeError) as error:
        raise CheckpointError(f"{path} cannot be read ({error}): check it, or download it again.") from error


def read_json(path: Path) -> dict[str, Any]:
    """A file's JSON object, or an empty one if there is no such file."""
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}): repair it, or download it again.") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object: repair it, or download it again.")
    return content
