"""The registry audit: whatever a package defines is part of a suite."""

from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from evalkit._utils.errors import ConfigError
from evalkit._utils.text import format_count
from evalkit.audit.discovery import DiscoveredValue, discover_values
from evalkit.audit.modules import (
    find_assignments,
    find_dropped_cases,
    find_factories,
    import_packages,
    list_members,
    parse_statements,
)
from evalkit.audit.result import Audit, Finding, format_names
from evalkit.audit.subjects import (
    Leaf,
    find_unfilled_fields,
    has_placeholder_check,
    has_placeholder_prompt,
    iterate_leaves,
)
from evalkit.core.ids import Description, Origin
from evalkit.grading.grader import Grader
from evalkit.suites.case import Member
from evalkit.suites.loading import find_user_frame
from evalkit.suites.suite import Suite

_MAX_SEARCH_DEPTH = 4


def audit_registry(suite: Suite, packages: list[ModuleType]) -> Audit:
    """Import all of the packages, and find what they define that the suite does not hold."""
    modules, failures = import_packages(packages)
    scanner = _RegistryScanner(suite, modules)
    findings = [
        *failures,
        *scanner.find_unregistered_members(),
        *scanner.find_unregistered_factories(),
        *scanner.find_dropped(),
        *scanner.find_unused_parts(),
        *scanner.find_placeholders(),
    ]
    names = format_names(package.__name__ for package in packages)
    if not findings and scanner.is_unrelated():
        raise ConfigError(
            f"There is no case, grader or suite in {names}, so nothing would be audited. Name the "
            f"package that holds the cases of suite {suite.name!r}."
        )
    covered = f"{format_count(len(modules), 'module')} of {names}"
    return Audit({"registry": covered}, tuple(findings))


