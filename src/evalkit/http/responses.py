"""HTTP responses, server-sent events, bounded JSON parsing and request failures."""

import json
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import attrs
lazy import httpx
lazy from httpx_sse import EventSource

from evalkit._utils.errors import EvalkitError
from evalkit._utils.json_value import MAX_DEPTH
from evalkit._utils.records import frozen

MIB = 2**20
MAX_REPLY_BYTES = 16 * MIB
# A model's stream uses about 300 bytes per token.
MAX_STREAM_BYTES = 64 * MIB
# A stream has three lines per token. Without this limit, a stream of blank lines would take
# seconds and a gigabyte to read.
MAX_STREAM_LINES = 1_000_000
# Each list or object takes up to 200 bytes once parsed, and as few as 3 on the wire.
MAX_BRACKETS = 1_000_000
# Reading data of the wrong shape raises one of these. ConfigError is a ValueError.
SHAPE_ERRORS = (LookupError, TypeError, AttributeError, ValueError)


@attrs.define(eq=False)
class RequestFailure(EvalkitError):
    """A failed attempt to send a request or to read its response.

    Attributes:
        summary: A phrase that follows the server's name in a message, such as "answered 503".
        detail: The server's own text, which may contain credentials.
        fix: Advice for the user.
        is_transient: Whether a retry may succeed.
        is_unsent: Whether it is certain that the request was not sent.
        is_fatal: Whether every other request would fail too.
        retry_after: The delay in seconds that the server requested.
    """

    summary: str
    detail: str = attrs.field(default="", repr=False)
    fix: str = ""
    status: int | None = None
    is_transient: bool = False
    is_unsent: bool = False
    is_fatal: bool = False
    retry_after: float | None = None

    def __str__(self) -> str:
        return f"The server {self.summary}."


@frozen
class ServerEvent:
    """One server-sent event.

    Attributes:
        event: The event's name, or "message" if it has none.
        data: The event's data lines, joined.
    """

    event: str
    data: str

    def json(self) -> Any:
        """Return `data` parsed as JSON, or raise `EvalkitError` if it is invalid."""
        return parse_json(self.data)


@frozen
class HttpResponse:
    """A complete HTTP response.

    Attributes:
        status_code: The HTTP status.
        headers: The headers. Names are case-insensitive.
        content: The decompressed body.
    """

    status_code: int
    headers: Mapping[str, str] = attrs.field(repr=False)
    content: bytes = attrs.field(repr=False)

    @property
    def text(self) -> str:
        """The body decoded as UTF-8."""
        return self.content.decode("utf-8-sig", errors="replace")

    @property
    def is_stream(self) -> bool:
        """Whether the content type is that of an event stream."""
        return "text/event-stream" in self.headers.get("Content-Type", "")

    def json(self) -> Any:
        """Return the body parsed as JSON, or raise `EvalkitError` if it is invalid."""
        return parse_json(self.text)

    def events(self) -> list[ServerEvent]:
        """Return the server-sent events that have data, in order.

        Raises:
            EvalkitError: If the stream exceeds the line limit.
        """
        return list(iterate_events(self.content))


def iterate_events(content: bytes) -> Iterator[ServerEvent]:
    """Like `HttpResponse.events`, without holding a second copy of the stream."""
    if max(map(content.count, b"\r\n")) > MAX_STREAM_LINES:
        raise RequestFailure(
            f"sent more than the limit of {MAX_STREAM_LINES:,} lines in one stream"
        )
    # Some servers omit the blank line that ends the last event.
    chunks = (content[start : start + MIB] for start in range(0, len(content), MIB))
    response = httpx.Response(
        200,
        headers={"Content-Type": "text/event-stream"},
        content=chain(chunks, [b"\n\n"]),
        default_encoding="utf-8-sig",
    )
    return (ServerEvent(e.event, e.data) for e in EventSource(response).iter_sse() if e.data)


class InvalidJson(RequestFailure):
    """Text that is not valid JSON, as opposed to JSON that exceeds a limit."""


def parse_json(text: str) -> Any:
    """Parse `text`, or raise `RequestFailure` if it is invalid, too large or too deep."""
    bracket_count = text.count("[") + text.count("{")
    if bracket_count > MAX_BRACKETS:
        raise RequestFailure(
            f"sent more than the limit of {MAX_BRACKETS:,} opening brackets in its JSON"
        )
    try:
        value = json.loads(text)
    except RecursionError:
        pass
    except ValueError:
        summary = "sent a body that is not JSON" if text.strip() else "sent an empty body"
        raise InvalidJson(summary, text) from None
    else:
        if bracket_count <= MAX_DEPTH or not _is_too_deep(value):
            return value
    raise RequestFailure(f"sent JSON that is nested more than {MAX_DEPTH} levels deep")


def _is_too_deep(value: object) -> bool:
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        items = (i for node in level for i in (node.values() if type(node) is dict else node))
        level = [item for item in items if type(item) in (dict, list)]
    return bool(level)


def extract_error_text(error: object) -> str:
    """Return the message in an error body, in any of the common layouts."""
    if isinstance(error, list) and len(error) == 1:
        error = error[0]
    if isinstance(error, dict):
        error = error.get("error") or error
    if not isinstance(error, dict):
        return str(error)
    message = error.get("message") or error.get("detail") or error
    code = error.get("code") if isinstance(error.get("code"), str) else error.get("type")
    metadata = error.get("metadata")
    upstream = metadata.get("raw") if isinstance(metadata, dict) else None
    return " ".join([str(message), *(f"({note})" for note in (code, upstream) if note)])
