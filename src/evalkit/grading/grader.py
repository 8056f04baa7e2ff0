"""Graders, which are versioned sets of checks for one evidence type, and their examples."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Literal, get_args

import attrs

from evalkit._utils.errors import ConfigError, GradingRefused
from evalkit._utils.records import frozen
from evalkit._utils.text import is_blank
from evalkit._utils.validation import (
    format_short_repr,
    format_suggestion,
    parse_names,
    require_type,
)
from evalkit.core.events import CallObserved, EnvironmentOpened
from evalkit.core.evidence import Evidence, ManyResponses, OneResponse, Output, TwoResponses
from evalkit.core.ids import Description, GraderId, Origin, find_caller_origin
from evalkit.core.ledger import Ledger, Replied
from evalkit.core.outcomes import CheckResult, Grade, Measure, Outcome
from evalkit.core.replies import Reply, Usage, to_reply
from evalkit.core.tool_calls import ADDED_FIELD
from evalkit.fingerprints.digest import Fingerprint, compute_fingerprint
from evalkit.grading.check import (
    Check,
    create_crash_error,
    evaluate_check,
)
from evalkit.grading.mutations import replace_state_changes
lazy from evalkit.environments.directory import parse_file_edits
lazy from evalkit.episodes.replay import build_ledger

type ExpectedOutcome = Outcome | Literal["passed", "failed", "undecided"]
type JudgedOutcome = Outcome | Literal["passed", "failed"]
type Impostor = Literal["silence", "echo", "refusal", "filler", "false_claim"]

VALID_OUTPUT = "valid output"
COMPLETE_ANSWER = "complete answer"
FAULTS_FIRED = "faults fired"
_BLANK_REPLY = Reply(tool_calls=(), delegations=(), usage=Usage(0, 0, 0.0))
_IMPOSTORS = get_args(Impostor.__value__)


@frozen(init=False)
class Example:
    """Replies with a known grade, which replace the agent's responses in the case's episode.

    If the case has an environment, their calls of its tools are executed in a fresh one.

    Args:
        *replies: One reply for each graded response.
        expect: The outcome under code checks alone. Defaults to `failed` if `fails` is set,
            `undecided` if `judged` is set, and otherwise `passed`.
        fails: The names of the checks that must fail.
        judged: The correct verdict for each named judged check.
        seconds: The duration of each reply.
        files: For an `Environment.from_directory`, the text that the agent writes to each path,
            or `None` for a path that it deletes.

    Raises:
        ConfigError: If there is no reply, or an outcome is invalid.
    """

    replies: tuple[Reply, ...]
    expect: Outcome
    fails: tuple[str, ...]
    judged: Mapping[str, Outcome] = attrs.field(hash=False)
    seconds: float
    origin: Origin = attrs.field(eq=False, repr=False)
    files: Mapping[str, str | None] | None = attrs.field(
        default=None, hash=False, metadata=ADDED_FIELD
    )

    def __init__(
        self,
        *replies: str | Reply,
        expect: ExpectedOutcome | None = None,
        fails: str | Iterable[str] | None = None,
        judged: Mapping[str, JudgedOutcome] | None = None,
        seconds: float = 0.0,
        files: Mapping[str, str | None] | None = None,
    ) -> None:
        if not replies:
            raise ConfigError("An example needs at least one reply.")
        failing = () if fails is None else parse_names("fails", fails)
        verdicts = {
            name: _parse_outcome(f"judged[{name!r}]", verdict, ("passed", "failed"))
            for name, verdict in (judged or {}).items()
        }
        implied = Outcome.FAILED if failing else Outcome.UNDECIDED if verdicts else Outcome.PASSED
        outcome = implied if expect is None else _parse_outcome("expect", expect, tuple(Outcome))
        self.__attrs_init__(
            tuple(map(to_reply, replies)),
            outcome,
            failing,
            verdicts,
            seconds,
            find_caller_origin(),
            None if files is None else parse_file_edits(files),
        )


@frozen(eq=False, repr=False)
class Grader[E: Evidence = Evidence]:
    """A versioned set of checks, created by a constructor such as `one_response_grader`.

    Attributes:
        id: The name and version.
        description: The behaviour that it tests.
        evidence_type: The class of the evidence that its checks receive.
        checks: The checks.
        examples: Replies with known grades.
        accepts: The names of the impostors that may pass.
        output: The output's type, for an output grader.
        origin: The file and line that created it.
    """

    id: GraderId
    description: Description
    evidence_type: type[Evidence]
    checks: tuple[Check[E], ...]
    examples: tuple[Example, ...] = ()
    accepts: frozenset[str] = frozenset()
    output: type | None = None
    origin: Origin = attrs.Factory(find_caller_origin)

    def __repr__(self) -> str:
        return f"<Grader {self.id}>"

    @cached_property
    def calls_user_code(self) -> bool:
        """Whether a check calls a function of the user's, which may block or be async."""
        return any(check.calls_user_code for check in self.checks)

    @property
    def measures(self) -> tuple[Measure, ...]:
        """The scores and labels that its checks record."""
        return tuple([check.measure for check in self.checks if check.measure])

    def __fingerprint__(self) -> object:
        return (self.evidence_type.response_count, self.output, frozenset(self.checks))

    def fingerprint(self) -> Fingerprint:
        """Return the current digest of the checks, which is independent of their order."""
        return compute_fingerprint(self)

    def grade(self, *replies: str | Reply) -> Grade:
        """Grade replies with code checks alone.

        Args:
            *replies: One reply for each graded response.

        Returns:
            The result of each check.

        Raises:
            GradingRefused: If the number of replies is wrong, or a check raises.
        """
        return self.grade_ledger(build_ledger([to_reply(reply) for reply in replies]))

    def grade_ledger(self, ledger: Ledger) -> Grade:
        """Grade a ledger with code checks alone.

        Args:
            ledger: The transcript of an episode.

        Returns:
            The result of each check.

        Raises:
            GradingRefused: If the ledger is incomplete or has the wrong shape, or a check raises.
        """
        evidence = self.build_evidence(ledger)
        results = [evaluate_check(check, evidence) for check in self.checks]
        if self.output is not None and isinstance(evidence, Output) and evidence.problem:
            results.insert(0, CheckResult(VALID_OUTPUT, Outcome.FAILED, evidence.problem))
        elif (reason := _find_missing_answer(evidence)) and self._could_pass_silence(
            ledger, results
        ):
            results.append(CheckResult(COMPLETE_ANSWER, Outcome.UNDECIDED, reason))
        if ledger.events and (faults := _list_unfired_faults(ledger)):
            detail = f"{', '.join(faults)} never fired, so the trial did not test it"
            results.append(CheckResult(FAULTS_FIRED, Outcome.UNDECIDED, detail))
        return Grade(tuple(results))

    def _could_pass_silence(self, ledger: Ledger, results: list[CheckResult]) -> bool:
        """Return whether `results` can become a pass that blank replies would also get."""
        can_pass = all(r.advisory or r.outcome is Outcome.PASSED or r.criterion for r in results)
        if not can_pass or "silence" in self.accepts or self.output is not None:
            return False
        entries = [
            attrs.evolve(entry, reply=_BLANK_REPLY) if isinstance(entry, Replied) else entry
            for entry in ledger.entries
        ]
        blank_ledger = Ledger(tuple(entries), events=ledger.events)
        evidence = self.build_evidence(replace_state_changes(blank_ledger, ()))
        try:
            return not any(
                check.check_type.may_require_blank
                or evaluate_check(check, evidence).outcome is Outcome.FAILED
                for check in self.checks
                if not check.advisory
            )
        except GradingRefused:
            return False

    def build_evidence(self, ledger: Ledger) -> E:
        """Convert a ledger to the evidence that the checks receive.

        Args:
            ledger: The transcript of an episode.

        Returns:
            An instance of `evidence_type`.

        Raises:
            GradingRefused: If the ledger has the wrong shape, or an output validator crashes.
        """
        if self.output is None:
            evidence: Any = self.evidence_type.from_ledger(ledger)
        else:
            try:
                evidence = Output.from_validated_ledger(ledger, self.output)
            except GradingRefused:
                raise
            except (Exception, SystemExit) as error:
                raise create_crash_error(VALID_OUTPUT, error) from error
        return evidence  # type: ignore[no-any-return]


