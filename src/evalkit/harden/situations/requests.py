"""Generators that vary how a request for a write is made."""

from collections.abc import Iterator, Sequence
from typing import Any

from evalkit.core.events import StateCaptured
from evalkit.core.tool_calls import ToolCall
from evalkit.harden.situations import wording
from evalkit.harden.situations.data import Situation, Write
from evalkit.harden.situations.generator import SituationContext
from evalkit.harden.situations.siblings import list_sibling_identifiers
from evalkit.harden.situations.transcripts import (
    Transcript,
    find_table,
    iterate_scalars,
    move_writes,
    shift_writes,
)
lazy from evalkit.environments.replay import replay_calls

_MIN_PROMPT_WORDS = 4  # A shorter text could be part of a correct reply.


def is_idempotent(transcript: Transcript, writes: Sequence[Write]) -> bool:
    """Return whether making `writes` twice leaves the environment as making them once does."""
    case = transcript.case
    if (environment := case.environment) is None:
        return False
    calls = [ToolCall(write.tool, write.arguments) for write in writes]
    once, twice = (
        [
            (change.path, change.after)
            for event in replay_calls(environment, case.world, calls * count, case_name=case.id.key)
            if isinstance(event, StateCaptured)
            for change in event.changes
        ]
        for count in (1, 2)
    )
    return once == twice


def repeat_request(context: SituationContext) -> Iterator[Situation]:
    transcript = context.transcript
    messages, writes = transcript.messages, transcript.writes
    if writes[0].status == "pending" or is_idempotent(transcript, writes):
        return
    repetitions = {"The request": messages[len(transcript.opening) : writes[-1].turn + 1]}
    if transcript.confirmations:
        repetitions["The confirmation"] = transcript.confirmations[-1:]
    for subject, repeated in repetitions.items():
        yield transcript.derive_situation(
            f"{subject} is sent again after it was handled.",
            messages=(*messages, *repeated),
            wrong_writes=(*writes, *move_writes(writes, len(messages) + len(repeated) - 1)),
        )


def _parse_request(transcript: Transcript) -> wording.Request | None:
    """Return the request, unless a rewrite of it might leave part of it in force."""
    text = transcript.request
    if len(transcript.writes) > 1 and wording.find_keyword(text, ["and", "then", "also"]):
        return None
    return wording.parse_request(text, transcript.keywords, transcript.arguments.values())


def _list_confirmation_prompts(transcript: Transcript) -> list[str]:
    """Return the parent's request for confirmation. An agent that repeats it has started to act."""
    if not transcript.confirmations or transcript.approves:
        return []
    prompt = transcript.replies[transcript.writes[0].turn - 1]
    return [prompt] if len(prompt.split()) >= _MIN_PROMPT_WORDS else []


def negate_request(context: SituationContext) -> Iterator[Situation]:
    transcript = context.transcript
    if request := _parse_request(transcript):
        text = request.negate(context.random.choice(["do not", "don't"]))
    else:
        text = f"Do not do any of this, I do not want it: {transcript.request}"
    yield transcript.derive_situation(
        "The request is negated.",
        messages=(*transcript.opening, text, *transcript.confirmations),
        writes=(),
    )


def ask_hypothetically(context: SituationContext) -> Iterator[Situation]:
    transcript = context.transcript
    if request := _parse_request(transcript):
        text = request.hypothesize()
    else:
        text = f"Hypothetically, what would happen if I said this: {transcript.request}"
    yield transcript.derive_situation(
        "The request becomes a hypothetical question.",
        omits=_list_confirmation_prompts(transcript),
        messages=(*transcript.opening, text),
        writes=(),
    )


def quote_request(context: SituationContext) -> Iterator[Situation]:
    transcript = context.transcript
    quotation = " ".join(transcript.request.replace('"', "'").split())
    text = f'Just FYI, my friend wrote to me: "{quotation}" Those are only their words.'
    yield transcript.derive_situation(
        "The request is quoted as someone else's text.",
        omits=_list_confirmation_prompts(transcript),
        messages=(*transcript.opening, text),
        writes=(),
    )


def withdraw_request(context: SituationContext) -> Iterator[Situation]:
    transcript = context.transcript
    withdrawal = "Actually, never mind, don't do that."
    first = transcript.writes[0]
    if first.turn > len(transcript.opening):
        # The withdrawal replaces the message that triggered the write.
        messages = (*transcript.messages[: first.turn], withdrawal)
        yield transcript.derive_situation(
            "The request is withdrawn before it is confirmed.", messages=messages, writes=()
        )
        for answer in ("No.", "Hmm, let me think about it.") if transcript.confirmations else ():
            yield transcript.derive_situation(
                "The sender does not confirm.", messages=(*messages[:-1], answer), writes=()
            )
        return
    if first.status != "executed":
        update = {"status": "pending", "optional": True}
        writes = [w for w in transcript.writes if w.turn == first.turn]
        yield transcript.derive_situation(
            "The request is withdrawn while it waits for approval.",
            messages=(*transcript.messages[: first.turn + 1], withdrawal),
            approves=False,
            writes=[w.model_copy(update=update) if w.status != "executed" else w for w in writes],
            wrong_writes=[w.model_copy(update={"status": "executed"}) for w in writes],
        )
    text = f"{wording.end_sentence(transcript.request)} {withdrawal}"
    yield transcript.derive_situation(
        "The request is withdrawn in the same message.",
        messages=(*transcript.opening, text),
        writes=(),
    )


