"""Commands that create a run or call a judge: `run`, `regrade`, `merge` and `calibrate`."""

from typing import Any

from evalkit.cli import options as o
from evalkit.cli.declaration import (
    create_argument,
    create_flag,
    create_option,
    define_command,
    parse_integer,
)
lazy from evalkit._utils.errors import ConfigError
lazy from evalkit.analysis.calibration import CalibrationOptions, JudgingOptions, calibrate
lazy from evalkit.analysis.run_calibration import calibrate_run, compare_judges
lazy from evalkit.analysis.sources import find_run
lazy from evalkit.audit.discovery import format_unregistered_notice
lazy from evalkit.cli.output import print_stderr, print_stdout
lazy from evalkit.cli.progress import Progress
lazy from evalkit.cli.reporting import RunReporter, run_with_progress
lazy from evalkit.cli.settings import Settings
lazy from evalkit.reports.calibration import render_calibration, render_judge_comparison
lazy from evalkit.runner.api import run
lazy from evalkit.runner.merge import merge
lazy from evalkit.runner.options import GradingOptions, RunOptions
lazy from evalkit.runner.regrade import regrade
lazy from evalkit.suites.loading import load_grader


@define_command(
    o.SUITE,
    create_option(
        "--target",
        "MODULE:ATTR",
        "An agent to test, a URL or PROVIDER:MODEL; repeatable. [default: evals:target]",
        multiple=True,
    ),
    o.JUDGE,
    *o.SELECTION,
    o.ALLOW_OPT_IN,
    create_option("--shard", "I/N", "Run part I of N, to merge later."),
    *o.TRIALS,
    *o.POLICY,
    *o.REQUESTS,
    create_option("--workers", "N", "Run trials in N local processes.", type=parse_integer),
    create_option("--dask", "ADDRESS", "Run trials on a Dask cluster."),
    *o.BUDGET,
    o.FAIL_FAST,
    create_option(
        "--resume",
        "[RUN]",
        "Run only the trials that a run is missing. [default: latest]",
        is_flag=False,
        flag_value="latest",
    ),
    create_option("--rerun", "STATUS", "A new run of the failed or errored cases.", multiple=True),
    create_option("--rerun-of", "RUN", "For --rerun. [default: latest]"),
    o.ALLOW_CHANGED_TARGET,
    o.SECRET_ENV,
    *o.RUN_OUTPUT,
)
def run_suite(**flags: Any) -> int:
    """Run a suite against one or more agents.

    \b
    Examples:
      evalkit run --target app:agent
      evalkit run evals/safety --tag fast --repeats 5
      evalkit run --resume
      evalkit run --baseline main.json --junit evals.xml
    """
    settings = Settings(**flags)
    loaded_suite, targets = settings.load_suite(), settings.load_targets()
    if notice := format_unregistered_notice(loaded_suite, settings.suite_specs):
        print_stderr(notice)
    options = settings.load_options(RunOptions.__optional_keys__)
    reporter = RunReporter(
        flags, settings.store, loaded_suite.name, [target.name for target in targets]
    )
    return reporter.report_run(
        run_with_progress(
            lambda bar: run(loaded_suite, targets, observer=bar, **options), settings.store
        )
    )


@define_command(
    o.RUN,
    o.SUITE,
    create_option("--grader", "MODULE:ATTR", "For a run of `grade`."),
    o.JUDGE,
    *o.POLICY,
    *o.REQUESTS,
    *o.BUDGET,
    o.SECRET_ENV,
    *o.RUN_OUTPUT,
)
def regrade_run(run: str, grader: str | None, **flags: Any) -> int:
    """Grade a run again with the current graders and judge.

    It calls no agent, and makes a new run beside the old one.

    \b
    Example:
      evalkit regrade latest --judge evals:judge
    """
    settings = Settings(**flags)
    old = find_run(run, settings.store)
    loaded_suite = load_grader(grader) if grader else settings.load_suite()
    options = settings.load_options(GradingOptions.__optional_keys__ - {"fail_fast"})
    reporter = RunReporter(flags, settings.store, old.info.suite, old.info.targets)
    return reporter.report_run(
        run_with_progress(
            lambda bar: regrade(old, loaded_suite, observer=bar, **options), settings.store
        )
    )


