"""The serialized form of every record: JSON data, derived from the record's class.

A record is an attrs class or a `NamedTuple`. It is an object of its constructor's parameters,
without those at their defaults. A new field needs no change here. A field may hold scalars, enums,
records, events, blobs, and collections or unions of those. `Any` stands for JSON data.
"""

import json
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache, partial
from operator import attrgetter
from typing import Any, NotRequired, overload
lazy from base64 import b64encode

import attrs
lazy from pydantic_core import SchemaValidator, ValidationError

from evalkit._utils.constraints import Count, PositiveCount
from evalkit._utils.json_value import SCALAR_TYPES, to_json_value
from evalkit.core.attachments import Attachment
from evalkit.core.blobs import Blob
from evalkit.core.events import EVENT_CLASSES, Event
from evalkit.core.evidence import StoredOutput, get_output_fields, is_round_trip_equal
from evalkit.core.ids import CaseId, GraderId, Origin
from evalkit.core.ledger import Ledger, Replied, Sent
from evalkit.core.replies import Reply
from evalkit.core.turns import Approval, Conversation
from evalkit.results.run_info import Plan, RunInfo
from evalkit.results.trial import CaseRecord, Trial
from evalkit.storage.validation import (
    BlobOpener,
    DecodeError,
    Form,
    TaggedUnion,
    build_schema,
    convert_to_json_schema,
    is_record_class,
    list_fields,
)

type Data = dict[str, Any]
type BlobSink = Callable[[Blob], Blob]
"""Stores a blob's content, and returns the blob that the data is to refer to."""
type _EncodeFunction = Callable[[Any, Encoder], Any]

# ASCII only, so that a lone surrogate in a reply can be stored.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

_JSON_ANNOTATIONS = (Any, dict[str, Any], dict[str, Any] | None)
# The fields of a trial that the store has columns for, or that it finds through the plan.
_TRIAL_COLUMNS = ("case", "target", "repeat", "status", "checks", "started", "seconds", "ledger")
_CASE_IDENTITY = ("id", "grader_id", "episode_fingerprint", "grader_fingerprint", "origin")


class _FunctionTable(dict[type, _EncodeFunction]):
    """The encode function of each class, selected on first use."""

    def __init__(self, include_defaults: bool) -> None:
        self._include_defaults = include_defaults

    def __missing__(self, cls: type) -> _EncodeFunction:
        return self.setdefault(cls, _select_encode_function(cls, self._include_defaults))


_FUNCTION_TABLES = {False: _FunctionTable(False), True: _FunctionTable(True)}


class Encoder:
    """Converts records to JSON data.

    Args:
        store_blob: Receives each blob, of which the data then holds only a reference. Without
            it, the data holds the content in base64.
        include_defaults: Whether to write the fields at their defaults, except in a ledger
            or a reply.
    """

    def __init__(self, store_blob: BlobSink | None = None, *, include_defaults: bool = False):
        self.store_blob, self.include_defaults = store_blob, include_defaults
        self.functions = _FUNCTION_TABLES[include_defaults]

    def encode(self, value: Any) -> Any:
        """Return a record, or a collection of records, as JSON data."""
        return self.functions[type(value)](value, self)

    def encode_fields(self, record: Any, exclude: tuple[str, ...]) -> Data:
        """Return the fields of `record` whose keys are not in `exclude`."""
        cls: Any = type(record)
        data: Data = _compile_fields(cls, self.include_defaults, exclude)(record, self)
        return data

    def encode_details(self, trial: Trial) -> Data:
        """Return the optional fields of `trial`, such as its usage and its judgment."""
        return self.encode_fields(trial, _NON_DETAIL_KEYS)


_NON_DETAIL_KEYS = (*_TRIAL_COLUMNS, "key")
_DEFAULT_ENCODER = Encoder()
encode_record = _DEFAULT_ENCODER.encode
encode_details = _DEFAULT_ENCODER.encode_details


