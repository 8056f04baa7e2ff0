"""Comparing the versions and fingerprints of suites with the lock file, and updating it."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple

from evalkit._utils.errors import ConfigError
from evalkit._utils.records import frozen
from evalkit._utils.text import escape_unprintable, format_count
from evalkit._utils.validation import format_suggestion
from evalkit.audit.lockfile import (
    REVISION,
    Section,
    find_lock,
    read_line_numbers,
    read_lock,
    write_lock,
)
from evalkit.audit.result import Audit, Finding, format_findings, format_names, format_path
from evalkit.audit.subjects import (
    AuditedSuites,
    Leaf,
    Suites,
    has_placeholder,
    iterate_leaves,
    load_audited_suites,
)
from evalkit.core.ids import CaseId, GraderId, Origin
from evalkit.fingerprints.digest import Fingerprint, share_serialized_data, use_legacy_digests
from evalkit.fingerprints.external_reads import UndeclaredRead
from evalkit.grading.grader import Grader
from evalkit.suites.suite import Suite
from evalkit.suites.table import CaseTable

Amended = str | CaseId | GraderId


class LockRefused(ConfigError):
    """The lock was not written, because a change has no new version.

    Attributes:
        path: The lock file.
        findings: The unversioned changes.
    """

    def __init__(self, path: Path, findings: tuple[Finding, ...]) -> None:
        super().__init__(f"{format_path(path)} was not written. {format_findings(findings)}")
        self.path, self.findings = path, findings


@frozen
class LockResult:
    """What `lock` recorded.

    Each of `changes` is `added`, `raised`, `amended`, `updated` or `removed`, and an id. An entry
    is `updated` when it is unchanged and its digest now covers more. `notes` say what the lock
    does not cover.
    """

    path: Path
    summary: str
    changes: tuple[tuple[str, str], ...]
    notes: tuple[str, ...]


@share_serialized_data()
def lock(
    suite: Suites = None,
    *,
    amend: Amended | Iterable[Amended] = (),
    lockfile: str | PathLike[str] | None = None,
) -> LockResult:
    """Write the fingerprint of each case and grader to the lock file.

    Args:
        suite: One or several suites, as for `check`.
        amend: The ids that may change without a new version. A bare name selects both the case and
            the grader with that name.
        lockfile: The lock file's path, as for `check`.

    Returns:
        The path, the changed entries, and notes on what the lock does not cover.

    Raises:
        LockRefused: If a fingerprint changed under the same version, or a version decreased, and
            `amend` does not name that id. Nothing is written.
        ConfigError: If `amend` names an unknown id, or the file cannot be read or written.
    """
    audited = load_audited_suites(suite)
    state = LockState(audited, resolve_lock_path(audited, lockfile))
    amended = _resolve_amended(amend, state.entries)
    entry_changes = state.find_changes()
    refused = [
        change.finding
        for change in entry_changes
        if _needs_amending(change) and change.new not in amended
    ]
    if refused:
        raise LockRefused(state.path, tuple(refused))
    write_lock(state.path, state.build_sections())
    changes = sorted((_classify_change(change), change.finding.subject) for change in entry_changes)
    notes = (
        *(f"{id} was not locked, because it still says TODO." for id in state.placeholder_cases),
        *(f"{read.problem} {read.fix}" for read in state.find_undeclared_reads(is_locked=True)),
        *state.notes,
    )
    return LockResult(state.path, state.summary, tuple(changes), notes)


def resolve_lock_path(audited: AuditedSuites, lockfile: str | PathLike[str] | None) -> Path:
    return find_lock(audited.source_files[0]) if lockfile is None else Path(lockfile).absolute()


def _resolve_amended(amend: Amended | Iterable[Amended], entries: set[LockEntry]) -> set[LockEntry]:
    entries_by_name: dict[str, set[LockEntry]] = {}
    for entry in entries:
        part, name, _ = entry.name
        bare = name.removesuffix(".grader") if part == "graders" else name
        for alias in (entry.id, f"{name}/v{entry.version}", name, bare):
            entries_by_name.setdefault(alias, set()).add(entry)
    names = [str(item) for item in ([amend] if isinstance(amend, Amended) else amend)]
    for name in names:
        if name not in entries_by_name:
            raise ConfigError(
                f"No case or grader has the id {name!r}. {format_suggestion(name, entries_by_name)}"
            )
    return {entry for name in names for entry in entries_by_name[name]}


def _needs_amending(change: EntryChange) -> bool:
    return change.finding.kind in (CHANGED, VERSION_DECREASED)


def _classify_change(change: EntryChange) -> str:
    if change.new is None:
        return "removed"
    if change.old is None or change.old == change.new:
        return "added"
    if _needs_amending(change):
        return "amended"
    return "updated" if change.old.id == change.new.id else "raised"


EntryKind = Literal["cases", "graders"]

CHANGED, VERSION_DECREASED, OUTDATED = "unversioned-change", "version-went-down", "lock-outdated"
# The lock has the entry under an older digest that still matches. `check` does not report it.
LEGACY_DIGEST = "legacy-digest"

_UNDECLARED = " undeclared"  # Ends the digest of an entry that has an undeclared dependency.
# Ends a digest with gaps. Without it, the digest could be mistaken for an equal legacy digest,
# which would go on matching after a change to what the gaps' initializers hold.
_PARTIAL = " partial"
# Ends the digest of a grader with accepts={"silence"}, which changes the grade of a blank reply.
_SILENCE = " silence"


class LockEntry(NamedTuple):
    """A line of the lock. A table's grader has the `id` `name.grader/v1 in table`."""

    part: EntryKind
    id: str
    digest: str

    @property
    def name(self) -> tuple[EntryKind, str, str]:
        """What stays the same from one version to the next."""
        own_id, _, table = self.id.partition(" in ")
        return self.part, own_id.rpartition("/v")[0], table

    @property
    def version(self) -> int:
        return int(self.id.partition(" in ")[0].rpartition("/v")[2])

    @property
    def label(self) -> str:
        return f"{self.part.removesuffix('s')} {self.id}"


