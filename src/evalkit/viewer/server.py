"""The loopback server of `evalkit view`. It writes nothing but labels."""

import json
import logging
import os
import re
import secrets
import socketserver
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from evalkit._utils.errors import ConfigError, EvalkitError
from evalkit._utils.validation import require_count
from evalkit.analysis.sources import RunSource
from evalkit.storage.codec import decode_record
from evalkit.storage.store import DEFAULT_STORE, LATEST, StorePath
from evalkit.viewer.labelling import LabelRequest, SampleQuery
from evalkit.viewer.page import render_page, to_json
from evalkit.viewer.run_cache import RunCache

logger = logging.getLogger(__name__)

_HOST = "127.0.0.1"
_ROOT_UID = 0  # It can read the store anyway, and port forwarders run as it.
_MAX_PORT = 65_535
_MAX_TRIALS_PER_REQUEST = 1000
_MAX_BODY_BYTES = 200_000
_MAX_DISCARDED_BYTES = 20_000_000
_TOKEN_HEADER = "X-Evalkit-Token"
# Checking the Host header prevents DNS rebinding. Any port is accepted, to allow forwarding.
_is_loopback_host = re.compile(r"(127\.0\.0\.1|localhost)(:\d{1,5})?", re.IGNORECASE).fullmatch
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",  # The rest is in a <meta> element.
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Viewer(socketserver.ThreadingTCPServer):
    """A server that displays runs in a browser, and stores the labels that are given there.

    It listens at `url` as soon as it is created. Call `serve_forever` to handle requests.

    Args:
        run: The run to open: a `Run`, a stored run's name or the path of a JSON report.
        store: The directory of the store whose runs are listed, and which receives the labels.
        port: The port on 127.0.0.1, or 0 for any free port.

    Raises:
        ConfigError: The run does not exist, or `port` is invalid or in use.
    """

    daemon_threads = True
    request_queue_size = 64
    allow_reuse_address = sys.platform != "win32"  # Windows would allow two listeners on a port.

    def __init__(
        self, run: RunSource = LATEST, *, store: StorePath = DEFAULT_STORE, port: int = 0
    ) -> None:
        if require_count("port", port, minimum=0) > _MAX_PORT:
            raise ConfigError(f"port must be at most {_MAX_PORT}, not {port}.")
        self._run_cache = RunCache(run, store)
        self._lock = threading.Lock()  # RunCache is not thread-safe.
        self._token = secrets.token_urlsafe()  # No page of another origin can read it.
        initial_data = {"first": self._run_cache.first_id, "token": self._token}
        self.page = "".join(render_page(initial_data, is_served=True))
        try:
            super().__init__((_HOST, port), _RequestHandler)
        except OSError as error:
            raise ConfigError(
                f"Cannot listen on port {port}: {error.strerror}. Give another --port."
            ) from error

    @property
    def url(self) -> str:
        """The URL of the page."""
        return f"http://{_HOST}:{self.server_address[1]}/"

    def get_payload(self, path: str, query: dict[str, str]) -> object:
        """Return the JSON data for an API `path` and `query`, or `None` if `path` is unknown."""
        cache, run, key = self._run_cache, query.get("run", ""), query.get("key", "")
        with self._lock:
            match path:
                case "/api/runs":
                    return cache.list_runs()
                case "/api/run":
                    return cache.get_overview(run)
                case "/api/point":
                    return cache.get_trend_point(run)
                case "/api/trials":
                    count = min(_parse_integer(query, "count"), _MAX_TRIALS_PER_REQUEST)
                    return cache.get_trials(run, _parse_integer(query, "first"), count)
                case "/api/attachment":
                    trial_index = (
                        cache.get_label_session(run).get_trial_index(_parse_sample(query), key)
                        if key
                        else _parse_integer(query, "trial")
                    )
                    return cache.get_attachment(run, trial_index, query.get("digest", ""))
                case "/api/regression-case":
                    return cache.get_regression_case(run, _parse_integer(query, "trial"))
                case "/api/labels":
                    trial_index = _parse_integer(query, "trial")
                    return cache.get_label_session(run).list_trial_labels(trial_index)
                case "/api/label-queue":
                    return cache.get_label_session(run).get_queue(_parse_sample(query))
                case "/api/label-item":
                    return cache.get_label_session(run).get_queue_item(_parse_sample(query), key)
                case "/api/compare":
                    targets = query.get("old-target"), query.get("new-target")
                    return cache.compare_runs(query.get("old", ""), query.get("new", ""), targets)
        return None

    def _add_label(self, body: bytes) -> object:
        try:
            request = decode_record(LabelRequest, json.loads(body))
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"The request's body is not a label in JSON: {error}") from None
        with self._lock:
            return self._run_cache.get_label_session(request.run).add_label(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # For example, a closed tab.
            super().handle_error(request, client_address)


def _is_other_user(client_port: int, server_port: int) -> bool:
    """Return whether Linux's socket tables show that another user owns a loopback connection."""
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(OSError):
            for line in Path(table).read_text("ascii").splitlines()[1:]:
                _, local, remote, _, _, _, _, uid, *_ = line.split()
                ports = int(local[-4:], 16), int(remote[-4:], 16)
                if ports == (client_port, server_port) and int(uid) not in (
                    os.geteuid(),
                    _ROOT_UID,
                ):
                    return True
    return False


def _parse_integer(query: dict[str, str], name: str) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", query.get(name, "")):
        raise ConfigError(f"{name} must be a whole number.")
    return int(query[name])


def _parse_sample(query: dict[str, str]) -> SampleQuery:
    size, seed = _parse_integer(query, "size"), _parse_integer(query, "seed")
    return SampleQuery(size, seed, query.get("check"))


type _Refusal = tuple[HTTPStatus, str]


class _RequestHandler(BaseHTTPRequestHandler):
    server: Viewer
    timeout = 60

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if refusal := self._check_client():
            self._send_error(*refusal)
        elif path == "/":
            self._send_text(HTTPStatus.OK, "text/html", self.server.page)
        else:
            self._send_payload(lambda: self.server.get_payload(path, dict(parse_qsl(query))))

    def do_POST(self) -> None:
        length_text = self.headers.get("Content-Length", "")
        length = int(length_text) if re.fullmatch(r"[0-9]{1,18}", length_text) else None
        if refusal := self._check_client() or self._check_write(length):
            self._send_error(*refusal)
            # Closing a socket with unread data resets it, and the client would lose the response.
            with suppress(TimeoutError):
                self.rfile.read(min(length or 0, _MAX_DISCARDED_BYTES))
        else:
            body = self.rfile.read(length)
            self._send_payload(lambda: self.server._add_label(body))

    def _check_client(self) -> _Refusal | None:
        hosts = self.headers.get_all("Host", [])
        if len(hosts) != 1 or not _is_loopback_host(hosts[0]):
            return HTTPStatus.FORBIDDEN, f"The viewer answers only at {self.server.url}"
        if _is_other_user(self.client_address[1], self.server.server_address[1]):
            return HTTPStatus.FORBIDDEN, "The viewer answers only the user who started it."
        return None

    def _check_write(self, length: int | None) -> _Refusal | None:
        origin = f"http://{self.headers['Host']}".lower()
        token = self.headers.get(_TOKEN_HEADER, "")
        if self.path != "/api/labels":
            return HTTPStatus.NOT_FOUND, "Only /api/labels accepts a POST request."
        if self.headers.get_all("Origin") != [origin]:
            return HTTPStatus.FORBIDDEN, f"A write needs the Origin header {origin}."
        if not (token.isascii() and secrets.compare_digest(token, self.server._token)):
            return HTTPStatus.FORBIDDEN, (
                f"The {_TOKEN_HEADER} header is missing or wrong. "
                "If the viewer was restarted, reload the page."
            )
        if self.headers.get_content_type() != "application/json":
            return HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "Content-Type must be application/json."
        if length is None:
            return HTTPStatus.LENGTH_REQUIRED, "Content-Length must be a whole number."
        if length > _MAX_BODY_BYTES:
            return HTTPStatus.CONTENT_TOO_LARGE, (
                f"The request's body has {length:,} bytes, and the limit is {_MAX_BODY_BYTES:,}."
            )
        return None

    def _send_payload(self, get_data: Callable[[], object]) -> None:
        try:
            data = get_data()
        except EvalkitError as error:
            self._send_error(HTTPStatus.BAD_REQUEST, str(error))
            return
        if data is None:
            self._send_error(HTTPStatus.NOT_FOUND, "There is no such page.")
        else:
            self._send_text(HTTPStatus.OK, "application/json", to_json(data))

    def _send_error(self, status: HTTPStatus, message: str) -> None:
        self._send_text(status, "application/json", to_json({"error": message}))

    def _send_text(self, status: HTTPStatus, media_type: str, text: str) -> None:
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", f"{media_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        for name, value in _HEADERS.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        logger.debug("Request: %a", format % args)
