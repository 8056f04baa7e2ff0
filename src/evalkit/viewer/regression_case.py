"""A trial as the source of a module with a regression case."""

import statistics
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import attrs
import jinja2

from evalkit._utils.errors import ConfigError, GradingRefused
from evalkit.core.evidence import ManyResponses, OneResponse, Output
from evalkit.core.ids import GraderId
from evalkit.core.ledger import MISSING_INPUT, Ledger, Replied, Sent
from evalkit.core.outcomes import CheckResult, Grade, Outcome, Status
from evalkit.core.replies import Reply
from evalkit.episodes.episode import Episode
from evalkit.episodes.replay import replay_episode
from evalkit.episodes.source import Source, SourceFormatter
from evalkit.grading.check import Check
from evalkit.grading.checks.custom import asserts, detects_failure, requires_judgment
from evalkit.grading.checks.messages import valid_messages
from evalkit.grading.grader import Grader
from evalkit.results.labels import get_latest_label
from evalkit.results.observations import read_observations
from evalkit.results.run import Run
from evalkit.results.trial import Trial
from evalkit.storage.label_index import compute_transcript_digest
from evalkit.viewer.check_names import ParsedCheck, parse_check_name
from evalkit.viewer.page import read_static_file
from evalkit.viewer.regression_episode import build_regression_episode

MAX_SOURCE_LENGTH = 2_000_000

_PLACEHOLDER_NAME = "recorded outcome"
_GRADER_BUILDERS: Mapping[type, str] = frozendict(
    {
        OneResponse: "ek.one_response_grader",
        ManyResponses: "ek.many_response_grader",
        Output: "ek.output_grader",
    }
)
_formatter = SourceFormatter()


class _Checks(NamedTuple):
    """The new grader's checks, and the trial's results whose checks could not be rebuilt."""

    rebuilt: list[ParsedCheck]
    missing: list[CheckResult]


def format_regression_case(run: Run, trial_index: int) -> str:
    """Return a module whose `case` sends a trial's messages again, with its replies as an example.

    Raises:
        ConfigError: The trial has no complete record of its messages, or the source is too large.
    """
    trial = run.trials_by_index.get(trial_index)
    if trial is None or not (ledger := trial.ledger).entries:
        raise ConfigError(f"Trial {trial_index} has no transcript to copy.")
    _validate_length(sum(len(e.text) + sum(a.size for a in e.attachments) for e in ledger))
    if any(isinstance(entry, Sent) and entry.text == MISSING_INPUT for entry in ledger):
        raise ConfigError("A user's message was not recorded, so it cannot be sent again.")
    episode, episode_expression, script = build_regression_episode(ledger)
    checks = _rebuild_checks(trial, ledger, episode)
    replies = [] if ledger.failure else [*map(_strip_reply, ledger.responses)]
    example = _format_example(run, trial_index, episode, checks.rebuilt, ledger)
    environment = read_observations(ledger)
    name = f"{trial.case_id.name}.regression-{compute_transcript_digest(ledger)[:6]}"
    description = attrs.evolve(trial.case.description, scenario=name)
    if checks.missing or environment:  # `evalkit check` reports the case until this is removed.
        description = attrs.evolve(description, name=f"TODO: {description.name}")
    grader = _formatter.format_call(
        _GRADER_BUILDERS[episode.evidence_type],
        _formatter.format_call("ek.GraderId", name, version=1),
        Source("ABOUT"),
        *([Source("object")] if episode.output else []),
        *(check.source for check in checks.rebuilt),
        **({"examples": [example]} if example else {}),
    )
    case_id = _formatter.format_call("ek.CaseId", name, version=1)
    source = _load_template().render(
        quote=lambda value: _formatter.format_value(str(value)),
        run=run,
        trial=trial,
        is_redacted=ledger.redacted,
        environment=environment,
        is_workflow=episode.output is not None,
        missing=checks.missing,
        has_placeholder=checks.rebuilt[-1].check.name == _PLACEHOLDER_NAME,
        has_verdicts=example and "judged={" in example,
        has_calls=all(reply.tool_calls is not None for reply in replies),
        has_output=any(reply.output is not None for reply in replies),
        replies=replies and _formatter.format_value(replies),
        script=script,
        description=_formatter.format_value(description),
        grader=grader,
        case=_formatter.format_call(
            "ek.Case", case_id, Source("ABOUT"), episode_expression, Source("grader")
        ),
    )
    _validate_length(len(source))
    return source


def _validate_length(length: int) -> None:
    if length > MAX_SOURCE_LENGTH:
        raise ConfigError(
            f"The case would have at least {length:,} characters, and the limit is "
            f"{MAX_SOURCE_LENGTH:,}. Build it in Python from the trial's `ledger`."
        )


