"""`run_gate`, and the loop that returns each failure to the agent."""

import inspect
import json
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
lazy import asyncio

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.process import run_command, truncate_output
from evalkit._utils.redaction import Secrets, SecretVariable
from evalkit._utils.text import format_count
from evalkit._utils.validation import format_short_repr, parse_names, require_count, require_text
from evalkit.gate.change import read_change, snapshot_work_tree
from evalkit.gate.check_edits import find_line_suppressions
from evalkit.gate.context import Context, ModelChoice, Session, Waivers, match_paths
from evalkit.gate.git import Repository, Tree, get_ambient_environment
from evalkit.gate.result import Failure, GateResult, GateStatus, Handoff, Stage, StageStatus, Try
from evalkit.gate.settings import BUILT_IN_SUITES, fill_detected_commands, read_settings
from evalkit.gate.stages import run_stages
from evalkit.reports.files import FilePath, open_report_file, require_writable
lazy from evalkit._utils.event_loop import run_blocking
lazy from evalkit.grading.judge import Judge

type Reviser = str | Callable[[Failure], object]
type ProgressCallback = Callable[[Stage | str], object]

_NO_SETTINGS = (
    "The base has no gate configuration, so the defaults apply. To adopt one, commit a "
    "[tool.evalkit.gate] table in pyproject.toml, or [gate] in evalkit.toml, to the base branch. "
    "One that the change adds is not read."
)


def run_gate(
    *,
    base: str,
    task: str,
    repo: FilePath = ".",
    revise: Reviser | None = None,
    tries: int = 3,
    review: ModelChoice = None,
    judge: ModelChoice = None,
    allow_test_change: str | Iterable[str] = (),
    allow_test_removal: str | Iterable[str] = (),
    allow_edit: str | Iterable[str] = (),
    allow_revert: str | Iterable[str] = (),
    json_file: FilePath | None = None,
    markdown_file: FilePath | None = None,
    on_pass: str | None = None,
    on_progress: ProgressCallback = lambda _event: None,
) -> GateResult:
    """Check everything in a git work tree that differs from its merge base with `base`.

    Args:
        base: The branch, tag or commit that the change is for.
        task: What the agent was asked to do.
        repo: A directory in the work tree.
        revise: Receives each `Failure`, after which the gate runs again. A shell command reads it
            as JSON on standard input. A function, sync or async, takes it as its argument.
        tries: The maximum number of runs with `revise`.
        review: Overrides the base's review model. `False` turns the review off.
        judge: Overrides the base's model for scope and listed suites.
        allow_test_change: Tests, files or patterns whose base version may fail on the change.
        allow_test_removal: Tests, files or patterns whose tests may be removed or weakened.
        allow_edit: Path patterns that scope accepts regardless of its rules.
        allow_revert: Fix commits that may be reverted.
        json_file: Where to write the result as JSON.
        markdown_file: Where to write the pull request description.
        on_pass: A shell command to run after a pass, with that description on standard input.
        on_progress: Receives each finished `Stage` and each progress message.

    Returns:
        The verdict, with the stages of every try.

    Raises:
        ConfigError: An argument or the base's configuration is invalid, or git failed.
    """
    require_text("base", base)
    require_text("task", task)
    require_count("tries", tries)
    _validate_callables(revise=revise, review=review, judge=judge)
    if on_pass is not None:
        require_text("on_pass", on_pass)
    outputs = [Path(file).expanduser() for file in (json_file, markdown_file) if file is not None]
    for file in outputs:
        require_writable(file)
    with tempfile.TemporaryDirectory(prefix="evalkit-gate-", ignore_cleanup_errors=True) as name:
        repository = Repository.open(Path(repo), Path(name).resolve())
        reverts = parse_names("allow_revert", allow_revert)
        waivers = Waivers(
            parse_names("allow_test_change", allow_test_change),
            parse_names("allow_test_removal", allow_test_removal),
            parse_names("allow_edit", allow_edit),
            tuple(_resolve_revert(repository, ref) for ref in reverts),
        )
        tree = Tree(repository, repository.find_merge_base(base))
        settings, notes = fill_detected_commands(read_settings(tree), tree)
        if settings.source is None:
            notes.insert(0, _NO_SETTINGS)
        # Reject an invalid pattern before any command runs.
        match_paths([*settings.allow, *settings.protect, *settings.test_paths, *waivers.edits], [])
        secrets = Secrets.from_environment(map(SecretVariable, settings.secret_env))
        review = settings.review if review is None else review
        judge = settings.judge if judge is None else judge
        session = Session(secrets.redact(task), tree, settings, waivers, review, judge, secrets)
        for note in notes:
            on_progress(note)
        attempts = _run_tries(session, revise, tries, outputs, on_progress)
        status = GateStatus.NEEDS_REVIEW if attempts[-1].failed and revise else attempts[-1].status
        result = GateResult(status, session.task, tree.name, tuple(attempts), tuple(notes))
        _write_reports(result, json_file, markdown_file)
        if on_pass and status is GateStatus.PASSED:
            result = attrs.evolve(
                result, on_pass=_run_on_pass_command(session, result, on_pass, outputs)
            )
            _write_reports(result, json_file, markdown_file)
    return result


def _validate_callables(**arguments: object) -> None:
    if os.name != "posix":
        raise ConfigError("The gate needs process groups and symbolic links. On Windows, use WSL.")
    for name, value in arguments.items():
        is_text = isinstance(value, str) and value.strip()
        is_model_choice = name != "revise" and (value is False or isinstance(value, Judge))
        if not (value is None or is_text or callable(value) or is_model_choice):
            raise ConfigError(f"{name} must be text or a function, not {format_short_repr(value)}.")


