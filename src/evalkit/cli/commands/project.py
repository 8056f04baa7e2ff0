"""Commands on a project's suite: `init`, `new`, `list`, `check` and `lock`."""

from typing import Any
lazy from pathlib import Path

from evalkit._utils.errors import ConfigError
from evalkit.cli import options as o
from evalkit.cli.declaration import (
    create_argument,
    create_flag,
    create_option,
    define_command,
    parse_integer,
)
lazy from evalkit._utils.redaction import Secrets, SecretVariable
lazy from evalkit.audit.check import check
lazy from evalkit.audit.lock import LockRefused, lock
lazy from evalkit.audit.lockfile import LOCK_NAME
lazy from evalkit.cli.output import print_stdout
lazy from evalkit.cli.settings import Settings
lazy from evalkit.harden.dimensions import DIMENSIONS
lazy from evalkit.reports.audit import render_audit, render_findings, render_lock_changes
lazy from evalkit.reports.listing import render_cases
lazy from evalkit.scaffold.generator import init, new_case
lazy from evalkit.scaffold.recorded_case import select_trace
lazy from evalkit.suites.selection import Selection, select

_NEXT_STEPS = {
    "function": "then put your own agent in evals/targets.py",
    "http": "once evals/targets.py has your service's URL",
    "model": "once OPENAI_API_KEY is set, or evals/targets.py names your model",
}


@define_command(
    create_option(
        "--target",
        "KIND",
        "The agent is a function, an http service or a model.",
        default="function",
    ),
    create_flag("--github", "Also write a GitHub workflow."),
)
def init_project(target: Any, github: bool) -> None:
    """Write a small working suite into this project.

    It overwrites nothing.

    \b
    Example:
      evalkit init --target http --github
    """
    result = init(target=target, github=github)
    lines = [f"wrote {path.as_posix()}" for path in result.written]
    lines += [f"kept  {path.as_posix()}, which exists" for path in result.kept]
    lines += [
        "",
        "Next:",
        f"  evalkit run       {_NEXT_STEPS[target]}",
        "  evalkit check     proves the suite itself",
        "  evalkit new NAME  writes one more case",
    ]
    if target == "function" and Path("evals/targets.py") in result.written:
        command = "evalkit run basics.refunds --target evals.targets:liar"
        lines += ["", "To see an agent caught lying:", f"  {command}"]
    print_stdout("\n".join(lines))


_KINDS = (
    "direct, multi-turn, cross-conversation, speaking-group, silent-group, workflow, scripted "
    "or simulated-user."
)


@define_command(
    create_argument("name", "NAME", "The case's name, after any directory."),
    create_option("--episode", "KIND", _KINDS, default="direct"),
    create_option(
        "--suite", "MODULE:ATTR", "The suite that it is for. [default: evals:suite]", multiple=True
    ),
    create_option("--from-trace", "FILE", "Repeat a turn of this recorded conversation."),
    create_option("--trace-id", "ID", "The conversation, if the file has several."),
    create_option(
        "--turn",
        "INDEX",
        "The turn to repeat, from 0. -1 is the last.",
        type=parse_integer,
        default=-1,
    ),
)
def create_case(
    name: str,
    episode: str,
    suite: list[str] | None,
    from_trace: str | None,
    trace_id: str | None,
    turn: int,
) -> None:
    """Write the four steps of one more case.

    `evalkit check` fails until it is filled in and registered.

    \b
    Example:
      evalkit new safety/no-leak --episode cross-conversation
      evalkit new support/wrong-refund --from-trace traces.json
    """
    module = Settings(suite=suite).suite_specs[0].partition(":")[0]
    is_package = Path(*module.split(".")).is_dir()
    package = module if is_package else module.rpartition(".")[0] or module
    if from_trace is None and (trace_id is not None or turn != -1):
        raise ConfigError("--trace-id and --turn need --from-trace FILE.")
    trace = None if from_trace is None else select_trace(from_trace, trace_id)
    case = new_case(name, episode=episode, package=package, trace=trace, turn_index=turn)
    module_path = module.replace(".", "/") + ("/__init__.py" if is_package else ".py")
    print_stdout(
        f"wrote {case.path.as_posix()}\n\nNext:\n"
        "  1. Replace each TODO.\n"
        f"  2. In {module_path}, add `{case.import_line}`, "
        f"and put `{case.reference}` in the suite.\n"
        "  3. Run `evalkit lock` and `evalkit check`."
    )


