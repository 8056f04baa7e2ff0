"""Planning a resume: the jobs that a run is missing, if its suite and targets are unchanged."""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import attrs

from evalkit._utils.errors import ConfigError
from evalkit.core.ledger import Replied
from evalkit.core.outcomes import Status
from evalkit.results.run import Run
from evalkit.results.run_info import GRADING_REVISION, RunInfo, TargetInfo
from evalkit.results.trial import CaseRecord, Trial
from evalkit.runner.identity import (
    combine_targets,
    create_regrade_error,
    describe_targets,
    require_current_grading,
    require_same_target,
)
from evalkit.runner.jobs import GradingJob, Job, TrialMatrix, build_case_records
from evalkit.runner.options import RunOptions, build_policy, parse_shard
from evalkit.runner.planning import compute_suite_digest
from evalkit.suites.case import Case
from evalkit.suites.selection import Selection, select
from evalkit.suites.suite import Suite
from evalkit.targets.target import Target


def plan_resume(
    run: Run, suite: Suite, targets: Sequence[Target], options: RunOptions
) -> tuple[RunInfo, TrialMatrix, list[Job]]:
    """Plan the remaining jobs. The run keeps its selection; another one is an error."""
    info, judge = run.info, options.get("judge")
    _require_resumable_kind(run)
    if options.get("rerun"):
        raise ConfigError("Pass --resume or --rerun, not both.")
    if options.get("repeats") not in (None, info.repeats):
        _refuse_resume(run, f"it has repeats={info.repeats}")
    if len(targets) == len(info.targets) == 1 and options.get("allow_changed_target"):
        targets = [attrs.evolve(targets[0], name=info.targets[0])]  # It may name a model or host.
    targets_by_name = {target.name: target for target in targets}
    if targets_by_name.keys() != set(info.targets):
        hint = " (--allow-changed-target accepts that)" * (len(targets) == len(info.targets) == 1)
        _refuse_resume(
            run,
            f"its targets are {', '.join(info.targets)}, not {', '.join(targets_by_name)}{hint}",
        )
    judge_info = None if judge is None else judge.info()
    if (judge_info and judge_info.fingerprint) != (info.judge and info.judge.fingerprint) and any(
        trial.awaits_judge or (trial.judgment and not trial.judgment.fatal) for trial in run.trials
    ):
        if judge_info and info.judge and judge_info.prompt_version != info.judge.prompt_version:
            reason = (
                f"its judge had prompt version {info.judge.prompt_version}, and this release of "
                f"evalkit has {judge_info.prompt_version}"
            )
            raise create_regrade_error(info, "resume", reason, options)
        _refuse_resume(run, "the judge is not the one that it began with")
    cases = _require_same_cases(run, suite)
    _require_same_selection(run, suite, options)
    matrix = TrialMatrix(run.plan, cases, [targets_by_name[name] for name in info.targets], judge)
    jobs: list[Job] = []
    for index in run.plan.iterate_indexes():
        trial = run.trials_by_index.get(index)
        if trial is None or _needs_execution(trial, matrix.create_job(index).case):
            jobs.append(matrix.create_job(index))
        elif trial.judgment is not None and trial.judgment.fatal:
            jobs.append(
                GradingJob.from_trial(index, trial, trial.case, matrix.create_job(index).case)
            )
    replaced_indexes = {job.key.trial_index for job in jobs if not isinstance(job, GradingJob)}
    retained_targets = {
        trial.target
        for index, trial in run.trials_by_index.items()
        if index not in replaced_indexes
    }
    if info.kind == "regrade" and not jobs:
        _refuse_resume(
            run, "it is a complete regrade; regrade again, or resume the run that it came from"
        )
    if retained_targets:
        require_current_grading(info, "resume", options)
    resumed_info = attrs.evolve(
        info,
        kind="run" if info.kind == "regrade" else info.kind,
        policy=build_policy(options, run.plan, suite, info.policy),
        judge=judge_info,
        finished=None,
        stop=None,
        target_infos=tuple(_resume_targets(info, matrix.targets, retained_targets, options)),
        grading_revision=GRADING_REVISION,
        baseline_exit_code=None,
        hardening=None,
    )
    return resumed_info, matrix, jobs


