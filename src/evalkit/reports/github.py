"""Annotations for GitHub Actions, at the lines that define cases."""

import os
from collections.abc import Iterator
from pathlib import Path

from evalkit.analysis.exit_status import get_command_verdict, list_blocking_cases
from evalkit.core.ids import Origin
from evalkit.reports.formatting import (
    format_cause,
    format_outcome,
    get_severity_rank,
    get_worst_trial,
)
from evalkit.reports.styles import format_single_line
from evalkit.results.run import Run
lazy from evalkit.analysis.comparison import Comparison

_MAX_ANNOTATIONS = 10  # GitHub keeps this many errors of a step.
_ESCAPES = {"%": "%25", "\r": "%0D", "\n": "%0A"}
_MESSAGE_TRANSLATION = str.maketrans(_ESCAPES)
_PROPERTY_TRANSLATION = str.maketrans(_ESCAPES | {":": "%3A", ",": "%2C"})


def build_run_annotations(run: Run, baseline: Comparison | None) -> Iterator[str]:
    """Annotate the verdict and the most severe blocking cases, with details if `run` has them."""
    exit_code, reasons = get_command_verdict(run, baseline)
    if exit_code:
        yield _format_annotation(f"{run.info.suite}: {run.summary}", list(reasons))
    for result in sorted(list_blocking_cases(run, baseline), key=get_severity_rank)[
        : _MAX_ANNOTATIONS - 1
    ]:
        trial, case = get_worst_trial(result), result.case
        reason = trial.reason if trial and run.info.transcripts else format_cause(result)
        if trial is None and not result.missing:
            reason = "It cannot be compared with the baseline."
        title = f"{case.id.key} on {result.target}: {format_outcome(result)}"
        yield _format_annotation(
            title, [reason, f"Expected: {case.description.expected}"], case.origin
        )


def build_comparison_annotations(comparison: Comparison) -> Iterator[str]:
    if comparison.exit_code:
        yield _format_annotation(comparison.summary, [*comparison.reasons, *comparison.advice])
    for pair in comparison.regressions[: _MAX_ANNOTATIONS - 1] if comparison.exit_code == 1 else ():
        lines = [
            f"Old: {format_outcome(pair.old)}",
            f"New: {format_outcome(pair.new)}",
            format_cause(pair.new),
        ]
        yield _format_annotation(
            f"{pair.key} on {pair.new.target} got worse", lines, pair.new.case.origin
        )


def _format_annotation(title: str, lines: list[str], origin: Origin | None = None) -> str:
    properties = {"title": format_single_line(title)}
    if origin is not None:
        properties = {
            "file": _get_repository_path(origin.file),
            "line": str(origin.line),
        } | properties
    settings = ",".join(
        f"{key}={value.translate(_PROPERTY_TRANSLATION)}" for key, value in properties.items()
    )
    message = "\n".join(format_single_line(line) for line in lines if line)
    return f"::error {settings}::{message.translate(_MESSAGE_TRANSLATION)}"


def _get_repository_path(file: str) -> str:
    """Return `file` relative to the repository root, since a step may run in a subdirectory."""
    path, root = Path(file).absolute(), Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
    return format_single_line(
        (path.relative_to(root) if path.is_relative_to(root) else path).as_posix(), 4096
    )