@cache
def _load_template() -> jinja2.Template:
    template: jinja2.Template = jinja2.Template(
        read_static_file("regression_case.py.jinja"), trim_blocks=True, keep_trailing_newline=True
    )
    return template


def _strip_reply(reply: Reply) -> Reply:
    return attrs.evolve(reply, reasoning="")  # No check reads it.


def _rebuild_checks(trial: Trial, ledger: Ledger, episode: Episode[Any]) -> _Checks:
    checks = _Checks([], [])
    for result in trial.checks:
        if result.advisory:
            continue
        candidate = parse_check_name(result.name)
        if candidate and _reproduces_result(candidate.check, result, trial, ledger, episode):
            checks.rebuilt.append(candidate)
        elif result.criterion and not (result.scale or result.sources):
            source = _formatter.format_call("ek.requires_judgment", result.name, result.criterion)
            checks.rebuilt.append(
                ParsedCheck(requires_judgment(result.name, result.criterion), source)
            )
        else:
            checks.missing.append(result)
    has_failed = any(result.outcome is Outcome.FAILED for result in checks.missing)
    if has_failed or (checks.missing and trial.status is Status.PASSED):
        # Other replies never pass by code alone: they are undecided, or fail.
        create_check = detects_failure if has_failed else asserts
        names = ", ".join(result.name for result in checks.missing)
        arguments = _PLACEHOLDER_NAME, f"{trial.case.description.expected} Required: {names}."
        source = _formatter.format_call(
            f"ek.{create_check.__name__}", *arguments, Source("repeats_recorded_replies")
        )
        checks.rebuilt.append(ParsedCheck(create_check(*arguments, lambda _: True), source))
    if not checks.rebuilt:
        checks.rebuilt.append(ParsedCheck(valid_messages(), Source("ek.valid_messages()")))
    return checks


def _grade_ledger(
    checks: Sequence[Check[Any]], trial: Trial, ledger: Ledger, episode: Episode[Any]
) -> Grade | None:
    grader: Grader[Any] = Grader(
        GraderId("regression", version=1),
        trial.case.description,
        episode.evidence_type,
        tuple(checks),
        output=episode.output,
    )
    try:
        return grader.grade_ledger(ledger)
    except GradingRefused:
        return None


def _reproduces_result(
    check: Check[Any], result: CheckResult, trial: Trial, ledger: Ledger, episode: Episode[Any]
) -> bool:
    """Return whether `check` gives `result` again. A name may omit an option of the original."""
    grade = _grade_ledger([check], trial, ledger, episode)
    return grade is not None and any(
        actual.name == result.name
        and actual.criterion == result.criterion
        and (result.judged or actual.outcome is result.outcome)
        for actual in grade.checks
    )


def _format_example(
    run: Run, trial_index: int, episode: Episode[Any], checks: list[ParsedCheck], ledger: Ledger
) -> Source | None:
    """Format the recorded replies as an `Example`, with the grade that they get when replayed."""
    trial = run.trials_by_index[trial_index]
    if ledger.failure or not ledger.responses:
        return None
    options: dict[str, Any] = {}
    if any("at_most_seconds(" in check.source for check in checks):
        entries = [entry for entry in ledger if isinstance(entry, Replied) and entry.graded]
        options["seconds"] = statistics.fmean(entry.seconds or 0 for entry in entries)
    replayed = replay_episode(episode, ledger.responses, **options)
    grade = _grade_ledger([check.check for check in checks], trial, replayed, episode)
    if grade is None:
        return None
    names = {check.check.name for check in checks}
    results = [result for result in grade.checks if result.name in names]
    if failed_names := [result.name for result in results if result.outcome is Outcome.FAILED]:
        options["fails"] = failed_names
    awaiting_names = {result.name for result in results if result.awaits_judge}
    if verdicts := _collect_verdicts(run, trial_index, awaiting_names):
        options["judged"] = verdicts
    replies = Source("*RECORDED_REPLIES")
    return _formatter.format_call("ek.Example", replies, expect=grade.outcome, **options)


def _collect_verdicts(run: Run, trial_index: int, names: set[str]) -> dict[str, Outcome]:
    """Return a person's label of each check in `names`, or else the judge's verdict."""
    lookup = run.load_labels() if names and run.load_labels else None
    verdicts = {}
    for result in run.trials_by_index[trial_index].checks:
        if result.name in names:
            labels = lookup.find_labels(trial_index, result.name) if lookup else []
            if label := get_latest_label(labels, "person"):
                verdicts[result.name] = Outcome.PASSED if label.passed else Outcome.FAILED
            elif result.outcome is not Outcome.UNDECIDED:
                verdicts[result.name] = result.outcome
    return verdicts
