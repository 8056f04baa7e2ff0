"""The options that commands share, so that each is named and explained once.

An option that is not passed is `None`, and then the configuration file decides.
"""

from evalkit.cli import DEFAULT_BASELINE
from evalkit.cli.declaration import (
    create_argument,
    create_flag,
    create_option,
    parse_fraction,
    parse_integer,
)

SUITE = create_option(
    "--suite", "MODULE:ATTR", "The suite; repeatable. [default: evals:suite]", multiple=True
)
JUDGE = create_option("--judge", "MODULE:ATTR", "The judge, or PROVIDER:MODEL.")
STORE = create_option("--store", "DIR", "The store's directory. [default: .evalkit]")
RUN = create_argument(
    "run",
    "[RUN]",
    "An id or its end, latest, previous, latest~N or a JSON report. [default: latest]",
    default="latest",
)

# `--case` is eager, so that its values are available to the callback that appends them to `cases`.
CASE_NAMES = (
    create_argument(
        "cases",
        "[CASE]...",
        "Case names, name prefixes, files or directories.",
        nargs=-1,
        callback=lambda context, _, names: names + context.params.pop("case"),
    ),
    create_option(
        "--case", "NAME", "A case name or prefix; repeatable.", multiple=True, is_eager=True
    ),
)
TAGS = (
    create_option("--tag tags", "TAG", "Only cases with any of these tags.", multiple=True),
    create_option(
        "--exclude-tag exclude_tags", "TAG", "Leave out cases with this tag.", multiple=True
    ),
)
LIMIT = create_option("--limit", "N", "Only the first N.", type=parse_integer)
SEED = create_option("--seed", "S", "The random seed. [default: 0]", type=parse_integer)
SELECTION = (
    *CASE_NAMES,
    *TAGS,
    LIMIT,
    create_option("--sample", "N", "N cases at random.", type=parse_integer),
    SEED,
)
ALLOW_OPT_IN = create_flag(
    "--allow-opt-in", "Include cases that have real side effects.", default=None
)

TRIALS = (
    create_option("--repeats", "N", "Run each case N times.", type=parse_integer),
    create_option(
        "--timeout", "SECONDS", "For cases with none of their own. [default: 300]", type=float
    ),
)
MIN_PASS_RATE = create_option(
    "--min-pass-rate", "R", "A target needs this: 0.85 or 85%.", type=parse_fraction
)
ALLOW_SKIPPED = create_flag("--allow-skipped", "Waive cases whose needs are unmet.", default=None)
ALLOW_UNJUDGED = create_flag(
    "--allow-unjudged", "Waive checks that wait for a judge.", default=None
)
POLICY = (
    create_option("--min-passes", "K", "A case needs K passing repeats.", type=parse_integer),
    MIN_PASS_RATE,
    ALLOW_SKIPPED,
    ALLOW_UNJUDGED,
)
REQUESTS = (
    create_option("--concurrency", "N", "Trials in flight. [default: 8]", type=parse_integer),
    create_option("--requests-per-minute", "N", "Cap the rate of requests.", type=float),
)
BUDGET = (
    create_option("--max-cost", "USD", "Stop once this much is spent.", type=float),
    create_option("--max-tokens", "N", "Stop once N tokens are used.", type=parse_integer),
)
FAIL_FAST = create_flag(
    "--fail-fast", "Stop at the first trial that fails or errors.", default=None
)
ALLOW_CHANGED_TARGET = create_flag(
    "--allow-changed-target", "Accept a target whose code or settings have changed."
)
SECRET_ENV = create_option(
    "--secret-env", "NAME", "Never store or show this variable's value.", multiple=True
)

FULL_LISTS = create_flag("-v --verbose", "Do not truncate lists, and write the debug log.")
VERBOSE = create_flag("-v --verbose", "Show every trial in full, and write the debug log.")
JSON = create_option("--json", "FILE", "Write JSON; - is standard output.")
MARKDOWN = create_option("--markdown", "FILE", "Write Markdown.")
REPORTS = (
    JSON,
    create_option("--junit", "FILE", "Write JUnit XML."),
    MARKDOWN,
    create_option("--html", "FILE", "Write one HTML page."),
    create_flag(
        "--transcripts/--no-transcripts",
        "Include transcripts in every report, or in none. "
        "[default: not in Markdown, job summaries or annotations]",
        default=None,
    ),
)
COMPARISON = (
    create_flag("--strict", "Fail on any case that got worse: for deterministic agents."),
    create_option(
        "--tolerance",
        "R",
        "Exit 3 if the rate fell and may have dropped by more: 0.1 or 10%. [default: 10%]",
        type=parse_fraction,
    ),
    create_flag("--allow-removed", "Accept that the new run lacks cases of the old one."),
)
# The options that `RunReporter` reads.
RUN_OUTPUT = (
    create_option(
        "--baseline",
        "[RUN]",
        "Also compare with this run or JSON report. [default: the last run that passed]",
        is_flag=False,
        flag_value=DEFAULT_BASELINE,
    ),
    *COMPARISON,
    *REPORTS,
    STORE,
    VERBOSE,
)
