"""A stand-in for the Hugging Face Hub, on loopback, for the real client to download from."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

REPOSITORY = "owner/tiny"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        ids = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        commit, status, etag = hashlib.sha1(repr(ids).encode()).hexdigest(), 200, "listing"
        if re.fullmatch(f"/api/models/{REPOSITORY}/tree/(main|{commit})", path):
            entries = [{"type": "file", "path": name, "size": len(files[name]), "oid": ids[name]} for name in files]
            body = json.dumps(entries).encode()
        elif re.fullmatch(f"/api/models/{REPOSITORY}(/revision/.+)?", path):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps(
                {"id": REPOSITORY, "sha": self.server.indexed_commit or commit, "siblings": siblings}
            ).encode()
        elif (match := re.fullmatch(rf"/{REPOSITORY}/resolve/\w+/(.+)", path)) and match[1] in files:
            body, etag = files[match[1]], ids[match[1]]
        else:
            body, status = b"", 404
        self.send_response(status)
        if status == 404 and path.startswith(f"/{REPOSITORY}/"):
            self.send_header("X-Error-Code", "EntryNotFound")
        for name, value in {"Content-Length": len(body), "ETag": f'"{etag}"', "X-Repo-Commit": commit}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(b"" if path.endswith(self.server.cut_off) else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextlib.contextmanager
def serving_files(files, cache, monkeypatch):
    """Gives the server. Its `files` may be changed, and its `requests` lists the paths that were asked for.

    It hangs up after the headers of any path that ends with one of the tuple `cut_off`.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, url = files, [], f"http://127.0.0.1:{server.server_port}"
        server.indexed_commit, server.cut_off = None, ()
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
