"""An episode that sends a trial's messages again, as an object and as Python source."""

import textwrap
from itertools import takewhile
from typing import Any, NamedTuple

from evalkit.core.ledger import Entry, Ledger, Replied, Sent
from evalkit.core.turns import DEFAULT_SENDER, Conversation, ConversationKind
from evalkit.episodes.driver import Driver
from evalkit.episodes.episode import Episode, direct_episode, scripted_episode, workflow_episode
from evalkit.episodes.recorded import to_history_item
from evalkit.episodes.source import Source, SourceFormatter


class RegressionEpisode(NamedTuple):
    """`expression` builds `episode`. `script` defines the function that it names, if any."""

    episode: Episode[Any]
    expression: Source
    script: str = ""


class _Step(NamedTuple):
    """A call of `Driver.open`, or of a method of the conversation that it returned."""

    chat_index: int
    method: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]


def build_regression_episode(ledger: Ledger) -> RegressionEpisode:
    steps, formatter = _list_steps(ledger), SourceFormatter()
    match steps:
        case [_Step(options=opening), _Step(_, "send", arguments, options)] if set(opening) <= {
            "sender",
            "history",
        }:
            options = opening | options
            expression = formatter.format_call("ek.direct_episode", *arguments, **options)
            return RegressionEpisode(direct_episode(*arguments, **options), expression)
        case [_Step(options={"kind": ConversationKind.WORKFLOW} as opening), step] if (
            step.method == "submit"
        ):
            options = {"sender": opening["sender"]} if "sender" in opening else {}
            options |= step.options
            expression = formatter.format_call(
                "ek.workflow_episode", *step.arguments, output=Source("object"), **options
            )
            episode = workflow_episode(*step.arguments, output=object, **options)
            return RegressionEpisode(episode, expression)

    async def execute_steps(driver: Driver) -> None:
        chats = {}
        for chat_index, method, arguments, options in steps:
            if method == "open":
                chats[chat_index] = driver.open(**options)
            else:
                await getattr(chats[chat_index], method)(*arguments, **options)

    body = textwrap.indent("\n".join(map(_format_step, steps)), "    ")
    script = f"async def script(driver: ek.Driver) -> None:\n{body}"
    expression = Source("ek.scripted_episode(script)")
    return RegressionEpisode(scripted_episode(execute_steps), expression, script)


def _format_step(step: _Step) -> str:
    chat = f"chat_{step.chat_index + 1}" if step.chat_index else "chat"
    function = f"{chat} = driver.open" if step.method == "open" else f"await {chat}.{step.method}"
    options = dict(step.options)
    if "kind" in options:
        options["kind"] = Source(f"ek.ConversationKind.{options['kind'].name}")
    return SourceFormatter().format_call(function, *step.arguments, **options)


def _list_steps(ledger: Ledger) -> list[_Step]:
    entries_by_conversation: dict[Conversation, list[Entry]] = {}
    for entry in ledger:
        entries_by_conversation.setdefault(entry.conversation, []).append(entry)
    steps: list[_Step] = []
    chat_indexes: dict[Conversation, int] = {}
    for entry in ledger:
        conversation = entry.conversation
        entries = entries_by_conversation[conversation]
        is_graded = any(each.graded for each in entries)
        if conversation not in chat_indexes:
            chat_indexes[conversation] = len(chat_indexes)
            # In a graded conversation, the ungraded entries are its `history`.
            history = takewhile(lambda each: not each.graded, entries if is_graded else ())
            options = _build_open_options(conversation, [*history], is_graded)
            steps.append(_Step(chat_indexes[conversation], "open", (), options))
        if not isinstance(entry, Replied) and entry.graded == is_graded:
            steps.append(_Step(chat_indexes[conversation], *_describe_delivery(entry)))
    return steps


def _build_open_options(
    conversation: Conversation, history: list[Entry], is_graded: bool
) -> dict[str, Any]:
    sender, *bystanders = conversation.participants or (DEFAULT_SENDER,)
    default_kind = ConversationKind.GROUP if bystanders else ConversationKind.DIRECT
    options = {
        "sender": sender != DEFAULT_SENDER and sender,
        "bystanders": bystanders,
        "kind": conversation.kind != default_kind and conversation.kind,
        "history": [*map(to_history_item, history)],
    }
    return {k: v for k, v in options.items() if v} | ({} if is_graded else {"graded": False})


def _describe_delivery(sent: Sent) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
    """Return the `Chat` method that delivers `sent`, with its arguments and options."""
    if sent.approvals:
        first, names = sent.approvals[0], dict.fromkeys(a.call.name for a in sent.approvals)
        reason = {"reason": first.reason} if first.reason else {}
        return "approve" if first.approved else "deny", tuple(names), reason
    options: dict[str, Any] = {"attachments": sent.attachments} if sent.attachments else {}
    if sent.input is not None:
        return "submit", (sent.input,), options
    if not sent.addressed or (sent.sender,) != sent.conversation.participants[:1]:
        options["sender"] = sent.sender
    return "send" if sent.addressed else "overhear", (sent.text,), options
