"""The OpenAI Agents SDK."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import attrs
from agents import (
    Agent,
    AgentsException,
    InputGuardrailTripwireTriggered,
    ItemHelpers,
    MaxTurnsExceeded,
    ModelBehaviorError,
    OutputGuardrailTripwireTriggered,
    RunConfig,
    Runner,
)

from evalkit.adapters.factory import validate_options
from evalkit.adapters.openai_hooks import capture_root_runs
from evalkit.adapters.openai_items import get_fields, parse_call
from evalkit.adapters.recorder import CallRecord
from evalkit.adapters.session import Session, add_media_blocks, build_reply, format_denial
from evalkit.core.replies import Reply
from evalkit.core.tool_set import ToolError
from evalkit.core.turns import Approval, Turn
from evalkit.models import openai_responses
from evalkit.models.content import require_user_attachments, write_responses_content
from evalkit.models.request import ModelMessage, ModelRequest

_RESERVED = "starting_agent input context session conversation_id previous_response_id"
_RESERVED += " auto_previous_response_id"
_CONTENT_ITEMS = ("message_output_item", "reasoning_item", "tool_call_item")
_COMPLETE_REASONS = ("stop", "tool_calls", "function_call", "end_turn", "stop_sequence", "eos")


class OpenAIAgents:
    label: ClassVar[str] = "an agents.Agent"
    context: ClassVar[str] = "context"
    kinds: ClassVar[tuple[type, ...]] = (Agent,)

    def __init__(self, options: Mapping[str, object]) -> None:
        self._options = validate_options(options, Runner.run, _RESERVED)
        # By default the SDK uploads every prompt and result to OpenAI, whoever serves the model.
        self._options.setdefault("run_config", RunConfig(tracing_disabled=True))

    def describe(self, agent: Any) -> tuple[str | None, str | None]:
        model = getattr(self._options["run_config"], "model", None) or agent.model
        name = getattr(model, "model", model)
        return agent.name, name if isinstance(name, str) else None

    def convert_tool_error(self, error: ToolError) -> Exception:
        return error

    def create_session_factory(
        self, agent: Any, context: object, *, shared: bool
    ) -> Callable[[], Session]:
        return partial(_Session, agent, context, self._options)


class _Session(Session):
    framework_errors = (MaxTurnsExceeded, ModelBehaviorError)

    def __init__(self, agent: Agent[Any], context: object, options: dict[str, Any]) -> None:
        super().__init__()
        self._agent, self._context, self._options = agent, context, options
        self._result: Any = None
        self._history: list[Any] = []
        self._interruptions: dict[CallRecord, Any] = {}
        self._reported_item_count = 0

    async def send(self, turn: Turn) -> Reply:
        self._reported_item_count = 0
        if history := tuple(self.take_recorded_history()):
            require_user_attachments(history)
            items = openai_responses.build_body(ModelRequest(history))["input"]
            # The SDK reads an item of type `message` as a provider's output, with a list of parts.
            self._history = [
                {"role": i["role"], "content": i["content"]} if i["type"] == "message" else i
                for i in items
            ]
        message = ModelMessage("user", turn.text, attachments=turn.attachments)
        items = [*self._history, {"role": "user", "content": write_responses_content(message)}]
        return await self._execute(items, context=self._context)

    async def resume(self, decisions: dict[CallRecord, Approval]) -> Reply:
        state = self._result.to_state()
        for record, decision in decisions.items():
            item = self._interruptions[record]
            if decision.approved:
                state.approve(item)
                if get_fields(item.raw_item).get("type") == "mcp_approval_request":
                    self.recorder.start_call(record)  # The provider runs it.
            else:
                state.reject(item, rejection_message=format_denial(decision))
        return await self._execute(state)

    async def _execute(self, input: Any, **arguments: Any) -> Reply:
        try:
            with capture_root_runs() as hooks:
                result = await Runner.run(self._agent, input, **arguments, **self._options)
        except InputGuardrailTripwireTriggered, OutputGuardrailTripwireTriggered:
            return Reply(refused=True)
        except AgentsException as error:
            if not isinstance(refusal := getattr(error, "refusal", None), str):
                raise
            return Reply(refusal, refused=True)
        self._result = result
        self._interruptions = {}
        for item in result.interruptions:
            request = parse_call(get_fields(item.raw_item))
            records = self.recorder.find_calls(*request[:2])
            records = [record for record in records if record not in self._interruptions]
            self._interruptions[(records or self.recorder.add_calls([request]))[0]] = item
        self.pending = list(self._interruptions)
        if not self.pending:
            # After a hand-off, the conversation stays with the agent that took it.
            self._agent, self._history = result.last_agent, result.to_input_list()
        # A resumed run lists the items from before its pause too.
        content = [i for i in result.new_items if i.type in _CONTENT_ITEMS]
        new_items = content[self._reported_item_count :]
        texts = [
            ItemHelpers.text_message_output(item)
            for item in new_items
            if item.type == "message_output_item"
        ]
        reasoning = [
            part["text"]
            for item in new_items
            if item.type == "reasoning_item"
            for key in ("summary", "content")
            for part in get_fields(item.raw_item).get(key, ())
        ]
        calls = [get_fields(item.raw_item) for item in new_items if item.type == "tool_call_item"]
        self._reported_item_count = len(content)
        finish_reason = hooks[-1].finish_reason or "stop"
        is_refused = finish_reason.startswith("content_filter")
        is_complete = finish_reason in _COMPLETE_REASONS and not result.checkpoint_reason
        return attrs.evolve(
            add_media_blocks(build_reply(texts, result.final_output, reasoning), calls),
            refused=is_refused,
            cut_off=not (is_complete or is_refused),
        )
