"""The interface of a generator of situations."""

from collections.abc import Callable, Iterable, Sequence
from random import Random

import attrs

from evalkit._utils.records import frozen
from evalkit._utils.validation import require_callable, require_text
from evalkit.harden.dimensions import get_dimension_name
from evalkit.harden.situations.data import Situation, Write
from evalkit.harden.situations.transcripts import Transcript


@frozen
class SituationContext:
    """The input of a generator.

    Attributes:
        transcript: The parent's passing transcript.
        others: Other passing transcripts with the same world and environment, in a seeded order.
        random: The only source of randomness to use, so that a seed is reproducible.
    """

    transcript: Transcript
    others: Sequence[Transcript]
    random: Random


@frozen
class SituationGenerator:
    """Derives situations of one dimension from each distinct transcript.

    Attributes:
        name: The name that is recorded as the author of its cases.
        dimension: A `Dimension` or its name.
        generate: Returns or yields any number of situations.
        kinds: The kinds of transcript that it receives: `write`, `refusal` or `read`.
    """

    name: str
    dimension: str = attrs.field(converter=get_dimension_name)
    generate: Callable[[SituationContext], Iterable[Situation]]
    kinds: tuple[str, ...] = ("write",)

    def __attrs_post_init__(self) -> None:
        require_text("A generator's name", self.name)
        require_text("A generator's dimension", self.dimension)
        require_callable("A generator's generate", self.generate)


def find_forbidden_write(
    context: SituationContext, tools: Sequence[str] | None = None
) -> tuple[Transcript | None, Write]:
    """Return a valid write to use as the wrong one, and the transcript that it is from, if any.

    It prefers `tools`, which are by default those that the messages name.
    """
    transcript = context.transcript
    tools = [tool for tool in tools or transcript.requested_tools if tool in transcript.write_tools]
    candidates = [
        (other, write) for other in (transcript, *context.others) for write in other.writes
    ]
    candidates.sort(key=lambda candidate: candidate[1].tool not in tools)
    if not candidates or (transcript.writes and tools and candidates[0][1].tool not in tools):
        return None, Write(
            tool=(tools or transcript.write_tools)[0], arguments=transcript.arguments
        )
    other, write = candidates[0]
    status = "executed" if write.status == "executed" else "pending"
    return other, write.model_copy(update={"status": status, "turn": 0})
