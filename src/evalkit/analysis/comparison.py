"""Comparison of two runs: regressions, fixes and their statistical significance."""

from collections.abc import Iterator, Mapping, Sequence

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.records import frozen
from evalkit._utils.text import escape_unprintable, format_count
from evalkit._utils.validation import format_short_repr, require_type
from evalkit.analysis.pairing import (
    CaseChange,
    CasePairing,
    ExcludedPair,
    ExclusionReason,
    choose_targets,
    get_target_results,
    match_targets,
    pair_cases,
)
from evalkit.analysis.score_changes import (
    MeanChange,
    ScoreComparison,
    check_scores,
    compare_scores,
    compare_usage,
)
from evalkit.analysis.sources import RunSource, find_run, format_regrade_command
from evalkit.analysis.summary import Costs, compute_costs
from evalkit.core.outcomes import Status
from evalkit.results.exit_status import CaseResult, ExitCode, Problem, is_accepted
from evalkit.results.run import Run
from evalkit.results.run_info import RunInfo
from evalkit.runner.identity import SettingChange, diff_targets
from evalkit.stats.changes import Change, Difference, assess_change
from evalkit.storage.store import DEFAULT_STORE, StorePath

_MAX_LISTED_CASES = 5
_SIGNIFICANCE_LEVEL = 0.05
DEFAULT_TOLERANCE = 0.1


@frozen
class ComparisonPolicy:
    """The conditions under which a comparison passes. `compare` describes the fields."""

    strict: bool = False
    tolerance: float = DEFAULT_TOLERANCE
    allow_removed: bool = False

    def __attrs_post_init__(self) -> None:
        require_type("allow_removed", self.allow_removed, bool)
        if type(self.tolerance) not in (int, float) or not 0 <= self.tolerance <= 1:
            raise ConfigError(
                f"tolerance must be from 0 to 1 (0.1 for 10 points), "
                f"not {format_short_repr(self.tolerance)}."
            )


@frozen
class TargetComparison:
    """One old target compared with one new target, over their comparable cases.

    Attributes:
        old_target: The name of the old target.
        new_target: The name of the new target.
        cases: The number of compared cases.
        old_rate: The mean of the cases' pass rates in the old run.
        new_rate: The same in the new run.
        difference: `new_rate - old_rate`, with its interval and p-value.
        dropped: Whether the rate decreased significantly.
        rose: Whether the rate increased significantly.
        too_few: Whether the sample is too small for any drop to be significant.
        old_costs: Latency and usage in the old run.
        new_costs: Latency and usage in the new run.
        target_changes: The settings in which the two targets differ.
        scores: The change of each score, by name.
        usage_changes: The paired changes in `seconds`, `tokens` and `cost`, where they are known.
            They do not affect the exit code.
    """

    old_target: str
    new_target: str
    cases: int
    old_rate: float
    new_rate: float
    difference: Difference
    dropped: bool
    rose: bool
    too_few: bool
    old_costs: Costs
    new_costs: Costs
    target_changes: tuple[SettingChange, ...] = ()
    scores: Mapping[str, ScoreComparison] = attrs.field(factory=dict, hash=False)
    usage_changes: Mapping[str, MeanChange] = attrs.field(factory=dict, hash=False)

    @property
    def name(self) -> str:
        """The target's name, or `old -> new` if the names differ."""
        is_same_target = self.old_target == self.new_target
        return self.new_target if is_same_target else f"{self.old_target} -> {self.new_target}"

    @property
    def conclusion(self) -> str:
        """A sentence that states whether the difference is significant."""
        if self.dropped or self.rose:
            return f"The {'drop' if self.dropped else 'rise'} is more than noise."
        if self.too_few:
            return (
                "There are too few passing cases for any drop to show. Add cases or --repeats, "
                "or use --strict for a deterministic agent."
            )
        if self.difference.value == 0:
            return "The pass rate is unchanged."
        return "The difference could be noise."


