"""Server faults: error statuses, timeouts, oversized bodies and malformed responses."""

import asyncio
import gzip
import json
import ssl
import time
import tracemalloc
from email.utils import formatdate

import pytest
import trustme

import evalkit as ek
from helpers.protocols import ModelOutput
from helpers.servers import (
    APIS,
    ENDLESS,
    RESET,
    STALL,
    TRICKLE,
    ClosedPort,
    Response,
    Server,
    capture_model_error,
    complete_prompt,
    create_error_reply,
    create_event_stream,
)

PATHS = {"openai": "/chat", "openai-responses": "/responses", "anthropic": "/messages"}
TRUNCATED_BODY = Response(chunks=[b'{"choices": ['], headers={"Content-Length": "500"})


def request_failure(*script, **options):
    """The error, and how many requests it took."""
    with Server(*script) as server:
        return capture_model_error(server.model(**options)), len(server.requests)


@pytest.mark.parametrize(
    "fault",
    [
        *(create_error_reply(status) for status in (408, 429, 500, 529)),
        Response("<html>Bad gateway</html>", 502),
        create_error_reply(503, retry_after="soon"),
        create_error_reply(503, retry_after=formatdate(0, usegmt=True)),
        Response("", 400, {"x-should-retry": "true"}),
        RESET,
        TRUNCATED_BODY,
        create_event_stream({"error": {"type": "overloaded_error", "message": "Busy."}}),
        {"error": {"code": 502, "message": "Upstream."}},
        {"choices": [{"message": {"content": "It w"}, "finish_reason": "error"}]},
    ],
)
def test_a_transient_fault_is_retried(fault):
    with Server(fault, fault, "Yes.") as server:
        assert complete_prompt(server.model()).text == "Yes."
    assert len(server.requests) == 3


def test_retries_are_bounded():
    raised, requests = request_failure(create_error_reply(503, "Down."))
    assert (requests, raised.status, raised.fatal) == (6, 503, False)
    assert "answered 503 (6 attempts): Down." in str(raised)
    assert request_failure(create_error_reply(429), retries=0)[1] == 1


@pytest.mark.parametrize("header", [{"Retry-After": "0.1"}, {"Retry-After-Ms": "100"}])
def test_retry_after_is_obeyed(header):
    with Server(Response("", 503, header), "Yes.") as server:
        start = time.monotonic()
        complete_prompt(server.model())
    assert time.monotonic() - start >= 0.1


@pytest.mark.parametrize(
    ("fault", "fatal", "expected_text"),
    [
        (create_error_reply(400, "The prompt is too long."), False, "too long"),
        (create_error_reply(403, "Flagged by moderation."), False, "Flagged"),
        (Response("Down.", 503, {"x-should-retry": "false"}), False, "Down"),
        (Response("Busy.", 429, {"x-should-retry": "false"}), False, "Busy"),
        (create_error_reply(403), True, "api_key="),
        (create_error_reply(404), True, "Check the model's name"),
        (create_error_reply(400, "Invalid model: m"), True, "Check the model's name"),
        (Response([{"error": {"message": "API key not valid."}}], 400), True, "api_key="),
        (
            create_error_reply(400, "No temperature.", code="unsupported_value"),
            True,
            "Check options=",
        ),
        (create_error_reply(429, "Quota.", code="insufficient_quota"), True, "Add credit"),
        (create_error_reply(429, retry_after=86400), True, "wait of 86,400 s"),
        (create_error_reply(400, "\x1b[2J" + "x" * 10**5), False, r"\x1b[2J"),
        (Response(""), False, "empty body"),
        (Response("<html>Sign in</html>"), False, "not JSON: <html>"),
        ({"choices": []}, False, "does not fit the openai API"),
    ],
)
def test_a_permanent_fault_is_not_retried_and_names_its_cause(fault, fatal, expected_text):
    raised, requests = request_failure(fault)
    assert (requests, raised.fatal) == (1, fatal)
    assert expected_text in str(raised)
    assert len(str(raised)) < 1000


def test_a_response_that_is_not_finished_is_an_error():
    raised, _ = request_failure({"status": "queued", "output": []}, api="openai-responses")
    assert "queued" in str(raised)


def test_an_unreachable_server_is_fatal():
    with ClosedPort() as url:
        raised = capture_model_error(ek.ChatModel("m", base_url=url))
    assert raised.fatal
    assert "cannot be reached (3 attempts)" in str(raised)


