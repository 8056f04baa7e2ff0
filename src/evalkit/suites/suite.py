"""A suite: an explicit, immutable collection of cases."""

from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import format_short_repr, require_text
from evalkit.core.ids import Description, find_caller_origin
from evalkit.grading.grader import Grader
from evalkit.suites.case import Case, Member


class Suite(Member):
    """A collection of cases, case tables and other suites. Iteration yields every case.

    Args:
        name: The suite's name in reports and in the lock file.
        members: Cases, case tables and suites.

    Raises:
        ConfigError: `members` is empty, or two different cases, graders or descriptions have the
            same identifier.
    """

    __slots__ = ("_cases", "members", "name", "origin")

    def __init__(self, name: str, members: Iterable[Member]) -> None:
        self.name = require_text("A suite's name", name)
        self.members = (members,) if isinstance(members, Member) else tuple(members)
        self.origin = find_caller_origin()
        for member in self.members:
            if not isinstance(member, Member):
                hint = "Call it." if callable(member) else "Unpack a list with *."  # type: ignore[unreachable]
                if isinstance(member, ModuleType):
                    hint = (
                        f"Name one of its cases, as in {member.__name__.rpartition('.')[2]}.case."
                    )
                raise ConfigError(
                    f"Suite {name!r} holds cases, tables and suites, "
                    f"not {format_short_repr(member)}. {hint}"
                )
        if not self.members:
            raise ConfigError(f"Suite {name!r} is empty, so it would test nothing. Add a case.")
        self._cases = tuple([case for member in self.members for case in member.cases])
        _require_distinct_names(self.walk())
        _require_consistent_parts(self._cases)

    @property
    def cases(self) -> tuple[Case[Any], ...]:
        """Every case in the suite, in order."""
        return self._cases

    def walk(self) -> Iterator[Member]:
        """Yield every nested case, table and suite. A table is not expanded into rows."""
        for member in self.members:
            yield member
            if isinstance(member, Suite):
                yield from member.walk()

    def __iter__(self) -> Iterator[Case[Any]]:
        return iter(self._cases)

    def __len__(self) -> int:
        return len(self._cases)

    def __repr__(self) -> str:
        return f"<Suite {self.name} of {len(self)}>"


def to_suite(member: Member) -> Suite:
    """Return `member` if it is a suite, and otherwise a suite that contains only `member`."""
    if isinstance(member, Suite):
        return member
    if not isinstance(member, Member):
        raise ConfigError(
            f"{format_short_repr(member)} is not a suite. Write ek.Suite(name, [cases])."
        )
    return Suite(member.cases[0].id.name, [member])


def _require_distinct_names(members: Iterable[Member]) -> None:
    cases_by_name: dict[str, Case[Any]] = {}
    for member in members:
        if isinstance(member, Suite):
            continue
        case = member.cases[0]
        name = case.id.key if member is case else case.id.name
        if (other := cases_by_name.get(name)) is case:
            raise ConfigError(f"Case {name} ({case.origin}) is registered twice. Remove one.")
        if other is not None:
            raise ConfigError(
                f"Two cases are named {name}: at {other.origin} and {case.origin}. Rename one."
            )
        cases_by_name[name] = case


def _require_consistent_parts(cases: Iterable[Case[Any]]) -> None:
    descriptions: dict[str, Description] = {}
    graders: dict[str, Grader[Any]] = {}
    for case in cases:
        description, grader = case.description, case.grader
        first = descriptions.setdefault(description.scenario, description)
        if first is not description and first != description:
            raise ConfigError(
                f"Two different descriptions have the scenario id {description.scenario}: "
                f"{first.name!r} and {description.name!r} (case {case.id}). Give each its own."
            )
        if case.id.row is not None:  # A table's grader differs from row to row.
            continue
        other = graders.setdefault(grader.id.name, grader)
        if other is not grader and (
            other.id != grader.id or other.fingerprint().digest != grader.fingerprint().digest
        ):
            raise ConfigError(
                f"Two different graders are named {grader.id.name}: at {other.origin} and "
                f"{grader.origin}. Rename one, or share one grader between the cases."
            )
