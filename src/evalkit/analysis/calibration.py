"""Measurement of a judge's agreement with the examples that have `judged=` labels."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, Unpack

import attrs

from evalkit._utils.errors import ConfigError, GradingRefused
from evalkit._utils.event_loop import run_blocking
from evalkit._utils.json_value import to_text
from evalkit._utils.records import frozen
from evalkit._utils.text import escape_unprintable, format_count, truncate_text
from evalkit._utils.validation import require_fraction, require_type
from evalkit.config import RequestOptions
from evalkit.core.ids import CaseId, GraderId, Origin
from evalkit.core.ledger import Ledger
from evalkit.core.outcomes import CheckResult, Grade, Outcome
from evalkit.core.replies import Reply, Usage
from evalkit.core.scope import run_scope
from evalkit.core.tool_calls import ADDED_FIELD
from evalkit.grading.grader import Example
from evalkit.grading.judge import Judge
from evalkit.results.exit_status import ExitCode, Problem
from evalkit.results.judgment import JudgeInfo, Judgment
from evalkit.runner.options import (
    DEFAULT_CONCURRENCY,
    SecretOptions,
    collect_secrets,
    create_run_scope,
    validate_options,
)
from evalkit.stats.agreement import cohen_kappa
from evalkit.suites.case import Case, Member
from evalkit.suites.replay import replay_example_ledger
from evalkit.suites.selection import Selection, select
from evalkit.suites.suite import to_suite


@frozen
class LabelledExample:
    """One example's label for one check, and the judge's answer.

    Attributes:
        case_id: The case in whose episode the example was replayed.
        check: The check's name.
        origin: Where the example is defined.
        reply: The example's last reply.
        expected: The label.
        outcome: The actual outcome, or `None` if the judge's model did not answer.
        reason: The explanation of `outcome`.
        transcript_digest: The identity of the transcript, if it is a run's.
        note: The labeller's comment.
    """

    case_id: CaseId
    check: str
    origin: Origin
    reply: str
    expected: Outcome
    outcome: Outcome | None
    reason: str
    transcript_digest: str = attrs.field(default="", metadata=ADDED_FIELD)
    note: str = attrs.field(default="", metadata=ADDED_FIELD)


@frozen
class CoverageGap:
    """A judged `check` of a grader that has no example labelled with the `missing` outcomes."""

    grader_id: GraderId
    check: str
    missing: tuple[Outcome, ...]


class LabelledTranscript(Protocol):
    """A transcript with labels, and its grade before any judge saw it."""

    @property
    def ledger(self) -> Ledger: ...

    @property
    def grade(self) -> Grade: ...

    def list_labelled_checks(self, *, awaits_judge: bool) -> list[CheckResult]: ...

    def build_label(self, check: str, outcome: Outcome | None, reason: str) -> LabelledExample: ...


def format_reply(reply: Reply) -> str:
    return reply.text if reply.text or reply.output is None else to_text(reply.output)


class GradedExample(NamedTuple):
    """An example that was replayed in a case's episode and graded without a judge."""

    case: Case[Any]
    example: Example
    ledger: Ledger
    grade: Grade

    def list_labelled_checks(self, *, awaits_judge: bool) -> list[CheckResult]:
        """List the labelled checks whose `awaits_judge` equals the argument."""
        judged = self.example.judged
        return [c for c in self.grade.checks if c.name in judged and c.awaits_judge is awaits_judge]

    def build_label(self, check: str, outcome: Outcome | None, reason: str) -> LabelledExample:
        example, reply = self.example, format_reply(self.example.replies[-1])
        expected = example.judged[check]
        return LabelledExample(
            self.case.id, check, example.origin, reply, expected, outcome, reason
        )


def grade_labelled_examples(cases: Iterable[Case[Any]]) -> list[GradedExample]:
    """Grade each labelled example once, however many cases use its grader."""
    cases_by_grader: dict[object, list[Case[Any]]] = {}
    for case in cases:
        cases_by_grader.setdefault(case.grader, []).append(case)
    return [
        _grade_example(grader_cases, example)
        for grader_cases in cases_by_grader.values()
        for example in grader_cases[0].grader.examples
        if example.judged
    ]


