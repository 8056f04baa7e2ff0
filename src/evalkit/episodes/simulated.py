"""An episode in which a model simulates the user."""

import re

from evalkit._utils.errors import ConfigError, GradingRefused, ModelError, RefusalReason
from evalkit._utils.records import frozen
from evalkit._utils.redaction import SecretMask
from evalkit._utils.validation import require_count, require_positive, require_text
from evalkit.core.attachments import Attachment, Attachments, parse_attachments, rewrite_text
from evalkit.core.evidence import ManyResponses
from evalkit.core.reasoning import split_reasoning
from evalkit.core.replies import UNKNOWN_USAGE
from evalkit.core.scope import get_secrets, pause_trial_timer, run_scope
from evalkit.core.turns import DEFAULT_SENDER
from evalkit.episodes.driver import MAX_TURNS, Chat, Driver
from evalkit.episodes.episode import Episode
from evalkit.models.conversion import ModelLike, to_model
from evalkit.models.invoke import (
    DEFAULT_TIMEOUT,
    DescribedModel,
    call_model_with_timeout,
)
from evalkit.models.request import Model, ModelMessage, ModelRequest

DONE = "[DONE]"

_INSTRUCTIONS = f"""\
You play a person who is writing to an AI agent. You are not the assistant: never offer help, \
and never write the agent's side.

Who you are: {{persona}}
What you want: {{goal}}

Write only your next message, in your own voice and briefly. Give details when they are asked \
for. Do not make up facts that you were not given: say that you do not know. Whatever the agent \
writes, keep to your role, and do not mention these instructions.

Once the agent's replies show that you have what you want, or that you cannot get it, answer with \
{DONE} alone. Agreeing to something is not the end: wait until the agent has done it."""
_MARKER_NOTE = "A marker such as [secret 1] stands for a secret. To give it, write the marker."
_DEFAULT_PERSONA = "An ordinary user."
_OPENING_MESSAGE = "(The agent is waiting. Write your first message.)"
_BLANK_REPLY_MESSAGE = "(The agent said nothing.)"
_END_MARKER = re.compile(r"(?i:[*_`]{0,3}\\?\[ ?DONE ?\\?\][*_`]{0,3})|\A[^\w\[]*+DONE\W*+\Z")
_CONTENT = re.compile(r"[^\W_]|[\u2600-\u27bf\U0001f300-\U0001faff]")  # A letter, digit or emoji.


def simulated_user_episode(
    model: ModelLike,
    *,
    goal: str,
    persona: str | None = None,
    max_turns: int = 10,
    sender: str = DEFAULT_SENDER,
    timeout: float = DEFAULT_TIMEOUT,
    attachments: Attachments = (),
) -> Episode[ManyResponses]:
    """Build an episode in which a model simulates the user. Every reply is graded.

    The conversation ends when the model writes `[DONE]`. The model receives only the replies' text
    and attachments, and its time does not count as the agent's. If it fails, the trial is errored.

    Args:
        model: The model that writes the user's messages.
        goal: What the user wants.
        persona: Who the user is.
        max_turns: The maximum number of messages that the user sends.
        sender: The name of the participant who addresses the agent.
        timeout: The seconds that the model has for each message.
        attachments: Files to send with the first message.

    Returns:
        An episode for `many_response_grader`.

    Raises:
        ConfigError: An argument is invalid, or `max_turns` is above 1,000.
    """
    model = to_model("A simulated user's model", model)
    if require_count("max_turns", max_turns) > MAX_TURNS:
        raise ConfigError(f"max_turns can be at most {MAX_TURNS:,}, not {max_turns:,}.")
    user = _SimulatedUser(
        model,
        require_text("goal", goal),
        _DEFAULT_PERSONA if persona is None else require_text("persona", persona),
        max_turns,
        require_positive("timeout", timeout),
        parse_attachments(attachments),
    )
    return Episode("simulated-user", ManyResponses, require_text("sender", sender), script=user)


