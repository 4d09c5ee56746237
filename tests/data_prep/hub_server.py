"""A stand-in for the hub on loopback, which serves the folders `root/OWNER/NAME` as data sets."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_ROUTE = re.compile(r"(/api)?/datasets/([^/]+/[^/]+)(?:/([\w-]+)/[^/]+/?(.*))?")
_COMMIT = "c0" * 20


class HubServer(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.requests = root, []
        self.url = f"http://127.0.0.1:{self.server_port}"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.server.requests.append(url.path)
        _, name, action, path = _ROUTE.fullmatch(unquote(url.path)).groups()
        repository = self.server.root / name
        if not repository.is_dir():
            return self._send(b"", 404, {"X-Error-Code": "RepoNotFound"})
        if action in (None, "revision"):
            return self._send({"id": name, "sha": _COMMIT})
        if action == "paths-info":
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            found = [repository / path for path in form["paths"] if (repository / path).exists()]
        elif not (repository / path).exists():
            return self._send(b"", 404, {"X-Error-Code": "EntryNotFound"})
        elif action == "resolve":
            content = (repository / path).read_bytes()
            return self._send(content, 200, {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'})
        else:
            found = sorted((repository / path).glob("**/*" if "recursive=true" in url.query.lower() else "*"))
        return self._send([_entry(file, repository) for file in found])

    do_HEAD = do_POST = do_GET

    def _send(self, body, status=200, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": _COMMIT, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _entry(file, repository):
    kind = "directory" if file.is_dir() else "file"
    return {"type": kind, "path": str(file.relative_to(repository)), "size": file.stat().st_size, "oid": "0"}
