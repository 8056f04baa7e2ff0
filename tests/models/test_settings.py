"""Building a model, and where its key may and may not go."""

import asyncio
import json
import threading
import traceback
from functools import partial

import pytest

import evalkit as ek
from evalkit.models.chat import parse_model
from evalkit.models.invoke import get_model_name, get_model_settings, invoke_model
from evalkit.models.providers import build_key_headers
from helpers.servers import (
    APIS,
    Response,
    Server,
    capture_model_error,
    complete_prompt,
    create_error_reply,
)

KEY = "sk-test-0123456789/abcdefghij"


@pytest.mark.parametrize(
    ("build", "expected_text"),
    [
        (lambda: ek.ChatModel(""), "name must be text"),
        (lambda: ek.ChatModel("m", api="antropic"), "Did you mean 'anthropic'"),
        (lambda: ek.ChatModel("m", base_url=KEY), "starts with http"),
        (lambda: ek.ChatModel("m", base_url="http://host:port"), "starts with http"),
        (lambda: ek.ChatModel("m", api_key=KEY.encode()), "must be a str"),
        (lambda: ek.ChatModel("m", options={"stream": True}), "cannot hold 'stream'"),
        (lambda: ek.ChatModel("m", headers=[KEY]), "must be a dict"),
        (lambda: ek.ChatModel("m", headers={f"Authorization: {KEY}": ""}), "no colon"),
        (lambda: ek.ChatModel("m", headers={"X-Key": f"{KEY}\r\nX: y"}), "one line"),
        (lambda: ek.ChatModel("m", headers={"X-Key": None}), "variable is set"),
        (lambda: ek.ChatModel("m", prices=(1, 2)), "ek.Prices"),
        (lambda: ek.ChatModel("m", timeout=0), "above 0"),
        (lambda: ek.Prices(input=-1, output=1), "input price"),
        (lambda: parse_model("gpt-5"), "PROVIDER:NAME"),
        (lambda: parse_model("azure:gpt-5"), "AZURE_OPENAI_ENDPOINT"),
    ],
)
def test_an_invalid_setting_is_named_without_revealing_a_key(build, expected_text):
    with pytest.raises(ek.ConfigError, match=expected_text) as raised:
        build()
    assert KEY not in str(raised.value)


@pytest.mark.parametrize("prompt", [[], 3, [{"role": "tool", "content": "x"}], ["Hi"]])
def test_an_invalid_prompt_is_rejected(prompt):
    with Server() as server, pytest.raises(ek.ConfigError, match=r"prompt is|message is"):
        complete_prompt(server.model(), prompt)


@pytest.mark.parametrize(
    ("spec", "variable", "path", "header"),
    [
        ("openai:m", "OPENAI", "/chat/completions", "Authorization"),
        ("openai-responses:m", "OPENAI", "/responses", "Authorization"),
        ("anthropic:m", "ANTHROPIC", "/v1/messages", "X-Api-Key"),
        ("ollama:qwen3:8b", "OLLAMA", "/v1/chat/completions", "Authorization"),
    ],
)
def test_url_and_key_come_from_the_environment(monkeypatch, spec, variable, path, header):
    with Server() as server:
        monkeypatch.setenv(f"{variable}_BASE_URL", server.url)
        monkeypatch.setenv(f"{variable}_API_KEY", f" {KEY}\n")
        complete_prompt(parse_model(spec))
    [request] = server.requests
    assert (request.path, request.json["model"]) == (path, spec.partition(":")[2])
    assert request.headers[header].removeprefix("Bearer ") == KEY


def test_azures_deployment_routes_get_their_own_header(monkeypatch):
    with Server() as server:
        monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", server.url)
        monkeypatch.setenv("AZURE_OPENAI_API_KEY", KEY)
        complete_prompt(
            ek.ChatModel("m", base_url=f"{server.url}/openai/deployments/d?api-version=1")
        )
    assert server.requests[0].headers["api-key"] == KEY


@pytest.mark.parametrize("api", APIS)
def test_a_providers_key_is_sent_to_no_other_url(monkeypatch, api):
    with Server(create_error_reply(401)) as server:
        for provider in ("OPENAI", "ANTHROPIC"):
            monkeypatch.setenv(f"{provider}_API_KEY", KEY)
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/another/route")
        assert "No key was sent" in str(capture_model_error(server.model(api=api)))
    assert KEY not in str(server.requests[0].headers)


