"""An agent's reply, with its usage. The other parts of a reply are exported from here too."""

import math
from collections.abc import Iterable
from typing import Any

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.records import frozen
from evalkit._utils.validation import (
    format_short_repr,
    parse_names,
    require_count,
    require_type,
)
from evalkit.core import capture
from evalkit.core.attachments import Attachment, parse_attachments
from evalkit.core.capture import EvidenceKind, Gap
from evalkit.core.reasoning import split_reasoning
from evalkit.core.tool_calls import ADDED_FIELD, ToolCall
lazy from evalkit.core.messages import read_reply_fields


@frozen
class Usage:
    """Token counts and cost. An unknown figure is `None`, never 0.

    Attributes:
        input_tokens: Tokens sent to the model.
        output_tokens: Tokens that the model generated.
        cost: The cost in US dollars.

    Raises:
        ConfigError: A figure is negative, infinite or not a number.
    """

    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None

    def __attrs_post_init__(self) -> None:
        for tokens in (self.input_tokens, self.output_tokens):
            if tokens is not None:
                require_count("A number of tokens", tokens, minimum=0)
        cost: object = self.cost
        if cost is not None and not (isinstance(cost, (int, float)) and 0 <= cost < math.inf):
            raise ConfigError(
                f"cost must be a float of 0 or more, or None, not {format_short_repr(cost)}."
            )

    def __scrub__(self, _scrub: object) -> Usage:
        return self  # A token count that equals a numeric secret is a coincidence.

    @property
    def total_tokens(self) -> int | None:
        """The sum of input and output tokens, or `None` if either is unknown."""
        if self.input_tokens is None or self.output_tokens is None:
            return None
        return self.input_tokens + self.output_tokens

    @staticmethod
    def total(parts: Iterable[Usage | None]) -> Usage:
        """Return the sum of `parts`. A figure that is unknown in any part is `None`."""
        usages = [part or UNKNOWN_USAGE for part in parts]
        if len(usages) <= 1:
            return usages[0] if usages else UNKNOWN_USAGE
        columns: list[list[Any]] = [
            [usage.input_tokens for usage in usages],
            [usage.output_tokens for usage in usages],
            [usage.cost for usage in usages],
        ]
        return Usage(*(None if None in column else sum(column) for column in columns))


UNKNOWN_USAGE = Usage()


def _convert_gaps(gaps: Iterable[Gap]) -> tuple[Gap, ...]:
    if not gaps:
        return ()
    fix = "Use ek.Gap(kind, reason)."
    return tuple(dict.fromkeys(require_type("Each of gaps", gap, Gap, fix) for gap in gaps))


def _convert_tool_calls(
    value: Iterable[ToolCall | Iterable[ToolCall]] | None,
) -> tuple[ToolCall, ...] | None:
    if value is None:
        return None
    calls: list[ToolCall] = []
    for item in value:
        if isinstance(item, (list, tuple)):
            batch = len(calls)
            calls += [attrs.evolve(_require_tool_call(call), batch=batch) for call in item]
        else:
            calls.append(_require_tool_call(item))
    return tuple(calls)


def _require_tool_call(item: object) -> ToolCall:
    return require_type("Each of tool_calls", item, ToolCall, "Use ek.ToolCall(name, arguments).")


def _convert_delegations(value: str | Iterable[str] | None) -> tuple[str, ...] | None:
    return None if value is None else parse_names("delegations", value)


def _convert_text(value: str | None) -> str:
    """Accept `None`, which model APIs return as the content of a message that only calls tools."""
    return "" if value is None else value


def _convert_interim(value: Iterable[str]) -> tuple[str, ...]:
    return parse_names("interim", value) if value else ()


