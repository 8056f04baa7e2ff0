"""Reports of a hardening result: terminal text, an HTML page and JSON."""

import json
import os
import textwrap
from collections import Counter

import attrs

from evalkit._utils.atomic_write import write_text_atomically
from evalkit._utils.json_value import to_json_value
from evalkit._utils.text import format_count, truncate_text
from evalkit.audit.result import format_path
from evalkit.harden.coverage import Coverage
from evalkit.harden.result import Hardening, Round
from evalkit.harden.verdict import format_score
from evalkit.reports.blocks import (
    Block,
    BulletList,
    Heading,
    Paragraph,
    Styled,
    Table,
    Text,
    render_terminal,
)
lazy from evalkit.harden.page import render_page

JSON_FORMAT = 1

_MAX_TERMINAL_ITEMS = 10
_MAX_TERMINAL_NAMES = 50
_MAX_REASON_LENGTH = 400


def render_round(round: Round) -> str:
    """Return the progress line for a finished round."""
    return f"Round {round.number}: power {format_score(round.power.score)}, {round.summary}"


def render_hardening(result: Hardening) -> str:
    """Return the terminal report, which ends with the verdict."""
    return render_terminal(
        [
            _build_heading(result),
            _build_round_table(result),
            _build_dimension_table(result),
            *_build_case_lists(result),
            *_build_lists(result, _MAX_TERMINAL_ITEMS),
            Paragraph(_list_notes(result)),
            Paragraph([_format_verdict(result)]),
        ]
    )


def write_html(result: Hardening, path: str | os.PathLike[str]) -> None:
    """Write the report as one HTML page that has no script and loads no other resource.

    Args:
        result: The return value of `harden`.
        path: The output file. Missing directories are created.

    Raises:
        ConfigError: `path` cannot be written.
    """
    write_text_atomically(
        path, render_page(result, _list_notes(result), _build_lists(result, None))
    )


def write_json(result: Hardening, path: str | os.PathLike[str]) -> None:
    """Write the result as JSON.

    Args:
        result: The return value of `harden`.
        path: The output file. Missing directories are created.

    Raises:
        ConfigError: `path` cannot be written.
    """
    rounds = [
        attrs.asdict(round) | {"power": round.power.score, "pass_rate": round.pass_rate}
        for round in result.rounds
    ]
    property_names = ("verdict", "reason", "exit_code", "power", "pass_rate")
    content = {
        "format": JSON_FORMAT,
        **{name: getattr(result, name) for name in property_names},
        **attrs.asdict(result),
        "newly_proven": [coverage.dimension.name for coverage in result.newly_proven],
        "file": format_path(result.file),
        "rounds": rounds,
        "coverage": [*map(attrs.asdict, result.coverage)],
    }
    write_text_atomically(path, json.dumps(to_json_value(content), indent=2) + "\n")


def _build_heading(result: Hardening) -> Heading:
    weak_agents = f" (weak: {', '.join(result.weak)})" if result.weak else ""
    return Heading(f"Hardening {result.suite} for {result.target}{weak_agents}", level=1)


def _format_verdict(result: Hardening) -> Text:
    return [Styled(result.verdict, result.verdict.style), f": {result.reason}"]


def _build_round_table(result: Hardening) -> Table:
    header = ("Round", "Cases", "Power", "Pass rate", "Forged", "Dropped", "Run")
    return Table(header, [_build_round_row(round) for round in result.rounds])


def _build_round_row(round: Round) -> list[Text]:
    return [
        str(round.number),
        f"{round.cases:,}",
        format_score(round.power.score),
        f"{format_score(round.pass_rate)}% ({round.summary})",
        str(len(round.forged) or "-"),
        round.drops or "-",
        Styled(round.run or "-", "dim"),
    ]


def _build_dimension_table(result: Hardening) -> Table:
    header = ("Dimension", "Weight", "Cases", "Passed", "Proven by", "Evidence")
    return Table(header, [_build_dimension_row(result, item) for item in result.coverage])


