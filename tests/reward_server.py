"""A stand-in on loopback for reward servers. It follows the exchanges in tests/reference/polar.json.

with RewardServer("lmdeploy") as server:
    server.faults += [reply(503), hang]  # What the next requests get in place of their scores.
    ...  # reward.remote.url=server.address
"""

import json
import threading
from contextlib import suppress
from difflib import SequenceMatcher
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

from reward.remote.server import Remote


class Request(NamedTuple):
    route: str
    headers: Any
    body: dict


def remote(url, server_type, **settings):
    defaults = {"model": None, "timeout": 30, "max_retries": 0, "batch_size": 8, "max_concurrency": 2}
    return Remote(url, server_type, **defaults | settings)


def resemblance(text):
    """From -2 for a response that shares nothing with its reference, to 2 for the reference itself."""
    first, second = text.removesuffix("[UNUSED_TOKEN_130]").split("<|reward|>")
    # Both halves begin with the prompt and a newline.
    shared = next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), None)
    start = first[: min(len(first), len(second)) if shared is None else shared].rfind("\n") + 1
    return 4 * SequenceMatcher(None, first[start:], second[start:], autojunk=False).ratio() - 2


def reply(status=200, body="", headers=None):
    """A fault: this reply, whatever was asked. A body that is not text is sent as JSON."""

    def send(handler):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        handler.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            handler.send_header(name, value)
        handler.end_headers()
        handler.wfile.write(data)

    return send


def hang(handler):
    handler.server.stopping.wait()


def disconnect(handler):
    handler.close_connection = True


def endless(chunk, pause):
    """A fault: a reply that never ends."""

    def send(handler):
        handler.send_response(200)
        handler.end_headers()
        while not handler.server.stopping.wait(pause):
            handler.wfile.write(chunk)

    return send


class RewardServer(ThreadingHTTPServer):
    """Scores POLAR's text with `score`. As vLLM, it also gives token ids the logits (sum, length)."""

    request_queue_size = 128

    def __init__(self, server_type, score=resemblance):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.server_type, self.score = server_type, score
        self.address = f"127.0.0.1:{self.server_port}"
        self.requests, self.faults = [], []
        self.lock, self.stopping = threading.Lock(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self.shutdown()
        self.server_close()

    def page(self, route):
        return reply(404, {"detail": "Not Found"})

    def answer(self, route, body):
        match self.server_type, route:
            case "sglang", "/classify":
                return reply(
                    body=[{"embedding": [self.score(text)], "meta_info": {}} for text in body["text"]]
                )
            case "lmdeploy", "/pooling":
                items = [{"data": self.score(text)} for text in body["input"]]
            case "vllm", "/pooling":
                items = [{"data": [[0.0]] * len(text) + [[self.score(text)]]} for text in body["input"]]
            case "vllm", "/classify":
                items = [{"probs": [sum(ids), len(ids)]} for ids in body["input"]]
            case _:
                return reply(404, {"detail": "Not Found"})
        return reply(body={"object": "list", "data": [{"index": i, **item} for i, item in enumerate(items)]})


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # The client gave up.
            super().handle()

    def do_POST(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        if not data:
            return
        body = json.loads(data)
        with self.server.lock:
            self.server.requests.append(Request(self.path, self.headers, body))
            fault = self.server.faults.pop(0) if self.server.faults else None
        (fault or self.server.answer(self.path, body))(self)

    def do_GET(self):
        self.server.page(self.path)(self)

    def log_message(self, *_):
        pass
