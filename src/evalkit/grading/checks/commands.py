"""A check that runs a command on the files that an agent left."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence

from evalkit._utils.errors import ConfigError, GradingRefused, RefusalReason
from evalkit._utils.validation import format_suggestion, require_positive
from evalkit.core.events import StateCaptured
from evalkit.core.evidence import Evidence
from evalkit.core.scope import get_secrets
from evalkit.grading.check import (
    Check,
    CheckEvaluation,
    build_check_name,
    create_failure,
    create_pass,
)
from evalkit.grading.checks.state import StateCheckType
lazy from evalkit._utils.process import (
    create_minimal_variables,
    parse_argv,
    parse_variables,
    run_command,
)
lazy from evalkit.environments.directory import (
    FileTree,
    create_temporary_directory,
    is_file_tree,
    parse_relative_path,
    restore_files,
    write_files,
)

_MAX_OUTPUT_CHARACTERS = 1_500
_PASSES_COMMAND = StateCheckType("passes_command", lambda _params, _evidence: ())
_PASSES_COMMAND.is_blocking = True

type _Text = str | os.PathLike[str]


def passes_command(
    argv: Sequence[_Text],
    *,
    restore: _Text | Iterable[_Text] = (),
    env: Mapping[str, _Text] | None = None,
    timeout: float = 300.0,
    name: str | None = None,
) -> Check[Evidence]:
    """Require that a command exits 0 on the final files of an `Environment.from_directory`.

    It runs in a directory that is rebuilt from the captured state, so a regrade runs it again. It
    executes the agent's code, without a sandbox unless `argv` starts one.

    Args:
        argv: The program and its arguments. No shell is used. `{directory}` is replaced by the
            directory's path.
        restore: Paths or glob patterns to reset to their originals first, such as the tests. A
            matching file that the agent created is deleted.
        env: Variables besides `PATH`, the locale, and a temporary `HOME` and `TMPDIR`.
        timeout: The seconds after which the command is killed, and the check fails.
        name: The check's name in reports.

    Returns:
        The check.

    Raises:
        ConfigError: If `argv` is not a list of strings, or `restore` leaves the directory.
    """
    arguments, variables = parse_argv("argv", argv), parse_variables(env)
    require_positive("timeout", timeout)
    paths = [restore] if isinstance(restore, (str, os.PathLike)) else restore
    patterns = sorted({parse_relative_path("restore", path) for path in paths})
    # An audit grades several impostors on one captured state. Trials never share the event.
    latest: list[tuple[object, CheckEvaluation]] = []

    def evaluate(evidence: Evidence) -> CheckEvaluation:
        before, after = evidence.state.read_shared_states()
        event = next(e for e in evidence.ledger.events if isinstance(e, StateCaptured))
        for cached_event, evaluation in latest[:]:
            if cached_event is event:
                return evaluation
        if not is_file_tree(before):
            detail = "the state is not a directory; give the case an Environment.from_directory"
            raise GradingRefused(RefusalReason.CHECK_CRASHED, detail)
        if not is_file_tree(after):
            return create_failure("the final state is not a directory")
        _require_restored_path(patterns, before)
        files = restore_files(before, after, patterns)
        evaluation = _run_on_files(files, arguments, variables, timeout)
        latest[:] = [(event, evaluation)]
        return evaluation

    # The interpreter's path differs between machines, and must not change the fingerprint.
    portable_argv = ["python" if item == sys.executable else item for item in arguments]
    params = {"argv": portable_argv, "restore": patterns, "env": variables, "timeout": timeout}
    name = build_check_name(name, "passes_command", portable_argv, restore=patterns or None)
    return Check(name, _PASSES_COMMAND, params, evaluate)


def _require_restored_path(patterns: Sequence[str], before: FileTree) -> None:
    """Raise if no pattern matches. A misspelled one would leave edited tests in place."""
    anchored = [pattern for pattern in patterns if not pattern.startswith("**/")]
    if anchored and not restore_files(before, {}, anchored):
        raise ConfigError(
            f"restore= names {anchored[0]!r}, which the original directory does not have. "
            f"{format_suggestion(anchored[0], before)} To delete a file that the agent may "
            f"create, write '**/{anchored[0]}'."
        )


def _run_on_files(
    files: FileTree, argv: Sequence[str], env: Mapping[str, str], timeout: float
) -> CheckEvaluation:
    secrets = get_secrets()
    secrets.add_variables(env)
    with create_temporary_directory() as parent:
        directory = parent / "work"
        write_files(files, directory)
        command = [item.replace("{directory}", str(directory)) for item in argv]
        variables = create_minimal_variables(parent)
        variables |= {key: text.replace("{directory}", str(directory)) for key, text in env.items()}
        try:
            result = run_command(command, directory=directory, env=variables, timeout=timeout)
        except OSError as error:
            if os.sep in argv[0] and not argv[0].startswith(os.sep):  # The agent's own file.
                return create_failure(f"cannot start {argv[0]!r}: {error.strerror}")
            detail = f"cannot start {argv[0]!r}: {error.strerror}; correct argv, or PATH in env="
            raise GradingRefused(RefusalReason.CHECK_CRASHED, detail) from None
    if result.ok:
        return create_pass(result.summary)
    # Redacted first, since truncation could split a secret.
    output = secrets.redact(result.output.replace(f"{directory}{os.sep}", "").strip())
    ellipsis = "…" if len(output) > _MAX_OUTPUT_CHARACTERS else ""
    return create_failure(f"{result.summary}\n{ellipsis}{output[-_MAX_OUTPUT_CHARACTERS:]}".strip())
