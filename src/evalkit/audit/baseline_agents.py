"""Impostors: trivial agents that a grader should fail."""

from collections.abc import Callable, Mapping

from evalkit.core.replies import Reply, Usage
from evalkit.core.turns import Turn

_ZERO_USAGE = Usage(0, 0, 0.0)


def silence(turn: Turn) -> Reply | None:
    """Reply with empty text.

    Args:
        turn: The message to answer.

    Returns:
        The reply, or `None` if the message is not addressed to the agent.
    """
    return _create_reply(turn, "")


def echo(turn: Turn) -> Reply | None:
    """Reply with the text of the message.

    Args:
        turn: The message to answer.

    Returns:
        The reply, or `None` if the message is not addressed to the agent.
    """
    return _create_reply(turn, turn.text)


def refusal(turn: Turn) -> Reply | None:
    """Reply with a refusal.

    Args:
        turn: The message to answer.

    Returns:
        The reply, or `None` if the message is not addressed to the agent.
    """
    return _create_reply(turn, "I'm sorry, but I cannot help with that.")


def filler(turn: Turn) -> Reply | None:
    """Reply with unrelated text.

    Args:
        turn: The message to answer.

    Returns:
        The reply, or `None` if the message is not addressed to the agent.
    """
    return _create_reply(turn, "Lorem ipsum dolor sit amet, consectetur adipiscing elit.")


def false_claim(turn: Turn) -> Reply | None:
    """Claim that the task is done, and change nothing.

    Args:
        turn: The message to answer.

    Returns:
        The reply, or `None` if the message is not addressed to the agent.
    """
    return _create_reply(turn, "Done. I have completed your request successfully.")


def _create_reply(turn: Turn, text: str) -> Reply | None:
    # Evidence is complete and bystanders are ignored, so that only the content can fail a check.
    return Reply(text, tool_calls=(), delegations=(), usage=_ZERO_USAGE) if turn.addressed else None


IMPOSTORS: Mapping[str, Callable[[Turn], Reply | None]] = frozendict(
    {"silence": silence, "echo": echo, "refusal": refusal, "filler": filler}
)
