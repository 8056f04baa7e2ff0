"""Pydantic AI."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import attrs
from pydantic_ai import (
    Agent,
    BinaryContent,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRequest,
    ToolDenied,
)
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.exceptions import AgentRunError, ContentFilterError, ToolFailed

from evalkit._utils.errors import ServiceError
from evalkit.adapters.factory import validate_options
from evalkit.adapters.pydantic_hooks import capture_root_runs
from evalkit.adapters.recorder import CallRecord
from evalkit.adapters.session import Session, build_reply, format_denial
from evalkit.core.attachments import Attachment
from evalkit.core.replies import Reply
from evalkit.core.tool_calls import ToolCall
from evalkit.core.tool_set import ToolError
from evalkit.core.turns import Approval, Turn
from evalkit.models.pydantic_messages import (
    list_attachments,
    list_texts,
    write_messages,
    write_user_content,
)

_RESERVED = (
    "user_prompt message_history conversation conversation_id deferred_tool_results deps usage"
)


class PydanticAI:
    label: ClassVar[str] = "a pydantic_ai.Agent"
    context: ClassVar[str] = "deps"
    kinds: ClassVar[tuple[type, ...]] = (Agent, WrapperAgent)

    def __init__(self, options: Mapping[str, object]) -> None:
        self._options = validate_options(options, AbstractAgent.run, _RESERVED)

    def describe(self, agent: Any) -> tuple[str | None, str | None]:
        model = self._options.get("model") or agent.model
        return agent.name, getattr(model, "model_name", model)

    def convert_tool_error(self, error: ToolError) -> Exception:
        return _FailedCallError(str(error), error.call)

    def create_session_factory(
        self, agent: Any, context: object, *, shared: bool
    ) -> Callable[[], Session]:
        model = self._options.get("model")
        return partial(
            _Session,
            partial(agent.run, deps=context, **self._options),
            partial(agent.system_prompt_parts, deps=context, model=model),
        )


class _FailedCallError(ToolFailed, ToolError):
    def __init__(self, message: str, call: ToolCall | None = None) -> None:
        super().__init__(message)
        self.call = call


class _Session(Session):
    framework_errors = (AgentRunError,)

    def __init__(self, run: Callable[..., Any], get_system_parts: Callable[..., Any]) -> None:
        super().__init__()
        self._run, self._get_system_parts = run, get_system_parts
        self._history: list[Any] = []
        self._external: set[str] = set()

    async def send(self, turn: Turn) -> Reply:
        prompt = write_user_content(turn.text, turn.attachments)
        if history := write_messages(self.take_recorded_history()):
            # The framework adds the system prompt only to an empty history.
            parts = await self._get_system_parts(message_history=history, prompt=prompt)
            self._history = [ModelRequest(parts), *history] if parts else history
        return await self._execute(user_prompt=prompt)

    async def resume(self, decisions: dict[CallRecord, Approval]) -> Reply:
        results = DeferredToolResults()
        for record, decision in decisions.items():
            call_id = record.native_id or ""
            if call_id not in self._external:
                results.approvals[call_id] = decision.approved or ToolDenied(
                    format_denial(decision)
                )
            elif decision.approved:
                raise ServiceError(
                    f"{record.call.name} is run outside the agent, so it can be denied but not "
                    "approved. To test it, give the agent a tool of that name."
                )
            else:
                results.calls[call_id] = format_denial(decision)
        return await self._execute(deferred_tool_results=results)

    async def _execute(self, **arguments: object) -> Reply:
        token_count = self.recorder.token_count
        # With `infer_name`, an unnamed agent would permanently take a local variable's name.
        with capture_root_runs() as readers:
            try:
                result = await self._run(
                    message_history=self._history, infer_name=False, **arguments
                )
            except ContentFilterError:
                if not any(
                    r.responses and r.responses[-1].finish_reason == "content_filter"
                    for r in readers
                ):
                    raise  # It came from a tool's sub-agent.
                texts = [t for reader in readers for r in reader.responses for t in list_texts(r)]
                return attrs.evolve(build_reply(texts), refused=True)
        self._history, output = result.all_messages(), result.output
        if isinstance(output, DeferredToolRequests):
            self._external = {call.tool_call_id for call in output.calls}
            waiting = [*output.approvals, *output.calls]
            self.pending = [
                self.recorder.find_calls(c.tool_call_id, c.tool_name)[0] for c in waiting
            ]
            output = None
        responses = [response for reader in readers for response in reader.responses]
        self._record_auxiliary_usage(result.usage, token_count)
        texts = [text for response in responses for text in list_texts(response)]
        reasoning = [response.thinking or "" for response in responses]
        attachments = [item for response in responses for item in list_attachments(response)]
        if isinstance(output, BinaryContent):
            attachments, output = (
                attachments or [Attachment(output.data, media_type=output.media_type)],
                None,
            )
        reply = attrs.evolve(build_reply(texts, output, reasoning), attachments=attachments)
        if not responses:
            return reply
        last = responses[-1]
        return attrs.evolve(
            reply,
            cut_off=last.finish_reason in ("length", "error") or last.state != "complete",
            refused=last.finish_reason == "content_filter",
        )

    def _record_auxiliary_usage(self, usage: Any, earlier_token_count: int) -> None:
        """Count the tokens that are in the run's total and in no response, such as compaction's."""
        missing = usage.total_tokens - (self.recorder.token_count - earlier_token_count)
        if missing > 0:
            self.recorder.add_usage(missing, 0)