def test_a_providers_default_url_gets_its_key_and_needs_one(monkeypatch):
    # Only the choice of header is tested: nothing is sent.
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert KEY in build_key_headers("openai", "https://api.openai.com/v1", None)[0]["authorization"]
    assert build_key_headers("openai", "http://api.openai.com/v1", None)[0] == {}
    assert build_key_headers("openai", "https://api.openai.com.invalid/v1", None)[0] == {}
    with pytest.raises(ek.ModelError, match="Set GROQ_API_KEY") as raised:
        build_key_headers("openai", "https://api.groq.com/openai/v1", None)
    assert raised.value.fatal


def test_a_key_does_not_follow_a_redirect():
    with Server() as other, Server(Response("", 307, {"Location": other.url})) as server:
        assert "Redirects are not followed" in str(capture_model_error(server.model(api_key=KEY)))
    assert other.requests == []


def test_an_invalid_setting_that_is_read_late_is_fatal(monkeypatch):
    with Server() as server:
        assert capture_model_error(server.model(api_key=f"{KEY}\nmore")).fatal
    monkeypatch.setenv("OPENAI_BASE_URL", server.url.removeprefix("http://"))
    error = capture_model_error(ek.ChatModel("m"))
    assert error.fatal
    assert "OPENAI_BASE_URL must be a URL" in str(error)


@pytest.mark.parametrize(
    "build",
    [
        lambda url: ek.ChatModel("m", base_url=url, api_key=KEY),
        lambda url: ek.ChatModel("m", base_url=url, api="anthropic", api_key=KEY),
        lambda url: ek.ChatModel("m", base_url=url, headers={"Authorization": f"Token {KEY}"}),
        lambda url: ek.ChatModel("m", base_url=url, headers={"Cookie": f"a=1; session={KEY}"}),
        lambda url: ek.ChatModel("m", base_url=f"{url}?key={KEY}"),
        lambda url: ek.ChatModel(
            "m", base_url=url.replace("//", f"//me:{KEY.replace('/', '%2F')}@")
        ),
    ],
    ids=["key", "anthropic", "header", "cookie", "query", "password"],
)
def test_a_401_that_echoes_the_key_leaves_it_in_no_message_or_repr(build):
    def echo(request):
        return create_error_reply(401, f"Not valid: {KEY} in {request.path} {request.headers}")

    with Server(echo) as server:
        model = build(server.url)
        raised = capture_model_error(model)
    assert (raised.status, raised.fatal, len(server.requests)) == (401, True, 1)
    assert "Not valid: [redacted]" in str(raised)
    assert raised.__context__ is None
    printed = traceback.TracebackException.from_exception(raised, capture_locals=True).format()
    shown = [*printed, repr(raised), repr(model), json.dumps(get_model_settings(model))]
    assert "0123456789" not in "".join(shown)


def test_settings_include_what_can_affect_a_reply():
    def settings(**options):
        return get_model_settings(ek.ChatModel("m", **options))

    assert settings() == settings(api_key=KEY, headers={"X-Api-Key": KEY}, retries=0)
    assert settings() != settings(options={"temperature": 1})
    assert settings(headers={"X-Route": "a"}) != settings(headers={"X-Route": "b"})


class CallableModel:
    async def __call__(self, request):
        return request.text


async def echo(request, suffix=""):
    return ek.Reply(request.text + suffix)


REQUEST = ek.ModelRequest((ek.ModelMessage("user", "Hi"),))


@pytest.mark.parametrize("model", [echo, partial(echo), CallableModel(), lambda r: echo(r)])
def test_any_async_callable_is_a_model(model):
    assert asyncio.run(invoke_model(model, REQUEST)) == ek.Reply("Hi")
    assert get_model_name(model).endswith(("echo", "CallableModel", "<lambda>"))


def test_a_blocking_model_function_runs_off_the_loop():
    reply = asyncio.run(invoke_model(lambda _: threading.current_thread().name, REQUEST))
    assert reply.text != threading.current_thread().name


@pytest.mark.parametrize(
    ("model", "expected_text"),
    [(lambda _: 1 / 0, "raised ZeroDivision"), (lambda _: None, "returned None")],
)
def test_a_model_functions_failure_is_a_model_error(model, expected_text):
    with pytest.raises(ek.ModelError, match=expected_text):
        asyncio.run(invoke_model(model, REQUEST))
