"""Numbers, case results and run statistics as text, shared by every report format."""

from collections import Counter
from collections.abc import Iterator, Sequence

from evalkit._utils.text import format_count
from evalkit.analysis.summary import Costs, Statistics, Summary, TrialCounts, UsageTotals
from evalkit.core.outcomes import Status
from evalkit.reports.blocks import Block, BulletList, Table, build_table
from evalkit.reports.judged_checks import build_judged_check_blocks
from evalkit.reports.measures import build_measure_blocks
from evalkit.results.exit_status import CaseResult
from evalkit.results.run import STATUSES_BY_SEVERITY, format_tally
from evalkit.results.trial import Trial


def format_percent(fraction: float) -> str:
    """Format `fraction` without rounding to 100.0% or 0.0% unless it is exactly 1 or 0."""
    return f"{min(max(fraction, 0.001), 0.999) if 0 < fraction < 1 else fraction:.1%}"


def format_seconds(duration: float) -> str:
    if duration >= 1:
        return f"{duration:,.1f} s"
    return f"{duration * 1000:.{0 if duration >= 0.01 else 2}f} ms"


def format_dollars(cost: float) -> str:
    return f"${cost:,.{2 if cost >= 1 or cost == 0 else 4 if cost >= 0.001 else 6}f}"


def get_worst_trial(result: CaseResult) -> Trial | None:
    """Return the repeat with the most severe status, or `None` if every recorded one passed."""
    unsuccessful = [trial for trial in result.trials if trial.status is not Status.PASSED]
    return min(
        unsuccessful, key=lambda trial: STATUSES_BY_SEVERITY.index(trial.status), default=None
    )


def format_outcome(result: CaseResult) -> str:
    """Return a status such as `failed`, or with repeats `3 of 5 passed, 2 failed`."""
    if not result.attempts:
        return Status.SKIPPED
    if len(result.trials) + result.missing == 1:
        return result.trials[0].status if result.trials else "never reached"
    return format_tally(Counter([trial.status for trial in result.trials]), result.missing)


def format_cause(result: CaseResult) -> str:
    """Explain why a case did not pass, without quoting its transcripts."""
    trial = get_worst_trial(result)
    if trial is None or trial.unmet:
        return "" if trial is None else trial.reason
    if trial.refusal is not None:
        return trial.refusal.reason
    return "; ".join(f"{check.name} {check.outcome}" for check in trial.blocking_checks)


def get_severity_rank(result: CaseResult) -> int:
    """Return a sort key that orders failures first."""
    trial = get_worst_trial(result)
    return len(STATUSES_BY_SEVERITY) if trial is None else STATUSES_BY_SEVERITY.index(trial.status)


_MIN_TRIALS_FOR_RATE = 10  # With fewer trials, a rate adds nothing to the counts.
_MIN_TRIALS_FOR_BREAKDOWN = 20
_MIN_REPORTED_LATENCY = 0.1
_DEFAULT_ROW_LIMIT, _FULL_ROW_LIMIT = 5, 100


def build_statistics_blocks(summary: Summary, *, full: bool) -> Iterator[Block]:
    """Build the statistics. Unless `full`, omit those that a small, fast or passing run lacks."""
    overall, targets = summary.overall, summary.by_target
    limit, attempts = _FULL_ROW_LIMIT if full else _DEFAULT_ROW_LIMIT, overall.tally.attempts
    if full or overall.tally.passed < attempts >= _MIN_TRIALS_FOR_BREAKDOWN:
        yield _build_tag_table(summary, limit, full)
        yield _build_check_table(overall, limit, full)
    yield from build_measure_blocks(summary, full=full)
    yield from build_judged_check_blocks(summary.judged_checks, format_percent, full=full)
    with_rates = (
        full or len(overall.pass_hat) > 1 or attempts >= _MIN_TRIALS_FOR_RATE * len(targets)
    )
    for name, statistics in targets.items():
        lines = [f"{name}: {statistics.tally}"] * (len(targets) > 1)
        # With no flaky case, pass^k and pass@k equal the pass rate.
        with_k = full or any(result.target == name for result in summary.flaky)
        lines += _format_rates(statistics, with_k) if with_rates else []
        lines += (
            _format_unreliable_cases(summary, name, limit) if len(statistics.pass_hat) > 1 else []
        )
        yield BulletList(lines + _format_costs(statistics.costs, full))


