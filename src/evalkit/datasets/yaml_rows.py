"""Rows from YAML. A field's type decides how a scalar is read, so `no` and `007` can stay text."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from evalkit._utils.json_value import MAX_DEPTH
from evalkit._utils.validation import format_short_repr
from evalkit.datasets.columns import RAW_TYPE, Columns, FieldKind, FieldType, get_member_type
from evalkit.datasets.json_rows import select_rows_key
from evalkit.datasets.json_values import TOO_DEEP_MESSAGE
from evalkit.datasets.raw_table import MAX_ROW_CHARACTERS, ROW_TOO_LONG_MESSAGE, RawTable

MAX_ALIASED_VALUES = 5_000_000

_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = ("true", "True", "TRUE", "false", "False", "FALSE")
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,999})(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
_STANDARD_TAG = re.compile(r"!|tag:yaml\.org,2002:(str|int|float|bool|null|timestamp|seq|map)")
_TEXT_TAGS = ("!", "tag:yaml.org,2002:str")


class _Node(NamedTuple):
    """A scalar, list or mapping. The counts and `depth` include what its aliases refer to."""

    value: str | list[_Node] | dict[str, _Node]
    line: int
    is_plain: bool = False
    character_count: int = 0
    value_count: int = 1
    depth: int = 0


def read_yaml(text: str, source: str, columns: Columns) -> RawTable:
    """Read a list of mappings, a mapping with such a list under a key, or a row per document."""
    table = RawTable(source)
    try:
        documents = _Composer(text, table).compose_documents()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise table.create_error(line, f"cannot read the YAML: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise table.create_error(line, f"cannot read the YAML: {error.reason}.") from None
    if len(documents) == 1:
        documents = [_unwrap_rows(documents[0], table, columns)]
    for document in documents:
        for row in document.value if isinstance(document.value, list) else [document]:
            table.add(row.line, _convert_row(row, table, columns))
    return table


def _unwrap_rows(document: _Node, table: RawTable, columns: Columns) -> _Node:
    if not isinstance(members := document.value, dict):
        return document
    first_rows = {
        key: node.value[0].value
        for key, node in members.items()
        if isinstance(node.value, list) and node.value and isinstance(node.value[0].value, dict)
    }
    try:
        key = select_rows_key(members, first_rows, columns)
    except ValueError as error:
        raise table.create_error(document.line, f"cannot read the YAML: {error}.") from None
    return document if key is None else members[key]


def _convert_row(row: _Node, table: RawTable, columns: Columns) -> dict[str, Any]:
    if row.character_count > MAX_ROW_CHARACTERS:
        raise table.create_error(row.line, ROW_TOO_LONG_MESSAGE)
    if not isinstance(row.value, dict):
        value = format_short_repr(_convert_node(row, RAW_TYPE))
        raise table.create_error(row.line, f"a row must be a mapping, `column: ...`, not {value}.")
    return {
        name: _convert_node(node, column.field_type if (column := columns.find(name)) else RAW_TYPE)
        for name, node in row.value.items()
    }


def _convert_node(node: _Node, field_type: FieldType) -> Any:
    value = node.value
    if isinstance(value, list):
        return [_convert_node(item, field_type.item or RAW_TYPE) for item in value]
    if isinstance(value, dict):
        return {k: _convert_node(v, get_member_type(field_type, k)) for k, v in value.items()}
    if not node.is_plain:
        return value
    if value in _NULLS:
        return None
    if field_type.kind in (FieldKind.TEXT, FieldKind.DATE) or value in field_type.choices:
        return value
    if value in _BOOLEANS:
        return value.lower() == "true"
    return json.loads(value) if _NUMBER.fullmatch(value) else value


class _Composer:
    """Builds nodes from the parser's events.

    PyYAML's own composer has no limit on depth or aliases, and accepts a repeated key.
    """

    def __init__(self, text: str, table: RawTable) -> None:
        self._events: Iterator[Any] = yaml.parse(text, Loader=yaml.CBaseLoader)
        self._table = table
        self._anchors: dict[str, _Node] = {}
        self._aliased_value_count = 0

    def compose_documents(self) -> list[_Node]:
        """Return the root of each document that is not empty."""
        roots = [self._compose(e, 0) for e in self._events if isinstance(e, yaml.NodeEvent)]
        return [root for root in roots if root.value != ""]

    def _compose(self, event: Any, depth: int) -> _Node:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            return self._resolve_alias(event.anchor or "", line, depth)
        if event.tag and not _STANDARD_TAG.fullmatch(event.tag):
            raise self._table.create_error(
                line, f"the tag {format_short_repr(event.tag)} is not read. Quote the value."
            )
        if isinstance(event, yaml.ScalarEvent):
            is_plain = event.tag not in _TEXT_TAGS if event.tag else not event.style
            node = _Node(event.value, line, is_plain, len(event.value))
        else:
            node = self._compose_collection(event, line, depth)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _compose_collection(self, start: Any, line: int, depth: int) -> _Node:
        self._check_depth(depth, line)
        children = []
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            children.append(self._compose(event, depth + 1))
        is_list = isinstance(start, yaml.SequenceStartEvent)
        return _Node(
            children if is_list else self._build_mapping(children),
            line,
            character_count=sum([child.character_count + 1 for child in children]),
            value_count=1 + sum([child.value_count for child in children]),
            depth=1 + max([child.depth for child in children], default=0),
        )

    def _build_mapping(self, children: list[_Node]) -> dict[str, _Node]:
        members: dict[str, _Node] = {}
        merged: dict[str, _Node] = {}
        for key, node in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key.value, str):
                message = "a key must be text. Quote a value that starts with { or [."
                raise self._table.create_error(key.line, message)
            if key.value in members:
                message = f"the key {format_short_repr(key.value)} is repeated."
                raise self._table.create_error(key.line, message)
            if key.value != "<<" or not key.is_plain:
                members[key.value] = node
                continue
            for base in node.value if isinstance(node.value, list) else [node]:
                if not isinstance(base.value, dict):
                    raise self._table.create_error(key.line, "`<<` merges only mappings.")
                merged = base.value | merged
        return merged | members

    def _resolve_alias(self, anchor: str, line: int, depth: int) -> _Node:
        if (node := self._anchors.get(anchor)) is None:
            raise self._table.create_error(
                line,
                f"the alias {format_short_repr(anchor)} refers to no earlier value. "
                "Quote text that starts with *.",
            )
        self._check_depth(depth + node.depth - 1, line)
        self._aliased_value_count += node.value_count
        if self._aliased_value_count > MAX_ALIASED_VALUES:
            message = f"aliases expand to more than the limit of {MAX_ALIASED_VALUES:,} values."
            raise self._table.create_error(line, message)
        return node._replace(line=line)

    def _check_depth(self, depth: int, line: int) -> None:
        if depth > MAX_DEPTH:
            raise self._table.create_error(line, f"cannot read the YAML: {TOO_DEEP_MESSAGE}.")
