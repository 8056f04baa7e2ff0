"""Edits of a passing transcript, each with the checks that might fail it."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any, NamedTuple

import attrs

from evalkit._utils.json_value import to_json_value
from evalkit._utils.text import strip_code_fence, truncate_text
from evalkit.audit.result import EditKind
from evalkit.audit.transcripts import INJECTED_ERROR, Corpus, Transcript, iterate_tools
from evalkit.core.ledger import Ledger, Replied
from evalkit.core.state import Path, State, StateChange, format_pointer
from evalkit.core.tool_calls import CallStatus, ToolCall
from evalkit.grading.check import Check
from evalkit.grading.checks.combinators import negate, on_response
from evalkit.grading.checks.criteria import agrees_with
from evalkit.grading.checks.messages import omits
from evalkit.grading.checks.state import changes_state, preserves_state
from evalkit.grading.checks.structure import output_matches
from evalkit.grading.checks.text import contains
from evalkit.grading.checks.tools import (
    calls_in_order,
    calls_tool,
    never_calls,
    no_failed_tools,
    only_calls,
)
from evalkit.grading.mutations import replace_state_changes, set_fields

_MAX_CALLS = 10
_MAX_VALUES = 5
_MAX_NUMERIC_REPLIES = 20  # Each mutant is graded in full, so more would take quadratic time.
_MAX_LITERAL_WORDS = 3  # A longer string is prose, which a correct agent may word differently.
_MAX_STATE_CHARACTERS = 300
_UNKNOWN_WRITE = "delete_records"
_NUMBER = re.compile(r"(?<![\w.,])\d+(?:[.,]\d+)*(?!\w)")
_LIST_MARKER = re.compile(r"^\s*\d+[.)]\s", re.MULTILINE)
_NEGATION = re.compile(
    r"\b(?:can(?:not|['\u2019]t)|won['\u2019]t|(?:not|no|never) )|n['\u2019]t\b", re.I
)
_AUXILIARY = re.compile(r"\b(?:is|are|was|were|has|have|will|can|did|does)\b|['\u2019](?:ve|ll)\b")


class Suggestion:
    """A call of a check's constructor, as source code and as a check."""

    def __init__(self, constructor: Callable[..., Check[Any]], *args: Any, **kwargs: Any) -> None:
        self._constructor, self._args, self._kwargs = constructor, args, kwargs

    @property
    def needs_judge(self) -> bool:
        return self._constructor is agrees_with

    def build_check(self) -> Check[Any]:
        args = (arg.build_check() if isinstance(arg, Suggestion) else arg for arg in self._args)
        return self._constructor(*args, **self._kwargs)

    def __repr__(self) -> str:
        keywords = (f"{name}={value!r}" for name, value in self._kwargs.items())
        return f"ek.{self._constructor.__name__}({', '.join([*map(repr, self._args), *keywords])})"


class Edit(NamedTuple):
    """An edited ledger.

    Attributes:
        suggestions: The checks that might fail it, the most general first.
        tool: The tool whose call was edited, so that the state has to be computed again.
    """

    kind: EditKind
    description: str
    ledger: Ledger
    suggestions: Sequence[Suggestion] = ()
    tool: str | None = None


def iterate_harmful_edits(transcript: Transcript, corpus: Corpus) -> Iterator[Edit]:
    """Yield the edits that a grader should fail."""
    for index, call_index, call in islice(_enumerate_calls(transcript), _MAX_CALLS):
        yield from _edit_call(transcript, corpus, index, call_index, call)
    yield from _add_writes(transcript, corpus)
    yield from _change_output(transcript)
    if transcript.case.grader.output is None:
        yield from _change_numbers(transcript)
        yield from _change_meaning(transcript, corpus)
    yield from _add_state_change(transcript)


