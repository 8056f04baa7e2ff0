"""Commands on stored runs: `show`, `runs`, `prune`, `compare`, `report` and `view`."""

from typing import Any
lazy import contextlib
lazy import os
lazy import sys
lazy import threading
lazy import webbrowser
lazy from contextlib import suppress

from evalkit.cli import options as o
from evalkit.cli.declaration import (
    create_argument,
    create_flag,
    create_option,
    define_command,
    parse_integer,
)
lazy from evalkit._utils.errors import ConfigError
lazy from evalkit._utils.text import escape_for_terminal, format_count
lazy from evalkit.analysis.comparison import DEFAULT_TOLERANCE, compare
lazy from evalkit.analysis.sources import find_previous_run, find_run
lazy from evalkit.cli.output import print_stdout
lazy from evalkit.cli.reporting import ReportOutputs, get_displayed_run, is_github_actions
lazy from evalkit.cli.settings import Settings
lazy from evalkit.reports.comparison import (
    build_comparison_json,
    render_comparison,
    render_comparison_markdown,
)
lazy from evalkit.reports.github import build_comparison_annotations
lazy from evalkit.reports.listing import render_runs
lazy from evalkit.reports.terminal import render_run, render_trials
lazy from evalkit.results.run import Run
lazy from evalkit.storage.json_report import FORMAT
lazy from evalkit.storage.queries import find_trials, list_runs, load_run, prune_runs
lazy from evalkit.viewer.server import Viewer


@define_command(
    o.RUN,
    *o.CASE_NAMES,
    create_option("--target", "NAME", "Only this target's trials."),
    o.STORE,
    o.VERBOSE,
)
def show_run(
    run: str, cases: list[str] | None, target: str | None, store: str | None, verbose: bool
) -> None:
    """Show a stored run, or the transcripts of some of its cases.

    \b
    Examples:
      evalkit show
      evalkit show support.no-promise
      evalkit show previous support.no-promise
    """
    stored, names = _find_run_or_case(run, Settings(store=store).store)
    names += cases or ()
    if names or target:
        for text in render_trials(find_trials(stored, names, target)):
            print_stdout(text)
    else:
        print_stdout(render_run(stored, verbose=verbose))


def _find_run_or_case(name: str, store: str) -> tuple[Run, list[str]]:
    """The run of that name or, where there is none, the latest run and a case of it."""
    try:
        return find_run(name, store), []
    except ConfigError as run_error:
        if name.endswith(".json"):
            raise
        latest = load_run(store=store)
        try:
            find_trials(latest, [name])
        except ConfigError as case_error:
            is_case_name = "." in name or "Did you mean" in str(case_error)
            message = f"{case_error}" if is_case_name else f"{run_error}\n{case_error}"
            raise ConfigError(message) from None
        return latest, [name]


@define_command(o.LIMIT, o.STORE)
def list_stored_runs(limit: int | None, store: str | None) -> None:
    """List the stored runs, the newest first.

    \b
    Example:
      evalkit runs --limit 10
    """
    print_stdout(render_runs(list_runs(store=Settings(store=store).store, limit=limit)))


@define_command(
    create_option("--keep", "N", "Keep the newest N runs.", type=parse_integer),
    create_option("--older-than", "DAYS", "Delete only runs older than this.", type=float),
    create_flag("--include-labelled", "Also delete runs that were labelled."),
    o.STORE,
)
def prune_store(
    keep: int | None, older_than: float | None, include_labelled: bool, store: str | None
) -> None:
    """Delete old runs from the store, except labelled ones.

    \b
    Example:
      evalkit prune --keep 20
    """
    deleted = prune_runs(
        keep=keep,
        older_than_days=older_than,
        include_labelled=include_labelled,
        store=Settings(store=store).store,
    )
    print_stdout(f"Deleted {format_count(len(deleted), 'run')}.")


