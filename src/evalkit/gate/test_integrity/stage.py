"""The tests stage."""

from collections.abc import Iterator, Sequence

from evalkit._utils.process import truncate_output
from evalkit._utils.text import format_count, truncate_text
from evalkit.gate.check_edits import expand_command
from evalkit.gate.context import Context, format_list
from evalkit.gate.junit import TestResult, TestRun, TestState, is_junit_runner
from evalkit.gate.result import Stage, StageStatus
from evalkit.gate.syntax import is_test_file
from evalkit.gate.test_integrity import base_tests, losses
from evalkit.gate.test_integrity.losses import Problem
from evalkit.gate.test_integrity.matching import TestMatching
from evalkit.gate.workspace import Workspace

_HINT = "If the task requires this, the caller of the gate can allow it with --allow-test-{} NAME."
_OBSERVATIONS = frozendict(
    raised="raised an error, but is reported as passed",
    bypassed="is reported as passed, but its code did not run",
)
_SYNTAX_ERROR = "<?php ) this is a syntax error in every language (\n"


def check_tests(context: Context, command: str) -> Stage:
    session, notes = context.session, list[str]()

    def create_stage(status: StageStatus, summary: str, output: str) -> Stage:
        return Stage("tests", status, summary, command, truncate_output(output), tuple(notes))

    run = session.run_tests(context.workspace, "change")
    if not run.result.ok:
        return Stage("tests", StageStatus.FAILED, run.result.summary, command, run.result.output)
    before, base_command = None, expand_command(session.base, context.settings.project, command)
    if run.tests is not None or is_junit_runner(base_command) or context.check_edits:
        before = session.base_run.tests if session.base_run.run_count else None
    if false_passes := _find_false_passes(run, before):
        summary = "The command exited with 0, but the tests did not pass."
        output = f"{format_list(false_passes)}\n\n{run.result.output}"
        return create_stage(StageStatus.FAILED, summary, output)

    matching = TestMatching(context.change)
    if edited := matching.edited:
        names = ", ".join(map(str, edited[:10])) + (", ..." if len(edited) > 10 else "")
        notes.append(f"Edits {format_count(len(edited), 'existing test')}: {names}")
    problems = _find_losses(context, matching, before, run.tests)
    removals = session.waivers.test_removals
    notes += [f"Allowed by the caller: {p}." for p in problems if p.is_waived(removals)]
    if lost := [problem for problem in problems if not problem.is_waived(removals)]:
        summary = f"The change loses {format_count(len(lost), 'test')} of the base's."
        output = f"{format_list(lost)}\n\nRestore these tests. {_HINT.format('removal')}"
        return create_stage(StageStatus.FAILED, summary, output)
    running_ids = {str(test) for test in run.tests or () if test.has_run}
    failures, waived = base_tests.find_base_test_failures(context, matching, running_ids)
    notes += [f"Allowed by the caller: {str(p).partition(':\n')[0]}." for p in waived]
    if failures:
        return create_stage(*_describe_failures(context, failures))
    return create_stage(*_describe_run(context, run, before), run.result.output)


def _describe_failures(context: Context, failures: list[Problem]) -> tuple[StageStatus, str, str]:
    limit, paths = 12_000 // len(failures), set(base_tests.find_test_paths(context))
    errors = [truncate_text(f"- {failure}", max(limit, 500)) for failure in failures]
    files = [f for f in context.change.files if paths & {*f.paths} or f.path.endswith(".rs")]
    diffs = [truncate_text(f"The edit of {f.path}:\n{f.hunks}", 4_000) for f in files]
    hint = f"{_HINT.format('change')} NAME is a test or one of these files."
    output = "\n\n".join([*errors, *diffs, hint])
    if any(failure.description.startswith(f"{base_tests.FAILS}:") for failure in failures):
        summary = "The change alters behaviour that the base's tests check, and edits those tests."
        return StageStatus.FAILED, summary, output
    summary = "The base's tests cannot be run on the change's code, so they may no longer hold."
    return StageStatus.UNDECIDED, summary, output


