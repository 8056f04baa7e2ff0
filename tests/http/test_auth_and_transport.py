"""httpx's `auth=` and `transport=`, on models and HTTP targets."""

import gzip
import logging
import zlib

import httpx
import pytest

import evalkit as ek
from evalkit.fingerprints.digest import compute_fingerprint
from helpers.episodes import make_numbered_suite, run_direct_case
from helpers.protocols import ModelOutput
from helpers.servers import (
    ENDLESS,
    RESET,
    ClosedPort,
    Response,
    Server,
    capture_model_error,
    complete_prompt,
    create_error_reply,
)

TOKEN = "9f3b7c1d5e8a2046bd71"
OK = {"text": "ok", "tool_calls": []}


class RefreshingAuth(httpx.Auth):
    def __init__(self, token_url, statuses=(401,)):
        self.token_url, self.statuses = token_url, statuses

    def auth_flow(self, request):
        response = yield request
        if response.status_code in self.statuses:
            token_response = yield httpx.Request("POST", self.token_url)
            request.headers["Authorization"] = f"Bearer {token_response.json()['token']}"
            yield request


def add_session_header(request):
    request.headers["X-Session"] = TOKEN
    return request


def test_auth_refreshes_a_token_at_another_server():
    with Server({"token": TOKEN}) as issuer, Server(create_error_reply(401), "Yes.") as server:
        assert complete_prompt(server.model(auth=RefreshingAuth(issuer.url))).text == "Yes."
    assert [r.headers["Authorization"] for r in server.requests] == [None, f"Bearer {TOKEN}"]


def test_auth_replaces_the_key_from_the_environment(monkeypatch):
    with Server("Yes.") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "sk-environment")
        complete_prompt(ek.ChatModel("m", auth=add_session_header))
    headers = server.requests[0].headers
    assert (headers["Authorization"], headers["X-Session"]) == (None, TOKEN)


@pytest.mark.parametrize("auth", [add_session_header, ("ana", TOKEN)])
def test_credentials_from_auth_are_redacted_from_errors(auth):
    with Server(create_error_reply(401, f"Unknown credential {TOKEN}")) as server:
        assert "Unknown credential [redacted]" in str(capture_model_error(server.model(auth=auth)))


def test_a_signature_for_each_request_is_redacted_from_the_store(tmp_path):
    signatures = iter(f"{TOKEN[:4]}{index * 7919:08x}{index:04}" for index in range(1, 200))

    def sign_request(request):
        request.headers["X-Signature"] = next(signatures)
        return request

    with Server(lambda request: {"text": f"ok {request.headers['X-Signature']}"}) as server:
        ek.run(
            make_numbered_suite(120), ek.http_target(server.url, auth=sign_request), store=tmp_path
        )
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"ok [redacted]" in stored
    assert not [r for r in server.requests if r.headers["X-Signature"].encode() in stored]


@pytest.mark.parametrize(("status", "expected"), [(401, "passed"), (500, "undecided")])
def test_a_turn_that_auth_resends_is_partial_unless_it_was_challenged(status, expected):
    with Server({"token": TOKEN}) as issuer, Server(create_error_reply(status), OK) as server:
        target = ek.http_target(server.url, auth=RefreshingAuth(issuer.url, [status]))
        assert run_direct_case(target, ek.never_calls("refund")).status == expected


def test_the_readiness_probe_is_authenticated():
    with Server(OK) as server:
        run_direct_case(ek.http_target(server.url, ready="/health", auth=add_session_header))
    assert [request.headers["X-Session"] for request in server.requests] == [TOKEN] * 2


def test_the_size_limit_applies_inside_an_auth_flow():
    with Server(ENDLESS) as issuer, Server(create_error_reply(401)) as server:
        assert "limit of 16 MiB" in str(
            capture_model_error(server.model(auth=RefreshingAuth(issuer.url)))
        )


def test_an_exception_from_auth_is_a_model_error():
    def raise_expired(request):
        raise RuntimeError("The login expired")

    with Server() as server:
        assert "RuntimeError: The login expired" in str(
            capture_model_error(server.model(auth=raise_expired))
        )
    assert server.requests == []


def test_url_credentials_are_sent_but_not_logged(caplog):
    with Server("Yes.") as server, caplog.at_level(logging.DEBUG):
        url = server.url.replace("//", "//me:word@")
        complete_prompt(ek.ChatModel("m", base_url=f"{url}?key={TOKEN}"))
    assert server.requests[0].headers["Authorization"] == "Basic bWU6d29yZA=="
    assert f"POST {server.url}/chat/completions: 200" in caplog.text
    assert TOKEN not in caplog.text


def test_a_custom_transport_does_not_resend_a_turn_after_a_reset():
    with Server(RESET, OK) as server:
        trial = run_direct_case(ek.http_target(server.url, transport=httpx.AsyncHTTPTransport()))
    assert (trial.status, len(server.requests)) == ("errored", 1)


def test_a_custom_transport_retries_a_refused_connection():
    with ClosedPort() as url:
        model = ek.ChatModel("m", base_url=url, transport=httpx.AsyncHTTPTransport())
        assert "cannot be reached (3 attempts)" in str(capture_model_error(model))


def test_a_transport_replaces_the_network():
    transport = httpx.MockTransport(lambda request: httpx.Response(200, json=OK))
    with ClosedPort() as url:
        assert run_direct_case(ek.http_target(url, transport=transport)).status == "passed"


def test_a_transport_counts_in_a_models_identity_and_auth_does_not():
    def create_transport(text):
        return httpx.MockTransport(
            lambda request: httpx.Response(200, json=ModelOutput(text).body(""))
        )

    with ClosedPort() as url:
        default, authenticated, passing, failing = (
            ek.ChatModel("m", base_url=url, **options)
            for options in (
                {},
                {"auth": ("ana", TOKEN)},
                {"transport": create_transport("passed")},
                {"transport": create_transport("failed")},
            )
        )
    assert authenticated.get_settings() == default.get_settings()
    assert default.get_settings() != passing.get_settings() != failing.get_settings()
    assert compute_fingerprint(authenticated) == compute_fingerprint(default)
    assert compute_fingerprint(passing) != compute_fingerprint(default)


@pytest.mark.parametrize(
    ("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)]
)
def test_a_compressed_body_is_read_only_if_complete(encoding, compress):
    text = "ok " * 2**20
    body, headers = compress(f'{{"text": "{text}"}}'.encode()), {"Content-Encoding": encoding}
    with Server(Response(body, headers=headers), Response(body[:-9], headers=headers)) as server:
        assert run_direct_case(ek.http_target(server.url)).responses[0].text == text
        assert "truncated" in run_direct_case(ek.http_target(server.url)).refusal.detail


@pytest.mark.parametrize("create", [ek.ChatModel, ek.http_target])
@pytest.mark.parametrize("name", ["auth", "transport"])
def test_an_invalid_option_is_rejected_without_its_value(create, name):
    with pytest.raises(ek.ConfigError, match=f"{name} must be an httpx") as raised:
        create("/chat", **{name: TOKEN})
    assert TOKEN not in str(raised.value)