@frozen(repr=False)
class Comparison:
    """The result of `compare`.

    Attributes:
        old: The old run's metadata.
        new: The new run's metadata.
        strict: Whether any regression fails the comparison.
        matchups: The statistics of each pair of targets.
        regressions: The cases whose pass rate decreased, largest change first.
        fixes: The cases whose pass rate increased, largest change first.
        added: The results that only the new run has.
        removed: The results that only the old run has.
        excluded_pairs: The cases of both runs that are not comparable.
        advice: How to make the excluded cases comparable.
        exit_code: 1 if the pass rate or a score got significantly worse, or with `strict` if any
            case did at all. Otherwise 3 if a drop beyond `tolerance` is not ruled out, cases were
            excluded or removed, or the new run left trials or scores unmeasured. Otherwise 0.
        reasons: The explanation of a non-zero `exit_code`.
        tolerance: The largest drop in pass rate that may go undetected.
    """

    old: RunInfo
    new: RunInfo
    strict: bool
    matchups: tuple[TargetComparison, ...]
    regressions: tuple[CaseChange, ...]
    fixes: tuple[CaseChange, ...]
    added: tuple[CaseResult, ...]
    removed: tuple[CaseResult, ...]
    excluded_pairs: tuple[ExcludedPair, ...]
    advice: tuple[str, ...]
    exit_code: int
    reasons: tuple[str, ...]
    tolerance: float = DEFAULT_TOLERANCE

    @property
    def summary(self) -> str:
        """The counts, such as `50 cases compared: 2 worse, 1 better, 3 added`."""
        unpaired = {"added": self.added, "removed": self.removed, "set apart": self.excluded_pairs}
        parts = [f"{len(self.regressions):,} worse", f"{len(self.fixes):,} better"]
        parts += [f"{len(cases):,} {label}" for label, cases in unpaired.items() if cases]
        scores = [score for matchup in self.matchups for score in matchup.scores.values()]
        if worse_count := sum(s.worsened or (self.strict and bool(s.regressions)) for s in scores):
            parts.append(f"{format_count(worse_count, 'score')} worse")
        compared = sum(target_comparison.cases for target_comparison in self.matchups)
        return f"{format_count(compared, 'case')} compared: {', '.join(parts)}"

    def assert_passed(self) -> None:
        """Raise `AssertionError`, with the reasons, unless the exit code is 0."""
        __tracebackhide__ = True
        if self.exit_code != ExitCode.PASSED:
            raise AssertionError(
                escape_unprintable("\n".join([self.summary, *self.reasons, *self.advice]))
            )

    def __repr__(self) -> str:
        return f"<Comparison of {self.old.id} with {self.new.id}: {self.summary}>"


def compare(
    old: RunSource,
    new: RunSource | None = None,
    *,
    strict: bool = False,
    tolerance: float = DEFAULT_TOLERANCE,
    allow_removed: bool = False,
    old_target: str | None = None,
    new_target: str | None = None,
    store: StorePath = DEFAULT_STORE,
) -> Comparison:
    """Pair two runs by case, and decide whether the new one is worse.

    Where each run has one target they are paired whatever their names. Several are paired by name.

    Args:
        old: A `Run`, a stored run's name or the path of a JSON report.
        new: The same for the new run. If omitted, two targets of `old` are compared.
        strict: Fail on any case whose result or score got worse. For deterministic agents.
        tolerance: The largest drop in pass rate, from 0 to 1, that may go undetected. The exit
            code is 3 if the rate fell and its 95% interval admits a larger drop.
        allow_removed: Accept that the new run lacks cases, targets or score values of the old one.
        old_target: The name of the old run's target.
        new_target: The name of the new run's target.
        store: The store's directory.

    Returns:
        The changes, with an exit code and the reasons for it.

    Raises:
        ConfigError: A run or target does not exist, or an argument is out of range.
    """
    policy = ComparisonPolicy(strict, tolerance, allow_removed)
    before = find_run(old, store)
    after = before if new is None else find_run(new, store)
    is_new_outdated = after.info.grading_revision < before.info.grading_revision
    outdated = (new or old, after) if is_new_outdated else (old, before)
    regrade_command = format_regrade_command(*outdated, store)
    if old_target is None and new_target is None and before.id != after.id:
        return compare_all_targets(before, after, policy, regrade_command)
    targets = choose_targets(before, after, old_target, new_target)
    return _compare_targets(before, after, targets, CasePairing(), policy, regrade_command)


def compare_all_targets(
    old: Run, new: Run, policy: ComparisonPolicy, regrade_command: str
) -> Comparison:
    """Compare every target. The cases of a target that only one run has are added or removed."""
    targets = match_targets(old.info.targets, new.info.targets)
    old_targets, new_targets = zip(*targets, strict=True)
    unmatched = CasePairing(
        added=[result for result in new.results if result.target not in new_targets],
        removed=[result for result in old.results if result.target not in old_targets],
    )
    return _compare_targets(old, new, targets, unmatched, policy, regrade_command)


