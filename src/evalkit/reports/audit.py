"""An audit and a lock file's changes as terminal text."""

from collections import Counter
from collections.abc import Iterable, Sequence

from evalkit._utils.text import escape_for_terminal, format_count
from evalkit.audit.result import (
    Audit,
    Finding,
    GraderProof,
    GraderStrength,
    Mutant,
    Proof,
    format_names,
    format_path,
)
from evalkit.reports.styles import apply_style, format_columns, format_single_line
lazy from evalkit.audit.lock import LockResult

_MAX_LINES = 30
_MAX_LINE_LENGTH = 1_000
_MAX_WEAK_GRADERS = 2
_MAX_BRITTLE_LINES = 5
_PROOF_COLUMNS = (Proof.EXAMPLE, Proof.DERIVED, Proof.JUDGE_ONLY, Proof.NONE)


def render_audit(
    audit: Audit,
    *,
    verbose: bool = False,
    show_strength: bool = False,
    taxonomy: Sequence[str] = (),
) -> str:
    """Render every finding. The other lists are truncated unless `verbose`.

    The mutation results are omitted if code could improve none of them, unless `verbose` or
    `show_strength`. `taxonomy` has the names of the dimensions that a suite could cover.
    """
    is_improvable = any(not mutant.needs_judge for mutant in audit.surviving_mutants)
    show_strength = show_strength or verbose or is_improvable or bool(audit.brittle_mutants)
    blocks = [
        _render_grader_table(audit.graders, verbose),
        _render_section(
            "Not proven here (see `evalkit calibrate`)", _list_judge_only_notes(audit), verbose
        ),
        _render_section("Not covered", audit.notes, verbose),
        _render_unkilled_mutants(audit, verbose) if show_strength else [],
        _render_brittle_graders(audit.brittle_mutants, verbose),
        *map(_render_finding, audit.findings),
        _render_strength(audit, taxonomy) if show_strength and audit.strengths else [],
        _render_summary(audit),
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def render_findings(findings: Iterable[Finding]) -> str:
    return "\n\n".join("\n".join(_render_finding(finding)) for finding in findings)


def render_lock_changes(lock_result: LockResult, *, verbose: bool = False) -> str:
    # Additions come last, because the other changes need review.
    changes = sorted(lock_result.changes, key=lambda change: change[0] == "added")
    state = format_count(len(changes), "change") if changes else "no change"
    blocks = [
        _truncate_lines(
            [f"{verb:<8}{format_single_line(name)}" for verb, name in changes], verbose
        ),
        _render_section("Not covered", lock_result.notes, verbose),
        [f"{format_single_line(format_path(lock_result.path))}: {lock_result.summary}, {state}."],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _render_finding(finding: Finding) -> list[str]:
    location = apply_style(
        format_single_line(f"{finding.file}:{finding.line}", _MAX_LINE_LENGTH), "bold"
    )
    problem = format_single_line(finding.problem, _MAX_LINE_LENGTH)
    return [
        f"{location}: {apply_style(finding.kind, 'failed')}: {problem}",
        f"  Fix: {format_single_line(finding.fix, _MAX_LINE_LENGTH)}",
    ]


def _render_grader_table(graders: Sequence[GraderProof], verbose: bool) -> list[str]:
    if not graders:
        return []
    ordered = sorted(graders, key=lambda g: not (g.fooled_by or Proof.NONE in g.checks.values()))
    header = ["Grader", "Proven", "By example", "Derived", "Judge only", "Unproven", "Impostors"]
    displayed = ordered if verbose else ordered[:_MAX_LINES]
    return [
        *format_columns(header, map(_build_grader_row, displayed)),
        *_render_omission(len(ordered) - len(displayed)),
    ]


def _build_grader_row(grader: GraderProof) -> list[str]:
    proofs = Counter(grader.checks.values())
    if grader.fooled_by:
        baseline_agents = apply_style(f"passed by {', '.join(grader.fooled_by)}", "failed")
    elif not grader.played:
        baseline_agents = apply_style("not played", "skipped")
    else:
        baseline_agents = (
            apply_style("judge needed", "undecided") if grader.left_to_judge else "stopped"
        )
    if grader.accepts:
        accepted = f"accepts {', '.join(grader.accepts)}"
        baseline_agents = (
            accepted if baseline_agents == "stopped" else f"{baseline_agents}; {accepted}"
        )
    return [
        format_single_line(grader.grader),
        f"{proofs[Proof.EXAMPLE] + proofs[Proof.DERIVED]} of {proofs.total()}",
        *(str(proofs[proof] or "-") for proof in _PROOF_COLUMNS),
        baseline_agents,
    ]


def _list_judge_only_notes(audit: Audit) -> list[str]:
    lines = []
    for grader in audit.graders:
        if names := [repr(n) for n, proof in grader.checks.items() if proof is Proof.JUDGE_ONLY]:
            lines.append(f"{grader.grader}: only a judge can settle {', '.join(names)}")
        if baseline_agents := ", ".join(grader.left_to_judge):
            lines.append(f"{grader.grader}: only a judge would stop {baseline_agents}")
    return lines


def _render_unkilled_mutants(audit: Audit, verbose: bool) -> list[str]:
    """List the weakest graders' mutants, except those that are findings."""
    reported = {f.subject for f in audit.findings if f.kind == "surviving-mutant"}
    weak = [s for s in audit.strengths if s.unkilled_mutants and s.grader not in reported]
    weak.sort(key=lambda strength: 1 if strength.score is None else strength.score)
    lines, omitted_count = [], sum(len(strength.unkilled_mutants) for strength in weak)
    for strength in weak if verbose else weak[:_MAX_WEAK_GRADERS]:
        mutants = strength.unkilled_mutants
        if not verbose:
            mutants = tuple({mutant.kind: mutant for mutant in mutants}.values())
        omitted_count -= len(mutants)
        lines += _render_grader_mutants(strength, mutants)
    if not verbose and (others := format_names(s.grader for s in weak[_MAX_WEAK_GRADERS:])):
        lines.append(f"  Also in {format_single_line(others, _MAX_LINE_LENGTH)}")
    title = apply_style("Surviving mutants (wrong behaviour that no code check fails):", "bold")
    return [title, *lines, *_render_omission(omitted_count)] if lines else []


def _render_grader_mutants(strength: GraderStrength, mutants: Sequence[Mutant]) -> list[str]:
    location = f"{format_path(strength.origin.file)}:{strength.origin.line}"
    kinds = f"{len(strength.killed_kinds)} of {format_count(len(strength.kinds), 'kind')}"
    lines = [
        f"  {format_single_line(f'{location}: {strength.grader}', _MAX_LINE_LENGTH)} kills {kinds}"
    ]
    for mutant in mutants:
        suffix = "" if mutant.source == "example" else f" ({mutant.case}, {mutant.source})"
        suffix += " (left to its judge)" if mutant.left_to_judge else ""
        lines.append(f"    {format_single_line(mutant.edit + suffix, _MAX_LINE_LENGTH)}")
        if mutant.is_scored:
            # `format_single_line` would collapse the spaces in the check's string literals.
            lines.append(f"      {escape_for_terminal(mutant.fix)}")
    return lines


def _render_brittle_graders(mutants: Sequence[Mutant], verbose: bool) -> list[str]:
    displayed = mutants if verbose else mutants[:_MAX_BRITTLE_LINES]
    lines = [
        f"{mutant.grader}: {mutant.killed_by!r} fails on: {mutant.edit}" for mutant in displayed
    ]
    section = _render_section("Brittle graders (they fail a harmless edit)", lines, verbose)
    return [*section, *_render_omission(len(mutants) - len(displayed))]


def _render_strength(audit: Audit, taxonomy: Sequence[str]) -> list[str]:
    killed_count = sum(len(strength.killed_kinds) for strength in audit.strengths)
    kind_count = sum(len(strength.kinds) for strength in audit.strengths)
    strength = f"{100 * killed_count // kind_count}%" if kind_count else "not measured"
    judged = f"; {len(audit.judged_mutants):,} left to a judge" if audit.judged_mutants else ""
    covered = audit.dimensions_covered
    names = f" ({format_single_line(format_names(covered), _MAX_LINE_LENGTH)})" if covered else ""
    return [
        f"Grader strength: {strength} ({killed_count:,} of "
        f"{format_count(kind_count, 'mutant kind')} killed{judged}).",
        f"Dimensions covered: {len(covered)} of {len({*taxonomy, *covered})}{names}.",
    ]


def _render_summary(audit: Audit) -> list[str]:
    finding_counts = Counter(finding.audit for finding in audit.findings)
    lines = []
    for name, covered in audit.covered.items():
        state = (
            apply_style(format_count(finding_counts[name], "finding"), "failed")
            if finding_counts[name]
            else "ok"
        )
        lines.append(f"{name:<9}{format_single_line(covered)}: {state}")
    if audit.graders:
        (proven, check_count), proofs = audit.mutation_score, audit.proofs
        lines.append(
            f"Mutation score: {proven:,} of {format_count(check_count, 'check')} proven "
            f"({proofs[Proof.EXAMPLE]:,} by example, {proofs[Proof.DERIVED]:,} derived)."
        )
    if audit.passed:
        return [*lines, apply_style("No findings.", "passed")]
    return [*lines, apply_style(f"{format_count(len(audit.findings), 'finding')}.", "failed")]


def _render_section(title: str, lines: Sequence[str], verbose: bool) -> list[str]:
    displayed = _truncate_lines(
        [format_single_line(line, _MAX_LINE_LENGTH) for line in lines], verbose
    )
    return [apply_style(f"{title}:", "bold"), *(f"  {line}" for line in displayed)] if lines else []


def _truncate_lines(lines: list[str], verbose: bool) -> list[str]:
    return lines if verbose else [*lines[:_MAX_LINES], *_render_omission(len(lines) - _MAX_LINES)]


def _render_omission(omitted_count: int) -> list[str]:
    return (
        [apply_style(f"... and {omitted_count:,} more; --verbose shows all", "dim")]
        if omitted_count > 0
        else []
    )
