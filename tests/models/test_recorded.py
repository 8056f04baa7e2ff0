"""Bodies recorded from real providers, served again from loopback."""

import json

import pytest

import evalkit as ek
from helpers.servers import Response, Server, capture_model_error, complete_prompt

pytestmark = pytest.mark.corpus

APIS = {"chat_completions": "openai", "responses": "openai-responses", "messages": "anthropic"}
PRICES = ek.Prices(input=1000, output=0, cache_read=10, cache_write=1)


@pytest.mark.parametrize("number", range(45))
def test_a_recorded_body_gives_its_expected_result(corpus, number):
    folder = corpus / "wire-replies"
    entries = json.loads((folder / "index.json").read_bytes())
    assert len(entries) == 45
    entry = entries[number]
    expected, body = entry["expected"], (folder / entry["file"]).read_bytes()
    kind = "text/event-stream" if entry["stream"] else "application/json"
    with Server(Response(body, entry["status"], {"Content-Type": kind})) as server:
        options = {"api": APIS[entry["api"]], "stream": entry["stream"], "prices": PRICES}
        model = server.model(retries=0, **options)
        if expected["error"]:
            error = capture_model_error(model)
            assert expected["error"]["message"].removesuffix(".") in str(error)
            assert error.status == (None if entry["status"] == 200 else entry["status"])
            assert error.fatal or entry["status"] != 401
            return
        reply = complete_prompt(model)

    assert reply.text == expected["text"] + (expected["refusal"] or "")
    assert reply.refused == bool(expected["refusal"])
    assert reply.reasoning == expected["reasoning"]
    assert reply.cut_off == (expected["finish_reason"] == "length")
    assert [
        {"id": call.id or "", "name": call.name, "arguments": call.arguments}
        for call in reply.tool_calls
        if call.status == "pending"
    ] == expected["tool_calls"]
    provider_calls = [call.name for call in reply.tool_calls if call.status != "pending"]
    assert provider_calls == (["tool_search_tool_bm25"] if "server_tool" in entry["file"] else [])
    assert reply.gaps == ()
    usage = expected["usage"]
    read, written = usage["cache_read_tokens"] or 0, usage["cache_write_tokens"] or 0
    value = usage["input_tokens"] + (read + written if entry["api"] == "messages" else 0)
    assert reply.usage.input_tokens == value
    assert reply.usage.total_tokens == (usage["total_tokens"] or value + usage["output_tokens"])
    if entry["provider"] == "openrouter":
        assert 0 < reply.usage.cost < 0.1
    else:
        cost = (value - read - written) * 1000 + read * 10 + written
        assert reply.usage.cost == pytest.approx(cost / 1e6)