def _compare_targets(
    old: Run,
    new: Run,
    targets: list[tuple[str, str]],
    combined: CasePairing,
    policy: ComparisonPolicy,
    regrade_command: str,
) -> Comparison:
    # Bonferroni correction: each target is tested separately, so none masks another's drop.
    level = _SIGNIFICANCE_LEVEL / len(targets)
    matchups: list[TargetComparison] = []
    problems: list[Problem] = []
    for names in targets:
        pairing = pair_cases(old, new, *names)
        if pairing.paired:
            scores = compare_scores(pairing.paired, old.info, new.info, level)
            rate_level = level / 2 if scores else level  # The scores have the other half.
            change = _assess_pairs(pairing.paired, rate_level)
            for index in change.dropped_cases:
                pairing.paired[index] = attrs.evolve(pairing.paired[index], significant=True)
            infos = old.info.get_target_info(names[0]), new.info.get_target_info(names[1])
            matchups.append(
                _build_target_comparison(
                    names, pairing.paired, change, diff_targets(*infos), scores
                )
            )
            problems += _check_overall_drop(
                matchups[-1], pairing.paired, rate_level, policy.tolerance
            )
            problems += check_scores(
                matchups[-1].name, scores, strict=policy.strict, allow_removed=policy.allow_removed
            )
        combined.extend(pairing)
    changed = sorted(
        [pair for pair in combined.paired if pair.change], key=lambda p: -abs(p.change)
    )
    regressions = tuple(pair for pair in changed if pair.change < 0)
    problems += _check_case_drops(
        regressions, strict=policy.strict, has_multiple_targets=len(targets) > 1
    )
    new_results = [result for _, target in targets for result in get_target_results(new, target)]
    gaps = [
        *_list_coverage_gaps(combined, new, new_results),
        *_list_selection_gaps(combined, new.info, policy),
    ]
    problems += [(ExitCode.UNDECIDED, reason) for reason in gaps]
    problems.sort(key=lambda problem: problem[0])
    return Comparison(
        old.info,
        new.info,
        policy.strict,
        tuple(matchups),
        regressions,
        tuple(pair for pair in changed if pair.change > 0),
        tuple(combined.added),
        tuple(combined.removed),
        tuple(combined.excluded_pairs),
        tuple(_list_advice(combined.excluded_pairs, old.info, new.info, regrade_command)),
        int(problems[0][0] if problems else ExitCode.PASSED),
        tuple(reason for _, reason in problems),
        policy.tolerance,
    )


def _assess_pairs(pairs: Sequence[CaseChange], level: float) -> Change:
    return assess_change([p.before for p in pairs], [p.after for p in pairs], level=level)


def _build_target_comparison(
    names: tuple[str, str],
    pairs: Sequence[CaseChange],
    change: Change,
    target_changes: tuple[SettingChange, ...],
    scores: Mapping[str, ScoreComparison],
) -> TargetComparison:
    return TargetComparison(
        *names,
        len(pairs),
        sum([pair.before[0] / pair.before[1] for pair in pairs]) / len(pairs),
        sum([pair.after[0] / pair.after[1] for pair in pairs]) / len(pairs),
        change.difference,
        change.dropped_overall,
        change.rose_overall,
        change.too_few,
        compute_costs([trial for pair in pairs for trial in pair.old.trials]),
        compute_costs([trial for pair in pairs for trial in pair.new.trials]),
        target_changes,
        scores,
        compare_usage(pairs),
    )


def _check_overall_drop(
    target_comparison: TargetComparison, pairs: Sequence[CaseChange], level: float, tolerance: float
) -> list[Problem]:
    if target_comparison.dropped:
        rates = f"from {target_comparison.old_rate:.1%} to {target_comparison.new_rate:.1%}"
        reason = f"{target_comparison.name} dropped {rates}, which is more than noise"
        return [(ExitCode.FAILED, reason)]
    # An outage in the old run reads as a gain in the new, and could cancel a real loss.
    graded = [p for p in pairs if p.before[0] + p.old.count_trials(Status.FAILED) == p.before[1]]
    change = _assess_pairs(graded, level) if 0 < len(graded) < len(pairs) else None
    if change is not None and change.dropped_overall:
        reason = (
            f"{target_comparison.name} "
            f"dropped on the {format_count(len(graded), 'case')} "
            "that the old run graded in full; its errored or undecided trials hide that overall"
        )
        return [(ExitCode.UNDECIDED, reason)]
    differences = [(target_comparison.difference, "")]
    if change is not None:
        differences.append((change.difference, " on the cases that the old run graded in full"))
    for difference, scope in differences:
        if difference.admits_drop(tolerance):
            reason = (
                f"{target_comparison.name} fell by {-difference.value * 100:.1f} points{scope}, "
                f"and its interval admits a drop of {-difference.low * 100:.1f}, "
                f"beyond the tolerance of {tolerance * 100:g}: "
                "add cases or --repeats, or raise --tolerance"
            )
            return [(ExitCode.UNDECIDED, reason)]
    return []


