"""Which API a model is called through, and what a run does if the server rejects it."""

from itertools import count

import attrs
import pytest

import evalkit as ek
from evalkit.fingerprints.digest import compute_fingerprint
from evalkit.models.chat import parse_model
from evalkit.models.providers import PROVIDERS
from helpers.cases import make_case, make_suite
from helpers.episodes import make_numbered_suite
from helpers.protocols import ModelOutput
from helpers.servers import (
    Response,
    Server,
    capture_model_error,
    complete_prompt,
    create_error_reply,
)


@pytest.fixture
def openai_server(monkeypatch):
    """A loopback server in the role of OpenAI's own."""
    with Server() as server:
        monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
        for name in ("openai", "openai-chat", "openai-responses"):
            monkeypatch.setitem(
                PROVIDERS, name, attrs.evolve(PROVIDERS[name], default_url=server.url)
            )
        yield server


@pytest.mark.parametrize(
    ("build_model", "path"),
    [
        (lambda: ek.ChatModel("gpt-5.6"), "/responses"),
        (lambda: parse_model("openai:gpt-5.6"), "/responses"),
        (lambda: ek.ChatModel("gpt-5.6", api="openai"), "/chat/completions"),
        (lambda: parse_model("openai-chat:gpt-5.6"), "/chat/completions"),
        (lambda: ek.ChatModel("gpt-4o", options={"seed": 1}), "/chat/completions"),
        (lambda: ek.ChatModel("gpt-5-search-api"), "/chat/completions"),
    ],
)
def test_openais_own_server_is_called_through_responses(openai_server, build_model, path):
    assert complete_prompt(build_model()).text == "ok"
    assert openai_server.requests[0].path == path


def test_another_server_is_called_through_chat_completions(openai_server, monkeypatch):
    with Server() as other:
        complete_prompt(ek.ChatModel("gpt-5.6", base_url=other.url))
        monkeypatch.setenv("OPENAI_BASE_URL", other.url)
        complete_prompt(ek.ChatModel("gpt-5.6"))
    assert [request.path for request in other.requests] == ["/chat/completions"] * 2


def test_chat_options_are_translated_and_nothing_is_stored(openai_server):
    options = {"reasoning_effort": "low", "max_completion_tokens": 99, "verbosity": "low"}
    complete_prompt(ek.ChatModel("gpt-5.6", options=options | {"temperature": 1}))
    body = openai_server.requests[0].json
    assert {key: body[key] for key in body.keys() - {"model", "input"}} == {
        "reasoning": {"effort": "low"},
        "max_output_tokens": 99,
        "text": {"verbosity": "low"},
        "temperature": 1,
        "store": False,
    }


def test_the_default_api_keeps_its_fingerprint():
    assert compute_fingerprint(ek.ChatModel("m")) == compute_fingerprint(
        ek.ChatModel("m", api="openai")
    )


def test_a_model_that_needs_responses_stops_the_run_with_advice():
    message = "Function tools with reasoning_effort are not supported. Use /v1/responses instead."
    with Server(create_error_reply(400, message)) as server:
        raised = capture_model_error(server.model())
    assert raised.fatal
    assert 'api="openai-responses"' in str(raised)


@pytest.mark.parametrize("has_one_prompt", [False, True])
def test_the_same_400_for_every_request_stops_the_run(has_one_prompt):
    ids = count()
    selected = (
        make_suite(*(make_case(f"c{n}") for n in range(100)))
        if has_one_prompt
        else make_numbered_suite(100)
    )
    with Server(
        lambda _: create_error_reply(400, f"Tools are disabled (req_{next(ids)}).")
    ) as server:
        run = ek.run(selected, ek.model_target(server.model()), concurrency=4)
    assert len(server.requests) <= (14 if has_one_prompt else 7)
    assert "Every request so far got this error" in repr(run.info.stop)


def test_quick_400s_for_some_prompts_do_not_stop_the_run():
    def answer(request):
        is_accepted = request.json["messages"][0]["content"] == "c0"
        return (
            Response(ModelOutput("ok").body(""), delay=0.2)
            if is_accepted
            else create_error_reply(400)
        )

    with Server(answer) as server:
        run = ek.run(make_numbered_suite(20), ek.model_target(server.model()), concurrency=4)
    assert (run.counts["passed"], run.counts["errored"], run.info.stop) == (1, 19, None)