class EntryChange(NamedTuple):
    """The difference of one entry from the lock. `old` is `None` if added, and `new` if removed."""

    old: LockEntry | None
    new: LockEntry | None
    finding: Finding


class LockState:
    """The current entries of the audited suites, and those recorded in the lock file at `path`."""

    def __init__(self, audited: AuditedSuites, path: Path) -> None:
        self.path, self._configured = path, audited.configured
        recorded = read_lock(path)
        self.is_missing = recorded is None
        self._recorded = recorded or {}
        self._recorded_by_suite = {
            name: _index_by_name(item) for name, item in self._recorded.items()
        }
        self._recorded_anywhere = {
            name: entry for item in self._recorded_by_suite.values() for name, entry in item.items()
        }
        self._first_revision_entries = {
            entry
            for name, section in self._recorded.items()
            if section.revision == 1
            for entry in self._recorded_by_suite[name].values()
        }
        self.placeholder_cases: dict[
            str, Origin
        ] = {}  # Cases that are left out because they say TODO.
        self._gaps: dict[str, str] = {}
        self._reads: dict[UndeclaredRead, list[LockEntry]] = {}
        self._sources: dict[LockEntry, Callable[[], Fingerprint]] = {}
        self._fingerprints: dict[Callable[[], Fingerprint], Fingerprint] = {}
        self._current: dict[str, dict[LockEntry, Origin]] = {}
        for suite in audited.suites:
            self._current.setdefault(escape_unprintable(suite.name), {}).update(
                self._iterate_entries(suite)
            )
        # A suite that has left the configuration has vanished with all its cases.
        self._other_sections = {
            name: section
            for name, section in self._recorded.items()
            if name not in self._current and not (self._configured and section.configured)
        }

    @property
    def entries(self) -> set[LockEntry]:
        return {entry for entries in self._current.values() for entry in entries}

    @property
    def summary(self) -> str:
        parts = [entry.part for entry in self.entries]
        cases = format_count(parts.count("cases"), "case")
        return f"{cases} and {format_count(parts.count('graders'), 'grader')}"

    @property
    def notes(self) -> tuple[str, ...]:
        """What the fingerprints do not cover."""
        return tuple(
            f"The lock does not cover all of {entry_id}: {gap}"
            for gap, entry_id in self._gaps.items()
        )

    def build_sections(self) -> dict[str, Section]:
        """Return the sections to write. Those of other suites are unchanged."""
        sections = dict(self._other_sections)
        for name, entries in self._current.items():
            sections[name] = Section(
                configured=self._configured or self._recorded.get(name, Section()).configured,
                revision=REVISION,
                cases={entry.id: entry.digest for entry in entries if entry.part == "cases"},
                graders={entry.id: entry.digest for entry in entries if entry.part == "graders"},
            )
        return sections

    def find_changes(self) -> list[EntryChange]:
        by_suite, all_entries = self._recorded_by_suite, self._recorded_anywhere
        findings: dict[tuple[LockEntry | None, LockEntry | None], Finding] = {}
        for suite, entries in self._current.items():
            suite_entries = by_suite.get(suite, {})
            for new, origin in entries.items():
                if suite_entries.get(new.name) != new:
                    # Moving to another suite does not bypass the version check.
                    old = suite_entries.get(new.name) or all_entries.get(new.name)
                    findings[old, new] = self._compare(old, new, origin, suite)
        lines = cache(read_line_numbers)
        moved = {
            old
            for (old, new), finding in findings.items()
            if old and new and old.id == new.id and finding.kind != CHANGED
        }
        for suite in sorted(by_suite.keys() - self._other_sections.keys()):
            present = {entry.name for entry in self._current.get(suite, ())}
            for name, old in by_suite[suite].items():
                if name not in present and old not in moved:
                    origin = Origin(str(self.path), lines(self.path).get(old.id, 1))
                    findings[old, None] = _describe_removal(old, origin, suite)
        return [EntryChange(old, new, finding) for (old, new), finding in findings.items()]

    def find_undeclared_reads(self, *, is_locked: bool = False) -> Iterator[Finding]:
        """Yield a finding for each read of a file or variable that lacks a `depends_on`.

        Entries of an older lock are exempt until `lock` has rewritten them, which `is_locked` says.
        """
        for read, entries in self._reads.items():
            if is_locked or not all(map(self._is_exempt, entries)):
                yield _describe_read(read, entries[0])

    def _is_exempt(self, entry: LockEntry) -> bool:
        old = self._recorded_anywhere.get(entry.name)
        return old is not None and self._classify_update(old, entry) == LEGACY_DIGEST

    def _classify_update(self, old: LockEntry, new: LockEntry) -> str | None:
        """Return the kind of finding if `new` is `old` under a digest that covers more."""
        if old.id != new.id or old == new:
            return None
        if old.digest.endswith(_SILENCE) != new.digest.endswith(_SILENCE):
            if old not in self._first_revision_entries:
                return None
            if old.digest + _SILENCE == new.digest:
                return LEGACY_DIGEST
        source = self._sources[new]
        fingerprint = self._fingerprints[source]
        digest, _, suffix = old.digest.partition(" ")
        # Only a declaration can have been added, which changes no result.
        if digest == fingerprint.code_digest:
            return OUTDATED
        with use_legacy_digests():
            if suffix or digest != source().digest:
                return None
        return LEGACY_DIGEST if fingerprint.code_digest is None else OUTDATED

    def _compare(
        self, old: LockEntry | None, new: LockEntry, origin: Origin, suite: str
    ) -> Finding:
        if old is None or (kind := self._classify_update(old, new)) is None:
            return _describe_change(old, new, origin, suite)
        if old.name not in self._recorded_by_suite.get(suite, ()):
            return _describe_change(None, new, origin, suite)
        problem = f"The lock does not have the declared dependencies of {new.label}."
        return Finding("lock", kind, new.id, origin, problem, "Run `evalkit lock`.")

    def _iterate_entries(self, suite: Suite) -> Iterator[tuple[LockEntry, Origin]]:
        for leaf in iterate_leaves(suite):
            is_placeholder = has_placeholder(leaf)
            for part, id, source, suffix, origin in _list_sources(leaf):
                # What the lock already has stays enforced, whatever its text says.
                if not is_placeholder or LockEntry(part, id, "").name in self._recorded_anywhere:
                    yield self._create_entry(part, id, source, suffix), origin
                elif part == "cases":
                    self.placeholder_cases[id] = origin

    def _create_entry(
        self, part: EntryKind, id: str, source: Callable[[], Fingerprint], suffix: str
    ) -> LockEntry:
        if source not in self._fingerprints:
            self._fingerprints[source] = source()
        fingerprint = self._fingerprints[source]
        entry = LockEntry(part, id, _format_digest(fingerprint) + suffix)
        self._sources[entry] = source
        for gap in fingerprint.gaps:
            self._gaps.setdefault(gap, id)
        for read in fingerprint.undeclared_reads:
            self._reads.setdefault(read, []).append(entry)
        return entry


