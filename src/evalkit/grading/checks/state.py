"""Checks on the state that an agent left in its environment."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
lazy from pydantic import TypeAdapter, ValidationError

from evalkit._utils.errors import ConfigError
from evalkit._utils.json_value import to_json_value
from evalkit._utils.text import format_count
from evalkit._utils.validation import (
    format_short_repr,
    format_validation_error,
    require_callable,
    require_text,
    require_type,
)
from evalkit.core.capture import NotCaptured
from evalkit.core.events import CallObserved, ReferenceCaptured
from evalkit.core.evidence import Evidence
from evalkit.core.ledger import Ledger, Replied
from evalkit.core.matching import Expected, Subset, format_stable_repr, parse_expected
from evalkit.core.outcomes import CallReference, Outcome
from evalkit.core.predicates import (
    PredicateResult,
    PredicateReturn,
    call_function,
    parse_predicate_result,
)
from evalkit.core.state import (
    DELETED,
    Path,
    State,
    StateChange,
    format_pointer,
    format_state_value,
    parse_pointer,
    resolve_path,
)
from evalkit.core.tool_calls import ToolCall
from evalkit.environments.snapshots import iterate_changes
from evalkit.fingerprints.digest import digest_text
from evalkit.grading.check import (
    Check,
    CheckEvaluation,
    CheckType,
    EvidenceBuilder,
    Params,
    build_check_name,
    cite_evidence,
    create_failure,
    create_pass,
    has_outcome,
)
from evalkit.grading.checks.custom import explain_result
from evalkit.grading.mutations import create_matching_value, replace_state_changes

_MAX_LISTED_DIFFERENCES = 10


class StateCheckType(CheckType):
    """Its mutations edit the captured state. `build_passing` returns changes that should pass."""

    def __init__(
        self, kind: str, build_passing: Callable[[Params, Evidence], Iterable[StateChange]]
    ) -> None:
        super().__init__(kind)
        self._build_passing = build_passing

    def needs_example(self, check: Check[Any]) -> bool:
        return False

    def force_outcome(
        self, check: Check[Any], outcome: Outcome, ledger: Ledger, build_evidence: EvidenceBuilder
    ) -> Ledger | None:
        evidence = build_evidence(ledger)
        try:
            if outcome is Outcome.PASSED:
                candidates = [tuple(self._build_passing(check.params, evidence))]
            else:
                before, _ = evidence.state.read_shared_states()
                candidates = [(), (StateChange("", "changed", before, "another state"),)]
        except NotCaptured:
            return None
        mutants = (replace_state_changes(ledger, changes) for changes in candidates)
        return next((m for m in mutants if has_outcome(check, outcome, m, build_evidence)), None)


class _IgnoredPaths:
    """JSON Pointers in which `*` matches any part of one key. Each covers its descendants."""

    def __init__(self, pointers: str | Iterable[str]) -> None:
        listed = [pointers] if isinstance(pointers, str) else list(pointers)
        for pointer in listed:
            if not parse_pointer(pointer):
                raise ConfigError("ignore= has '', the entire state, so nothing would be tested.")
        self.pointers = sorted(listed)
        patterns = [re.escape(pointer).replace(r"\*", "[^/]*") for pointer in listed]
        self._regex = re.compile("|".join(f"{p}(?:/.*)?" for p in patterns) or "(?!)", re.DOTALL)

    def covers(self, change: StateChange) -> bool:
        if self._regex.fullmatch(change.path):
            return True
        # `/log/*` also covers the creation of `/log`.
        is_new_container = change.kind == "added" and isinstance(change.after, (dict, list))
        return is_new_container and f"{change.path}/*" in self.pointers


def _build_expected_changes(params: Params, evidence: Evidence) -> Iterable[StateChange]:
    root = {"": evidence.state.before}
    for pointer in [*params["expected"], *params["deleted"]]:
        *parents, last = ("", *parse_pointer(pointer))
        container: Any = root
        try:
            for token in parents:
                is_list = isinstance(container, list)
                container = container[int(token)] if is_list else container.setdefault(token, {})
            key = int(last) if isinstance(container, list) else last
            if pointer in params["deleted"]:
                del container[key]
                continue
            value = create_matching_value(params["expected"][pointer])
            if isinstance(container, list) and key == len(container):
                container.append(value)
            else:
                container[key] = value
        except LookupError, AttributeError, TypeError, ValueError:
            return ()
    return iterate_changes(evidence.state.read_shared_states()[0], root[""])


_CHANGES_STATE = StateCheckType("changes_state", _build_expected_changes)


def changes_state(
    expected: Subset, *, ignore: str | Iterable[str] = (), name: str | None = None
) -> Check[Evidence]:
    """Require that the environment's final state has these values, and that nothing else changed.

    Args:
        expected: Maps JSON Pointers, such as `/orders/7/status`, to literals, patterns, types,
            predicates or `DELETED`. A dict is a subset: the value's other keys must not change,
            unless the entire value is new.
        ignore: Pointers whose changes do not count. `*` matches any part of one key.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If `expected` is empty, or a pointer is invalid.
    """
    require_type("expected", expected, Mapping, "Write {'/orders/7/status': 'refunded'}.")  # type: ignore[type-abstract]
    if not expected:
        raise ConfigError("changes_state has no expected values. For none, use preserves_state.")
    ignored = _IgnoredPaths(ignore)
    paths = {pointer: parse_pointer(pointer) for pointer in expected}
    matchers = {
        pointer: parse_expected("expected", {pointer: value})
        for pointer, value in expected.items()
        if value is not DELETED
    }
    values = {pointer: matcher.plain[pointer] for pointer, matcher in matchers.items()}
    values_by_path = {path: values.get(pointer, DELETED) for pointer, path in paths.items()}
    ancestors = {path[:length] for path in paths.values() for length in range(len(path))}

    def evaluate(evidence: Evidence) -> CheckEvaluation:
        state = evidence.state
        before, after = state.read_shared_states()
        problems = [
            _find_value_problem(pointer, matchers.get(pointer), before, after)
            for pointer in expected
        ]
        unexpected_changes = [
            unexpected
            for change in state.changes
            for unexpected in _iterate_unexpected(change, values_by_path, ancestors)
            if not ignored.covers(unexpected)
        ]
        problems += [f"unexpected change {change.describe()}" for change in unexpected_changes]
        evaluation = _decide_problems(list(filter(None, problems)), state)
        cited = unexpected_changes or [c for c in state.changes if not ignored.covers(c)]
        return _cite_changes(evaluation, evidence.ledger, cited)

    deleted = sorted(set(expected) - set(values))
    params = {"expected": values, "deleted": deleted, "ignore": ignored.pointers}
    displayed = values | dict.fromkeys(deleted, DELETED)
    name = build_check_name(name, "changes_state", displayed, ignore=ignored.pointers or None)
    return Check(name, _CHANGES_STATE, params, evaluate)


def _find_value_problem(
    pointer: str, matcher: Expected | None, before: object, after: object
) -> str | None:
    path = parse_pointer(pointer)
    value = resolve_path(after, path)
    if matcher is None:
        if value is not DELETED:
            return f"{pointer}: expected it to be deleted, saw {format_state_value(value)}"
        # Otherwise a misspelled pointer would pass an agent that does nothing.
        if resolve_path(before, path) is DELETED:
            return f"{pointer}: expected it to be deleted, but the initial state does not have it"
        return None
    if value is DELETED:
        return (
            f"{pointer}: expected {format_stable_repr(matcher.plain[pointer])}, but it is missing"
        )
    return matcher.find_mismatch({pointer: to_json_value(value)})


def _iterate_unexpected(
    change: StateChange, values_by_path: Mapping[Path, object], ancestors: set[Path]
) -> Iterator[StateChange]:
    """Yield the parts of `change` that no expected value accounts for."""
    path = parse_pointer(change.path)
    for length in range(len(path) + 1):
        prefix, rest = path[:length], path[length:]
        if prefix in values_by_path and _constrains_path(values_by_path[prefix], rest):
            return
    container = change.after if change.kind == "added" else None
    if path not in ancestors or not isinstance(container, (dict, list)):
        yield change
        return
    for key, item in container.items() if isinstance(container, dict) else enumerate(container):
        part = attrs.evolve(change, path=format_pointer((*path, key)), after=item)
        yield from _iterate_unexpected(part, values_by_path, ancestors)


def _constrains_path(expected: object, path: Path) -> bool:
    """Return false only if `path` goes through a key that a subset of `expected` omits."""
    for token in path:
        if not expected or not isinstance(expected, (dict, list)):
            return True
        item = resolve_path(expected, (token,))
        if item is DELETED:
            return isinstance(expected, list)
        expected = item
    return True


_PRESERVES_STATE = StateCheckType("preserves_state", lambda _params, _evidence: ())


def preserves_state(
    *, ignore: str | Iterable[str] = (), name: str | None = None
) -> Check[Evidence]:
    """Require that the environment's final state equals its initial state.

    Args:
        ignore: JSON Pointers whose changes do not count. `*` matches any part of one key.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If a pointer is invalid.
    """
    ignored = _IgnoredPaths(ignore)

    def evaluate(evidence: Evidence) -> CheckEvaluation:
        state = evidence.state
        changes = [change for change in state.changes if not ignored.covers(change)]
        evaluation = _decide_problems([f"unexpected change {c.describe()}" for c in changes], state)
        return _cite_changes(evaluation, evidence.ledger, changes)

    name = build_check_name(name, "preserves_state", ignore=ignored.pointers or None)
    return Check(name, _PRESERVES_STATE, {"ignore": ignored.pointers}, evaluate)


def _read_reference_state(calls: Sequence[ToolCall], ledger: Ledger) -> Any:
    digest = digest_calls(calls)
    for event in ledger.events:
        if isinstance(event, ReferenceCaptured) and event.calls_digest == digest:
            return State(event.before, event.changes).read_shared_states()[1]
    raise NotCaptured("the reference calls were not executed; grade this with ek.run or ek.regrade")


def digest_calls(calls: Sequence[ToolCall]) -> str:
    return digest_text(json.dumps([(c.name, c.arguments, c.status) for c in calls], sort_keys=True))


MATCHES_REFERENCE_STATE = StateCheckType(
    "matches_reference_state",
    lambda params, evidence: iterate_changes(
        evidence.state.read_shared_states()[0],
        _read_reference_state(params["calls"], evidence.ledger),
    ),
)


def matches_reference_state(
    calls: Iterable[ToolCall], *, ignore: str | Iterable[str] = (), name: str | None = None
) -> Check[Evidence]:
    """Require the state that `calls` leave in a fresh environment, however the agent reached it.

    The calls run without faults or approvals. If one fails, the trial is errored, unless that call
    has `status="failed"`.

    Args:
        calls: The calls of a correct solution, in order.
        ignore: JSON Pointers whose differences do not count. `*` matches any part of one key.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If `calls` has anything but `ToolCall`s, or a pointer is invalid.
    """
    fix = "Use ek.ToolCall(name, arguments)."
    require_type("calls", calls, Iterable, "Pass a list of ek.ToolCall(name, arguments).")  # type: ignore[type-abstract]
    reference = tuple(require_type("Each of calls", call, ToolCall, fix) for call in calls)
    ignored = _IgnoredPaths(ignore)

    def evaluate(evidence: Evidence) -> CheckEvaluation:
        state = evidence.state
        expected = _read_reference_state(reference, evidence.ledger)
        differences = iterate_changes(expected, state.read_shared_states()[1])
        problems = [_describe_difference(each) for each in differences if not ignored.covers(each)]
        changes = [change for change in state.changes if not ignored.covers(change)]
        return _cite_changes(_decide_problems(problems, state), evidence.ledger, changes)

    tools = [call.name for call in reference]
    return Check(
        build_check_name(name, "matches_reference_state", *tools, ignore=ignored.pointers or None),
        MATCHES_REFERENCE_STATE,
        {"calls": reference, "ignore": ignored.pointers},
        evaluate,
    )


def _describe_difference(difference: StateChange) -> str:
    expected = "nothing" if difference.kind == "added" else format_state_value(difference.before)
    actual = "nothing" if difference.kind == "deleted" else format_state_value(difference.after)
    return f"{difference.path or '(root)'}: expected {expected}, saw {actual}"


_ASSERTS_STATE = CheckType("asserts_state")


def asserts_state[M](
    model: type[M], name: str, detail: str, predicate: Callable[[M, M], PredicateReturn]
) -> Check[Evidence]:
    """Pass if a predicate of the initial and the final state is true, and otherwise fail.

    Args:
        model: The type to validate both states as. A final state that does not fit it fails.
        name: The check's name in reports.
        detail: What a correct agent leaves behind.
        predicate: A function from `before` and `after` to a bool or a `PredicateResult`. It may
            be async.

    Returns:
        The check.

    Raises:
        ConfigError: If `model` is no type, `detail` is blank or `predicate` is not callable.
    """
    if not callable(model):
        raise ConfigError(f"model must be the state's type, not {format_short_repr(model)}.")
    require_text("detail", detail)
    require_callable("predicate", predicate)
    adapter = TypeAdapter(model)

    def evaluate(evidence: Evidence) -> CheckEvaluation:
        state = evidence.state
        before_json, after_json = map(json.dumps, state.read_shared_states())
        before = adapter.validate_json(before_json)
        try:
            after = adapter.validate_json(after_json)
        except ValidationError as error:
            problems = format_validation_error(error, limit=5, root="state")
            return create_failure(f"the final state does not fit its type: {problems}")
        result = parse_predicate_result(call_function(predicate, before, after))
        if not result.passed and not result.detail:
            result = PredicateResult(False, _describe_changes(state), cites=result.cites)
        return explain_result(result, evidence, detail, is_passed=result.passed)

    params = {"model": model, "detail": detail, "predicate": predicate}
    return Check(name, _ASSERTS_STATE, params, evaluate)


def _decide_problems(problems: Sequence[str], state: State) -> CheckEvaluation:
    if problems:
        return create_failure(_join_differences(problems, len(problems)))
    return create_pass(_describe_changes(state))


def _cite_changes(
    evaluation: CheckEvaluation, ledger: Ledger, changes: Iterable[StateChange]
) -> CheckEvaluation:
    """Return `evaluation`, citing the calls that made `changes`."""
    call_indexes = {change.call_index for change in changes}
    observed = (event for event in ledger.events if isinstance(event, CallObserved))
    events = [event for index, event in enumerate(observed) if index in call_indexes]
    # An event is anchored to the message before the reply. Arguments are not hashable.
    keys = {(e.entry_index + 1, e.call.name, repr(e.call.arguments)) for e in events}
    references = [
        CallReference(entry_index, call_index)
        for entry_index, entry in enumerate(ledger)
        if isinstance(entry, Replied)
        for call_index, call in enumerate(entry.reply.tool_calls or ())
        if (entry_index, call.name, repr(call.arguments)) in keys
    ]
    return cite_evidence(evaluation, (), references)


def _describe_changes(state: State) -> str:
    lines = [change.describe() for change in state.changes[:_MAX_LISTED_DIFFERENCES]]
    return _join_differences(lines, len(state.changes)) or "the state did not change"


def _join_differences(lines: Sequence[str], total_count: int) -> str:
    listed = list(lines[:_MAX_LISTED_DIFFERENCES])
    if total_count > len(listed):
        listed.append(format_count(total_count - len(listed), "more difference"))
    return "; ".join(listed)
