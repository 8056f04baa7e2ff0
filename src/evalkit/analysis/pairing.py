"""Pairing of two runs by case, and exclusion of the pairs that are not comparable."""

from collections.abc import Iterator, Sequence
from enum import StrEnum

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.records import frozen
from evalkit._utils.validation import format_suggestion
from evalkit.core.outcomes import Status
from evalkit.results.exit_status import CaseResult, is_accepted
from evalkit.results.run import Run
from evalkit.results.run_info import Policy
from evalkit.stats.rates import Group


class ExclusionReason(StrEnum):
    """Why a case's two results cannot be compared."""

    EPISODE = "episode differs"
    GRADER = "grader differs"
    JUDGE = "judge differs"
    NOT_RUN = "not run in the new run"
    NO_BASELINE = "not measured in the old run"


@frozen
class ExcludedPair:
    """A case's `old` and `new` results, which are not comparable because of `obstacle`."""

    old: CaseResult
    new: CaseResult
    obstacle: ExclusionReason


@frozen
class CaseChange:
    """One case's results in both runs.

    Attributes:
        old: The result in the old run.
        new: The result in the new run.
        before: `(passes, trials)` in the old run.
        after: `(passes, trials)` in the new run.
        significant: Whether the drop of this case alone is statistically significant.
    """

    old: CaseResult
    new: CaseResult
    before: Group
    after: Group
    significant: bool = False

    @property
    def key(self) -> str:
        """The case's key."""
        return self.new.case.id.key

    @property
    def change(self) -> float:
        """The new pass rate minus the old."""
        return self.after[0] / self.after[1] - self.before[0] / self.before[1]


@attrs.define
class CasePairing:
    """The cases of one old target and one new.

    `waived` are the removed cases that the new run skipped under `allow_skipped`. `unselected` are
    the added cases that were in the old run's suite, but not in its selection.
    """

    paired: list[CaseChange] = attrs.Factory(list)
    excluded_pairs: list[ExcludedPair] = attrs.Factory(list)
    added: list[CaseResult] = attrs.Factory(list)
    removed: list[CaseResult] = attrs.Factory(list)
    waived: list[CaseResult] = attrs.Factory(list)
    unselected: list[CaseResult] = attrs.Factory(list)

    def extend(self, other: CasePairing) -> None:
        self.paired += other.paired
        self.excluded_pairs += other.excluded_pairs
        self.added += other.added
        self.removed += other.removed
        self.waived += other.waived
        self.unselected += other.unselected


def match_targets(old: Sequence[str], new: Sequence[str]) -> list[tuple[str, str]]:
    """Return the `(old, new)` pairs of target names to compare."""
    if len(old) == len(new) == 1:
        return [(old[0], new[0])]
    if common_targets := [(name, name) for name in new if name in old]:
        return common_targets
    raise ConfigError(
        f"The old run's targets ({', '.join(old)}) and the new run's ({', '.join(new)}) share no "
        "name. Pair them with `evalkit compare OLD NEW --old-target A --new-target B`."
    )


def choose_targets(
    old: Run, new: Run, old_target: str | None, new_target: str | None
) -> list[tuple[str, str]]:
    """Match targets, where either one may be specified and `old` may be the same run as `new`."""
    before, after = _select_targets(old, old_target), _select_targets(new, new_target)
    if old.id != new.id:
        return match_targets(before, after)
    distinct = [(one, other) for one in before for other in after if one != other]
    if not distinct:
        raise ConfigError(
            f"That would compare {before[0]} in run {old.id} with itself. Give two runs, as in "
            "`evalkit compare previous latest`, or two targets."
        )
    if len(distinct) > 1 and len(old.info.targets) > 2:
        raise ConfigError(
            f"Run {old.id} has the targets {', '.join(old.info.targets)}. Choose two, with "
            "--old-target and --new-target."
        )
    return distinct[:1]


def _select_targets(run: Run, target_name: str | None) -> tuple[str, ...]:
    if target_name is not None and target_name not in run.info.targets:
        raise ConfigError(
            f"Run {run.id} has no target {target_name!r}. "
            f"{format_suggestion(target_name, run.info.targets)}"
        )
    return run.info.targets if target_name is None else (target_name,)


def pair_cases(old: Run, new: Run, old_target: str, new_target: str) -> CasePairing:
    old_results = {result.case.id.key: result for result in get_target_results(old, old_target)}
    judges = [run.info.judge and run.info.judge.fingerprint for run in (old, new)]
    policy, pairing = new.info.policy, CasePairing()
    is_subset = (
        old.info.suite_digest == new.info.suite_digest
        or old.info.kind == "rerun"
        or old.plan.only is not None
    )
    same_revision = old.info.grading_revision == new.info.grading_revision
    for new_result in get_target_results(new, new_target):
        old_result = old_results.pop(new_result.case.id.key, None)
        if old_result is None:
            pairing.added.append(new_result)
            pairing.unselected += [new_result] if is_subset else []
            continue
        pair = CaseChange(
            old_result,
            new_result,
            _count_passes(policy, old_result),
            _count_passes(policy, new_result),
        )
        if not new_result.attempts and policy.allow_skipped:
            pairing.removed += [old_result] if old_result.attempts else []
            pairing.waived += [old_result] if old_result.attempts else []
        elif not old_result.attempts and new_result.attempts:
            pairing.added.append(new_result)
        elif obstacle := _find_exclusion_reason(
            pair, same_judge=judges[0] == judges[1], same_revision=same_revision
        ):
            pairing.excluded_pairs.append(ExcludedPair(old_result, new_result, obstacle))
        else:
            pairing.paired.append(pair)
    pairing.removed += old_results.values()
    return pairing


def get_target_results(run: Run, target: str) -> Iterator[CaseResult]:
    return (result for result in run.results if result.target == target)


def _count_passes(policy: Policy, result: CaseResult) -> Group:
    """Return `(passes, executed trials)`. The new run's `policy` applies to both runs."""
    executed = [trial for trial in result.trials if trial.status is not Status.SKIPPED]
    return sum([is_accepted(policy, trial) for trial in executed]), len(executed)


def _find_exclusion_reason(
    pair: CaseChange, *, same_judge: bool, same_revision: bool
) -> ExclusionReason | None:
    old_case, new_case = pair.old.case, pair.new.case
    if (old_case.id.version, old_case.episode_fingerprint) != (
        new_case.id.version,
        new_case.episode_fingerprint,
    ):
        return ExclusionReason.EPISODE
    if not same_revision or (old_case.grader_id, old_case.grader_fingerprint) != (
        new_case.grader_id,
        new_case.grader_fingerprint,
    ):
        return ExclusionReason.GRADER
    if not same_judge and (_depends_on_judge(pair.old) or _depends_on_judge(pair.new)):
        return ExclusionReason.JUDGE
    if not pair.after[1]:
        return ExclusionReason.NOT_RUN
    if not pair.before[1]:
        return ExclusionReason.NO_BASELINE
    # A failure counts as unchanged only if the old run recorded a failure too.
    is_ungraded = not pair.before[0] and not pair.old.count_trials(Status.FAILED)
    return (
        ExclusionReason.NO_BASELINE
        if is_ungraded and pair.new.count_trials(Status.FAILED)
        else None
    )


def _depends_on_judge(result: CaseResult) -> bool:
    return any(
        check.criterion is not None and not check.advisory
        for trial in result.trials
        for check in trial.checks
    )