def _build_dimension_row(result: Hardening, coverage: Coverage) -> list[Text]:
    if proof := coverage.proof:
        state = Styled(proof.case, "passed")
        evidence = proof.describe()
    else:
        state = Styled(f"blind: {coverage.blindness}", "undecided")
        evidence = coverage.detail if coverage.cases else ""
    dimension = coverage.dimension
    rate: Text = "-"
    if group := result.get_pass_rate(dimension.name):
        text = f"{group.passes}/{group.attempts}"
        rate = Styled(text, "failed") if group in result.failing_groups else text
    return [dimension.name, f"{dimension.weight:g}", f"{coverage.cases:,}", rate, state, evidence]


def _build_case_lists(result: Hardening) -> list[Block]:
    """Return the newly proven dimensions, and the cases that the target did not pass."""
    names = ", ".join(coverage.dimension.name for coverage in result.newly_proven)
    lines = textwrap.wrap(f"Blind before, and now proven: {names}." if names else "", 100)
    blocks: list[Block] = [Paragraph(lines)]
    problems = [case for case in result.cases if case.is_problem]
    if problems:
        blocks.append(
            Heading(f"{result.target} did not pass {format_count(len(problems), 'case')}")
        )
    for case in problems[:_MAX_TERMINAL_ITEMS]:
        status = str(case.status)
        note = " (recorded, not counted)" if case.is_recorded else ""
        details = [
            *([f"From {case.parent}: {case.change}"] if case.parent else []),
            *(f"{sender}: {text}" for sender, text in case.messages),
            case.reason,
        ]
        title: Text = [Styled(status, status), f" {case.name}{note}"]
        blocks.append(Paragraph([title], [truncate_text(d, _MAX_REASON_LENGTH) for d in details]))
    others = [f"{case.name} ({case.status})" for case in problems[_MAX_TERMINAL_ITEMS:]]
    blocks.append(BulletList(others, "Also", _MAX_TERMINAL_NAMES, ", in --html or --json"))
    return blocks


def _build_lists(result: Hardening, limit: int | None) -> list[BulletList]:
    """Return the dropped drafts and the model's output, with up to `limit` items each."""
    drop_counts = Counter(
        f"{drop.kind} ({drop.dimension}, {drop.author}): "
        + truncate_text(drop.problem, _MAX_REASON_LENGTH)
        for round in result.rounds
        for drop in round.dropped
    )
    blind_names = [blind_spot.dimension.name for blind_spot in result.blind_spots]
    items_by_title = {
        "Dropped drafts": [f"{count} x {reason}" for reason, count in drop_counts.most_common()],
        "Harder cases (model-written)": [
            f"{name}: {result.advice[name]}" for name in blind_names if name in result.advice
        ],
        "Dimensions for untagged cases (model-labelled, not counted)": [
            f"{suggestion.case}: {suggestion.dimension}" for suggestion in result.suggestions
        ],
    }
    hint = ", in --html or --json"
    return [BulletList(items, title, limit, hint) for title, items in items_by_title.items()]


def _list_notes(result: Hardening) -> list[str]:
    notes = []
    if result.stop is not None:
        notes.append(f"Stopped: {result.stop.message}")
    elif result.ending is not None and len(result.rounds) > 1:
        notes.append(f"The loop ended because {result.ending}.")
    if forged_count := sum(len(round.forged) for round in result.rounds):
        notes.append(
            f"Forged {format_count(forged_count, 'case')} into {format_path(result.file)}."
        )
    proofs = [coverage.proof for coverage in result.coverage if coverage.proof]
    if example_only_count := sum(not proof.passed_by for proof in proofs):
        notes.append(
            f"For {format_count(example_only_count, 'dimension')}, only an example passes the "
            "proving case, and no agent does. Review such a case: a wrong label fails every agent."
        )
    return [*notes, *result.notes]