@overload
def decode_record[T](
    annotation: type[T],
    data: object,
    *,
    strict: bool = True,
    open_blob: BlobOpener | None = None,
    root: str = "",
) -> T: ...
@overload
def decode_record(
    annotation: object,
    data: object,
    *,
    strict: bool = True,
    open_blob: BlobOpener | None = None,
    root: str = "",
) -> Any: ...
def decode_record(
    annotation: Any,
    data: object,
    *,
    strict: bool = True,
    open_blob: BlobOpener | None = None,
    root: str = "",
) -> Any:
    """Build a value of the type `annotation` from JSON data.

    Args:
        annotation: A record class, a `Form`, or a type such as `tuple[CheckResult, ...]`.
        data: What `json.loads` or `encode_record` returned.
        strict: Whether to check the types and bounds of scalars. Pass false for data that evalkit
            encoded itself, so that whatever a record held in memory is read back.
        open_blob: Resolves the references to blobs whose content is not in `data`.
        root: The path of `data`, for error messages.

    Raises:
        DecodeError: If `data` does not match `annotation`.
    """
    validator = _get_validator(annotation, strict, len(EVENT_CLASSES))
    try:
        return validator.validate_python(data, context=open_blob)
    except ValidationError as error:
        raise DecodeError.from_validation_error(error, root) from None


def decode_ledger(data: object) -> Ledger:
    """Reverse `encode_record` for a ledger that evalkit encoded, such as a worker's."""
    return decode_record(Ledger, data, strict=False)


def build_json_schema(annotation: object) -> dict[str, Any]:
    """Return the JSON Schema of the data that `decode_record` accepts for `annotation`."""
    return convert_to_json_schema(build_schema(annotation, _FORMS, strict=True))


@cache
def _get_validator(annotation: Any, strict: bool, _event_class_count: int) -> SchemaValidator:
    return SchemaValidator(build_schema(annotation, _FORMS, strict=strict))


def _select_encode_function(cls: type, include_defaults: bool) -> _EncodeFunction:
    for base, function in _ENCODE_FUNCTIONS.items():
        if issubclass(cls, base):
            return function
    if is_record_class(cls):
        return _compile_fields(cls, include_defaults, ())
    if issubclass(cls, (tuple, list)):
        return lambda items, encoder: [
            item if type(item) is str else encoder.encode(item) for item in items
        ]
    if issubclass(cls, (set, frozenset)):
        return lambda items, encoder: [encoder.encode(item) for item in sorted(items)]
    if issubclass(cls, Mapping):
        return lambda items, encoder: {key: encoder.encode(item) for key, item in items.items()}
    if issubclass(cls, (*SCALAR_TYPES,)):
        return lambda value, _: value
    return lambda value, _: to_json_value(value)


@cache
def _compile_fields(cls: Any, include_defaults: bool, exclude: tuple[str, ...]) -> _EncodeFunction:
    """Generate the function that encodes the fields of `cls`. It runs for every trial."""
    namespace: Data = {"SCALAR_TYPES": SCALAR_TYPES, "to_json_value": to_json_value}
    namespace["FUNCTIONS"] = _FUNCTION_TABLES[include_defaults]
    attributes = attrs.fields_dict(cls) if attrs.has(cls) else {}
    lines = ["def encode(record, encoder):", " data = {}"]
    for name, key, default in list_fields(cls):
        if key in exclude:
            continue
        expression = (
            "value if type(value) in SCALAR_TYPES else FUNCTIONS[type(value)](value, encoder)"
        )
        if name in attributes and attributes[name].type in _JSON_ANNOTATIONS:
            # A converter has already copied the value as JSON data.
            expression = "value" if attributes[name].converter else "to_json_value(value)"
        condition = f"value is not default_{key} and value != default_{key}"
        if include_defaults or default is attrs.NOTHING:
            condition = "True"
        elif default is None:
            condition = "value is not None"
        namespace[f"default_{key}"] = default
        lines += [f" value = record.{name}", f" if {condition}: data[{key!r}] = {expression}"]
    exec("\n".join([*lines, " return data"]), namespace)
    function: _EncodeFunction = namespace["encode"]
    return function


