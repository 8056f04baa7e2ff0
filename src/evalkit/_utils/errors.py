"""evalkit's exception classes."""

from enum import StrEnum


class EvalkitError(Exception):
    """The base class of evalkit's exceptions. The message names the cause and the fix."""


class ConfigError(EvalkitError, ValueError):
    """An invalid argument, definition, setting or input file. The command line exits 2."""


class StoreError(EvalkitError):
    """The store cannot be opened, read or written."""


class ServiceError(EvalkitError):
    """A model or an HTTP service returned no usable response.

    Args:
        message: The cause and the fix.
        status: The HTTP status, if there was a response.
        fatal: Whether every other trial would fail in the same way. If so, the run stops.
    """

    def __init__(self, message: str, *, status: int | None = None, fatal: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.fatal = fatal


class ModelError(ServiceError):
    """A model returned no usable response."""


class RefusalReason(StrEnum):
    """Why a trial has no grade."""

    AGENT_FAILED = "agent_failed"
    TIMED_OUT = "timed_out"
    NEVER_READY = "never_ready"
    RESPONSE_COUNT = "response_count"
    STALE_EVIDENCE = "stale_evidence"
    CHECK_CRASHED = "check_crashed"
    EPISODE_FAILED = "episode_failed"


class GradingRefused(EvalkitError):
    """The evidence cannot be graded. In a run, the trial is errored.

    Args:
        reason: The category of the failure.
        detail: A description of the failure.
    """

    def __init__(self, reason: RefusalReason, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"
