"""The columns that a row model defines, and matching of a source's column names to them."""

import difflib
import re
import unicodedata
from annotationlib import Format
from collections import abc, defaultdict
from collections.abc import Collection, Iterable, Mapping
from datetime import date, datetime
from decimal import Decimal
from enum import Enum, auto
from functools import lru_cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import attrs
import pydantic
from pydantic.fields import FieldInfo

from evalkit._utils.errors import ConfigError
from evalkit._utils.records import frozen
from evalkit._utils.validation import format_short_repr, format_suggestion
from evalkit.datasets.raw_table import format_names

_WORD_SEPARATORS = re.compile(r"[\s_.\-\u200b\ufeff]+")
_RAW_INPUT_VALIDATORS = (pydantic.BeforeValidator, pydantic.WrapValidator, pydantic.PlainValidator)
_JSON_TEXT: Any = pydantic.Json


class FieldKind(Enum):
    RAW = auto()  # The model parses the cell itself, or accepts any value.
    TEXT = auto()
    INTEGER = auto()
    NUMBER = auto()
    DATE = auto()
    CHOICE = auto()
    LIST = auto()
    OBJECT = auto()
    OTHER = auto()


# In order: a bool is an int, and a str is a collection.
_KINDS: tuple[tuple[Any, FieldKind], ...] = (
    (str, FieldKind.TEXT),
    (bytes, FieldKind.RAW),
    (bool, FieldKind.OTHER),
    (int, FieldKind.INTEGER),
    ((float, Decimal), FieldKind.NUMBER),
    ((date, datetime, pydantic.PastDate, pydantic.FutureDate), FieldKind.DATE),
    ((pydantic.AwareDatetime, pydantic.NaiveDatetime), FieldKind.DATE),
    ((abc.Mapping, pydantic.BaseModel), FieldKind.OBJECT),
    ((abc.Sequence, abc.Set), FieldKind.LIST),
)


@frozen
class FieldType:
    """The part of a field's annotation that is needed to parse a cell."""

    kind: FieldKind
    nullable: bool = False
    choices: tuple[Any, ...] = ()
    item: FieldType | None = None
    annotation: Any = None  # Of an object, for `get_member_type`.


RAW_TYPE = FieldType(FieldKind.RAW)


@frozen
class Column:
    """One field. The model accepts it as `names[0]`, and a source may use any of `names`."""

    names: tuple[str, ...]
    field_type: FieldType
    required: bool
    list_separator: str | None = None

    @property
    def key(self) -> str:
        return self.names[0]