# Bound once, because a lookup costs as much as encoding a short record.
_encode_reply_fields = _compile_fields(Reply, False, ())
_encode_conversation = _compile_fields(Conversation, False, ())
_encode_sent = _compile_fields(Sent, False, ("conversation",))
_encode_replied = _compile_fields(Replied, False, ("conversation",))
_encode_ledger_fields = _compile_fields(Ledger, False, ("entries",))


def _encode_blob(blob: Blob, encoder: Encoder) -> Data:
    if encoder.store_blob is None:
        content = b64encode(blob.read_bytes()).decode()
        return {"sha256": blob.sha256, "size": blob.size, "base64": content}
    blob = encoder.store_blob(blob)
    return {"sha256": blob.sha256, "size": blob.size}


def _encode_event(event: Event, encoder: Encoder) -> Data:
    return {"type": event.tag, **encoder.encode_fields(event, ())}


def _encode_reply(reply: Reply, encoder: Encoder) -> Data:
    data: Data = _encode_reply_fields(reply, encoder)
    data["text"] = reply.text
    if reply.output is None:
        return data
    output = data["output"]
    if isinstance(output, dict) and (fields := get_output_fields(reply.output)) is not None:
        data["output_fields"] = None if fields == output else fields
    return data


def _construct_reply(**fields: Any) -> Reply:
    if "output_fields" in fields:
        output, by_name = fields.get("output"), fields.pop("output_fields")
        if isinstance(output, dict):
            fields["output"] = StoredOutput.from_fields(
                output, output if by_name is None else by_name
            )
    return Reply(**fields)


def _encode_ledger(ledger: Ledger, encoder: Encoder) -> Data:
    """Each conversation is written once. An entry has its index, unless that is 0."""
    if encoder.include_defaults:
        encoder = Encoder(encoder.store_blob)
    conversation_indexes: dict[str, int] = {}
    conversations: list[Data] = []
    entries: list[Data] = []
    data: Data = _encode_ledger_fields(ledger, encoder)
    data["conversations"], data["entries"] = conversations, entries
    for entry in ledger.entries:
        if isinstance(entry, Sent):
            entry_data = _encode_sent(entry, encoder)
        else:
            entry_data, output = _encode_replied(entry, encoder), entry.reply.output
            entry_data["seconds"] = entry.seconds and round(entry.seconds * 1e6) / 1e6
            if "output_fields" in entry_data["reply"] and not is_round_trip_equal(output):
                data["redacted"] = True
        conversation = entry.conversation
        if conversation.id not in conversation_indexes:
            conversation_indexes[conversation.id] = len(conversations)
            conversations.append(_encode_conversation(conversation, encoder))
        if index := conversation_indexes[conversation.id]:
            entry_data["conversation"] = index
        entries.append(entry_data)
    return data


def _construct_ledger(conversations: list[Conversation], entries: list[Any], **rest: Any) -> Ledger:
    if any(index >= len(conversations) for index, _ in entries):
        raise ValueError("its entries and its conversations do not fit together")
    return Ledger(tuple([construct(conversations[index]) for index, construct in entries]), **rest)


def _create_entry_form(cls: type) -> Form:
    """Decodes to the conversation's index, and a constructor that takes the conversation."""
    return Form(
        cls,
        lambda conversation=0, **fields: (conversation, partial(cls, **fields)),
        conversation=_OPTIONAL[Count],
    )


def _encode_case(case: CaseRecord, encoder: Encoder) -> Data:
    return {
        "name": case.id.name,
        "version": case.id.version,
        "row": case.id.row,
        "grader": case.grader_id.name,
        "grader_version": case.grader_id.version,
        **encoder.encode_fields(case, ("id", "grader_id", "origin")),
        "file": case.origin.file,
        "line": case.origin.line,
    }


def construct_case(**fields: Any) -> CaseRecord:
    """Build a case from the decoded fields of `CASE_FORM`."""
    pop = fields.pop
    return CaseRecord(
        CaseId(pop("name"), version=pop("version"), row=pop("row")),
        GraderId(pop("grader"), version=pop("grader_version")),
        origin=Origin(pop("file"), pop("line")),
        **fields,
    )


def _encode_trial(trial: Trial, encoder: Encoder) -> Data:
    data = encoder.encode_fields(trial, ("ledger", "key"))
    return data | {"ledger": encoder.encode(trial.ledger)}