def _resume_targets(
    info: RunInfo, targets: Sequence[Target], retained_targets: set[str], options: RunOptions
) -> Iterator[TargetInfo]:
    """`retained_targets` are the targets that keep a stored trial. Any other may change."""
    for target in describe_targets(targets, options):
        stored = info.get_target_info(target.name)
        if target.name not in retained_targets:
            yield target
        elif stored is not None:
            if not options.get("allow_changed_target"):
                require_same_target(stored, target, f"Cannot resume run {info.id}")
            yield combine_targets([stored, target])


def _needs_execution(trial: Trial, case: Case[Any]) -> bool:
    if trial.refusal is not None and trial.refusal.fatal:
        # An opt-in case may have had side effects, unless the agent never replied.
        return not (case.opt_in and any(isinstance(entry, Replied) for entry in trial.ledger))
    return trial.status is Status.SKIPPED


def _require_same_selection(run: Run, suite: Suite, options: RunOptions) -> None:
    """Refuse another selection, for which the stored cases' verdict would be mistaken."""
    if options.get("shard") is not None and parse_shard(options.get("shard")) != run.info.shard:
        _refuse_resume(run, f"it is not shard {options.get('shard')}")
    if options.get("cases") or options.get("tags"):
        selection: Any = {name: options.get(name) for name in Selection.__optional_keys__}
        planned_keys = {record.id.key for record in run.plan.cases}
        selected_cases = select(suite, **selection)
        extra_cases = [case for case in selected_cases if case.id.key not in planned_keys]
        if extra_cases and (run.info.kind != "rerun" or len(extra_cases) == len(selected_cases)):
            _refuse_resume(
                run, f"the selection has {extra_cases[0].id.key}, which is not one of its cases"
            )


def _require_same_cases(run: Run, suite: Suite) -> list[Case[Any]]:
    cases_by_key = {case.id.key: case for case in suite.cases}
    for record in run.plan.cases:
        if record.id.key not in cases_by_key:
            _refuse_resume(run, f"case {record.id.key} is no longer in the suite")
    if compute_suite_digest(suite) != run.info.suite_digest:
        _refuse_resume(run, "cases have been added to the suite or removed from it")
    cases = [cases_by_key[record.id.key] for record in run.plan.cases]
    for old, new in zip(run.plan.cases, build_case_records(cases), strict=True):
        if change := describe_episode_change(old, new):
            _refuse_resume(run, change)
        if (old.grader_id, old.grader_fingerprint) != (new.grader_id, new.grader_fingerprint):
            _refuse_resume(run, f"the grader of {old.id.key} has changed")
    return cases


def describe_episode_change(old: CaseRecord, new: CaseRecord) -> str | None:
    """Return why a ledger recorded for `old` is not evidence for `new`, or `None` if it is."""
    if old.id != new.id:
        return f"{old.id} was recorded, and the case is now {new.id}"
    if old.episode_fingerprint != new.episode_fingerprint:
        return f"the episode or world of {old.id} has changed"
    return None


def _require_resumable_kind(run: Run) -> None:
    info = run.info
    if info.kind == "traces":
        _refuse_resume(run, "it graded traces; grade them again, which reuses the judge's verdicts")
    # A finished regrade lacks only the trials that its parent lacked.
    if info.kind == "regrade" and (info.stop or not info.finished):
        _refuse_resume(run, "it is a regrade; regrade again, which reuses the judge's verdicts")


def _refuse_resume(run: Run, reason: str) -> NoReturn:
    raise ConfigError(f"Cannot resume run {run.id}: {reason}. Undo that, or start a new run.")
