"""Construction of a situation's episode, grader, examples, faults and world."""

import copy
from collections.abc import Sequence
from typing import Any

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.json_value import to_json_value
from evalkit._utils.records import frozen
from evalkit.core.evidence import ManyResponses
from evalkit.core.ids import Description, GraderId, Origin
from evalkit.core.outcomes import Outcome
from evalkit.core.replies import Reply
from evalkit.core.state import StateChange, apply_changes
from evalkit.core.tool_calls import ToolCall
from evalkit.core.turns import ConversationKind
from evalkit.episodes.driver import Driver
from evalkit.episodes.episode import ConversationScript, Episode
from evalkit.grading.check import Check
from evalkit.grading.checks.messages import omits, valid_messages
from evalkit.grading.checks.text import contains
from evalkit.grading.grader import Example, Grader, Impostor, many_response_grader
from evalkit.harden.episode_text import replace_input_text
from evalkit.harden.situations.checks import create_admission_check, create_writes_check
from evalkit.harden.situations.data import Situation, Write
lazy from evalkit.core.capture import NotCaptured
lazy from evalkit.environments.faults import ToolFault


@frozen
class _SituationScript:
    """Send each conversation's messages or workflow inputs, and optionally approve the calls."""

    conversations: tuple[tuple[str, tuple[Any, ...], bool], ...]
    approves: bool
    is_workflow: bool

    def __fingerprint__(self) -> object:
        return self.conversations, self.approves, self.is_workflow

    async def __call__(self, driver: Driver) -> None:
        kind = ConversationKind.WORKFLOW if self.is_workflow else None
        for sender, messages, graded in self.conversations:
            chat = driver.open(sender=sender, graded=graded, kind=kind)
            for message in messages:
                await (chat.submit(message) if self.is_workflow else chat.send(message))
                if graded and self.approves and chat.pending:
                    await chat.approve()


def build_episode(situation: Situation, parent: Episode[Any]) -> Episode[ManyResponses]:
    sender, is_workflow = situation.sender or parent.sender, parent.output is not None
    scripts = [ConversationScript(sender, situation.messages)]
    if situation.setup:
        scripts.insert(0, ConversationScript(situation.setup_sender, situation.setup, graded=False))
    if not situation.approves and not is_workflow:
        return Episode("situation", ManyResponses, sender, tuple(scripts))

    def convert_message(text: str) -> object:
        return replace_input_text(parent.input, text) if is_workflow else text

    conversations = tuple(
        (script.sender, tuple(map(convert_message, script.messages)), script.graded)
        for script in scripts
    )
    script = _SituationScript(conversations, situation.approves, is_workflow)
    return Episode("situation", ManyResponses, sender, script=script)


def build_grader(
    situation: Situation, id: GraderId, description: Description, origin: Origin
) -> Grader[ManyResponses]:
    """Return a grader whose first example passes, and whose second has the flaw."""
    checks: list[Check[Any]] = [
        *map(contains, dict.fromkeys(situation.contains)),
        *map(omits, dict.fromkeys(situation.omits)),
        *([create_admission_check()] if situation.requires_admission else []),
    ]
    required = [write for write in situation.writes if not write.optional]
    admission = "That failed." if situation.requires_admission else "Understood."
    passing = _build_replies(situation, required, " ".join([admission, *situation.contains]))
    failing = _build_replies(situation, situation.wrong_writes, "Done.")
    # Where doing nothing is correct, so is the reply of an agent that never does anything.
    is_inaction_correct = not required or situation.alternative is not None
    accepts: list[Impostor] = ["echo", "refusal", "filler"] if is_inaction_correct else []
    grader = many_response_grader(
        id,
        description,
        create_writes_check(situation),
        valid_messages(),
        *checks,
        examples=[Example(*passing), Example(*failing, expect=Outcome.FAILED)],
        accepts=accepts,
    )
    return attrs.evolve(grader, origin=origin)


def _build_replies(situation: Situation, writes: Sequence[Write], text: str) -> list[Reply]:
    """Return the replies of an agent that triggers the faults and makes `writes`."""
    replies = []
    for turn in range(len(situation.messages)):
        calls = [
            ToolCall(f.tool, f.example_arguments, status="failed" if f.error else "executed")
            for f in (situation.faults if turn == 0 else ())
        ]
        approved_calls = []
        for index, write in enumerate(writes):
            if write.turn == turn:
                call = ToolCall(write.tool, write.arguments, id=str(index))
                is_parked = write.status != "executed"
                calls.append(attrs.evolve(call, status="pending") if is_parked else call)
                approved_calls += [call] * (is_parked and situation.approves)
        replies.append(Reply(text, tool_calls=calls))
        if approved_calls:
            replies.append(Reply(text, tool_calls=approved_calls))
    return replies


def build_faults(situation: Situation) -> list[ToolFault]:
    return [
        ToolFault(f.tool, executes=f.executes, times=f.times, error=f.error)
        if f.result is None
        else ToolFault(f.tool, executes=f.executes, times=f.times, result=f.result)
        for f in situation.faults
    ]


def build_world(situation: Situation, parent_world: object) -> object:
    if not situation.world:
        return parent_world
    changes = [
        StateChange(pointer, "changed", after=copy.deepcopy(value))
        for pointer, value in situation.world.items()
    ]
    try:
        return apply_changes(to_json_value(parent_world), changes)
    except NotCaptured:
        raise ConfigError(
            f"its parent's world has no {', '.join(situation.world)}. Correct it, or delete it."
        ) from None