@frozen
class Reply:
    """An agent's answer to one turn.

    Omitting `tool_calls`, `delegations` or `usage` means that they were not captured, so checks
    on them are undecided. `[]` means that there were none.

    Attributes:
        text: The final text for the user.
        tool_calls: The calls in order. A nested list holds calls that were issued together.
        delegations: The names of the agents that work was delegated to, in order.
        usage: The tokens and cost of the turn.
        output: Structured output, for a workflow.
        interim: Text for the user from earlier in the turn, between tool calls.
        reasoning: The model's reasoning. It is stored and displayed, but not graded.
        refused: Whether the model signalled a refusal.
        cut_off: Whether the model signalled that its output was truncated.
        gaps: The parts that were captured only partially.
        attachments: The files for the user.

    Raises:
        ConfigError: A field has an invalid type.
    """

    text: str = attrs.field(default="", converter=_convert_text)
    _tool_calls: tuple[ToolCall, ...] | None = attrs.field(
        default=None, converter=_convert_tool_calls, kw_only=True
    )
    _delegations: tuple[str, ...] | None = attrs.field(
        default=None, converter=_convert_delegations, kw_only=True
    )
    _usage: Usage | None = attrs.field(default=None, kw_only=True)
    output: Any = attrs.field(default=None, kw_only=True, hash=False)
    interim: tuple[str, ...] = attrs.field(default=(), converter=_convert_interim, kw_only=True)
    reasoning: str = attrs.field(default="", converter=_convert_text, kw_only=True)
    refused: bool = attrs.field(default=False, kw_only=True)
    cut_off: bool = attrs.field(default=False, kw_only=True)
    gaps: tuple[Gap, ...] = attrs.field(
        default=(), converter=_convert_gaps, kw_only=True, metadata=ADDED_FIELD
    )
    attachments: tuple[Attachment, ...] = attrs.field(
        default=(), converter=parse_attachments, kw_only=True, metadata=ADDED_FIELD
    )

    def __attrs_post_init__(self) -> None:
        require_type("A reply's text", self.text, str, "Structured data goes in output=.")
        if self._usage is not None:
            require_type("A reply's usage", self._usage, Usage)

    @property
    def tool_calls(self) -> tuple[ToolCall, ...] | None:
        """The calls in order, or `None` if they were not captured."""
        self._record_read(EvidenceKind.TOOL_CALLS)
        return self._tool_calls

    @property
    def delegations(self) -> tuple[str, ...] | None:
        """The agents that work was delegated to, or `None` if they were not captured."""
        self._record_read(EvidenceKind.DELEGATIONS)
        return self._delegations

    @property
    def usage(self) -> Usage | None:
        """The tokens and cost, or `None` if they were not captured."""
        self._record_read(EvidenceKind.USAGE)
        return self._usage

    def find_gap(self, kind: EvidenceKind) -> str | None:
        """Return why the part `kind` is partial or absent, or `None` if it is complete."""
        for gap in self.gaps:
            if gap.kind is kind:
                return gap.reason
        match kind:
            case EvidenceKind.TOOL_CALLS if self._tool_calls is None:
                return capture.TOOL_CALLS
            case EvidenceKind.DELEGATIONS if self._delegations is None:
                return capture.DELEGATIONS
            case EvidenceKind.USAGE if self._usage is None:
                return capture.USAGE
        return capture.TRUNCATED if self.cut_off and kind is not EvidenceKind.USAGE else None

    def _record_read(self, kind: EvidenceKind) -> None:
        if capture.uncaptured_reads.get() is not None and (reason := self.find_gap(kind)):
            capture.record_uncaptured_read(reason)

    @classmethod
    def from_messages(cls, messages: Iterable[object], *, usage: Usage | None = None) -> Reply:
        """Build a reply from an OpenAI (chat or Responses) or Anthropic message list.

        Args:
            messages: The messages of one turn, as dicts or the SDK's objects.
            usage: The tokens and cost of the turn.

        Returns:
            A reply whose text is the assistant's last message. A call with no result is `pending`.

        Raises:
            ConfigError: The messages have another format, include none from the assistant, or
                include a tool result without its call.
        """
        return Reply(usage=usage, **read_reply_fields(messages))


class PartialTextReply(Reply):
    """A reply with partial text, as a predicate receives it: a read of the text is recorded.

    It is a subclass so that reading the text of any other reply costs nothing.
    """

    __slots__ = ()

    @classmethod
    def copy_from(cls, reply: Reply) -> Reply:
        return cls(**{field.alias: getattr(reply, field.name) for field in attrs.fields(Reply)})

    def __getattribute__(self, name: str) -> Any:
        if name in ("text", "interim", "output"):
            self._record_read(EvidenceKind.TEXT)
        return super().__getattribute__(name)


def to_reply(answer: object) -> Reply:
    """Convert an agent's return value to a `Reply`, or raise `ConfigError`."""
    if isinstance(answer, str):
        text, _reasoning = split_reasoning(answer)
        if text is answer:
            return Reply(answer)
        # The agent's user sees the whole string, so checks that forbid must read its reasoning.
        return Reply(text, interim=[answer[: len(answer) - len(text)].strip()])
    if isinstance(answer, Reply):
        return answer
    raise ConfigError(
        f"An answer must be a str or an ek.Reply, not {format_short_repr(answer)}. "
        "For structured data, return ek.Reply(output=...)."
    )
