"""The stored record of a judge and of its calls."""

from typing import Any, Protocol

import attrs

from evalkit._utils.constraints import Count
from evalkit._utils.records import frozen
from evalkit.core.replies import UNKNOWN_USAGE, Usage


@frozen
class JudgeInfo:
    """A judge's identity. `fingerprint` changes with anything that could change its verdicts."""

    model: str
    settings: dict[str, Any] = attrs.field(hash=False)
    prompt_version: int
    fingerprint: str


@frozen
class Judgment:
    """The judge's calls for one trial. Its verdicts are in the trial's checks.

    Attributes:
        judge: The judge's identity.
        calls: The number of model calls. It is 0 for a cached verdict.
        usage: The usage of those calls.
        problem: The error that prevented a verdict.
        answer: The model's response, if it was rejected.
        fatal: Whether the error stopped the run.
        status: The HTTP status of a fatal error.
    """

    judge: JudgeInfo
    calls: Count
    usage: Usage = UNKNOWN_USAGE
    problem: str | None = None
    answer: str | None = None
    fatal: bool = False
    status: int | None = None


class VerdictCache(Protocol):
    """The cache of a judge's accepted verdicts."""

    def get_verdict(self, key: str) -> str | None: ...

    def cache_verdict(self, key: str, verdict: str) -> None: ...
