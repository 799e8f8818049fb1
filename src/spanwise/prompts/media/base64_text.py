"""Decodes base64 a piece at a time, since one call on a large text would stall every other thread."""

import binascii
import io
import string

from spanwise.utils import preparation

PIECE = 1 << 20
WHITESPACE = string.whitespace.encode()
NOT_BASE64 = bytes(set(range(256)) - set(f"{string.ascii_letters}{string.digits}+/=".encode()))


def decode_base64(field: str, text: str, start: int = 0, strict: bool = False) -> bytes:
    """Decodes `text[start:]`, or raises `ValueError`. It skips whitespace, and unless `strict` all other non-base64."""
    preparation.hold((len(text) - start) * 3 // 4, field)
    decoded, rest = io.BytesIO(), b""
    for at in range(start, len(text), PIECE):
        data = rest + text[at : at + PIECE].encode("ascii").translate(None, WHITESPACE if strict else NOT_BASE64)
        whole = len(data) if at + PIECE >= len(text) else len(data) - len(data) % 4
        decoded.write(binascii.a2b_base64(data[:whole], strict_mode=strict))
        rest = data[whole:]
    return decoded.getvalue()
