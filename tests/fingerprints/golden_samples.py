"""User code behind the expressions in golden.txt. Its syntax is fingerprinted: do not edit it."""

import asyncio
import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import json
import os
import pathlib
import re
import tempfile
import typing

import attrs
import pydantic

import evalkit as ek
from evalkit import CallStatus, Reply, ToolCall, contains, stats
from evalkit.harden import with_forged
from evalkit.testing import echo

MODULES = (collections, datetime, decimal, functools, re)  # The expressions use these.
DESCRIPTION = ek.Description("S-1", "Sample", "Something is asked.", "It is answered.")
CALL = ToolCall("refund", {"order": 7}, status="pending", result=[1], id="1", batch=0)
REPLY = Reply("Done", tool_calls=[CALL], delegations=["manager"], usage=ek.Usage(3, 4, 0.5))
CONVERSATION = ek.Conversation("c1", ek.ConversationKind.GROUP, ("user", "ana"))
LEDGER = ek.Ledger((ek.Sent(CONVERSATION, "user", "Hi"), ek.Replied(CONVERSATION, REPLY)))
CHAT_MODEL = ek.ChatModel("small", base_url="http://127.0.0.1:1/v1", options={"seed": 1})
CHECK = ek.contains("Oslo")
RULES = {"refund": "billing", "broken": "repairs"}
FROZEN_RULES = frozendict(RULES)
MISSING = sentinel("MISSING")
WORDS_PATH = pathlib.PurePosixPath("data/words.txt")
LOG = []


class Routing(pydantic.BaseModel):
    queue: str = pydantic.Field(min_length=1)


class Color(enum.StrEnum):
    RED = "red"


@dataclasses.dataclass
class Row:
    id: str
    prompt: str

    def get_answer(self):
        return self.prompt.upper()


@attrs.frozen
class Fixture:
    reply: ek.Reply
    calls: list[ek.ToolCall]
    status: ek.CallStatus | None = None


@dataclasses.dataclass
class Wiring:
    agent: ek.Agent
    model: ek.Model
    check: ek.Check[ek.OneResponse]
    output: ek.Output[Routing]


class Printer(ek.Observer):
    prefix = ">"


class Pair[T](typing.NamedTuple):
    first: T


class Box[T]:
    def __init__(self, item: T):
        self.item = item


def has_text(evidence):
    return bool(evidence.final.text)


def names_classes(evidence):
    return isinstance(evidence.final, Reply) and CallStatus.EXECUTED and ToolCall("a")


def names_modules(evidence):
    return ek.Reply("a") == evidence.final and stats.pass_at(2, 1, 1) > 0


def names_functions(evidence):
    return contains("a") and echo


def imports_evalkit(evidence):
    from evalkit import Usage

    return evidence.final.usage == Usage()


def holds_values(evidence, call=CALL):
    return evidence.final == REPLY and call and CHECK and MISSING


def iterates_rules(evidence):
    return any(word in evidence.final.text for word in RULES)


def reads_frozen_rules(evidence):
    return evidence.final.text in FROZEN_RULES


def reads_file(evidence):
    return evidence.final.text in pathlib.Path(WORDS_PATH).read_text()


def reads_environment(evidence):
    return evidence.final.text == os.environ.get("EXPECTED_TEXT")


def appends_to_log(evidence):
    LOG.append(evidence)
    return True


def create_predicate(expected):
    return lambda evidence: evidence.final == expected


async def run_script(driver):
    chat = driver.open(kind=ek.ConversationKind.DIRECT)
    await chat.send("refund")


def answer_request(request):
    return "Hello"


def create_grader(*checks):
    return ek.one_response_grader(ek.GraderId("sample", version=1), DESCRIPTION, *checks)


def create_case(episode=None, world=None):
    episode = episode or ek.direct_episode("Please send the invoice.")
    grader_id, check = ek.GraderId("sample", version=1), ek.valid_messages()
    if episode.output is None:
        grader = ek.one_response_grader(grader_id, DESCRIPTION, check)
    else:
        grader = ek.output_grader(grader_id, DESCRIPTION, episode.output, check)
    return ek.Case(ek.CaseId("sample", version=1), DESCRIPTION, episode, grader, world=world)


def create_table(rows, **options):
    options = {
        "episode": lambda row: ek.direct_episode(str(row)),
        "grader": create_grader(CHECK),
        **options,
    }
    return ek.CaseTable(ek.CaseId("rows", version=1), DESCRIPTION, rows, **options)


def create_row_grader(row):
    return ek.one_response_grader(
        ek.GraderId("rows", version=1),
        DESCRIPTION,
        ek.contains(row.get_answer()),
        examples=[ek.Example(REPLY)],
    )


def create_forged_case(parent, prompt_digest=None, **fields):
    entry = {
        "name": "forged.a",
        "version": 1,
        "dimension": "other languages",
        "round": 1,
        "parent": "sample",
        "author": "seed: model-labelled",
        "prompt": "Necesito la factura.",
        **({"parent_digest": prompt_digest} if prompt_digest else {}),
        **fields,
    }
    with tempfile.TemporaryDirectory() as directory:
        path = pathlib.Path(directory, "forged.json")
        path.write_text(json.dumps({"format": 1, "cases": [entry], "forged_so_far": []}))
        return with_forged(parent, path).cases[-1]


def create_forged_grader(kind, value):
    grading = {
        "expected": "It is answered.",
        "checks": [{"kind": kind, "value": value}],
        "passing": {"text": "billing"},
        "failing": {"text": "No."},
    }
    return create_forged_case(create_case(), grading=grading).grader


class ScriptedModel:
    name = "scripted"

    def settings(self):
        return {"temperature": 0}

    async def __call__(self, request):
        verdict = {"name": "kind", "reason": "It is.", "cites": [1], "outcome": "passed"}
        return json.dumps({"criteria": [verdict]})


class KeyRecorder:
    """A verdict cache that is always empty, and records the key of each lookup."""

    def __init__(self):
        self.keys = []

    def __getattr__(self, name):
        return lambda key, *verdict: self.keys.append(key)


def get_cache_key(ledger):
    grade = create_grader(ek.requires_judgment("kind", "It is kind.")).grade_ledger(ledger)
    recorder = KeyRecorder()
    asyncio.run(ek.Judge(ScriptedModel()).settle(ledger, grade, cache=recorder))
    return recorder.keys[0]
