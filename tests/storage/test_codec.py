import json
import math
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

import attrs
import jsonschema
import pytest

import evalkit as ek
from evalkit.core.blobs import Blob
from evalkit.core.ids import Origin
from evalkit.storage.codec import build_json_schema, decode_record, encode_record, to_json
from evalkit.storage.validation import DecodeError
from helpers.cases import make_suite

type Tree = dict[str, Tree] | int


@attrs.frozen
class Sample:
    text: str
    outcome: ek.Outcome = ek.Outcome.PASSED
    score: float | None = None
    names: frozenset[str] = frozenset()
    origins: Mapping[int, Origin] | None = None
    files: dict[str, Blob] = attrs.Factory(dict)
    content: Origin | Blob | str = ""
    tree: Tree = 0
    data: Any = None


def round_trip(value, **options):
    return decode_record(type(value), json.loads(to_json(encode_record(value))), **options)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("content", ["text", Origin("f", 2), Blob.from_bytes(b"\0")])
def test_a_new_class_needs_no_codec_change(strict, content):
    files, origins = {"a": Blob.from_bytes(b"\xff")}, {3: Origin("f", 1)}
    names, tree = frozenset("ba"), {"a": {"b": 1}}
    sample = Sample("\ud800", ek.Outcome.FAILED, 0.0, names, origins, files, content, tree, [1])
    decoded = round_trip(sample, strict=strict)
    assert (decoded, decoded.files["a"].read_bytes()) == (sample, b"\xff")
    assert decoded.outcome is ek.Outcome.FAILED
    jsonschema.validate(json.loads(to_json(encode_record(sample))), build_json_schema(Sample))


def test_nan_survives():
    decoded = round_trip(Sample("", score=math.nan, data={"\udc00": math.inf}))
    assert math.isnan(decoded.score) and decoded.data == {"\udc00": math.inf}


def test_a_trial_round_trips_with_its_case_and_ledger():
    reply = ek.Reply("ok", tool_calls=[ek.ToolCall("f", {"x": 1})], usage=ek.Usage(1, 2))
    [trial] = ek.run(make_suite(), lambda turn: reply, store=None).trials
    trial = attrs.evolve(trial, checks=(attrs.evolve(trial.checks[0], score=0.0),))
    assert (round_trip(trial), round_trip(trial).ledger) == (trial, trial.ledger)


def test_only_strict_decoding_checks_scalars():
    assert round_trip(Sample(1), strict=False) == Sample(1)
    with pytest.raises(DecodeError, match=r"^text is 1 "):
        round_trip(Sample(1))


def test_an_event_of_an_unknown_type_is_refused():
    data = {"conversations": [], "entries": [], "events": [{"type": "?", "entry_index": 0}]}
    with pytest.raises(DecodeError, match=r"events\[0\].*type is unknown"):
        decode_record(ek.Ledger, data, strict=False)


def test_storing_a_run_imports_no_pydantic_module():
    program = """
import sys
import evalkit as ek
about = ek.Description("s", "n", "s", "e")
grader = ek.one_response_grader(ek.GraderId("a", version=1), about, ek.contains("ok"))
ek.run(ek.Case(ek.CaseId("a", version=1), about, ek.direct_episode("Hi"), grader), lambda t: "ok")
print([name for name in sys.modules if name.startswith("pydantic")])
ek.load_run().trials[0].ledger
print("pydantic" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\nFalse\n"
