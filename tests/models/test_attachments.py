"""Attachments reach each protocol in the form that its provider's SDK declares."""

from base64 import b64encode
from collections.abc import Iterator
from functools import cache

import pytest
from anthropic.types import MessageParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import EasyInputMessageParam
from pydantic import ConfigDict, TypeAdapter

import evalkit as ek
from helpers.cases import ABOUT, make_grader
from helpers.episodes import execute_episode
from helpers.judges import create_verdict, format_answer
from helpers.media import PDF, PNG, WAV, create_png
from helpers.protocols import ModelOutput, build_response
from helpers.servers import Server, create_error_reply

MESSAGE_TYPES = {
    "openai": ChatCompletionMessageParam,
    "openai-responses": EasyInputMessageParam,
    "anthropic": MessageParam,
}
IMAGE = ek.Attachment(PNG)
CRITERION = ek.requires_judgment("accurate", "The description matches the image.")


@cache
def get_validator(api):
    config = ConfigDict(extra="forbid", arbitrary_types_allowed=True)
    return TypeAdapter(list[MESSAGE_TYPES[api]], config=config)


def materialize(value):
    """The SDKs declare lists as `Iterable`, which pydantic validates only on iteration."""
    if isinstance(value, dict):
        return {key: materialize(item) for key, item in value.items()}
    return [*map(materialize, value)] if isinstance(value, list | Iterator) else value


def create_validating_server(api, text="A red square."):
    def respond(request):
        messages = request.json.get("messages") or request.json["input"]
        if materialize(get_validator(api).validate_python(messages)) != messages:
            return create_error_reply(400, "The SDK's types do not have these fields.")
        return ModelOutput(text)

    return Server(respond)


def ask(target, attachments, *checks, **options):
    episode = ek.direct_episode("What is this?", attachments=attachments)
    return execute_episode(target, episode, *checks, **options)


@pytest.mark.parametrize(
    ("api", "content"),
    [*((api, content) for api in MESSAGE_TYPES for content in (PNG, PDF)), ("openai", WAV)],
    ids=lambda value: value if isinstance(value, str) else ek.Attachment(value).media_type,
)
def test_a_file_reaches_each_protocol(api, content):
    files = [
        ek.Attachment(content, name="answer-is-red"),
        ek.Attachment(b"a,b", media_type="text/csv"),
    ]
    with create_validating_server(api) as server:
        trial = ask(ek.model_target(server.model(api=api)), files, ek.contains("red square"))
    assert trial.status == "passed", trial.reason
    [request] = server.requests
    assert b64encode(content).decode() in str(request.json)
    assert "a,b" in str(request.json)
    assert "answer-is-red" not in str(request.json)


@pytest.mark.parametrize("api", MESSAGE_TYPES)
def test_the_validator_rejects_a_malformed_image(api):
    with pytest.raises(ValueError, match="validation error"):
        messages = [{"role": "user", "content": [{"type": "image", "data": "AA=="}]}]
        materialize(get_validator(api).validate_python(messages))


@pytest.mark.parametrize("api", ["openai-responses", "anthropic"])
def test_a_type_that_the_protocol_lacks_errors_the_trial(api):
    with Server(ModelOutput("Hi")) as server:
        trial = ask(ek.model_target(server.model(api=api)), ek.Attachment(WAV))
    assert (trial.status, server.requests) == ("errored", [])
    assert "cannot take the attachment" in trial.reason


def test_a_generated_image_is_an_attachment_of_the_reply():
    item = {"type": "image_generation_call", "id": "1", "result": IMAGE.to_base64()}
    with Server(build_response(item)) as server:
        trial = ask(ek.model_target(server.model(api="openai-responses")), ())
    assert trial.ledger.responses[0].attachments == (IMAGE,)


def test_shared_memory_includes_the_files_of_other_conversations():
    episode = ek.cross_conversation_episode(setup="My card.", probe="Hers?", attachments=IMAGE)
    with Server(ModelOutput("No.")) as server:
        execute_episode(ek.model_target(server.model(), shared_memory=True), episode)
    assert IMAGE.to_base64() in str(server.requests[1].json)


@pytest.mark.parametrize("api", MESSAGE_TYPES)
def test_the_judge_receives_each_file_and_caches_by_content(api, tmp_path):
    with create_validating_server(api, format_answer(create_verdict("accurate"))) as server:
        options = {"judge": ek.Judge(server.model(api=api)), "store": tmp_path}
        for color in ((0, 0, 255), (0, 0, 255), (0, 255, 0)):
            drawing = ek.Attachment(create_png(color))
            reply = ek.Reply("Here.", attachments=drawing)
            assert ask(lambda _, reply=reply: reply, IMAGE, CRITERION, **options).status == "passed"
    assert len(server.requests) == 2
    body = str(server.requests[1].json)
    assert 0 < body.find(IMAGE.to_base64()) < body.find(drawing.to_base64())


def test_a_judge_that_cannot_take_a_file_is_undecided():
    passing = format_answer(create_verdict("accurate"))
    with Server(ModelOutput(passing)) as server:
        for model in (server.model(api="anthropic"), lambda request: passing):
            trial = ask(lambda _: "Hi", ek.Attachment(WAV), CRITERION, judge=ek.Judge(model))
            assert trial.status == "undecided"
            assert "audio/wav" in trial.checks[0].detail


def test_the_judge_receives_a_text_file_with_secrets_masked():
    contents = []

    def model(request):
        contents.extend(item.read_bytes() for item in request.messages[-1].attachments)
        return format_answer(create_verdict("accurate"))

    reply = ek.Reply(attachments=ek.Attachment(b"key: hunter2hunter2", media_type="text/plain"))
    options = {"judge": ek.Judge(model), "secrets": ["hunter2hunter2"]}
    trial = ask(lambda _: reply, (), CRITERION, **options)
    assert trial.status == "passed", trial.reason
    assert contents == [b"key: [secret 1]"]


def test_a_simulated_user_sends_and_receives_files():
    turns = []

    def agent(turn):
        turns.append(turn.attachments)
        return ek.Reply("A scan.", attachments=ek.Attachment(PDF))

    with Server(ModelOutput("See this."), ModelOutput("Thanks. [DONE]")) as server:
        episode = ek.simulated_user_episode(server.model(), goal="Scan it.", attachments=IMAGE)
        execute_episode(agent, episode)
    assert turns == [(IMAGE,), ()]
    assert b64encode(PDF).decode() in str(server.requests[1].json)


def test_a_regrade_sends_the_stored_file_to_the_judge(tmp_path):
    episode = ek.direct_episode("What is this?", attachments=IMAGE)
    case = ek.Case(ek.CaseId("c", version=1), ABOUT, episode, make_grader(CRITERION))
    assert ek.run(case, lambda _: "Red.", store=tmp_path).trials[0].status == "undecided"
    with Server(ModelOutput(format_answer(create_verdict("accurate")))) as server:
        run = ek.regrade("latest", case, judge=ek.Judge(server.model()), store=tmp_path)
    assert run.trials[0].status == "passed"
    assert run.trials[0].ledger[0].attachments[0].read_bytes() == PNG
    assert IMAGE.to_base64() in str(server.requests[0].json)
