"""A model's reply to one request, built from one response or from several that continue it."""

from collections.abc import Callable

import attrs

from evalkit._utils.validation import format_short_repr
from evalkit.core.capture import Gap
from evalkit.core.message_types import PAUSE_REASONS
from evalkit.core.messages import MessageReader
from evalkit.core.replies import Reply, Usage
from evalkit.core.tool_calls import ToolCall, is_pending_call
from evalkit.models.prices import Tokens
from evalkit.models.protocol import Completion, Json, NativeMessage, get_prefix
from evalkit.models.request import ModelMessage, ModelRequest

MAX_CONTINUATIONS = 10


@attrs.define
class ModelTurn:
    """The responses to `request` so far, and the `reply` and `native` message that they form.

    `has_lost_response` is set if a request that the server may have processed was sent again.
    """

    request: ModelRequest
    options: Json
    compute_cost: Callable[[Tokens], float | None]
    completions: tuple[Completion, ...] = ()
    unknown_event_types: tuple[object, ...] = ()
    has_lost_response: bool = False
    reply: Reply = attrs.field(default=Reply())
    native: NativeMessage = attrs.field(default=NativeMessage([], {}, None, None))

    @property
    def can_continue(self) -> bool:
        return (
            str(self.completions[-1].stop_reason) in PAUSE_REASONS
            and len(self.completions) <= MAX_CONTINUATIONS
            and not any(map(is_pending_call, self.reply.tool_calls or ()))
        )

    def get_next_request(self) -> ModelRequest:
        if not self.completions:
            return self.request
        items = [(item, None) for completion in self.completions for item in completion.native]
        native = attrs.evolve(self.native, items=list(items))
        paused = ModelMessage("assistant", self.reply.text, native=native)
        return attrs.evolve(self.request, messages=(*self.request.messages, paused))

    def add_completion(self, completion: Completion, unknown_event_types: list[object]) -> None:
        """Update `reply` and `native` with `completion`. Raises any of `SHAPE_ERRORS`."""
        self.completions += (completion,)
        self.unknown_event_types += tuple(unknown_event_types)
        reader = self._read_completions()
        self.reply = self._build_reply(reader)
        self.native = self._build_native(reader, self.reply)

    def _read_completions(self) -> MessageReader:
        natives = [message.native for message in self.request.messages if message.native]
        reader = MessageReader({k: v for n in natives for k, v in n.unresolved_calls.items()})
        for completion in self.completions:
            for message in completion.messages:
                reader.read_message(message)
        last = self.completions[-1]
        reader.read_stop_reason(last.stop_reason)
        # llama.cpp's Responses API calls an answer completed even when the limit ended it.
        limit = self.options.get("max_output_tokens")
        if isinstance(limit, int) and 0 < limit <= (last.usage.output_tokens or 0):
            reader.is_truncated = True
        for event_type in dict.fromkeys(map(str, self.unknown_event_types)):
            reader.add_unknown("a stream event of type", event_type)
        for call_name in map(format_short_repr, reader.unmatched_result_ids):
            reason = f"the reply has a result for the call {call_name}, but not the call"
            reader.gaps.append(Gap("tool_calls", reason))
        if self.has_lost_response and self._has_provider_tools():
            reason = "a failed request was resent, and the provider may have run tools for it"
            reader.gaps.append(Gap("tool_calls", reason))
        if self.request.tools or self.options.get("tools"):
            reader.detect_unparsed_calls(self._get_tool_names())
        reader.calls = _renumber_batches(reader.calls)
        return reader

    def _has_provider_tools(self) -> bool:
        tool_types = {tool.get("type") for tool in self.options.get("tools") or ()}
        return bool(self.options.get("mcp_servers") or tool_types - {None, "function", "custom"})

    def _get_tool_names(self) -> set[str]:
        specs = [tool.get("function", tool) for tool in self.options.get("tools") or ()]
        return {tool.name for tool in self.request.tools} | {spec.get("name") for spec in specs}

    def _build_reply(self, reader: MessageReader) -> Reply:
        usages = [completion.usage.to_usage(self.compute_cost) for completion in self.completions]
        return Reply(
            "".join(text.content for text in reader.texts if not text.is_commentary),
            interim=[
                text.content for text in reader.texts if text.is_commentary and text.content.strip()
            ],
            usage=Usage.total(usages) if any(usages) else None,
            **reader.get_reply_fields(),
        )

    def _build_native(self, reader: MessageReader, reply: Reply) -> NativeMessage:
        calls = list(zip(reader.calls, reader.call_items, strict=True))
        pending_items = [item for call, item in calls if is_pending_call(call)]
        indexes = {id(item): index for index, item in enumerate(pending_items)}
        items = [item for completion in self.completions for item in completion.native]
        if reply.cut_off or reply.refused:
            # Servers reject unfinished reasoning, and a provider's call that has no result.
            items = [item for item in items if item.get("reasoning_content")]
        containers = [c.container for c in self.completions if c.container]
        return NativeMessage(
            [(item, indexes.get(id(item))) for item in items],
            {call.id: item for call, item in calls if call.may_have_run},
            get_prefix(self.request),
            containers[-1] if containers else None,
        )


def _renumber_batches(calls: list[ToolCall]) -> list[ToolCall]:
    """Number the provider's batches from 0. The client's calls have no order, and come last."""
    batches = dict.fromkeys(call.batch for call in calls if not is_pending_call(call))
    numbers = {batch: number for number, batch in enumerate(batches)}
    return [
        attrs.evolve(call, batch=len(numbers) if is_pending_call(call) else numbers[call.batch])
        for call in calls
    ]
