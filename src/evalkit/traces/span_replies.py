"""Turns of spans as replies, and a conversation of them as a trace."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from evalkit._utils.errors import RefusalReason
from evalkit._utils.json_value import list_strings
from evalkit._utils.validation import format_short_repr
from evalkit.core import message_types
from evalkit.core.capture import EvidenceKind, Gap
from evalkit.core.ledger import MISSING_INPUT, Entry, Ledger
from evalkit.core.messages import UNPARSED_ARGUMENTS
from evalkit.core.outcomes import Refusal
from evalkit.core.reasoning import split_reasoning
from evalkit.core.replies import Reply, Usage
from evalkit.core.text_calls import has_unparsed_call
from evalkit.core.tool_calls import ToolCall
from evalkit.traces.call_matching import CallRecord, pair_calls
from evalkit.traces.conventions import Step
from evalkit.traces.parts import CallRequest, Media, Reasoning, SpanMessage, Text, Unreadable
from evalkit.traces.span_tree import SpanTree
from evalkit.traces.span_turns import SpanTurn, find_turn_start, split_turns
from evalkit.traces.tool_results import NO_ERROR_FLAG, ErrorPredicate, classify_result
from evalkit.traces.trace import CONTENT_KINDS, Trace, create_gaps, create_replied, create_sent

_NO_CONTENT = (
    "the trace has no content for a model call; enable content capture in the instrumentation, "
    "and include any log records"
)
_KNOWN_FINISH_REASONS = (
    message_types.END_REASONS
    | message_types.TOOL_USE_REASONS
    | message_types.REFUSAL_REASONS
    | message_types.TOKEN_LIMIT_REASONS
)


def build_trace(
    trace_id: str, source: str, trees: Sequence[SpanTree], is_error: ErrorPredicate | None
) -> Trace:
    """Return the trace of `trees`, which are one conversation in start order."""
    turns = split_turns(trees)
    entries: list[Entry] = []
    durations = [_measure_seconds(turn) for turn in turns]
    for turn, seconds in zip(turns, durations, strict=True):
        history, user_texts = _split_inputs(turn.inputs)
        if turn is turns[0]:
            entries += _iterate_history(history)
        entries += map(create_sent, user_texts or [MISSING_INPUT])
        gaps = []
        if MISSING_INPUT in (user_texts or [MISSING_INPUT]):
            gaps.append(Gap(EvidenceKind.TEXT, "the trace does not have the user's message"))
        if reason := turn.missing_span_reason:
            gaps += create_gaps(reason)
            seconds = None  # The remaining spans give only a lower bound.
        elif turn.error is None and _ends_early(turn):
            reason = "the trace ends with a tool call, so later spans may be missing"
            gaps += create_gaps(reason)
        reply = build_reply(turn, is_error, gaps)
        entries.append(create_replied(reply, graded=turn.error is None, seconds=seconds))
    error = next(filter(None, (turn.error for turn in turns)), None)
    steps = (step for turn in turns for step in (*turn.main_steps, turn.agent) if step)
    start = min((span.start for turn in turns for span in turn.spans), default=0)
    return Trace(
        trace_id,
        Ledger(tuple(entries), Refusal(RefusalReason.AGENT_FAILED, error) if error else None),
        started=start / 1e9 or None,
        seconds=None if None in durations else sum(filter(None, durations)),
        system=next(filter(None, (step.system for step in steps)), None),
        source=source,
    )


def build_reply(turn: SpanTurn, is_error: ErrorPredicate | None, gaps: Sequence[Gap] = ()) -> Reply:
    """Return the reply of `turn`, with `gaps` added to its own."""
    all_gaps = list(turn.gaps)
    for step in turn.model_steps:
        all_gaps += _find_output_gaps(step)
    if not turn.model_steps:
        all_gaps += create_gaps("the trace has no model span in a known convention", CONTENT_KINDS)
    calls = [_build_call(record, is_error, all_gaps) for record in turn.calls]
    usage = _sum_usage(turn, all_gaps)
    texts = [_read_answer(step) for step in turn.main_steps]
    answer = next(filter(str.strip, reversed(texts)), "")
    # An agent may change its answer after the model, or call another model to check it.
    if turn.agent and (final := _read_answer(turn.agent)).strip():
        answer = next((text for text in texts if text.strip() == final.strip()), final)
    finish_reason = turn.main_steps[-1].finish_reason if turn.main_steps else None
    reasoning = (part for step in turn.main_steps for part in step.list_output_parts(Reasoning))
    return Reply(
        answer,
        tool_calls=calls if calls or any(step.outputs for step in turn.model_steps) else None,
        usage=usage,
        interim=[text for text in _list_texts(turn) if text.strip() and text != answer],
        reasoning="".join(part.content for part in reasoning),
        refused=finish_reason in message_types.REFUSAL_REASONS,
        cut_off=finish_reason in message_types.TOKEN_LIMIT_REASONS,
        gaps=[*all_gaps, *gaps],
    )


def _read_answer(step: Step) -> str:
    return next(filter(str.strip, reversed(_list_output_texts(step))), "")


def _list_output_texts(step: Step) -> list[str]:
    messages = (message for message in step.outputs or () if message.role == "assistant")
    return [split_reasoning(message.join_text())[0] for message in messages]


def _list_texts(turn: SpanTurn) -> list[str]:
    return [text for step in turn.main_steps for text in _list_output_texts(step)]


def _find_output_gaps(step: Step) -> Iterator[Gap]:
    if step.error is not None:
        return
    reasons = [
        f"a model's output has {part.description}" for part in step.list_output_parts(Unreadable)
    ]
    if step.outputs is None or Text(None) in step.list_output_parts(Text):
        reasons.append(_NO_CONTENT)
    elif any(message.role != "assistant" and message.join_text() for message in step.outputs):
        reasons.append("a model's output has text whose role is not 'assistant'")
    if step.finish_reason is not None and step.finish_reason not in _KNOWN_FINISH_REASONS:
        reasons.append(f"a model stopped with the reason {format_short_repr(step.finish_reason)}")
    if not step.list_output_parts(CallRequest):
        if step.finish_reason in message_types.TOOL_USE_REASONS:
            reasons.append("a model stopped for a tool call that the trace does not have")
        elif any(has_unparsed_call(text, None) for text in _list_output_texts(step)):
            yield Gap(EvidenceKind.TOOL_CALLS, "a model returned a tool call as text")
    for reason in reasons:
        yield from create_gaps(reason, CONTENT_KINDS)
    for part in step.list_output_parts(Media):
        yield Gap(EvidenceKind.TEXT, f"a model's output has a {part.type_name!r} block")


def _build_call(record: CallRecord, is_error: ErrorPredicate | None, gaps: list[Gap]) -> ToolCall:
    call, results = record.build_call(), record.list_results()
    if call.arguments == {UNPARSED_ARGUMENTS: None}:
        gaps += create_gaps(f"the trace has no arguments for {call.name}", CONTENT_KINDS)
    is_flagged = any(result.is_error is not None for result in results)
    if not is_flagged and (is_error is None or call.result is None):
        reason = f"the trace has no result of {call.name}"
        gaps.append(Gap(EvidenceKind.TOOL_ERRORS, reason) if call.result is None else NO_ERROR_FLAG)
    return call if call.result is None else classify_result(call, is_error)


def _sum_usage(turn: SpanTurn, gaps: list[Gap]) -> Usage | None:
    """Add up the model calls. An agent span repeats their sum, so it counts only without them."""
    usages = [step.usage for step in turn.model_steps if step.usage or step.error is None]
    if not any(usages):
        return turn.agent.usage if turn.agent else None
    if None in usages:
        gaps.append(Gap(EvidenceKind.USAGE, "the trace has usage for only some model calls"))
    return Usage.total(filter(None, usages))


def _ends_early(turn: SpanTurn) -> bool:
    """Return whether the last model call requested a tool, and the turn has no recorded end."""
    if not turn.main_steps:
        return False
    last_step, agent = turn.main_steps[-1], turn.agent
    requests = [
        call for _, call in pair_calls(last_step.outputs or ()) if isinstance(call, CallRecord)
    ]
    if all(call.is_resolved for call in requests) and not any(
        call.batch is None and call.execution and call.execution.span.start > last_step.span.end
        for call in turn.calls
    ):
        return False
    if agent is None:
        return True
    if agent.usage and agent.usage.total_tokens:
        total = Usage.total(step.usage for step in turn.model_steps)
        if agent.usage.total_tokens == total.total_tokens:
            return False
    results = [result.value for call in turn.calls[-1:] for result in call.list_results()]
    return _read_answer(agent) not in filter(None, list_strings(results))


def _measure_seconds(turn: SpanTurn) -> float | None:
    if not turn.spans or not all(0 < span.start <= span.end for span in turn.spans):
        return None
    return (max(span.end for span in turn.spans) - min(span.start for span in turn.spans)) / 1e9


def _split_inputs(inputs: list[SpanMessage]) -> tuple[list[SpanMessage], list[str]]:
    """Return the repeated history, and the texts of the user's latest consecutive messages."""
    start = end = find_turn_start(inputs)
    while start and inputs[start - 1].is_user_input:
        start -= 1
    return inputs[:start], [_format_user_text(message) for message in inputs[start:end]]


