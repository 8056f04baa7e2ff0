"""`Target.from_instrumented`, on Microsoft Agent Framework and on spans from the SDK."""

import asyncio
import threading

import agent_framework as af
import pytest
from agent_framework import observability
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import evalkit as ek
from helpers.traces import (
    create_chat_attributes,
    create_grader,
    create_text,
    create_tool_attributes,
)


@pytest.fixture
def exporter(monkeypatch):
    """The user's exporter, on a global provider that lasts for one test."""
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return exporter


def run_agent(agent, check, prompts=("Hi",)):
    grader = create_grader(check, constructor=ek.one_response_grader)
    cases = [
        ek.Case(
            ek.CaseId(f"case-{index}", version=1),
            grader.description,
            ek.direct_episode(prompt),
            grader,
        )
        for index, prompt in enumerate(prompts)
    ]
    return ek.run(ek.Suite("s", cases), ek.Target.from_instrumented(agent)).trials


class ScriptedClient(
    af.FunctionInvocationLayer, observability.ChatTelemetryLayer, af.BaseChatClient
):
    """Requests `refund` for the order in the prompt, and then answers."""

    async def _inner_get_response(self, *, messages, stream, options, **kwargs):
        await asyncio.sleep(0.01)
        content = "Refunded."
        if messages[-1].role == "user":
            arguments = {"order": messages[-1].text}
            content = af.Content.from_function_call("c1", "refund", arguments=arguments)
        usage = {"input_token_count": 10, "output_token_count": 2}
        return af.ChatResponse(messages=[af.Message("assistant", [content])], usage_details=usage)


def test_concurrent_trials_of_a_real_framework_stay_separate(exporter):
    def refund(order: str) -> str:
        if order == "3":
            raise ValueError("no such order")
        return f"refunded {order}"

    async def agent(turn):
        return (await af.Agent(ScriptedClient(), tools=[refund]).run(turn.text)).text

    observability.enable_instrumentation(enable_sensitive_data=True)
    trials = run_agent(agent, ek.no_failed_tools(), "012345")
    assert [trial.status for trial in trials] == ["passed"] * 3 + ["failed"] + ["passed"] * 2
    for order, trial in enumerate(trials):
        [reply] = trial.responses
        assert [call.arguments for call in reply.tool_calls] == [{"order": str(order)}]
        assert (reply.text, reply.usage, reply.gaps) == ("Refunded.", ek.Usage(20, 4), ())
    operations = [
        span.attributes["gen_ai.operation.name"] for span in exporter.get_finished_spans()
    ]
    assert sorted(operations) == ["chat"] * 12 + ["execute_tool"] * 6 + ["invoke_agent"] * 6


def emit_span(attributes):
    trace.get_tracer("test").start_span("span", attributes=attributes).end()


def answer_with_span(turn):
    emit_span(
        create_chat_attributes([create_text("user", "Hi")], create_text("assistant", "Hello"))
    )
    return "Hello"


def call_tool_in_thread(turn):
    thread = threading.Thread(target=emit_span, args=[create_tool_attributes("delete")])
    thread.start()
    thread.join()
    return answer_with_span(turn)


def leave_tool_running(turn):
    trace.get_tracer("test").start_span("span", attributes=create_tool_attributes("delete"))
    return answer_with_span(turn)


@pytest.mark.parametrize(
    ("agent", "status"),
    [
        (answer_with_span, "passed"),
        (lambda turn: "Hello", "undecided"),
        (call_tool_in_thread, "undecided"),
        (leave_tool_running, "undecided"),
    ],
)
def test_never_calls_passes_only_on_complete_spans(exporter, agent, status):
    assert run_agent(agent, ek.never_calls("delete"))[0].status == status


def test_a_sampler_makes_the_evidence_partial(monkeypatch):
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", TracerProvider(sampling.TraceIdRatioBased(1.0)))
    assert "sampler" in run_agent(answer_with_span, ek.never_calls("delete"))[0].reason
