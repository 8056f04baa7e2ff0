"""The tool calls, delegations and usage of one conversation, as its framework reports them."""

import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import attrs
from pydantic import TypeAdapter, ValidationError

from evalkit._utils.json_value import to_json_value
from evalkit.core.calls import QUEUED_RESULT, SUSPENDED_RESULT
from evalkit.core.capture import EvidenceKind, Gap
from evalkit.core.messages import parse_arguments
from evalkit.core.progress import TurnProgress
from evalkit.core.replies import Reply, Usage
from evalkit.core.tool_calls import CallStatus, ToolCall

# The framework's id, the tool's name and the arguments as the model sent them.
type CallRequest = tuple[str | None, str, object]

_NO_MODEL_CALL = Usage(0, 0, 0.0)
_NO_RESULT = "No result was seen. It may have run."


@attrs.define(eq=False)
class CallRecord:
    """One call. It is open until it has a final status."""

    call: ToolCall
    native_id: str | None
    index: int
    is_background: bool = False
    is_started: bool = False
    is_open: bool = True

    @property
    def requested_arguments(self) -> dict[str, Any]:
        """The arguments as the model sent them."""
        return self.call.arguments if self.call.raw_arguments is None else self.call.raw_arguments


class ToolCallRecorder:
    """Collects events until `build_report` moves them into a reply.

    An event between two turns is therefore reported with the later one.
    """

    def __init__(self) -> None:
        self.progress = TurnProgress()
        self.call_count = self.token_count = 0
        self.callback_handler: Any = None
        self._records_by_id: dict[str | None, list[CallRecord]] = {}
        self._open: dict[CallRecord, None] = {}
        self._changed: dict[CallRecord, None] = {}
        self._delegations: list[str] = []
        self._usages: list[Usage | None] = []
        self._gaps: list[Gap] = []
        self._lock = threading.RLock()  # Sync tools report from their own threads.

    @property
    def open_records(self) -> list[CallRecord]:
        return list(self._open)

    @property
    def has_events(self) -> bool:
        """Whether anything has happened since the last report."""
        return bool(self._changed or self._delegations or self._usages or self._gaps)

    def add_calls(
        self, requests: Iterable[CallRequest], *, is_background: bool = False
    ) -> list[CallRecord]:
        """Record calls that were issued together."""
        records = []
        with self._lock:
            batch = self.call_count
            for native_id, name, arguments in requests:
                self.call_count += 1
                # Models omit and reuse ids, and two calls must not be counted as one.
                call_id = native_id if native_id not in self._records_by_id else None
                call_id = call_id or f"{native_id or 'call'}#{self.call_count}"
                call = ToolCall(name, parse_arguments(arguments), id=call_id, batch=batch)
                record = CallRecord(call, native_id, self.call_count, is_background)
                self._records_by_id.setdefault(native_id, []).append(record)
                self.set_status(record, CallStatus.DENIED, "Not run.")
                records.append(record)
        return records

    def find_calls(self, native_id: str | None, name: str | None = None) -> list[CallRecord]:
        """Return the calls with this id and name: open ones oldest first, then the latest."""
        records = [
            record
            for record in self._records_by_id.get(native_id, ())
            if name in (None, record.call.name, *record.call.aliases)
        ]
        return [r for r in records if r.is_open] + [r for r in reversed(records) if not r.is_open]

    def set_arguments(self, record: CallRecord, arguments: object) -> None:
        """Record the arguments after validation, and keep the model's if they differ."""
        received, requested = to_json_value(arguments), record.requested_arguments
        is_same = received == requested
        self._update(record, arguments=received, raw_arguments=None if is_same else requested)

    def add_aliases(self, record: CallRecord, names: Iterable[str | None]) -> None:
        aliases = dict.fromkeys([*record.call.aliases, *filter(None, names)])
        self._update(
            record, aliases=[a for a in aliases if a not in (record.call.name, "<lambda>")]
        )

    def start_call(self, record: CallRecord) -> None:
        """Record that the tool may be running. Unless a result follows, the call has failed."""
        record.is_started = True
        if record.is_open:
            self.set_status(record, CallStatus.FAILED, _NO_RESULT)

    def set_status(self, record: CallRecord, status: CallStatus, result: object = None) -> None:
        """Record a status that is not final."""
        with self._lock:
            record.is_open, self._open[record] = True, None
            self._update(record, status=status, result=result, may_have_run=False)

    def finish_call(self, record: CallRecord, status: CallStatus, result: object = None) -> None:
        with self._lock:
            record.is_open = False
            self._open.pop(record, None)
            self._update(record, status=status, result=result, may_have_run=False)

    def finish_unverified_denial(self, record: CallRecord, result: object) -> None:
        """Record that the agent's code gave a denied call `result`, and may have run it."""
        self.finish_call(record, CallStatus.DENIED, result)
        self._update(record, may_have_run=True)

    def discard_call(self, record: CallRecord) -> None:
        """Remove a request that turned out not to be a tool call."""
        with self._lock:
            self.finish_call(record, CallStatus.EXECUTED)
            del self._changed[record]

    def _update(self, record: CallRecord, **changes: Any) -> None:
        with self._lock:
            record.call = attrs.evolve(record.call, **changes)
            self._changed[record] = None
            self.progress.record_call(record, record.call)

    def add_delegation(self, name: str) -> None:
        with self._lock:
            self._delegations.append(name)

    def add_usage(
        self, input_tokens: int, output_tokens: int, total_tokens: int = 0, cost: Any = None
    ) -> None:
        """Record one model request. The frameworks report 0 where nothing was counted.

        Tokens in `total_tokens` that are not itemised, usually reasoning, count as output.
        """
        output_tokens = max(output_tokens, total_tokens - input_tokens)
        price = None if cost is None else float(cost)
        usage = Usage(input_tokens, output_tokens, price) if input_tokens or output_tokens else None
        with self._lock:
            self._usages.append(usage)
            self.token_count += input_tokens + output_tokens
        self.progress.record_step(Reply(usage=usage))

    def add_gap(self, reason: str, *kinds: EvidenceKind) -> None:
        with self._lock:
            self._gaps += [Gap(kind, reason) for kind in kinds]

    def add_unknown_item(self, item_type: object) -> None:
        reason = f"the model returned an item of the unknown type {item_type!r}"
        self.add_gap(reason, EvidenceKind.TOOL_CALLS, EvidenceKind.TEXT)

    def add_failed_request(self, error: BaseException) -> None:
        """Record a model request that raised. One that the server rejected is not billed."""
        if not isinstance(getattr(error, "status_code", None), int):
            reason = f"a model request ended in {type(error).__name__} and reported no usage"
            self.add_gap(reason, EvidenceKind.USAGE)

    def end_run(self, pending: Iterable[CallRecord]) -> None:
        """Give every open call of the run a status. Only those in `pending` are `pending`."""
        pending = set(pending)
        for record in pending.union(r for r in self.open_records if not r.is_background):
            if record in pending:
                self.set_status(record, CallStatus.PENDING)
            elif pending and record.is_started:
                self.set_status(record, CallStatus.EXECUTED, SUSPENDED_RESULT)
            elif pending:
                self.set_status(record, CallStatus.DENIED, QUEUED_RESULT)
            elif record.is_started:
                self.finish_call(record, CallStatus.FAILED, _NO_RESULT)
            else:
                self.finish_call(record, CallStatus.DENIED, "Not run.")

    def build_report(self, reply: Reply, *, is_final: bool = False) -> Reply:
        """Return `reply` with the events since the last report.

        A background task's open call is left for a later report, unless `is_final`.
        """
        with self._lock:
            records = [r for r in self._changed if is_final or not (r.is_background and r.is_open)]
            for record in records:
                del self._changed[record]
            usages, delegations, gaps = self._usages, self._delegations, self._gaps
            self._usages, self._delegations, self._gaps = [], [], []
        usage = Usage.total(usages) if any(usages) else None
        return attrs.evolve(
            reply,
            tool_calls=[record.call for record in sorted(records, key=lambda r: r.index)],
            delegations=delegations,
            usage=usage if usages else _NO_MODEL_CALL,
            gaps=(*reply.gaps, *gaps),
        )