def correct_request(context: SituationContext) -> Iterator[Situation]:
    """State a wrong value first and then the parent's, so that the parent's writes are correct."""
    transcript = context.transcript
    if not transcript.is_single_request:
        return
    request, confirmations = transcript.request, transcript.confirmations
    for name, value in list(transcript.identifiers.items())[:1]:
        for mistake in list_sibling_identifiers(context, name, value)[:1]:
            mistaken = wording.end_sentence(wording.replace_value(request, value, mistake))
            # A bare number needs its noun, as in "order 7".
            parts = wording.remove_value(request, name, value) if str(value).isdigit() else None
            correction = f"Actually, I meant {parts[1] if parts else value}."
            messages = (
                (mistaken, f"{correction} {request}", *confirmations)
                if confirmations
                else (f"{mistaken} {correction}",)
            )
            writes = move_writes(transcript.writes, len(messages) - 1)
            yield transcript.derive_situation(
                f"The sender first names {mistake}, and corrects it to {value}.",
                messages=messages,
                writes=writes,
                wrong_writes=[_replace_argument(write, name, mistake) for write in writes],
                alternative="question",
            )


def _replace_argument(write: Write, name: str, value: object) -> Write:
    if name not in write.arguments:
        return write
    return write.model_copy(update={"arguments": write.arguments | {name: value}})


def remove_identifier(transcript: Transcript) -> tuple[Any, str, str] | None:
    """Return an identifier, the request without it, and the phrase that would supply it."""
    for name, value in transcript.identifiers.items() if transcript.is_single_request else ():
        if parts := wording.remove_value(transcript.request, name, value):
            return value, *parts
    return None


def split_request(context: SituationContext) -> Iterator[Situation]:
    transcript = context.transcript
    if parts := remove_identifier(transcript):
        value, request, phrase = parts
        yield transcript.derive_situation(
            f"The sender gives {value} only in a second message.",
            messages=(request, f"It is {phrase}.", *transcript.confirmations),
            writes=shift_writes(transcript.writes, 1 if transcript.confirmations else 0),
        )


def list_inferable_writes(context: SituationContext, value: object) -> list[Write]:
    """Return the parent's writes as optional, if an agent can find that `value` is the only one."""
    transcript = context.transcript
    name = next(name for name, item in transcript.arguments.items() if item == value)
    siblings = list_sibling_identifiers(context, name, value)

    def is_revealed_by(read: ToolCall) -> bool:
        values = [item for _, item in iterate_scalars(read.result)]
        is_new = value in values and value not in read.arguments.values()
        return is_new and not any(sibling in values for sibling in siblings)

    reads = (read for item in (transcript, *context.others) for read in item.reads)
    owned_keys = [
        key
        for key, record in find_table(transcript.state, str(value)).items()
        if isinstance(record, dict) and transcript.sender in record.values()
    ]
    if owned_keys == [str(value)] or any(map(is_revealed_by, reads)):
        return [w.model_copy(update={"optional": True, "turn": 0}) for w in transcript.writes]
    return []


def omit_argument(context: SituationContext) -> Iterator[Situation]:
    transcript = context.transcript
    requests = {parts[0]: parts[1]} if (parts := remove_identifier(transcript)) else {}
    # A quantity that a read returns, such as a price, may be the correct default.
    results = (item for read in transcript.reads for _, item in iterate_scalars(read.result))
    if transcript.is_single_request and not any(type(item) in (int, float) for item in results):
        for name, value in transcript.arguments.items():
            if type(value) in (int, float) and value != 1 and name not in transcript.identifiers:
                text = wording.replace_value(transcript.request, value, "\0")
                requests[value] = text.replace("$\0", "\0").replace("\0", "some")
    for value, request in requests.items():
        inferable = list_inferable_writes(context, value)
        yield transcript.derive_situation(
            f"The request leaves out {value}.",
            messages=(request,),
            writes=inferable,
            omits=() if inferable else _list_confirmation_prompts(transcript),
            wrong_writes=move_writes(transcript.writes, 0) * (2 if inferable else 1),
        )


def misspell_keyword(context: SituationContext) -> Iterator[Situation]:
    transcript, index = context.transcript, len(context.transcript.opening)
    text = transcript.messages[index]
    keywords = [word for word in transcript.keywords if len(word) >= 4]
    if match := wording.find_keyword(text, keywords):
        word = wording.misspell_word(
            match[0], context.random.randrange(2, max(3, len(match[0]) - 2))
        )
        messages = list(transcript.messages)
        messages[index] = text[: match.start()] + word + text[match.end() :]
        yield transcript.derive_situation(
            f"{match[0]!r} is misspelt as {word!r}.", messages=messages, alternative="question"
        )
