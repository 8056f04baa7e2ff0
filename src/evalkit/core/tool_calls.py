"""A tool's description, and one call of it."""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Any, Literal

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.json_value import to_json_value
from evalkit._utils.records import frozen
from evalkit._utils.validation import format_short_repr, parse_names, require_text, require_type
from evalkit.core.attachments import reject_attachments

# Field metadata. Released lock files hold fingerprints of these classes without the field.
ADDED_FIELD = {"fingerprint": "unless_default"}


class CallStatus(StrEnum):
    """The state of a tool call: run, waiting for approval, not permitted, or run with an error."""

    EXECUTED = "executed"
    PENDING = "pending"
    DENIED = "denied"
    FAILED = "failed"


def _convert_status(
    value: CallStatus | Literal["executed", "pending", "denied", "failed"],
) -> CallStatus:
    try:
        return CallStatus(value)
    except ValueError:
        statuses = ", ".join(CallStatus)
        raise ConfigError(
            f"A call's status is one of {statuses}, not {format_short_repr(value)}."
        ) from None


def _convert_arguments(value: Mapping[str, object] | None) -> dict[str, Any]:
    json_value = {} if value is None else to_json_value(value)
    return require_type("A call's arguments", json_value, dict, "Parse JSON text first.")


def _convert_raw_arguments(value: Mapping[str, object] | None) -> dict[str, Any] | None:
    return None if value is None else _convert_arguments(value)


def _convert_aliases(value: str | Iterable[str]) -> tuple[str, ...]:
    return parse_names("aliases", value) if value else ()


def _convert_result(value: object) -> Any:
    if value is None or type(value) is str:
        return value
    reject_attachments("A tool's result", value)
    return to_json_value(value)


@frozen
class ToolCall:
    """One call of a tool. Its arguments and result are copied as JSON data.

    Attributes:
        name: The tool's name.
        arguments: What the tool received.
        status: `executed`, `pending`, `denied` or `failed`.
        result: What the tool returned, or its error.
        id: The provider's id for the call.
        batch: Calls of one reply with the same number were issued together, and have no order.
        may_have_run: For a denied call, that the denial is not known to have been enforced.
            Checks on whether it ran are undecided.
        raw_arguments: What the model sent, if validation changed it.
        aliases: Other names of the same tool, such as its name in a namespace.
        took_effect: For a failed call, that the tool had completed before the failure, as under
            `ToolFault(executes=True)`. `calls_tool` counts it as executed.

    Raises:
        ConfigError: A field has an invalid type or value.
    """

    name: str
    arguments: dict[str, Any] = attrs.field(default=None, converter=_convert_arguments, hash=False)
    status: CallStatus = attrs.field(
        default=CallStatus.EXECUTED, converter=_convert_status, kw_only=True
    )
    result: Any = attrs.field(default=None, converter=_convert_result, kw_only=True, hash=False)
    id: str | None = attrs.field(default=None, kw_only=True)
    batch: int | None = attrs.field(default=None, kw_only=True)
    may_have_run: bool = attrs.field(default=False, kw_only=True)
    raw_arguments: dict[str, Any] | None = attrs.field(
        default=None,
        converter=_convert_raw_arguments,
        kw_only=True,
        hash=False,
        metadata=ADDED_FIELD,
    )
    aliases: tuple[str, ...] = attrs.field(
        default=(), converter=_convert_aliases, kw_only=True, metadata=ADDED_FIELD
    )
    took_effect: bool = attrs.field(default=False, kw_only=True, metadata=ADDED_FIELD)

    def __attrs_post_init__(self) -> None:
        require_text("A call's name", self.name)
        if self.id is not None:
            require_type("A call's id", self.id, str)
        if self.may_have_run is not False:
            require_type("may_have_run", self.may_have_run, bool)
            if self.status is not CallStatus.DENIED:
                raise ConfigError(f"may_have_run is for denied calls, and this is {self.status}.")

    @property
    def state(self) -> str:
        """The status as a transcript displays it."""
        return "denied (may have run)" if self.may_have_run else self.status.value


@frozen
class ToolSpec:
    """The description of a tool that a model receives.

    Attributes:
        name: The name by which the model calls the tool.
        description: What the tool does.
        parameters: The JSON Schema of the arguments.
    """

    name: str
    description: str
    parameters: Mapping[str, Any]

    def to_dict(self, schema_key: str = "parameters") -> dict[str, Any]:
        """Return the fields as a dict, with `parameters` under the key `schema_key`."""
        return {"name": self.name, "description": self.description, schema_key: self.parameters}


def is_pending_call(call: ToolCall) -> bool:
    return call.status is CallStatus.PENDING


def mark_failed(call: ToolCall, reason: str) -> ToolCall:
    return attrs.evolve(call, status=CallStatus.FAILED, result=reason)
