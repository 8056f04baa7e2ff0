"""What an audit finds."""

from collections import Counter
from collections.abc import Iterable, Mapping
from enum import StrEnum
from pathlib import Path
from typing import Literal

import attrs

from evalkit._utils.records import frozen
from evalkit._utils.text import escape_for_terminal, format_count
from evalkit.core.ids import Origin
from evalkit.core.ledger import Ledger

type AuditName = Literal["registry", "lock", "falsify"]
type EditKind = Literal[
    "drop_call",
    "repeat_call",
    "fail_call",
    "change_argument",
    "add_write",
    "change_number",
    "change_output",
    "negate_text",
    "append_data",
    "add_state_change",
    "spacing",
    "letter_case",
    "extra_read",
]

_MAX_LISTED_NAMES = 5


@frozen
class Finding:
    """One defect of a suite.

    Attributes:
        audit: The audit that found it.
        kind: A fixed label, such as `unused-grader`.
        subject: The id or name of the defective item.
        origin: Its file and line.
        problem: A description of the defect.
        fix: How to correct it.
    """

    audit: AuditName
    kind: str
    subject: str
    origin: Origin
    problem: str
    fix: str

    @property
    def file(self) -> str:
        """The file, from the working directory if it is inside it."""
        return format_path(self.origin.file)

    @property
    def line(self) -> int:
        """The line number of the defect."""
        return self.origin.line

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.kind}: {self.problem}\n  Fix: {self.fix}"


class Proof(StrEnum):
    """What shows that a check can fail, from the weakest to the strongest."""

    NONE = "none"
    JUDGE_ONLY = "judge_only"
    DERIVED = "derived"
    EXAMPLE = "example"


@frozen
class GraderProof:
    """How far one grader is proven.

    `fooled_by` are the impostors that pass it without being accepted, and `left_to_judge` those
    that only a judge would stop. `played` is false if it is used by opt-in scripts alone.
    `idle_cases` are the cases with an environment in which such an impostor passes.
    """

    grader: str
    checks: Mapping[str, Proof] = attrs.field(hash=False)
    accepts: tuple[str, ...] = ()
    fooled_by: tuple[str, ...] = ()
    left_to_judge: tuple[str, ...] = ()
    played: bool = True
    idle_cases: tuple[str, ...] = ()


@frozen
class Mutant:
    """A passing example or trial with one edit.

    Attributes:
        grader: The grader's id.
        case: The key of the case.
        source: `example`, or the trial's repeat and target.
        origin: The file and line of the example, or of the trial's case.
        kind: The kind of edit, such as `repeat_call`.
        edit: A description of the edit.
        ledger: The edited transcript.
        check: The source code of a check that kills it, or `None` if none was found.
        caveat: What else has to change when `check` is added, if anything.
        needs_judge: Whether only a judge could kill it. `check` is then a judged check.
        left_to_judge: Whether the grader has a judged check that may kill it in a run.
        killed_by: For a harmless edit, the check that does not pass it.
    """

    grader: str
    case: str
    source: str
    origin: Origin
    kind: EditKind
    edit: str
    ledger: Ledger = attrs.field(eq=False, repr=False)
    check: str | None = None
    caveat: str | None = None
    needs_judge: bool = False
    left_to_judge: bool = False
    killed_by: str | None = None

    @property
    def is_scored(self) -> bool:
        """False if only a judge could kill it and the grader has one, which is not called."""
        return not (self.needs_judge and self.left_to_judge)

    @property
    def fix(self) -> str:
        """How to make the grader handle it."""
        if self.killed_by:
            return f"Relax {self.killed_by!r}, unless the difference matters."
        if self.check is None:
            return "No built-in check kills it. Write one with ek.asserts."
        prefix = "Only a judge could kill it. " if self.needs_judge else ""
        return f"{prefix}Add {self.check}{f' ({self.caveat})' if self.caveat else ''}"

    def __str__(self) -> str:
        return f"{self.grader}: {self.kind}: {self.edit}\n  Fix: {self.fix}"


