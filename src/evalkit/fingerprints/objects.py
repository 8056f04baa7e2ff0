"""Serializers for data objects. Library types are matched by name, so none is imported."""

import collections.abc
import typing
from collections.abc import Callable, Mapping
from enum import Enum, EnumType
from functools import cached_property, partialmethod, singledispatchmethod
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any
lazy import dataclasses

from evalkit.core.tool_calls import ADDED_FIELD
from evalkit.fingerprints.ownership import (
    get_library_name,
    get_project_path,
    is_users_class,
)
from evalkit.fingerprints.walk import (
    Fields,
    Serializer,
    Walk,
    legacy_mode,
    serialize_dict,
    serialize_mapping,
)

OPAQUE = "opaque "  # Starts the text of a value of which only the type is known.

_STATELESS_BASES = ("builtins.object", "abc.ABC", "typing.Generic", "typing.Protocol")
_TYPE_HINTS = ("types.GenericAlias", "types.UnionType")

type PartsGetter = Callable[[Any], object]


def select_data_serializer(kind: type) -> Serializer | None:
    """Return the serializer for `kind`, or `None` if its instances are functions or modules."""
    if kind is FunctionType or kind is MethodType:
        return None
    name = get_library_name(kind)
    if name in _TYPE_HINTS or kind.__module__ in ("typing", "typing_extensions", "annotationlib"):
        return _serialize_type_hint
    if issubclass(kind, type):
        return _serialize_enum_class if issubclass(kind, EnumType) else serialize_class
    if issubclass(kind, ModuleType):
        return None
    if issubclass(kind, Enum):
        return _create_instance_serializer(lambda member: member.value)
    if (fields := create_fields_reader(kind)) is not None:
        return None if "__call__" in dir(kind) else _create_record_serializer(kind, fields)
    for base in kind.__mro__[:-1] or kind.__mro__:
        if (label := get_library_name(base)) in _KNOWN_TYPES and not is_users_class(base):
            return _create_known_type_serializer(kind, label)
    return _serialize_unknown


def create_constant_walk() -> Walk:
    """Return a walk for the literals in code, which are never rewritten as project paths."""
    return Walk(lambda kind: select_data_serializer(kind) or _serialize_unknown, is_legacy=True)


def serialize_class(walk: Walk, kind: type) -> str:
    if not is_users_class(kind):
        return f"{get_library_name(kind)};"
    walk.definitions[id(kind)] = kind
    return f"class {kind.__name__};"


def _serialize_enum_class(walk: Walk, kind: Any) -> str:
    text = serialize_class(walk, kind)
    if is_users_class(kind):
        walk.record_key_order(kind.__members__, text)
    return text


def _create_instance_serializer(parts: PartsGetter) -> Serializer:
    return lambda walk, value: serialize_class(walk, type(value)) + walk.serialize(parts(value))


def _create_known_type_serializer(kind: type, label: str) -> Serializer:
    parts = _KNOWN_TYPES[label]
    if is_users_class(kind):
        return _create_instance_serializer(
            lambda value: (parts(value), getattr(value, "__dict__", None))
        )
    if label == "functools.partial":  # Its function may iterate any of its arguments.
        return lambda walk, value: f"{label}:{walk.serialize_with_order(parts(value), 0)}"
    return lambda walk, value: f"{label}:{walk.serialize(parts(value))}"


def _create_record_serializer(
    kind: type, fields: Callable[[Any], Mapping[str, object]]
) -> Serializer:
    # The serializer runs for each row of a table, so the class is serialized only once.
    class_walk = create_constant_walk()
    label, definitions = serialize_class(class_walk, kind), class_walk.definitions

    def serialize(walk: Walk, value: object) -> str:
        walk.definitions |= definitions
        return label + serialize_mapping(walk, fields(value))

    return serialize


