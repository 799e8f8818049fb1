"""Reads a checkpoint's small files."""

import json
from pathlib import Path
from typing import Any

from spanwise.core.errors import CheckpointError


def read_text(path: Path) -> str:
    """Reads a text file, including one that Windows saved with a byte-order mark, in UTF-16, or with CRLF."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except (OSError, UnicodeError) as error:
        raise CheckpointError(f"{path} cannot be read ({error}): check it, or download it again.") from error


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file's JSON object, or returns an empty one if there is no such file."""
    if not isinstance(content := _parsed(path, {}), dict):
        raise CheckpointError(f"{path} must hold a JSON object: repair it, or download it again.")
    return content


def read_json_list(path: Path) -> list[dict[str, Any]]:
    if not isinstance(content := _parsed(path, []), list) or not all(isinstance(item, dict) for item in content):
        raise CheckpointError(f"{path} must hold a JSON list of objects: repair it, or download it again.")
    return content


def _parsed(path: Path, default: Any) -> Any:
    try:
        return json.loads(read_text(path)) if path.exists() else default
    except (json.JSONDecodeError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}): repair it, or download it again.") from error
