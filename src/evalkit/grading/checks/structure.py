"""Checks on JSON and structured output."""

import json
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from typing import Any, NoReturn, override

lazy from pydantic import PydanticUserError, TypeAdapter

from evalkit._utils.errors import ConfigError
from evalkit._utils.json_value import to_json_value
from evalkit._utils.text import strip_code_fence
from evalkit.core.capture import EvidenceKind
from evalkit.core.evidence import Evidence, Output, get_output_fields
from evalkit.core.matching import Subset, parse_expected
from evalkit.core.outcomes import Outcome
from evalkit.grading.check import (
    Check,
    CheckEvaluation,
    CheckType,
    Params,
    build_check_name,
    create_failure,
    create_pass,
    create_undecided,
    quote_text,
)
from evalkit.grading.mutations import (
    Mutation,
    create_matching_value,
    set_fields,
)

_VALID_JSON = CheckType(
    "valid_json",
    failing=lambda _: set_fields(text=""),
    passing=lambda _: set_fields(text="{}"),
    citation="final",
)


def valid_json(*, name: str | None = None) -> Check[Evidence]:
    """Require that the final reply is JSON, with no prose or Markdown fence around it.

    Args:
        name: The check's name in reports.

    Returns:
        The check.
    """

    def evaluate(evidence: Evidence) -> CheckEvaluation:
        if gap := evidence.final.find_gap(EvidenceKind.TEXT):
            return create_undecided(gap)
        try:
            _parse_json(evidence.final.text)
        except ValueError as error:
            return create_failure(f"expected JSON ({error}), saw {quote_text(evidence.final.text)}")
        return create_pass("the text is JSON")

    return Check(build_check_name(name, "valid_json"), _VALID_JSON, {}, evaluate)


class _OutputMatchesType(CheckType):
    @override
    def list_mutations(
        self, params: Params, outcome: Outcome, evidence: Evidence
    ) -> Iterable[Mutation]:
        subset = params["subset"]
        if outcome is Outcome.PASSED:
            plain = to_json_value(evidence.value) if isinstance(evidence, Output) else None
            fields = plain if isinstance(plain, dict) else {}
            return [set_fields(output=fields | create_matching_value(subset))]
        if isinstance(evidence, Output):
            return (set_fields(output=output) for output in vary_output(evidence.value, subset))
        return super().list_mutations(params, outcome, evidence)


_OUTPUT_MATCHES = _OutputMatchesType(
    "output_matches", failing=lambda _: set_fields(text="", output=None), citation="final"
)


def output_matches(subset: Subset, *, name: str | None = None) -> Check[Evidence]:
    """Require values in the final output or, if there is none, in the JSON of the reply's text.

    Args:
        subset: The expected fields: literals, patterns, types or predicates.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If `subset` is empty or not a mapping.
    """
    expected = parse_expected("The subset for output_matches", subset)

    def evaluate(evidence: Evidence, lenient: bool = False) -> CheckEvaluation:
        final = evidence.final
        output = evidence.value if isinstance(evidence, Output) else final.output
        if final.output is None and (gap := final.find_gap(EvidenceKind.TEXT)):
            return create_undecided(gap)
        try:
            text = strip_code_fence(final.text)
            actual = _parse_json(text) if output is None else _serialize_with_aliases(output)
        except ValueError:
            detail = f"expected output or JSON, saw {quote_text(final.text)}"
            # The object may be there, malformed or inside prose.
            return (
                create_undecided(detail)
                if lenient and "{" in final.text
                else create_failure(detail)
            )
        mismatch = expected.find_mismatch(actual, lenient=lenient)
        return create_failure(mismatch) if mismatch else create_pass("the output matches")

    name = build_check_name(name, "output_matches", expected.plain)
    return Check(
        name,
        _OUTPUT_MATCHES,
        {"subset": expected.plain},
        evaluate,
        run_negated=partial(evaluate, lenient=True),
    )


def _serialize_with_aliases(output: object) -> Any:
    plain = to_json_value(output)
    return (get_output_fields(output) or {}) | plain if isinstance(plain, dict) else plain


def _parse_json(text: str) -> Any:
    try:
        return to_json_value(json.loads(text, parse_constant=_reject_constant))
    except RecursionError, ConfigError:
        raise ValueError("it is nested too deeply") from None


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def vary_output(value: object, subset: dict[str, Any]) -> Iterator[object]:
    """Yield the output with one value changed at a time, starting with the keys of `subset`."""
    plain = to_json_value(value)
    if isinstance(plain, dict):
        plain = dict(sorted(plain.items(), key=lambda pair: pair[0] not in subset))
    return _vary_value(plain, _list_enum_values(type(value)))  # type: ignore[arg-type]


def _vary_value(value: Any, choices: tuple[object, ...]) -> Iterator[object]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from ({**value, key: variant} for variant in _vary_value(item, choices))
            yield {name: member for name, member in value.items() if name != key}
        return
    if isinstance(value, bool):
        yield not value
    elif isinstance(value, (int, float)):
        yield from (value + 1, value - 1, value / 2, 0)
    elif isinstance(value, str):
        yield from (f"{value}x", "", *choices)
    elif isinstance(value, list):
        yield from (value[:-1], value + value[-1:], ["x"], [0], *([each] for each in choices))
    else:
        yield from ("x", 1, True, *choices)
    yield None


@lru_cache(maxsize=256)
def _list_enum_values(model: type) -> tuple[object, ...]:
    """Return the values of the literals and enums in the schema of `model`."""
    try:
        pending: list[Any] = [TypeAdapter(model).json_schema()]
    except PydanticUserError:  # A field that JSON Schema cannot describe.
        return ()
    values: list[object] = []
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            values += node["enum"] if isinstance(node.get("enum"), list) else []
            pending += node.values()
        elif isinstance(node, list):
            pending += node
    return tuple(values)