def _format_rates(statistics: Statistics, with_k: bool) -> list[str]:
    if (rate := statistics.tally.rate) is None:
        return []
    interval = f"95% interval {format_percent(rate.low)} to {format_percent(rate.high)}"
    missing = ", counting what was never reached as not passed" * bool(statistics.tally.missing)
    lines = [f"Pass rate {format_percent(rate.value)} ({interval}){missing}"]
    if with_k and len(statistics.pass_hat) > 1:
        k_values = ", ".join(map(str, statistics.pass_hat))
        for name, values in (("pass^k", statistics.pass_hat), ("pass@k", statistics.pass_at)):
            lines.append(
                f"{name} for k = {k_values}: {', '.join(map(format_percent, values.values()))}"
            )
    return lines


def _format_unreliable_cases(summary: Summary, target: str, limit: int) -> list[str]:
    kinds = {"Flaky": summary.flaky, "Always failing": summary.always_failing}
    return [
        f"{kind} ({len(target_results):,}): {_format_case_scores(target_results, min(limit, 20))}"
        for kind, results in kinds.items()
        if (target_results := [result for result in results if result.target == target])
    ]


def _format_case_scores(results: Sequence[CaseResult], limit: int) -> str:
    lowest_scoring = sorted(results, key=lambda result: result.passes)[:limit]
    names = [f"{result.case.id.key} {result.passes}/{result.attempts}" for result in lowest_scoring]
    return ", ".join(names + [f"and {len(results) - limit:,} more"] * (len(results) > limit))


def _format_costs(costs: Costs, full: bool) -> list[str]:
    lines = []
    if (latency := costs.latency) and (full or latency.longest >= _MIN_REPORTED_LATENCY):
        lines.append(
            f"Latency: median {format_seconds(latency.median)}, p95 {format_seconds(latency.p95)}, "
            f"longest {format_seconds(latency.longest)}"
        )
    if costs.agent.trials_with_tokens or costs.agent.trials_with_cost:
        lines.append(f"Agent: {_format_usage(costs.agent)}")
    if costs.judge.trials:
        lines.append(f"Judge: {_format_usage(costs.judge)}")
    return lines


def _format_usage(usage: UsageTotals) -> str:
    def annotate_coverage(text: str, trials: int) -> str:
        if trials == usage.trials:
            return text
        return f"{text} (known for {trials:,} of {format_count(usage.trials, 'trial')})"

    tokens, cost = "tokens unknown", "cost unknown"
    if usage.trials_with_tokens:
        tokens = f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
        tokens = annotate_coverage(tokens, usage.trials_with_tokens)
    if usage.cost is not None:
        cost = annotate_coverage(format_dollars(usage.cost), usage.trials_with_cost)
    return f"{tokens}; {cost}"


def _build_tag_table(summary: Summary, limit: int, full: bool) -> Table:
    """Build the table of pass rates by tag, lowest rate first."""
    tags, targets = summary.overall.by_tag, summary.by_target
    listed_tags = [tag for tag, tally in tags.items() if full or tally.passed < tally.attempts]
    listed_tags.sort(key=lambda tag: tags[tag].passed / (tags[tag].attempts or 1))
    return build_table(
        ["Tag", *targets],
        listed_tags,
        lambda tag: [
            tag,
            *(_format_tag_rate(statistics.by_tag.get(tag)) for statistics in targets.values()),
        ],
        limit,
    )


def _format_tag_rate(tally: TrialCounts | None) -> str:
    if tally is None or tally.rate is None:
        return "-" if tally is None else "skipped"
    value, low, high = map(format_percent, tally.rate)
    return f"{tally.passed:,}/{tally.attempts:,} {value} ({low} to {high})"


def _build_check_table(statistics: Statistics, limit: int, full: bool) -> Table:
    return build_table(
        ["Check", "Failed", "Undecided", "Passed"],
        [check for check in statistics.by_check if full or check.failed or check.undecided],
        lambda check: [
            check.name + " (advisory)" * check.advisory,
            *(f"{number:,}" for number in (check.failed, check.undecided, check.passed)),
        ],
        limit,
    )
