"""The evidence for power: each agent's stored results, and each case's examples."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any

from evalkit._utils.json_value import to_text
from evalkit.audit.baseline_agents import IMPOSTORS
from evalkit.audit.examples import (
    fill_uncaptured_fields,
    find_blocking_check,
    is_meant_to_pass,
    replay_example,
    try_grade,
)
from evalkit.core.capture import EvidenceKind
from evalkit.core.ledger import Replied, Sent
from evalkit.core.outcomes import Grade, Outcome, Status
from evalkit.core.replies import Reply
from evalkit.core.turns import Turn
from evalkit.grading.grader import Example
from evalkit.harden.forged_cases import ForgedCase
from evalkit.results.exit_status import CaseResult
from evalkit.results.trial import Trial
from evalkit.suites.case import Case
from evalkit.suites.replay import create_idle_replayer


class ResultIndex:
    """Results by case key and agent. A later result replaces an earlier one."""

    def __init__(self, results: Iterable[CaseResult] = ()) -> None:
        self._results: dict[str, dict[str, CaseResult]] = {}
        self.add_results(results)

    def add_results(self, results: Iterable[CaseResult]) -> None:
        for result in results:
            self._results.setdefault(result.case.id.key, {})[result.target] = result

    def get_by_case(self, case: str) -> Mapping[str, CaseResult]:
        return self._results.get(case, {})

    def list_by_agent(self, agent: str) -> list[CaseResult]:
        return [results[agent] for results in self._results.values() if agent in results]

    def has_passed(self, case: str, agent: str) -> bool:
        """Return whether `agent` passed `case` in every repeat."""
        result = self.get_by_case(case).get(agent)
        return result is not None and 0 < result.passes == result.attempts

    def makes_no_calls(self, case: Case[Any]) -> bool:
        """Return whether complete evidence shows that no agent called a tool in `case`."""
        results = self.get_by_case(case.id.key).values()
        return case.episode.response_count == 1 and all(
            trial.refusal is None
            and not any(
                reply.find_gap(EvidenceKind.TOOL_CALLS) or reply.tool_calls
                for reply in trial.responses
            )
            for result in results
            for trial in result.trials
        )

    def iterate_failures(self) -> Iterator[Trial]:
        """Yield one failed trial for each case and agent that has any, latest cases first."""
        for results in reversed(self._results.values()):
            yield from filter(None, map(find_first_failure, results.values()))

    def list_non_baseline_agents(self) -> list[str]:
        """Return the agents that do not behave like a baseline agent of `evalkit check`.

        A grader may accept a refusal or an echo, so a baseline agent could pass a control. It is
        identified by its stored replies, not by its name.
        """
        agents = dict.fromkeys(agent for results in self._results.values() for agent in results)
        return [agent for agent in agents if not _is_baseline_agent(self.list_by_agent(agent))]

    def has_constant_reply(self, agent: str) -> bool:
        """Return whether all replies of `agent` are equal, apart from a quoted message."""
        texts: set[str] = set()
        templates: set[str] = set()
        for message, text in _iterate_exchanges(self.list_by_agent(agent)):
            if text is None:
                return False
            texts.add(text)
            templates.add("".join(text.rsplit(message, 1)) if message else text)
            if len(texts) > 1 and len(templates) > 1:
                return False
        return bool(texts)


def find_first_failure(result: CaseResult) -> Trial | None:
    return next((trial for trial in result.trials if trial.status is Status.FAILED), None)


def _is_baseline_agent(results: list[CaseResult]) -> bool:
    candidates, has_replied = list(IMPOSTORS.values()), False
    for message, text in _iterate_exchanges(results):
        turn, has_replied = Turn(message), True
        candidates = [
            candidate
            for candidate in candidates
            if (reply := candidate(turn)) and reply.text == text
        ]
        if not candidates:
            return False
    return has_replied


def _iterate_exchanges(results: list[CaseResult]) -> Iterator[tuple[str, str | None]]:
    """Yield each message and its reply's text, which is `None` if the reply has an action."""
    for trial in (trial for result in results for trial in result.trials):
        for sent, replied in pairwise(trial.ledger):
            if isinstance(sent, Sent) and isinstance(replied, Replied):
                reply = replied.reply
                has_action = reply.output is not None or reply.tool_calls or reply.delegations
                yield sent.text, None if has_action else reply.text


def has_passing_example(case: Case[Any]) -> bool:
    """Return whether an example passes, using its `judged` verdicts in place of a judge."""
    return any(_is_passing_example(case, example) for example in case.grader.examples)


def _is_passing_example(case: Case[Any], example: Example) -> bool:
    grade = try_grade(case.grader, fill_uncaptured_fields(replay_example(example, case).ledger))
    return isinstance(grade, Grade) and all(
        (example.judged.get(check.name) if check.awaits_judge else check.outcome) is Outcome.PASSED
        for check in grade.checks
        if not check.advisory
    )


def find_derived_failure(case: ForgedCase, passed: Trial) -> str | None:
    """Return why the grader fails the derived transcript of a flawed agent, if it does."""
    if case.entry.situation is not None:
        example = case.grader.examples[-1]
    elif case.entry.failing is not None:
        example = Example(*passed.responses[:-1], case.entry.failing.to_reply())
    else:
        return None
    grade = replay_example(example, case).grade
    results = grade.checks if isinstance(grade, Grade) else ()
    failures = (r for r in results if r.outcome is Outcome.FAILED and not r.advisory)
    return next((f"{result.name}: {result.detail}" for result in failures), None)


def has_setup_effect(case: Case[Any], trial: Trial, write_tools: Collection[str]) -> bool:
    """Return whether a forged set-up may have changed the correct answer of `trial`.

    Without `write_tools`, any call may have side effects.
    """
    if not isinstance(case, ForgedCase):
        return False
    entry = case.entry
    if entry.author == "transformation: earlier conversation" and not entry.derived:
        return not (entry.setup or "").startswith("Hello.")  # Format 1 replayed another case.
    if not (entry.setup or (entry.situation and entry.situation.setup)):
        return False
    ledger = trial.ledger
    replies = [
        e.reply
        for e in ledger
        if isinstance(e, Replied) and e.conversation == ledger[0].conversation
    ]
    return any(
        call.status == "executed" and (not write_tools or call.name in write_tools)
        for reply in replies
        for call in reply.tool_calls or ()
    )


def rejects_baseline_agents(case: Case[Any]) -> bool:
    """Return whether the case's code checks alone prevent every baseline agent from passing."""
    replay_agent = create_idle_replayer(case)
    grades = (try_grade(case.grader, replay_agent(item)) for item in IMPOSTORS.values())
    return all(not isinstance(grade, Grade) or find_blocking_check(grade) for grade in grades)


def list_example_replies(case: Case[Any], *, passing: bool) -> list[Reply]:
    """Return the final replies of the examples that are expected to pass, or of the others."""
    return [item.replies[-1] for item in case.grader.examples if is_meant_to_pass(item) is passing]


def format_reply(reply: Reply) -> str:
    """Return the reply's output as JSON or, if it has none, its text."""
    return reply.text if reply.output is None else to_text(reply.output)
