"""A comparison, for the terminal, as Markdown and as JSON. None of them quotes a transcript."""

import json
from collections.abc import Callable, Iterator

import attrs

from evalkit._utils.text import format_count
from evalkit.analysis.comparison import Comparison, TargetComparison
from evalkit.analysis.pairing import CaseChange
from evalkit.analysis.score_changes import MeanChange
from evalkit.reports.blocks import (
    Block,
    BulletList,
    Heading,
    Paragraph,
    Styled,
    build_table,
    render_markdown,
    render_terminal,
    render_terminal_line,
)
from evalkit.reports.formatting import (
    format_cause,
    format_dollars,
    format_outcome,
    format_percent,
    format_seconds,
)
from evalkit.reports.json_report import encode_case_score
from evalkit.reports.measures import build_score_change_blocks
from evalkit.results.exit_status import CaseResult, ExitCode
from evalkit.storage.codec import Data, encode_record

_TERMINAL_ROW_LIMIT, _MARKDOWN_ROW_LIMIT = 15, 30
_MIN_REPORTED_LATENCY = 0.05  # Seconds. Smaller latencies are dominated by system noise.


def render_comparison(comparison: Comparison, *, verbose: bool = False) -> str:
    notes = [*comparison.reasons, *comparison.advice]
    if comparison.old.started > comparison.new.started:
        notes.append("The old run is the later of the two. The order is: compare OLD NEW")
    verdict = Paragraph([[_choose_headline(comparison), f": {comparison.summary}"]], notes)
    blocks = _build_blocks(comparison, None if verbose else _TERMINAL_ROW_LIMIT, quote_prompts=True)
    run_ids = render_terminal_line(Styled(_format_run_ids(comparison), "dim"))
    return f"{render_terminal([*blocks, verdict])}\n{run_ids}"


def build_change_blocks(comparison: Comparison, *, verbose: bool) -> Iterator[Block]:
    """Build the terminal's tables and statistics, without the verdict."""
    return _build_blocks(comparison, None if verbose else _TERMINAL_ROW_LIMIT)


def render_comparison_markdown(comparison: Comparison) -> str:
    heading = Heading(f"{_choose_headline(comparison).text}: {comparison.summary}")
    subject = Paragraph([_format_run_ids(comparison)], [*comparison.reasons, *comparison.advice])
    blocks = _build_blocks(comparison, _MARKDOWN_ROW_LIMIT)
    return render_markdown([heading, subject, *blocks]) + "\n"


def build_baseline_blocks(comparison: Comparison) -> Iterator[Block]:
    """Build the comparison's section of a run's Markdown report, without the verdict."""
    yield Paragraph([f"Against run {comparison.old.id}, {comparison.summary}."], comparison.advice)
    yield from _build_blocks(comparison, _MARKDOWN_ROW_LIMIT)


def build_comparison_json(comparison: Comparison) -> str:
    return json.dumps(encode_comparison(comparison), indent=2) + "\n"


def encode_comparison(comparison: Comparison) -> Data:
    return {
        "format": "evalkit-comparison",
        "format_version": 1,
        "old": comparison.old.id,
        "new": comparison.new.id,
        "strict": comparison.strict,
        "tolerance": comparison.tolerance,
        "exit_code": comparison.exit_code,
        "reasons": comparison.reasons,
        "advice": comparison.advice,
        "matchups": [
            attrs.asdict(matchup)
            | {"difference": matchup.difference._asdict(), "conclusion": matchup.conclusion}
            | {"target_changes": [attrs.asdict(c.strip()) for c in matchup.target_changes]}
            | {"scores": encode_record(matchup.scores)}
            | {"usage_changes": encode_record(matchup.usage_changes)}
            for matchup in comparison.matchups
        ],
        "regressions": list(map(_encode_case_change, comparison.regressions)),
        "fixes": list(map(_encode_case_change, comparison.fixes)),
        "added": list(map(encode_case_score, comparison.added)),
        "removed": list(map(encode_case_score, comparison.removed)),
        "set_apart": [
            encode_case_score(case.new) | {"obstacle": case.obstacle}
            for case in comparison.excluded_pairs
        ],
    }


def _encode_case_change(pair: CaseChange) -> Data:
    return {
        "case": pair.key,
        "target": pair.new.target,
        "old": {"passed": pair.before[0], "attempts": pair.before[1]},
        "new": {"passed": pair.after[0], "attempts": pair.after[1]},
        "significant": pair.significant,
    }


def _choose_headline(comparison: Comparison) -> Styled:
    if comparison.exit_code == ExitCode.FAILED:
        return Styled("WORSE", "failed")
    if comparison.exit_code != ExitCode.PASSED:
        return Styled("NOT FULLY COMPARED", "undecided")
    scores = [s for m in comparison.matchups for s in m.scores.values() if s.regressions]
    if not (comparison.regressions or scores):
        return Styled("NO CASE GOT WORSE", "passed")
    if any(score.too_few for score in scores) or (
        comparison.regressions and any(matchup.too_few for matchup in comparison.matchups)
    ):
        return Styled("TOO FEW CASES TO TELL", "undecided")
    return Styled("NO SIGNIFICANT DROP", "passed")


