"""`check`, which runs the registry, lock and falsification audits."""

from collections.abc import Iterable
from os import PathLike
from types import ModuleType
from typing import Any, get_args

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import (
    format_short_repr,
    format_suggestion,
    parse_names,
    require_names,
)
from evalkit.audit.result import Audit, AuditName
from evalkit.audit.subjects import AuditedSuites, Suites, load_audited_suites
lazy from evalkit.analysis.sources import RunSource, find_run
lazy from evalkit.audit.falsify import audit_graders
lazy from evalkit.audit.lock import audit_lock, resolve_lock_path
lazy from evalkit.audit.modules import find_packages, to_package
lazy from evalkit.audit.registry import audit_registry

Packages = str | ModuleType | Iterable[str | ModuleType] | None

_AUDITS: tuple[AuditName, ...] = get_args(AuditName.__value__)


def check(
    suite: Suites = None,
    *,
    only: str | Iterable[str] | None = None,
    package: Packages = None,
    lockfile: str | PathLike[str] | None = None,
    allow_opt_in: bool = False,
    min_mutation_score: float | None = None,
    run: RunSource | None = None,
    store: str | PathLike[str] = ".evalkit",
    write_tools: str | Iterable[str] | None = None,
) -> Audit:
    """Verify that a suite's cases are registered, its changes versioned and its checks able to
    fail.

    No agent and no model is called.

    Args:
        suite: One or several suites, as values or `module:attribute`. Defaults to those configured.
        only: The audits to run, of `registry`, `lock` and `falsify`. Defaults to all.
        package: The packages to import and search. Defaults to the one that contains the suite.
        lockfile: Defaults to `evalkit.lock` in the working directory, or else in the suite's
            project.
        allow_opt_in: Whether to execute the scripts of opt-in cases.
        min_mutation_score: The fraction of mutant kinds, from 0 to 1, that each grader must kill.
            The surviving mutants of a grader below it are findings.
        run: A run, its id or its JSON report. Its passing trials are mutated, and not the examples.
        store: The directory of the store that contains `run`.
        write_tools: The tools with side effects. By default they are inferred.

    Returns:
        The findings and the coverage of each audit.

    Raises:
        ConfigError: If an argument is invalid, or a suite, run or lock file cannot be loaded.
    """
    selected = _AUDITS if only is None else require_names("only", only)
    for name in selected:
        if name not in _AUDITS:
            raise ConfigError(f"There is no audit {name!r}. {format_suggestion(name, _AUDITS)}")
    if min_mutation_score is not None and not (
        type(min_mutation_score) in (int, float) and 0 <= min_mutation_score <= 1
    ):
        raise ConfigError(
            "min_mutation_score must be a number from 0 to 1, such as 0.8, "
            f"not {format_short_repr(min_mutation_score)}."
        )
    if "falsify" not in selected and (min_mutation_score is not None or run is not None):
        raise ConfigError("min_mutation_score and run need the falsify audit. Add it to only.")
    audited = load_audited_suites(suite)
    audits_by_name: dict[AuditName, Audit] = {}
    # The lock goes first: the others run users' code, which could change a fingerprint.
    if "lock" in selected:
        audits_by_name["lock"] = audit_lock(audited, resolve_lock_path(audited, lockfile))
    if "registry" in selected:
        audits_by_name["registry"] = _audit_registry(audited, package)
    if "falsify" in selected:
        audits_by_name["falsify"] = audit_graders(
            audited.combined,
            allow_opt_in=allow_opt_in,
            run=None if run is None else find_run(run, store),
            min_mutation_score=min_mutation_score,
            write_tools=None if write_tools is None else parse_names("write_tools", write_tools),
        )
    audits = [audits_by_name[name] for name in _AUDITS if name in audits_by_name]
    return attrs.evolve(
        audits_by_name.get("falsify", Audit({})),
        covered={name: covered for audit in audits for name, covered in audit.covered.items()},
        findings=tuple(finding for audit in audits for finding in audit.findings),
        notes=tuple(note for audit in audits for note in audit.notes),
    )


def _audit_registry(audited: AuditedSuites, package: Packages) -> Audit:
    if not package:
        return audit_registry(audited.combined, find_packages(audited))
    # A module has any attribute, so a type checker cannot tell it from a list.
    is_single = isinstance(package, (str, ModuleType)) or not isinstance(package, Iterable)
    packages: Any = [package] if is_single else package
    return audit_registry(audited.combined, [to_package(item) for item in packages])