def _grade_example(cases: list[Case[Any]], example: Example) -> GradedExample:
    """Grade `example` in the first of `cases` whose episode can replay it."""
    for case in cases:
        ledger = replay_example_ledger(case, example)
        if ledger.failure is None:
            break
    try:
        return GradedExample(case, example, ledger, case.grader.grade_ledger(ledger))
    except GradingRefused as refused:
        raise ConfigError(
            f"The example at {example.origin} cannot be graded in {case.id}: {refused.detail}. "
            "Correct it; `evalkit check` lists every such example."
        ) from None


def find_coverage_gaps(
    cases: Iterable[Case[Any]], samples: Iterable[GradedExample]
) -> tuple[CoverageGap, ...]:
    """Find the criteria that lack a passing or a failing example in `samples`."""
    # Checks are keyed by index, because each row of a table may name them differently.
    names: dict[tuple[GraderId, int], str] = {}
    for grader in dict.fromkeys(case.grader for case in cases):
        for index, check in enumerate(grader.checks):
            if check.uses_judge:
                names.setdefault((grader.id, index), check.name)
    covered = set()
    for sample in samples:
        grader = sample.case.grader
        indexes = {check.name: index for index, check in enumerate(grader.checks)}
        for result in sample.list_labelled_checks(awaits_judge=True):
            covered.add((grader.id, indexes[result.name], sample.example.judged[result.name]))
    outcomes = (Outcome.PASSED, Outcome.FAILED)
    return tuple(
        CoverageGap(grader_id, name, missing)
        for (grader_id, index), name in names.items()
        if (
            missing := tuple(
                expected for expected in outcomes if (grader_id, index, expected) not in covered
            )
        )
    )


DEFAULT_MIN_AGREEMENT = 0.9

_OUTCOME_VERBS = {Outcome.PASSED: "pass", Outcome.FAILED: "fail"}
_NOT_CALLED_REASON = "The judge was not asked, because an earlier call failed with a fatal error."
_MAX_LISTED_DISAGREEMENTS = 10
_PROGRESS_DELAY_SECONDS = 3.0


class JudgingOptions(RequestOptions, SecretOptions, total=False):
    """The options of `calibrate_run`. `None` selects the default. The others are as in `run`."""

    min_agreement: float | None
    """The required agreement, separately for the labels `passed` and `failed`."""
    progress: Callable[[str], None] | None
    """Called with a message for each retry and, after 3 seconds, for each judged example."""


class CalibrationOptions(JudgingOptions, Selection, total=False):
    """The options of `calibrate`: those of `calibrate_run`, and a case selection."""


def get_min_agreement(options: JudgingOptions) -> float:
    value = options.get("min_agreement")
    return DEFAULT_MIN_AGREEMENT if value is None else require_fraction("min_agreement", value)


