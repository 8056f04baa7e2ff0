"""The options of a run: those of the configuration file, and those that only a call can pass."""

import re
from collections.abc import Callable, Iterable, Mapping
from types import NoneType
from typing import Annotated, Any, TypedDict

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.redaction import Secrets, SecretVariable
from evalkit._utils.validation import (
    format_short_repr,
    format_suggestion,
    require_text,
    require_type,
)
from evalkit.config import (
    BudgetOptions,
    FailFastOptions,
    Flag,
    PolicyOptions,
    RequestOptions,
    Text,
    TrialOptions,
    WorkerOptions,
    get_validators,
)
from evalkit.core.scope import RunScope
from evalkit.results.measures import validate_measures
from evalkit.results.run_info import Plan, Policy, RunInfo
from evalkit.results.threshold import parse_thresholds
from evalkit.results.trial import Trial
from evalkit.storage.store import StorePath
from evalkit.suites.selection import Selection
from evalkit.suites.suite import Suite
lazy from evalkit.grading.judge import Judge
lazy from evalkit.results.threshold_verdicts import validate_thresholds

DEFAULT_CONCURRENCY = 8
DEFAULT_TIMEOUT = 300.0

# An alias is evaluated on demand, so a run without a judge does not import the judge's module.
type OptionalJudge = Judge | None


class Observer:
    """Receives the events of a run. Subclass it, and override the methods that you need."""

    def run_started(self, info: RunInfo, done: int) -> None:
        """Handle the start of a run.

        Args:
            info: The run's metadata.
            done: The number of planned trials that need no execution, as in a resumed run.
        """

    def trial_finished(self, trial: Trial) -> None:
        """Handle a finished trial.

        Args:
            trial: The trial, which is already redacted and stored.
        """

    def notice(self, text: str) -> None:
        """Handle a status message, such as the announcement of a retry.

        Args:
            text: The message, with secrets redacted.
        """


def _require_judge(name: str, value: object) -> Judge:
    return require_type(name, value, Judge, "Write ek.Judge(model).")


def _require_observer(name: str, value: object) -> Observer:
    return require_type(name, value, Observer)


def _require_run_id_or_bool(_name: str, value: object) -> str | bool:
    return value if isinstance(value, bool) else require_text("The id of the run to resume", value)


class SecretOptions(TypedDict, total=False):
    """The values that are redacted."""

    secrets: str | Iterable[str] | None
    """Values to redact before anything is stored or displayed, besides keys and auth headers."""


class PipelineOptions(RequestOptions, SecretOptions, total=False):
    """How trials are graded, recorded and observed."""

    judge: Annotated[OptionalJudge, _require_judge]
    """The judge that decides judged checks."""
    store: StorePath | None
    """The store's directory, `.evalkit` by default. With `None`, nothing is stored."""
    observer: Annotated[Observer | None, _require_observer]
    """The receiver of the run's events."""


class GradingOptions(PipelineOptions, PolicyOptions, BudgetOptions, FailFastOptions, total=False):
    """The options of `regrade`. `None` selects the default, except for `store`."""


class RunOptions(GradingOptions, TrialOptions, WorkerOptions, Selection, total=False):
    """The options of `run`. `None` selects the default, except for `store`."""

    shard: str | None
    """`I/N` executes shard I of N. `merge` joins the shards."""
    resume: Annotated[str | bool | None, _require_run_id_or_bool]
    """Execute only the trials that this run, or with `True` the latest run, is missing."""
    rerun: str | Iterable[str] | None
    """Start a new run of the cases that had these statuses in the run `rerun_of`."""
    rerun_of: Text
    """The run that `rerun` reads, the latest by default."""
    allow_changed_target: Flag
    """Resume although a target's code or settings differ from the stored run's."""


def validate_options(options: Mapping[str, Any], known_names: Iterable[str]) -> None:
    """Raise `ConfigError` for a name outside `known_names`, or an invalid value."""
    known_names = set(known_names)
    for name, value in options.items():
        if name not in known_names:
            suggestion = format_suggestion(name, known_names)
            raise ConfigError(f"There is no option {name!r}. {suggestion}")
        if value is not None and (validate := get_validators(RunOptions).get(name)):
            validate(name, value)


def build_policy(
    options: Mapping[str, Any], plan: Plan, suite: Suite | None, base: Policy | None = None
) -> Policy:
    """Return `base`, or the default policy, with the fields that `options` sets replaced."""
    names = [name for name in PolicyOptions.__optional_keys__ if options.get(name) is not None]
    values, repeats = {name: options[name] for name in names}, plan.repeats
    if "thresholds" in values:
        values["thresholds"] = parse_thresholds("thresholds", values["thresholds"])
    policy = attrs.evolve(base or Policy(), **values)
    validate_measures(plan.cases)
    if policy.thresholds:
        # The entire suite, because a selection may exclude every case that records a score.
        sources: Iterable[Any] = plan.cases[:1]  # Traces have no suite, and share one grader.
        if suite is not None:
            sources = {id(case.grader): case.grader for case in suite.cases}.values()
        validate_thresholds(policy.thresholds, [m for source in sources for m in source.measures])
    if policy.min_passes is not None and policy.min_passes > repeats:
        raise ConfigError(
            f"No case can pass {policy.min_passes} times with repeats={repeats}. "
            "Raise --repeats, or lower --min-passes."
        )
    return policy


def create_run_scope(
    options: Mapping[str, Any], secrets: Secrets, notify: Callable[[str], None]
) -> RunScope:
    """Return a scope with the rate limit of `options`, whose notices are redacted."""
    return RunScope(
        secrets=secrets,
        requests_per_minute=options.get("requests_per_minute"),
        notify=lambda text: notify(secrets.redact(text)),
    )


def divide_limits(options: RunOptions, process_count: int) -> RunOptions:
    """Return `options` for one of `process_count` processes that split the limits equally."""
    divided = options.copy()
    if cost := options.get("max_cost"):
        divided["max_cost"] = cost / process_count
    if token_count := options.get("max_tokens"):
        divided["max_tokens"] = max(token_count // process_count, 1)
    if rate := options.get("requests_per_minute"):
        divided["requests_per_minute"] = rate / process_count
    return divided


def collect_secrets(declared: str | Iterable[str] | None) -> Secrets:
    """Return the `declared` secrets together with the credentials in the environment."""
    is_single = isinstance(declared, str) or not isinstance(declared, (Iterable, NoneType))
    values: list[Any] = [declared] if is_single else list(declared or ())
    if not all(isinstance(value, (str, SecretVariable)) for value in values):
        raise ConfigError("Each of secrets must be a str.")  # The value must not be displayed.
    return Secrets.from_environment(values)


def parse_shard(shard: object) -> tuple[int, int]:
    """Return the shard's number and the shard count from `I/N`."""
    match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", str(shard))
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ConfigError(
            f"A shard is I/N with I from 1 to N, such as 2/4, not {format_short_repr(shard)}."
        )
    return int(match[1]), int(match[2])
