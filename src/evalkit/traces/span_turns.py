"""The steps of a conversation's traces, divided into turns."""

from collections.abc import Iterable

import attrs

from evalkit._utils.validation import format_short_repr
from evalkit.core.capture import EvidenceKind, Gap
from evalkit.traces.call_matching import CallIndex, CallRecord, pair_calls
from evalkit.traces.conventions import SpanKind, Step, get_span_error
from evalkit.traces.otlp import Span
from evalkit.traces.parts import CallRequest, CallResult, SpanMessage
from evalkit.traces.span_tree import SpanTree
from evalkit.traces.trace import CONTENT_KINDS, create_gaps


@attrs.define(eq=False)
class SpanTurn:
    """All that the agent did for one message of the user.

    Attributes:
        model_steps: Every model call, including those of sub-agents.
        main_steps: The model calls that are not inside a tool.
        agent: The outermost agent span that contains this turn and no other.
        spans: The spans that determine the turn's duration.
        missing_span_reason: Why spans may have been lost in export.
    """

    model_steps: list[Step] = attrs.Factory(list)
    main_steps: list[Step] = attrs.Factory(list)
    calls: list[CallRecord] = attrs.Factory(list)
    gaps: list[Gap] = attrs.Factory(list)
    agent: Step | None = None
    spans: list[Span] = attrs.Factory(list)
    error: str | None = None
    missing_span_reason: str | None = None

    @property
    def inputs(self) -> list[SpanMessage]:
        """The messages with which the turn started."""
        steps = [*self.main_steps[:1], self.agent, *self.main_steps]
        return next((step.inputs for step in steps if step and step.inputs), [])


def find_turn_start(messages: list[SpanMessage]) -> int:
    """Return the index after the user's last message, or 0 if there is none."""
    indexes = range(len(messages), 0, -1)
    return next((index for index in indexes if messages[index - 1].is_user_input), 0)


def split_turns(trees: Iterable[SpanTree]) -> list[SpanTurn]:
    """Return the turns of `trees`, which are one conversation in start order."""
    splitter = _TurnSplitter()
    for tree in trees:
        splitter.read_tree(tree)
    return splitter.turns


def read_single_turn(tree: SpanTree) -> SpanTurn:
    """Return all of `tree` as one turn."""
    splitter = _TurnSplitter(splits_traces=False)
    splitter.read_tree(tree)
    return splitter.turns[0]