@frozen(repr=False)
class Calibration:
    """A judge's agreement with the labels of a suite's examples or of a run.

    Attributes:
        judge: The judge's identity.
        labels: The labels that the judge was evaluated on.
        unused: The labels of checks that were decided without a judge. They are not counted.
        gaps: The criteria that lack a passing or a failing example.
        min_agreement: The required agreement for each of the two labels.
        calls: The number of calls to the judge's model.
        usage: The judge's total usage.
        fatal: The judgment whose fatal error ended the calibration early, if any.
        label_source: `"person"` or `"model"` for the labels of a run, and otherwise `None`.
    """

    judge: JudgeInfo
    labels: tuple[LabelledExample, ...]
    unused: tuple[LabelledExample, ...]
    gaps: tuple[CoverageGap, ...]
    min_agreement: float
    calls: int
    usage: Usage
    fatal: Judgment | None = None
    label_source: str | None = attrs.field(default=None, metadata=ADDED_FIELD)

    def __repr__(self) -> str:
        return f"<Calibration {self.summary}>"

    @property
    def summary(self) -> str:
        """The agreement, such as `9 of 10 labels agree (90.0%)`."""
        label_count = format_count(len(self.labels), "label")
        return f"{self.agreement_count:,} of {label_count} agree ({self.agreement:.1%})"

    @property
    def agreement_count(self) -> int:
        """The number of labels that the judge matched."""
        return len(self.labels) - len(self.disagreements)

    @property
    def agreement(self) -> float:
        """The fraction of labels that the judge matched. An undecided answer is a mismatch."""
        return self.agreement_count / len(self.labels)

    @property
    def kappa(self) -> float:
        """Cohen's kappa, with undecided as a third category. `nan` if only one category occurs."""
        judge_outcomes = [label.outcome or Outcome.UNDECIDED for label in self.labels]
        return cohen_kappa([label.expected for label in self.labels], judge_outcomes)

    @property
    def disagreements(self) -> tuple[LabelledExample, ...]:
        """The labels that the judge did not match, false passes first."""
        mismatches = [label for label in self.labels if label.outcome is not label.expected]
        return tuple(sorted(mismatches, key=lambda label: label.outcome is not Outcome.PASSED))

    @property
    def false_passes(self) -> tuple[LabelledExample, ...]:
        """The labels `failed` that the judge passed."""
        return tuple(label for label in self.disagreements if label.outcome is Outcome.PASSED)

    @property
    def false_failures(self) -> tuple[LabelledExample, ...]:
        """The labels `passed` that the judge failed."""
        return tuple(label for label in self.disagreements if label.outcome is Outcome.FAILED)

    @property
    def exit_code(self) -> int:
        """1 below the threshold, 2 if the model refuses every call, 3 if it was not measured."""
        return int(min((code for code, _ in self._list_problems()), default=ExitCode.PASSED))

    @property
    def reasons(self) -> tuple[str, ...]:
        """The explanation of a non-zero exit code."""
        return tuple(reason for _, reason in self._list_problems())

    def assert_passed(self) -> None:
        """Raise `AssertionError`, with the reasons, unless the exit code is 0."""
        __tracebackhide__ = True
        if self.exit_code != ExitCode.PASSED:
            lines = [self.summary, *self.reasons]
            lines += [
                f"  {label.origin}: {label.check} should have {label.expected}: "
                + truncate_text(label.reason, 400)
                for label in self.disagreements[:_MAX_LISTED_DISAGREEMENTS]
            ]
            raise AssertionError(escape_unprintable("\n".join(lines)))

    def _list_problems(self) -> Iterator[Problem]:
        if self.fatal is not None:
            refused = self.fatal.status is not None and self.fatal.status < 500
            yield ExitCode.MISCONFIGURED if refused else ExitCode.UNDECIDED, f"{self.fatal.problem}"
            return
        # Each side by itself: a judge that passes everything is right about most easy suites.
        for expected, verb in _OUTCOME_VERBS.items():
            judge_outcomes = [label.outcome for label in self.labels if label.expected is expected]
            correct_count = judge_outcomes.count(expected)
            if not judge_outcomes:
                reason = f"no example should {verb}, so nothing shows that the judge can {verb} one"
                yield ExitCode.UNDECIDED, reason
            elif (correct_count + judge_outcomes.count(None)) / len(
                judge_outcomes
            ) < self.min_agreement:
                rate = (
                    f"of the {len(judge_outcomes):,} that should {verb}, "
                    f"the judge got {correct_count:,} right"
                )
                threshold = f"{self.min_agreement * 100:g}%"
                yield ExitCode.FAILED, f"{rate}, below the {threshold} required"
        if unanswered_count := sum(label.outcome is None for label in self.labels):
            yield (
                ExitCode.UNDECIDED,
                f"{format_count(unanswered_count, 'label')} got no answer from the model",
            )


def calibrate(suite: Member, judge: Judge, **options: Unpack[CalibrationOptions]) -> Calibration:
    """Measure a judge against each example that has `judged=` labels.

    Each example is replayed in its case's episode. No agent is called, so opt-in cases are
    included. Verdicts are never read from a cache.

    Args:
        suite: The cases whose graders hold the examples.
        judge: The judge to measure.
        **options: A case selection, `min_agreement` (0.9 by default), `concurrency`,
            `requests_per_minute`, `secrets` and `progress`.

    Returns:
        The agreement, the disagreements and an exit code.

    Raises:
        ConfigError: An option is invalid, an example cannot be graded, or no label needs a
            judge.
    """
    validate_options(options, CalibrationOptions.__optional_keys__)
    require_type("judge", judge, Judge, "Write ek.Judge(model).")
    min_agreement = get_min_agreement(options)
    selection: Selection = {**options, "allow_opt_in": True}  # type: ignore[typeddict-unknown-key]
    cases = select(to_suite(suite), **selection)
    samples = grade_labelled_examples(cases)
    unused = [
        sample.build_label(check.name, check.outcome, check.detail)
        for sample in samples
        for check in sample.list_labelled_checks(awaits_judge=False)
    ]
    session = CalibrationSession(
        judge, [s for s in samples if s.list_labelled_checks(awaits_judge=True)], options
    )
    if not session.samples:
        raise ConfigError(session.secrets.redact(_format_no_labels_error(unused)))
    return session.calibrate(min_agreement, unused, find_coverage_gaps(cases, samples))