@define_command(o.SUITE, *o.SELECTION)
def list_cases(**flags: Any) -> None:
    """List a suite's cases, opt-in ones too.

    \b
    Example:
      evalkit list --tag safety
    """
    settings = Settings(**flags, allow_opt_in=True)
    loaded_suite = settings.load_suite()
    print_stdout(
        render_cases(
            loaded_suite, select(loaded_suite, **settings.load_options(Selection.__optional_keys__))
        )
    )


@define_command(
    o.SUITE,
    create_option("--only", "AUDIT", "registry, lock or falsify; repeatable.", multiple=True),
    create_option(
        "--package",
        "NAME",
        "A package to search for cases. [default: the suite's package]",
        multiple=True,
    ),
    o.ALLOW_OPT_IN,
    create_option(
        "--min-mutation-score",
        "FRACTION",
        "Fail a grader that kills fewer kinds of mutant, from 0 to 1.",
        type=float,
    ),
    create_option("--run", "RUN", "Mutate this run's passing trials, not the examples."),
    create_option(
        "--write-tool write_tools",
        "NAME",
        "A tool with side effects. [default: inferred]",
        multiple=True,
    ),
    o.STORE,
    o.FULL_LISTS,
)
def check_suite(
    suite: list[str] | None,
    only: list[str] | None,
    package: list[str] | None,
    allow_opt_in: bool | None,
    min_mutation_score: float | None,
    run: str | None,
    write_tools: list[str] | None,
    store: str | None,
    verbose: bool,
) -> int:
    """Prove the suite itself, with no agent and no model.

    Every case is registered, every change has a new version, and every check can fail.
    Exits 1 on a finding.

    \b
    Examples:
      evalkit check
      evalkit check --only falsify
      evalkit check --run latest --min-mutation-score 0.8
    """
    settings = Settings(package=package, store=store)
    audit = check(
        suite,
        only=only,
        package=settings.values.get("package"),
        lockfile=LOCK_NAME,
        allow_opt_in=bool(allow_opt_in),
        min_mutation_score=min_mutation_score,
        run=run,
        store=settings.store,
        write_tools=write_tools,
    )
    secrets = Secrets.from_environment(map(SecretVariable, settings.values.get("secret_env", ())))
    report = render_audit(
        audit,
        verbose=verbose,
        show_strength=run is not None or min_mutation_score is not None,
        taxonomy=[dimension.name for dimension in DIMENSIONS],
    )
    print_stdout(secrets.redact(report))
    return audit.exit_code


@define_command(
    o.SUITE,
    create_option("--amend", "ID", "Record a change under this id's old version.", multiple=True),
    o.FULL_LISTS,
)
def lock_suite(suite: list[str] | None, amend: list[str] | None, verbose: bool) -> int:
    """Record each case's and grader's fingerprint in evalkit.lock.

    Exits 1, and writes nothing, if something changed and its version did not.

    \b
    Examples:
      evalkit lock
      evalkit lock --amend support.no-promise.grader/v1
    """
    try:
        locked = lock(suite, amend=amend or (), lockfile=LOCK_NAME)
    except LockRefused as error:
        print_stdout(f"{render_findings(error.findings)}\n\n{LOCK_NAME} was not written.")
        return 1
    print_stdout(render_lock_changes(locked, verbose=verbose))
    return 0