class Columns:
    """The columns of one row model."""

    def __init__(
        self, model: type[pydantic.BaseModel], list_separator: str | Mapping[str, str] | None = None
    ) -> None:
        _require_row_model(model)
        self.model_name = model.__name__
        decorators = model.__pydantic_decorators__
        # Such a model may rename and build its fields, so only it can detect missing columns.
        self._has_input_validator = any(
            d.info.mode != "after" for d in decorators.model_validators.values()
        )
        raw_field_names = {
            name
            for decorator in decorators.field_validators.values()
            if decorator.info.mode != "after"
            for name in decorator.info.fields
        }
        self.all = [
            _create_column(
                name,
                field,
                is_raw=self._has_input_validator or not raw_field_names.isdisjoint({name, "*"}),
            )
            for name, field in model.model_fields.items()
            if _get_aliases(field) is not None
        ]
        if list_separator is not None:
            self.all = _set_list_separators(self.all, list_separator)
        self.allows_extra = (
            self._has_input_validator
            or model.model_config.get("extra") == "allow"
            or len(self.all) < len(model.model_fields)
        )
        self._by_name = {name: column for column in self.all for name in column.names}
        self._by_name |= {column.key: column for column in self.all}
        self._by_normalized_name = {
            normalize_name(name): column for name, column in self._by_name.items()
        }

    def find(self, name: str) -> Column | None:
        return self._by_name.get(name) or self._by_normalized_name.get(normalize_name(name))

    def find_keys(self, names: Iterable[str]) -> set[str]:
        """Return the keys of the columns that `names` refer to."""
        return {column.key for name in names if (column := self.find(name))}

    def match(self, names: Iterable[str]) -> dict[str, Column]:
        """Map each known name to its column. An exact match has priority over a normalized one."""
        names_by_key: defaultdict[str, list[str]] = defaultdict(list)
        for name in names:
            if column := self.find(name):
                names_by_key[column.key].append(name)
        matched = {}
        for key, candidates in names_by_key.items():
            column = self._by_name[key]
            best = [name for name in column.names if name in candidates][:1] or candidates
            if len(best) > 1 or candidates.count(best[0]) > 1:
                raise ValueError(
                    f"{format_names(candidates)} are all the column {key!r}. Keep one."
                )
            matched[best[0]] = column
        return matched

    def describe_missing(self, names: Collection[str]) -> str | None:
        """Return an error message if a source with the columns `names` lacks required ones."""
        if self._has_input_validator:
            return None
        present = self.find_keys(names)
        absent = [column for column in self.all if column.key not in present]
        actual_columns = f"The columns found are {format_names(names)}."
        if required_keys := [column.key for column in absent if column.required]:
            columns = "column" if len(required_keys) == 1 else "columns"
            return (
                f"{self.model_name} needs the {columns} {format_names(required_keys)}. "
                f"{actual_columns} "
                "Rename one, or give the field an alias or a default."
            )
        if not present and not self.allows_extra:
            expected = format_names(column.key for column in self.all)
            return f"none of {self.model_name}'s columns ({expected}) is there. {actual_columns}"
        return None

    def describe_misspelled(self, names: Collection[str]) -> str | None:
        """Return an error message if an optional column's name appears to be misspelled.

        Every row would otherwise get the field's default without a warning.
        """
        unknown_names = {normalize_name(name): name for name in names if not self.find(name)}
        if self._has_input_validator or not unknown_names:
            return None
        present = self.find_keys(names)
        absent = [column for column in self.all if column.key not in present]
        for column in absent:
            expected = normalize_name(column.key)
            for candidate in difflib.get_close_matches(expected, unknown_names, cutoff=0.85):
                differs_only_in_digits = re.sub(r"\d", "", candidate) == re.sub(r"\d", "", expected)
                if not differs_only_in_digits and abs(len(candidate) - len(expected)) <= 1:
                    return (
                        f"the column {format_short_repr(unknown_names[candidate])} would be "
                        f"ignored, and {column.key!r} is absent. Correct its name or, if they "
                        f"differ, add it to {self.model_name}."
                    )
        return None


def normalize_name(name: str) -> str:
    """Normalize a column name, so that `Due Date`, `dueDate` and `due_date` are equal."""
    return _WORD_SEPARATORS.sub("", unicodedata.normalize("NFKC", name)).casefold()


def _set_list_separators(
    columns: list[Column], list_separator: str | Mapping[str, str]
) -> list[Column]:
    fields = [column.names[-1] for column in columns if column.field_type.item]
    separators: Mapping[str, Any] = (
        list_separator
        if isinstance(list_separator, Mapping)
        else dict.fromkeys(fields, list_separator)
    )
    for field, separator in separators.items():
        if field not in fields:
            raise ConfigError(
                f"list_separator names {format_short_repr(field)}, which is not a list field. "
                f"{format_suggestion(str(field), fields)}"
            )
        if not isinstance(separator, str) or not separator:
            raise ConfigError(
                f'list_separator must be text, such as ";", not {format_short_repr(separator)}.'
            )
    return [attrs.evolve(c, list_separator=separators.get(c.names[-1])) for c in columns]


def _require_row_model(model: object) -> None:
    is_model = isinstance(model, type) and issubclass(model, pydantic.BaseModel)
    if not is_model or issubclass(model, pydantic.RootModel) or model is pydantic.BaseModel:  # type: ignore[arg-type]
        raise ConfigError(
            "The row model must be a subclass of pydantic.BaseModel with a field for each "
            f"column, not {format_short_repr(model)}."
        )
    try:
        model.model_rebuild(_parent_namespace_depth=0)  # type: ignore[attr-defined]
    except pydantic.PydanticUndefinedAnnotation as error:
        raise ConfigError(f"The row model is not fully defined: {error.message}.") from None


