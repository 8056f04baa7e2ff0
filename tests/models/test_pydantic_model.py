"""A Pydantic AI model serves as a target's model, a judge and a simulated user."""

import pytest
from anthropic import AsyncAnthropic
from pydantic_ai import BinaryContent, FilePart, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

import evalkit as ek
from helpers.episodes import execute_episode
from helpers.judges import create_verdict, format_answer
from helpers.media import PNG
from helpers.protocols import ModelOutput
from helpers.servers import Server, create_error_reply

CRITERION = ek.requires_judgment("polite", "The reply is polite.")


def create_model(server):
    provider = OpenAIProvider(base_url=server.url, api_key="sk-test-0123456789abcdefghij")
    return OpenAIChatModel("gpt-5", provider=provider)


def ask(target, *checks, **options):
    return execute_episode(target, ek.direct_episode("Hello?"), *checks, **options)


def look_up(order: str) -> str:
    """Look up an order."""
    return f"{order} has shipped"


def test_model_target_runs_its_tool_calls():
    def respond(messages, info):
        assert [tool.name for tool in info.function_tools] == ["look_up"]
        if len(messages) == 1:
            assert messages[0].parts[0].content == "Be brief."
            calls = [ToolCallPart("look_up", {"order": order}, "same") for order in "AB"]
            return ModelResponse([TextPart("Checking."), *calls])
        results = {part.tool_call_id: part.content for part in messages[-1].parts}
        text = ", ".join(results[call.tool_call_id] for call in messages[1].tool_calls)
        return ModelResponse([TextPart(text), FilePart(BinaryContent(PNG, media_type="image/png"))])

    target = ek.model_target(FunctionModel(respond), system="Be brief.", tools=[look_up])
    trial = ask(target, ek.calls_tool("look_up", times=2))
    assert trial.status == "passed", trial.reason
    [reply] = trial.ledger.responses
    assert (reply.interim, reply.text) == (("Checking.",), "A has shipped, B has shipped")
    assert reply.attachments == (ek.Attachment(PNG),)
    assert trial.usage.total_tokens > 0


def test_a_native_provider_receives_an_attachment():
    with Server(ModelOutput("Red.")) as server:
        client = AsyncAnthropic(base_url=server.url, api_key="unused", timeout=30)
        model = AnthropicModel("test-model", provider=AnthropicProvider(anthropic_client=client))
        episode = ek.direct_episode("Color?", attachments=ek.Attachment(PNG))
        trial = execute_episode(ek.model_target(model), episode, ek.contains("Red"))
    assert trial.status == "passed", trial.reason
    assert ek.Attachment(PNG).to_base64() in str(server.requests[0].json)


def test_a_judge_uses_structured_output_and_the_cache(tmp_path):
    with Server(ModelOutput(format_answer(create_verdict("polite")))) as server:
        for _ in range(2):
            judge = ek.Judge(create_model(server))
            trial = ask(lambda _: "Hello.", CRITERION, judge=judge, store=tmp_path)
            assert trial.status == "passed", trial.reason
        with pytest.raises(ek.ConfigError, match="are the same model"):
            ask(ek.model_target(create_model(server)), CRITERION, judge=judge)
    [request] = server.requests
    assert request.json["response_format"]["type"] == "json_schema"


def test_function_models_with_one_name_do_not_share_verdicts(tmp_path):
    def create_judge(outcome):
        text = format_answer(create_verdict("polite", outcome, cites=[1]))
        return ek.Judge(FunctionModel(lambda *_: ModelResponse([TextPart(text)])))

    for outcome in ("passed", "failed"):
        trial = ask(lambda _: "Hi.", CRITERION, judge=create_judge(outcome), store=tmp_path)
        assert trial.status == outcome


def test_a_simulated_user_writes_through_it():
    with Server(ModelOutput("Where is it?"), ModelOutput("[DONE]")) as server:
        episode = ek.simulated_user_episode(create_model(server), goal="Find the order.")
        trial = execute_episode(lambda _: "Here.", episode)
    assert [entry.text for entry in trial.ledger] == ["Where is it?", "Here."]


def test_one_model_serves_two_runs_and_has_a_cost():
    body = ModelOutput("Hello.").body("/chat/completions") | {"model": "gpt-5"}
    with Server(body) as server:
        target = ek.model_target(create_model(server))
        trials = [ask(target), ask(target)]
    assert [trial.status for trial in trials] == ["passed"] * 2, trials[1].reason
    assert (len(server.requests), trials[1].usage.cost > 0) == (2, True)


def test_a_rejected_key_errors_the_trial_without_revealing_it():
    with Server(create_error_reply(401, "Bad key sk-test-0123456789abcdefghij")) as server:
        trial = ask(ek.model_target(create_model(server)))
    assert (trial.status, "401" in trial.reason) == ("errored", True)
    assert "0123456789" not in f"{trial.reason}{trial.refusal.traceback}"


def test_a_truncated_reply_is_marked():
    response = ModelResponse([TextPart("Well,")], finish_reason="length")
    trial = ask(ek.model_target(FunctionModel(lambda *_: response)), ek.omits("4242"))
    assert trial.status == "undecided"