@define_command(
    create_argument("old", "[OLD]", "A run's id or name, or a JSON report."),
    create_argument("new", "[NEW]", "The same. Omit it to compare two targets of OLD."),
    create_option("--old-target", "NAME", "The old side's target."),
    create_option("--new-target", "NAME", "The new side's target."),
    *o.COMPARISON,
    o.JSON,
    o.MARKDOWN,
    o.STORE,
    o.FULL_LISTS,
)
def compare_runs(
    old: str | None,
    new: str | None,
    old_target: str | None,
    new_target: str | None,
    strict: bool,
    tolerance: float | None,
    allow_removed: bool,
    store: str | None,
    verbose: bool,
    **flags: Any,
) -> int:
    """Say whether a run is worse than another, by more than noise.

    With no runs it compares the latest with the last complete run of the same selection, and with
    one it compares two of its targets. It exits 1 on a significant drop, and 3 where a drop beyond
    the tolerance is not ruled out, or something could not be compared or was not measured.

    \b
    Examples:
      evalkit compare
      evalkit compare main.json latest --strict
      evalkit compare latest --old-target small --new-target large
    """
    _refuse_overwriting_report(flags["json"])
    outputs, directory = ReportOutputs(flags), Settings(store=store).store
    if old is None:
        old, new = (
            ("latest", None)
            if old_target or new_target
            else (find_previous_run(directory), "latest")
        )
    comparison = compare(
        old,
        new,
        strict=strict,
        tolerance=DEFAULT_TOLERANCE if tolerance is None else tolerance,
        allow_removed=allow_removed,
        old_target=old_target,
        new_target=new_target,
        store=directory,
    )
    outputs.print_text(render_comparison(comparison, verbose=verbose))
    for format in outputs.paths:
        with outputs.open_stream(format) as stream:
            stream.write(
                (build_comparison_json if format == "json" else render_comparison_markdown)(
                    comparison
                )
            )
    if is_github_actions():
        summary = render_comparison_markdown(comparison)
        outputs.publish_to_github(
            build_comparison_annotations(comparison), lambda file: file.write(summary)
        )
    return comparison.exit_code


def _refuse_overwriting_report(path: str | None) -> None:
    """`compare --json old.json new.json` must not put a comparison over a run."""
    if path is not None and os.path.isfile(path):  # noqa: PTH113 - never raises
        with suppress(OSError), open(path, "rb") as file:  # noqa: PTH123
            if f'"{FORMAT}"'.encode() in file.read(200):
                raise ConfigError(
                    f"--json would overwrite the run in {path}. It names the file to write the "
                    "comparison to, as in `evalkit compare OLD NEW --json changes.json`."
                )


@define_command(o.RUN, *o.REPORTS, o.STORE)
def report_run(run: str, store: str | None, **flags: Any) -> None:
    """Write reports of a run, or show all its figures.

    It exits 0 once that is done, whatever the run's own result.

    \b
    Examples:
      evalkit report
      evalkit report latest --html report.html --junit evals.xml
      evalkit report run.json --json public.json --no-transcripts
    """
    stored_run, outputs = find_run(run, Settings(store=store).store), ReportOutputs(flags)
    if outputs.paths:
        outputs.write(stored_run)
        outputs.print_text(
            escape_for_terminal(f"Reported run {stored_run.id}: {stored_run.summary}")
        )
    else:
        outputs.print_text(render_run(get_displayed_run(stored_run, outputs), full=True))


@define_command(
    o.RUN,
    o.STORE,
    create_option("--port", "N", "[default: any free port]", type=parse_integer),
    create_flag(
        "--open/--no-open open_browser", "At a terminal, open the page in a browser.", default=True
    ),
)
def view_runs(run: str, store: str | None, port: int | None, open_browser: bool) -> None:
    """Look through runs in a browser: trials, trends and comparisons.

    It listens on 127.0.0.1 only, until Ctrl-C.

    \b
    Examples:
      evalkit view
      evalkit view results.json --port 8000 --no-open
    """
    with Viewer(run, store=Settings(store=store).store, port=port or 0) as viewer:
        print_stdout(f"The viewer is at {viewer.url} until Ctrl-C.")
        if open_browser and sys.stdout.isatty():
            # Some browsers do not return until they are closed.
            threading.Thread(target=webbrowser.open, args=[viewer.url], daemon=True).start()
        with contextlib.suppress(KeyboardInterrupt):
            viewer.serve_forever()