def _check_case_drops(
    regressions: Sequence[CaseChange], *, strict: bool, has_multiple_targets: bool
) -> list[Problem]:
    drops = [pair for pair in regressions if strict or pair.significant]
    names = [
        "{}{} ({} of {} -> {} of {})".format(
            pair.key, f" on {pair.new.target}" * has_multiple_targets, *pair.before, *pair.after
        )
        for pair in drops[:_MAX_LISTED_CASES]
    ]
    names += [f"{len(drops) - _MAX_LISTED_CASES:,} more"] * (len(drops) > _MAX_LISTED_CASES)
    description = "got worse" if strict else "dropped by more than noise"
    reason = f"{format_count(len(drops), 'case')} {description}: {', '.join(names)}"
    return [(ExitCode.FAILED, reason)] if drops else []


def _list_coverage_gaps(
    pairing: CasePairing, new: Run, new_results: Sequence[CaseResult]
) -> Iterator[str]:
    """List the reasons that a comparison without a drop still cannot pass."""
    if pairing.excluded_pairs:
        yield f"{format_count(len(pairing.excluded_pairs), 'case')} could not be compared"
    elif not pairing.paired:
        yield "no case was measured in both runs"
    if new.info.stop is not None:
        yield f"the new run stopped early ({new.info.stop.kind.replace('_', ' ')})"
    if missing := sum([result.missing for result in new_results]):
        yield f"the new run is incomplete: {format_count(missing, 'trial')} never reached"
    if new.exit_code == ExitCode.PASSED:
        return  # Its own thresholds and waivers cover whatever it left unmeasured.
    policy = new.info.policy
    statuses = [t.status for r in new_results for t in r.trials if not is_accepted(policy, t)]
    for status in (
        Status.ERRORED,
        Status.UNDECIDED,
        *[Status.SKIPPED] * (not policy.allow_skipped),
    ):
        if trial_count := statuses.count(status):
            yield f"the new run has {format_count(trial_count, f'{status} trial')}"


def _list_selection_gaps(
    pairing: CasePairing, new: RunInfo, policy: ComparisonPolicy
) -> Iterator[str]:
    """List the cases of only one run in which a regression could be hidden."""
    if (removed_count := len(pairing.removed) - len(pairing.waived)) and not policy.allow_removed:
        fix = "run them" if new.shard is None else "merge the shards first"
        cases = format_count(removed_count, "case")
        yield f"the new run lacks {cases} of the old: {fix}, or pass --allow-removed"
    if failed_count := sum(
        1 for result in pairing.unselected if result.count_trials(Status.FAILED)
    ):
        yield (
            f"the old run did not select {format_count(failed_count, 'case')} "
            "that failed in the new: compare with a run of the same selection"
        )


def _list_advice(
    excluded_pairs: Sequence[ExcludedPair], old: RunInfo, new: RunInfo, regrade_command: str
) -> Iterator[str]:
    exclusion_reasons = {case.obstacle for case in excluded_pairs}
    if exclusion_reasons & {ExclusionReason.GRADER, ExclusionReason.JUDGE}:
        if old.grading_revision != new.grading_revision:
            yield (
                f"The old run has grading revision {old.grading_revision} and the new run "
                f"{new.grading_revision}: evalkit's built-in checks changed between them."
            )
        if old.judge and new.judge and old.judge.prompt_version != new.judge.prompt_version:
            yield (
                f"The old run has judge prompt version {old.judge.prompt_version} and the new run "
                f"{new.judge.prompt_version}: evalkit's prompt changed between them."
            )
        side, outdated = (
            ("new", new) if new.grading_revision < old.grading_revision else ("old", old)
        )
        if outdated.transcripts:
            yield (
                f"To grade the {side} run with today's graders and judge, and then compare with "
                f"the result: {regrade_command}"
            )
        else:
            yield f"The {side} run has no transcripts to regrade. Run the {side} agent again."
    if ExclusionReason.EPISODE in exclusion_reasons:
        yield "A changed episode cannot be regraded. Run the old agent on today's cases."
