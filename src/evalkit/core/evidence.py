"""The graded view of a ledger that checks receive, and a workflow's validated output."""

import json
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, Self
lazy from dataclasses import is_dataclass

lazy from pydantic import TypeAdapter, ValidationError

from evalkit._utils.errors import GradingRefused, RefusalReason
from evalkit._utils.json_value import to_json_value
from evalkit._utils.records import frozen
from evalkit._utils.text import format_count, strip_code_fence
from evalkit._utils.validation import format_validation_error
from evalkit.core import capture
from evalkit.core.calls import CallHistory, trace_calls
from evalkit.core.capture import EvidenceKind
from evalkit.core.events import EnvironmentOpened, StateCaptured
from evalkit.core.ledger import Ledger, Replied
from evalkit.core.replies import Reply, Usage
from evalkit.core.state import State
from evalkit.core.tool_calls import ToolCall

UNSEARCHED_ATTACHMENT = "the reply has an attachment, which a text check cannot see into"


@frozen
class Evidence:
    """The graded part of a trial.

    Attributes:
        ledger: The complete record, including set-up.
        responses: The graded replies to messages that addressed the agent.
        positions: The ledger indexes of all graded replies, including those to bystanders.
    """

    ledger: Ledger
    responses: tuple[Reply, ...]
    positions: tuple[int, ...]

    response_count: ClassVar[int | None] = None

    @classmethod
    def from_ledger(cls, ledger: Ledger, *extra: Any) -> Self:
        """Return the evidence in `ledger`. `extra` are the fields that a subclass adds.

        Raises:
            GradingRefused: The episode failed, or has the wrong number of graded responses.
        """
        if ledger.failure is not None:
            raise GradingRefused(ledger.failure.reason, ledger.failure.detail)
        responses = ledger.responses
        if not responses or cls.response_count not in (None, len(responses)):
            expected = cls.response_count or "at least 1"
            raise GradingRefused(
                RefusalReason.RESPONSE_COUNT,
                f"got {format_count(len(responses), 'graded response')}, "
                f"and the grader takes {expected}",
            )
        positions = [p for p, e in enumerate(ledger.entries) if isinstance(e, Replied) and e.graded]
        return cls(ledger, responses, tuple(positions), *extra)

    @property
    def final(self) -> Reply:
        """The last graded response."""
        return self.responses[-1]

    @property
    def entries(self) -> list[Replied]:
        """The ledger entry of each graded reply, including those to bystanders."""
        entries = self.ledger.entries
        return [entry for p in self.positions if isinstance(entry := entries[p], Replied)]

    @property
    def call_histories(self) -> list[CallHistory]:
        """The history of each captured call, even if other calls were not captured."""
        return trace_calls(self.ledger, frozenset(self.positions))

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """Each call once, at its latest status. If partial or absent, the check is undecided."""
        self._require_complete(EvidenceKind.TOOL_CALLS)
        # Tracing also reads the set-up turns, whose gaps must not count.
        token = capture.uncaptured_reads.set(None)
        try:
            return tuple(history.call for history in self.call_histories)
        finally:
            capture.uncaptured_reads.reset(token)

    @property
    def delegations(self) -> tuple[str, ...]:
        """The delegates, in order. If partial or absent, the check is undecided."""
        self._require_complete(EvidenceKind.DELEGATIONS)
        return tuple(name for entry in self.entries for name in entry.reply.delegations or ())

    @property
    def usage(self) -> Usage:
        """The total of the graded replies."""
        return Usage.total([entry.reply.usage for entry in self.entries])

    @property
    def state(self) -> State:
        """The environment's state. If it was not captured, the check is undecided."""
        for event in self.ledger.events:
            if isinstance(event, StateCaptured):
                if event.gap is not None:
                    raise capture.NotCaptured(event.gap)
                return State(event.before, event.changes)
        raise capture.NotCaptured(
            "no state was captured; give the case an environment= with a world or a snapshot="
        )

    def find_call_gap(self, tools: Collection[str]) -> str | None:
        """Return why the calls of `tools` are partial or absent, or else `None`.

        The calls of an environment's tools are complete, whatever the agent reported.
        """
        gap = self.find_gap(EvidenceKind.TOOL_CALLS)
        for event in self.ledger.events if gap and tools else ():
            if isinstance(event, EnvironmentOpened) and set(tools) <= set(event.tools):
                return None
        return gap

    def find_gap(self, *kinds: EvidenceKind) -> str | None:
        """Return why one of `kinds` is partial or absent in a graded reply, or else `None`."""
        for entry in self.entries:
            for kind in kinds:
                if reason := entry.reply.find_gap(kind):
                    return reason
        return None

    def find_search_gap(self) -> str | None:
        """Return why a search of the graded replies' text cannot show that a text is absent."""
        for entry in self.entries:
            if entry.reply.attachments:
                return UNSEARCHED_ATTACHMENT
        return self.find_gap(EvidenceKind.TEXT)

    def _require_complete(self, kind: EvidenceKind) -> None:
        if reason := self.find_gap(kind):
            raise capture.NotCaptured(reason)

    def select_response(self, index: int) -> OneResponse:
        """Return the evidence of `responses[index]` alone."""
        addressed = [p for p in self.positions if self.ledger.entries[p].addressed]
        return OneResponse(self.ledger, (self.responses[index],), (addressed[index],))


