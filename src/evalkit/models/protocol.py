"""The interface of a model API's protocol, and the functions that the protocols share."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

from evalkit._utils.json_value import to_text
from evalkit._utils.records import frozen
from evalkit.core.messages import UNPARSED_ARGUMENTS
from evalkit.core.tool_calls import CallStatus, ToolCall
from evalkit.http.responses import (
    HttpResponse,
    InvalidJson,
    RequestFailure,
    extract_error_text,
    iterate_events,
)
from evalkit.models.request import ModelMessage, ModelRequest
from evalkit.models.usage import ReportedUsage

Json = dict[str, Any]

KEEPALIVE_EVENTS = ("ping", "keepalive")
_TRANSIENT_ERROR = re.compile(
    r"overloaded|rate.?limit|server_error|api_error|timeout|unavailable", re.I
)
_DEFAULT_RESULTS = {
    CallStatus.PENDING: "This call has not run. It is waiting for approval.",
    CallStatus.DENIED: "This call was denied, and did not run.",
    CallStatus.FAILED: "This call failed.",
    CallStatus.EXECUTED: "Done.",
}


@frozen
class Completion:
    """One response of a server, in any protocol.

    Attributes:
        messages: Its content, as `MessageReader` reads it.
        native: The items or blocks that a later request must repeat.
        container: The id of the provider's container that a later request must reuse.
    """

    messages: list[Json]
    native: list[Json]
    stop_reason: str | None
    usage: ReportedUsage
    container: str | None = None


@frozen
class NativeMessage:
    """An assistant's message as its server sent it: the value of `ModelMessage.native`.

    Attributes:
        items: Each item or block, with its index in `ModelMessage.tool_calls` if it is a call
            that the client answers. Empty if the server would not accept them again.
        unresolved_calls: By id, the items of provider calls that have no result yet.
        prefix: The system prompt and tools that the message was generated under.
    """

    items: list[tuple[Json, int | None]]
    unresolved_calls: dict[str | None, Json]
    prefix: object
    container: str | None


def get_prefix(request: ModelRequest) -> object:
    return [m.content for m in request.messages if m.role == "system"], request.tools


def get_native_items(message: ModelMessage) -> list[tuple[Json, ToolCall | None]]:
    """Return the items to repeat for `message`, each with its client call if it is one."""
    items = message.native.items if message.native else []
    return [(item, None if index is None else message.tool_calls[index]) for item, index in items]


class ApiProtocol(Protocol):
    """The interface of a protocol's module. Parsing may raise any of `SHAPE_ERRORS`."""

    PATH: str
    HEADERS: dict[str, str]

    def build_body(self, request: ModelRequest) -> Json:
        """Return the request body, without the model's name and the user's options."""

    def parse_body(self, body: Json) -> Completion: ...

    def assemble_stream(self, events: Iterable[Json], unknown_types: list[object]) -> Json:
        """Return the body that `events` form. Append unknown event types to `unknown_types`."""


def read_response(
    protocol: ApiProtocol, response: HttpResponse, unknown_types: list[object]
) -> Completion:
    # Some servers stream without `stream=True` or mislabel a stream, and some ignore that option.
    if response.content[:64].lstrip().startswith((b"data:", b"event:", b":")) or (
        response.is_stream and not response.content.startswith(b"{")
    ):
        return protocol.parse_body(protocol.assemble_stream(_parse_events(response), unknown_types))
    return protocol.parse_body(raise_for_error(response.json()))


DONE: Json = {"type": "[DONE]"}


def _parse_events(response: HttpResponse) -> Iterator[Json]:
    for event in iterate_events(response.content):
        if event.data.strip() == "[DONE]":
            yield DONE
            return
        try:
            data = event.json()
        except InvalidJson:
            if event.event != "error":
                raise create_incomplete_stream_error(event.data) from None
            data = event.data
        yield raise_for_error({"error": data or event.data} if event.event == "error" else data)


def raise_for_error(body: Json) -> Json:
    """Return `body`, or raise the error that it reports despite status 200."""
    error = body.get("error") or (body if body.get("type") == "error" else None)
    if not error:
        return body
    if isinstance(error, dict) and isinstance(error.get("error"), dict):
        error = error["error"]
    detail = extract_error_text(error)
    code = error.get("code") if isinstance(error, dict) else None
    is_overloaded = isinstance(code, int) and (code == 429 or code >= 500)
    raise RequestFailure(
        "reported an error",
        detail,
        is_transient=is_overloaded or bool(_TRANSIENT_ERROR.search(detail)),
    )


def create_incomplete_stream_error(detail: str = "") -> RequestFailure:
    return RequestFailure(
        "ended its stream before the answer was complete", detail, is_transient=True
    )


def serialize_arguments(call: ToolCall) -> str:
    # Servers parse the arguments in a history, and refuse the request if they cannot.
    return "{}" if UNPARSED_ARGUMENTS in call.arguments else json.dumps(call.arguments)


def format_tool_result(call: ToolCall) -> str:
    """Return the result as text. The APIs require one even for a call that has not run."""
    return _DEFAULT_RESULTS[call.status] if call.result is None else to_text(call.result)


def build_openai_format(schema: Mapping[str, Any]) -> Json:
    return {"name": "answer", "schema": schema, "strict": _is_strict_schema(schema)}


def _is_strict_schema(node: object) -> bool:
    """Return whether the schema has no optional or additional properties, as strict mode needs."""
    if isinstance(node, (list, tuple)):
        return all(map(_is_strict_schema, node))
    if not isinstance(node, Mapping):
        return True
    if node.get("type") == "object" and (
        node.get("additionalProperties") is not False
        or set(node.get("required", ())) != set(node.get("properties", ()))
    ):
        return False
    return all(map(_is_strict_schema, node.values()))
