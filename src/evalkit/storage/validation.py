"""Validators and JSON Schemas, derived from type annotations.

Only `pydantic_core` is needed to decode, and it is imported on first use. It validates Python
objects that `json` has parsed, because its own parser loses lone surrogates.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import (
    Annotated,
    Any,
    Literal,
    NotRequired,
    TypeAliasType,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)
lazy from base64 import b64decode

import attrs
lazy from pydantic.json_schema import GenerateJsonSchema
lazy from pydantic_core import ValidationError
lazy from pydantic_core import core_schema as schemas

from evalkit._utils.constraints import Count
from evalkit._utils.records import frozen
from evalkit._utils.validation import format_short_repr
from evalkit.core.blobs import Blob
from evalkit.core.events import EVENT_CLASSES, Event

type Schema = Any
type BlobOpener = Callable[[str, int], Blob]
"""Returns the blob with a SHA-256 digest and a size."""


class DecodeError(ValueError):
    """Data does not match its type. The message starts with the path of the invalid value."""

    @classmethod
    def from_validation_error(cls, error: ValidationError, root: str) -> DecodeError:
        detail = error.errors(include_url=False)[0]
        # Steps in angle brackets are the tags of a `TaggedUnion`, and not keys of the data.
        steps = [step for step in detail["loc"] if not str(step).startswith("<")]
        path = root + "".join(f"[{step}]" if type(step) is int else f".{step}" for step in steps)
        path = path.removeprefix(".") or "the value"
        match detail["type"]:
            case "missing":
                return cls(f"{path} is missing")
            case "extra_forbidden":
                return cls(f"{path} is not a known field")
            case "value_error":
                return cls(f"{path}: {detail['msg'].removeprefix('Value error, ')}")
        return cls(f"{path} is {format_short_repr(detail['input'])} ({detail['msg']})")


class Form:
    """A JSON object with the fields of a record class. It can be used as an annotation.

    Args:
        base: The attrs class, `NamedTuple` or other form whose fields the object has.
        construct: Builds the decoded value from the fields, which it receives as keywords.
        title: The name in the JSON Schema, if it is not the class's.
        **overrides: The annotations of added or changed keys. `None` removes a field.
    """

    def __init__(
        self, base: Any, construct: Callable[..., Any] = dict, title: str = "", /, **overrides: Any
    ) -> None:
        if isinstance(base, Form):
            base, overrides = base.record_class, base.overrides | overrides
        self.record_class: Any = base
        self.overrides: dict[str, Any] = overrides
        self.construct, self.title = construct, title or base.__name__

    def resolve_annotations(self) -> dict[str, Any]:
        """Return the annotation of each key. That of a field with a default is `NotRequired`."""
        hints = get_type_hints(self.record_class, include_extras=True)
        not_required: Any = NotRequired
        annotations = {
            key: hints[name] if default is attrs.NOTHING else not_required[hints[name]]
            for name, key, default in list_fields(self.record_class)
        }
        return {k: hint for k, hint in (annotations | self.overrides).items() if hint is not None}


@frozen(eq=False)
class TaggedUnion:
    """An annotation for objects whose form `get_tag` selects. `message` is for an unknown tag."""

    get_tag: Callable[[dict[str, Any]], object]
    choices: Mapping[str, Any]
    message: str


def is_record_class(cls: Any) -> bool:
    return isinstance(cls, type) and (attrs.has(cls) or hasattr(cls, "_field_defaults"))


def list_fields(cls: Any) -> list[tuple[str, str, object]]:
    """Return the attribute name, serialized key and default of each constructor parameter."""
    if attrs.has(cls):
        return [(f.name, f.alias, f.default) for f in attrs.fields(cls) if f.init]
    return [(name, name, cls._field_defaults.get(name, attrs.NOTHING)) for name in cls._fields]


def build_schema(annotation: Any, forms: Mapping[type, Form], *, strict: bool) -> Schema:
    """Return the core schema that decodes `annotation`.

    Args:
        annotation: A type, `Form` or `TaggedUnion`.
        forms: The forms of the classes that are not serialized field by field.
        strict: Whether to check the types and bounds of scalars too.
    """
    builder = _SchemaBuilder(forms)
    root = builder.build(annotation, strict)
    return schemas.definitions_schema(root, list(builder.definitions.values()))


def convert_to_json_schema(schema: Schema) -> dict[str, Any]:
    generator = GenerateJsonSchema()
    return {"$schema": generator.schema_dialect} | generator.generate(schema)


class _SchemaBuilder:
    def __init__(self, forms: Mapping[type, Form]) -> None:
        self._forms = forms
        self.definitions: dict[str, Schema] = {}

    def build(self, annotation: Any, strict: bool) -> Schema:
        origin, arguments = get_origin(annotation), get_args(annotation)
        if isinstance(annotation, TypeAliasType):
            return self._define(annotation, annotation.__name__, annotation.__value__, strict)
        if isinstance(annotation, Form):
            return self._build_object(annotation, strict)
        if isinstance(annotation, TaggedUnion):
            return self._build_tagged_union(annotation, strict)
        if annotation is Event:
            return self._build_tagged_union(_create_event_union(), strict)
        if annotation is Blob:
            return self._build_blob()
        if is_record_class(annotation):
            form = self._forms.get(annotation) or Form(annotation, annotation)
            return self._define(annotation, form.title, form, strict)
        if origin is NotRequired:
            return self.build(arguments[0], strict)
        if origin is Annotated:
            schema = self.build(arguments[0], strict)
            if strict and isinstance(arguments[1], frozendict):
                schema.get("schema", schema).update(arguments[1])
            return schema
        if origin is Union:
            return self._build_union(arguments, strict)
        if origin in (tuple, list, Sequence, set, frozenset, dict, frozendict, Mapping):
            return self._build_collection(origin, arguments, strict)
        return _build_scalar(annotation, strict)

    def _define(self, key: object, title: str, annotation: Any, strict: bool) -> Schema:
        """Build a named schema once, which also ends the recursion of a recursive type."""
        reference = f"{title}:{id(key)}{strict}"
        if reference not in self.definitions:
            self.definitions[reference] = None
            schema = self.build(annotation, strict)
            self.definitions[reference] = schema | {"ref": reference}
        return schemas.definition_reference_schema(reference)

    def _build_object(self, form: Form, strict: bool) -> Schema:
        fields = {
            key: schemas.typed_dict_field(
                self.build(hint, strict), required=get_origin(hint) is not NotRequired
            )
            for key, hint in form.resolve_annotations().items()
        }
        labels = {"title": form.title, "description": inspect.getdoc(form.record_class) or ""}
        schema = schemas.typed_dict_schema(
            fields, extra_behavior="forbid", metadata={"pydantic_js_updates": labels}
        )
        construct = form.construct
        return schemas.no_info_after_validator_function(lambda data: construct(**data), schema)

    def _build_tagged_union(self, union: TaggedUnion, strict: bool) -> Schema:
        if not union.choices:  # JSON Schema has no empty union.
            return schemas.no_info_after_validator_function(_reject_event, schemas.dict_schema())
        return schemas.tagged_union_schema(
            {f"<{tag}>": self.build(choice, strict) for tag, choice in union.choices.items()},
            lambda data: f"<{union.get_tag(data)}>" if isinstance(data, dict) else None,
            custom_error_type="unknown_tag",
            custom_error_message=union.message,
        )

    def _build_union(self, members: Sequence[Any], strict: bool) -> Schema:
        if type(None) in members:
            others = [member for member in members if member is not type(None)]
            return schemas.nullable_schema(self._build_union(others, strict))
        if len(members) == 1:
            return self.build(members[0], strict)
        # An unchecked scalar would match the data of every other member.
        return schemas.union_schema([(self.build(member, True), "<>") for member in members])

    def _build_collection(self, origin: Any, arguments: Sequence[Any], strict: bool) -> Schema:
        if origin is tuple and arguments[-1] is not ...:
            return schemas.tuple_schema([self.build(item, strict) for item in arguments])
        if issubclass(origin, Mapping):
            key_type, value_type = arguments
            keys = schemas.int_schema() if key_type is int else self.build(key_type, strict)
            schema: Schema = schemas.dict_schema(keys, self.build(value_type, strict))
        else:
            schema = schemas.list_schema(self.build(arguments[0], strict))
        if origin in (list, dict, Mapping):
            return schema
        convert = tuple if origin is Sequence else origin
        return schemas.no_info_after_validator_function(convert, schema)

    def _build_blob(self) -> Schema:
        def open_blob(data: _BlobReference, info: Any) -> Blob:
            if data.base64 is not None:
                return decode_inline_blob(data.sha256, data.base64)
            if info.context is None:
                raise ValueError(f"the content of blob {data.sha256} is not included")
            blob: Blob = info.context(data.sha256, data.size)
            return blob

        schema = self._define(Blob, "Blob", Form(_BlobReference, _BlobReference, "Blob"), True)
        return schemas.with_info_after_validator_function(open_blob, schema)


@frozen
class _BlobReference:
    """Bytes, identified by their digest. Without `base64`, the content is stored elsewhere."""

    sha256: str
    size: Count
    base64: str | None = None


def decode_inline_blob(sha256: str, base64: str) -> Blob:
    """Return the blob with the content `base64`. Raise `ValueError` unless it matches `sha256`."""
    blob = Blob.from_bytes(b64decode(base64, validate=True))
    if blob.sha256 != sha256:
        raise ValueError(f"the content does not match sha256={format_short_repr(sha256)}")
    return blob


def _create_event_union() -> TaggedUnion:
    def create_form(cls: type[Event]) -> Form:
        literal: Any = Literal
        return Form(cls, lambda type, **fields: cls(**fields), type=literal[cls.tag])

    forms = {tag: create_form(cls) for tag, cls in sorted(EVENT_CLASSES.items())}
    return TaggedUnion(lambda data: data.get("type"), forms, "the event's type is unknown")


def _reject_event(_data: object) -> None:
    raise ValueError("the event's type is unknown")


def _build_scalar(annotation: Any, strict: bool) -> Schema:
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        values = schemas.literal_schema([member.value for member in annotation])
        return schemas.no_info_after_validator_function(annotation, values)
    if annotation in (Any, object):
        schema: Schema = schemas.any_schema()
    elif get_origin(annotation) is Literal:
        schema = schemas.literal_schema(list(get_args(annotation)))
    elif annotation is float:
        schema = schemas.no_info_wrap_validator_function(
            _preserve_number, schemas.float_schema(strict=True)
        )
    elif annotation in (str, int, bool):
        schema = {"type": annotation.__name__, "strict": True}
    else:
        raise TypeError(f"The codec cannot store a field of type {annotation!r}.")
    return schema if strict else schemas.any_schema()


def _preserve_number(value: object, validate: Callable[[object], float]) -> object:
    """Return an int unconverted, so that a decoded record encodes to the same text."""
    validate(value)
    return value