def encode_plan(plan: Plan) -> Data:
    """Return the plan's cases. Fields that cases share, as a table's rows do, are written once."""
    names = [name for name, key, _ in list_fields(CaseRecord) if key not in _CASE_IDENTITY]
    get_shared_fields = attrgetter("grader_id.version", "origin.file", *names)
    shared_indexes: dict[object, int] = {}
    shared: list[Data] = []
    rows = []
    for case in plan.cases:
        index = shared_indexes.setdefault(get_shared_fields(case), len(shared))
        if index == len(shared):
            data = _DEFAULT_ENCODER.encode_fields(case, _CASE_IDENTITY)
            shared.append(
                data | {"grader_version": case.grader_id.version, "file": case.origin.file}
            )
        identity = case.id.name, case.id.version, case.id.row, case.grader_id.name
        fingerprints = case.episode_fingerprint, case.grader_fingerprint
        rows.append((*identity, *fingerprints, case.origin.line, index))
    return {"shared": shared, "cases": rows, "only": plan.only}


def decode_plan(data: Data, info: RunInfo) -> Plan:
    """Reverse `encode_plan`, with the targets and repeats of `info`."""
    shared = [decode_record(_SHARED_CASE_FORM, fields, strict=False) for fields in data["shared"]]
    create_grader_id, create_origin = cache(GraderId), cache(Origin)
    cases = []
    for name, version, row, grader, episode_digest, grader_digest, line, index in data["cases"]:
        grader_version, file, fields = shared[index]
        cases.append(
            CaseRecord(
                CaseId(name, version=version, row=row),
                create_grader_id(grader, version=grader_version),
                episode_digest,
                grader_digest,
                origin=create_origin(file, line),
                **fields,
            )
        )
    only = None if data["only"] is None else tuple(data["only"])
    return Plan(tuple(cases), info.targets, info.repeats, only)


_ENCODE_FUNCTIONS: dict[type, _EncodeFunction] = {
    Enum: lambda member, _: member._value_,
    Blob: _encode_blob,
    Event: _encode_event,
    Reply: _encode_reply,
    Ledger: _encode_ledger,
    CaseRecord: _encode_case,
    Trial: _encode_trial,
}

_OPTIONAL: Any = NotRequired
_ENTRY: Any = TaggedUnion(
    lambda data: "replied" if "reply" in data else "sender" in data and "sent",
    {"sent": _create_entry_form(Sent), "replied": _create_entry_form(Replied)},
    "the entry's keys do not fit together: expected sender or reply",
)
CASE_FORM = Form(
    CaseRecord,
    construct_case,
    "Case",
    id=None,
    name=str,
    version=PositiveCount,
    row=str | None,
    grader_id=None,
    grader=str,
    grader_version=PositiveCount,
    origin=None,
    file=str,
    line=int,
)
_SHARED_CASE_FORM = Form(
    CaseRecord,
    lambda grader_version, file, **fields: (grader_version, file, fields),
    grader_version=int,
    file=str,
    **dict.fromkeys(_CASE_IDENTITY),
)
DETAILS_FORM = Form(Trial, **dict.fromkeys(_NON_DETAIL_KEYS))
"""Decodes the result of `encode_details` to keyword arguments for `Trial`."""

# Agents pass a provider's `None` for `refused`, `cut_off` and `reason`.
_FORMS: dict[type, Form] = {
    Reply: Form(
        Reply,
        _construct_reply,
        output_fields=_OPTIONAL[dict[str, Any] | None],
        refused=_OPTIONAL[bool | None],
        cut_off=_OPTIONAL[bool | None],
    ),
    Attachment: Form(Attachment, lambda blob, **labels: Attachment(blob, **labels)),
    Approval: Form(Approval, Approval, reason=_OPTIONAL[str | None]),
    Ledger: Form(Ledger, _construct_ledger, conversations=list[Conversation], entries=list[_ENTRY]),
    CaseRecord: CASE_FORM,
    Trial: Form(Trial, Trial, ledger=_OPTIONAL[Ledger], key=None),
}
