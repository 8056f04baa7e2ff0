"""Paired comparison of two targets' scores, latency and usage."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from evalkit._utils.number_format import format_number
from evalkit._utils.records import frozen
from evalkit._utils.text import format_count
from evalkit.analysis.pairing import CaseChange
from evalkit.core.outcomes import Measure
from evalkit.results.exit_status import CaseResult, ExitCode, Problem
from evalkit.results.measures import (
    BUILT_IN_VALUES,
    ValueGetter,
    collect_values,
    create_score_getter,
    find_measuring_check,
)
from evalkit.results.run_info import RunInfo
from evalkit.stats.changes import Difference
from evalkit.stats.means import compute_change, compute_mean, estimate_mean_change

_MAX_LISTED_CASES = 5


@frozen
class MeanChange:
    """The change of a mean, over the cases that have a value in both runs.

    Attributes:
        cases: The number of those cases.
        old_mean: The mean of the cases' means in the old run.
        new_mean: The same in the new run.
        difference: `new_mean - old_mean`, with its paired interval and unadjusted p-value.
    """

    cases: int
    old_mean: float
    new_mean: float
    difference: Difference


class CaseScoreChange(NamedTuple):
    """The key of a case, and its mean score in each run."""

    case: str
    old: float
    new: float


@frozen
class ScoreComparison:
    """One score of an old target compared with the same score of a new one.

    Attributes:
        change: The change of the mean, or `None` if no case has a value in both runs.
        higher_is_better: The score's direction.
        worsened: Whether the score got significantly worse.
        improved: Whether it got significantly better.
        too_few: Whether too few cases changed for any difference to be significant.
        old_missing_count: The number of the old run's trials without a value.
        new_missing_count: The same in the new run.
        lost_count: The number of cases that have a value in a smaller fraction of their trials
            than before, or whose values come from another judge.
        regressions: The cases whose score got worse, largest change first.
    """

    change: MeanChange | None
    higher_is_better: bool
    worsened: bool
    improved: bool
    too_few: bool
    old_missing_count: int
    new_missing_count: int
    lost_count: int
    regressions: tuple[CaseScoreChange, ...] = attrs.field(repr=False)

    @property
    def conclusion(self) -> str:
        """A phrase that states whether the difference is significant."""
        if self.change is None:
            return "not compared"
        if self.worsened or self.improved:
            return f"{'worse' if self.worsened else 'better'}, more than noise"
        if not self.change.difference.value:
            return "unchanged"
        if self.too_few:
            return "too few cases changed to tell"
        is_significant_alone = self.change.difference.p_value <= 0.05
        return "could be noise" + ", among this many tests" * is_significant_alone


def compare_scores(
    pairs: Sequence[CaseChange], old: RunInfo, new: RunInfo, level: float
) -> dict[str, ScoreComparison]:
    """Compare each score. The probability of any false `worsened` is at most `level / 2`."""
    pairs_by_measure: dict[Measure, list[CaseChange]] = defaultdict(list)
    for pair in pairs:
        for measure in pair.new.case.measures:
            if measure.expected_label is None:
                pairs_by_measure[measure].append(pair)
    same_judge = (old.judge and old.judge.fingerprint) == (new.judge and new.judge.fingerprint)
    is_judge_waived = new.judge is None and new.policy.allow_unjudged
    return {
        # Bonferroni correction. A test is two-sided, so a false fall has half of its level.
        measure.name: _compare_score(
            measure,
            scored_pairs,
            level / len(pairs_by_measure),
            same_judge=same_judge,
            is_judge_waived=is_judge_waived,
        )
        for measure, scored_pairs in pairs_by_measure.items()
    }


def compare_usage(pairs: Sequence[CaseChange]) -> dict[str, MeanChange]:
    """Estimate the changes in a trial's `seconds`, `tokens` and `cost`, where they are known."""
    changes = {name: _compare_values(pairs, getter) for name, getter in BUILT_IN_VALUES.items()}
    return {name: change for name, change in changes.items() if change is not None}