def _format_run_ids(comparison: Comparison) -> str:
    old, new = comparison.old.id, comparison.new.id
    return f"Two targets of run {new}" if old == new else f"Old run {old}, new run {new}"


def _build_blocks(
    comparison: Comparison, limit: int | None, *, quote_prompts: bool = False
) -> Iterator[Block]:
    targets = {*comparison.old.targets, *comparison.new.targets}
    has_multiple_targets = len(targets) > 1 and (
        len(comparison.matchups) > 1 or _has_unmatched_target(comparison)
    )

    def format_name(result: CaseResult) -> str:
        return (
            f"{result.case.id.key} on {result.target}"
            if has_multiple_targets
            else result.case.id.key
        )

    def build_change_row(pair: CaseChange) -> list[str]:
        return [format_name(pair.new), format_outcome(pair.old), format_outcome(pair.new)]

    def build_regression_row(pair: CaseChange) -> list[str]:
        return [
            *build_change_row(pair),
            "(more than noise) " * pair.significant + format_cause(pair.new),
        ]

    def build_unpaired_row(result: CaseResult) -> list[str]:
        return [format_name(result), format_outcome(result)]

    yield build_table(
        ["Got worse", "Old", "New", "Why"], comparison.regressions, build_regression_row, limit
    )
    yield build_table(["Got better", "Old", "New"], comparison.fixes, build_change_row, limit)
    yield build_table(
        ["Added", "New"],
        sorted(comparison.added, key=lambda r: r.passes),
        build_unpaired_row,
        limit,
    )
    yield build_table(["Removed", "Old"], comparison.removed, build_unpaired_row, limit)
    yield build_table(
        ["Set apart", "Old", "New", "Why"],
        comparison.excluded_pairs,
        lambda case: [
            format_name(case.new),
            format_outcome(case.old),
            format_outcome(case.new),
            case.obstacle,
        ],
        limit,
    )
    for matchup in comparison.matchups:
        yield build_table(
            [f"Changed in {matchup.name}", "Old", "New"],
            [change if quote_prompts else change.strip() for change in matchup.target_changes],
            lambda change: [change.name, *change.format_values()],
            limit,
        )
        yield BulletList(_format_target_comparison(matchup, comparison.strict))
        yield from build_score_change_blocks(matchup.scores, limit, strict=comparison.strict)


def _has_unmatched_target(comparison: Comparison) -> bool:
    matched = {target for m in comparison.matchups for target in (m.old_target, m.new_target)}
    return any(r.target not in matched for r in (*comparison.added, *comparison.removed))


def _format_target_comparison(matchup: TargetComparison, strict: bool) -> list[str]:
    value, low, high, p_value = matchup.difference
    p = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"
    old, new = matchup.old_costs, matchup.new_costs
    lines = [
        f"{matchup.name}: pass rate from {format_percent(matchup.old_rate)} to "
        f"{format_percent(matchup.new_rate)} on {format_count(matchup.cases, 'case')}",
        f"Difference {value * 100:+.1f} points "
        f"(95% interval {low * 100:+.1f} to {high * 100:+.1f}), {p}",
    ]
    if matchup.dropped or matchup.rose or not strict:
        lines.append(matchup.conclusion)
    if (
        old.latency
        and new.latency
        and max(old.latency.median, new.latency.median) >= _MIN_REPORTED_LATENCY
    ):
        lines += _format_change(
            "Median latency", old.latency.median, new.latency.median, format_seconds
        )
        lines += _format_paired_change(
            "latency", matchup.usage_changes.get("seconds"), format_seconds
        )
    tokens = old.agent.tokens_per_trial, new.agent.tokens_per_trial
    lines += _format_change("Tokens a trial", *tokens, "{:,.0f}".format)
    lines += _format_paired_change("tokens", matchup.usage_changes.get("tokens"), "{:,.1f}".format)
    lines += _format_change(
        "Cost a trial", old.agent.cost_per_trial, new.agent.cost_per_trial, format_dollars
    )
    lines += _format_paired_change("cost", matchup.usage_changes.get("cost"), format_dollars)
    costs = old.judge.cost_per_trial, new.judge.cost_per_trial
    return lines + _format_change("Judge's cost a judged trial", *costs, format_dollars)


def _format_paired_change(
    label: str, change: MeanChange | None, format_value: Callable[[float], str]
) -> list[str]:
    if change is None or change.cases < 2 or not change.difference.value:
        return []  # One case has no variance from which to estimate an interval.
    value, low, high = (
        f"{'-' if number < 0 else '+'}{format_value(abs(number))}"
        for number in change.difference[:3]
    )
    cases = format_count(change.cases, "case")
    return [f"Mean change in {label} {value} (95% interval {low} to {high}) on {cases}"]


def _format_change(
    label: str, old: float | None, new: float | None, format_value: Callable[[float], str]
) -> list[str]:
    if old is None and new is None:
        return []
    before, after = ("unknown" if value is None else format_value(value) for value in (old, new))
    change = f" ({new / old - 1:+.0%})" if old and new is not None else ""
    return [f"{label} from {before} to {after}{change}"]
