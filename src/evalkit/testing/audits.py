"""The audits of `evalkit check`, one assertion each. Each returns its `Audit` if it passes."""

from collections.abc import Iterable
from os import PathLike

from evalkit.audit.check import Packages, check
from evalkit.audit.result import Audit
from evalkit.audit.subjects import Suites
lazy from evalkit.analysis.sources import RunSource

__tracebackhide__ = True


def assert_registered(suite: Suites, package: Packages = None) -> Audit:
    """Assert that every case, grader and description in a package is part of the suite.

    Args:
        suite: The suite or suites to audit.
        package: The packages to search, by default those that define the suite.

    Returns:
        The audit, which has passed.

    Raises:
        AssertionError: The audit has findings.
    """
    return _assert_passed(check(suite, only="registry", package=package))


def assert_locked(suite: Suites, *, lockfile: str | PathLike[str] | None = None) -> Audit:
    """Assert that the suite matches its lock file.

    Args:
        suite: The suite or suites to audit.
        lockfile: The lock file's path, if it is not the default.

    Returns:
        The audit, which has passed.

    Raises:
        AssertionError: The audit has findings.
    """
    return _assert_passed(check(suite, only="lock", lockfile=lockfile))


def assert_falsified(
    suite: Suites,
    *,
    allow_opt_in: bool = False,
    min_mutation_score: float | None = None,
    run: RunSource | None = None,
    write_tools: str | Iterable[str] | None = None,
) -> Audit:
    """Assert that each grader can pass, each of its checks can fail, and baseline agents fail it.

    Args:
        suite: The suite or suites to audit.
        allow_opt_in: Also audit opt-in cases.
        min_mutation_score: The fraction of mutant kinds, from 0 to 1, that each grader must kill.
        run: A run whose passing trials are mutated, and not the examples.
        write_tools: The tools with side effects. By default they are inferred.

    Returns:
        The audit, which has passed.

    Raises:
        AssertionError: The audit has findings.
    """
    audit = check(
        suite,
        only="falsify",
        allow_opt_in=allow_opt_in,
        min_mutation_score=min_mutation_score,
        run=run,
        write_tools=write_tools,
    )
    return _assert_passed(audit)


def _assert_passed(audit: Audit) -> Audit:
    audit.assert_passed()
    return audit
