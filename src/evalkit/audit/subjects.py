"""The suites under audit, and the detection of TODO placeholders from `evalkit new` in them."""

import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from evalkit._utils.errors import ConfigError
from evalkit._utils.validation import format_short_repr
from evalkit.config import read_config
from evalkit.core.ids import Description
from evalkit.suites.case import Case, Member
from evalkit.suites.loading import DEFAULT_SUITE, join_suites, load_suite
from evalkit.suites.suite import Suite, to_suite
from evalkit.suites.table import CaseTable

type Suites = Member | str | Iterable[Member | str] | None
type Leaf = Case[Any] | CaseTable[Any, Any]


class AuditedSuites(NamedTuple):
    """The suites under audit.

    Attributes:
        combined: One suite with every case of `suites`.
        source_files: The file that defines each suite.
        configured: Whether they are the project's configured suites, and not a selection.
    """

    suites: tuple[Suite, ...]
    combined: Suite
    source_files: tuple[str, ...]
    configured: bool


def load_audited_suites(selection: Suites) -> AuditedSuites:
    """Load suites given as values or as `module:attribute`, or else the configured ones."""
    items = (read_config().get("suite") or DEFAULT_SUITE) if selection is None else selection
    if isinstance(items, (Member, str)):
        items = [items]
    unchecked: object = items
    if not isinstance(unchecked, Iterable) or not (members := list(unchecked)):
        raise ConfigError(
            f"Give a suite, or several, to audit, not {format_short_repr(selection)}."
        )
    suites = [load_suite([item]) if isinstance(item, str) else to_suite(item) for item in members]
    source_files = [
        _find_source_file(item, suite) for item, suite in zip(members, suites, strict=True)
    ]
    return AuditedSuites(tuple(suites), join_suites(suites), tuple(source_files), selection is None)


def iterate_leaves(suite: Suite) -> Iterator[Leaf]:
    """The cases and tables under a suite."""
    return (member for member in suite.walk() if isinstance(member, (Case, CaseTable)))


def _find_source_file(item: Member | str, suite: Suite) -> str:
    if isinstance(item, str):
        module = sys.modules.get(item.rpartition(":")[0])
        if file := getattr(module, "__file__", None):
            return str(file)
    # A lone case or table was wrapped in a suite here, so that suite's origin says nothing.
    is_wrapped = not isinstance(item, Suite) and len(suite.members) == 1
    return (suite.cases[0] if is_wrapped else suite).origin.file


_TODO_PREFIX = re.compile(r"\s*TODO\b")
# A check may rightly look for the word TODO, so there only the scaffold's own text counts.
_SCAFFOLD_TEXT = re.compile(
    r"'TODO(_tool|: (words of a good reply|what the user says|their aim|an aside|the input))'"
    r"|'label': 'TODO'"
)


def find_unfilled_fields(description: Description) -> list[str]:
    fields = ("scenario", "name", "summary", "expected")
    return [field for field in fields if _TODO_PREFIX.match(getattr(description, field))]


def has_placeholder_prompt(leaf: Leaf) -> bool:
    # One row of real data may well begin with the word, so every row must.
    return all(
        any(
            _TODO_PREFIX.match(text)
            for conversation in case.episode.conversations
            for text in conversation.messages
        )
        or _SCAFFOLD_TEXT.search(_describe_episode(case.episode))
        for case in leaf.cases
    )


def has_placeholder_check(leaf: Leaf) -> bool:
    return any(_SCAFFOLD_TEXT.search(check.name) for check in leaf.cases[0].grader.checks)


def has_placeholder(leaf: Leaf) -> bool:
    """Whether the description, the episode or a check of a case or table still says TODO."""
    is_unfilled = bool(find_unfilled_fields(leaf.description))
    return is_unfilled or has_placeholder_prompt(leaf) or has_placeholder_check(leaf)


def _describe_episode(episode: Any) -> str:
    constants = getattr(getattr(episode.script, "__code__", None), "co_consts", None)
    return repr(
        (episode.conversations, episode.input, constants, getattr(episode.script, "goal", None))
    )
