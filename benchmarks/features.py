"""Every feature at a usual size and at ten times that, as whole processes.

A growth factor above 10 means that the cost is worse than linear.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from measuring import WORKLOADS, measure, print_header, print_row

EVALKIT = Path(sys.executable).with_name("evalkit")
TESTS = WORKLOADS.parents[1] / "tests"
GROWTH = 10


class Feature(NamedTuple):
    """One row. It may read what the rows before it stored.

    Attributes:
        arguments: For the command line.
        code: For the library. It may use `ek`, and the workload's module as `w`.
        variables: Environment variables for the workload's module.
        setup: Code that runs first, and is not measured.
    """

    name: str
    arguments: str | None
    code: str | None
    variables: frozendict = frozendict()
    setup: str | None = None


class Table(NamedTuple):
    """Features on the workload `module`, whose `variable` is `size` and then ten times that."""

    unit: str
    module: str
    variable: str
    size: int
    features: list[Feature]
    variables: frozendict = frozendict()


def create_run(name, **variables):
    return Feature(name, "run", "ek.run(w.suite, w.agent)", frozendict(variables))


def create_report(kind, suffix, name="report"):
    code = f"ek.write_report(ek.load_run(), 'r.{suffix}')"
    return Feature(f"{name} --{kind}", f"report --{kind} r.{suffix}", code)


def create_grading(name, kind):
    return Feature(
        f"grade, {name}",
        f"grade {kind}.jsonl --grader workload:grader",
        f"ek.grade_traces(ek.iterate_traces('{kind}.jsonl'), w.grader)",
        frozendict(CASES=1),
        setup=f"import trace_files; trace_files.write_{kind}()",
    )


WRITE_LABELS = """
import csv
csv.field_size_limit(2**30)
rows = csv.DictReader(open('s.csv', encoding='utf-8-sig', newline=''))
open('labels.csv', 'w').writelines(['id,label\\n', *(f"{row['id']},passed\\n" for row in rows)])
"""
WRITE_ROWS = """
rows = (f'{n},"Where, then?",Paris,yes\\n' for n in range(w.COUNT))
open('rows.csv', 'w').writelines(['id,question,answer,urgent\\n', *rows])
"""
RUN = create_run("run")
JUDGED_RUN = Feature(
    "run, judged",
    "run --judge workload:judge",
    "ek.run(w.suite, w.agent, judge=w.judge)",
    frozendict(KIND="judged"),
)
LOCK = Feature("lock", "lock", "ek.lock(w.suite, lockfile='evalkit.lock')")
CHECK = Feature("check", "check", "ek.check(w.suite, package='workload', lockfile='evalkit.lock')")
REGRADE = Feature("regrade", "regrade", "ek.regrade('latest', w.suite)")
SHOW = Feature("show", "show", "ek.summarize(ek.load_run())")
COMPARE = Feature("compare", "compare previous latest", "ek.compare('previous', 'latest')")
HTML = create_report("html", "html")
RESULT_FEATURES = [
    *(LOCK, CHECK, RUN, REGRADE, SHOW, COMPARE, HTML),
    *map(create_report, ("json", "junit", "markdown"), ("json", "xml", "md"), strict=True),
    Feature("read JSON back", "report r.json --markdown r.md", "ek.load_report('r.json')"),
]
SHORT_FEATURES = [
    Feature("list", "list", "ek.select(w.suite)"),
    *RESULT_FEATURES,
    Feature("run, sync agent", "run --target workload:sync_agent", "ek.run(w.suite, w.sync_agent)"),
    Feature(
        "resume from half",
        "run --resume",
        "ek.run(w.suite, w.agent, resume=True)",
        setup="ek.run(w.suite, w.agent, max_tokens=w.COUNT)",
    ),
    JUDGED_RUN,
    create_run("run, scores", KIND="scores"),
    SHOW._replace(name="show, scores"),
    Feature("load_rows", None, "ek.load_rows('rows.csv', w.Row)", frozendict(CASES=1), WRITE_ROWS),
    Feature(
        "pytest plugin",
        None,
        "import pytest; assert pytest.main(['-q', '--tb=no', '-p', 'no:cacheprovider']) == 1",
        setup="open('test_suite.py', 'w').write("
        "'from evalkit.testing import suite_tests\\ntest_suite = suite_tests()')",
    ),
]
CONVERSATION_FEATURES = [
    *RESULT_FEATURES,
    create_run("run, environment", KIND="environment"),
    create_run("run, scores", KIND="scores"),
    REGRADE._replace(name="regrade, scores", variables=frozendict(KIND="scores")),
    COMPARE._replace(name="compare, scores"),
    create_run("run, a 200 kB image each", KIND="attachments"),
    create_report("html", "html", "report, images,"),
    JUDGED_RUN,
    Feature(
        "label --export",
        "label --export s.csv --sample 100000",
        "ek.export_label_sample(ek.load_run(), 's.csv', size=100_000)",
    ),
    Feature(
        "label --import",
        "label --import labels.csv --source model",
        "ek.import_labels('labels.csv', source='model')",
        setup=WRITE_LABELS,
    ),
    Feature(
        "calibrate",
        "calibrate --run latest --source model",
        "ek.calibrate_run(ek.load_run(), source='model')",
    ),
    create_grading("message logs", "logs"),
]
LENGTH_FEATURES = [each._replace(arguments=None) for each in (LOCK, CHECK, RUN, HTML)]
STATE_FEATURES = [create_run("run, 200 trials of two calls", CASES=200, TURNS=1)]
TABLES = {
    "short": Table("one-line cases", "scenarios", "CASES", 1_000, SHORT_FEATURES),
    "conversations": Table("conversations", "conversations", "CASES", 30, CONVERSATION_FEATURES),
    "spans": Table("conversations", "conversations", "CASES", 5, [create_grading("OTLP", "spans")]),
    "logs": Table(
        "one-turn logs",
        "conversations",
        "CASES",
        500,
        [create_grading("message logs", "logs")],
        frozendict(TURNS=1, SENTENCES=1),
    ),
    "turns": Table("turns", "conversations", "TURNS", 20, LENGTH_FEATURES, frozendict(CASES=5)),
    "text": Table(
        "sentences a reply", "conversations", "SENTENCES", 6, LENGTH_FEATURES, frozendict(CASES=5)
    ),
    "state": Table(
        "orders in the state",
        "conversations",
        "ORDERS",
        940,
        STATE_FEATURES,
        frozendict(KIND="environment"),
    ),
}


def create_project(directory, module):
    shutil.copy(WORKLOADS / f"{module}.py", Path(directory, "workload.py"))
    shutil.copy(WORKLOADS / "trace_files.py", directory)
    Path(directory, "evalkit.toml").write_text(
        'suite = "workload:suite"\ntarget = "workload:agent"'
    )


def measure_command(arguments, directory, **variables):
    return measure([EVALKIT, *arguments.split()], cwd=directory, exits=(0, 1, 3), **variables)


def measure_script(code, directory, **variables):
    code = f"import evalkit as ek\nlazy import workload as w\n{code}"
    return measure([sys.executable, "-c", code], cwd=directory, **variables)


def measure_features(table, size, field, measure_source):
    """Return a measurement, or `None`, for the `field` of each feature, in a new project."""
    variables = table.variables | {table.variable: size}
    measurements = []
    with tempfile.TemporaryDirectory() as directory:
        create_project(directory, table.module)
        for feature in table.features:
            if (source := getattr(feature, field)) is None:
                measurements.append(None)
                continue
            if feature.setup:
                setup_variables = feature.variables | variables
                measure_script(feature.setup, directory, PYTHONPATH=TESTS, **setup_variables)
            measurements.append(measure_source(source, directory, **variables | feature.variables))
    return measurements


def print_table(table, scale, time_field):
    sizes = [table.size * scale, table.size * scale * GROWTH]
    columns = [
        measure_features(table, size, *interface)
        for size in sizes
        for interface in (("arguments", measure_command), ("code", measure_script))
    ]
    headings = (f"{size:,} {table.unit}" for size in sizes)
    print_header("Command line / library", *headings, "Growth of time", "Growth of memory")
    for feature, *measurements in zip(table.features, *columns, strict=True):
        times = [getattr(each, time_field) if each else None for each in measurements]
        usual, large = (
            max(each.megabytes for each in pair if each)
            for pair in (measurements[:2], measurements[2:])
        )
        growths = [old and new / old for old, new in zip(times[:2], times[2:], strict=True)]
        print_row(
            feature.name,
            f"{format_pair(times[:2], '.2f')} s, {usual:.0f} MB",
            f"{format_pair(times[2:], '.2f')} s, {large:.0f} MB",
            f"{format_pair(growths, '.1f')}x",
            f"{large / usual:.1f}x",
        )


def format_pair(numbers, format_spec):
    return " / ".join("-" if number is None else format(number, format_spec) for number in numbers)


def print_model_calls(directory):
    create_project(directory, "scenarios")
    options = "--judge workload:counted_judge"
    run = f"run --target workload:counted_agent {options}"
    print_header("1,000 judged cases, 50 failed by code", "Agent calls", "Judge calls")
    for name, arguments in {
        "Run, stopped halfway": f"{run} --max-tokens 1000",
        "Resume": f"{run} --resume",
        "Regrade": f"regrade {options}",
    }.items():
        logs = [Path(directory, "agent-calls"), Path(directory, "judge-calls")]
        for log in logs:
            log.write_text("")
        measure_command(arguments, directory, CASES=1_000, KIND="judged")
        print_row(name, *(log.stat().st_size for log in logs))


def print_worker_speedup(directory):
    create_project(directory, "scenarios")

    def measure_median(arguments, rounds):
        return median(
            measure_command(arguments, directory, CASES=200).seconds for _ in range(rounds)
        )

    busy = "run --target workload:busy_agent"
    alone, shared = measure_median(busy, 1), measure_median(f"{busy} --workers 2", 1)
    print_header("Work", "Time")
    print_row("`evalkit --help`", f"{measure_median('--help', 9):.2f} s")
    print_row("200 cases of a CPU-bound agent", f"{alone:.1f} s")
    print_row("The same with `--workers 2`", f"{shared:.1f} s, {alone / shared:.2f}x")


def main():
    reports = {"calls": print_model_calls, "workers": print_worker_speedup}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=[*TABLES, *reports], help="all by default")
    parser.add_argument("--scale", type=int, default=1, help="multiplies both sizes")
    parser.add_argument("--cpu", action="store_true", help="print CPU time, not wall time")
    options = parser.parse_args()
    for name in options.tables or [*TABLES, *reports]:
        if name in TABLES:
            print_table(TABLES[name], options.scale, "cpu_seconds" if options.cpu else "seconds")
        else:
            with tempfile.TemporaryDirectory() as directory:
                reports[name](directory)


if __name__ == "__main__":
    main()