@pytest.mark.parametrize("api", APIS)
def test_a_stream_that_ends_early_is_never_an_answer(api):
    start = ModelOutput("Hello.").stream(PATHS[api])[: -3 if api == "openai" else -1]
    for stream in (
        create_event_stream(*start),
        create_event_stream(*start, '{"cut'),
        create_event_stream(),
        create_event_stream("[DONE]"),
    ):
        raised, _ = request_failure(stream, api=api, stream=True, retries=0)
        assert "before the answer was complete" in str(raised)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    "event",
    [
        'data: {"error": {"message": "Broken."}}',
        'data: {"type": "error", "message": "Broken."}',
        'event: error\ndata: {"message": "Broken."}',
        "event: error\ndata: Broken.",
    ],
)
def test_an_error_event_is_never_an_answer(api, event):
    *start, last = ModelOutput("Hello.").stream(PATHS[api])
    stream = Response(
        f"{create_event_stream(*start).body}{event}\n\n{create_event_stream(last).body}"
    )
    raised, _ = request_failure(stream, api=api, stream=True)
    assert "reported an error: Broken." in str(raised)


@pytest.mark.parametrize("fault", [STALL, TRICKLE])
def test_the_timeout_covers_the_complete_response(fault):
    raised, _ = request_failure(fault, timeout=0.05, retries=1)
    assert "within 0.05 s (2 attempts)" in str(raised)


def build_nested_response(depth):
    return Response('{"choices": [{"message": {}}], "x": ' + "[" * depth + "]" * depth + "}")


def test_a_reply_over_a_limit_is_rejected_without_a_retry():
    bomb = Response(gzip.compress(b" " * 2**20) * 1000, headers={"Content-Encoding": "gzip"})
    for fault, stream, expected_text in [
        (ENDLESS, False, "limit of 16 MiB"),
        (ENDLESS, True, "limit of 64 MiB"),
        (bomb, False, "limit of 16 MiB"),
        (Response(":" + "\n" * 2**20), True, "1,000,000 lines"),
        (build_nested_response(100), False, "100 levels"),
        (build_nested_response(10**5), False, "100 levels"),
        (create_event_stream(build_nested_response(100).body), True, "100 levels"),
    ]:
        raised, requests = request_failure(fault, stream=stream)
        assert expected_text in str(raised)
        assert requests == 1
    with Server(build_nested_response(99)) as server:
        assert complete_prompt(server.model()).text == ""


def test_a_private_certificate_authority_is_trusted_only_when_named(monkeypatch, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    with Server("Yes.", tls=tls) as server:
        raised = capture_model_error(server.model())
        assert raised.fatal
        assert "SSL_CERT_FILE" in str(raised)
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        assert "Set REQUESTS_CA_BUNDLE to a file" in str(capture_model_error(server.model()))
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        assert complete_prompt(server.model()).text == "Yes."


def test_proxy_settings_are_honoured(monkeypatch):
    with Server("Direct.") as server, Server("Proxied.") as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("http://", "me:word@"))
        assert complete_prompt(server.model()).text == "Proxied."
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert complete_prompt(server.model()).text == "Direct."
    [request] = proxy.requests
    assert request.path == f"{server.url}/v1/chat/completions"
    assert request.headers["Proxy-Authorization"] == "Basic bWU6d29yZA=="


def test_a_proxy_that_fails_is_named_without_its_password(monkeypatch):
    with ClosedPort() as url, Server(Response("", 407)) as proxy:
        model = ek.ChatModel("m", base_url=url.replace("http", "https"))
        for scheme in ("http", "socks5"):
            monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("http://", f"{scheme}://me:w0rd@"))
            raised = capture_model_error(model)
            assert raised.fatal
            assert "HTTPS_PROXY" in str(raised)
            assert "w0rd" not in str(raised)


def test_endless_replies_in_flight_do_not_accumulate_in_memory():
    async def request_concurrently(model):
        requests = (model.complete("Hi") for _ in range(6))
        return await asyncio.gather(*requests, return_exceptions=True)

    with Server("ok", ENDLESS) as server:
        complete_prompt(server.model())  # What loads on first use is not counted.
        tracemalloc.start()
        try:
            errors = asyncio.run(request_concurrently(server.model()))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert all("limit of 16 MiB" in str(error) for error in errors)
    assert peak < 16 * 2**20


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_reply_is_read_completely(stream):
    text = "é€" * 400_000
    body = ModelOutput(text).stream("") if stream else [ModelOutput(text).body("")]
    lines = [json.dumps(item, ensure_ascii=False) for item in body if item != "[DONE]"]
    with Server(create_event_stream(*lines, "[DONE]") if stream else Response(lines[0])) as server:
        assert complete_prompt(server.model()).text == text


def test_json_that_would_expand_in_memory_is_rejected_unparsed():
    with Server(Response("[" + "[]," * 1_000_000 + "0]")) as server:
        assert "limit of 1,000,000 opening brackets" in str(capture_model_error(server.model()))
