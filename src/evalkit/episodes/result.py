"""The result of one episode, before grading."""

import time
from typing import NamedTuple, Self

from evalkit.core.ledger import Ledger
from evalkit.core.outcomes import Refusal


class EpisodeResult(NamedTuple):
    """The input of grading, whether it was executed here, returned by a worker or loaded.

    Attributes:
        ledger: The transcript. Its `failure` is set if the episode did not finish.
        started: The Unix time at which the episode started.
        seconds: The agent's latency over the episode, or `None` if that is unknown.
        unmet: The variables of `Case.needs` that were not set. If any, the episode was skipped.
    """

    ledger: Ledger
    started: float
    seconds: float | None = None
    unmet: tuple[str, ...] = ()

    @classmethod
    def from_failure(cls, failure: Refusal) -> Self:
        """Return the result of an episode of which only `failure` is known."""
        return cls(Ledger(failure=failure), time.time())