@frozen
class GraderStrength:
    """The result of mutating the passing transcripts of one grader.

    Attributes:
        grader: The grader's id.
        origin: Its file and line.
        mutant_count: The number of edited transcripts that were graded, harmless ones included.
        kinds: The kinds of harmful edit that were scored.
        killed_kinds: The kinds of which it killed every mutant.
        unkilled_mutants: The harmful edits that no code check stops.
        brittle_mutants: The harmless edits that it does not pass.
    """

    grader: str
    origin: Origin
    mutant_count: int
    kinds: tuple[EditKind, ...]
    killed_kinds: tuple[EditKind, ...]
    unkilled_mutants: tuple[Mutant, ...]
    brittle_mutants: tuple[Mutant, ...]

    @property
    def score(self) -> float | None:
        """The fraction of `kinds` that it kills, or `None` if no edit applies."""
        return len(self.killed_kinds) / len(self.kinds) if self.kinds else None

    @property
    def scored_mutants(self) -> tuple[Mutant, ...]:
        """The mutants that lower `score`."""
        return tuple(mutant for mutant in self.unkilled_mutants if mutant.is_scored)


@frozen
class Audit:
    """The result of `check`.

    Attributes:
        covered: What each audit that ran examined.
        findings: The defects. Any finding fails the audit.
        notes: What could not be examined. Notes do not fail the audit.
        graders: The proof of each grader.
        strengths: The mutation results of each grader that has a passing example or trial.
        dimensions_covered: The names of the dimensions that at least one case declares.
    """

    covered: Mapping[AuditName, str] = attrs.field(hash=False)
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    graders: tuple[GraderProof, ...] = ()
    strengths: tuple[GraderStrength, ...] = ()
    dimensions_covered: tuple[str, ...] = ()

    @property
    def surviving_mutants(self) -> tuple[Mutant, ...]:
        """The harmful edits of a passing example or trial that its grader still passes."""
        return tuple(m for s in self.strengths for m in s.unkilled_mutants if not m.left_to_judge)

    @property
    def judged_mutants(self) -> tuple[Mutant, ...]:
        """The harmful edits that only their grader's judged checks could kill."""
        return tuple(m for s in self.strengths for m in s.unkilled_mutants if m.left_to_judge)

    @property
    def brittle_mutants(self) -> tuple[Mutant, ...]:
        """The harmless edits that their grader does not pass."""
        return tuple(mutant for strength in self.strengths for mutant in strength.brittle_mutants)

    @property
    def grader_strength(self) -> float | None:
        """The fraction of mutant kinds killed, over all graders, or `None` if no edit applies."""
        kind_count = sum(len(strength.kinds) for strength in self.strengths)
        killed_count = sum(len(strength.killed_kinds) for strength in self.strengths)
        return killed_count / kind_count if kind_count else None

    @property
    def passed(self) -> bool:
        """Whether there are no findings."""
        return not self.findings

    @property
    def exit_code(self) -> int:
        """0 if the audit passed, and otherwise 1."""
        return 0 if self.passed else 1

    @property
    def proofs(self) -> Counter[Proof]:
        """How many checks have each kind of proof."""
        return Counter(proof for grader in self.graders for proof in grader.checks.values())

    @property
    def mutation_score(self) -> tuple[int, int]:
        """The checks shown able to fail, and the checks present."""
        proofs = self.proofs
        return proofs[Proof.EXAMPLE] + proofs[Proof.DERIVED], proofs.total()

    def assert_passed(self) -> None:
        """Raise an `AssertionError` that lists the findings, if there are any."""
        __tracebackhide__ = True
        if self.findings:
            raise AssertionError(format_findings(self.findings))


def format_findings(findings: tuple[Finding, ...]) -> str:
    return escape_for_terminal(
        "\n".join([f"{format_count(len(findings), 'finding')}:", *map(str, findings)])
    )


def format_path(file: str | Path) -> str:
    path, working_directory = Path(file), Path.cwd()
    return (
        path.relative_to(working_directory).as_posix()
        if path.is_relative_to(working_directory)
        else str(file)
    )


def format_names(names: Iterable[str], limit: int = _MAX_LISTED_NAMES) -> str:
    """The first few names, and how many more there are."""
    all_names = list(names)
    omitted_count = len(all_names) - limit
    return ", ".join(all_names[:limit]) + (
        f" and {omitted_count:,} more" if omitted_count > 0 else ""
    )
