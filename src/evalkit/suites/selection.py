"""Selection of a suite's cases by name, path, tag and sample."""

import heapq
import os
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypedDict, Unpack

from evalkit._utils.errors import ConfigError
from evalkit._utils.text import format_count
from evalkit._utils.validation import format_suggestion, parse_names, require_count, require_type
from evalkit.core.ids import suggest_case
from evalkit.fingerprints.digest import digest_text
from evalkit.suites.case import Case, Member

type Cases = Sequence[Case[Any]]


class Selection(TypedDict, total=False):
    """The options that select cases. A case must satisfy every option that is set."""

    cases: str | Iterable[str] | None
    """Case names, name prefixes, or the files and directories that define cases."""
    tags: str | Iterable[str] | None
    """Select cases with any of these tags."""
    exclude_tags: str | Iterable[str] | None
    """Exclude cases with any of these tags."""
    allow_opt_in: bool | None
    """Select opt-in cases that are not named exactly."""
    limit: int | None
    """The maximum number of cases, counted from the first."""
    sample: int | None
    """The size of a random sample, which does not depend on the order of the suite."""
    seed: int | None
    """The seed of `sample`, 0 by default."""


def select(suite: Member, **options: Unpack[Selection]) -> tuple[Case[Any], ...]:
    """Select cases from a suite.

    Args:
        suite: A suite, case table or case.
        **options: `cases`, `tags`, `exclude_tags`, `allow_opt_in`, `limit`, `sample` and `seed`.

    Returns:
        The selected cases, in the suite's order.

    Raises:
        ConfigError: A name or tag is unknown, or no case is selected.
    """
    all_cases = selected = suite.cases
    exact_matches: set[Case[Any]] = set()
    if selectors := _parse_optional_names("cases", options.get("cases")):
        matched: set[Case[Any]] = set()
        cases_by_name = _index_by_name(all_cases)
        for selector in selectors:
            exact_matches.update(cases_by_name.get(selector, ()))
            matched.update(
                cases_by_name.get(selector) or _match_path_or_prefix(all_cases, selector)
            )
        selected = tuple(case for case in selected if case in matched)
    if tags := _parse_known_tags("tags", options.get("tags"), all_cases):
        selected = tuple(case for case in selected if not case.tags.isdisjoint(tags))
    if excluded := _parse_known_tags("exclude_tags", options.get("exclude_tags"), all_cases):
        selected = tuple(case for case in selected if case.tags.isdisjoint(excluded))
    if not selected:
        raise ConfigError("No case meets all of the selection. `evalkit list` shows the cases.")
    allowed = selected
    if not require_type("allow_opt_in", options.get("allow_opt_in") or False, bool):
        allowed = tuple([case for case in selected if not case.opt_in or case in exact_matches])
    if not allowed:
        raise ConfigError(
            f"The selection has only {format_count(len(selected), 'opt-in case')}, such as "
            f"{selected[0].id.key}. Name one exactly, or pass --allow-opt-in."
        )
    return _apply_sample_and_limit(allowed, options)


def _parse_optional_names(argument: str, value: str | Iterable[str] | None) -> tuple[str, ...]:
    return () if value is None else parse_names(argument, value)


def _index_by_name(cases: Cases) -> dict[str, list[Case[Any]]]:
    index: dict[str, list[Case[Any]]] = {}
    for case in cases:
        for name in {case.id.name, case.id.key, str(case.id)}:
            index.setdefault(name, []).append(case)
    return index


def _match_path_or_prefix(cases: Cases, selector: str) -> list[Case[Any]]:
    path_exists = os.path.exists(selector)  # noqa: PTH110  (Path.exists raises on a very long name.)
    matches = [case for case in cases if case.id.key.startswith(selector.removesuffix("*"))]
    if path_exists:
        path = Path(selector).resolve()
        is_inside = cache(lambda file: file and Path(file).resolve().is_relative_to(path))
        matches += [c for c in cases if is_inside(c.origin.file) or is_inside(c.module_file)]
    if matches:
        return matches
    if path_exists:
        raise ConfigError(f"No case of the suite is defined in {selector}. Is it registered?")
    if ":" in selector and "[" not in selector:
        raise ConfigError(f"{selector!r} is no case name. Put --target or --suite before it.")
    raise ConfigError(
        f"{selector!r} is no case name, name prefix, file or directory. "
        f"{suggest_case(selector, [case.id for case in cases])}"
    )


def _parse_known_tags(
    argument: str, value: str | Iterable[str] | None, cases: Cases
) -> tuple[str, ...]:
    tags = _parse_optional_names(argument, value)
    known_tags = {tag for case in cases for tag in case.tags} if tags else set()
    for tag in tags:
        if tag not in known_tags:
            raise ConfigError(f"No case has the tag {tag!r}. {format_suggestion(tag, known_tags)}")
    return tags


def _apply_sample_and_limit(
    cases: tuple[Case[Any], ...], options: Selection
) -> tuple[Case[Any], ...]:
    limit, sample, seed = options.get("limit"), options.get("sample"), options.get("seed")
    if sample is not None:
        salt = require_type("seed", seed or 0, int)
        sampled = set(
            heapq.nsmallest(
                require_count("sample", sample),
                cases,
                key=lambda case: digest_text(f"{salt}:{case.id.key}"),
            )
        )
        cases = tuple(case for case in cases if case in sampled)
    elif seed is not None:
        raise ConfigError("A seed has no effect without a sample. Add --sample N.")
    return cases if limit is None else cases[: require_count("limit", limit)]