def _resolve_revert(repository: Repository, ref: str) -> str:
    if commit := repository.resolve_commit(ref):
        return commit
    raise ConfigError(f"allow_revert names {format_short_repr(ref)}, but there is no such commit.")


def _run_tries(
    session: Session,
    revise: Reviser | None,
    tries: int,
    outputs: list[Path],
    on_progress: ProgressCallback,
) -> list[Try]:
    attempts: list[Try] = []
    while True:
        change = read_change(session.base, outputs=outputs)
        previous = attempts[-1] if attempts else None
        is_repeat = previous is not None and previous.tree == change.tree.name
        if previous and previous.revision and not previous.revision.ok and is_repeat:
            on_progress("The agent failed, and changed nothing.")
            return attempts
        number = len(attempts) + 1
        size = (
            f"{format_count(len(change.files), 'file')}, {format_count(change.line_count, 'line')}"
        )
        on_progress(f"Try {number} of {tries}: {size}" if revise else f"The change: {size}")
        head = session.base.repository.resolve_commit("HEAD") or session.base.name
        attempt = _run_try(Context(session, change, head), number, is_repeat, on_progress)
        if attempt.failed is None or revise is None or number == tries:
            return [*attempts, attempt]
        on_progress(f"Sending the {attempt.failed.check} failure to the agent.")
        revision = _request_revision(session, revise, attempt.failed)
        attempts.append(attrs.evolve(attempt, revision=revision))


def _run_try(context: Context, number: int, is_repeat: bool, on_stage: ProgressCallback) -> Try:
    stages, failure = run_stages(context, on_stage), None
    change, task = context.change, context.session.task
    for stage in stages:
        if stage.status is StageStatus.FAILED:
            part = next((part for part in stage.parts if part.status is stage.status), None)
            output = f"{(part or stage).summary}\n{stage.output}".strip()
            part_name = part.name if part else None
            failure = Failure(stage.name, part_name, stage.command, output, task, number)
    notes = _collect_notes(context)
    if is_repeat and failure is None:
        notes.append("The same files failed the previous try, so a check is flaky.")
    edits = tuple(f"{path} ({reason})" for path, reason in context.check_edits.items())
    size = (len(change.files), change.line_count)
    return Try(number, change.tree.name, *size, stages, failure, edits, tuple(notes))


def _collect_notes(context: Context) -> list[str]:
    change, settings, notes = context.change, context.settings, []
    if not change.files:
        notes.append("Nothing differs from the base, so there is nothing to pass. Check --base.")
    elif change.base.repository.run("diff-tree", "--name-only", context.head, change.tree.name):
        notes.append("Uncommitted work was checked too. Commit it all before you push.")
    for path in change.nested_repositories:
        notes.append(f"{path} is a repository of its own, and was left out.")
    has_lock = f"{settings.project}evalkit.lock" in change.base.files
    if has_lock and set(settings.suites) <= set(BUILT_IN_SUITES):
        notes.append(
            "The evals stage did not run this project's own cases. To run them, add their suite, "
            f'such as "evals:suite", to suites under {settings.table}.'
        )
    if suppressions := [item.partition(": ")[0] for item in find_line_suppressions(change)]:
        locations = ", ".join(suppressions[:30]) + (", ..." if len(suppressions) > 30 else "")
        notes.append(f"Adds comments that silence a linter or type checker: {locations}")
    return notes


def _request_revision(session: Session, revise: Reviser, failure: Failure) -> Handoff:
    if isinstance(revise, str):
        stdin = json.dumps(failure.to_dict(), ensure_ascii=False, indent=2) + "\n"
        return _run_in_work_tree(session, revise, stdin, session.settings.revise_timeout)
    started = time.perf_counter()
    try:
        response = revise(failure)
        if inspect.isawaitable(response):
            response = run_blocking(asyncio.wait_for(response, timeout=None))
        ok, output = True, response if isinstance(response, str) else ""
    except Exception:
        ok, output = False, traceback.format_exc()
    seconds = round(time.perf_counter() - started, 3)
    return Handoff(ok, truncate_output(session.secrets.redact(output)), seconds)


def _run_on_pass_command(
    session: Session, result: GateResult, command: str, outputs: list[Path]
) -> Handoff:
    if snapshot_work_tree(session.base.repository, outputs)[0] != result.tries[-1].tree:
        return Handoff(False, "Not run: files changed while the gate ran. Run it again.", 0.0)
    return _run_in_work_tree(session, command, result.to_markdown(), session.settings.timeout)


def _run_in_work_tree(session: Session, command: str, stdin: str, timeout: float) -> Handoff:
    repository, env = session.base.repository, get_ambient_environment()
    directory = repository.root / repository.prefix
    result = run_command(command, directory=directory, env=env, timeout=timeout, stdin=stdin)
    output = result.output if result.ok else f"{result.summary}\n{result.output}"
    return Handoff(result.ok, session.secrets.redact(output), round(result.seconds, 3))


def _write_reports(
    result: GateResult, json_file: FilePath | None, markdown_file: FilePath | None
) -> None:
    for file, render in ((json_file, result.to_json), (markdown_file, result.to_markdown)):
        if file:
            with open_report_file(file) as stream:
                stream.write(render())