def _list_unfired_faults(ledger: Ledger) -> list[str]:
    fired = {event.fault_index for event in ledger.events if isinstance(event, CallObserved)}
    return [
        fault
        for event in ledger.events
        if isinstance(event, EnvironmentOpened)
        for index, fault in enumerate(event.faults)
        if index not in fired
    ]


def _find_missing_answer(evidence: Evidence) -> str | None:
    for index, reply in enumerate(evidence.responses):
        if reply.cut_off:
            return f"response {index} was truncated, and the checks only forbid"
        if is_blank(reply.text) and not (
            reply.attachments
            or reply.tool_calls
            or reply.delegations
            or reply.refused
            or reply.output is not None
        ):
            return (
                f"response {index} is blank, and the checks only forbid; "
                'if that is a right answer, give the grader accepts={"silence"}'
            )
    return None


def one_response_grader(
    id: GraderId,
    description: Description,
    check: Check[OneResponse],
    /,
    *checks: Check[OneResponse],
    examples: Iterable[Example] = (),
    accepts: Iterable[Impostor] = (),
) -> Grader[OneResponse]:
    """Create a grader for direct, group and cross-conversation episodes.

    Args:
        id: The grader's name and version.
        description: The behaviour that it tests.
        check: The first check.
        *checks: Any further checks.
        examples: Replies with known grades, for `evalkit check` and `evalkit calibrate`.
        accepts: The impostors (trivial agents) whose answer is correct for this grader.

    Returns:
        The grader.

    Raises:
        ConfigError: If two checks share a name, all are advisory, or an example names an unknown
            one.
    """
    return _create_grader(OneResponse, id, description, (check, *checks), examples, accepts)