def create_fields_reader(kind: Any) -> Callable[[Any], Mapping[str, object]] | None:
    """Return a function that reads the fields of a record or of a plain object of the user's.

    It omits fields that the class excludes from equality. For any other `kind`, return `None`.
    """
    if hasattr(kind, "model_fields") and hasattr(kind, "__pydantic_fields__"):
        names = list(kind.__pydantic_fields__)
        return lambda model: {
            **{name: getattr(model, name, None) for name in names},
            **(model.__pydantic_extra__ or {}),
            **(model.__pydantic_private__ or {}),
        }
    if hasattr(kind, "__attrs_attrs__"):
        return _create_attrs_reader(kind)
    if hasattr(kind, "__dataclass_fields__"):
        names = [field.name for field in dataclasses.fields(kind) if field.compare]
    elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
        names = list(kind._fields)
    elif is_users_class(kind) and all(
        is_users_class(base) or get_library_name(base) in _STATELESS_BASES for base in kind.__mro__
    ):
        return _create_attributes_reader(kind)
    else:
        return None
    return lambda value: {name: getattr(value, name, None) for name in names}


def _create_attrs_reader(kind: Any) -> Callable[[Any], Mapping[str, object]]:
    """A field at its default is left out if it is an `ADDED_FIELD`.

    If its default has changed, it counts as the `fingerprint_default` of its metadata.
    """
    fields = [
        (
            f.name,
            f.default,
            f.metadata == ADDED_FIELD,
            f.metadata.get("fingerprint_default", f.default),
        )
        for f in kind.__attrs_attrs__
        if f.eq
    ]
    return lambda value: {
        name: substitute if item is default else item
        for name, default, is_added, substitute in fields
        if (item := getattr(value, name, None)) is not default or not is_added
    }


def _create_attributes_reader(kind: type) -> Callable[[Any], Mapping[str, object]]:
    declared = [pair for base in kind.__mro__ for pair in vars(base).items()]
    slots = [name for name, member in declared if isinstance(member, MemberDescriptorType)]
    cached = {name for name, member in declared if isinstance(member, cached_property)}
    return lambda value: {
        name: getattr(value, name, None)
        for name in (*slots, *getattr(value, "__dict__", ()))
        if name not in cached
    }


