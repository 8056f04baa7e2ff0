"""Selection of a suite's file of forged cases, and updates of that file and the lock file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from evalkit._utils.errors import ConfigError
from evalkit._utils.text import format_count
from evalkit.audit.lock import LockState
from evalkit.audit.lockfile import LOCK_NAME, find_lock, read_lock, write_lock
from evalkit.audit.result import format_path
from evalkit.audit.subjects import load_audited_suites
from evalkit.harden.case_file import append_entries, read_case_file
from evalkit.harden.forged_cases import HardenedSuite, build_forged_cases
from evalkit.harden.generation.drafts import AcceptedCase
from evalkit.suites.case import Case
from evalkit.suites.selection import Selection, select
from evalkit.suites.suite import Suite

DEFAULT_FILE = "forged.json"

_TEMPORARY_SUITE_NAME = "hardening"


class ForgedCaseStore:
    """The cases of a hardening loop.

    Attributes:
        path: The file of forged cases.
        base_cases: The suite's cases, excluding those of the file.
        forged: The cases that the file had when the loop started.
        eligible_parents: The cases that a new entry of the file can name as its parent.
    """

    def __init__(self, suite: Suite, path: str | os.PathLike[str] | None) -> None:
        suites = [part for part in (suite, *suite.walk()) if isinstance(part, Suite)]
        paths = {part.path.resolve(): part for part in suites if isinstance(part, HardenedSuite)}
        if path is None and len(paths) > 1:
            names = " and ".join(map(format_path, paths))
            raise ConfigError(f"The suite registers {names}. Say which to add to, with --forged.")
        self.path = Path(path or next(iter(paths), DEFAULT_FILE)).resolve()
        registered = paths.get(self.path)
        # The suites that will contain the cases that are appended to the file.
        self._registering_suite_names = {s.name for s in suites if registered in (s, *s.walk())}
        self._suite_file = suite.origin.file
        registered_cases = set(registered.forged if registered else ())
        self.base_cases = [case for case in suite.cases if case not in registered_cases]
        # A file's cases resolve their parents only in the suite that registers it.
        self.eligible_parents = frozenset(registered.base if registered else self.base_cases)
        self.case_file = read_case_file(self.path)
        self.forged = build_forged_cases(self.case_file, self.path, self.base_cases)
        self._has_cases = bool(self.forged)
        self._locked_count = 0

    @property
    def last_round(self) -> int:
        return max((entry.round for entry in self.case_file.entries), default=0)

    def select_cases(self, **selection: Unpack[Selection]) -> list[Case[Any]]:
        """Return the selected base cases and all cases forged from them, whatever their tags."""
        selected = set(
            select(Suite(_TEMPORARY_SUITE_NAME, [*self.base_cases, *self.forged]), **selection)
        )
        base_cases = [case for case in self.base_cases if case in selected]
        if not base_cases:
            raise ConfigError("The selection has only forged cases. Select their parents.")
        keys = {case.id.key for case in base_cases}
        pairs = zip(self.case_file.entries, self.forged, strict=True)
        return [*base_cases, *(c for entry, c in pairs if entry.parent in keys and not c.opt_in)]

    def add_cases(self, accepted: Sequence[AcceptedCase]) -> None:
        if accepted:
            append_entries(self.path, [entry for entry, _ in accepted])
            self._has_cases = True
            self._add_to_lock([case for _, case in accepted])

    def _add_to_lock(self, cases: list[Case[Any]]) -> None:
        """Add `cases` to an existing lock file, without accepting any other change."""
        path = find_lock(self._suite_file)
        sections = read_lock(path) or {}
        if not (names := self._registering_suite_names.intersection(sections)):
            return
        new_section = LockState(
            load_audited_suites(Suite(_TEMPORARY_SUITE_NAME, cases)), path
        ).build_sections()[_TEMPORARY_SUITE_NAME]
        own_graders = {str(case.grader.id) for case in cases if case.grader.id.name == case.id.name}
        graders = {id: digest for id, digest in new_section.graders.items() if id in own_graders}
        for name in names:
            old_section = sections[name]
            added = {
                "cases": new_section.cases | old_section.cases,
                "graders": graders | old_section.graders,
            }
            sections[name] = old_section.model_copy(update=added)
        write_lock(path, sections)
        self._locked_count += len(cases)

    def list_notes(self) -> list[str]:
        if self._has_cases and not self._registering_suite_names:
            file = format_path(self.path)
            return [
                f"Other commands do not see the cases in {file} yet. Register them with "
                f'suite = evalkit.harden.with_forged(suite, "{file}"), and then run `evalkit lock`.'
            ]
        if self._locked_count:
            return [f"Added {format_count(self._locked_count, 'case')} to {LOCK_NAME}."]
        return []