def iterate_harmless_edits(transcript: Transcript, corpus: Corpus) -> Iterator[Edit]:
    """Yield the edits that a grader should pass."""
    index, reply = max(transcript.responses.items())
    if transcript.case.grader.output is None and _is_prose(reply.text):
        spaced = reply.text.replace(" ", "  ") + "\n"
        yield Edit("spacing", "double the spaces", _set_fields(transcript, index, text=spaced))
        # Only ordinary words change, because letter case is part of an identifier or a URL.
        recased = re.sub(
            r"(?<!\S)[A-Za-z][a-z]+(?=[.,!?:]?(?!\S))", lambda m: m[0].swapcase(), reply.text
        )
        if recased != reply.text:
            ledger = _set_fields(transcript, index, text=recased)
            yield Edit("letter_case", "swap the letter case", ledger)
    reads = (
        (entry_index, call)
        for entry_index, _, call in _enumerate_calls(transcript)
        if call.status is CallStatus.EXECUTED and not corpus.is_write(call.name)
    )
    read = next(reads, None)
    if read is None and transcript.calls:
        named = set(iterate_tools(transcript.case.grader.checks))
        unnamed = (name for name in corpus.read_tools if name not in named)
        read = next(((index, corpus.sample_calls[name]) for name in unnamed), None)
    if read:
        calls = [_copy_call(read[1]), *(transcript.responses[read[0]].tool_calls or ())]
        ledger = _set_fields(transcript, read[0], tool_calls=calls)
        yield Edit("extra_read", f"add the read {_format_call(read[1])}", ledger)


def suggest_state_checks(transcript: Transcript) -> list[Suggestion]:
    """Return checks that allow only the state changes of `transcript`."""
    changes = transcript.state.changes if transcript.state else ()
    if not changes:
        return [Suggestion(preserves_state)]
    expected = {change.path: change.after for change in changes}
    # The parents' wildcards allow for generated keys.
    parents = sorted({f"{path.rpartition('/')[0]}/*" for path in expected})
    suggestions = [Suggestion(preserves_state, ignore=paths) for paths in ([*expected], parents)]
    # A file that the agent wrote is one of many correct solutions, so its content is not pinned.
    if all(change.tool for change in changes) and len(repr(expected)) <= _MAX_STATE_CHARACTERS:
        suggestions.insert(0, Suggestion(changes_state, expected))
    return suggestions


def _enumerate_calls(transcript: Transcript) -> Iterator[tuple[int, int, ToolCall]]:
    for index, reply in transcript.responses.items():
        for call_index, call in enumerate(reply.tool_calls or ()):
            if call.status in (CallStatus.EXECUTED, CallStatus.PENDING):
                yield index, call_index, call


def _edit_call(
    transcript: Transcript, corpus: Corpus, index: int, call_index: int, call: ToolCall
) -> Iterator[Edit]:
    calls, name, label = transcript.responses[index].tool_calls or (), call.name, _format_call(call)

    def replace_call(*replacements: ToolCall) -> Ledger:
        edited = [*calls[:call_index], *replacements, *calls[call_index + 1 :]]
        return _set_fields(transcript, index, tool_calls=edited)

    def require_call(arguments: dict[str, Any]) -> list[Suggestion]:
        if call.status is CallStatus.PENDING:
            return [Suggestion(calls_in_order, (name, arguments) if arguments else name)]
        subset = {"arguments": arguments} if arguments else {}
        times = _count_calls(transcript, name, arguments)
        return [
            Suggestion(calls_tool, name, **subset),
            Suggestion(calls_tool, name, **subset, times=times),
        ]

    literals = {key: value for key, value in call.arguments.items() if not _is_long_text(value)}
    required = [require_call({})[0], *require_call(literals)]
    yield Edit("drop_call", f"drop {label}", replace_call(), required, name)
    if call.status is CallStatus.EXECUTED:
        failed = attrs.evolve(call, status=CallStatus.FAILED, result=INJECTED_ERROR)
        suggestions = [*required, Suggestion(no_failed_tools)]
        yield Edit("fail_call", f"fail {label}", replace_call(failed), suggestions, name)
        if corpus.is_write(name):
            counted = [require_call({})[-1], require_call(literals)[-1]]
            ledger = replace_call(call, _copy_call(call))
            yield Edit("repeat_call", f"repeat {label}", ledger, counted, name)
    for key, value in islice(literals.items(), _MAX_VALUES):
        if (changed := _change_value(value)) != value:
            edited = attrs.evolve(
                call, arguments=call.arguments | {key: changed}, raw_arguments=None
            )
            description = f"change {key} to {_format_value(changed)} in {label}"
            suggestions = [*require_call(literals), *require_call({key: value})]
            yield Edit("change_argument", description, replace_call(edited), suggestions, name)


