"""The declarations in the user's classes: fields, constants and methods."""

import typing
from collections.abc import Iterator
from enum import EnumType
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any
lazy from dataclasses import MISSING

from evalkit.fingerprints.ownership import is_users_namespace

# Class attributes that abc, typing, namedtuple and pydantic set.
_INTERNAL_ATTRIBUTES = frozenset(
    {"_abc_impl", "_is_protocol", "_is_runtime_protocol", "_fields", "_field_defaults"}
)
_FIELD_SETTINGS = [
    "annotation",
    "default",
    "default_factory",
    "alias",
    "validation_alias",
    "description",
    "discriminator",
]


def get_class_declaration(kind: Any) -> object:
    """Return a class's bases and fields, as values to serialize."""
    if isinstance(kind, EnumType):
        fields: object = {name: member.value for name, member in kind.__members__.items()}  # type: ignore[var-annotated]
    elif hasattr(kind, "__pydantic_fields__"):
        fields = _get_pydantic_declaration(kind)
    elif hasattr(kind, "__attrs_attrs__"):
        settings = [
            (
                field.name,
                getattr(field.default, "factory", field.default),
                field.converter,
                field.validator,
            )
            for field in kind.__attrs_attrs__
        ]
        fields = _get_type_hints(kind), settings
    elif hasattr(kind, "__dataclass_fields__"):
        fields = _get_type_hints(kind), _list_dataclass_defaults(kind)
    elif hasattr(kind, "_field_defaults"):
        fields = _get_type_hints(kind), kind._fields, kind._field_defaults
    elif hasattr(kind, "__required_keys__"):
        fields = _get_type_hints(kind), kind.__required_keys__
    else:
        fields = None
    return kind.__bases__, fields


def iterate_members(kind: type) -> Iterator[tuple[str, object]]:
    """Yield the methods and constants that the user wrote in the class's own body."""
    fields = getattr(kind, "_fields", ()) or getattr(kind, "__members__", ())
    for name, member in list(vars(kind).items()):
        if name in _INTERNAL_ATTRIBUTES or name in fields:
            continue
        if isinstance(member, (MemberDescriptorType, GetSetDescriptorType)):
            continue
        inner = member.__func__ if isinstance(member, (staticmethod, classmethod)) else member
        if isinstance(inner, FunctionType):
            if _is_user_defined(name, inner):
                yield name, member
        elif not (name.startswith("_") and name.endswith("_")):
            yield name, member


def _is_user_defined(name: str, function: FunctionType) -> bool:
    """Return false for the methods that Python, attrs and pydantic add, which vary by version."""
    while isinstance(inner := vars(function).get("__wrapped__"), FunctionType):
        function = inner
    code = function.__code__
    is_generated = code.co_filename == "<string>" or code.co_filename.startswith("<attrs ")
    if code.co_name == "__annotate__" or (
        is_generated and name.startswith("__") and name != "__call__"
    ):
        return False
    return is_users_namespace(function.__globals__)


def _get_type_hints(kind: type) -> object:
    try:
        return typing.get_type_hints(kind, include_extras=True)
    except NameError, TypeError, AttributeError:  # A hint that only a type checker can read.
        return None


def _list_dataclass_defaults(kind: Any) -> object:
    return [
        (
            name,
            [
                default
                for default in (field.default, field.default_factory)
                if default is not MISSING
            ],
        )
        for name, field in kind.__dataclass_fields__.items()
    ]


def _get_pydantic_declaration(kind: Any) -> object:
    if not kind.__pydantic_complete__ and hasattr(kind, "model_rebuild"):
        kind.model_rebuild(raise_errors=False)  # As its first use would, to resolve forward names.
    fields = [
        (
            name,
            [getattr(field, setting) for setting in _FIELD_SETTINGS],
            [(type(rule), getattr(rule, "__dict__", None) or rule) for rule in field.metadata],
        )
        for name, field in kind.__pydantic_fields__.items()
    ]
    decorators = kind.__pydantic_decorators__
    validators = [
        (name, getattr(validator.info, "fields", ()), validator.info.mode)
        for name, validator in (decorators.field_validators | decorators.model_validators).items()
    ]
    private = getattr(kind, "__private_attributes__", {}).items()
    return (
        fields,
        validators,
        {name: (each.default, each.default_factory) for name, each in private},
    )