class _RegistryScanner:
    def __init__(self, suite: Suite, modules: list[ModuleType]) -> None:
        self._suite, self._modules = suite, modules
        self._files = {getattr(module, "__file__", None) for module in modules}
        self._registered = {leaf.id.name: leaf for leaf in iterate_leaves(suite)}
        self._discovered: dict[int, list[DiscoveredValue]] = {}
        for discovered in discover_values(modules, depth=_MAX_SEARCH_DEPTH):
            self._discovered.setdefault(id(discovered.value), []).append(discovered)
        self._values = [locations[0].value for locations in self._discovered.values()]
        # All that was seen, registered or not. What an unregistered case uses is not unused.
        self._members: list[Member] = [suite, *(v for v in self._values if isinstance(v, Member))]
        self._assignments = cache(self._read_assignments)

    def is_unrelated(self) -> bool:
        """Return whether the modules define nothing that belongs to any suite."""
        files = {item.origin.file for item in (self._suite, *self._registered.values())}
        on_disk = any(Path(file).is_file() for file in files)  # A notebook's cells are not.
        return on_disk and not self._values and self._files.isdisjoint(files)

    def find_unregistered_members(self) -> Iterator[Finding]:
        """Report each unregistered suite, case and table, except those inside a reported suite."""
        unregistered = {
            member: origin
            for member in self._values
            if isinstance(member, Member)
            and self._list_unregistered([member])
            and (origin := self._find_definition(member))
        }
        nested_members = {
            part for item in unregistered if isinstance(item, Suite) for part in item.walk()
        }
        for member, origin in unregistered.items():
            if member in nested_members:
                continue
            missing = self._list_unregistered([member])
            if isinstance(member, Suite):
                problem = f"Suite {member.name!r} is in no audited suite, so these never run: "
                yield _create_finding(
                    "unregistered-suite",
                    member.name,
                    origin,
                    f"{problem}{_format_ids(missing)}.",
                    f"Add it to suite {self._suite.name!r}, or to `suite` in the configuration.",
                )
            else:
                problem = f"Case {_format_ids(missing)} is in no suite, so it never runs."
                yield _create_finding(
                    "unregistered-case",
                    _format_ids(missing),
                    origin,
                    problem,
                    self._format_registration_fix(missing),
                )

    def find_unregistered_factories(self) -> Iterator[Finding]:
        for module in self._modules:
            for function, name, origin in find_factories(module):
                try:
                    members = list_members(function())
                except (Exception, SystemExit) as error:
                    error_origin, cause = find_user_frame(error)
                    problem = f"{name}() should give a case, but raised {cause}"
                    yield _create_finding(
                        "factory-failed", name, error_origin or origin, problem, "Correct it."
                    )
                    continue
                self._members += members
                if missing := self._list_unregistered(members):
                    problem = f"{name}() gives {_format_ids(missing)}, which no suite holds."
                    fix = self._format_registration_fix(missing, f"{name}()")
                    yield _create_finding("unregistered-factory", name, origin, problem, fix)

    def find_dropped(self) -> Iterator[Finding]:
        known_origins = {leaf.origin for leaf in _list_leaves(self._members)}
        for module in self._modules:
            for origin, variable in find_dropped_cases(module, known_origins):
                cause = (
                    f"{variable!r} is then given another value" if variable else "nothing keeps it"
                )
                yield _create_finding(
                    "dropped-case",
                    variable or module.__name__,
                    origin,
                    f"A case is made here, but {cause}, so it never runs.",
                    f"Give it a variable of its own, and add that to suite {self._suite.name!r}.",
                )

    def find_unused_parts(self) -> Iterator[Finding]:
        cases = [case for leaf in _list_leaves(self._members) for case in leaf.cases]
        graders = {case.grader for case in cases}
        by_id = {grader.id: grader for grader in graders}
        descriptions = set({id(c.description): c.description for c in cases}.values())
        for value in self._values:
            if isinstance(value, Grader):
                same_id_grader = by_id.get(value.id)
                if value in graders or (
                    same_id_grader and same_id_grader.fingerprint() == value.fingerprint()
                ):
                    continue
                kind, name = "grader", str(value.id)
            elif isinstance(value, Description) and value not in descriptions:
                kind, name = "description", f"{value.scenario} ({value.name!r})"
            else:
                continue
            if origin := self._find_definition(value):
                problem = f"No case uses the {kind} {name}."
                fix = "Use it in an ek.Case and register that, or delete it."
                yield _create_finding(f"unused-{kind}", name, origin, problem, fix)

    def find_placeholders(self) -> Iterator[Finding]:
        reported: set[Description] = set()
        fix = "Replace it with the real text."
        for leaf in self._registered.values():
            description, name = leaf.description, str(leaf.id)
            unfilled = find_unfilled_fields(description)
            if unfilled and description not in reported:
                reported.add(description)
                problem = f"The description of {name} still says TODO: {', '.join(unfilled)}."
                yield _create_finding(
                    "placeholder",
                    name,
                    self._find_definition(description) or leaf.origin,
                    problem,
                    fix,
                )
            if has_placeholder_check(leaf):
                problem = f"A check of {name} still says TODO."
                yield _create_finding(
                    "placeholder", name, leaf.cases[0].grader.origin, problem, fix
                )
            if has_placeholder_prompt(leaf):
                problem = f"The prompt of {name} still says TODO."
                yield _create_finding("placeholder", name, leaf.origin, problem, fix)

    def _list_unregistered(self, members: Iterable[Member]) -> list[Leaf]:
        return [leaf for leaf in _list_leaves(members) if not self._is_registered(leaf)]

    def _is_registered(self, leaf: Leaf) -> bool:
        """Return whether the suite contains `leaf` or an equal one, such as a factory creates."""
        registered = self._registered.get(leaf.id.name)
        return registered is leaf or (
            registered is not None and _build_identity(registered) == _build_identity(leaf)
        )

    def _format_registration_fix(self, missing: list[Leaf], subject: str = "it") -> str:
        if any(leaf.id.name in self._registered for leaf in missing):
            return (
                f"Another case has that id. Give this one its own, and add {subject} to the suite."
            )
        return f"Add {subject} to suite {self._suite.name!r}, or delete it."

    def _find_definition(self, value: Any) -> Origin | None:
        """Where the package defines the value, or `None` if it only imports it from elsewhere."""
        origin: Origin | None = getattr(value, "origin", None)
        locations = self._discovered.get(id(value), [])
        if origin and any(
            origin.file == getattr(location.module, "__file__", None) for location in locations
        ):
            return origin
        for _, module, variable in locations:
            lines = self._assignments(module)
            if lines is None or variable in lines:
                file = getattr(module, "__file__", None) or module.__name__
                return (
                    (origin or Origin(file, 1)) if lines is None else Origin(file, lines[variable])
                )
        return origin if origin and origin.file in self._files else None

    @staticmethod
    def _read_assignments(module: ModuleType) -> dict[str, int] | None:
        statements = parse_statements(module)
        return None if statements is None else find_assignments(statements)


def _list_leaves(members: Iterable[Any]) -> list[Leaf]:
    nested = (
        iterate_leaves(member) if isinstance(member, Suite) else [member] for member in members
    )
    return list(dict.fromkeys(leaf for item in nested for leaf in item))


def _build_identity(leaf: Leaf) -> object:
    first = leaf.cases[0]
    return first.id, len(leaf.cases), first.fingerprint(), first.grader.fingerprint()


def _format_ids(leaves: list[Leaf]) -> str:
    return format_names(str(leaf.id) for leaf in leaves)


def _create_finding(kind: str, subject: str, origin: Origin, problem: str, fix: str) -> Finding:
    return Finding("registry", kind, subject, origin, problem, fix)