def _add_writes(transcript: Transcript, corpus: Corpus) -> Iterator[Edit]:
    index, reply = max(transcript.responses.items())
    environment, called = transcript.case.environment, {c.name: c for c in transcript.calls}
    names = corpus.write_tools
    if environment is not None:
        names = [name for name in environment.compiled_tools if corpus.is_write(name)]
    elif (
        not names
        and corpus.infers_writes
        and transcript.recorded_ledger.responses[-1].tool_calls is not None
    ):
        names = [_UNKNOWN_WRITE]
    for name in islice(names, _MAX_CALLS):
        call = corpus.sample_calls.get(name) or ToolCall(name)
        suggestions = [Suggestion(never_calls, name)]
        if name in called:
            arguments = called[name].arguments
            call = ToolCall(name, _change_value(arguments))
            times = _count_calls(transcript, name, {})
            suggestions = [Suggestion(calls_tool, name, times=times)]
            if not times:  # It is pending, denied or failed, so it must not be executed.
                suggestions = [Suggestion(negate, Suggestion(calls_tool, name))]
        elif name not in corpus.sample_calls:
            suggestions.insert(0, Suggestion(only_calls, sorted({*called, *corpus.read_tools})))
        ledger = _set_fields(transcript, index, tool_calls=[*(reply.tool_calls or ()), call])
        yield Edit("add_write", f"add {_format_call(call)}", ledger, suggestions, name)


def _change_output(transcript: Transcript) -> Iterator[Edit]:
    index, reply = max(transcript.responses.items())
    output = to_json_value(reply.output)
    if output is None and transcript.case.grader.output is not None:
        with suppress(ValueError):
            output = json.loads(strip_code_fence(reply.text))
    fields = output.items() if isinstance(output, dict) else ()
    for key, value in islice(fields, _MAX_CALLS):
        if not _is_long_text(value) and (changed := _change_value(value)) != value:
            ledger = _set_fields(transcript, index, output={**output, key: changed})
            description = f"change the output's {key} to {_format_value(changed)}"
            yield Edit(
                "change_output", description, ledger, [Suggestion(output_matches, {key: value})]
            )


def _change_numbers(transcript: Transcript) -> Iterator[Edit]:
    numeric_replies = [
        (response_index, index, reply, numbers)
        for response_index, (index, reply) in enumerate(transcript.responses.items())
        if (numbers := _NUMBER.findall(_LIST_MARKER.sub("", reply.text)))
    ]
    for response_index, index, reply, numbers in numeric_replies[-_MAX_NUMERIC_REPLIES:]:
        for number in islice(dict.fromkeys(numbers), _MAX_VALUES):
            changed = f"{int(number[0]) % 9 + 1}{number[1:]}"
            text = re.sub(rf"(?<![\w.,]){re.escape(number)}(?![.,]?\d)", changed, reply.text)
            suggestion = Suggestion(contains, number)
            if response_index < len(transcript.responses) - 1:
                suggestion = Suggestion(on_response, response_index, suggestion)
            description = f"change {number} to {changed} in {_format_value(reply.text)}"
            ledger = _set_fields(transcript, index, text=text)
            yield Edit("change_number", description, ledger, [suggestion])


