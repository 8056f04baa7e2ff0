"""Summary statistics of a run: pass rates, flaky cases, breakdowns, latency and usage."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from math import fsum

import attrs

from evalkit._utils.records import frozen
from evalkit._utils.validation import require_type
from evalkit.analysis.label_sample import compute_judged_rates
from evalkit.analysis.measures import ClassificationSummary, ScoreSummary, summarize_measures
from evalkit.core.outcomes import Outcome, Status
from evalkit.core.replies import UNKNOWN_USAGE, Usage
from evalkit.core.tool_calls import ADDED_FIELD
from evalkit.results.exit_status import CaseResult
from evalkit.results.labels import JudgedCheckRate
from evalkit.results.run import Run, format_tally
from evalkit.results.threshold_verdicts import ThresholdResult
from evalkit.results.trial import Trial
from evalkit.stats.rates import Estimate, Group, pass_at, pass_hat, pass_rate, percentiles


@frozen
class Latency:
    """The `median`, `p95` and `longest` agent time per episode, in seconds, over timed trials."""

    median: float
    p95: float
    longest: float


@frozen
class UsageTotals:
    """Token and cost totals. A total is a lower bound if some trials did not report it.

    Attributes:
        input_tokens: The total, or `None` if no trial reported tokens.
        output_tokens: The total, or `None` if no trial reported tokens.
        cost: The total in US dollars, or `None` if no trial reported a cost.
        trials: The number of trials.
        trials_with_tokens: The number of trials that reported tokens.
        trials_with_cost: The number of trials that reported a cost.
    """

    input_tokens: int | None
    output_tokens: int | None
    cost: float | None
    trials: int
    trials_with_tokens: int
    trials_with_cost: int

    @property
    def cost_per_trial(self) -> float | None:
        """The mean cost of the trials that reported one, or `None`."""
        return None if self.cost is None else self.cost / self.trials_with_cost

    @property
    def tokens_per_trial(self) -> float | None:
        """The mean token count of the trials that reported one, or `None`."""
        if self.input_tokens is None or self.output_tokens is None:
            return None
        return (self.input_tokens + self.output_tokens) / self.trials_with_tokens


@frozen
class Costs:
    """Latency and usage of a set of trials.

    Attributes:
        latency: `None` if no trial was timed.
        agent: The agent's usage.
        judge: The usage of the trials that called the judge's model. Cached verdicts are
            excluded.
    """

    latency: Latency | None
    agent: UsageTotals
    judge: UsageTotals


def compute_costs(trials: Iterable[Trial]) -> Costs:
    executed = [trial for trial in trials if trial.status is not Status.SKIPPED]
    seconds = [trial.seconds for trial in executed if trial.seconds is not None]
    return Costs(
        Latency(*percentiles(seconds, 50, 95, 100)) if seconds else None,
        _sum_usages([trial.usage for trial in executed]),
        _sum_usages(
            [t.judgment.usage for t in executed if t.judgment is not None and t.judgment.calls]
        ),
    )


def _sum_usages(usages: Sequence[Usage]) -> UsageTotals:
    known_usages = [usage for usage in usages if usage is not UNKNOWN_USAGE]
    usages_with_tokens = [usage for usage in known_usages if usage.total_tokens is not None]
    costs = [usage.cost for usage in known_usages if usage.cost is not None]
    return UsageTotals(
        sum(usage.input_tokens or 0 for usage in usages_with_tokens)
        if usages_with_tokens
        else None,
        sum(usage.output_tokens or 0 for usage in usages_with_tokens)
        if usages_with_tokens
        else None,
        fsum(costs) if costs else None,
        len(usages),
        len(usages_with_tokens),
        len(costs),
    )


_MAX_CONSECUTIVE_K = 10


@frozen
class TrialCounts:
    """Trial counts and the pass rate.

    Attributes:
        counts: The number of trials with each status.
        missing: The number of trials that were never reached. They count as not passed.
        rate: The pass rate, or `None` if every trial was skipped. Its interval treats the
            trials of a case as one cluster.
    """

    counts: Mapping[Status, int] = attrs.field(hash=False)
    missing: int
    rate: Estimate | None

    @property
    def passed(self) -> int:
        """The number of trials that passed."""
        return self.counts[Status.PASSED]

    @property
    def attempts(self) -> int:
        """The rate's denominator: every planned trial that was not skipped."""
        return sum(self.counts.values()) + self.missing - self.counts[Status.SKIPPED]

    def __str__(self) -> str:
        return format_tally(self.counts, self.missing)


@frozen
class CheckCounts:
    """The number of `passed`, `failed` and `undecided` results of the checks named `name`."""

    name: str
    advisory: bool
    passed: int
    failed: int
    undecided: int