def _describe_run(context: Context, run: TestRun, before: object) -> tuple[StageStatus, str]:
    if run.report_error:
        summary = f"The JUnit XML cannot be read: {run.report_error}. Fix the tests command."
        return StageStatus.UNDECIDED, summary
    if run.tests is None:
        summary = "Tests were compared from the diff, as the command wrote no JUnit XML."
        return StageStatus.PASSED, summary
    if not run.run_count:
        summary = f"No test ran. Add one, or set tests = false under {context.settings.table}."
        return StageStatus.UNDECIDED, summary
    counts = f"{format_count(run.run_count, 'test')} passed"
    if len(run.tests) > run.run_count:
        counts += f", {len(run.tests) - run.run_count} not run"
    method = "through JUnit XML" if before else "from the diff, as the base's run had no tests"
    return StageStatus.PASSED, f"{counts}; compared {method}."


def _find_false_passes(run: TestRun, before: Sequence[TestResult] | None) -> list[str]:
    """Return the signs that the exit code of `run` does not reflect its tests."""
    if run.tests is None:
        is_missing = before and not run.report_error
        return ["The runner wrote no report, as it does at the base."] if is_missing else []
    problems = [f"{test} failed" for test in run.tests if test.state is TestState.FAILED]
    # Some plugins call tests in ways that the recorder misreads. They do so at the base too.
    at_base = {(str(t), t.observation) for t in before or () if t.state is TestState.PASSED}
    passed = [test for test in run.tests if test.state is TestState.PASSED]
    problems += [
        f"{test} {_OBSERVATIONS[test.observation]}"
        for test in passed
        if test.observation in _OBSERVATIONS and (str(test), test.observation) not in at_base
    ]
    has_recorder = any(test.observation for test in before or ())
    if has_recorder and passed and not any(test.observation for test in run.tests):
        problems.append("The report does not come from pytest with the gate's plugin loaded.")
    return problems


def _find_losses(
    context: Context,
    matching: TestMatching,
    before: Sequence[TestResult] | None,
    after: Sequence[TestResult] | None,
) -> list[Problem]:
    problems = list(losses.find_emptied_tests(matching))
    unreported = {path for file in context.change.files if (path := file.old)}
    if before is not None and after is not None:
        problems += losses.find_missing_results(matching, before, after)
        # The command may also start a runner that writes no report.
        functions = {test.function for test in before}
        unreported -= {test.path for test in matching.before if test.name in functions}
    if any(test.path in unreported for test in matching.before):
        problems += losses.find_disabled_tests(matching)
    moves = {f.new: f.old for f in context.change.files if f.new and f.old and is_test_file(f.old)}
    moves |= {
        new.path: old.path
        for old, tests in matching.successors.items()
        for new in tests
        if new.path != old.path
    }
    moves = {new: old for new, old in moves.items() if new != old and old in unreported}
    if ignored := list(_find_ignored_files(context, context.workspace, list(moves))):
        workspace, old_paths = context.session.built_base_workspace, [moves[p] for p in ignored]
        ignored_at_base = set(_find_ignored_files(context, workspace, old_paths))
        problems += [
            Problem(moves[path], f"has moved to {path}, which the tests command does not load")
            for path in ignored
            if moves[path] not in ignored_at_base
        ]
    return list({problem.test: problem for problem in reversed(problems)}.values())[::-1]


def _find_ignored_files(context: Context, workspace: Workspace, paths: list[str]) -> Iterator[str]:
    """Yield the `paths` that can contain a syntax error without failing the tests command."""
    groups = [paths] if paths else []
    for group in groups:
        workspace.write_texts(dict.fromkeys(group, _SYNTAX_ERROR))
        result = context.session.run_tests(workspace, "base").result
        workspace.restore(workspace.tree, group)
        unnamed = [
            p for p in group if p.removeprefix(context.settings.project) not in result.output
        ]
        if result.ok:
            yield from group
        elif 0 < len(unnamed) < len(group):
            groups.append(unnamed)
        elif len(unnamed) > 1:
            groups += [[path] for path in unnamed]
