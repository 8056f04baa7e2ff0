"""`evalkit harden`."""

from pathlib import Path
from typing import Any

lazy import attrs

from evalkit.cli import options as o
from evalkit.cli.declaration import (
    create_option,
    define_command,
    parse_integer,
    parse_percent,
)
lazy from evalkit._utils.errors import ConfigError
lazy from evalkit.cli.output import print_stderr, print_stdout
lazy from evalkit.cli.progress import Progress
lazy from evalkit.cli.settings import Settings
lazy from evalkit.config import parse_table, read_config
lazy from evalkit.harden import Ending, Hardening, HardenOptions, harden, write_html, write_json
lazy from evalkit.harden.options import HardenTable, load_named_options, load_nested_suites
lazy from evalkit.harden.report import render_hardening, render_round
lazy from evalkit.results.run_info import Stop, StopKind


@define_command(
    o.SUITE,
    create_option("--target", "MODULE:ATTR", "The agent that gets the verdict.", multiple=True),
    create_option("--weak", "MODULE:ATTR", "A weaker agent to fail on; repeatable.", multiple=True),
    create_option("--model", "MODULE:ATTR", "Writes cases; or PROVIDER:MODEL."),
    o.JUDGE,
    create_option("--rounds", "N", "At most N; 0 only measures. [default: 5]", type=parse_integer),
    create_option(
        "--per-round", "N", "Per source and blind spot. [default: 3]", type=parse_integer
    ),
    create_option("--min-power", "P", "From 0 to 100. [default: 80]", type=float),
    create_option("--min-pass-rate", "R", "In percent. [default: 85%]", type=parse_percent),
    create_option("--dimensions", "MODULE:ATTR", "Your own taxonomy."),
    create_option("--seeds", "FILE", "Labelled rows, or MODULE:ATTR; repeatable.", multiple=True),
    create_option("--transformations", "MODULE:ATTR", "Your own; repeatable.", multiple=True),
    create_option(
        "--write-tools", "NAMES", "Tools with side effects, comma-separated.", multiple=True
    ),
    create_option("--situations", "MODULE:ATTR", "Your own generators; repeatable.", multiple=True),
    create_option("--forged", "FILE", "[default: the suite's own, or forged.json]"),
    o.SEED,
    *o.TAGS,
    o.ALLOW_SKIPPED,
    *o.TRIALS,
    *o.REQUESTS,
    *o.BUDGET,
    o.SECRET_ENV,
    o.STORE,
    create_option("--html html_file", "FILE", "Write the report as a page.", type=Path),
    create_option("--json json_file", "FILE", "Write the result as JSON.", type=Path),
)
def harden_suite(html_file: Path | None, json_file: Path | None, **flags: Any) -> int:
    """Find a suite's blind spots, forge cases, give a ship verdict.

    Exits 0 for APPROVED, 1 for NOT READY and 3 for HOLD.

    \b
    Examples:
      evalkit harden --target app:agent --rounds 0
      evalkit harden --target app:agent --write-tools refund,cancel
      evalkit harden --target app:agent --weak app:last_month --seeds tickets.csv
    """
    result = _harden_with_progress(*_resolve_arguments(flags))
    print_stdout(render_hardening(result))
    if html_file is not None:
        write_html(result, html_file)
    if json_file is not None:
        write_json(result, json_file)
    return result.exit_code


def _resolve_arguments(flags: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    flag_values = {name: value for name, value in flags.items() if value is not None}
    harden_values = (
        parse_table(HardenTable, read_config().get("harden", {}), "the harden table") | flag_values
    )
    settings = Settings(**harden_values)
    if "min_pass_rate" not in harden_values:
        settings.values.pop("min_pass_rate", None)  # The top-level key is for `evalkit run`.
    suite, targets = load_nested_suites(settings.suite_specs), settings.load_targets()
    if len(targets) > 1:
        raise ConfigError(
            f"A verdict is for one target, not {', '.join(target.name for target in targets)}. "
            "Choose one with --target, and name the others with --weak."
        )
    # A configured weak agent may also be the target, and then runs only once.
    values = settings.values
    values["weak"] = [
        spec for spec in harden_values.get("weak", ()) if spec not in values.get("target", ())
    ]
    return (
        suite,
        targets[0],
        settings.load_options(HardenOptions.__optional_keys__) | load_named_options(values),
    )


def _harden_with_progress(suite: Any, target: Any, options: dict[str, Any]) -> Hardening:
    """Run `harden`. After Ctrl-C, return the result of the last finished round."""
    results: list[Hardening] = []

    def report_round(result: Hardening) -> None:
        results.append(result)
        progress.__exit__()
        print_stderr(render_round(result.rounds[-1]))

    with Progress() as progress:
        try:
            return harden(suite, target, observer=progress, on_round=report_round, **options)
        except KeyboardInterrupt:
            if not results:
                raise
    stop = Stop(StopKind.INTERRUPTED, "interrupted; finished rounds and forged cases are kept")
    return attrs.evolve(results[-1], ending=Ending.STOPPED, stop=stop)