def check_scores(
    target_name: str, scores: Mapping[str, ScoreComparison], *, strict: bool, allow_removed: bool
) -> Iterator[Problem]:
    """Yield the reasons for which `scores` fail a comparison or leave it undecided."""
    for name, score in scores.items():
        subject = f"{name} of {target_name}"
        if score.worsened and score.change is not None:
            old, new = map(format_number, (score.change.old_mean, score.change.new_mean))
            verb = "fell" if score.higher_is_better else "rose"
            yield ExitCode.FAILED, f"{subject} {verb} from {old} to {new}, which is more than noise"
        elif strict and (case_count := len(score.regressions)):
            cases = [
                f"{case} ({format_number(old_score)} -> {format_number(new_score)})"
                for case, old_score, new_score in score.regressions[:_MAX_LISTED_CASES]
            ]
            cases += [f"{case_count - len(cases):,} more"] * (case_count > len(cases))
            yield (
                ExitCode.FAILED,
                f"{subject} got worse in {format_count(case_count, 'case')}: {', '.join(cases)}",
            )
        if score.lost_count and not allow_removed:
            yield (
                ExitCode.UNDECIDED,
                f"{subject} lacks comparable values in {format_count(score.lost_count, 'case')} "
                "that the old run measured: measure them with the same judge, if any, "
                "or pass --allow-removed",
            )


def _compare_score(
    measure: Measure,
    pairs: Sequence[CaseChange],
    level: float,
    *,
    same_judge: bool,
    is_judge_waived: bool,
) -> ScoreComparison:
    get_score, direction = create_score_getter(measure.name), 1 if measure.higher_is_better else -1
    old_samples, new_samples, regressions = [], [], []
    old_missing_count = new_missing_count = lost_count = changed_count = 0
    for pair in pairs:
        before, after = collect_values(pair.old, get_score), collect_values(pair.new, get_score)
        old_trial_count, new_trial_count = pair.before[1], pair.after[1]
        old_missing_count += old_trial_count - len(before)
        new_missing_count += new_trial_count - len(after)
        if not same_judge and _is_judged(pair.old, measure.name):
            lost_count += bool(before) and not is_judge_waived
            continue
        lost_count += len(after) * old_trial_count < len(before) * new_trial_count
        if before and after:
            old_samples.append(before)
            new_samples.append(after)
            means = compute_mean(before), compute_mean(after)
            case_change = compute_change(*means)
            changed_count += case_change != 0
            if direction * case_change < 0:
                regressions.append(CaseScoreChange(pair.key, *means))
    change = _estimate_change(old_samples, new_samples)
    is_significant = change is not None and change.difference.p_value <= level
    gain = direction * change.difference.value if change else 0
    return ScoreComparison(
        change,
        measure.higher_is_better,
        worsened=is_significant and gain < 0,
        improved=is_significant and gain > 0,
        too_few=2 * 0.5**changed_count > level,
        old_missing_count=old_missing_count,
        new_missing_count=new_missing_count,
        lost_count=lost_count,
        regressions=tuple(sorted(regressions, key=lambda case: -abs(case.new - case.old))),
    )


def _is_judged(result: CaseResult, name: str) -> bool:
    checks = [find_measuring_check(trial, name) for trial in result.trials]
    return any(check is not None and check.criterion is not None for check in checks)


def _compare_values(pairs: Sequence[CaseChange], get_value: ValueGetter) -> MeanChange | None:
    old_samples, new_samples = [], []
    for pair in pairs:
        if (before := collect_values(pair.old, get_value)) and (
            after := collect_values(pair.new, get_value)
        ):
            old_samples.append(before)
            new_samples.append(after)
    return _estimate_change(old_samples, new_samples)


def _estimate_change(old: list[list[float]], new: list[list[float]]) -> MeanChange | None:
    if not old:
        return None
    old_mean, new_mean = (compute_mean(list(map(compute_mean, side))) for side in (old, new))
    return MeanChange(len(old), old_mean, new_mean, estimate_mean_change(old, new))