class _TurnSplitter:
    def __init__(self, *, splits_traces: bool = True) -> None:
        self._splits_traces = splits_traces
        self.turns: list[SpanTurn] = []
        self._index = CallIndex()
        self._batch = 0
        self._history_requests: set[tuple[str | None, str]] = set()

    def read_tree(self, tree: SpanTree) -> None:
        main_steps = [
            s for s in tree.steps if s.kind is SpanKind.MODEL and not tree.is_inside_tool(s)
        ]
        if not (self.turns and _is_continuation(tree, main_steps)):
            self.turns.append(SpanTurn())
        spans_by_turn: dict[SpanTurn, list[Span]] = {self.turns[-1]: []}
        previous: Step | None = None
        for step in tree.steps:
            if step.kind is SpanKind.TOOL:
                self._read_tool_step(step)
            else:
                if not tree.is_inside_tool(step):
                    if self._splits_traces and previous and _starts_turn(tree, previous, step):
                        self.turns.append(SpanTurn())
                    self.turns[-1].main_steps.append(previous := step)
                self._read_model_step(step)
            spans_by_turn.setdefault(self.turns[-1], []).append(step.span)
        if not tree.steps:
            spans_by_turn[self.turns[-1]] += tree.spans
        _assign_spans(tree, spans_by_turn)

    def _read_tool_step(self, step: Step) -> None:
        turn = self.turns[-1]
        if step.request is None:
            turn.gaps += create_gaps("a tool span has no tool name", CONTENT_KINDS)
        elif not self._index.merge_execution(step, step.request):
            turn.calls.append(self._index.add_record(CallRecord(step.request, execution=step)))

    def _read_model_step(self, step: Step) -> None:
        turn = self.turns[-1]
        turn.model_steps.append(step)
        self._read_inputs(turn, step.inputs or [])
        self._batch += 1
        for _, item in pair_calls(step.outputs or ()):
            if isinstance(item, CallRecord):
                item.batch = self._batch
                turn.calls.append(self._index.add_record(item))
            else:
                self._index.merge_result(item)

    def _read_inputs(self, turn: SpanTurn, inputs: list[SpanMessage]) -> None:
        """Take results from a model's input, and the calls whose own model span is missing."""
        turn_start = find_turn_start(inputs)
        self._index.start_input()
        recovered: list[tuple[int, CallRecord]] = []
        # In reverse, because the history may have been trimmed at its start.
        for index, item in reversed(pair_calls(inputs)):
            if isinstance(item, CallResult):
                if not self._index.merge_result(item) and index >= turn_start:
                    reason = f"the trace has a result of {format_short_repr(item.id)}, but no call"
                    turn.gaps += create_gaps(reason)
            elif self._index.merge_repeated(item):
                continue
            elif index >= turn_start:
                recovered.append((index, item))
            elif len(self.turns) == 1:
                self._history_requests.add(item.request[:2])
            elif item.request[:2] not in self._history_requests:
                turn.gaps += create_gaps(
                    f"the history has a call of {item.request.name} from a turn that is missing"
                )
        for index, record in reversed(recovered):
            record.batch = self._batch + index + 1
            turn.calls.append(self._index.add_record(record))
            reason = f"the model span that requested {record.request.name} is missing"
            turn.gaps += create_gaps(reason, [EvidenceKind.USAGE])
        self._batch += len(inputs)


def _is_continuation(tree: SpanTree, main_steps: list[Step]) -> bool:
    """Return whether a trace continues the previous turn, as after an approval.

    A client that is instrumented without a parent span also starts a trace for each model call.
    """
    if not main_steps:
        return bool(tree.steps) and not tree.agents
    inputs = main_steps[0].inputs or []
    return any(message.select_parts(CallResult) for message in inputs[find_turn_start(inputs) :])


def _starts_turn(tree: SpanTree, previous: Step, step: Step) -> bool:
    """Return whether the user answered `previous`, within one trace."""
    agent = tree.get_agent(step)
    if previous.list_output_parts(CallRequest) or (agent and agent is tree.get_agent(previous)):
        return False
    inputs = [message for message in step.inputs or () if message.role != "system"]
    if not inputs or not inputs[-1].is_user_input:
        return False
    answer = next((message for message in reversed(inputs) if not message.is_user_input), None)
    texts = [message.join_text() for message in previous.outputs or ()]
    return answer is not None and answer.role == "assistant" and answer.join_text() in texts


def _assign_spans(tree: SpanTree, spans_by_turn: dict[SpanTurn, list[Span]]) -> None:
    """Give each turn the ancestors that it shares with no other, and the gaps of `tree`."""
    owners: dict[Span, SpanTurn | None] = {}
    for turn, spans in spans_by_turn.items():
        for span in tree.collect_ancestors(spans):
            owners[span] = None if span in owners else turn
        turn.gaps += [gap for reason in tree.gap_reasons for gap in create_gaps(reason)]
        turn.missing_span_reason = turn.missing_span_reason or tree.missing_parent_reason
        turn.error = turn.main_steps[-1].error if turn.main_steps else None
    for span, owner in owners.items():
        if owner is not None:
            owner.spans.append(span)
        if tree.is_root(span) and (error := get_span_error(span)):
            turn.error = turn.error or error
    for agent in tree.agents:
        if (owner := owners.get(agent.span)) is not None and tree.get_agent(agent) is None:
            owner.agent, owner.error = agent, owner.error or agent.error