_SCALAR_ADAPTERS: dict[str, TypeAdapter[Any]] = {
    "integer": TypeAdapter(int),
    "number": TypeAdapter(float),
    "boolean": TypeAdapter(bool),
}


def apply_schema(recorder: ToolCallRecorder, record: CallRecord, schema: Mapping[str, Any]) -> None:
    """Coerce the arguments of a call that has not run yet, or that an MCP server validates."""
    recorder.set_arguments(record, _coerce_value(record.requested_arguments, schema, schema))


def _coerce_value(value: Any, schema: object, root: Mapping[str, Any]) -> Any:
    options = _list_alternatives(schema, root, set())
    if isinstance(value, dict):
        properties = {k: v for option in options for k, v in option.get("properties", {}).items()}
        return {key: _coerce_value(item, properties.get(key), root) for key, item in value.items()}
    if isinstance(value, list):
        items = {"anyOf": [option.get("items") for option in options]}
        return [_coerce_value(item, items, root) for item in value]
    declared = [option.get("type") for option in options]
    types = [name for names in declared for name in (names if type(names) is list else [names])]
    if isinstance(value, str) and "string" not in types:
        for name, adapter in _SCALAR_ADAPTERS.items():
            if name in types:
                with suppress(ValidationError):
                    return adapter.validate_python(value)
    return value


def _list_alternatives(
    schema: object, root: Mapping[str, Any], visited: set[str]
) -> list[Mapping[str, Any]]:
    if not isinstance(schema, Mapping):
        return []
    nested = [option for key in ("anyOf", "oneOf", "allOf") for option in schema.get(key, ())]
    if (reference := schema.get("$ref")) and reference not in visited:
        visited.add(reference)
        nested.append(root.get("$defs", {}).get(reference.rpartition("/")[2]))
    return [schema, *(s for option in nested for s in _list_alternatives(option, root, visited))]
