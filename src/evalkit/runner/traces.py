"""Grading recorded conversations, as a stored run."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any, Unpack

from evalkit._utils.errors import ConfigError
from evalkit._utils.event_loop import run_blocking
from evalkit._utils.redaction import Secrets
from evalkit._utils.text import escape_unprintable, truncate_text
from evalkit._utils.validation import require_type
from evalkit.core.ids import CaseId, Description, Origin
from evalkit.core.ledger import Sent
from evalkit.episodes.result import EpisodeResult
from evalkit.fingerprints.digest import digest_text
from evalkit.grading.grader import Grader
from evalkit.results.run import Run
from evalkit.results.run_info import GRADING_REVISION, MAX_TRIALS, Plan, RunInfo
from evalkit.results.trial import CaseRecord
from evalkit.runner.budget import Budget
from evalkit.runner.jobs import GradingJob, TrialKey
from evalkit.runner.options import GradingOptions, build_policy, collect_secrets, validate_options
from evalkit.runner.planning import generate_run_id
from evalkit.runner.scheduler import complete_run
from evalkit.storage.recorder import Recorder
from evalkit.storage.store import DEFAULT_STORE, Store
from evalkit.traces.spool import Spool
from evalkit.traces.trace import Trace

TARGET_NAME = "recorded"

_CASE_NAME = "trace"
_MAX_KEY_CHARACTERS = 200
_DESCRIPTION = Description(
    _CASE_NAME, "Recorded conversation", "A conversation from a file.", "It passes the grader."
)


def grade_traces(
    traces: Iterable[Trace], grader: Grader[Any], **options: Unpack[GradingOptions]
) -> Run:
    """Grade recorded conversations, and store the result as a run. No agent is called.

    Args:
        traces: The result of `load_traces`, or of `iterate_traces` to limit memory use.
        grader: The grader of every trace. A `many_response_grader` takes any number of turns.
        **options: The options of `run` that concern grading, such as `judge` and `store`.

    Returns:
        A run with the case `trace[ID]` for each trace. A trace with an `error` is errored.

    Raises:
        ConfigError: An argument is invalid, or there is no trace.
        StoreError: The store cannot be written.
    """
    return run_blocking(agrade_traces(traces, grader, **options))


async def agrade_traces(
    traces: Iterable[Trace], grader: Grader[Any], **options: Unpack[GradingOptions]
) -> Run:
    """Grade traces like `grade_traces`, on the caller's event loop.

    Args:
        traces: The result of `load_traces`, or of `iterate_traces` to limit memory use.
        grader: The grader of every trace.
        **options: The options of `run` that concern grading, such as `judge` and `store`.

    Returns:
        A run with the case `trace[ID]` for each trace.

    Raises:
        ConfigError: An argument is invalid, or there is no trace.
        StoreError: The store cannot be written.
    """
    validate_options(options, GradingOptions.__optional_keys__)
    require_type("grader", grader, Grader, "Use ek.many_response_grader(...).")
    require_type("traces", traces, Iterable, "Use ek.load_traces(path).")  # type: ignore[type-abstract]
    secrets, judge = collect_secrets(options.get("secrets")), options.get("judge")
    # A run stores its plan first, so the transcripts wait on disk until all ids are known.
    with closing(Spool()) as spool:
        cases, offsets = _spool_traces(traces, grader, spool, secrets)
        plan = Plan(cases, (TARGET_NAME,), 1)
        info = RunInfo(
            generate_run_id(),
            get_suite_name(grader),
            plan.targets,
            plan.repeats,
            len(plan),
            time.time(),
            policy=build_policy(options, plan, None),
            judge=None if judge is None else judge.info(),
            kind="traces",
            suite_digest=digest_text("\n".join(sorted(case.id.key for case in cases))),
            selection="",
            grading_revision=GRADING_REVISION,
        )
        recorder = Recorder(Store(options.get("store", DEFAULT_STORE)), info, plan, secrets)
        jobs = (
            GradingJob(TrialKey(index, case, TARGET_NAME, 0), spool.read(offset), grader)
            for index, (case, offset) in enumerate(zip(cases, offsets, strict=True))
        )
        return await complete_run(recorder, jobs, options, Budget.from_options(options))


def get_suite_name(grader: Grader[Any]) -> str:
    return f"traces.{grader.id.name}"


def iterate_stored_traces(run: Run) -> Iterator[Trace]:
    """Yield the traces that `run` graded, as they were stored."""
    if run.missing:
        raise ConfigError(f"Run {run.id} is incomplete. Pass its files to evalkit grade again.")
    for trial in run.trials:
        case = trial.case
        trace_id = case.id.row or case.id.name
        yield Trace(trace_id, trial.ledger, trial.started, trial.seconds, source=case.origin.file)


def _spool_traces(
    traces: Iterable[Trace], grader: Grader[Any], spool: Spool, secrets: Secrets
) -> tuple[tuple[CaseRecord, ...], list[int]]:
    """Write each trace's result to `spool`, and return the cases and the results' offsets."""
    cases: list[CaseRecord] = []
    offsets: list[int] = []
    key_counts: Counter[str] = Counter()
    origins: dict[str, Origin] = {}
    grader_digest, measures, now = grader.fingerprint().digest, grader.measures, time.time()
    for trace in traces:
        require_type("Each of traces", trace, Trace, "Use ek.load_traces(path).")
        if len(cases) == MAX_TRIALS:
            raise ConfigError(f"A run has at most {MAX_TRIALS:,} trials. Pass fewer traces.")
        key = truncate_text(escape_unprintable(secrets.redact(trace.id)), _MAX_KEY_CHARACTERS)
        while key in key_counts:
            key_counts[key] += 1
            key = f"{key}#{key_counts[key]}"
        key_counts[key] = 1
        user_texts = [entry.text for entry in trace.ledger if isinstance(entry, Sent)]
        cases.append(
            CaseRecord(
                CaseId(_CASE_NAME, version=1, row=key),
                grader.id,
                digest_text(ascii(user_texts)),
                grader_digest,
                _DESCRIPTION,
                origins.setdefault(trace.source, Origin(trace.source, 1)),
                measures=measures,
            )
        )
        offsets.append(
            spool.append(EpisodeResult(trace.ledger, trace.started or now, trace.seconds))
        )
    if not cases:
        raise ConfigError("There is no trace, so nothing would be graded.")
    return tuple(cases), offsets
