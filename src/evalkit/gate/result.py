"""The result of the gate, and its rendering for the terminal, JSON and Markdown."""

import json
from collections.abc import Iterator
from enum import StrEnum
from typing import Any

import attrs

from evalkit._utils.json_value import to_json_value
from evalkit._utils.records import frozen
from evalkit._utils.text import format_count, truncate_text
from evalkit.reports import blocks

FORMAT_VERSION = 1
# GitHub refuses a description of more than 65,536 characters.
_MAX_MARKDOWN_OUTPUT = 6_000
_MAX_NOTES = 60


class GateStatus(StrEnum):
    """The verdict. `needs_review` means that a stage still fails after the last revision."""

    PASSED = "passed"
    FAILED = "failed"
    UNDECIDED = "undecided"
    NEEDS_REVIEW = "needs_review"


class StageStatus(StrEnum):
    """A stage's outcome, or why it has none. `not_run` follows an earlier failure."""

    PASSED = "passed"
    FAILED = "failed"
    UNDECIDED = "undecided"
    OFF = "off"
    NO_COMMAND = "no_command"
    NOT_RUN = "not_run"


@frozen
class Stage:
    """One stage, or one of the `parts` of the evals stage.

    Attributes:
        summary: The reason for `status`, on one line.
        output: The output of `command`, or the details of a failure.
        notes: Information for a reviewer that does not affect `status`.
    """

    name: str
    status: StageStatus
    summary: str = ""
    command: str | None = None
    output: str = ""
    notes: tuple[str, ...] = ()
    parts: tuple[Stage, ...] = ()
    seconds: float = 0.0


