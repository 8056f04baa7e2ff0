"""Message logs and OTLP spans of `conversations.py`, which `features.py` copies as `workload`."""

import json
from pathlib import Path

from workload import CASE_COUNT, TURN_COUNT, create_prompt, create_reply

from helpers import traces


def create_log(case_index):
    messages = []
    for turn_index in range(TURN_COUNT):
        reply = create_reply(case_index, turn_index)
        messages.append({"role": "user", "content": create_prompt(case_index, turn_index)})
        for call_index, call in enumerate(reply.tool_calls):
            call_id = f"call_{turn_index}_{call_index}"
            function = {"name": call.name, "arguments": json.dumps(call.arguments)}
            messages += [
                {"role": "assistant", "tool_calls": [{"id": call_id, "function": function}]},
                {"role": "tool", "tool_call_id": call_id, "content": json.dumps(call.result)},
            ]
        messages.append({"role": "assistant", "content": reply.text})
    return {"id": f"chat-{case_index}", "messages": messages}


def iterate_exports(case_index):
    """Yield one trace for each turn. Each model call repeats the history, as real ones do."""
    history = []
    for turn_index in range(TURN_COUNT):
        reply = create_reply(case_index, turn_index)
        history.append(traces.create_text("user", create_prompt(case_index, turn_index)))
        steps = []
        for call_index, call in enumerate(reply.tool_calls):
            call_id, result = f"call_{turn_index}_{call_index}", json.dumps(call.result)
            request = traces.create_request(call.name, call_id, **call.arguments)
            steps.append(traces.create_chat_attributes(history, request))
            steps.append(
                traces.create_tool_attributes(call.name, call_id, result, **call.arguments)
            )
            history += [request, traces.create_result(call_id, result)]
        answer = traces.create_text("assistant", reply.text)
        steps.append(traces.create_chat_attributes(history, answer))
        history.append(answer)
        turn_number = case_index * TURN_COUNT + turn_index + 1
        start = 10 * turn_number
        root = traces.create_span(
            {"gen_ai.conversation.id": f"chat-{case_index}"},
            start=start,
            end=start + 9,
            traceId=f"{turn_number:032x}",
        )
        spans = [traces.create_span(s, start=start + i, parent=root) for i, s in enumerate(steps)]
        yield traces.create_export(root, *spans)


def write_logs():
    write_records("logs.jsonl", map(create_log, range(CASE_COUNT)))


def write_spans():
    write_records("spans.jsonl", (each for n in range(CASE_COUNT) for each in iterate_exports(n)))


def write_records(name, records):
    with Path(name).open("w") as stream:
        stream.writelines(f"{json.dumps(record)}\n" for record in records)