def _format_no_labels_error(unused: list[LabelledExample]) -> str:
    if unused:
        first = unused[0]
        return (
            f"Code leaves no labelled check to a judge. At {first.origin}, {first.check!r} is "
            f"{first.outcome}: {first.reason}. Label replies that only a judge can settle."
        )
    return (
        "No example says what a judge should answer. Give a grader examples such as "
        'ek.Example(reply, judged={"check name": "failed"}).'
    )


class CalibrationSession:
    """Judges `samples` concurrently, and stops at the first fatal error."""

    def __init__(
        self, judge: Judge, samples: Sequence[LabelledTranscript], options: JudgingOptions
    ) -> None:
        self._judge, self._options, self.samples = judge, options, samples
        self.secrets = collect_secrets(options.get("secrets"))
        self.answers: dict[int, tuple[Grade, Judgment]] = {}
        self.fatal: Judgment | None = None
        self._pending_examples = enumerate(samples)

    def calibrate(
        self,
        min_agreement: float,
        unused: Iterable[LabelledExample] = (),
        gaps: tuple[CoverageGap, ...] = (),
    ) -> Calibration:
        info = run_blocking(self.judge_examples())
        judgments = [judgment for _, judgment in self.answers.values()]
        calibration = Calibration(
            info,
            tuple(self.list_labels()),
            tuple(unused),
            gaps,
            min_agreement,
            sum(judgment.calls for judgment in judgments),
            Usage.total([judgment.usage for judgment in judgments]),
            self.fatal,
        )
        scrubbed: Calibration = self.secrets.scrub(calibration)
        return scrubbed

    async def judge_examples(self) -> JudgeInfo:
        scope = create_run_scope(self._options, self.secrets, self._report_progress)
        run_scope.set(scope)
        worker_count = min(
            self._options.get("concurrency") or DEFAULT_CONCURRENCY, len(self.samples)
        )
        try:
            info = self._judge.info()
            await asyncio.gather(*(self._run_worker() for _ in range(worker_count)))
        finally:
            await scope.aclose()
        return info

    def list_labels(self) -> Iterator[LabelledExample]:
        for index, sample in enumerate(self.samples):
            names = [check.name for check in sample.list_labelled_checks(awaits_judge=True)]
            if index not in self.answers:
                yield from (sample.build_label(name, None, _NOT_CALLED_REASON) for name in names)
                continue
            grade, judgment = self.answers[index]
            has_no_answer = judgment.problem is not None and judgment.answer is None
            for check in grade.checks:
                if check.name in names:
                    yield sample.build_label(
                        check.name, None if has_no_answer else check.outcome, check.detail
                    )

    async def _run_worker(self) -> None:
        progress_start_time = time.monotonic() + _PROGRESS_DELAY_SECONDS
        for index, sample in self._pending_examples:
            if self.fatal is not None:
                return
            # Only the undecided checks: another check's failure would skip the judge call.
            open_checks = Grade(tuple(c for c in sample.grade.checks if c.awaits_judge))
            grade, judgment = await self._judge.settle(sample.ledger, open_checks)
            if judgment is not None:
                self.answers[index] = grade, judgment
                if judgment.fatal:
                    self.fatal = judgment
            if time.monotonic() > progress_start_time:
                self._report_progress(
                    f"{len(self.answers):,} of {len(self.samples):,} examples judged"
                )

    def _report_progress(self, text: str) -> None:
        if progress := self._options.get("progress"):
            progress(self.secrets.redact(text))
