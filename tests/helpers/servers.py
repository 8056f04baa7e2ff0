"""A scripted HTTP server on loopback, to stand in for a model or a deployed agent.

    with Server(create_error_reply(429, retry_after=0), "Hello.") as server:
        model = server.model()
        ...
    assert server.requests[-1].json["messages"][-1]["content"] == "Hi"

Each request takes the next step of the script, and the last step repeats. A step is:

- a `str` or a `ModelOutput`: a model's answer, in the path's protocol, streamed on request;
- a `dict`: a JSON body;
- a `Response`, such as `create_error_reply(...)`, `RESET`, `STALL`, `ENDLESS` or `TRICKLE`;
- a function from the `Request` to any of these.
"""

import asyncio
import json
import socket
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import repeat

import pytest

from evalkit import ChatModel, ModelError
from helpers.protocols import ModelOutput

APIS = ("openai", "openai-responses", "anthropic")
_SSE = {"Content-Type": "text/event-stream"}


@dataclass
class Request:
    method: str
    path: str
    headers: Message
    body: bytes
    client_port: int

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Response:
    """`body` is bytes, text or JSON data. `chunks` are sent instead, `pause` seconds apart."""

    body: object = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    chunks: object = None
    pause: float = 0
    delay: float = 0
    reset: bool = False


RESET = Response(reset=True)
STALL = Response(delay=3600)
ENDLESS = Response(chunks=repeat(b" " * 2**20))
TRICKLE = Response(chunks=repeat(b" "), pause=0.01)


def create_error_reply(status, message="Something went wrong.", *, retry_after=None, **fields):
    headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
    return Response({"error": {"message": message, **fields}}, status, headers)


def create_event_stream(*items):
    """An event stream with one `data:` line for each item, text or JSON."""
    lines = (item if isinstance(item, str) else json.dumps(item) for item in items)
    return Response("".join(f"data: {line}\n\n" for line in lines), headers=_SSE)


def shorten_retries(monkeypatch):
    """Shorten the backoff, for a test of faults that carry no `Retry-After`."""
    monkeypatch.setattr("evalkit.http.retries.INITIAL_BACKOFF_SECONDS", 0.001)


def complete_prompt(model, prompt="Hi"):
    return asyncio.run(model.complete(prompt))


def capture_model_error(model, prompt="Hi"):
    """Return the `ModelError` that the model raises."""
    with pytest.raises(ModelError) as raised:
        complete_prompt(model, prompt)
    return raised.value


class Server:
    def __init__(self, *script, tls=None):
        self.script = list(script) or ["ok"]
        self.requests = []
        self.closing = threading.Event()
        self._lock = threading.Lock()
        self._http = _Listener(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        if tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._http.shutdown()
        self._http.server_close()

    def model(self, name="test-model", **options):
        """A `ChatModel` that talks to this server."""
        return ChatModel(name, base_url=f"{self.url}/v1", **options)

    def answer(self, request):
        with self._lock:
            step = self.script[min(len(self.requests), len(self.script) - 1)]
            self.requests.append(request)
        if callable(step):
            step = step(request)
        if isinstance(step, str):
            step = ModelOutput(step)
        if isinstance(step, ModelOutput):
            if request.json.get("stream"):
                return create_event_stream(*step.stream(request.path))
            step = step.body(request.path)
        return step if isinstance(step, Response) else Response(step)


class ClosedPort:
    """A bound loopback port that refuses connections."""

    def __enter__(self):
        self._socket = socket.socket()
        self._socket.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{self._socket.getsockname()[1]}"

    def __exit__(self, *_):
        self._socket.close()


class _Listener(ThreadingHTTPServer):
    request_queue_size = 512


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):  # The client may disconnect at any time.
            super().handle()

    def log_message(self, *_):
        pass

    def _serve(self):
        owner = self.server.owner
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        response = owner.answer(
            Request(self.command, self.path, self.headers, body, self.client_address[1])
        )
        if response.reset or owner.closing.wait(response.delay):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
            self.close_connection = True
            return
        self.send_response(response.status)
        for name, value in {"Content-Type": "application/json", **response.headers}.items():
            self.send_header(name, value)
        if response.chunks is None:
            self._send_body(response.body)
            return
        self.send_header("Connection", "close")
        self.end_headers()
        for chunk in response.chunks:
            self.wfile.write(chunk)
            if owner.closing.wait(response.pause):
                return

    def _send_body(self, body):
        if not isinstance(body, bytes):
            body = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_CONNECT = _serve
