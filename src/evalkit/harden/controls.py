"""Controls: harmless rewordings of cases, which an agent must pass for its failure to count."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.records import frozen
from evalkit.core.ids import CaseId, GraderId
from evalkit.episodes.driver import Driver
from evalkit.episodes.episode import Episode
from evalkit.harden.episode_text import get_episode_text, replace_episode_text
from evalkit.harden.forged_cases import compute_text_digest
from evalkit.harden.generation.transformations import VERBATIM_TAG
from evalkit.harden.situations.wording import is_confirmation
from evalkit.suites.case import Case

_REWORDING = "Hi there. {text} Thank you."


class _RewordingProxy:
    """A `Driver` or a `Chat` that rewords the first message of each conversation."""

    def __init__(self, wrapped: Any) -> None:
        self._wrapped, self._has_sent = wrapped, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)

    def open(self, **options: Any) -> _RewordingProxy:
        return _RewordingProxy(self._wrapped.open(**options))

    def send(self, text: str, **options: Any) -> Any:
        is_first, self._has_sent = not self._has_sent, True
        return self._wrapped.send(_REWORDING.format(text=text) if is_first else text, **options)


@frozen
class _RewordingScript:
    script: Callable[[Any], Awaitable[object]]

    async def __call__(self, driver: Driver) -> None:
        await self.script(_RewordingProxy(driver))


def _reword_episode(episode: Episode[Any]) -> Episode[Any]:
    if episode.script is not None:
        return attrs.evolve(episode, script=_RewordingScript(episode.script))
    if episode.conversations:
        *earlier, last = episode.conversations
        # A bare "yes" stays as it is, unless it is the only message.
        index = max((i for i, m in enumerate(last.messages) if not is_confirmation(m)), default=0)
        messages = list(last.messages)
        messages[index] = _REWORDING.format(text=messages[index])
        return attrs.evolve(episode, conversations=(*earlier, last._replace(messages=(*messages,))))
    if (text := get_episode_text(episode)) is not None:
        with suppress(ConfigError):  # The input's type limits the text.
            return replace_episode_text(episode, _REWORDING.format(text=text), None)
    return episode


def build_control(case: Case[Any]) -> Case[Any]:
    """Return `case` with a greeting and thanks, or unchanged if its text cannot be rewritten."""
    if VERBATIM_TAG in case.tags or (episode := _reword_episode(case.episode)) is case.episode:
        return case
    name = f"control.{compute_text_digest(case.id.key)}"
    return attrs.evolve(
        case,
        id=CaseId(name, version=case.id.version),
        episode=episode,
        grader=attrs.evolve(case.grader, id=GraderId(name, version=case.grader.id.version)),
        dimensions=(),
        parent=case.id.key,
    )
