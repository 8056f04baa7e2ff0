"""A run as terminal text: failures first, then statistics and the verdict."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from evalkit.analysis.exit_status import HEADLINES, get_command_verdict, list_blocking_cases
from evalkit.analysis.summary import summarize
from evalkit.core.outcomes import Status
from evalkit.reports.blocks import (
    Paragraph,
    Styled,
    Table,
    Text,
    build_table,
    render_terminal,
    render_terminal_line,
)
from evalkit.reports.formatting import build_statistics_blocks
from evalkit.results.exit_status import CaseResult, ExitCode, is_accepted
from evalkit.results.run import STATUSES_BY_SEVERITY, Run
from evalkit.results.trial import Trial
lazy from evalkit.analysis.comparison import Comparison
lazy from evalkit.reports.comparison import build_change_blocks
lazy from evalkit.reports.transcript import render_trial_lines

_MAX_TRIALS = 10
_MAX_TRIALS_PER_TABLE = 3
_MAX_GRID_ROWS = 40


def render_run(
    run: Run, *, verbose: bool = False, full: bool = False, baseline: Comparison | None = None
) -> str:
    """Render a run. `full` includes every statistic, and `verbose` also every trial."""
    statistics = build_statistics_blocks(summarize(run), full=full or verbose)
    problems = run.problems
    if baseline is None:
        blocks = [_build_grid(run, verbose), *statistics]
    else:
        blocks = [*statistics, *build_change_blocks(baseline, verbose=verbose)]
        # Omit the failures that a threshold allows and that the baseline has too.
        results = [*list_blocking_cases(run, baseline), *(p.new for p in baseline.regressions)]
        relevant = {id(trial) for result in results for trial in result.trials}
        problems = [trial for trial in problems if verbose or id(trial) in relevant]
    trials = map("\n".join, _render_problems(run, problems, verbose))
    run_line = render_terminal_line(Styled(f"Run {run.id} of suite {run.info.suite}", "dim"))
    report = render_terminal([*blocks, _build_verdict(run, baseline)])
    return "\n\n".join([*trials, f"{report}\n{run_line}"])


def render_trials(trials: Iterable[Trial]) -> Iterator[str]:
    """Render each trial in full, lazily, so that only one transcript is in memory."""
    return ("\n".join([*render_trial_lines(trial, verbose=True), ""]) for trial in trials)


def _render_problems(run: Run, problems: list[Trial], verbose: bool) -> Iterator[list[str]]:
    repeats = run.info.repeats
    if verbose:
        passed = [trial for trial in run.trials if trial.status is Status.PASSED]
        yield from (render_trial_lines(t, verbose=True, repeats=repeats) for t in problems + passed)
        return
    # Show one trial per case and status. The verdict reports an error that stopped the run.
    distinct: dict[object, Trial] = {}
    for trial in problems:
        caused_stop = (
            run.info.stop is not None and trial.refusal is not None and trial.refusal.fatal
        )
        if not (caused_stop or trial.unmet or is_accepted(run.info.policy, trial)):
            distinct.setdefault((trial.case_id.key, trial.target, trial.status), trial)
    displayed = list(islice(_limit_table_rows(distinct.values()), _MAX_TRIALS))
    for trial in displayed:
        yield render_trial_lines(trial, verbose=False, repeats=repeats)
    if omitted_count := len(distinct) - len(displayed):
        hint = f"See one with `evalkit show {run.id} CASE`, or add -v."
        yield [f"{omitted_count:,} more did not pass. {hint}"]


def _limit_table_rows(trials: Iterable[Trial]) -> Iterator[Trial]:
    """Limit the trials of each table, whose rows tend to fail alike and would displace others."""
    counts: Counter[object] = Counter()
    for trial in trials:
        kind = (trial.case_id.name, trial.target, trial.status)
        counts[kind] += 1
        if counts[kind] <= _MAX_TRIALS_PER_TABLE:
            yield trial


def _build_grid(run: Run, verbose: bool) -> Table:
    """Build the table of cases by targets. A large run omits the cases that always passed."""
    is_small = verbose or len(run.plan.cases) <= _MAX_GRID_ROWS
    by_case: dict[str, dict[str, CaseResult]] = {}
    if is_small or run.counts[Status.PASSED] < len(run.plan):
        for result in run.results:
            by_case.setdefault(result.case.id.key, {})[result.target] = result
    keys = [
        key
        for key, results in by_case.items()
        if is_small or any(result.passes < len(result.trials) for result in results.values())
    ]
    targets, limit = run.info.targets, None if verbose else _MAX_GRID_ROWS
    return build_table(
        ["Case", *targets],
        keys,
        lambda key: [key, *(_build_grid_cell(by_case[key].get(target)) for target in targets)],
        limit,
        hint=" case" if len(keys) == _MAX_GRID_ROWS + 1 else " cases",
    )


def _build_grid_cell(result: CaseResult | None) -> Text:
    if result is None:
        return "-"
    statuses = {trial.status for trial in result.trials}
    if result.missing and statuses <= {Status.PASSED}:
        text, style = "never reached" if not statuses else "incomplete", "dim"
    else:
        text = style = min(statuses, key=STATUSES_BY_SEVERITY.index)
    if result.attempts > 1:
        text = f"{text} {result.passes}/{result.attempts}"
    return Styled(text, style)


def _build_verdict(run: Run, baseline: Comparison | None) -> Paragraph:
    exit_code, reasons = get_command_verdict(run, baseline)
    notes = list(reasons)
    if baseline is not None:
        notes = [f"{baseline.summary} (baseline {baseline.old.id})", *notes, *baseline.advice]
    if (run.missing or run.info.stop) and run.info.kind not in ("regrade", "traces"):
        notes.append(f"To go on, add: --resume {run.id}")
    return Paragraph([[Styled(*HEADLINES[ExitCode(exit_code)]), f": {run.summary}"]], notes)
