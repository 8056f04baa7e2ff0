"""Lists of cases and of runs, for the terminal."""

from collections.abc import Sequence
from typing import Any

from evalkit._utils.text import format_count
from evalkit.reports.blocks import Paragraph, Table, render_terminal
lazy from evalkit.storage.queries import StoredRun
lazy from evalkit.suites.case import Case
lazy from evalkit.suites.suite import Suite


def render_cases(suite: Suite, cases: Sequence[Case[Any]]) -> str:
    rows = [
        [
            str(case.id),
            case.description.scenario,
            case.episode.kind,
            ", ".join(sorted(case.tags)),
            _describe_case(case),
        ]
        for case in cases
    ]
    total = f"{len(cases):,} of {format_count(len(suite), 'case')} in {suite.name}"
    return render_terminal(
        [Table(["Case", "Scenario", "Episode", "Tags", "About"], rows), Paragraph([total])]
    )


def _describe_case(case: Case[Any]) -> str:
    notes = ["opt-in"] * case.opt_in + [f"needs {need}" for need in case.needs]
    return case.description.name + (f" ({', '.join(notes)})" if notes else "")


def render_runs(runs: Sequence[StoredRun]) -> str:
    rows = [
        [
            run.id,
            run.info.kind + (" {}/{}".format(*run.info.shard) if run.info.shard else ""),
            run.info.suite,
            ", ".join(run.info.targets),
            run.summary,
        ]
        for run in runs
    ]
    return render_terminal([Table(["Run", "Kind", "Suite", "Targets", "Result"], rows)])