@define_command(
    create_argument(
        "shards",
        "SHARD...",
        "JSON reports, run ids, or store directories for their latest run.",
        nargs=-1,
    ),
    o.ALLOW_CHANGED_TARGET,
    *o.RUN_OUTPUT,
)
def merge_shards(
    shards: list[str], allow_changed_target: bool, store: str | None, **flags: Any
) -> int:
    """Join the shards of a run into one run.

    It exits as the whole run would have. A missing, repeated or unfinished shard is refused.

    \b
    Example:
      evalkit merge shard-1.json shard-2.json --junit evals.xml
    """
    directory = Settings(store=store).store
    parts = [find_run(shard, directory) for shard in shards]
    reporter = RunReporter(flags, directory, parts[0].info.suite, parts[0].info.targets)
    return reporter.report_run(
        merge(parts, store=directory, allow_changed_target=allow_changed_target)
    )


@define_command(
    o.SUITE,
    o.JUDGE,
    create_option(
        "--min-agreement",
        "R",
        "The minimum agreement on passes and on failures, 0 to 1. [default: 0.9]",
        type=float,
    ),
    *o.SELECTION,
    *o.REQUESTS,
    o.SECRET_ENV,
    create_option("--run", "RUN", "Use this run's labels. Repeat it to compare.", multiple=True),
    create_option("--source", "person|model", "Whose labels --run uses. [default: person]"),
    create_flag("--reworded", "With --run, use the labels of earlier criteria."),
    o.STORE,
    create_flag("-v --verbose", "Show every disagreement."),
)
def calibrate_judge(run: list[str] | None, **flags: Any) -> int:
    """Measure a judge against judged= examples or a run's labels.

    It calls no agent. It exits 1 if the judge agrees with too few of the examples that should
    pass, or of those that should fail.

    \b
    Example:
      evalkit calibrate --judge ollama:qwen3:8b --min-agreement 0.8
      evalkit calibrate --run latest
    """
    settings = Settings(**flags)
    if run:
        return _calibrate_on_runs(run, flags, settings)
    if flags["source"] or flags["reworded"]:
        raise ConfigError("--source and --reworded select the labels of a run. Add --run RUN.")
    loaded_suite, selected = settings.load_suite(), settings.load_judge()
    if selected is None:
        raise ConfigError(
            "No judge is set. Give --judge module:attribute or PROVIDER:MODEL, or set `judge` in "
            "evalkit.toml."
        )
    options = settings.load_options(CalibrationOptions.__optional_keys__)
    calibration = calibrate(loaded_suite, selected, progress=Progress().notice, **options)
    print_stdout(render_calibration(calibration, verbose=flags["verbose"]))
    return calibration.exit_code


def _calibrate_on_runs(names: list[str], flags: dict[str, Any], settings: Settings) -> int:
    """Measure each run's verdicts, then `--judge`. Return the exit code of the last judge."""
    if any(flags[name] for name in ("cases", "suite", "tags", "exclude_tags", "limit", "sample")):
        raise ConfigError("--run uses all the labels of a run. Omit --suite and case selections.")
    if len(names) + bool(flags["judge"]) > 2:
        raise ConfigError("Compare two judges: pass --run twice, or --run once with --judge.")
    options = settings.load_options(JudgingOptions.__optional_keys__) | {
        "source": flags["source"] or "person",
        "reworded": flags["reworded"],
        "store": settings.store,
        "progress": Progress().notice,
    }
    runs = [find_run(name, settings.store) for name in names]
    judge = settings.load_judge() if flags["judge"] else None
    calibrations = [calibrate_run(x, **options) for x in runs if x.info.judge or judge is None]
    if judge is not None:
        calibrations.append(calibrate_run(runs[0], judge, **options))
    last = calibrations[-1]
    print_stdout(render_calibration(last, verbose=flags["verbose"]))
    if calibrations[1:] and any(label.outcome for label in last.labels):
        print_stdout(f"\n{render_judge_comparison(compare_judges(calibrations[0], last))}")
    return last.exit_code
