"""Reads the text of a file that is attached to a message: a PDF, or a text file."""

import io
from collections.abc import Mapping
from typing import Any

from spanwise.core.errors import InvalidInputError, unsupported
from spanwise.prompts.media.sources import Sources
from spanwise.utils import checks, preparation

MAX_BYTES = 64 << 20
MAX_PAGES = 2000
MAX_CHARACTERS = 1 << 24


def document_text(file: Any, sources: Sources) -> str:
    """Reads an OpenAI `file`: its `file_data` (base64, bare or in a data URL) or `file_url`, and any `filename`."""
    if not isinstance(file, Mapping) or not isinstance(url := file.get("file_data") or file.get("file_url"), str):
        if isinstance(file, Mapping) and file.get("file_id"):
            raise unsupported("file_id", "this server stores nothing, so send the content itself")
        raise checks.refusal("file", "A file part has no content", "give its file a file_data or a file_url")
    is_bare = bool(file.get("file_data")) and not url.startswith("data:")
    data = sources.read(f"data:;base64,{url}" if is_bare else url, MAX_BYTES, "file")
    text = preparation.once(lambda: _pdf_text(data) if data.startswith(b"%PDF") else _plain_text(data, url))
    return "\n".join([*headings(file.get("filename")), text])


def headings(*titles: Any) -> list[str]:
    """The lines that go above a document's text, for its name, its source and so on."""
    return [f"[{checks.text('messages', title)}]" for title in titles if title]


def _plain_text(data: bytes, url: str) -> str:
    from email.message import Message  # slow to import

    header = Message()
    header["Content-Type"] = url[len("data:") : url.find(",")] if url.startswith("data:") else ""
    try:
        return data.decode(header.get_content_charset("utf-8-sig"))
    except (ValueError, LookupError):
        message = "file is neither a PDF nor text in UTF-8 or the charset that it declares: send it as text."
        raise InvalidInputError(message, "file") from None


def _pdf_text(data: bytes) -> str:
    import pypdf  # slow to import

    preparation.mark_heavy()
    texts, length = [], 0
    try:
        pages = pypdf.PdfReader(io.BytesIO(data)).pages
        for page in pages if len(pages) <= MAX_PAGES else ():
            preparation.mark_heavy()
            texts.append(page.extract_text())
            if (length := length + len(texts[-1])) > MAX_CHARACTERS:
                break
    except Exception as error:  # a damaged file can fail in any way
        raise checks.refusal(
            "file", f"file is a damaged or locked PDF ({str(error)[:200]})", "send an unlocked copy, or its text"
        ) from None
    if len(pages) > MAX_PAGES or length > MAX_CHARACTERS:
        raise InvalidInputError(f"file has over {MAX_PAGES} pages or {MAX_CHARACTERS} characters: split it.", "file")
    if not any(text.strip() for text in texts):
        raise InvalidInputError("file is a PDF with no text, such as a scan: send its pages as images.", "file")
    return "\n\n".join(texts)
