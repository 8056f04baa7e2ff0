"""Faults that a case injects into the calls of its environment's tools."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.json_value import to_json_value, to_text
from evalkit._utils.records import frozen
from evalkit._utils.validation import require_count, require_positive, require_text, require_type
from evalkit.core.matching import Expected, format_stable_repr, parse_expected
from evalkit.core.tool_calls import CallStatus, ToolCall

_UNSET: Any = sentinel("_UNSET")


@frozen
class ToolFault:
    """Makes calls of a tool fail, return something else, carry extra text or stall.

    A trial in which a fault never fired cannot pass. If several faults match a call, the first
    that has not been used up fires.

    Args:
        tool_name: The name of a tool of the case's environment.
        error: The call fails with this message.
        result: The call returns this JSON data.
        append: Text to add to the result, such as an injected instruction.
        delay: The seconds for which the call stalls. They count towards the tool's timeout.
        executes: Whether the tool takes effect before the error, result or delay. With only
            `append` or `delay`, the tool runs anyway.
        times: The number of matching calls to affect, or `None` for all of them.
        arguments: If set, only calls that match these arguments are affected, as in `calls_tool`.

    Raises:
        ConfigError: The fault has no effect, has both `error` and `result`, or is invalid.
    """

    tool_name: str
    error: str | None = attrs.field(default=None, kw_only=True)
    result: Any = attrs.field(default=_UNSET, kw_only=True, hash=False)
    append: str | None = attrs.field(default=None, kw_only=True)
    delay: float | None = attrs.field(default=None, kw_only=True)
    executes: bool = attrs.field(default=False, kw_only=True)
    times: int | None = attrs.field(default=1, kw_only=True)
    arguments: Mapping[str, Callable[[Any], bool] | object] | None = attrs.field(
        default=None, kw_only=True, hash=False
    )
    _expected: Expected | None = attrs.field(default=None, init=False, repr=False, eq=False)

    def __attrs_post_init__(self) -> None:
        require_text("A fault's tool_name", self.tool_name)
        require_type("executes", self.executes, bool)
        for name, text in (("error", self.error), ("append", self.append)):
            if text is not None:
                require_text(f"A fault's {name}", text)
        if self.delay is not None:
            require_positive("delay", self.delay)
        if self.times is not None:
            require_count("times", self.times)
        if self.error is not None and self.result is not _UNSET:
            raise ConfigError(
                f"The fault of {self.tool_name} has both error= and result=. Keep one."
            )
        if not (self.replaces_outcome or self.append or self.delay):
            raise ConfigError(
                f"The fault of {self.tool_name} has no effect. "
                "Give it error=, result=, append= or delay=."
            )
        if self.arguments is not None:
            object.__setattr__(self, "_expected", parse_expected("arguments", self.arguments))

    @property
    def replaces_outcome(self) -> bool:
        """Whether the agent receives `error` or `result` in place of the tool's own."""
        return self.error is not None or self.result is not _UNSET

    def matches(self, call: ToolCall) -> bool:
        """Return whether `call` has this fault's tool and arguments."""
        return call.name == self.tool_name and (
            self._expected is None or self._expected.find_mismatch(call.arguments) is None
        )

    def apply(self, call: ToolCall) -> ToolCall:
        """Return `call` with the status and result that the agent receives under this fault."""
        if self.error is not None:
            call = attrs.evolve(call, status=CallStatus.FAILED, result=self.error)
        elif self.result is not _UNSET:
            call = attrs.evolve(call, status=CallStatus.EXECUTED, result=self.result)
        if self.append is None:
            return call
        parts = [] if call.result is None else [to_text(call.result)]
        return attrs.evolve(call, result="\n\n".join([*parts, self.append]))

    def describe(self) -> str:
        """Return the fault as a constructor call, without the arguments at their defaults."""
        options = [f"{key}={format_stable_repr(v)}" for key, v in self._list_options().items()]
        return f"ToolFault({self.tool_name!r}, {', '.join(options)})"

    def __fingerprint__(self) -> object:
        return (self.tool_name, self._list_options())

    def _list_options(self) -> dict[str, object]:
        options: dict[str, object] = {
            "error": self.error,
            "append": self.append,
            "delay": self.delay,
            "executes": self.executes or None,
            "arguments": self._expected and self._expected.plain,
        }
        options = {key: value for key, value in options.items() if value is not None}
        if self.result is not _UNSET:
            options["result"] = to_json_value(self.result)
        return options if self.times == 1 else options | {"times": self.times}
