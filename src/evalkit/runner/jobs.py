"""The jobs of a run, and the checks that its cases and targets are compatible."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import format_suggestion
from evalkit.core.ids import Origin
from evalkit.core.outcomes import Refusal
from evalkit.environments.worlds import create_world_copier
from evalkit.episodes.result import EpisodeResult
from evalkit.fingerprints.digest import share_serialized_data
from evalkit.grading.grader import Grader
from evalkit.results.run_info import Plan
from evalkit.results.trial import CaseRecord, Trial
from evalkit.suites.case import Case
from evalkit.targets.target import Target, create_target_world_reader
lazy from evalkit.grading.judge import Judge


class TrialKey(NamedTuple):
    """The identity of a trial: its index in the plan, and its case, target name and repeat."""

    trial_index: int
    case: CaseRecord
    target: str
    repeat: int


class ExecutionJob(NamedTuple):
    """A trial to execute and grade. `world` is the case's, as the target's factory takes it."""

    key: TrialKey
    case: Case[Any]
    target: Target
    world: object

    @property
    def grader(self) -> Grader[Any] | Refusal:
        return self.case.grader


class GradingJob(NamedTuple):
    """An existing result to grade. `grader` is a `Refusal` if the result is stale evidence.

    `case` is needed only if the grader executes reference calls in its environment.
    """

    key: TrialKey
    result: EpisodeResult
    grader: Grader[Any] | Refusal
    case: Case[Any] | None = None

    @classmethod
    def from_trial(
        cls, index: int, trial: Trial, record: CaseRecord, case: Case[Any] | Refusal
    ) -> Self:
        """Return the job that grades the stored `trial` again, as a trial of `case`."""
        result = EpisodeResult(trial.ledger, trial.started, trial.seconds, trial.unmet)
        key = TrialKey(index, record, trial.target, trial.repeat)
        if isinstance(case, Refusal):
            return cls(key, result, case)
        return cls(key, result, case.grader, case)


type Job = ExecutionJob | GradingJob


@share_serialized_data()
def build_case_records(cases: Iterable[Case[Any]]) -> tuple[CaseRecord, ...]:
    """Return the stored form of each case, with its origin relative to the working directory."""
    working_directory = Path.cwd()

    @cache
    def relativize_origin(origin: Origin) -> Origin:
        path = Path(origin.file)
        if not path.is_relative_to(working_directory):
            return origin
        return Origin(path.relative_to(working_directory).as_posix(), origin.line)

    get_grader_digest = cache(lambda grader: grader.fingerprint().digest)
    return tuple(
        CaseRecord(
            case.id,
            case.grader.id,
            case.fingerprint().digest,
            get_grader_digest(case.grader),
            case.description,
            relativize_origin(case.origin),
            case.tags,
            case.dimensions,
            measures=case.grader.measures,
        )
        for case in cases
    )


class TrialMatrix:
    """The cases and targets of a plan, in its order. The constructor checks their compatibility."""

    def __init__(
        self,
        plan: Plan,
        cases: Sequence[Case[Any]],
        targets: Sequence[Target],
        judge: Judge | None = None,
    ) -> None:
        self.plan, self.cases, self.targets = plan, cases, targets
        self._worlds = [_convert_worlds(target, cases) for target in targets]
        _validate_environment_worlds(cases)
        for target in targets:
            _require_declared_tools(target, cases)
            if judge is not None:
                judge.require_independent(target)

    def create_job(self, index: int) -> ExecutionJob:
        case_index, target_index, repeat = self.plan.split_index(index)
        target, worlds = self.targets[target_index], self._worlds[target_index]
        key = TrialKey(index, self.plan.cases[case_index], target.name, repeat)
        world = worlds[case_index] if worlds else None
        return ExecutionJob(key, self.cases[case_index], target, world)

    def iterate_jobs(self) -> Iterator[ExecutionJob]:
        return map(self.create_job, self.plan.iterate_indexes())


def _convert_worlds(target: Target, cases: Sequence[Case[Any]]) -> list[object]:
    if target.world_parameter is None:
        return []
    read_world = create_target_world_reader(target)
    worlds: dict[int, object] = {}  # Many cases may share one large world.
    for case in cases:
        if id(case.world) not in worlds:
            worlds[id(case.world)] = read_world(case.id.key, case.world)
    return [worlds[id(case.world)] for case in cases]


def _validate_environment_worlds(cases: Sequence[Case[Any]]) -> None:
    distinct_cases = {(c.environment, id(c.world)): c for c in cases if c.environment is not None}
    for (environment, _), case in distinct_cases.items():
        if environment.world_parameter is not None:
            environment.convert_world(case.id.key, create_world_copier(case.world)())


def _require_declared_tools(target: Target, cases: Sequence[Case[Any]]) -> None:
    if target.tools is None:
        return
    for grader, environment in dict.fromkeys((case.grader, case.environment) for case in cases):
        declared_tools = {*target.tools, *(environment.compiled_tools if environment else ())}
        for check in grader.checks:
            for tool in check.tools:
                if tool not in declared_tools:
                    suggestion = format_suggestion(tool, declared_tools)
                    raise ConfigError(
                        f"{check.origin}: {check.name} names the tool {tool!r}, which target "
                        f"{target.name!r} does not have. {suggestion}"
                    )
