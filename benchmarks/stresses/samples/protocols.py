"""Replies of models, services and judges."""

import asyncio
import json
from functools import partial

import httpx

import evalkit as ek
from evalkit.grading.judging.answers import parse_verdicts
from evalkit.grading.judging.prompt import Question
from evalkit.http.responses import RequestFailure
from evalkit.models.structured import InvalidAnswerError
from evalkit.targets.http_contract import read_reply
from helpers.media import PNG, WAV
from helpers.protocols import ModelOutput, build_response
from helpers.servers import ClosedPort, create_event_stream
from stresses.samples import Parser

_PATHS = {"openai": "", "openai-responses": "/responses", "anthropic": "/messages"}
_OUTPUT = ModelOutput("Hello.", [("read", {"path": ["a"]}), ("list", {})], "Hmm.")
_CALL = {"name": "f", "arguments": {"a": 1}, "status": "pending", "id": 1, "batch": 0}
_SERVICE = {"text": "Hi", "tool_calls": [_CALL], "delegations": ["a"], "usage": {"cost": 0.5}}
_VERDICTS = [{"name": name, "reason": "So.", "cites": [1], "outcome": "failed"} for name in "ab"]
MESSAGES = [
    {"role": "user", "content": "Hi"},
    _OUTPUT.body("")["choices"][0]["message"],
    {"role": "tool", "tool_call_id": "call_0", "content": "1"},
    {"role": "assistant", "content": _OUTPUT.body("/messages")["content"]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_1", "content": "2"}]},
]
IMAGE, AUDIO = ek.Attachment(PNG), ek.Attachment(WAV[:80])


def list_parsers():
    file = {"media_type": "image/png", "data": IMAGE.to_base64(), "name": "a.png"}
    parsers = {
        "error body": Parser({"error": {"message": "No.", "code": "x"}}, _read_error_body, ()),
        "service reply": Parser(_SERVICE, _read_service_reply, RequestFailure),
        "service attachment": Parser({"attachments": [file]}, _read_service_reply, RequestFailure),
        "judge answer": Parser({"criteria": _VERDICTS}, _read_judge_answer, InvalidAnswerError),
        "message list": Parser(MESSAGES, _read_message_list),
        "data URL": Parser(IMAGE.to_data_url().encode(), _read_data_url),
    }
    for api, path in _PATHS.items():
        read = partial(_read_model_reply, api, 200)
        parsers[api] = Parser(_OUTPUT.body(path), read, ek.ModelError)
        parsers[f"{api} stream"] = Parser(_OUTPUT.stream(path), read, ek.ModelError, _encode_stream)
    for api, body in _create_media_replies().items():
        parsers[f"{api} media"] = Parser(body, partial(_read_model_reply, api, 200), ek.ModelError)
    return parsers


def _create_media_replies():
    completion = ModelOutput("Here.").body("")
    completion["choices"][0]["message"] |= {
        "audio": {"id": "a", "data": AUDIO.to_base64(), "transcript": "Here."},
        "images": [{"type": "image_url", "image_url": {"url": IMAGE.to_data_url()}}],
    }
    image = {"type": "image_generation_call", "status": "completed", "result": IMAGE.to_base64()}
    replies = {"openai": completion, "openai-responses": build_response(image)}
    for api, body in replies.items():
        assert IMAGE in _read_model_reply(api, 200, json.dumps(body).encode()).attachments
    return replies


def _read_data_url(raw):
    return ek.Attachment.from_base64(raw.decode(errors="replace")).to_data_url()


def _encode_stream(value):
    return create_event_stream(*(value if isinstance(value, list) else [value])).body.encode(
        errors="replace"
    )


def _read_model_reply(api, status, raw):
    transport = httpx.MockTransport(lambda _request: httpx.Response(status, content=raw))
    with ClosedPort() as url:
        model = ek.ChatModel("m", api=api, base_url=url, retries=0, transport=transport)
        return asyncio.run(model.complete("Hi"))


def _read_error_body(raw):
    try:
        _read_model_reply("openai", 400, raw)
    except ek.ModelError:
        return
    raise AssertionError("an error was taken for an answer")


def _read_service_reply(raw):
    return read_reply(ek.HttpResponse(200, {}, raw))


def _read_judge_answer(raw):
    question = Question({"a": "A.", "b": "B."}, "[0] Hi", range(2), {}, (), {}, "", ())
    return parse_verdicts(ek.Reply(raw.decode(errors="replace")), question, str)


def _read_message_list(raw):
    try:
        messages = json.loads(raw)
    except ValueError, RecursionError:
        messages = [raw]
    return ek.Reply.from_messages(messages)