@frozen
class Statistics:
    """The statistics of one target or of an entire run.

    Attributes:
        tally: Trial counts and the pass rate.
        pass_hat: pass^k by k, for k from 1 to 10 and for the number of repeats.
        pass_at: pass@k for the same values of k.
        by_tag: Trial counts by tag.
        by_check: Outcome counts by check, in descending order of failures.
        costs: Latency and usage.
        scores: The statistics of each score, by name.
        classifications: The statistics of each classification, by name.
    """

    tally: TrialCounts
    pass_hat: Mapping[int, float] = attrs.field(hash=False)
    pass_at: Mapping[int, float] = attrs.field(hash=False)
    by_tag: Mapping[str, TrialCounts] = attrs.field(hash=False)
    by_check: tuple[CheckCounts, ...]
    costs: Costs
    scores: Mapping[str, ScoreSummary] = attrs.field(hash=False)
    classifications: Mapping[str, ClassificationSummary] = attrs.field(hash=False)


@frozen
class Summary:
    """The result of `summarize`.

    Attributes:
        overall: The statistics of all trials.
        by_target: The statistics of each target, by name.
        flaky: The cases that passed some but not all of their repeats on a target.
        always_failing: The cases that failed and never passed on a target.
        thresholds: The outcome of each `Threshold` on each target.
        judged_checks: The rate of each judged check on each target, corrected by labels.
    """

    overall: Statistics
    by_target: Mapping[str, Statistics] = attrs.field(hash=False)
    flaky: tuple[CaseResult, ...] = attrs.field(repr=lambda cases: str(len(cases)))
    always_failing: tuple[CaseResult, ...] = attrs.field(repr=lambda cases: str(len(cases)))
    thresholds: tuple[ThresholdResult, ...] = attrs.field(default=(), metadata=ADDED_FIELD)
    judged_checks: tuple[JudgedCheckRate, ...] = attrs.field(default=(), metadata=ADDED_FIELD)


def summarize(run: Run) -> Summary:
    """Compute the statistics of a run. It loads only the transcripts in a labelled sample.

    Args:
        run: The run to summarize.

    Returns:
        Pass rates, scores, classifications, latency and usage, overall and by target.

    Raises:
        ConfigError: `run` is not a `Run`.
    """
    require_type("run", run, Run, "Load it with ek.load_run or ek.load_report.")
    intern_group = cache(lambda *group: group)  # Few groups are distinct, so cases share tuples.
    scored = [(result, intern_group(result.passes, result.attempts)) for result in run.results]
    overall = _compute_statistics(scored)
    targets = run.info.targets
    by_target = {
        target: _compute_statistics([s for s in scored if s[0].target == target])
        if targets[1:]
        else overall
        for target in targets
    }
    return Summary(
        overall,
        by_target,
        flaky=tuple(r for r, (passes, attempts) in scored if 0 < passes < attempts - r.missing),
        always_failing=tuple(
            r for r, (pass_count, _) in scored if not pass_count and r.count_trials(Status.FAILED)
        ),
        thresholds=run.threshold_results,
        judged_checks=compute_judged_rates(run),
    )


_ScoredResult = tuple[CaseResult, Group]


def _compute_statistics(scored: Sequence[_ScoredResult]) -> Statistics:
    trials = [trial for result, _ in scored for trial in result.trials]
    groups = [group for _, group in scored if group[1]]
    repeats = min((attempts for _, attempts in groups), default=0)
    k_values = [k for k in range(1, repeats + 1) if k <= _MAX_CONSECUTIVE_K or k == repeats]
    results_by_tag: dict[str, list[_ScoredResult]] = defaultdict(list)
    for item in scored:
        for tag in item[0].case.tags:
            results_by_tag[tag].append(item)
    return Statistics(
        _count_trials(scored),
        {k: pass_hat(groups, k) for k in k_values},
        {k: pass_at(groups, k) for k in k_values},
        {tag: _count_trials(results_by_tag[tag]) for tag in sorted(results_by_tag)},
        _count_check_outcomes(trials),
        compute_costs(trials),
        *summarize_measures([result for result, _ in scored]),
    )


def _count_trials(scored: Sequence[_ScoredResult]) -> TrialCounts:
    counts = Counter([trial.status for result, _ in scored for trial in result.trials])
    # One case on several targets is one cluster too, because its results are correlated.
    clusters: dict[int, Group] = {}
    for result, group in scored:
        if group[1]:
            total = clusters.get(key := id(result.case))
            clusters[key] = (total[0] + group[0], total[1] + group[1]) if total else group
    return TrialCounts(
        {status: counts[status] for status in Status},
        sum([result.missing for result, _ in scored]),
        pass_rate(clusters.values()) if clusters else None,
    )


def _count_check_outcomes(trials: Iterable[Trial]) -> tuple[CheckCounts, ...]:
    counts = Counter((c.name, c.advisory, c.outcome) for trial in trials for c in trial.checks)
    check_counts = [
        CheckCounts(name, advisory, *[counts[name, advisory, outcome] for outcome in Outcome])
        for name, advisory in dict.fromkeys(key[:2] for key in counts)
    ]
    return tuple(sorted(check_counts, key=lambda check: (-check.failed, -check.undecided)))
