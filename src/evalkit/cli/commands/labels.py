"""The `label` command."""

from typing import Any

from evalkit._utils.errors import ConfigError
from evalkit.cli import options as o
from evalkit.cli.declaration import (
    create_argument,
    create_flag,
    create_option,
    define_command,
    parse_integer,
)
lazy from evalkit._utils.text import escape_for_terminal, format_count
lazy from evalkit.cli.output import print_stdout
lazy from evalkit.cli.settings import Settings
lazy from evalkit.reports.label_csv import (
    DEFAULT_SAMPLE_SIZE,
    export_label_sample,
    export_labels,
    import_labels,
)


@define_command(
    create_argument("run", "[RUN]", "A run or a JSON report. [default: latest]"),
    create_option("--export export_path", "FILE", "Write a random sample to label."),
    create_option("--import import_path", "FILE", "Add the labels in this file."),
    create_option(
        "--sample", "N", "Trials of each target to export. [default: 50]", type=parse_integer
    ),
    o.SEED,
    create_option("--check", "NAME", "Export only this check."),
    create_flag("--labelled", "Export the stored labels instead of a sample."),
    create_option("--source", "person|model", "Who gave the imported labels."),
    create_option(
        "--labeller", "NAME", "The person's or model's name.", default="", show_default=False
    ),
    create_option("--encoding", "NAME", "The imported file's, if it is not Unicode."),
    o.STORE,
)
def label_run(
    run: str | None,
    export_path: str | None,
    import_path: str | None,
    sample: int | None,
    seed: int | None,
    check: str | None,
    labelled: bool,
    store: str | None,
    **import_options: Any,
) -> None:
    """Export a run's judged checks for labelling, or import labels.

    \b
    Examples:
      evalkit label --export sample.csv --sample 50
      evalkit label --import sample.csv --source person
    """
    directory = Settings(store=store).store
    if import_path is not None and export_path is None:
        labels = import_labels(import_path, run=run, store=directory, **import_options)
        message = f"Added {format_count(len(labels), 'label')}."
    elif export_path is None or import_path is not None:
        raise ConfigError("Pass exactly one of --export FILE and --import FILE.")
    elif labelled:
        row_count = export_labels(run or "latest", export_path, check=check, store=directory)
        message = f"Wrote {format_count(row_count, 'label')} to {export_path}."
    else:
        size = DEFAULT_SAMPLE_SIZE if sample is None else sample
        row_count = export_label_sample(
            run or "latest", export_path, size=size, seed=seed or 0, check=check, store=directory
        )
        message = f"Wrote {format_count(row_count, 'row')} to {export_path}. " + (
            "Write passed or failed in the `label` column, from the top, then --import it."
            if row_count
            else "This sample is labelled. A larger --sample extends it."
        )
    print_stdout(escape_for_terminal(message))