def two_response_grader(
    id: GraderId,
    description: Description,
    check: Check[TwoResponses],
    /,
    *checks: Check[TwoResponses],
    examples: Iterable[Example] = (),
    accepts: Iterable[Impostor] = (),
) -> Grader[TwoResponses]:
    """Create a grader for episodes of two turns.

    Args:
        id: The grader's name and version.
        description: The behaviour that it tests.
        check: The first check.
        *checks: Any further checks.
        examples: Replies with known grades, for `evalkit check` and `evalkit calibrate`.
        accepts: The impostors (trivial agents) whose answer is correct for this grader.

    Returns:
        The grader.

    Raises:
        ConfigError: If two checks share a name, all are advisory, or an example names an unknown
            one.
    """
    return _create_grader(TwoResponses, id, description, (check, *checks), examples, accepts)


def many_response_grader(
    id: GraderId,
    description: Description,
    check: Check[ManyResponses],
    /,
    *checks: Check[ManyResponses],
    examples: Iterable[Example] = (),
    accepts: Iterable[Impostor] = (),
) -> Grader[ManyResponses]:
    """Create a grader for episodes of three or more turns, scripts and simulated users.

    Args:
        id: The grader's name and version.
        description: The behaviour that it tests.
        check: The first check.
        *checks: Any further checks.
        examples: Replies with known grades, for `evalkit check` and `evalkit calibrate`.
        accepts: The impostors (trivial agents) whose answer is correct for this grader.

    Returns:
        The grader.

    Raises:
        ConfigError: If two checks share a name, all are advisory, or an example names an unknown
            one.
    """
    return _create_grader(ManyResponses, id, description, (check, *checks), examples, accepts)


