"""Planning a new run: a selection of cases, one shard of it, or a rerun."""

import os
import time
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.text import format_count
from evalkit._utils.validation import require_names
from evalkit.core.outcomes import Status
from evalkit.fingerprints.digest import compute_fingerprint, digest_text
from evalkit.results.run import STATUSES_BY_SEVERITY, Run
from evalkit.results.run_info import GRADING_REVISION, MAX_TRIALS, Plan, RunInfo
from evalkit.runner.identity import describe_targets
from evalkit.runner.jobs import TrialMatrix, build_case_records
from evalkit.runner.options import RunOptions, build_policy, parse_shard
from evalkit.storage.store import DEFAULT_STORE, LATEST, Store
from evalkit.suites.case import Case
from evalkit.suites.selection import Selection, select
from evalkit.suites.suite import Suite
from evalkit.targets.target import Target


def plan_run(
    suite: Suite, targets: Sequence[Target], options: RunOptions
) -> tuple[RunInfo, TrialMatrix]:
    """Plan a new run, and raise `ConfigError` for whatever is known to be invalid beforehand."""
    selection: Any = {name: options.get(name) for name in Selection.__optional_keys__}
    cases: Sequence[Case[Any]] = select(suite, **selection)
    target_names = tuple(target.name for target in targets)
    repeats, pair_indexes, parent_run = options.get("repeats") or 1, None, None
    target_infos = describe_targets(targets, options)
    if statuses := options.get("rerun"):
        store = Store(options.get("store", DEFAULT_STORE), create=False)
        parent_run = store.load(options.get("rerun_of") or LATEST)
        cases, pair_indexes = _select_rerun_pairs(parent_run, statuses, cases, target_names)
        repeats = options.get("repeats") or parent_run.info.repeats
    elif options.get("rerun_of"):
        raise ConfigError("rerun_of needs the statuses to execute again, as in --rerun failed.")
    if len(cases) * len(target_names) * repeats > MAX_TRIALS:
        raise ConfigError(f"A run has at most {MAX_TRIALS:,} trials. Lower --repeats or --limit.")
    plan = Plan(build_case_records(cases), target_names, repeats, pair_indexes)
    shard = None if options.get("shard") is None else parse_shard(options.get("shard"))
    if shard is not None:
        plan = _select_shard(plan, *shard)
    judge = options.get("judge")
    matrix = TrialMatrix(plan, cases, targets, judge)
    info = RunInfo(
        generate_run_id(),
        suite.name,
        target_names,
        repeats,
        len(plan),
        time.time(),
        policy=build_policy(options, plan, suite),
        judge=None if judge is None else judge.info(),
        kind="rerun" if parent_run else "run",
        parents=(parent_run.id,) if parent_run else (),
        shard=shard,
        suite_digest=compute_suite_digest(suite),
        selection=_digest_selection(
            selection, parent_run, is_complete=len(cases) == len(suite.cases)
        ),
        target_infos=target_infos,
        grading_revision=GRADING_REVISION,
    )
    return info, matrix


def generate_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(3).hex()}"


def compute_suite_digest(suite: Suite) -> str:
    """Return a digest of the keys of the suite's cases."""
    return digest_text("\n".join(sorted(case.id.key for case in suite.cases)))


def _digest_selection(
    selection: dict[str, object], rerun_of: Run | None, *, is_complete: bool
) -> str:
    if is_complete and rerun_of is None:
        return ""
    options = {name: value for name, value in selection.items() if value}
    return compute_fingerprint((options, rerun_of and rerun_of.id)).digest


def _select_rerun_pairs(
    parent_run: Run,
    statuses: str | Iterable[str],
    cases: Sequence[Case[Any]],
    targets: tuple[str, ...],
) -> tuple[list[Case[Any]], tuple[int, ...]]:
    rerun_statuses = [
        part.strip() for name in require_names("rerun", statuses) for part in name.split(",")
    ]
    for status in rerun_statuses:
        if status not in STATUSES_BY_SEVERITY or status == Status.PASSED:
            raise ConfigError(
                f"rerun takes {', '.join(STATUSES_BY_SEVERITY[:-1])}, not {status!r}."
            )
    pairs = {
        (trial.case_id.key, trial.target)
        for trial in parent_run.trials
        if trial.status in rerun_statuses
    }
    rerun_cases = [case for case in cases if any((case.id.key, name) in pairs for name in targets)]
    if not rerun_cases:
        raise ConfigError(
            f"Nothing to rerun: run {parent_run.id} has no {' or '.join(rerun_statuses)} trial "
            f"of the selected cases on {', '.join(targets)}."
        )
    all_pairs = ((case.id.key, name) for case in rerun_cases for name in targets)
    return rerun_cases, tuple(index for index, pair in enumerate(all_pairs) if pair in pairs)


def _select_shard(plan: Plan, shard_number: int, shard_count: int) -> Plan:
    """Assign cases to shards round-robin by name, so that the suite's order does not matter."""
    if shard_count > len(plan.cases):
        raise ConfigError(
            f"{format_count(len(plan.cases), 'case')} cannot fill {shard_count} shards."
        )
    sorted_indexes = sorted(range(len(plan.cases)), key=lambda index: plan.cases[index].id.key)
    case_indexes, target_count = (
        set(sorted_indexes[shard_number - 1 :: shard_count]),
        len(plan.targets),
    )
    return attrs.evolve(
        plan, only=tuple(pair for pair in plan.pairs if pair // target_count in case_indexes)
    )