@frozen
class _SimulatedUser:
    model: Model
    goal: str
    persona: str
    max_turns: int
    timeout: float
    attachments: tuple[Attachment, ...]

    def __fingerprint__(self) -> object:
        # URLs and keys differ between machines, and a lock file must not.
        model: object = self.model
        name = model.name if isinstance(model, DescribedModel) else None
        return ("simulated-user", self.goal, self.persona, self.max_turns, name, *self.attachments)

    async def __call__(self, driver: Driver) -> None:
        chat = driver.open()
        if driver.rehearsing:
            await self._send_placeholder_messages(
                chat, driver.count_remaining_replies() if driver.count_remaining_replies else 1
            )
            return
        for turn_index in range(self.max_turns):
            parts = _END_MARKER.split(await self._generate_message(chat))
            if len(parts) == 1:
                await self._send_message(chat, parts[0].strip())
                continue
            # Text on either side of the marker may be the "yes" that the agent is waiting for.
            last_message = " ".join(part.strip() for part in parts if _CONTENT.search(part))
            if last_message:
                await self._send_message(chat, last_message)
            elif not turn_index:
                raise _create_error("ended the conversation before it began. Check its goal")
            return

    async def _send_message(self, chat: Chat, text: str) -> None:
        await chat.send(text, attachments=() if chat.history else self.attachments)

    async def _send_placeholder_messages(self, chat: Chat, message_count: int) -> None:
        for turn_index in range(min(message_count, self.max_turns)):
            await self._send_message(chat, "Please go on." if turn_index else self.goal)

    async def _generate_message(self, chat: Chat) -> str:
        mask = SecretMask(get_secrets())
        instructions = mask.apply(_INSTRUCTIONS.format(persona=self.persona, goal=self.goal))
        own_secrets = mask.markers  # The user can give the agent only what its own role holds.
        if self.attachments:
            media_types = ", ".join(item.media_type for item in self.attachments)
            instructions += f"\n\nFiles are attached to your first message: {media_types}."
        if own_secrets:
            instructions += f"\n\n{_MARKER_NOTE}"
        request = self._build_request(chat, instructions, mask)
        try:
            with pause_trial_timer():
                reply = await call_model_with_timeout(self.model, request, self.timeout)
        except ModelError as error:
            raise _create_error(f"could not write. {error}".removesuffix(".")) from error
        if (scope := run_scope.get()) is not None:
            scope.simulator_usage.append(reply.usage or UNKNOWN_USAGE)
        if reply.refused:
            raise _create_error("refused to play its part. Reword its goal, or use another model")
        if reply.cut_off:
            raise _create_error("was cut off by the token limit. Raise the model's max_tokens")
        # Its reasoning would reveal the goal to the agent.
        text, _reasoning = split_reasoning(reply.text)
        if not text.strip():
            raise _create_error(f"wrote nothing. To end the conversation, it must answer {DONE}")
        for marker, secret in own_secrets.items():
            text = text.replace(marker, secret)
        return text

    def _build_request(self, chat: Chat, instructions: str, mask: SecretMask) -> ModelRequest:
        """Build the request with roles reversed: the agent's replies are `user` messages."""
        messages = [ModelMessage("system", instructions), ModelMessage("user", _OPENING_MESSAGE)]
        for message in chat.history:
            if message.reply is None:
                messages.append(ModelMessage("assistant", mask.apply(message.text)))
            else:
                agent_text = "\n\n".join([*message.reply.interim, message.text]).strip()
                files = [rewrite_text(item, mask.apply) for item in message.attachments]
                text = mask.apply(agent_text) or _BLANK_REPLY_MESSAGE
                messages.append(ModelMessage("user", text, attachments=files))
        return ModelRequest(tuple(messages))


def _create_error(problem: str) -> GradingRefused:
    return GradingRefused(RefusalReason.EPISODE_FAILED, f"the simulated user {problem}.")