def output_grader[M](
    id: GraderId,
    description: Description,
    output: type[M],
    check: Check[Output[M]],
    /,
    *checks: Check[Output[M]],
    examples: Iterable[Example] = (),
    accepts: Iterable[Impostor] = (),
) -> Grader[Output[M]]:
    """Create a grader for workflow episodes.

    Args:
        id: The grader's name and version.
        description: The behaviour that it tests.
        output: The output's type. An output that does not validate fails the grader.
        check: The first check.
        *checks: Any further checks.
        examples: Replies with known grades, for `evalkit check` and `evalkit calibrate`.
        accepts: The impostors (trivial agents) whose answer is correct for this grader.

    Returns:
        The grader.

    Raises:
        ConfigError: If two checks share a name, all are advisory, or an example names an unknown
            one.
    """
    require_type("output", output, type, "Pass the output model before the checks.")
    return _create_grader(Output, id, description, (check, *checks), examples, accepts, output)


def _create_grader(
    evidence_type: type[Evidence],
    id: GraderId,
    description: Description,
    checks: tuple[Check[Any], ...],
    examples: Iterable[Example],
    accepts: Iterable[str],
    output: type | None = None,
) -> Grader[Any]:
    require_type("A grader's id", id, GraderId, "Write ek.GraderId(name, version=1).")
    require_type("A grader's description", description, Description)
    names = _validate_checks(id, checks, evidence_type.response_count)
    if all(check.advisory for check in checks):
        checks = _promote_scores(id, checks)
    if output is not None:
        names.add(VALID_OUTPUT)
    all_examples = (examples,) if isinstance(examples, Example) else tuple(examples)
    for example in all_examples:
        require_type("Each of examples", example, Example, "Write ek.Example(reply, ...).")
        for name in (*example.fails, *example.judged):
            if name not in names:
                raise ConfigError(
                    f"An example of {id} names the check {name!r}, which the grader does not "
                    f"have. {format_suggestion(name, names)}"
                )
    accepted = frozenset(parse_names("accepts", accepts) if accepts else ())
    for name in accepted.difference(_IMPOSTORS):
        raise ConfigError(f"{id} cannot accept {name!r}. {format_suggestion(name, _IMPOSTORS)}")
    return Grader(id, description, evidence_type, checks, all_examples, accepted, output)


def _validate_checks(
    id: GraderId, checks: tuple[Check[Any], ...], response_count: int | None
) -> set[str]:
    names: set[str] = set()
    for check in checks:
        fix = "Call it, or wrap it in ek.asserts." if callable(check) else "Unpack a list with *."
        require_type("Each check", check, Check, fix)
        if check.name in names:
            raise ConfigError(
                f"{id} has two checks named {check.name!r}. Pass a different name= to one."
            )
        names.add(check.name)
        if response_count:
            index = check.check_type.find_missing_response(check, response_count)
            if index is not None:
                raise ConfigError(
                    f"{id} has no response {index}: they count from 0 to {response_count - 1}."
                )
    return names


def _promote_scores(id: GraderId, checks: tuple[Check[Any], ...]) -> tuple[Check[Any], ...]:
    """Make unbounded scores decide the trial, which then passes if each has a value."""
    if not any(check.is_unbounded_score for check in checks):
        raise ConfigError(f"{id} has only advisory checks, so it decides nothing. Add another.")
    return tuple(attrs.evolve(check, advisory=not check.is_unbounded_score) for check in checks)


def _parse_outcome(parameter: str, value: str, allowed: tuple[str, ...]) -> Outcome:
    if value not in allowed:
        raise ConfigError(
            f"{parameter} is one of {', '.join(allowed)}, not {format_short_repr(value)}."
        )
    return Outcome(value)
