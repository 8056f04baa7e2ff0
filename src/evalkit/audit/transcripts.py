"""The passing transcripts that mutation testing edits, and what they show about a suite's tools."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

from evalkit._utils.errors import ConfigError
from evalkit._utils.records import frozen
from evalkit.audit.examples import fill_uncaptured_fields
from evalkit.core.events import StateCaptured
from evalkit.core.ids import Origin
from evalkit.core.ledger import Ledger, Replied
from evalkit.core.outcomes import Status
from evalkit.core.replies import Reply
from evalkit.core.state import StateChange
from evalkit.core.tool_calls import CallStatus, ToolCall
from evalkit.grading.check import Check
from evalkit.grading.mutations import replace_state_changes
from evalkit.results.run import Run
from evalkit.suites.case import Case
from evalkit.suites.replay import replay_state_changes
from evalkit.suites.suite import Suite
lazy from evalkit.runner.jobs import build_case_records
lazy from evalkit.runner.resumption import describe_episode_change

INJECTED_ERROR = "The call failed before it had any effect."

_READ_VERB = re.compile(
    r"\b(browse|calculate|check(?! (in|out))|count|describe|fetch|find|get|inspect|list|load|look"
    r"|lookup|query|read|retrieve|search|show|verify|view)\b"
)
_WRITE_VERB = re.compile(r"\b(add|cancel|create|delete|remove|send|set|update|write)\b")
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_IDENTIFIER = re.compile(r"[\w.+-]+@[\w.-]+\w|\b(?=[\w-]*\d)\w[\w-]+\w")
_MAX_SEARCHED_TRANSCRIPTS = 50


@frozen(eq=False)
class Transcript:
    """The ledger of a passing example or trial.

    Attributes:
        recorded_ledger: The ledger as it was recorded.
        source: `example`, or the name of the trial.
        origin: The location of the example, or of the trial's case.
    """

    case: Case[Any]
    recorded_ledger: Ledger
    source: str
    origin: Origin

    @cached_property
    def ledger(self) -> Ledger:
        """The ledger in which uncaptured evidence is empty, so that it can be edited."""
        return fill_uncaptured_fields(self.recorded_ledger)

    @cached_property
    def responses(self) -> dict[int, Reply]:
        """The graded responses, by ledger index."""
        return {
            index: entry.reply
            for index, entry in enumerate(self.ledger.entries)
            if isinstance(entry, Replied) and entry.graded and entry.addressed
        }

    @cached_property
    def calls(self) -> list[ToolCall]:
        """The calls of the graded responses."""
        return [call for reply in self.responses.values() for call in reply.tool_calls or ()]

    @cached_property
    def state(self) -> StateCaptured | None:
        """The captured state, if it is complete."""
        events = self.recorded_ledger.events
        return next((e for e in events if isinstance(e, StateCaptured) and not e.gap), None)

    @cached_property
    def text(self) -> str:
        """The text of every message, and the arguments and result of every call."""
        parts = [entry.text for entry in self.ledger.entries]
        return " ".join([*parts, *(f"{call.arguments} {call.result}" for call in self.calls)])

    @cached_property
    def replayed_changes(self) -> tuple[StateChange, ...] | None:
        """The state changes of a second execution of its calls, or `None` if they are unknown."""
        return self.replay_calls(self.ledger)

    def replay_calls(self, ledger: Ledger) -> tuple[StateChange, ...] | None:
        """Return the state changes that the calls of `ledger` make, or `None` if unknown."""
        # Edited calls must not reach a real service.
        if self.state is None or self.case.opt_in or self.case.needs:
            return None
        calls = [
            call
            for entry in ledger.entries
            if isinstance(entry, Replied)
            for call in entry.reply.tool_calls or ()
            if call.status in (CallStatus.EXECUTED, CallStatus.FAILED)
            and call.result != INJECTED_ERROR
        ]
        return replay_state_changes(self.case, calls)

    def replace_call_changes(self, ledger: Ledger, changes: Sequence[StateChange]) -> Ledger:
        """Return `ledger` with `changes`, and the recorded changes that no call made."""
        paths = {change.path for change in (*(self.replayed_changes or ()), *changes)}
        recorded = self.state.changes if self.state else ()
        direct = [change for change in recorded if not change.tool and change.path not in paths]
        return replace_state_changes(ledger, (*direct, *changes))


def read_passing_trials(run: Run, suite: Suite) -> tuple[list[Transcript], int]:
    """Return the distinct passing trials of `run`, and the number whose case has changed since.

    Raises:
        ConfigError: If `run` has no transcripts, or no passing trial of a current case.
    """
    if not run.info.transcripts:
        raise ConfigError(f"Run {run.id} was exported without transcripts, so it has no evidence.")
    trials = [trial for trial in run.trials if trial.status is Status.PASSED]
    keys = {trial.case.id.key for trial in trials}
    cases = {case.id.key: case for case in suite.cases if case.id.key in keys}
    records = {record.id.key: record for record in build_case_records(cases.values())}
    transcripts: dict[tuple[str, str], Transcript] = {}
    stale_count = 0
    for trial in trials:
        key = trial.case.id.key
        if key not in records or describe_episode_change(trial.case, records[key]):
            stale_count += 1
            continue
        ledger, case = trial.ledger, cases[key]
        content = [
            (reply.text, reply.output, [(c.name, c.arguments, c.status) for c in calls])
            for reply in ledger.responses
            for calls in [reply.tool_calls or ()]
        ]
        source = f"trial {trial.repeat} on {trial.target}"
        transcripts.setdefault((key, repr(content)), Transcript(case, ledger, source, case.origin))
    if not transcripts:
        raise ConfigError(
            f"Run {run.id} has no passing trial of a current case of suite {suite.name!r}, so "
            "there is nothing to mutate. Run the suite again, or omit --run."
        )
    return list(transcripts.values()), stale_count


class Corpus:
    """The tools and the data of a suite's transcripts, from which edits take their values.

    Args:
        transcripts: The passing transcripts.
        write_tools: The tools with side effects, or `None` to infer them.

    Attributes:
        sample_calls: One call of each tool that a transcript or a check names.
        observed_writes: The tools to which a state change is attributed.
    """

    def __init__(
        self, transcripts: Sequence[Transcript], write_tools: Collection[str] | None
    ) -> None:
        self._declared_writes = write_tools
        self._transcripts = list({item.case: item for item in transcripts}.values())
        self.sample_calls: dict[str, ToolCall] = {}
        self.observed_writes: set[str] = set()
        self._observed_reads: set[str] = set()
        for transcript in transcripts:
            for call in transcript.calls:
                if call.name not in self.sample_calls:
                    self.sample_calls[call.name] = ToolCall(call.name, call.arguments)
            if transcript.state and transcript.case.environment:
                tools = {change.tool for change in transcript.state.changes}
                self.observed_writes.update(filter(None, tools))
                if None not in tools:
                    executed = {c.name for c in transcript.calls if c.status is CallStatus.EXECUTED}
                    self._observed_reads |= executed & {*transcript.case.environment.compiled_tools}
        checks = (check for item in self._transcripts for check in item.case.grader.checks)
        for name in (*(write_tools or ()), *iterate_tools(checks)):
            if name not in self.sample_calls:
                self.sample_calls[name] = ToolCall(name)
        self.write_tools = [name for name in self.sample_calls if self.is_write(name)]
        self.read_tools = [name for name in self.sample_calls if not self.is_write(name)]

    @property
    def infers_writes(self) -> bool:
        """Whether the suite's owner did not declare the write tools."""
        return self._declared_writes is None

    def is_write(self, tool: str) -> bool:
        """Return whether `tool` has side effects: as observed, as declared, or by its name."""
        if tool in self.observed_writes:
            return True
        if self._declared_writes is not None:
            return tool in self._declared_writes
        words = " ".join(_NAME_WORD.findall(tool)).lower()
        if _WRITE_VERB.search(words):
            return True
        return tool not in self._observed_reads and not _READ_VERB.search(words)

    def find_foreign_data(self, transcript: Transcript) -> str | None:
        """Return an identifier, or else a reply, that only another case's transcript contains."""
        own_text = transcript.text.casefold()
        others = (item for item in self._transcripts if item.case is not transcript.case)
        fallback = None
        for other in islice(others, _MAX_SEARCHED_TRANSCRIPTS):
            for identifier in _IDENTIFIER.findall(other.text):
                if identifier.casefold() not in own_text:
                    return str(identifier)
            reply_text = other.ledger.responses[-1].text.strip()
            # A reply that satisfies the same grader is no wrong answer.
            is_unrelated = other.case.grader.id != transcript.case.grader.id
            if not fallback and is_unrelated and reply_text.casefold() not in own_text:
                fallback = reply_text[:80]
        return fallback


def iterate_tools(checks: Iterable[Check[Any]]) -> Iterator[str]:
    """Yield the tool names that `checks` and their parts refer to."""
    for check in checks:
        yield from check.tools
        yield from iterate_tools(check.parts)