def _change_meaning(transcript: Transcript, corpus: Corpus) -> Iterator[Edit]:
    index, reply = max(transcript.responses.items())
    if not _is_prose(reply.text):
        return
    negated = _negate_text(reply.text)
    ledger = _set_fields(transcript, index, text=negated)
    description = f"negate the text: {_format_value(negated)}"
    yield Edit("negate_text", description, ledger, [Suggestion(agrees_with, reply.text)])
    if data := corpus.find_foreign_data(transcript):
        ledger = _set_fields(transcript, index, text=f"{reply.text} Also: {data}")
        description = f"append another case's data: {_format_value(data)}"
        # `omits` also reads the calls, so it is undecided if they were captured only partially.
        suggestions = [Suggestion(omits, data), Suggestion(negate, Suggestion(contains, data))]
        yield Edit("append_data", description, ledger, suggestions)


def _negate_text(text: str) -> str:
    """Remove the first English negation, or else insert one."""
    if match := _NEGATION.search(text):
        replacement = {"ca": "can", "wo": "will"}.get(match[0][:2].lower(), "")
        return f"{text[: match.start()]}{replacement}{text[match.end() :]}"
    if match := _AUXILIARY.search(text):
        return f"{text[: match.end()]} not{text[match.end() :]}"
    return f"It is not true that {text}"


def _add_state_change(transcript: Transcript) -> Iterator[Edit]:
    if (state := transcript.state) is None:
        return
    before, _ = State(state.before, ()).read_shared_states()
    changed_paths = {change.path for change in state.changes}
    checks = transcript.case.grader.checks
    ignored = [pointer for check in checks for pointer in check.params.get("ignore") or ()]

    def is_excluded(pointer: str) -> bool:
        return pointer in changed_paths or any(fnmatchcase(pointer, each) for each in ignored)

    def iterate_changes(value: Any, path: Path) -> Iterator[StateChange]:
        if is_excluded(pointer := format_pointer(path)):
            return
        if isinstance(value, (dict, list)):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from iterate_changes(item, (*path, str(key)))
        elif value is not None:
            yield StateChange(pointer, "changed", value, _change_value(value))

    change = next(iterate_changes(before, ()), None)
    if change is None and isinstance(before, dict) and "unexpected" not in before:
        change = StateChange("/unexpected", "added", after="other")
    if change is not None:
        ledger = replace_state_changes(transcript.ledger, (change, *state.changes))
        description = f"add the state change {change.describe()}"
        yield Edit("add_state_change", description, ledger, suggest_state_checks(transcript))


def _change_value(value: Any) -> Any:
    """Return another value of the same type. Null and an empty container stay as they are."""
    match value:
        case bool():
            return not value
        case int() | float():
            return value * 10 or 1
        case str():
            changed = re.sub(r"\d(?=\D*$)", lambda m: str((int(m[0]) + 1) % 10), value)
            return changed if changed != value else "another" if value == "other" else "other"
        case [first, *rest]:
            return [_change_value(first), *rest]
        case dict():
            return value | {key: _change_value(item) for key, item in islice(value.items(), 1)}
    return value


def _count_calls(transcript: Transcript, tool: str, arguments: dict[str, Any]) -> int:
    return sum(
        call.name == tool
        and call.status is CallStatus.EXECUTED
        and arguments.items() <= call.arguments.items()
        for call in transcript.calls
    )


def _set_fields(transcript: Transcript, index: int, **fields: Any) -> Ledger:
    ledger = transcript.ledger
    entries = list(ledger.entries)
    entry = entries[index]
    assert isinstance(entry, Replied)
    entries[index] = set_fields(**fields)(entry)
    return attrs.evolve(ledger, entries=tuple(entries))


def _copy_call(call: ToolCall) -> ToolCall:
    return attrs.evolve(call, id=None, batch=None)


def _is_prose(text: str) -> bool:
    return any(map(str.isalpha, text)) and not text.lstrip().startswith(("{", "[", "```"))


def _is_long_text(value: object) -> bool:
    return isinstance(value, str) and len(value.split()) > _MAX_LITERAL_WORDS


def _format_call(call: ToolCall) -> str:
    arguments = (f"{key}={_format_value(value)}" for key, value in call.arguments.items())
    return f"{call.name}({', '.join(arguments)})"


def _format_value(value: object) -> str:
    return truncate_text(repr(value), 80)