def _get_aliases(field: FieldInfo) -> list[str] | None:
    """Return the field's aliases, or `None` for an `AliasPath`, which pydantic resolves."""
    alias = field.validation_alias
    choices = alias.choices if isinstance(alias, pydantic.AliasChoices) else [alias or ""]
    names = [choice for choice in choices if isinstance(choice, str)]
    return list(filter(None, names)) if len(names) == len(choices) else None


def _create_column(name: str, field: FieldInfo, *, is_raw: bool) -> Column:
    field_type = _resolve_field_type(field.annotation, field.metadata)
    if is_raw:
        field_type = FieldType(FieldKind.RAW, field_type.nullable)
    return Column((*(_get_aliases(field) or ()), name), field_type, field.is_required())


def _resolve_field_type(
    annotation: Any, metadata: Iterable[object] = (), depth: int = 0
) -> FieldType:
    origin, arguments = get_origin(annotation), get_args(annotation)
    # The depth limit ends the traversal of a recursive type.
    if annotation in (Any, object) or depth > 8:
        return FieldType(FieldKind.RAW)
    if any(isinstance(item, (*_RAW_INPUT_VALIDATORS, _JSON_TEXT)) for item in metadata):
        return FieldType(FieldKind.RAW, NoneType in arguments)
    if origin is Annotated:
        return _resolve_field_type(arguments[0], arguments[1:], depth + 1)
    # NewType, and the `type` statement.
    if inner := getattr(annotation, "__supertype__", getattr(annotation, "__value__", None)):
        return _resolve_field_type(inner, depth=depth + 1)
    if origin in (Union, UnionType):
        members = [_resolve_field_type(a, depth=depth + 1) for a in arguments if a is not NoneType]
        return attrs.evolve(_merge_field_types(members), nullable=NoneType in arguments)
    if origin is Literal:
        values = tuple(value for value in arguments if value is not None)
        return FieldType(FieldKind.CHOICE, None in arguments, values)
    kind = _classify_type(origin or annotation)
    if kind is FieldKind.CHOICE:
        return FieldType(kind, choices=tuple(annotation))
    if kind is FieldKind.LIST:
        items = [_resolve_field_type(a, depth=depth + 1) for a in arguments if a is not ...]
        return FieldType(
            kind, item=_merge_field_types(items) if items else FieldType(FieldKind.RAW)
        )
    return FieldType(kind, annotation=annotation if kind is FieldKind.OBJECT else None)


def get_member_type(field_type: FieldType, key: str) -> FieldType:
    """Return the type of the value under `key` in a mapping, model, dataclass or `TypedDict`."""
    annotation = field_type.annotation
    cls = get_origin(annotation) or annotation
    if cls is not None and (members := _resolve_member_types(cls)):
        return members.get(key, RAW_TYPE)
    arguments = get_args(annotation)
    return _resolve_field_type(arguments[1]) if len(arguments) == 2 else RAW_TYPE


@lru_cache(maxsize=256)
def _resolve_member_types(cls: type) -> dict[str, FieldType]:
    if issubclass(cls, pydantic.BaseModel):
        columns = [_create_column(*item, is_raw=False) for item in cls.model_fields.items()]
        return {name: column.field_type for column in columns for name in column.names}
    hints = get_type_hints(cls, format=Format.FORWARDREF)
    return {name: _resolve_field_type(hint) for name, hint in hints.items()}


def _classify_type(annotation: object) -> FieldKind:
    if not isinstance(annotation, type):
        return FieldKind.OTHER
    if issubclass(annotation, Enum):
        return FieldKind.CHOICE
    if hasattr(annotation, "__dataclass_fields__"):
        return FieldKind.OBJECT
    return next((kind for types, kind in _KINDS if issubclass(annotation, types)), FieldKind.OTHER)


def _merge_field_types(members: list[FieldType]) -> FieldType:
    kinds = {member.kind for member in members}
    if len(members) == 1 or all(member == members[0] for member in members):
        return members[0]
    if kinds == {FieldKind.CHOICE}:
        return FieldType(
            FieldKind.CHOICE, choices=tuple(c for member in members for c in member.choices)
        )
    if kinds == {FieldKind.INTEGER, FieldKind.NUMBER}:
        return FieldType(FieldKind.NUMBER)
    return FieldType(
        FieldKind.OBJECT if kinds <= {FieldKind.OBJECT, FieldKind.LIST} else FieldKind.RAW
    )
