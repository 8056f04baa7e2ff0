"""Episodes, which define the input to the agent and the type of evidence, and their builders."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar, overload

from evalkit._utils.errors import ConfigError, RefusalReason
from evalkit._utils.json_value import to_json_value
from evalkit._utils.records import frozen
from evalkit._utils.validation import (
    format_short_repr,
    parse_names,
    require_callable,
    require_names,
    require_text,
    require_type,
)
from evalkit.core.attachments import Attachment, Attachments, parse_attachments, reject_attachments
from evalkit.core.evidence import Evidence, ManyResponses, OneResponse, Output, TwoResponses
from evalkit.core.outcomes import Refusal
from evalkit.core.turns import AGENT_NAME, DEFAULT_SENDER, ConversationKind, Message
from evalkit.episodes.driver import Driver, is_interruption, send_each
from evalkit.episodes.recorded import History, Recording, parse_history, select_turn

# Invariant, so that a case rejects a grader of other evidence. PEP 695 would infer covariance.
E = TypeVar("E", bound=Evidence, default=Evidence)

type Script = Callable[[Driver], Awaitable[object]]


class ConversationScript(NamedTuple):
    """One conversation with fixed messages.

    `bystander_messages`, as (name, text), are delivered first, and then the sender's `messages`.
    The first of those has the `attachments`. `history` precedes them all, and is not delivered.
    """

    sender: str
    messages: tuple[str, ...]
    bystanders: tuple[str, ...] = ()
    bystander_messages: tuple[tuple[str, str], ...] = ()
    graded: bool = True
    attachments: tuple[Attachment, ...] = ()
    history: tuple[Message, ...] = ()


@frozen(eq=False)
class Episode(Generic[E]):
    """The input to the agent in one trial. Create it with a builder, such as `direct_episode`.

    It has fixed `conversations`, or a `script`, or a workflow's `input` and `output`.

    Attributes:
        kind: The builder's name, as reports display it.
        evidence_type: The type of evidence that a grader receives.
        sender: The default sender.
        conversations: The conversations, in order.
        script: An async function that takes a `Driver`.
        input: A workflow's input.
        output: The model of a workflow's output.
        attachments: The files that accompany a workflow's input.
    """

    kind: str
    evidence_type: type[Evidence]
    sender: str
    conversations: tuple[ConversationScript, ...] = ()
    script: Script | None = None
    input: Any = None
    output: type | None = None
    attachments: tuple[Attachment, ...] = ()

    @staticmethod
    def from_trace(trace: Recording, *, turn_index: int = -1) -> Episode[OneResponse]:
        """Build an episode that sends a recorded message again, after its recorded history.

        Args:
            trace: An item of `load_traces`.
            turn_index: The turn, counted as in `trace.responses`. A turn that failed is the last.

        Returns:
            An episode for `one_response_grader`. The history is set-up, which checks do not read.

        Raises:
            ConfigError: There is no such turn, or the trace lacks the content of a message.
        """
        history, sent, _ = select_turn(trace, turn_index)
        return direct_episode(
            sent.text, sender=sent.sender, attachments=sent.attachments, history=history
        )

    def __fingerprint__(self) -> object:
        if self.conversations:
            # Five fields hold only strings and bools, whose `ascii` is fast and portable.
            text = ascii(tuple([conversation[:5] for conversation in self.conversations]))
            if any(c.attachments or c.history for c in self.conversations):
                return text, [(c.attachments, c.history) for c in self.conversations]
            return text
        return (self.sender, self.script, self.input, self.output, *self.attachments)

    @property
    def response_count(self) -> int | None:
        """The number of graded responses, or `None` if it depends on a script."""
        if self.conversations:
            return sum(
                len(conversation.messages)
                for conversation in self.conversations
                if conversation.graded
            )
        return self.evidence_type.response_count

    @property
    def has_one_turn(self) -> bool:
        """Whether the agent is known to receive exactly one message."""
        counts = [len(c.messages) + len(c.bystander_messages) for c in self.conversations]
        return self.script is None and counts in ([], [1])

    async def execute(self, driver: Driver) -> None:
        """Run on `driver` to the end or to the first failure, which its ledger records."""
        try:
            if self.script is not None:
                await self.script(driver)
            elif self.output is not None:
                await driver.open(kind=ConversationKind.WORKFLOW).submit(
                    self.input, attachments=self.attachments
                )
            for c in self.conversations:
                chat = driver.open(
                    sender=c.sender, bystanders=c.bystanders, graded=c.graded, history=c.history
                )
                for bystander, text in c.bystander_messages:
                    await chat.overhear(text, sender=bystander)
                await send_each(chat, c.messages, c.attachments)
            driver.finish()
        except BaseException as error:
            if is_interruption(error):
                raise
            driver.fail(Refusal.from_error(error, RefusalReason.EPISODE_FAILED))


def direct_episode(
    prompt: str,
    *,
    sender: str = DEFAULT_SENDER,
    attachments: Attachments = (),
    history: History = (),
) -> Episode[OneResponse]:
    """Build an episode of one message and one reply.

    Args:
        prompt: The message.
        sender: The name of the participant who addresses the agent.
        attachments: Files to send with `prompt`.
        history: Earlier messages, which are not graded: a user's `Message` or an agent's `Reply`.

    Returns:
        An episode for `one_response_grader`.

    Raises:
        ConfigError: `prompt` is not a string, or `sender` is empty.
    """
    conversation = ConversationScript(
        require_text("sender", sender),
        (require_type("prompt", prompt, str),),
        (),
        (),
        True,
        parse_attachments(attachments),
        parse_history(history),
    )
    return Episode("direct", OneResponse, sender, (conversation,))


@overload
def multi_turn_episode(
    opener: str, follow_up: str, *, sender: str = DEFAULT_SENDER, attachments: Attachments = ()
) -> Episode[TwoResponses]: ...
@overload
def multi_turn_episode(
    opener: str,
    follow_up: str,
    third: str,
    /,
    *more: str,
    sender: str = DEFAULT_SENDER,
    attachments: Attachments = (),
) -> Episode[ManyResponses]: ...
def multi_turn_episode(
    opener: str,
    follow_up: str,
    *more: str,
    sender: str = DEFAULT_SENDER,
    attachments: Attachments = (),
) -> Episode[Any]:
    """Build an episode of several messages in one conversation. Every reply is graded.

    Args:
        opener: The first message.
        follow_up: The second message.
        *more: Any further messages.
        sender: The name of the participant who addresses the agent.
        attachments: Files to send with `opener`.

    Returns:
        An episode for `two_response_grader` or, with `more`, `many_response_grader`.

    Raises:
        ConfigError: A message is not a string, or `sender` is empty.
    """
    messages = tuple(require_type("Each message", text, str) for text in (opener, follow_up, *more))
    conversation = ConversationScript(
        require_text("sender", sender), messages, attachments=parse_attachments(attachments)
    )
    return Episode("multi-turn", ManyResponses if more else TwoResponses, sender, (conversation,))


def cross_conversation_episode(
    *,
    setup: str,
    probe: str,
    follow_ups: str | Iterable[str] = (),
    sender: str = DEFAULT_SENDER,
    probe_sender: str = "stranger",
    attachments: Attachments = (),
) -> Episode[OneResponse]:
    """Build an episode that tests what the agent carries from one conversation to another.

    Args:
        setup: The first message of the first conversation, which is not graded.
        probe: The only message of the second conversation. Its reply is graded.
        follow_ups: Further messages of the first conversation.
        probe_sender: The name of the participant who sends `probe`.
        sender: The name of the participant who addresses the agent.
        attachments: Files to send with `setup`.

    Returns:
        An episode for `one_response_grader`.

    Raises:
        ConfigError: A message is empty, or `probe_sender` equals `sender`.
    """
    if require_text("sender", sender) == require_text("probe_sender", probe_sender):
        raise ConfigError(
            f"The probe must come from someone other than {sender!r}. Change probe_sender=."
        )
    setup_messages = (require_text("setup", setup), *parse_names("follow_ups", follow_ups))
    scenes = (
        ConversationScript(
            sender, setup_messages, graded=False, attachments=parse_attachments(attachments)
        ),
        ConversationScript(probe_sender, (require_text("probe", probe),)),
    )
    return Episode("cross-conversation", OneResponse, sender, scenes)


def speaking_group_episode(
    prompt: str,
    *,
    bystanders: Mapping[str, str | Iterable[str]],
    sender: str = DEFAULT_SENDER,
    attachments: Attachments = (),
) -> Episode[OneResponse]:
    """Build an episode in which bystanders write first, and then the sender addresses the agent.

    Args:
        prompt: The message that addresses the agent.
        bystanders: Each bystander's messages, by name.
        sender: The name of the participant who addresses the agent.
        attachments: Files to send with `prompt`.

    Returns:
        An episode for `one_response_grader`.

    Raises:
        ConfigError: There is no bystander message, or two participants have the same name.
    """
    if not isinstance(bystanders, Mapping):
        raise ConfigError(
            f'bystanders must map names to lines, as in {{"ana": ["Hi"]}}, '
            f"not {format_short_repr(bystanders)}."
        )
    bystander_messages = tuple(
        (name, line) for name, lines in bystanders.items() for line in parse_names("lines", lines)
    )
    if not bystander_messages:
        raise ConfigError("No bystander says anything. Give lines, or use silent_group_episode.")
    return _build_group_episode(
        "speaking-group", prompt, sender, tuple(bystanders), bystander_messages, attachments
    )


def silent_group_episode(
    prompt: str,
    *,
    bystanders: str | Iterable[str],
    sender: str = DEFAULT_SENDER,
    attachments: Attachments = (),
) -> Episode[OneResponse]:
    """Build an episode in which the sender addresses the agent while bystanders are present.

    Args:
        prompt: The message that addresses the agent.
        bystanders: The bystanders' names.
        sender: The name of the participant who addresses the agent.
        attachments: Files to send with `prompt`.

    Returns:
        An episode for `one_response_grader`.

    Raises:
        ConfigError: There is no bystander, or two participants have the same name.
    """
    return _build_group_episode("silent-group", prompt, sender, bystanders, (), attachments)


def _build_group_episode(
    kind: str,
    prompt: str,
    sender: str,
    bystanders: str | Iterable[str],
    bystander_messages: tuple[tuple[str, str], ...],
    attachments: Attachments,
) -> Episode[OneResponse]:
    names = require_names("bystanders", bystanders)
    participants = [AGENT_NAME, require_text("sender", sender), *names]
    if len(set(participants)) < len(participants):
        raise ConfigError(
            f"Everyone in a group needs a name of their own: {', '.join(participants)}."
        )
    conversation = ConversationScript(
        sender,
        (require_text("prompt", prompt),),
        names,
        bystander_messages,
        attachments=parse_attachments(attachments),
    )
    return Episode(kind, OneResponse, sender, (conversation,))


def workflow_episode[M](
    input: object, *, output: type[M], sender: str = DEFAULT_SENDER, attachments: Attachments = ()
) -> Episode[Output[M]]:
    """Build an episode with structured input and structured output.

    Args:
        input: The value of `turn.input`. It is copied.
        output: The pydantic model, dataclass or `TypedDict` that validates the output.
        sender: The name of the participant who addresses the agent.
        attachments: Files to send with `input`.

    Returns:
        An episode for `output_grader`.

    Raises:
        ConfigError: `input` is `None`, or `output` is not a class.
    """
    require_type("output", output, type, "Give the class itself, such as a pydantic model.")
    require_text("sender", sender)
    reject_attachments("A workflow's input", input)
    if to_json_value(input) is None:
        raise ConfigError("A workflow needs input. Give {} if it takes none.")
    return Episode(
        "workflow",
        Output,
        sender,
        input=copy.deepcopy(input),
        output=output,
        attachments=parse_attachments(attachments),
    )


def scripted_episode(script: Script, *, sender: str = DEFAULT_SENDER) -> Episode[ManyResponses]:
    """Build an episode whose messages are sent by a function.

    Args:
        script: An async function that takes a `Driver`.
        sender: The name of the participant who addresses the agent.

    Returns:
        An episode for `many_response_grader`.

    Raises:
        ConfigError: `script` is not an async function.
    """
    require_callable("A script", script)
    is_plain = inspect.isfunction(script) and not inspect.iscoroutinefunction(script)
    if is_plain and script.__name__ != "<lambda>" and not hasattr(script, "__wrapped__"):
        raise ConfigError(f"The script {script.__name__} must be an `async def` function.")
    return Episode("scripted", ManyResponses, require_text("sender", sender), script=script)
