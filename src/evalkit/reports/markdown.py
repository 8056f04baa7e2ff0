"""A run as Markdown, short enough for a pull request's comment or a job summary."""

from collections.abc import Iterator
from typing import TextIO

from evalkit._utils.text import truncate_text
from evalkit.analysis.exit_status import HEADLINES, get_command_verdict, list_blocking_cases
from evalkit.analysis.summary import summarize
from evalkit.reports.blocks import (
    Block,
    Code,
    Heading,
    Paragraph,
    build_table,
    render_markdown,
)
from evalkit.reports.formatting import (
    build_statistics_blocks,
    format_cause,
    format_outcome,
    get_severity_rank,
    get_worst_trial,
)
from evalkit.reports.styles import strip_styles
from evalkit.reports.transcript import render_trial_lines
from evalkit.results.exit_status import CaseResult, ExitCode
from evalkit.results.run import Run
lazy from evalkit.analysis.comparison import Comparison
lazy from evalkit.reports.comparison import build_baseline_blocks

_MAX_CASES = 30
_MAX_TRANSCRIPTS, _MAX_TRANSCRIPT_LENGTH = 10, 3000
_MAX_LENGTH = 60_000  # GitHub refuses a comment of more than 65,536 characters.


def write_markdown(run: Run, stream: TextIO, *, baseline: Comparison | None = None) -> None:
    """Write the report to `stream`, with transcript excerpts if `run` has transcripts."""
    remaining_length = _MAX_LENGTH
    for block in _build_blocks(run, baseline):
        if section := render_markdown([block]):
            if len(section) > remaining_length:
                section = "A section is left out for its length."
            remaining_length -= stream.write(f"{section}\n\n")


def _build_blocks(run: Run, baseline: Comparison | None) -> Iterator[Block]:
    exit_code, reasons = get_command_verdict(run, baseline)
    yield Heading(f"{HEADLINES[ExitCode(exit_code)][0]}: {run.summary}")
    targets = ", ".join(run.info.targets)
    yield Paragraph([f"Run {run.id} of suite {run.info.suite} on {targets}"], reasons)
    if baseline is not None:
        yield from build_baseline_blocks(baseline)
        yield Heading("This run", level=3)
    results = _list_unsuccessful_cases(run, baseline)
    header = ["Case", "Target", "Result", "Why", "Defined at"]
    yield build_table(header, results, _build_case_row, _MAX_CASES)
    yield from build_statistics_blocks(summarize(run), full=True)
    for result in results[:_MAX_TRANSCRIPTS] if run.info.transcripts else ():
        if (trial := get_worst_trial(result)) and not trial.unmet:
            lines = render_trial_lines(trial, verbose=False, repeats=run.info.repeats)
            yield Code(truncate_text(strip_styles("\n".join(lines)), _MAX_TRANSCRIPT_LENGTH))


def _build_case_row(result: CaseResult) -> list[str]:
    key, origin = result.case.id.key, str(result.case.origin)
    return [key, result.target, format_outcome(result), format_cause(result), origin]


def _list_unsuccessful_cases(run: Run, baseline: Comparison | None) -> list[CaseResult]:
    """List the cases with a trial that did not pass: blocking cases first, then by severity."""
    blocking = set(map(id, list_blocking_cases(run, baseline)))
    results = [result for result in run.results if result.passes < run.info.repeats]
    return sorted(
        results, key=lambda result: (id(result) not in blocking, get_severity_rank(result))
    )
