"""`evalkit gate`."""

from pathlib import Path
from typing import Any

from evalkit.cli import options as o
from evalkit.cli.declaration import (
    create_option,
    define_command,
    parse_integer,
)
lazy from evalkit._utils.process import exit_on_sigterm
lazy from evalkit.cli.output import print_stderr, print_stdout
lazy from evalkit.gate import run_gate
lazy from evalkit.gate.result import format_progress, format_summary


@define_command(
    create_option("--base", "REF", "The branch that the change is for.", required=True),
    create_option("--task", "TEXT", "What the agent was asked to do.", required=True),
    create_option("--revise", "COMMAND", "Gets each failure as JSON on standard input."),
    create_option(
        "--tries", "N", "Runs of the gate, with --revise.", type=parse_integer, default=3
    ),
    create_option("--review", "MODULE:ATTR", "The reviewer, PROVIDER:MODEL, or false."),
    o.JUDGE,
    create_option(
        "--allow-test-change", "NAME", "A base test that may fail; repeatable.", multiple=True
    ),
    create_option(
        "--allow-test-removal", "NAME", "A test, file or pattern; repeatable.", multiple=True
    ),
    create_option(
        "--allow-edit", "PATTERN", "Paths that scope rejects; repeatable.", multiple=True
    ),
    create_option("--allow-revert", "COMMIT", "A fix to undo; repeatable.", multiple=True),
    create_option("--json json_file", "FILE", "Write the result as JSON.", type=Path),
    create_option("--markdown markdown_file", "FILE", "Write the pull-request note.", type=Path),
    create_option("--on-pass", "COMMAND", "Runs after a pass, reading the note."),
)
def gate_change(review: str | None, judge: str | None, **flags: Any) -> int:
    """Check a change: build, lint, types, tests, evals and review.

    \b
    Examples:
      evalkit gate --base main --task "Round prices to cents"
      evalkit gate --base main --task "..." --revise ./agent.sh \\
          --on-pass "gh pr create --fill --body-file -"
    """
    with exit_on_sigterm():
        result = run_gate(
            review=False if review == "false" else review,
            judge=False if judge == "false" else judge,
            on_progress=lambda event: print_stdout(format_progress(event)),
            **{name: value for name, value in flags.items() if value is not None},
        )
    print_stdout(format_summary(result))
    if result.on_pass and not result.on_pass.ok:
        print_stderr("error: the gate passed, but --on-pass did not succeed.")
    return result.exit_code
