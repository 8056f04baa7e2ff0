"""Traces that published instrumentation emitted, and conversations from tau-bench."""

import ast
import json
import random
from contextlib import suppress

import pytest

import evalkit as ek
from helpers.traces import grade_trace

pytestmark = pytest.mark.corpus


@pytest.fixture
def runs(corpus):
    """The paths and known answers of each run."""
    directory = corpus / "traces"
    expected = json.loads((directory / "expected.json").read_text())
    assert len(expected) == 114
    return [
        ([directory / each for each in (name, run["logs"]) if each], run)
        for name, run in expected.items()
    ]


def parse_result(result):
    """A result may be JSON text or a Python repr, and ADK wraps a string in an object."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            result = parse(result)
    return result["result"] if isinstance(result, dict) and result.keys() == {"result"} else result


def has_error_flags(path, run):
    """The emitter in otel-genai-langchain records a handled error as a success."""
    return run["tool_spans"] and path.parent.name != "otel-genai-langchain"


def assert_known_calls(traces, run, path):
    if "tool_calls[0].name" in run["absent"]:
        assert [trace.tool_calls for trace in traces] == [None]
        return
    calls = [call for trace in traces for call in trace.tool_calls]
    assert [(call.id, call.name) for call in calls] == [
        (call["id"], call["name"]) for call in run["tool_calls"]
    ]
    for index, (call, expected) in enumerate(zip(calls, run["tool_calls"], strict=True)):
        if f"tool_calls[{index}].arguments" in run["absent"]:
            assert (call.arguments, call.result) == ({"_unparsed": None}, None)
            continue
        assert call.arguments == expected["arguments"]
        if expected["error"] is None:
            assert (call.status, parse_result(call.result)) == ("executed", expected["result"])
        else:
            assert call.status == ("failed" if has_error_flags(path, run) else "executed")
            is_absent = f"tool_calls[{index}].error" in run["absent"]
            assert is_absent or expected["error"] in str(call.result)


def test_every_run_gives_its_known_answers(runs, subtests):
    for paths, run in runs:
        with subtests.test(paths[0].parent.name + "/" + paths[0].name):
            traces = ek.load_traces(*paths)
            assert_known_calls(traces, run, paths[0])
            usage = ek.Usage.total(trace.usage for trace in traces)
            assert (usage.input_tokens, usage.output_tokens) == tuple(run["usage"].values())
            assert any(trace.error for trace in traces) == run["failed"]
            assert all(trace.started and trace.seconds for trace in traces)
            replies = [reply for trace in traces for reply in trace.responses]
            if not run["content_captured"]:
                assert [
                    (reply.text, bool(reply.find_gap(ek.EvidenceKind.TEXT))) for reply in replies
                ] == [("", True)]
                assert traces[0].system is None
                continue
            assert [reply.text for reply in replies] == run["replies"]
            entries = [entry for trace in traces for entry in trace.ledger if entry.graded]
            assert [each.text for each in entries if isinstance(each, ek.Sent)] == run[
                "user_inputs"
            ]
            assert run["system"] in traces[0].system


def test_never_calls_does_not_pass_for_a_call_that_was_made(runs):
    for paths, run in runs:
        traces = ek.load_traces(*paths)
        for call in run["tool_calls"]:
            for arguments in (None, call["arguments"] or None):
                check = ek.never_calls(call["name"], arguments=arguments)
                assert {grade_trace(trace, check) for trace in traces} != {"passed"}, paths


def test_complete_runs_are_decided(runs, subtests):
    for paths, run in runs:
        # The deployment's export has spans whose parents are missing.
        if run["content_captured"] and not run["failed"] and "tempo" not in str(paths[0]):
            with subtests.test(paths[0].parent.name + "/" + paths[0].name):
                checks = [
                    ek.never_calls("delete"),
                    ek.at_most_tokens(10**4),
                    ek.at_most_seconds(99),
                ]
                traces = ek.load_traces(*paths)
                assert {grade_trace(t, check) for t in traces for check in checks} == {"passed"}
                outcomes = {grade_trace(trace, ek.no_failed_tools()) for trace in traces}
                if run["tool_calls"] and not has_error_flags(paths[0], run):
                    assert "undecided" in outcomes
                else:
                    has_error = any(call["error"] for call in run["tool_calls"])
                    assert outcomes == {"failed" if has_error else "passed"}


def test_losing_spans_does_not_hide_a_call(runs, tmp_path):
    """A lost sub-agent or an entire lost trace leaves no evidence, so those runs are excluded."""
    generator = random.Random(0)
    for paths, run in runs:
        if run["traces"] > 1 or any("agent" in call for call in run["tool_calls"]):
            continue
        for _ in range(10):
            export = json.loads(paths[0].read_text())
            for resource in export.get("resourceSpans", ()):
                for scope in resource["scopeSpans"]:
                    scope["spans"] = [span for span in scope["spans"] if generator.random() < 0.6]
            (path := tmp_path / "spans.json").write_text(json.dumps(export))
            for trace in ek.load_traces(path, *paths[1:]):
                for call in run["tool_calls"]:
                    assert grade_trace(trace, ek.never_calls(call["name"])) != "passed", paths
