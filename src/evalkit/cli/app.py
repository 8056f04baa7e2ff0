"""The `evalkit` command."""

import io
import sys
from importlib import import_module
from typing import Any, cast, override

import click

from evalkit._utils.errors import EvalkitError
from evalkit._utils.garbage_collection import raise_collection_threshold
from evalkit.cli.declaration import create_flag
lazy from evalkit.cli.output import print_stderr
lazy from evalkit.config import find_parent_project
lazy from evalkit.core.scope import get_secrets
lazy from evalkit.results.exit_status import ExitCode

# Each command, as `module:attribute` under `commands`, in the order of `--help`.
_COMMANDS = frozendict(
    init="project:init_project",
    new="project:create_case",
    list="project:list_cases",
    run="execution:run_suite",
    show="results:show_run",
    runs="results:list_stored_runs",
    prune="results:prune_store",
    check="project:check_suite",
    lock="project:lock_suite",
    regrade="execution:regrade_run",
    grade="traces:grade_files",
    compare="results:compare_runs",
    report="results:report_run",
    merge="execution:merge_shards",
    view="results:view_runs",
    label="labels:label_run",
    calibrate="execution:calibrate_judge",
    gate="gate:gate_change",
    harden="harden:harden_suite",
)
_HELP = """Test how AI agents behave, with a green result that can be trusted.

\b
Start with:
  evalkit init
  evalkit run

\b
Exit codes: 0 passed, 1 failed, 2 invalid arguments or configuration,
3 undecided, errored, skipped or never reached, 130 interrupted.
"""
_COMMANDS_WITH_OWN_ROOT = ("gate", "init")


def main() -> None:
    """Run the command in `sys.argv`, and exit with its code."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # Imports and the suite's cases are long-lived, so frequent collections would free nothing.
    with raise_collection_threshold():
        _group.main(sys.argv[1:] or ["--help"], prog_name="evalkit")


class _LazyGroup(click.Group):
    """Imports only the invoked command, and maps its result or exception to an exit code."""

    @override
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    @override
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module_name, _, attribute = _COMMANDS[cmd_name].partition(":")
        module = import_module(f"evalkit.cli.commands.{module_name}")
        return cast(click.Command, getattr(module, attribute))

    @override
    def invoke(self, ctx: click.Context) -> Any:
        try:
            exit_code = super().invoke(ctx)
        except click.NoSuchCommand as error:  # Its suggestions come from the empty `commands`.
            raise click.NoSuchCommand(
                error.command_name, possibilities=_COMMANDS, ctx=ctx
            ) from None
        except KeyboardInterrupt:  # click would exit 1, which means that a case failed.
            exit_code = ExitCode.INTERRUPTED
        except EvalkitError as error:
            print_stderr(f"error: {get_secrets().redact(str(error))}")
            if ctx.invoked_subcommand not in _COMMANDS_WITH_OWN_ROOT and (
                root := find_parent_project()
            ):
                print_stderr(f"Your project is in {root}. Run evalkit from there.")
            exit_code = ExitCode.MISCONFIGURED
        ctx.exit(int(exit_code or 0))


_group = click.version_option(
    package_name="typed-evalkit", message="evalkit %(version)s", help="Show the version."
)(
    _LazyGroup(
        help=_HELP,
        params=[create_flag("-v --verbose", "Write the debug log to standard error.")],
        context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
    )
)
