"""Grading stored ledgers with the current graders and judge."""

import time
from typing import Any, Unpack

import attrs

from evalkit._utils.errors import ConfigError, RefusalReason
from evalkit._utils.event_loop import run_blocking
from evalkit._utils.validation import require_text
from evalkit.core.outcomes import Refusal
from evalkit.grading.grader import Grader
from evalkit.results.run import Run
from evalkit.results.run_info import GRADING_REVISION
from evalkit.results.trial import CaseRecord
from evalkit.runner.budget import Budget
from evalkit.runner.jobs import GradingJob, build_case_records
from evalkit.runner.options import GradingOptions, build_policy, collect_secrets, validate_options
from evalkit.runner.planning import generate_run_id
from evalkit.runner.resumption import describe_episode_change
from evalkit.runner.scheduler import complete_run
from evalkit.storage.recorder import Recorder
from evalkit.storage.store import DEFAULT_STORE, Store
from evalkit.suites.case import Case, Member
from evalkit.suites.suite import to_suite
lazy from evalkit.runner.traces import agrade_traces, iterate_stored_traces


def regrade(run: Run | str, suite: Member | Grader[Any], **options: Unpack[GradingOptions]) -> Run:
    """Grade a run's ledgers again, as a new run. No agent is called, and the old run is kept.

    Args:
        run: A run, or the id of a stored one.
        suite: The suite whose current graders are used, or the grader for a run of traces.
        **options: The options of `run` that concern grading, such as `judge` and `store`.

    Returns:
        The new run. A trial whose case has a different episode now, or is no longer in the suite,
        is errored as `stale_evidence`.

    Raises:
        ConfigError: An option is invalid, or the run has no transcripts or no case of the suite.
        StoreError: The store cannot be read or written.
    """
    return run_blocking(aregrade(run, suite, **options))


async def aregrade(
    run: Run | str, suite: Member | Grader[Any], **options: Unpack[GradingOptions]
) -> Run:
    """Regrade a run like `regrade`, on the caller's event loop.

    Args:
        run: A run, or the id of a stored one.
        suite: The suite whose current graders are used, or the grader for a run of traces.
        **options: The options of `run` that concern grading, such as `judge` and `store`.

    Returns:
        The new run.

    Raises:
        ConfigError: An option is invalid, or the run has no transcripts or no case of the suite.
        StoreError: The store cannot be read or written.
    """
    validate_options(options, GradingOptions.__optional_keys__)
    directory, judge = options.get("store", DEFAULT_STORE), options.get("judge")
    if not isinstance(run, Run):
        run_id = require_text("The id of the run to regrade", run)
        run = Store(directory, create=False).load(run_id)
    if not run.info.transcripts:
        raise ConfigError(f"Run {run.id} was exported without transcripts, so it has no evidence.")
    if (run.info.kind == "traces") != isinstance(suite, Grader):
        raise ConfigError(
            f"Run {run.id} {'graded traces' if run.info.kind == 'traces' else 'executed a suite'}. "
            "Regrade traces with a grader (--grader), and any other run with its suite."
        )
    if isinstance(suite, Grader):
        return await agrade_traces(iterate_stored_traces(run), suite, **options)
    matches = _match_cases(run, suite)
    plan = attrs.evolve(run.plan, cases=tuple(record for record, _ in matches))
    info = attrs.evolve(
        run.info,
        id=generate_run_id(),
        started=time.time(),
        finished=None,
        stop=None,
        policy=build_policy(options, plan, to_suite(suite), run.info.policy),
        judge=None if judge is None else judge.info(),
        kind="regrade",
        hardening=None,
        parents=(run.id,),
        grading_revision=GRADING_REVISION,
    )
    recorder = Recorder(Store(directory), info, plan, collect_secrets(options.get("secrets")))
    jobs = (
        GradingJob.from_trial(index, trial, *matches[plan.split_index(index)[0]])
        for index, trial in run.trials_by_index.items()
    )
    budget = Budget.from_options(options)
    return await complete_run(recorder, jobs, options, budget, done_count=run.missing)


def _match_cases(run: Run, suite: Member) -> list[tuple[CaseRecord, Case[Any] | Refusal]]:
    """Return, for each case of `run`, its new record and its definition or why it is stale."""
    cases_by_key = {case.id.key: case for case in to_suite(suite).cases}
    cases = [cases_by_key[case.id.key] for case in run.plan.cases if case.id.key in cases_by_key]
    if not cases:
        raise ConfigError(
            f"No case of run {run.id} is in this suite. It was a run of {run.info.suite!r}."
        )
    current_records = {record.id.key: record for record in build_case_records(cases)}

    def match_case(stored: CaseRecord) -> tuple[CaseRecord, Case[Any] | Refusal]:
        if (current := current_records.get(stored.id.key)) is None:
            detail = f"{stored.id.key} is no longer in the suite"
        elif change := describe_episode_change(stored, current):
            detail = f"{change}; run the case again"
        else:
            return current, cases_by_key[current.id.key]
        return stored, Refusal(RefusalReason.STALE_EVIDENCE, detail)

    return [match_case(record) for record in run.plan.cases]
