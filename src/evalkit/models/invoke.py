"""Calling any model, whether a `ChatModel` or a user's function."""

import asyncio
import inspect
from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import attrs

from evalkit._utils.errors import ConfigError, ModelError
from evalkit._utils.threads import is_async
from evalkit._utils.validation import format_short_repr
from evalkit.core.attachments import ReadTracker
from evalkit.core.replies import Reply
from evalkit.core.scope import TrialTimer, trial_timer
from evalkit.models.request import Model, ModelRequest


class DescribedModel(ABC):
    """A model that reports its name and the settings that can affect its replies."""

    __slots__ = ()

    name: str

    @abstractmethod
    def get_settings(self) -> dict[str, Any]:
        """Return the settings that can affect a reply, as JSON data without credentials."""

    def list_credentials(self) -> list[str]:
        """Return the credentials that the model was constructed with, for redaction."""
        return []

    @abstractmethod
    async def answer(self, request: ModelRequest) -> tuple[Reply, Any]:
        """Return the reply to `request`, and the `ModelMessage.native` value for that reply."""


async def invoke_model(model: Model, request: ModelRequest) -> Reply:
    """Return the model's reply to `request`. Any failure is raised as `ModelError`."""
    if not any(message.attachments for message in request.messages):
        return await _call_model(model, request)
    tracker = ReadTracker()
    messages = [
        attrs.evolve(m, attachments=tracker.track(m.attachments)) if m.role == "user" else m
        for m in request.messages
    ]
    reply = await _call_model(model, attrs.evolve(request, messages=tuple(messages)))
    if unread := tracker.describe_unread():
        raise ModelError(
            f"The model {get_model_name(model)} answered without reading the attachment {unread}. "
            "Pass the `attachments` of each message to the model."
        )
    return reply


async def _call_model(model: Model, request: ModelRequest) -> Reply:
    try:
        # A blocking function must not stall other trials or prevent the timeout.
        answer: object = (
            model(request) if is_async(model) else await asyncio.to_thread(model, request)
        )
        if inspect.isawaitable(answer):
            answer = await answer
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(
            f"The model {get_model_name(model)} raised {type(error).__name__}: {error}"
        ) from error
    if isinstance(answer, str):
        return Reply(answer)
    if isinstance(answer, Reply):
        return answer
    raise ModelError(
        f"The model {get_model_name(model)} returned {format_short_repr(answer)}. "
        "Return a str or an ek.Reply."
    )


def get_model_name(model: Model) -> str:
    """Return a `ChatModel`'s name, or the module-qualified name of a function."""
    inner: object = model
    while isinstance(inner, partial):
        inner = inner.func
    if isinstance(inner, DescribedModel):
        return inner.name
    return f"{inner.__module__}.{getattr(inner, '__qualname__', type(inner).__qualname__)}"


def get_model_settings(model: object) -> dict[str, Any]:
    """Return a `ChatModel`'s settings, or an empty dict for a function."""
    return model.get_settings() if isinstance(model, DescribedModel) else {}


DEFAULT_TIMEOUT = 600.0


def require_model(argument: str, model: object) -> None:
    if not callable(model) or isinstance(model, type):
        raise ConfigError(
            f"{argument} must be an ek.ChatModel, a Pydantic AI model or an async function, "
            f"not {format_short_repr(model)}. For a model's name, write ek.ChatModel(name)."
        )


async def call_model_with_timeout(model: Model, request: ModelRequest, timeout: float) -> Reply:
    """Call `invoke_model`, and raise `ModelError` after `timeout` seconds without retry delays."""
    timer = TrialTimer()

    async def invoke_with_timer() -> Reply:
        trial_timer.set(timer)
        try:
            return await invoke_model(model, request)
        except SystemExit as error:  # Raised from a task, it would stop the event loop.
            raise ModelError(f"The model {get_model_name(model)} called sys.exit.") from error

    # A separate task can be abandoned, even if the model ignores cancellation.
    task = asyncio.Task(invoke_with_timer(), loop=asyncio.get_running_loop(), eager_start=True)
    try:
        while not task.done() and (remaining_seconds := timeout - timer.get_elapsed_seconds()) > 0:
            await asyncio.wait([task], timeout=max(remaining_seconds, 0.01))
    finally:
        has_timed_out = task.cancel()
    if has_timed_out:
        raise ModelError(
            f"The model {get_model_name(model)} gave no answer in {timeout:g} s. "
            "If it needs longer, raise timeout=."
        )
    if task.cancelled():
        raise ModelError(f"The model {get_model_name(model)} raised CancelledError.")
    return task.result()