def _format_digest(fingerprint: Fingerprint) -> str:
    if fingerprint.undeclared_reads:
        # Without the dependencies declared so far, so that declaring the rest needs no version.
        return (fingerprint.code_digest or fingerprint.digest) + _UNDECLARED
    return fingerprint.digest + (_PARTIAL if fingerprint.gaps else "")


def _list_sources(
    leaf: Leaf,
) -> Iterator[tuple[EntryKind, str, Callable[[], Fingerprint], str, Origin]]:
    """Yield the part, id, fingerprint function, digest suffix and origin of each entry."""
    if isinstance(leaf, CaseTable):
        yield "cases", str(leaf.id), leaf.episode_fingerprint, "", leaf.origin
        # Of the rows' graders with one id, any that accepts silence represents them all.
        graders = sorted(
            (case.grader for case in leaf.cases), key=lambda g: (g.id.version, _get_suffix(g))
        )
        newest = {grader.id.name: grader for grader in graders}
        for grader in newest.values():
            name = f"{grader.id} in {leaf.id.name}"
            yield "graders", name, leaf.grader_fingerprint, _get_suffix(grader), grader.origin
    else:
        yield "cases", str(leaf.id), leaf.fingerprint, "", leaf.origin
        grader = leaf.grader
        yield "graders", str(grader.id), grader.fingerprint, _get_suffix(grader), grader.origin


