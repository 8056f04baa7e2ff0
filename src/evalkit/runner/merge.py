"""Joining the shards of a run."""

from collections import Counter
from collections.abc import Iterable, Iterator

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.text import format_count
from evalkit._utils.validation import require_type
from evalkit.results.run import Run
from evalkit.results.run_info import Plan, TargetInfo
from evalkit.runner.identity import combine_targets, require_current_grading, require_same_target
from evalkit.runner.planning import generate_run_id
from evalkit.storage.recorder import record_complete_run
from evalkit.storage.store import DEFAULT_STORE, Store, StorePath


def merge(
    shards: Iterable[Run],
    *,
    store: StorePath | None = DEFAULT_STORE,
    allow_changed_target: bool = False,
) -> Run:
    """Join the shards of a run.

    Args:
        shards: The run of each shard.
        store: The store's directory, or `None` to store nothing.
        allow_changed_target: Accept shards whose targets differ in code or settings.

    Returns:
        The complete run, as stored.

    Raises:
        ConfigError: A shard is missing, repeated or unfinished, or differs from the others.
    """
    parts = [require_type("Each shard", shard, Run, "Load it first.") for shard in shards]
    _require_each_shard_once(parts)
    first = parts[0]
    if len({part.info.grading_revision for part in parts}) > 1:
        for part in parts:
            require_current_grading(part.info, "merge", {"store": store})
    for part in parts[1:]:
        other_settings = _get_shared_settings(part)
        for setting_name, value in _get_shared_settings(first).items():
            if other_settings[setting_name] != value:
                raise ConfigError(
                    f"Runs {first.id} and {part.id} differ in their {setting_name}. Run every "
                    "shard from the same commit, with the same options."
                )
    target_infos = tuple(_merge_targets(parts, allow_changed_target))
    plan = Plan(first.plan.cases, first.plan.targets, first.plan.repeats)
    case_indexes = {case.id.key: index for index, case in enumerate(plan.cases)}
    case_size = len(plan.targets) * plan.repeats
    trials = {
        case_indexes[trial.case_id.key] * case_size + index % case_size: trial
        for part in parts
        for index, trial in part.trials_by_index.items()
    }
    if any(part.info.kind == "rerun" for part in parts):
        plan = attrs.evolve(plan, only=tuple(sorted({index // plan.repeats for index in trials})))
    info = attrs.evolve(
        first.info,
        id=generate_run_id(),
        planned=len(plan),
        started=min(part.info.started for part in parts),
        kind="merge",
        parents=tuple(part.id for part in parts),
        shard=None,
        transcripts=all(part.info.transcripts for part in parts),
        target_infos=target_infos,
        baseline_exit_code=None,
        hardening=None,
        overruns=tuple(overrun for part in parts for overrun in part.info.overruns),
    )
    trials = {
        index: attrs.evolve(trial, target=plan.get_coordinates(index)[1])
        for index, trial in trials.items()
    }
    stop = next((part.info.stop for part in parts if part.info.stop), None)
    return record_complete_run(Store(store), info, plan, trials, stop)


def _require_each_shard_once(parts: list[Run]) -> None:
    if not parts:
        raise ConfigError("There is nothing to merge. Pass the run of each shard.")
    shards = []
    for part in parts:
        if part.info.shard is None:
            raise ConfigError(f"Run {part.id} is not a shard. Create shards with --shard I/N.")
        name = "{}/{}".format(*part.info.shard)
        if part.missing:
            raise ConfigError(
                f"Shard {name} (run {part.id}) lacks {format_count(part.missing, 'trial')}. "
                "Finish it with --resume."
            )
        shards.append(part.info.shard)
    shard_counts = sorted({total for _, total in shards})
    if len(shard_counts) > 1:
        raise ConfigError(
            f"These shards split the run into {shard_counts[0]} and {shard_counts[1]} parts."
        )
    occurrence_counts = Counter(number for number, _ in shards)
    for number in range(1, shard_counts[0] + 1):
        if occurrence_counts[number] != 1:
            problem = "is given twice" if occurrence_counts[number] else "is missing"
            raise ConfigError(f"Shard {number}/{shard_counts[0]} {problem}. Give each shard once.")


def _merge_targets(parts: list[Run], allow_changed_target: bool) -> Iterator[TargetInfo]:
    first = parts[0].info
    for part in parts[1:]:
        if part.info.targets != first.targets and not allow_changed_target:
            raise ConfigError(
                f"Runs {first.id} and {part.id} differ in their targets. Run every shard with the "
                "same targets. For a single target, --allow-changed-target accepts another."
            )
    for index, name in enumerate(first.targets):
        stored = [
            (part.id, target)
            for part in parts
            for own_name in part.info.targets[index : index + 1]
            if (target := part.info.get_target_info(own_name))
        ]
        for run_id, target in () if allow_changed_target else stored[1:]:
            context = f"Cannot merge runs {stored[0][0]} and {run_id}"
            require_same_target(stored[0][1], target, context)
        if len(stored) == len(parts):
            yield attrs.evolve(combine_targets([target for _, target in stored]), name=name)


def _get_shared_settings(run: Run) -> dict[str, object]:
    info = run.info
    return {
        "suites": (info.suite, info.suite_digest),
        "cases or graders": {
            (case.id, case.grader_id, case.episode_fingerprint, case.grader_fingerprint)
            for case in run.plan.cases
        },
        # A single target may be named after its model or host. `_merge_targets` checks it.
        "targets": info.targets if len(info.targets) > 1 else None,
        "repeats": info.repeats,
        "judges": info.judge and info.judge.fingerprint,
        "thresholds or waivers": info.policy,
    }
