"""Measurement of judges against the labels of a run's transcripts."""

from math import comb
from typing import NamedTuple, Unpack

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.records import frozen
from evalkit._utils.validation import require_type
from evalkit.analysis.calibration import (
    Calibration,
    CalibrationSession,
    JudgingOptions,
    LabelledExample,
    format_reply,
    get_min_agreement,
)
from evalkit.analysis.label_sample import JudgedItem
from evalkit.analysis.labelling import LabelledRun, validate_source
from evalkit.analysis.sources import RunSource
from evalkit.core.ledger import Ledger
from evalkit.core.outcomes import CheckResult, Grade, Outcome
from evalkit.core.replies import Usage
from evalkit.grading.judge import Judge
from evalkit.results.labels import Label, LabelSource, get_latest_label
from evalkit.results.trial import Trial
from evalkit.runner.options import validate_options
from evalkit.storage.store import DEFAULT_STORE, StorePath


class _LabelledTrial(NamedTuple):
    """A trial with the labels of its checks, by check name."""

    trial: Trial
    labels: dict[str, Label]

    @property
    def ledger(self) -> Ledger:
        return self.trial.ledger

    @property
    def grade(self) -> Grade:
        """The checks that have a criterion, as they were before a judge saw them."""
        return Grade(
            tuple(
                attrs.evolve(check, outcome=Outcome.UNDECIDED, judged=False, score=None)
                for check in self.trial.checks
                if check.criterion is not None
            )
        )

    def list_labelled_checks(self, *, awaits_judge: bool) -> list[CheckResult]:
        return [c for c in self.grade.checks if awaits_judge and c.name in self.labels]

    def build_label(self, check: str, outcome: Outcome | None, reason: str) -> LabelledExample:
        label, case, replies = self.labels[check], self.trial.case, self.trial.responses
        return LabelledExample(
            case.id,
            check,
            case.origin,
            format_reply(replies[-1]) if replies else "",
            Outcome.PASSED if label.passed else Outcome.FAILED,
            outcome,
            reason,
            label.transcript_digest,
            label.note,
        )

    def list_stored_verdicts(self) -> list[LabelledExample]:
        judgment = self.trial.judgment
        has_answer = judgment is not None and (not judgment.problem or judgment.answer is not None)
        return [
            self.build_label(check.name, check.outcome if has_answer else None, check.detail)
            for check in self.trial.checks
            if check.name in self.labels
        ]


def calibrate_run(
    run: RunSource,
    judge: Judge | None = None,
    *,
    source: LabelSource = "person",
    reworded: bool = False,
    store: StorePath = DEFAULT_STORE,
    **options: Unpack[JudgingOptions],
) -> Calibration:
    """Measure a judge against the labels of a run's transcripts. Equal transcripts count once.

    Args:
        run: A run, the name of a stored one, or the path of a JSON report.
        judge: The judge to call, without a cache. By default, the run's verdicts are measured.
        source: Whose labels to use: `"person"` or `"model"`.
        reworded: Whether to use labels that were given to another criterion of the same check.
        store: The store's directory.
        **options: `min_agreement`, `concurrency`, `requests_per_minute`, `secrets` and `progress`.

    Returns:
        The agreement, the disagreements and an exit code.

    Raises:
        ConfigError: An argument is invalid, the run has no labels, or there is no judge.
    """
    validate_options(options, JudgingOptions.__optional_keys__)
    validate_source(source)
    min_agreement = get_min_agreement(options)
    labelled = LabelledRun(run, store)
    trials = _collect_labelled_trials(labelled, source, reworded)
    if not trials:
        raise ConfigError(
            f"Run {labelled.run.id} has no labels from a {source}. Start with `evalkit label "
            "--export FILE`. If a criterion was reworded after labelling, pass --reworded."
        )
    if judge is not None:
        require_type("judge", judge, Judge, "Write ek.Judge(model).")
        calibration = CalibrationSession(judge, trials, options).calibrate(min_agreement)
    elif (info := labelled.run.info.judge) is not None:
        verdicts = tuple(verdict for trial in trials for verdict in trial.list_stored_verdicts())
        calibration = Calibration(info, verdicts, (), (), min_agreement, 0, Usage(0, 0, 0.0))
    else:
        raise ConfigError(f"Run {labelled.run.id} had no judge. Pass the one to measure: --judge.")
    return attrs.evolve(calibration, label_source=source)


def _collect_labelled_trials(
    labelled: LabelledRun, source: LabelSource, reworded: bool
) -> list[_LabelledTrial]:
    # If equal transcripts got different verdicts, each verdict counts.
    distinct: dict[object, tuple[JudgedItem, Label]] = {}
    for item in labelled.items:
        labels = labelled.index.find_labels(item.trial_index, item.check.name, reworded=reworded)
        if label := get_latest_label(labels, source):
            key = label.transcript_digest, label.criterion, item.check.outcome
            distinct.setdefault(key, (item, label))
    trials: dict[int, _LabelledTrial] = {}
    for item, label in distinct.values():
        trial = trials.setdefault(item.trial_index, _LabelledTrial(item.trial, {}))
        trial.labels[item.check.name] = label
    return list(trials.values())


@frozen
class JudgeComparison:
    """Two calibrations, restricted to the labels about which both judges answered.

    Attributes:
        first: The first judge's calibration.
        second: The second judge's calibration, with its labels in the same order.
        only_first_count: The number of labels that only the first judge matched.
        only_second_count: The number of labels that only the second judge matched.
    """

    first: Calibration
    second: Calibration
    only_first_count: int
    only_second_count: int

    @property
    def p_value(self) -> float:
        """The two-sided p-value of McNemar's exact test that the judges agree equally often."""
        smaller, larger = sorted((self.only_first_count, self.only_second_count))
        tail = sum(comb(smaller + larger, count) for count in range(smaller + 1))
        return min(1.0, 2 * tail / (1 << (smaller + larger)))


def compare_judges(first: Calibration, second: Calibration) -> JudgeComparison:
    """Compare two judges on the labels that their calibrations share.

    Args:
        first: A result of `calibrate_run` or `calibrate`.
        second: Another, on the same labels.

    Returns:
        Both judges' figures on those labels, and how often only one was right.

    Raises:
        ConfigError: The judges answered about no common label.
    """
    first_labels, second_labels = (
        {
            (x.transcript_digest or (x.case_id, x.origin, x.reply), x.check, x.expected): x
            for x in require_type("Each calibration", calibration, Calibration).labels
            if x.outcome is not None
        }
        for calibration in (first, second)
    )
    pairs = [(x, second_labels[key]) for key, x in first_labels.items() if key in second_labels]
    if not pairs:
        raise ConfigError("The two judges answered about no common label, so cannot be compared.")
    matches = [(a.outcome is a.expected, b.outcome is b.expected) for a, b in pairs]
    return JudgeComparison(
        attrs.evolve(first, labels=tuple(a for a, _ in pairs)),
        attrs.evolve(second, labels=tuple(b for _, b in pairs)),
        matches.count((True, False)),
        matches.count((False, True)),
    )
