"""Serves the playground's pages. They hold no data, and call the API as any client does."""

import html
import logging
from pathlib import Path

from fastapi import FastAPI, Response

from spanwise.server.http.errors import ApiError

FILES = "/playground"
TYPES = {".css": "text/css", ".js": "text/javascript", ".mjs": "text/javascript", ".svg": "image/svg+xml"}
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
HEADERS = {"Content-Security-Policy": POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}


def should_log_access(access: logging.LogRecord) -> bool:
    """Filters out the playground's polling of /metrics, which would bury every other line of the access log."""
    match access.args:
        case (_, "GET", str(path), _, 200):
            return not path.endswith("/metrics?playground")
    return True


def add_routes(app: FastAPI) -> None:
    folder = Path(__file__).with_name("static")
    page = (folder / "index.html").read_text("utf-8").replace("{root}", html.escape(app.root_path or "."))
    files = {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.suffix in TYPES
    }

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def index() -> Response:
        return Response(page, headers=HEADERS, media_type="text/html")

    @app.get(FILES + "/{name:path}", include_in_schema=False)
    async def file(name: str) -> Response:
        if name not in files:
            raise ApiError(404, "The playground has no such file.")
        return Response(files[name], headers=HEADERS, media_type=TYPES[Path(name).suffix])
