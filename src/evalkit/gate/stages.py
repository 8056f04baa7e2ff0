"""The six stages, in order."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from functools import partial

import attrs

from evalkit._utils.process import truncate_output
from evalkit._utils.text import format_count
from evalkit.gate.context import Context, format_list
from evalkit.gate.linting import check_linter
from evalkit.gate.result import Stage, StageStatus
from evalkit.gate.reverts import MAX_FIXES, find_reverts, list_fix_commits
from evalkit.gate.review import check_review, check_scope
from evalkit.gate.settings import BUILT_IN_SUITES, COMMAND_STAGES
from evalkit.gate.test_integrity.stage import check_tests
lazy from evalkit.gate.remote import Job

_logger = logging.getLogger(__name__)

type _Checks = Mapping[str, Callable[[Context], Stage]]


def run_stages(context: Context, on_stage: Callable[[Stage], object]) -> tuple[Stage, ...]:
    commands: _Checks = {name: partial(_check_command, name=name) for name in COMMAND_STAGES}
    checks = {**commands, "evals": _check_evals, "review": check_review}
    return _run_until_failure(context, checks, on_stage)


def _run_until_failure(
    context: Context, checks: _Checks, on_stage: Callable[[Stage], object]
) -> tuple[Stage, ...]:
    """Run `checks` in order. An undecided one does not stop the rest, which may still fail."""
    stages, secrets, has_failed = [], context.session.secrets, False
    for name, check in checks.items():
        started = time.perf_counter()
        stage = Stage(name, StageStatus.NOT_RUN) if has_failed else secrets.scrub(check(context))
        stages.append(attrs.evolve(stage, seconds=round(time.perf_counter() - started, 3)))
        _logger.debug("Stage %s: %s after %.3f s", name, stage.status, stages[-1].seconds)
        has_failed = has_failed or stage.status is StageStatus.FAILED
        on_stage(stages[-1])
    return tuple(stages)


def _check_command(context: Context, name: str) -> Stage:
    settings = context.settings
    command = settings.get_command(name)
    if command is False:
        return Stage(name, StageStatus.OFF, "Turned off.")
    hint = f"Set {name} to a command, or to false, under {settings.table}."
    if command is None and name == "tests":
        return Stage(name, StageStatus.UNDECIDED, f"No command is set or was detected. {hint}")
    if command is None:
        return Stage(name, StageStatus.NO_COMMAND, "No command is set or was detected.")
    if name == "tests":
        stage = check_tests(context, command)
    else:
        stage = (_run_command if name == "build" else check_linter)(context, name, command)
    if name in settings.detected_stages and _is_tool_missing(stage):
        summary = f"The detected command's tool is not installed. Install it. Or: {hint}"
        return attrs.evolve(stage, status=StageStatus.UNDECIDED, summary=summary)
    return stage


def _is_tool_missing(stage: Stage) -> bool:
    lines = stage.output.strip().split("\n")
    lacks_module = len(lines) == 1 and ": No module named " in lines[0]
    return stage.status is StageStatus.FAILED and (lacks_module or "with 127." in stage.summary)


def _run_command(context: Context, name: str, command: str) -> Stage:
    result = context.workspace.run(command, timeout=context.settings.timeout)
    if result.ok:
        return Stage(name, StageStatus.PASSED, "", command, result.output)
    return Stage(name, StageStatus.FAILED, result.summary, command, result.output)


def _check_evals(context: Context) -> Stage:
    names = context.settings.suites
    built_in = {"scope": check_scope, "regressions": _check_regressions}
    checks = {name: built_in.get(name, partial(_check_suite, name=name)) for name in names}
    parts = _run_until_failure(context, checks, lambda _part: None)
    parts += tuple(
        Stage(n, StageStatus.OFF, "Not in suites.") for n in BUILT_IN_SUITES if n not in names
    )
    for status in (StageStatus.FAILED, StageStatus.UNDECIDED):
        if part := next((part for part in parts if part.status is status), None):
            summary = f"{part.name}: {part.summary}"
            return Stage("evals", status, summary, part.command, part.output, parts=parts)
    return Stage("evals", StageStatus.PASSED if names else StageStatus.OFF, parts=parts)


def _check_regressions(context: Context) -> Stage:
    fixes = list_fix_commits(context.change)
    reverts, notes = {}, []
    if len(fixes) > MAX_FIXES:
        notes.append(f"Of {len(fixes):,} fix commits, the newest {MAX_FIXES:,} were searched.")
    for fix, description in find_reverts(context.change, fixes[:MAX_FIXES]):
        if fix.commit in context.session.waivers.reverts:
            notes.append(f"Allowed by the caller: {description}.")
        else:
            reverts[description] = fix.commit
    create_stage = partial(Stage, "regressions", notes=tuple(notes))
    if reverts:
        output = (
            f"{format_list(list(reverts))}\n\nKeep what those commits fixed. If the task requires "
            "reverting one, the caller of the gate can allow it with --allow-revert COMMIT."
        )
        summary = f"The change undoes the fix {next(iter(reverts.values()))[:10]}."
        return create_stage(StageStatus.FAILED, summary, output=truncate_output(output))
    commands = context.settings.regression_commands
    for command in commands:
        if (stage := _run_command(context, "regressions", command)).status is StageStatus.FAILED:
            return attrs.evolve(stage, notes=tuple(notes))
    if (context.change.base.repository.git_dir / "shallow").exists():
        hint = 'Run `git fetch --unshallow`, or remove "regressions" from suites.'
        return create_stage(StageStatus.UNDECIDED, f"A shallow clone lacks past fixes. {hint}")
    summary = f"Checked against {format_count(min(len(fixes), MAX_FIXES), 'past fix commit')}"
    summary += f" and {format_count(len(commands), 'command')}." if commands else "."
    return create_stage(StageStatus.PASSED, summary)


def _check_suite(context: Context, name: str) -> Stage:
    session, settings = context.session, context.settings
    secrets = [os.environ.get(variable, "") for variable in settings.secret_env]
    arguments = {
        "suite": name,
        # A judge that the caller passed as an object cannot be sent to the suite's process.
        "judge": session.judge if isinstance(session.judge, (str, bool)) else settings.judge,
        "options": {**settings.run_options, "secrets": secrets},
        "agent": Job("agent", context.workspace, {"targets": settings.target}),
    }
    response, result = Job("suite", session.base_workspace, arguments).run(settings.timeout)
    error = (StageStatus.UNDECIDED, f"The suite could not be run. {result.summary}", ())
    status, summary, details = response or error
    if status == StageStatus.UNDECIDED:
        summary += f" Fix the cause in the output, or remove it from suites under {settings.table}."
    output = truncate_output("\n\n".join(filter(None, [format_list(details), result.output])))
    return Stage(name, StageStatus(status), summary, output=output)
