"""Finding the cases, suites, graders and descriptions in modules. Every run imports this module."""

import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from evalkit._utils.text import format_count
from evalkit.core.ids import Description
from evalkit.fingerprints.ownership import is_users_class
from evalkit.grading.grader import Grader
from evalkit.suites.case import Case, Member
from evalkit.suites.suite import Suite

_DISCOVERABLE_TYPES = (Member, Grader, Description)
_CONTAINERS = (list, tuple, set, frozenset, dict, frozendict, deque, MappingProxyType)


class DiscoveredValue(NamedTuple):
    """A value, and the module's variable that holds it, or holds a container with it."""

    value: Any
    module: ModuleType
    variable: str


def discover_values(modules: Iterable[ModuleType], *, depth: int) -> Iterator[DiscoveredValue]:
    """Search each module variable, and `depth` levels into containers, classes and user objects."""
    for module in modules:
        visited_ids: set[int] = set()
        for variable, value in list(vars(module).items()):
            if not variable.startswith("__"):
                for item in _search_value(value, module.__name__, depth, visited_ids):
                    yield DiscoveredValue(item, module, variable)


def _search_value(value: Any, module: str, depth: int, visited_ids: set[int]) -> Iterator[object]:
    # Asking the type alone keeps lazy proxies from loading what they stand for.
    value_type = type(value)
    if issubclass(value_type, _DISCOVERABLE_TYPES):
        yield value
        return
    if not depth or id(value) in visited_ids:
        return
    if issubclass(value_type, type):
        items = list(vars(value).values()) if value.__module__ == module else []
    elif issubclass(value_type, _CONTAINERS):
        items = list(value.values() if isinstance(value, Mapping) else value)
    elif _can_contain_members(value_type):
        items = gc.get_referents(value)  # Its attributes, read without running user code.
    else:
        return
    visited_ids.add(id(value))
    # A large list of plain data is dismissed by its types alone.
    item_types = set(map(type, items))
    if all(issubclass(item, _DISCOVERABLE_TYPES) for item in item_types):
        yield from items
    elif any(
        issubclass(item_type, _DISCOVERABLE_TYPES)
        or (depth > 1 and _can_contain_members(item_type))
        for item_type in item_types
    ):
        for item in items:
            yield from _search_value(item, module, depth - 1, visited_ids)


def _can_contain_members(value_type: type) -> bool:
    return issubclass(value_type, (*_CONTAINERS, type, SimpleNamespace)) or is_users_class(
        value_type
    )


def format_unregistered_notice(suite: Suite, specs: Iterable[str]) -> str | None:
    """Return a notice on cases in the loaded modules of `specs` that are in no suite, if any.

    It imports and calls nothing, so `check` finds more.
    """
    packages = {
        spec.replace("/", ".").replace(":", ".").lstrip(".").split(".")[0] for spec in specs
    }
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in packages and isinstance(module, ModuleType)
    ]
    members = {
        discovered.value
        for discovered in discover_values(modules, depth=1)
        if isinstance(discovered.value, Member)
    }
    suites = {suite, *(member for member in members if isinstance(member, Suite))}
    unregistered = members - suites
    for item in suites:
        unregistered.difference_update(item.walk() if unregistered else ())
    if not unregistered:
        return None
    # A case that was copied, say to add tags, is registered under its name.
    names = {case.id.name for item in suites for case in item.cases}
    files = {getattr(module, "__file__", None) for module in modules}
    first_cases: list[Case[Any]] = [member.cases[0] for member in unregistered]
    missing_names = sorted(
        case.id.name
        for case in first_cases
        if case.id.name not in names and not files.isdisjoint({case.origin.file, case.module_file})
    )
    if not missing_names:
        return None
    return (
        f"note: no suite holds {format_count(len(missing_names), 'loaded case')} "
        f"({missing_names[0]}{', ...' if missing_names[1:] else ''}). See `evalkit check`."
    )
