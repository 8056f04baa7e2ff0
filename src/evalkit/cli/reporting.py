"""What the commands that create a run share: Ctrl-C, the printed result and report files."""

import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import attrs
import click

from evalkit._utils.errors import ConfigError
from evalkit._utils.text import escape_for_terminal
from evalkit.cli.output import print_stderr, print_stdout
from evalkit.reports.terminal import render_run
from evalkit.results.run import Run
from evalkit.storage.queries import load_run
lazy from evalkit.analysis.comparison import Comparison
lazy from evalkit.analysis.exit_status import get_command_verdict
lazy from evalkit.cli.baseline import BaselineComparer
lazy from evalkit.cli.progress import Progress
lazy from evalkit.reports.export import Format, stream_report
lazy from evalkit.reports.files import open_report_file, require_writable
lazy from evalkit.reports.github import build_run_annotations
lazy from evalkit.reports.markdown import write_markdown
lazy from evalkit.reports.stripping import strip_transcripts

_STANDARD_OUTPUT = "-"


def run_with_progress(execute: Callable[[Progress], Run], store: str) -> Run:
    """Call `execute` under a progress bar. After Ctrl-C, the run is what was stored by then."""
    with Progress() as progress:
        try:
            return execute(progress)
        except KeyboardInterrupt:
            if progress.run_id is None:
                raise
            return load_run(progress.run_id, store=store)


class ReportOutputs:
    """The files that a command's flags ask for. A bad path is refused here, before any work."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        formats: tuple[Format, ...] = ("json", "junit", "markdown", "html")
        self.paths: dict[Format, str] = {f: flags[f] for f in formats if flags.get(f) is not None}
        self.transcripts: bool | None = flags.get("transcripts")
        if len({Path(path).absolute() for path in self.paths.values()}) < len(self.paths):
            raise ConfigError("Two reports have the same path. Give each its own.")
        for path in set(self.paths.values()) - {_STANDARD_OUTPUT}:
            require_writable(path)

    def print_text(self, text: str) -> None:
        """Print `text`, on standard error if a report goes to standard output."""
        if _STANDARD_OUTPUT in self.paths.values():
            click.echo(text, err=True, color=False)
        else:
            print_stdout(text)

    @contextmanager
    def open_stream(self, format: Format) -> Iterator[TextIO]:
        if self.paths[format] != _STANDARD_OUTPUT:
            with open_report_file(self.paths[format]) as file:
                yield file
            return
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        yield sys.stdout
        sys.stdout.flush()  # Else, under 2>&1, later messages are interleaved with the report.

    def write(self, run: Run, baseline: Comparison | None = None) -> None:
        for format in self.paths:
            with self.open_stream(format) as stream:
                stream_report(run, stream, format, transcripts=self.transcripts, baseline=baseline)

    def publish_to_github(
        self, annotations: Iterable[str], write_summary: Callable[[TextIO], object]
    ) -> None:
        for line in annotations:
            self.print_text(line)
        if path := os.environ.get("GITHUB_STEP_SUMMARY"):
            try:
                with Path(path).open("a", encoding="utf-8") as stream:
                    write_summary(stream)
            except OSError as error:  # As in a container that does not mount the file.
                print_stderr(f"The job summary was not written to {path}: {error.strerror}.")


def is_github_actions() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


class RunReporter:
    """The end of a command that makes a run. Create it before the run, to validate flags early."""

    def __init__(
        self, flags: Mapping[str, Any], store: str, suite_name: str, targets: Sequence[str]
    ) -> None:
        self._outputs, self._verbose = ReportOutputs(flags), flags["verbose"]
        self._compare: Callable[[Run], Comparison] | None = None
        if flags["baseline"] is not None:
            self._compare = BaselineComparer(flags, store, suite_name, targets).compare_run
        elif flags["strict"] or flags["allow_removed"] or flags["tolerance"] is not None:
            raise ConfigError(
                "--strict, --tolerance and --allow-removed say how to compare with a baseline. "
                "Add --baseline RUN."
            )

    def report_run(self, run: Run) -> int:
        """Show the run, write its reports, and return the command's exit code."""
        outputs, baseline = self._outputs, self._compare(run) if self._compare else None
        if baseline is not None:
            run = attrs.evolve(run, info=baseline.new)
        outputs.print_text(
            render_run(get_displayed_run(run, outputs), verbose=self._verbose, baseline=baseline)
        )
        outputs.write(run, baseline)
        if files := [path for path in outputs.paths.values() if path != _STANDARD_OUTPUT]:
            outputs.print_text(escape_for_terminal(f"Wrote {', '.join(files)}"))
        if is_github_actions():
            self._publish_to_github(run, baseline)
        if baseline is None:
            return run.exit_code

        return get_command_verdict(run, baseline).exit_code

    def _publish_to_github(self, run: Run, baseline: Comparison | None) -> None:
        include_transcripts = self._outputs.transcripts and run.info.transcripts
        public_run = run if include_transcripts else strip_transcripts(run)
        self._outputs.publish_to_github(
            build_run_annotations(public_run, baseline),
            lambda stream: write_markdown(public_run, stream, baseline=baseline),
        )


def get_displayed_run(run: Run, outputs: ReportOutputs) -> Run:
    """The run for the terminal. `--no-transcripts` covers it too, since CI keeps it as a log."""
    if outputs.transcripts is not False:
        return run

    return strip_transcripts(run)