@frozen
class Failure:
    """The input of `revise`. `check` is the stage, and `part` the suite within evals."""

    check: str
    part: str | None
    command: str | None
    output: str
    task: str
    attempt: int

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON data."""
        return attrs.asdict(self)


@frozen
class Handoff:
    """The result of `revise` or `on_pass`. `ok` is false if it failed or timed out."""

    ok: bool
    output: str
    seconds: float


@frozen
class Try:
    """One pass over the stages.

    Attributes:
        tree: The git tree id of the files that were checked.
        files: The number of changed files.
        lines: The number of added and removed lines.
        check_edits: The edited files that define the checks.
        revision: The result of the `revise` call that followed.
    """

    number: int
    tree: str
    files: int
    lines: int
    stages: tuple[Stage, ...]
    failed: Failure | None
    check_edits: tuple[str, ...]
    notes: tuple[str, ...]
    revision: Handoff | None = None

    @property
    def status(self) -> GateStatus:
        """`passed` requires a change, a passed stage, and no failed or undecided stage."""
        if self.failed:
            return GateStatus.FAILED
        statuses = {stage.status for stage in self.stages}
        is_decided = (
            self.files and StageStatus.PASSED in statuses and StageStatus.UNDECIDED not in statuses
        )
        return GateStatus.PASSED if is_decided else GateStatus.UNDECIDED

    def list_checks(self) -> list[tuple[str, Stage]]:
        """Return each stage with its label. The evals stage is replaced by its parts."""
        return [check for stage in self.stages for check in _label_parts(stage)]


@frozen
class GateResult:
    """The verdict and every try. `base` is the merge base's commit id."""

    status: GateStatus
    task: str
    base: str
    tries: tuple[Try, ...]
    notes: tuple[str, ...]
    on_pass: Handoff | None = None

    @property
    def failed(self) -> Failure | None:
        """The failure of the last try."""
        return self.tries[-1].failed

    @property
    def stages(self) -> dict[str, Stage]:
        """The last try's stages by name, and the parts of evals too."""
        stages = self.tries[-1].stages
        return {item.name: item for stage in stages for item in (stage, *stage.parts)}

    @property
    def exit_code(self) -> int:
        """0 if passed, 3 if undecided, else 1. It is 2 if it passed but `on_pass` failed."""
        if self.on_pass and not self.on_pass.ok:
            return 2
        return {GateStatus.PASSED: 0, GateStatus.UNDECIDED: 3}.get(self.status, 1)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON data that `--json` writes."""
        tries = [{"status": item.status, **attrs.asdict(item)} for item in self.tries]
        data: dict[str, Any] = to_json_value(
            {
                "format": "evalkit.gate",
                "format_version": FORMAT_VERSION,
                "status": self.status,
                "exit_code": self.exit_code,
                "task": self.task,
                "base": self.base,
                "failed": self.failed and self.failed.to_dict(),
                "notes": self.notes,
                "tries": tries,
                "on_pass": self.on_pass and attrs.asdict(self.on_pass),
            }
        )
        return data

    def to_json(self) -> str:
        """Return `to_dict()` as indented JSON."""
        return json.dumps(self.to_dict(), indent=2) + "\n"

    def to_markdown(self) -> str:
        """Return the description for a pull request."""
        return blocks.render_markdown(_build_markdown_blocks(self)) + "\n"


def format_progress(event: Stage | str) -> str:
    """Format a finished stage or a progress message for the terminal."""
    if isinstance(event, str):
        return blocks.render_terminal_line(event)
    lines = []
    for label, stage in _label_parts(event):
        command = stage.command and f"$ {stage.command}"
        detail = "  ".join(map(blocks.render_terminal_line, filter(None, (command, stage.summary))))
        label = blocks.render_terminal_line(label)
        lines.append(f"  {label:<18}  {_format_status(stage.status):<10}  {detail}".rstrip())
    return "\n".join(lines)


def format_summary(result: GateResult) -> str:
    """Format the outputs, notes and verdict that the terminal shows after the last stage."""
    last_try = result.tries[-1]
    handoffs = {"the agent": last_try.revision, "--on-pass": result.on_pass}
    outputs = _collect_outputs(last_try)
    outputs |= {name: handoff.output.rstrip() for name, handoff in handoffs.items() if handoff}
    code_blocks = [blocks.Code(text, f"Output of {name}:") for name, text in outputs.items()]
    lines = [*(f"Note: {note}" for note in _collect_notes(last_try)), _format_headline(result)]
    return "\n" + blocks.render_terminal([*code_blocks, blocks.Paragraph(lines)])


def _build_markdown_blocks(result: GateResult) -> Iterator[blocks.Block]:
    last_try = result.tries[-1]
    checks = last_try.list_checks()
    size = f"{format_count(last_try.files, 'file')} and {format_count(last_try.lines, 'line')}"
    yield blocks.Heading(f"Gate: {_format_status(result.status)}")
    headline = f"{_format_headline(result)} The change has {size}, since {result.base[:10]}."
    yield blocks.Paragraph([headline, [blocks.Styled("Task:", "bold"), f" {result.task}"]])
    rows = [(name, _format_status(s.status), s.command or "", s.summary) for name, s in checks]
    yield blocks.Table(("Check", "Result", "Command", "Detail"), rows)
    unchecked = [
        f"{name}: {_format_status(stage.status)}"
        for name, stage in checks
        if stage.status in (StageStatus.OFF, StageStatus.NO_COMMAND)
    ]
    yield blocks.BulletList(unchecked, "Not checked")
    yield blocks.BulletList([*_collect_notes(last_try), *result.notes], "Notes")
    earlier_failures = [
        f"Try {failure.attempt} failed at {failure.check}: {failure.output.splitlines()[0]}"
        for attempt in result.tries[:-1]
        if (failure := attempt.failed)
    ]
    yield blocks.BulletList(earlier_failures, "Earlier tries")
    for name, output in _collect_outputs(last_try).items():
        yield blocks.Code(truncate_text(output, _MAX_MARKDOWN_OUTPUT), f"Output of {name}")


def _label_parts(stage: Stage) -> list[tuple[str, Stage]]:
    return [(f"{stage.name}: {part.name}", part) for part in stage.parts] or [(stage.name, stage)]


def _format_status(status: str) -> str:
    return status.replace("_", " ")


def _format_headline(result: GateResult) -> str:
    last_try = result.tries[-1]
    after = f" after {format_count(len(result.tries), 'try')}" if len(result.tries) > 1 else ""
    if result.failed:
        label = ": ".join(filter(None, (result.failed.check, result.failed.part)))
        if result.status is GateStatus.NEEDS_REVIEW:
            return f"Needs review{after}: still failing at {label}."
        return f"Failed at {label}."
    if result.status is GateStatus.PASSED:
        return f"Passed{after}."
    undecided = [name for name, s in last_try.list_checks() if s.status is StageStatus.UNDECIDED]
    reason = ", ".join(undecided) or ("no check is on" if last_try.files else "there is no change")
    return f"Undecided{after}, so not passed: {reason}."


def _collect_notes(attempt: Try) -> list[str]:
    notes = [f"Edits a file that defines the checks: {edit}" for edit in attempt.check_edits]
    notes += [note for _, stage in attempt.list_checks() for note in stage.notes]
    if len(notes) > _MAX_NOTES:
        notes[_MAX_NOTES:] = [f"And {len(notes) - _MAX_NOTES:,} more, in the JSON result."]
    return [*notes, *attempt.notes]


def _collect_outputs(attempt: Try) -> dict[str, str]:
    return {
        name: stage.output.rstrip().replace("\r\n", "\n")
        for name, stage in attempt.list_checks()
        if stage.status in (StageStatus.FAILED, StageStatus.UNDECIDED)
    }