def _format_user_text(message: SpanMessage) -> str:
    texts = [
        f"[{part.type_name}]" if isinstance(part, Media) else part.content
        for part in message.parts
        if isinstance(part, (Media, Text))
    ]
    return MISSING_INPUT if not texts or None in texts else "\n".join(filter(None, texts))


def _iterate_history(history: list[SpanMessage]) -> Iterator[Entry]:
    messages = (message for message in history if message.role != "system")
    for index, (is_user, group) in enumerate(groupby(messages, lambda each: each.is_user_input)):
        if is_user:
            yield from (create_sent(_format_user_text(each), graded=False) for each in group)
            continue
        if index == 0:
            yield create_sent(MISSING_INPUT, graded=False)
        answers = list(group)
        texts = [m.join_text() for m in answers if m.role == "assistant" and m.join_text().strip()]
        calls = [
            item.build_call() for _, item in pair_calls(answers) if isinstance(item, CallRecord)
        ]
        is_incomplete = any(
            isinstance(part, Unreadable) or part == Text(None) for m in answers for part in m.parts
        )
        gaps = create_gaps(_NO_CONTENT, CONTENT_KINDS) if is_incomplete else []
        reply = Reply(texts[-1] if texts else "", interim=texts[:-1], tool_calls=calls, gaps=gaps)
        yield create_replied(reply, graded=False)