class OneResponse(Evidence):
    """Evidence with exactly one graded response."""

    __slots__ = ()
    response_count = 1


class TwoResponses(Evidence):
    """Evidence with exactly two graded responses."""

    __slots__ = ()
    response_count = 2

    @property
    def first(self) -> Reply:
        """The first graded response."""
        return self.responses[0]


class ManyResponses(Evidence):
    """Evidence with any number of graded responses."""

    __slots__ = ()


@frozen
class Output[M](Evidence):
    """Evidence of a workflow.

    Attributes:
        problem: Why the output is invalid, or `None` if it is valid.
    """

    _value: M | None
    problem: str | None

    response_count = 1

    @classmethod
    def from_validated_ledger(cls, ledger: Ledger, model: type[M]) -> Output[M]:
        """Return the evidence in `ledger`, with its output validated as `model`.

        The output is the reply's `output` or, without one, the JSON in its text.

        Raises:
            GradingRefused: The episode failed, or does not have exactly one graded response.
        """
        reply = cls.from_ledger(ledger, None, None).final
        # A dataclass is not validated when it is created, and a TypedDict has no instances.
        if model in type(reply.output).__mro__ and not is_dataclass(model):
            return cls.from_ledger(ledger, reply.output, None)
        if (value := rebuild_output(reply.output, model)) is not None:
            return cls.from_ledger(ledger, value, None)
        if reply.output is None:
            text = strip_code_fence(reply.text)
        else:
            text = json.dumps(to_json_value(reply.output))
        try:
            value = TypeAdapter(model).validate_json(text.encode(errors="backslashreplace"))
        except ValidationError as error:
            problems = format_validation_error(error, limit=5, root="output")
            return cls.from_ledger(ledger, None, f"not a valid {model.__name__}: {problems}")
        return cls.from_ledger(ledger, value, None)

    @property
    def value(self) -> M:
        """The validated output. If there is none, the check is undecided and the grade fails."""
        if self._value is None:
            raise capture.NotCaptured("there is no valid output to look at")
        return self._value


class StoredOutput(dict[str, Any]):
    """The JSON form of a pydantic model: by alias, with computed fields.

    The model may be unable to validate that form, so `fields` has its input form, by field name.
    """

    fields: dict[str, Any]

    @classmethod
    def from_fields(cls, serialized: dict[str, Any], fields: dict[str, Any]) -> StoredOutput:
        stored = cls(serialized)
        stored.fields = fields
        return stored

    def __scrub__(self, scrub: Callable[[Any], Any]) -> StoredOutput:
        return self.from_fields(scrub(dict(self)), scrub(self.fields))


def get_output_fields(output: object) -> dict[str, Any] | None:
    """Return a live or stored model's fields by name, or `None` for any other value."""
    if isinstance(output, StoredOutput):
        return output.fields
    if hasattr(output, "__pydantic_serializer__"):
        dump = partial(output.__pydantic_serializer__.to_python, by_alias=False, mode="json")
        # pydantic cannot serialize the fields that `to_json_value` converts to a repr.
        with suppress(ValueError):
            with_computed, round_trip = dump(output), dump(output, round_trip=True)
            if isinstance(with_computed, dict) and isinstance(round_trip, dict):
                return to_json_value(with_computed | round_trip)  # type: ignore[no-any-return]
    return None


def rebuild_output[M](output: object, model: type[M]) -> M | None:
    """Return a `model` with the fields of `output`, or `None` if its JSON form would differ."""
    if (fields := get_output_fields(output)) is None:
        return None
    computed = getattr(getattr(model, "__pydantic_decorators__", None), "computed_fields", ())
    input_fields = {name: item for name, item in fields.items() if name not in computed}
    try:
        value = TypeAdapter(model).validate_json(
            json.dumps(input_fields), by_alias=False, by_name=True
        )
    except ValidationError:
        return None
    serialized, reserialized = to_json_value(output), to_json_value(value)
    is_same = (
        type(serialized) is type(reserialized) is dict
        and serialized.items() <= reserialized.items()
    )
    return value if is_same else None


def is_round_trip_equal(output: object) -> bool:
    """Return whether `output` is equal to the model that is rebuilt from its stored form."""
    try:
        return isinstance(output, StoredOutput) or bool(
            rebuild_output(output, type(output)) == output
        )
    except Exception:  # The user's validators and `__eq__` run here.
        return False
