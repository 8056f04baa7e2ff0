"""Access to the one text of an episode that forging rewrites.

In a conversation it is the last message. In a workflow it is the input's longest string.
"""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any

import attrs
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from evalkit._utils.errors import ConfigError
from evalkit._utils.json_value import to_json_value
from evalkit._utils.records import frozen
from evalkit.core.attachments import Attachment
from evalkit.core.turns import ConversationKind
from evalkit.episodes.driver import Driver
from evalkit.episodes.episode import ConversationScript, Episode

SOMEONE_ELSE = "someone else"

type _JsonPath = tuple[str | int, ...]


def get_episode_text(episode: Episode[Any]) -> str | None:
    """Return the text, or `None` for a script or input that has none or cannot be rebuilt."""
    if episode.script is not None:
        return None
    if episode.conversations:
        return episode.conversations[-1].messages[-1] or None
    text, _ = _find_longest_text(to_json_value(episode.input))
    try:
        return text if text and replace_input_text(episode.input, text) == episode.input else None
    except ConfigError:
        return None


def get_setup_and_text(episode: Episode[Any]) -> tuple[str | None, str | None]:
    """Return an earlier conversation's message and the text, which together identify a case."""
    if isinstance(script := episode.script, _SequentialWorkflowScript):
        return _find_longest_text(to_json_value(script.setup_input))[0], _find_longest_text(
            to_json_value(script.graded_input)
        )[0]
    earlier = episode.conversations[0].messages[0] if len(episode.conversations) > 1 else None
    return earlier, get_episode_text(episode)


def replace_episode_text(episode: Episode[Any], text: str, setup: str | None) -> Episode[Any]:
    """Return `episode` with `text`, preceded by another sender's conversation with `setup`."""
    if episode.conversations:
        *earlier, last = episode.conversations
        if setup is not None:
            earlier.insert(0, ConversationScript(SOMEONE_ELSE, (setup,), graded=False))
        last = last._replace(messages=(*last.messages[:-1], text))
        kind = episode.kind if setup is None else "cross-conversation"
        return attrs.evolve(episode, kind=kind, conversations=(*earlier, last))
    graded_input = replace_input_text(episode.input, text)
    script = (
        None
        if setup is None
        else _SequentialWorkflowScript(
            replace_input_text(episode.input, setup), graded_input, episode.attachments
        )
    )
    return attrs.evolve(episode, input=graded_input, script=script)


@frozen
class _SequentialWorkflowScript:
    """Run a workflow for another sender, and then the graded workflow on the same agent."""

    setup_input: object
    graded_input: object
    attachments: tuple[Attachment, ...] = ()  # They count in the episode's fingerprint.

    def __fingerprint__(self) -> object:
        return self.setup_input, self.graded_input

    async def __call__(self, driver: Driver) -> None:
        kind = ConversationKind.WORKFLOW
        await driver.open(sender=SOMEONE_ELSE, graded=False, kind=kind).submit(self.setup_input)
        await driver.open(kind=kind).submit(self.graded_input, attachments=self.attachments)


def replace_input_text(workflow_input: object, text: str) -> object:
    root = [to_json_value(workflow_input)]
    *path, last = _find_longest_text(root)[1]
    container: Any = root
    for key in path:
        container = container[key]
    container[last] = text
    input_type: type = type(workflow_input)
    try:
        return _get_type_adapter(input_type).validate_json(json.dumps(root[0]))
    except ValidationError as error:
        problem = error.errors()[0]["msg"]
        raise ConfigError(f"the text does not fit a {input_type.__name__}: {problem}") from None
    except PydanticUserError:
        raise ConfigError(f"a {input_type.__name__} cannot be made from JSON") from None


@cache
def _get_type_adapter(input_type: type) -> TypeAdapter[Any]:
    return TypeAdapter(input_type)


def _find_longest_text(value: object) -> tuple[str, _JsonPath]:
    """Return the string with the most words, so that a long id or URL is not selected."""
    texts = _iterate_texts(value, ())
    return max(texts, key=lambda pair: (len(pair[0].split()), len(pair[0])), default=("", ()))


def _iterate_texts(value: object, path: _JsonPath) -> Iterator[tuple[str, _JsonPath]]:
    if isinstance(value, str):
        yield value, path
    elif isinstance(value, (dict, list)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _iterate_texts(item, (*path, key))
