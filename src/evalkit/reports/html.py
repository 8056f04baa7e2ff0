"""Self-contained HTML pages: the interactive run report, and a static page of blocks."""

import heapq
from collections.abc import Iterator
from typing import TextIO

from evalkit._utils.errors import ConfigError
from evalkit.analysis.comparison import Comparison
from evalkit.core.attachments import Attachment
from evalkit.reports.stripping import strip_transcripts
from evalkit.results.run import STATUSES_BY_SEVERITY, Run
from evalkit.viewer.attachments import index_attachments, iterate_embedded_blobs
from evalkit.viewer.page import render_page, to_json
from evalkit.viewer.payloads import encode_overview, encode_trial_payload
from evalkit.viewer.regression_case import format_regression_case

_BATCH_LENGTH = 200_000  # The page parses one batch to show one trial.
_MAX_NOSCRIPT_PROBLEMS = 100
_MAX_REGRESSION_CASES = 100
_MAX_REGRESSION_CASES_LENGTH = 300_000


def write_html(
    run: Run, stream: TextIO, *, transcripts: bool = True, baseline: Comparison | None = None
) -> None:
    """Write the report to a UTF-8 text stream, reading one transcript at a time.

    `baseline` is `compare(old, run)`, for a report that follows that verdict.
    """
    if not transcripts:
        run = strip_transcripts(run)
    overview, problems = encode_overview(run, baseline), run.problems[:_MAX_NOSCRIPT_PROBLEMS]
    attachments: dict[str, Attachment] = {}  # Filled by the batches, which precede the blobs.
    stream.writelines(
        render_page(
            {"run": overview},
            run=overview,
            problems=problems,
            batches=_encode_trial_batches(run, attachments),
            blobs=iterate_embedded_blobs(attachments.values()),
        )
    )


def _encode_trial_batches(
    run: Run, attachments: dict[str, Attachment]
) -> Iterator[tuple[int, str]]:
    """Yield JSON objects of trials by index, each with its first index, and fill `attachments`."""
    members: dict[int, str] = {}
    regression_cases = dict(_format_regression_cases(run))
    size, indexes = 0, sorted(run.trials_by_index)
    for index in indexes:
        payload = encode_trial_payload(run.trials_by_index[index])
        if index in regression_cases:
            payload["regressionCase"] = regression_cases[index]
        members[index] = f'"{index}":{to_json(payload)}'
        size += len(members[index])
        if '"attachments":' in members[index]:  # Reading the ledger again is not free.
            attachments |= index_attachments(run.trials_by_index[index].ledger)
        if size >= _BATCH_LENGTH or index == indexes[-1]:
            yield min(members), f"{{{','.join(members.values())}}}"
            members, size = {}, 0


def _format_regression_cases(run: Run) -> Iterator[tuple[int, str]]:
    """Yield the index and the regression case of the worst trials that fit the limits."""
    trials, remaining_length = run.trials_by_index, _MAX_REGRESSION_CASES_LENGTH
    for index in heapq.nsmallest(
        _MAX_REGRESSION_CASES,
        trials,
        key=lambda i: (STATUSES_BY_SEVERITY.index(trials[i].status), i),
    ):
        if index_attachments(trials[index].ledger):
            continue  # The source would repeat their content.
        try:
            source = format_regression_case(run, index)
        except ConfigError:
            continue
        remaining_length -= len(source)
        if remaining_length < 0:
            return
        yield index, source