def _serialize_type_hint(walk: Walk, hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is not None:
        name = get_library_name(origin)
        union = name in ("typing.Union", "types.UnionType")
        parts: object = frozenset(map(walk.serialize, arguments)) if union else (origin, arguments)
    elif isinstance(hint, type):
        return serialize_class(walk, hint)
    else:
        attributes = ("__forward_arg__", "__value__", "__supertype__", "__name__")
        parts = next((getattr(hint, name) for name in attributes if hasattr(hint, name)), None)
    return f"hint {walk.serialize(parts)}"


def _serialize_unknown(walk: Walk, value: Any) -> str:
    kind = type(value)
    wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
    if wrapped is not None:  # Such as a function behind `functools.cache`.
        return walk.serialize(wrapped)
    if not walk.is_legacy and (text := _serialize_container(walk, value)) is not None:
        return text
    walk.record_gap(f"is not stable data, so only its type, {kind.__name__}, is covered")
    return OPAQUE + serialize_class(walk, kind)


def _serialize_container(walk: Walk, value: Any) -> str | None:
    """Serialize the data types that a legacy digest covers by type alone, or return `None`."""
    kind = type(value)
    if get_library_name(kind) == "builtins.frozendict":
        return serialize_dict(walk, value)
    library_bases = [get_library_name(base) for base in kind.__mro__ if not is_users_class(base)]
    parts = next((_CONTAINERS[name] for name in library_bases if name in _CONTAINERS), None)
    if parts is not None:
        return serialize_class(walk, kind) + walk.serialize(parts(value))
    # The mixins of `collections.abc` keep no state, so the user's attributes are all that there is.
    if all(name in _STATELESS_BASES or name in _MIXINS for name in library_bases):
        return serialize_class(walk, kind) + serialize_mapping(
            walk, _create_attributes_reader(kind)(value)
        )
    return None


def _get_builtin_parts(function: Any) -> object:
    owner = getattr(function, "__self__", None)
    if owner is None or isinstance(owner, ModuleType):
        return get_library_name(function)
    return function.__name__, owner


def _normalize_path(path: Any) -> str:
    """Return `path` relative to its project's root, if any, so that every checkout agrees."""
    is_local = path.is_absolute() and hasattr(path, "exists")
    text = (is_local and get_project_path(path, is_legacy=legacy_mode.get())) or path.as_posix()
    return str(text)


def _get_descriptor_parts(member: Any) -> object:
    """Return the functions behind a property or another standard method decorator."""
    if isinstance(member, property):
        return member.fget, member.fset, member.fdel
    if isinstance(member, partialmethod):
        return member.func, member.args, member.keywords
    if isinstance(member, singledispatchmethod):
        return member.dispatcher
    return member.func if isinstance(member, cached_property) else member.__func__


_PARTS_BY_TYPES: dict[str, PartsGetter] = {
    "builtins.str": str.__str__,
    "builtins.int": int.__index__,
    "builtins.float": float.__repr__,
    "builtins.bytes builtins.bytearray": lambda data: data.hex(),
    "builtins.tuple builtins.list collections.deque": list,
    "builtins.set builtins.frozenset builtins.dict_keys": set,
    "builtins.dict_values builtins.dict_items": list,
    "builtins.dict builtins.mappingproxy": dict,
    "collections.defaultdict": lambda table: (table.default_factory, dict(table)),
    "collections.OrderedDict": lambda table: list(table.items()),
    "builtins.complex builtins.range decimal.Decimal fractions.Fraction uuid.UUID": str,
    "builtins.slice": lambda part: (part.start, part.stop, part.step),
    "builtins.object builtins.ellipsis pydantic_core.PydanticUndefinedType": lambda _: None,
    "builtins.sentinel": repr,
    "builtins.builtin_function_or_method builtins.method-wrapper": _get_builtin_parts,
    "builtins.method_descriptor builtins.wrapper_descriptor": get_library_name,
    "builtins.property builtins.staticmethod builtins.classmethod": _get_descriptor_parts,
    "functools.cached_property functools.partialmethod": _get_descriptor_parts,
    "functools.singledispatchmethod": _get_descriptor_parts,
    "functools.partial": lambda call: (call.func, call.args, Fields(call.keywords)),
    "operator.attrgetter operator.itemgetter operator.methodcaller": lambda get: get.__reduce__(),
    "datetime.date datetime.time": lambda value: value.isoformat(),
    "datetime.timedelta datetime.timezone zoneinfo.ZoneInfo": str,
    "pathlib.PurePath": _normalize_path,
    "re.Pattern": lambda pattern: (pattern.pattern, int(pattern.flags)),
    "string.Template": lambda template: template.template,
    "types.SimpleNamespace": vars,
    "numpy.ndarray numpy.generic": lambda array: array.tolist(),
}
_CONTAINER_PARTS_BY_TYPES: dict[str, PartsGetter] = {
    "builtins.frozendict": dict,
    "collections.UserDict collections.UserList collections.UserString collections.ChainMap": (
        lambda container: Fields(vars(container))
    ),
    "array.array builtins.memoryview": lambda array: array.tolist(),
    "ipaddress._IPAddressBase pydantic.AnyUrl": str,
    "argparse.Namespace": lambda namespace: Fields(vars(namespace)),
    "pandas.DataFrame pandas.Series": lambda frame: frame.to_csv(lineterminator="\n"),
}
_CONTAINERS = {
    name: parts for names, parts in _CONTAINER_PARTS_BY_TYPES.items() for name in names.split()
}
_MIXINS = {f"collections.{name}" for name in dir(collections.abc)}
_KNOWN_TYPES = {name: parts for names, parts in _PARTS_BY_TYPES.items() for name in names.split()}
