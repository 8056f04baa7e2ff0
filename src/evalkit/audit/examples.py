"""Replaying a grader's examples and comparing their grades with the expected ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from evalkit._utils.errors import GradingRefused, RefusalReason
from evalkit.core.ledger import Ledger, Replied
from evalkit.core.outcomes import CheckResult, Grade, Outcome
from evalkit.core.replies import UNKNOWN_USAGE, Usage
from evalkit.grading.grader import Example, Grader
from evalkit.suites.case import Case
from evalkit.suites.replay import replay_example_ledger


class ExampleResult(NamedTuple):
    """An example replayed in one case's episode, with its grade or the grading error."""

    example: Example
    case: Case[Any]
    ledger: Ledger
    grade: Grade | GradingRefused

    @property
    def has_valid_response_count(self) -> bool:
        """Whether it has as many replies as the episode takes."""
        grade = self.grade
        return isinstance(grade, Grade) or grade.reason is not RefusalReason.RESPONSE_COUNT

    @property
    def mismatch(self) -> tuple[str, str] | None:
        """How the grade differs from the expected one and the fix, or `None`."""
        example, grade = self.example, self.grade
        if isinstance(grade, GradingRefused):
            fix = "Give it one reply for each graded response of the episode."
            return (
                f"cannot be graded: {grade.detail}",
                "Correct that code." if self.has_valid_response_count else fix,
            )
        results = {result.name: result for result in grade.checks}
        for name in example.fails:
            check_result = results.get(name)
            if check_result is None or check_result.outcome is not Outcome.FAILED:
                actual = (
                    f"{check_result.outcome} ({check_result.detail})"
                    if check_result
                    else Outcome.PASSED
                )
                problem = f"should fail {name!r}, but that check comes out {actual}"
                return problem, "Correct the check, or the example."
        if grade.outcome is example.expect:
            return None
        problem = f"should come out {example.expect}, but comes out {grade.outcome}"
        if grade.outcome is not Outcome.PASSED:
            cause = next(
                result
                for result in _list_deciding_results(grade)
                if result.outcome is grade.outcome
            )
            problem += f" on {cause.name!r}: {cause.detail}"
        if grade.outcome is Outcome.FAILED or find_blocking_check(grade):
            return problem, "Correct the example, or the check."
        return problem, f'Correct the checks or, if that is right, give expect="{grade.outcome}".'

    def get_proven_checks(self) -> set[str]:
        """Return the checks whose removal would change the example's result."""
        assert isinstance(self.grade, Grade)
        failing = [
            result.name
            for result in _list_deciding_results(self.grade)
            if result.outcome is Outcome.FAILED
        ]
        return {*self.example.fails, *(failing if len(failing) == 1 else ())}


def is_meant_to_pass(example: Example) -> bool:
    return Outcome.FAILED not in (example.expect, *example.judged.values())


def replay_example(example: Example, case: Case[Any]) -> ExampleResult:
    ledger = replay_example_ledger(case, example)
    return ExampleResult(example, case, ledger, try_grade(case.grader, ledger))


def try_grade(grader: Grader[Any], ledger: Ledger) -> Grade | GradingRefused:
    try:
        return grader.grade_ledger(ledger)
    except GradingRefused as error:
        return error


def find_blocking_check(grade: Grade) -> CheckResult | None:
    """Return a check that prevents a pass regardless of a judge's verdict, if any."""
    unpassed = (
        result for result in _list_deciding_results(grade) if result.outcome is not Outcome.PASSED
    )
    return next((result for result in unpassed if not result.awaits_judge), None)


def find_pass_blocker(replayed: ExampleResult) -> str | None:
    """Describe why an example does not show that the grader can pass, or return `None`.

    Uncaptured evidence counts as empty, so a plain string satisfies `never_calls`.
    """
    if isinstance(replayed.grade, Grade) and find_blocking_check(replayed.grade) is None:
        return None
    grade = try_grade(replayed.case.grader, fill_uncaptured_fields(replayed.ledger))
    if isinstance(grade, GradingRefused):
        return grade.detail
    blocker = find_blocking_check(grade)
    return f"{blocker.name!r} does not pass: {blocker.detail}" if blocker else None


def fill_uncaptured_fields(ledger: Ledger) -> Ledger:
    """Return `ledger` with uncaptured calls, delegations and usage set to empty or zero."""
    entries = list(ledger)
    for index, entry in enumerate(entries):
        if isinstance(entry, Replied):
            reply, usage = entry.reply, entry.reply.usage or UNKNOWN_USAGE
            complete_reply = attrs.evolve(
                reply,
                tool_calls=reply.tool_calls or (),
                delegations=reply.delegations or (),
                usage=Usage(usage.input_tokens or 0, usage.output_tokens or 0, usage.cost or 0.0),
            )
            entries[index] = attrs.evolve(entry, reply=complete_reply)
    return attrs.evolve(ledger, entries=tuple(entries))


def _list_deciding_results(grade: Grade) -> Sequence[CheckResult]:
    return [result for result in grade.checks if not result.advisory]