def _get_suffix(grader: Grader[Any]) -> str:
    return _SILENCE if "silence" in grader.accepts else ""


def _describe_read(read: UndeclaredRead, entry: LockEntry) -> Finding:
    subject, example = ("a file", "path") if read.kind == "files" else ("the environment", '"NAME"')
    problem = (
        f"{read.function_name} reads {subject} through {read.expression}, so {entry.label} can "
        "change while its fingerprint does not."
    )
    fix = (
        f"Decorate it with @ek.depends_on({read.kind}=[{example}]), or with {read.kind}=() if "
        "what it reads cannot change a result. Then run `evalkit lock`."
    )
    origin = Origin(read.file, read.line)
    return Finding("lock", "undeclared-dependency", entry.id, origin, problem, fix)


@share_serialized_data()
def audit_lock(audited: AuditedSuites, path: Path) -> Audit:
    """Report each difference between the suites and the lock file."""
    state = LockState(audited, path)
    if state.is_missing:
        problem = f"There is no {format_path(path)}, so no version is enforced."
        origin, fix = Origin(audited.source_files[0], 1), "Run `evalkit lock`, and commit the file."
        findings = [Finding("lock", "no-lock", path.name, origin, problem, fix)]
    else:
        findings = [find_changes.finding for find_changes in state.find_changes()]
    notes = state.notes
    if legacy_ids := [finding.subject for finding in findings if finding.kind == LEGACY_DIGEST]:
        findings = [finding for finding in findings if finding.kind != LEGACY_DIGEST]
        notes = (
            "Run `evalkit lock` once. An older evalkit wrote the lock, and its fingerprints miss "
            f"some changes to {format_names(legacy_ids)}.",
            *notes,
        )
    findings += state.find_undeclared_reads()
    for id, origin in state.placeholder_cases.items():
        problem = f"The lock does not have case {id}, which still says TODO."
        fix = "Replace each TODO, then run `evalkit lock`."
        findings.append(Finding("lock", OUTDATED, id, origin, problem, fix))
    return Audit({"lock": state.summary}, tuple(findings), notes)


def _index_by_name(section: Section) -> dict[tuple[EntryKind, str, str], LockEntry]:
    entries = [LockEntry("cases", *pair) for pair in section.cases.items()]
    entries += [LockEntry("graders", *pair) for pair in section.graders.items()]
    # A merge can leave two versions of one name. The later one stands.
    return {entry.name: entry for entry in sorted(entries, key=lambda entry: entry.version)}


def _describe_change(old: LockEntry | None, new: LockEntry, origin: Origin, suite: str) -> Finding:
    kind, fix = OUTDATED, "Run `evalkit lock`."
    amend = f"`evalkit lock --amend {new.id.partition(' in ')[0]}`"
    if old is None or old == new:
        problem = f"The lock does not have {new.label} in suite {suite!r}."
    elif new.version > old.version:
        problem = f"The lock still has {new.label} at version {old.version}."
    elif new.version < old.version:
        kind, problem = (
            VERSION_DECREASED,
            f"The version of {new.label} went down from {old.version}.",
        )
        version = old.version + (old.digest != new.digest)
        fix = f"Set version={version}. To go back on purpose, run {amend}."
    else:
        subject = "checks" if new.part == "graders" else "episode"
        kind, problem = CHANGED, f"The {subject} of {new.label} changed, and its version did not."
        fix = (
            f"Set version={new.version + 1} and run `evalkit lock`. If earlier results are still "
            f"comparable, run {amend}."
        )
    return Finding("lock", kind, new.id, origin, problem, fix)


def _describe_removal(old: LockEntry, origin: Origin, suite: str) -> Finding:
    problem = f"The lock has {old.label}, which has vanished from suite {suite!r}."
    fix = "Register it again or, if it was removed on purpose, run `evalkit lock`."
    return Finding("lock", "vanished", old.id, origin, problem, fix)
