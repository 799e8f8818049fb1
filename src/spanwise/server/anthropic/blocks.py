"""Translates the content blocks of the Messages API to chat messages and their parts."""

from collections.abc import Iterator
from typing import Any

from spanwise.core.errors import unsupported
from spanwise.prompts.media.documents import headings
from spanwise.server.http.json_writer import Json
from spanwise.server.openai.output_items import as_record
from spanwise.utils import checks
from spanwise.utils.logs import warn_once

BILLING_LINE = "x-anthropic-billing-header:"
RECORDED = ("server_tool_use", "mcp_tool_use", "mcp_tool_listing", "tool_reference", "browser_state")
"""The blocks that the model reads as JSON, as it does hosted tools' results."""
UNREAD = ("redacted_thinking", "fallback", "tool_addition", "tool_removal")
"""The blocks with no text: only the model that wrote the first can read it, and the last two change `tools`."""


def system_messages(system: Any) -> list[Json]:
    """Leaves out Claude Code's billing line, which changes with each request and would defeat the prefix cache."""
    parts = _parts("system", system or [])
    parts = [p.partition("\n")[2] if isinstance(p, str) and p.startswith(BILLING_LINE) else p for p in parts]
    return [{"role": "system", "content": content}] if (content := list(filter(None, parts))) else []


def turn_messages(role: str, blocks: list[Any]) -> Iterator[Json]:
    """Translates one turn's blocks. Each tool result becomes a message of its own."""
    message: Json = {"role": role, "content": []}
    for block in blocks:
        match block:
            case {"type": "tool_result", "tool_use_id": str(id)}:
                result = ["Error:"] * bool(block.get("is_error")) + _parts("messages", block.get("content") or "")
                yield {"role": "tool", "tool_call_id": id, "content": result}
            case {"type": "tool_use", "id": str(id), "name": str(name), "input": dict(arguments)}:
                call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
                message.setdefault("tool_calls", []).append(call)
            case {"type": "thinking", "thinking": str(text)}:
                message["reasoning"] = message.get("reasoning", "") + text
            case _:
                message["content"] += _block_parts("messages", block)
    if message["content"] or "tool_calls" in message or role == "assistant" or not blocks:
        yield message


def blocks_of(field: str, content: Any) -> list[Any]:
    return (
        [content] if isinstance(content, str) else checks.member_items(field, "content", content, "blocks, or a string")
    )


def _parts(field: str, content: Any) -> list[Any]:
    return [part for block in blocks_of(field, content) for part in _block_parts(field, block)]


def _block_parts(field: str, block: Any) -> list[Any]:
    match block:
        case str(text) | {"type": "text", "text": str(text)}:
            return [text]
        case {"type": "compaction"}:  # one that failed has no content
            return _parts(field, block.get("content") or [])
        case {"source": {"type": "file"}} | {"type": "container_upload"}:
            raise unsupported("file_id", "this server stores nothing, so send the content itself")
        case {"type": "image", "source": source} if url := _url(source):
            return [{"type": "image_url", "image_url": {"url": url}}]
        case {"type": "document" | "search_result"} if parts := _document(field, block):
            return parts
        case {"type": "prompt_embeds"}:
            return [block]
        case {"type": "web_fetch_tool_result", "content": {"content": document}}:
            return _parts(field, [document])
        case {"type": str(kind)} if kind in RECORDED or kind.endswith("_tool_result"):
            return [as_record(block)]
        case {"type": str(kind)} if kind in UNREAD:
            return []
    shown = block.get("type") if isinstance(block, dict) else block
    raise checks.refusal(
        field,
        f"{field} holds a block that is unknown or lacks a field, {checks.shown(shown)}",
        "send blocks as the Messages API defines them",
    )


def _document(field: str, block: Json) -> list[Any]:
    """A document or a search result under its title, or no parts if it is malformed."""
    if isinstance(citations := block.get("citations"), dict) and citations.get("enabled"):
        warn_once("Replies have no citations: the model only reads the documents that ask for them.")
    match block.get("source"):
        case str(origin):
            parts = [*headings(origin), *_parts(field, block.get("content"))]
        case {"type": "text", "data": str(content)} | {"type": "content", "content": content}:
            parts = _parts(field, content)
        case source if url := _url(source):
            parts = [{"type": "file", "file": {"file_url": url}}]
        case _:
            return []
    return [*headings(block.get("title"), block.get("context")), *parts] or [""]


def _url(source: Any) -> str | None:
    match source:
        case {"type": "base64", "media_type": str(kind), "data": str(data)}:
            return f"data:{kind};base64,{data}"
        case {"type": "url", "url": str(url)}:
            return url
    return None
