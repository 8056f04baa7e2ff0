"""Recorded values as Python source. Text appears only in string literals."""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from typing import Any

import attrs

from evalkit._utils.json_value import to_json_value
from evalkit.core.attachments import Attachment

_MAX_INLINE_LENGTH = 72


class Source(str):
    """An expression that is already source, and so is not quoted."""

    __slots__ = ()


class SourceFormatter:
    """Formats JSON data and evalkit's public records, such as `Reply`, as expressions."""

    def __init__(self, format_attachment: Callable[[Attachment], str] | None = None) -> None:
        self._format_attachment = format_attachment or self._embed_attachment

    def format_call(self, function: str, /, *arguments: object, **keywords: object) -> Source:
        items = [
            *map(self.format_value, arguments),
            *(f"{name}={self.format_value(value)}" for name, value in keywords.items()),
        ]
        return _join_items(f"{function}(", items, ")")

    def format_value(self, value: object) -> str:
        match value:
            case Source():
                return value
            case StrEnum():
                return self.format_value(value.value)
            case str() if '"' not in value:
                return f'"{repr(value)[1:-1]}"'
            case float() if not math.isfinite(value):
                return f'float("{value}")'
            case str() | int() | float() | None:
                return repr(value)
            case Mapping():
                pairs = [map(self.format_value, pair) for pair in value.items()]
                return _join_items("{", [": ".join(pair) for pair in pairs], "}")
            case list():
                return _join_items("[", [*map(self.format_value, value)], "]")
            case tuple():
                return _join_items("(", [*map(self.format_value, value)], ")", is_tuple=True)
            case Attachment():
                return self._format_attachment(value)
        if attrs.has(type(value)) and type(value).__module__.startswith("evalkit."):
            return self._format_record(value)
        return self.format_value(to_json_value(value))

    def _format_record(self, record: Any) -> str:
        """Pass the fields that differ from their defaults. The leading ones are positional."""
        arguments: list[object] = []
        keywords = {}
        for index, field in enumerate(attrs.fields(type(record))):
            value = getattr(record, field.name)
            if field.default is attrs.NOTHING or value != field.default:
                if index == len(arguments) and not field.kw_only:
                    arguments.append(value)
                else:
                    keywords[field.alias] = value
        return self.format_call(f"ek.{type(record).__name__}", *arguments, **keywords)

    def _embed_attachment(self, attachment: Attachment) -> str:
        options = {"media_type": attachment.media_type, "name": attachment.name}
        return self.format_call("ek.Attachment.from_base64", attachment.to_base64(), **options)


def _join_items(
    opening: str, items: Sequence[str], closing: str, *, is_tuple: bool = False
) -> Source:
    comma = "," if is_tuple and len(items) == 1 else ""
    line = f"{opening}{', '.join(items)}{comma}{closing}"
    if len(line) <= _MAX_INLINE_LENGTH and "\n" not in line:
        return Source(line)
    body = textwrap.indent("".join(f"{item},\n" for item in items), "    ")
    return Source(f"{opening}\n{body}{closing}")
