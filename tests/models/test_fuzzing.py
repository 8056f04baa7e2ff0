"""Whatever a server sends, reading it gives a reply or evalkit's own error."""

import asyncio
import copy
import json
import random

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit as ek
from evalkit.http.responses import RequestFailure
from evalkit.targets.http_contract import read_reply
from helpers.protocols import ModelOutput
from helpers.servers import APIS, ClosedPort, create_event_stream

OUTPUT = ModelOutput("Hello.", [("read", {"path": ["a"]}), ("list", {})], "Hmm.")
EDGE_VALUES = [
    None,
    True,
    0,
    -1,
    1e400,
    10**400,
    "",
    "error",
    "\ud800",
    [],
    [None],
    [[]],
    {},
    {"a": {}},
]
ROUNDS = 250


def mutate_value(value, rng):
    """A copy with one part removed, repeated or replaced."""
    root = [copy.deepcopy(value)]
    places = [(root, 0)]
    for parent, key in places:
        if isinstance(node := parent[key], dict | list):
            places += [(node, k) for k in (node if isinstance(node, dict) else range(len(node)))]
    parent, key = rng.choice(places)
    other, other_key = rng.choice(places)
    if parent is not root and rng.random() < 0.25:
        del parent[key]
    else:
        parent[key] = copy.deepcopy(rng.choice([*EDGE_VALUES, other[other_key], [parent[key]] * 2]))
    return root[0]


def corrupt_bytes(body, rng):
    start = rng.randrange(len(body) + 1)
    return body[:start] + rng.randbytes(rng.randrange(3)) + body[start + rng.choice([0, 9, 999]) :]


def generate_bodies(value, encode):
    rng = random.Random(1)
    for _ in range(ROUNDS):
        body = encode(mutate_value(mutate_value(value, rng), rng))
        yield corrupt_bytes(body, rng) if rng.random() < 0.2 else body


def encode_json(value):
    return json.dumps(value).encode()


def encode_stream(value):
    return create_event_stream(*(value if isinstance(value, list) else [value])).body.encode(
        errors="replace"
    )


def read_outcomes(api, contents, status=200):
    """The reply or `ModelError` for each body. With no socket, thousands take a moment."""

    contents = list(contents)
    remaining = iter(contents)
    transport = httpx.MockTransport(lambda _: httpx.Response(status, content=next(remaining)))

    async def read_next():
        try:
            return await model.complete("Hi")
        except ek.ModelError as error:
            return error

    async def read_all():
        return [await read_next() for _ in contents]

    with ClosedPort() as url:
        model = ek.ChatModel("m", api=api, base_url=url, retries=0, transport=transport)
        return asyncio.run(read_all())


def get_path(api):
    return {"openai": "", "openai-responses": "/responses", "anthropic": "/messages"}[api]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("form", "encode"), [(OUTPUT.body, encode_json), (OUTPUT.stream, encode_stream)]
)
def test_a_corrupt_response_is_a_reply_or_a_model_error(api, form, encode):
    actual = read_outcomes(api, generate_bodies(form(get_path(api)), encode))
    assert {type(outcome) for outcome in actual} == {ek.Reply, ek.ModelError}


def test_a_corrupt_error_is_a_model_error():
    body = {"error": {"message": "No.", "code": "x", "type": "y", "metadata": {"raw": "z"}}}
    assert {
        error.status for error in read_outcomes("openai", generate_bodies(body, encode_json), 400)
    } == {400}


@pytest.mark.parametrize("api", APIS)
def test_a_stream_truncated_at_any_byte_is_an_error_or_the_complete_reply(api):
    complete_reply = encode_stream(OUTPUT.stream(get_path(api)))
    *cut, expected = read_outcomes(
        api, [*(complete_reply[:size] for size in range(0, len(complete_reply), 7)), complete_reply]
    )
    for outcome in cut:
        if isinstance(outcome, ek.Reply):
            assert (outcome.text, outcome.tool_calls) == (expected.text, expected.tool_calls)
    assert isinstance(cut[len(cut) // 2], ek.ModelError)


@given(st.sampled_from(APIS), st.text(), st.dictionaries(st.text(), st.text(), max_size=2))
def test_a_stream_assembles_to_the_same_reply_as_a_body(api, text, arguments):
    says = ModelOutput(f"-{text}", [("f", arguments)], text)
    complete_reply, pieces = read_outcomes(
        api, [encode_json(says.body(get_path(api))), encode_stream(says.stream(get_path(api)))]
    )
    assert complete_reply == pieces
    assert (complete_reply.text, complete_reply.tool_calls[0].arguments) == (f"-{text}", arguments)


def test_a_corrupt_service_reply_is_a_reply_none_or_a_request_failure():
    call = {"name": "f", "arguments": {"a": 1}, "status": "pending", "id": 1, "batch": 0}
    usage = {"input_tokens": 1, "output_tokens": 1, "cost": 0.5}
    body = {"text": "Hi", "tool_calls": [call], "delegations": ["a"], "usage": usage, "output": {}}
    kinds = set()
    for content in generate_bodies(body, encode_json):
        try:
            kinds.add(type(read_reply(ek.HttpResponse(200, {}, content))))
        except RequestFailure:
            kinds.add(RequestFailure)
    assert kinds - {type(None)} == {ek.Reply, RequestFailure}
