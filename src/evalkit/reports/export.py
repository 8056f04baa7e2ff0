"""Writing a run to a file."""

from pathlib import Path
from typing import Literal, TextIO, get_args

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import format_short_repr, require_type
from evalkit.analysis.exit_status import get_command_verdict
from evalkit.reports.files import FilePath, open_report_file
from evalkit.reports.json_report import write_json
from evalkit.reports.junit import write_junit
from evalkit.reports.markdown import write_markdown
from evalkit.reports.stripping import strip_transcripts
from evalkit.results.run import Run
lazy from evalkit.analysis.comparison import Comparison
lazy from evalkit.reports.comparison import encode_comparison
lazy from evalkit.reports.html import write_html

Format = Literal["json", "junit", "markdown", "html"]

_FORMATS_BY_SUFFIX: dict[str, Format] = {
    ".json": "json",
    ".xml": "junit",
    ".md": "markdown",
    ".html": "html",
}


def write_report(
    run: Run,
    path: FilePath,
    *,
    format: Format | None = None,
    transcripts: bool | None = None,
    baseline: Comparison | None = None,
) -> None:
    """Write a report of `run` to a file, atomically.

    Args:
        run: The run to report.
        path: The file to write. Missing directories are created.
        format: The format. By default the suffix decides: `.json`, `.xml`, `.md` or `.html`.
        transcripts: Whether to include transcripts and the text that may quote them. By default
            every format does except Markdown, which is often posted publicly.
        baseline: `compare(old, run)`, to report the verdict that includes this comparison.

    Raises:
        ConfigError: The format is unknown, `baseline` is for another run, or `path` is not
            writable.
    """
    require_type("run", run, Run, "Load it with ek.load_run or ek.load_report.")
    report_format = format or _FORMATS_BY_SUFFIX.get(Path(path).suffix.lower())
    if report_format is None or report_format not in get_args(Format):
        raise ConfigError(
            f"No format is called {format_short_repr(format or Path(path).suffix)}. "
            f"End the file's name in {', '.join(_FORMATS_BY_SUFFIX)}, "
            f"or pass format= as one of {', '.join(get_args(Format))}."
        )
    if baseline is not None and baseline.new.id != run.id:
        raise ConfigError(f"baseline must be ek.compare(old, run) for this run, {run.id}.")
    with open_report_file(path) as stream:
        stream_report(run, stream, report_format, transcripts=transcripts, baseline=baseline)


def stream_report(
    run: Run,
    stream: TextIO,
    format: Format,
    *,
    transcripts: bool | None,
    baseline: Comparison | None,
) -> None:
    include_transcripts = format != "markdown" if transcripts is None else transcripts
    # A run merged from shards with and without transcripts counts as having none.
    if not (include_transcripts and run.info.transcripts):
        run = strip_transcripts(run)
    if format == "html":
        write_html(run, stream, transcripts=run.info.transcripts, baseline=baseline)
    elif format == "json":
        write_json(run, stream, baseline=_encode_baseline(run, baseline) if baseline else None)
    else:
        (write_junit if format == "junit" else write_markdown)(run, stream, baseline=baseline)


def _encode_baseline(run: Run, baseline: Comparison) -> dict[str, object]:
    return get_command_verdict(run, baseline)._asdict() | {
        "comparison": encode_comparison(baseline)
    }
