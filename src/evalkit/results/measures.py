"""The values that trials measured: scores, predicted labels, latency and usage.

The plan, not the trials, says which values to expect. A trial that errored or was never reached
therefore counts as missing, and cannot vanish from a mean. Skipped trials are excluded, as they
are from the pass rate.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

from evalkit._utils.errors import ConfigError
from evalkit._utils.text import escape_unprintable
from evalkit.core.outcomes import CheckResult, Measure, Outcome, Status
from evalkit.results.exit_status import CaseResult
from evalkit.results.trial import CaseRecord, Trial

type ValueGetter = Callable[[Trial], float | None]
type MeasuredResults = dict[str, list[tuple[Measure, CaseResult]]]

BUILT_IN_VALUES: Mapping[str, ValueGetter] = frozendict(
    seconds=lambda trial: trial.seconds,
    tokens=lambda trial: trial.usage.total_tokens,
    cost=lambda trial: trial.usage.cost,
)


def list_measures(cases: Iterable[CaseRecord]) -> list[Measure]:
    """Return the distinct measures of `cases`, in order of first use."""
    distinct = dict.fromkeys([case.measures for case in cases if case.measures])
    return list(dict.fromkeys(measure for measures in distinct for measure in measures))


def validate_measures(cases: Iterable[CaseRecord]) -> None:
    """Raise `ConfigError` if one name stands for values that cannot be aggregated."""
    directions: dict[str, bool] = {}
    for measures, case in {case.measures: case for case in cases if case.measures}.items():
        names = [measure.name for measure in measures]
        for measure in measures:
            name, direction = measure.name, measure.higher_is_better
            if names.count(name) > 1:
                raise ConfigError(f"Two checks of {case.id.key} record {name!r}. Rename one.")
            if (
                measure.expected_label is None
                and directions.setdefault(name, direction) != direction
            ):
                raise ConfigError(
                    f"The score {name!r} has higher_is_better={direction} in {case.id.key}, and "
                    "the opposite in an earlier case. Use one direction, or two names."
                )


def group_by_measure(results: Iterable[CaseResult]) -> tuple[MeasuredResults, MeasuredResults]:
    """Return the results that record each score, and each classification, by its name."""
    scores: MeasuredResults = defaultdict(list)
    classifications: MeasuredResults = defaultdict(list)
    for result in results:
        if result.case.measures and result.attempts:
            for measure in result.case.measures:
                groups = scores if measure.expected_label is None else classifications
                groups[measure.name].append((measure, result))
    return dict(scores), dict(classifications)


def find_measuring_check(trial: Trial, name: str) -> CheckResult | None:
    """Return the result of the check that records `name`, or `None` if the trial has none."""
    if trial.status is not Status.ERRORED:
        for check in trial.checks:
            if check.name == name and (
                check.higher_is_better is not None or check.expected_label is not None
            ):
                return check
    return None


def create_score_getter(name: str) -> ValueGetter:
    return lambda trial: check.score if (check := find_measuring_check(trial, name)) else None


def get_predicted_label(trial: Trial, name: str) -> str | None:
    return check.predicted_label if (check := find_measuring_check(trial, name)) else None


def collect_values(result: CaseResult, get_value: ValueGetter) -> list[float]:
    """Return the values of a case's repeats. An errored trial has none, since it ended early."""
    return [
        value
        for trial in result.trials
        if trial.status not in (Status.ERRORED, Status.SKIPPED)
        and (value := get_value(trial)) is not None
    ]


def build_measure_columns(cases: Iterable[CaseRecord]) -> dict[str, Callable[[Trial], object]]:
    """Return, by column name, the function that reads each measure of `cases` from a trial."""
    measures = list_measures(cases)
    classes = {measure.expected_label for measure in measures}

    def get_expected_cell(name: str, trial: Trial) -> str | None:
        return next((m.expected_label for m in trial.case.measures if m.name == name), None)

    def get_predicted_cell(name: str, trial: Trial) -> str | None:
        label = get_predicted_label(trial, name)
        if label is None or label in classes:
            return label
        # Any other label is the agent's text, which a spreadsheet must not evaluate as a formula.
        return "'" * label.lstrip().startswith(("=", "+", "-", "@")) + escape_unprintable(label)

    columns: dict[str, Callable[[Trial], object]] = {}
    for measure in measures:
        if measure.expected_label is None:
            columns[f"score.{measure.name}"] = create_score_getter(measure.name)
        else:
            columns[f"expected.{measure.name}"] = partial(get_expected_cell, measure.name)
            columns[f"predicted.{measure.name}"] = partial(get_predicted_cell, measure.name)
    return columns


class Predictions(NamedTuple):
    """The trials of a classification.

    Attributes:
        pair_counts: The number of trials by `(expected, predicted)`. `None` is no prediction.
        unknown_count: The trials without a prediction that errored, were undecided or were never
            reached, and so might have been correct.
    """

    pair_counts: Counter[tuple[str, str | None]]
    unknown_count: int

    @property
    def correct_count(self) -> int:
        return sum([count for pair, count in self.pair_counts.items() if pair[0] == pair[1]])


def count_predictions(measured: Iterable[tuple[Measure, CaseResult]]) -> Predictions:
    pairs: list[tuple[str, str | None]] = []
    unknown_count = 0
    for measure, result in measured:
        expected = measure.expected_label or ""
        checks = [
            find_measuring_check(trial, measure.name)
            for trial in result.trials
            if trial.status is not Status.SKIPPED
        ]
        for check in checks + [None] * result.missing:
            pairs.append((expected, check.predicted_label if check else None))
            unknown_count += check is None or check.outcome is Outcome.UNDECIDED
    return Predictions(Counter(pairs), unknown_count)
