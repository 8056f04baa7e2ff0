"""The `grade` command."""

import re
from typing import Any

from evalkit.cli import options as o
from evalkit.cli.declaration import (
    create_argument,
    create_option,
    define_command,
)
lazy from evalkit._utils.errors import ConfigError
lazy from evalkit.cli.reporting import RunReporter, run_with_progress
lazy from evalkit.cli.settings import Settings
lazy from evalkit.runner.options import GradingOptions
lazy from evalkit.runner.traces import TARGET_NAME, get_suite_name, grade_traces
lazy from evalkit.suites.loading import load_grader, load_object
lazy from evalkit.traces.loading import iterate_traces
lazy from evalkit.traces.tool_results import ErrorPredicate


@define_command(
    create_argument(
        "files", "FILE...", "OTLP JSON, message logs, or directories of them.", nargs=-1
    ),
    create_option("--grader", "MODULE:ATTR", "The grader of every trace.", required=True),
    create_option("--error-pattern", "REGEX", "A tool result that matches is an error."),
    create_option("--is-error", "MODULE:ATTR", "The same, as a function of its text."),
    o.JUDGE,
    o.MIN_PASS_RATE,
    o.ALLOW_UNJUDGED,
    *o.REQUESTS,
    *o.BUDGET,
    o.FAIL_FAST,
    o.SECRET_ENV,
    *o.RUN_OUTPUT,
)
def grade_files(
    files: list[str], grader: str, error_pattern: str | None, is_error: str | None, **flags: Any
) -> int:
    """Grade recorded conversations.

    It reads OpenTelemetry traces or message logs, calls no agent, and stores an ordinary run.

    \b
    Examples:
      evalkit grade traces/ --grader evals:policy
      evalkit grade chats.jsonl --grader evals:policy --error-pattern '^Error'
    """
    settings, loaded_grader = Settings(**flags), load_grader(grader)
    traces = iterate_traces(*files, is_error=_load_error_predicate(error_pattern, is_error))
    options = settings.load_options(GradingOptions.__optional_keys__)
    reporter = RunReporter(flags, settings.store, get_suite_name(loaded_grader), [TARGET_NAME])
    return reporter.report_run(
        run_with_progress(
            lambda bar: grade_traces(traces, loaded_grader, observer=bar, **options), settings.store
        )
    )


def _load_error_predicate(pattern: str | None, spec: str | None) -> ErrorPredicate | None:
    if pattern is None:
        return None if spec is None else load_object(spec, "is_error")
    if spec is not None:
        raise ConfigError("Pass --error-pattern or --is-error, not both.")
    try:
        return re.compile(pattern).search
    except re.PatternError as error:
        raise ConfigError(f"--error-pattern is not a regular expression: {error}.") from None
